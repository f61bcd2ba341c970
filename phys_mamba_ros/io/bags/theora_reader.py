"""Reads the frames of a bag's Theora topic. They are restored as JPEG, on image_transport's `compressed` topic."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from rosbags.interfaces import Connection, MessageDefinition, MessageDefinitionFormat

from ...utils.errors import PhysMambaError
from ..ros_messages import image_messages, theora
from ..ros_messages.image_messages import COMPRESSED_IMAGE_MSGTYPE, FrameHeader, ImageFrame
from ..video.color_conversion import ColorConverter
from . import type_conversion
from .bag_reader import BagReader
from .bag_writer import create_standard_connection
from .camera_reader import BagCameraReader, BagFrame, create_error_frame
from .message_adapters import ImageMessageAdapter
from .records import BagMessage, is_ros_connection

_DEFINITION = MessageDefinition(MessageDefinitionFormat.MSG, theora.THEORA_DEFINITION)


def is_theora_connection(connection: Connection) -> bool:
    return connection.msgtype == theora.THEORA_MSGTYPE and is_ros_connection(connection)


class TheoraCameraReader(BagCameraReader):
    """Decodes one Theora topic. Its `adapters` serialise the restored frames."""

    def __init__(self, bag: BagReader, topic: str) -> None:
        super().__init__(bag, topic)
        self.output_topic = image_messages.get_base_topic(topic) + "/compressed"
        self._output_connection = create_standard_connection(self.output_topic, COMPRESSED_IMAGE_MSGTYPE)
        connections = [c for c in bag.connections if c.topic == topic and is_theora_connection(c)]
        self.adapters = {connection.id: ImageMessageAdapter(self._output_connection) for connection in connections}
        # Every release has this definition, and older bags do not store it.
        self._typestore = type_conversion.get_connection_typestore(connections[0]._replace(msgdef=_DEFINITION))
        self._theora_decoder = theora.TheoraDecoder()
        self._converter = ColorConverter()

    def get_output_connection(self, connection: Connection) -> Connection:
        return self._output_connection

    def has_decodable_frame(self) -> bool:
        """Return whether the topic has the stream's header packets, followed by a valid key frame."""
        return next(self._iter_images(None), None) is not None

    def iter_unscaled_images(self, start_ns: int | None = None, stop_ns: int | None = None) -> Iterator[None]:
        return (None for _ in self._iter_messages(start_ns, stop_ns))

    def iter_first_images(self, message_count: int) -> Iterator[ImageFrame]:
        return self._iter_images(message_count)

    def prepare_decoding(self, start_ns: int | None, stop_ns: int | None) -> None:
        """Decode the headers, and the packets from the last key frame before `start_ns`."""
        self._theora_decoder = theora.TheoraDecoder()
        preroll: list[BagMessage] = []
        for message in self._iter_messages(None, start_ns) if start_ns else ():
            with suppress(PhysMambaError):
                _, data, packet_number = self._parse_packet(message)
                if theora.is_header_packet(data):
                    self._theora_decoder.decode_packet(data, packet_number)
                elif theora.is_keyframe_packet(data):
                    preroll = [message]
                else:
                    preroll.append(message)
        for message in preroll:
            self.decode_message(message)

    def decode_message(self, message: BagMessage) -> list[BagFrame]:
        try:
            header, data, packet_number = self._parse_packet(message)
            av_frame = self._theora_decoder.decode_packet(data, packet_number)
        except PhysMambaError as error:
            return [create_error_frame(message, error, is_video=True)]
        return [] if av_frame is None else [BagFrame(message, header, partial(self._to_image, header, av_frame))]

    def _iter_images(self, message_count: int | None) -> Iterator[ImageFrame]:
        decoder = theora.TheoraDecoder()
        for message in islice(self._iter_messages(None, None), message_count):
            with suppress(PhysMambaError):
                header, data, packet_number = self._parse_packet(message)
                if (av_frame := decoder.decode_packet(data, packet_number)) is not None:
                    yield self._to_image(header, av_frame)

    def _parse_packet(self, message: BagMessage) -> tuple[FrameHeader, bytes, int]:
        """Return a message's header, its data and its packet number."""
        cdr_data = type_conversion.get_cdr_converter(message.connection, self._typestore)(message.data)
        header, packet = image_messages.deserialize_message(cdr_data, theora.THEORA_MSGTYPE, self._typestore)
        return header, packet.data.tobytes(), packet.packetno

    def _to_image(self, header: FrameHeader, av_frame: Any) -> ImageFrame:
        return ImageFrame(header, self._converter.to_rgb(av_frame), codec="jpeg")
