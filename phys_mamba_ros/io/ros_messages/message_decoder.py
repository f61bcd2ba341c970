"""Decodes one live camera's messages, which may be images or video packets."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...utils.errors import PhysMambaError
from . import image_messages, video_packets
from .image_messages import FrameHeader, ImageFrame
from .intact_decoder import IntactFrameDecoder

_MAX_UNSKIPPED_BATCH_SIZE = 8  # Messages.


class ReceivedFrame(NamedTuple):
    """A frame that is converted to RGB only by `decode_image`, so that dropping it is cheap."""

    header: FrameHeader
    decode_image: Callable[[], ImageFrame]
    message: bytes | None  # The serialised message; None for video, whose packets cannot be decoded separately.
    msgtype: str


class MessageDecoder:
    """Decodes one topic.

    Args:
        topic: The topic's name, for the log.
        bits: The significant bits of 16-bit samples; 0 infers them from the frames.

    Attributes:
        is_awaiting_keyframe: Whether the last message was a video packet that needs an earlier key frame.
    """

    def __init__(self, topic: str, bits: int) -> None:
        self.is_awaiting_keyframe = False
        self._image_decoder = image_messages.ImageDecoder(topic, bits)
        self._packet_decoder = IntactFrameDecoder()
        self._msgtype = ""

    @property
    def has_loss(self) -> bool:
        """Whether frames are being withheld because video packets were lost or corrupt."""
        return self._packet_decoder.has_loss

    def handle_loss(self) -> None:
        """Withhold video frames until the next key frame, because they may depend on a missing packet."""
        self._packet_decoder.handle_loss()

    def skip_to_keyframe(self, batch: list[bytes], msgtype: str) -> list[bytes]:
        """Return a long `batch` of H.264 or H.265 packets from its last key frame on, and any other unchanged."""
        if len(batch) <= _MAX_UNSKIPPED_BATCH_SIZE or msgtype == image_messages.IMAGE_MSGTYPE:
            return batch
        for index in reversed(range(len(batch))):
            with suppress(PhysMambaError):
                if not video_packets.is_video_packet(batch[index], msgtype):
                    continue
                packet = video_packets.parse_packet(batch[index], msgtype)
                if video_packets.detect_keyframe_codec(packet) in video_packets.ANNEX_B_CODECS:
                    if index > 0:
                        self._packet_decoder.discard_references()
                    return batch[index:]
        return batch

    def decode_message(self, data: bytes, msgtype: str) -> ReceivedFrame | None:
        """Return the newest frame that this message completes. Video needs every packet, in order."""
        if msgtype != self._msgtype:  # The publisher has changed or restarted.
            self._packet_decoder.flush_frames()
        self._msgtype = msgtype
        self.is_awaiting_keyframe = False
        if not video_packets.is_video_packet(data, msgtype):
            self._packet_decoder.has_loss = False
            header = image_messages.parse_header(data, msgtype)
            return ReceivedFrame(header, partial(self._image_decoder, data, msgtype), data, msgtype)
        frames = self._packet_decoder.decode_message(data, msgtype)
        self.is_awaiting_keyframe = not self._packet_decoder.has_keyframe
        return ReceivedFrame(frames[-1].header, frames[-1].to_image, None, msgtype) if frames else None
