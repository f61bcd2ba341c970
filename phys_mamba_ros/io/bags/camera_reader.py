"""Reads the frames of a bag's camera topics, from image messages or video packets."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, NoReturn

import numpy as np
from rosbags.interfaces import Connection

from ...utils.errors import PhysMambaError
from ..image.bit_depth import BitDepthScaler, infer_bit_depth
from ..ros_messages import image_messages, video_packets
from ..ros_messages.image_messages import BytesLike, FrameHeader, ImageFrame
from ..ros_messages.intact_decoder import IntactFrameDecoder
from .bag_reader import BagReader
from .message_adapters import ImageMessageAdapter, is_image_connection
from .records import BagMessage

EMPTY_HEADER = FrameHeader(0, "")  # The header of a message that cannot be deserialised.
_INITIAL_KEYFRAME_WINDOW_NS = 4 * 10**9
_KEYFRAME_WINDOW_GROWTH = 4
_MAX_BIT_DEPTH = 16


class BagFrame(NamedTuple):
    """One frame of a camera, which is decoded on demand."""

    message: BagMessage  # The frame's message. For reordered video, the message at its position in display order.
    header: FrameHeader
    decode_image: Callable[[], ImageFrame]  # Thread-safe. Raises PhysMambaError if the frame is corrupt.
    standard_message: tuple[str, BytesLike] | None = None  # The msgtype and CDR data, unless the frame is video.
    is_video: bool = False


def _raise_error(error: PhysMambaError) -> NoReturn:
    raise error


def create_error_frame(message: BagMessage, error: PhysMambaError, is_video: bool) -> BagFrame:
    """Return a frame whose `decode_image` raises `error`."""
    return BagFrame(message, EMPTY_HEADER, partial(_raise_error, error), is_video=is_video)


def _wrap_video_frames(frames: list[video_packets.DecodedVideoFrame]) -> list[BagFrame]:
    return [BagFrame(frame.tag, frame.header, frame.to_image, is_video=True) for frame in frames]


class BagCameraReader:
    """Decodes one image topic.

    Args:
        bag: An open bag.
        topic: The name of one of its image topics.
        bits: The significant bits of 16-bit samples, as for `BitDepthScaler`.

    Attributes:
        adapters: The adapter of each image connection of the topic, by connection id.
        output_topic: The topic that restored frames get when they replace the raw ones.
    """

    def __init__(self, bag: BagReader, topic: str, bits: int = _MAX_BIT_DEPTH) -> None:
        self.bag = bag
        self.topic = topic
        self.output_topic = topic
        self.adapters = {
            connection.id: ImageMessageAdapter(connection)
            for connection in bag.connections
            if connection.topic == topic and is_image_connection(connection)
        }
        self._scaler = BitDepthScaler(topic, bits)
        self._decoder = IntactFrameDecoder()
        self._last_packet_message: BagMessage | None = None

    def get_output_connection(self, connection: Connection) -> Connection:
        """Return a connection with the type and serialisation of the restored frames of `connection`."""
        return connection

    def iter_unscaled_images(
        self, start_ns: int | None = None, stop_ns: int | None = None
    ) -> Iterator[ImageFrame | PhysMambaError | None]:
        """Yield for each message its image with unscaled samples, its decoding error, or None for a video packet."""
        for message in self._iter_messages(start_ns, stop_ns):
            try:
                data, msgtype = self._to_standard_message(message)
                if video_packets.is_video_packet(data, msgtype):
                    yield None
                else:
                    yield image_messages.decode_image_unscaled(data, msgtype)
            except PhysMambaError as error:
                yield error

    def iter_first_images(self, message_count: int) -> Iterator[ImageFrame]:
        """Yield the unscaled images of the first `message_count` messages, video included. Errors are skipped."""
        decoder = video_packets.PacketDecoder()
        for message in islice(self._iter_messages(None, None), message_count):
            with suppress(PhysMambaError):
                data, msgtype = self._to_standard_message(message)
                if video_packets.is_video_packet(data, msgtype):
                    yield from (frame.to_image() for frame in decoder.decode_message(data, msgtype))
                else:
                    yield image_messages.decode_image_unscaled(data, msgtype)

    def prepare_decoding(self, start_ns: int | None, stop_ns: int | None) -> None:
        """Prepare `decode_message` for a time range: infer the bit depth, or decode from the preceding key frame."""
        self._decoder = IntactFrameDecoder()
        bit_depth = 0
        for image in self.iter_unscaled_images(start_ns, stop_ns):
            if isinstance(image, PhysMambaError):
                continue
            if image is None and start_ns is not None:
                self._decode_preroll(start_ns)
            if image is None or image.rgb.dtype == np.uint8 or self._scaler.bits:
                break
            bit_depth = max(bit_depth, infer_bit_depth(image.rgb))
            if bit_depth == _MAX_BIT_DEPTH:
                break
        self._scaler.set_minimum_bits(bit_depth)

    def decode_message(self, message: BagMessage) -> list[BagFrame]:
        """Return the frames that the topic's next `message` completes."""
        is_video = self._decoder.has_keyframe or self._decoder.has_loss
        try:
            data, msgtype = self._to_standard_message(message)
            is_video = video_packets.is_video_packet(data, msgtype)
            if is_video:
                frames = self._decoder.decode_message(data, msgtype, message)
                self._last_packet_message = message
                if self._decoder.has_loss and not frames:
                    raise PhysMambaError("the frame depends on a missing or damaged video packet, and is omitted")
                return _wrap_video_frames(frames)
            header = image_messages.parse_header(data, msgtype)
            return [BagFrame(message, header, partial(self._decode_image, data, msgtype), (msgtype, data))]
        except PhysMambaError as error:
            return [create_error_frame(message, error, is_video)]

    def flush_frames(self) -> list[BagFrame]:
        """Return the frames that the video decoder has buffered, or an error frame if it received no key frame."""
        had_keyframe = self._decoder.has_keyframe or self._decoder.has_loss
        frames = _wrap_video_frames(self._decoder.flush_frames())
        if self._last_packet_message and not had_keyframe and not frames:
            error = PhysMambaError("its video has no key frame, so none of it can be decoded")
            frames = [create_error_frame(self._last_packet_message, error, is_video=True)]
        self._last_packet_message = None
        return frames

    def _iter_messages(self, start_ns: int | None, stop_ns: int | None) -> Iterator[BagMessage]:
        messages = self.bag.iter_messages([self.topic], start_ns, stop_ns)
        return (message for message in messages if message.connection.id in self.adapters)

    def _to_standard_message(self, message: BagMessage) -> tuple[BytesLike, str]:
        adapter = self.adapters[message.connection.id]
        return adapter.to_standard(message.data), adapter.msgtype

    def _decode_image(self, data: BytesLike, msgtype: str) -> ImageFrame:
        image = image_messages.decode_image_unscaled(data, msgtype)
        return image._replace(rgb=self._scaler.to_full_range(image.rgb))

    def _decode_preroll(self, start_ns: int) -> None:
        """Decode the packets from the last key frame before `start_ns`, on which the following packets depend."""
        keyframe_time_ns = self._find_keyframe_before(start_ns)
        if keyframe_time_ns is not None:
            for message in self._iter_messages(keyframe_time_ns, start_ns):
                self.decode_message(message)

    def _find_keyframe_before(self, stop_ns: int) -> int | None:
        """Return the log time of the last key frame before `stop_ns`, searching backwards in growing windows."""
        window_ns = _INITIAL_KEYFRAME_WINDOW_NS
        keyframe_time_ns = None
        while True:
            for message in self._iter_messages(max(0, stop_ns - window_ns), stop_ns):
                with suppress(PhysMambaError):
                    packet = video_packets.parse_packet(*self._to_standard_message(message))
                    if video_packets.detect_keyframe_codec(packet):
                        keyframe_time_ns = message.log_time_ns
            if keyframe_time_ns is not None or stop_ns - window_ns <= self.bag.start_time_ns:
                return keyframe_time_ns
            window_ns *= _KEYFRAME_WINDOW_GROWTH


def iter_messages_and_frames(
    bag: BagReader,
    cameras: Collection[BagCameraReader],
    other_topics: Collection[str] | None,
    start_ns: int | None,
    stop_ns: int | None,
) -> Iterator[BagMessage | BagFrame]:
    """Yield the messages of `cameras` and `other_topics` (None for all), each followed by the frames it completes."""

    def exclude_preroll(frames: list[BagFrame]) -> list[BagFrame]:
        return [frame for frame in frames if frame.message.log_time_ns >= (start_ns or 0)]

    cameras_by_topic = {camera.topic: camera for camera in cameras}
    for camera in cameras:
        camera.prepare_decoding(start_ns, stop_ns)
    topics = None if other_topics is None else [*cameras_by_topic, *other_topics]
    for message in bag.iter_messages(topics, start_ns, stop_ns):
        yield message
        reader = cameras_by_topic.get(message.connection.topic)
        if reader and message.connection.id in reader.adapters:
            yield from exclude_preroll(reader.decode_message(message))
    for camera in cameras:
        yield from exclude_preroll(camera.flush_frames())
