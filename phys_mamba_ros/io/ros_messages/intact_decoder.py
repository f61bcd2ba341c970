"""Decodes a video topic that may have lost packets, without the frames that depend on them."""

from typing import Any

from ...utils.errors import PhysMambaError
from ..video.frame_numbers import FrameNumberTracker
from .image_messages import BytesLike
from .packet_labels import PixelLayout
from .video_packets import DecodedVideoFrame, PacketDecoder, VideoPacket, detect_keyframe_codec


def _select_intact_frames(frames: list[DecodedVideoFrame]) -> list[DecodedVideoFrame]:
    return [frame for frame in frames if not frame.av_frame.is_corrupt]


class IntactFrameDecoder(PacketDecoder):
    """A `PacketDecoder` that returns no frame from a missing or corrupt packet to the next key frame.

    Attributes:
        has_loss: Whether frames are being withheld for that reason.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_loss = False
        self._frame_numbers = FrameNumberTracker()

    def handle_loss(self) -> None:
        """Withhold frames until the next key frame, because they may depend on a missing packet."""
        self.has_loss |= self.has_keyframe
        self.discard_references()

    def decode_message(self, data: BytesLike, msgtype: str, tag: Any = None) -> list[DecodedVideoFrame]:
        try:
            return super().decode_message(data, msgtype, tag)
        except PhysMambaError:
            self.handle_loss()
            raise

    def decode_packet(self, packet: VideoPacket, tag: Any = None) -> list[DecodedVideoFrame]:
        if (detect_keyframe_codec(packet) or self._codec) == "h264" and self._frame_numbers.detect_gap(packet.data):
            self.handle_loss()
        frames = super().decode_packet(packet, tag)
        intact_frames = _select_intact_frames(frames)
        if len(intact_frames) < len(frames) and self._codec != "hevc":
            self.handle_loss()
            return []
        if frames:  # The H.265 decoder flags each dependent frame, and a flush would stop its intra refresh recovery.
            self.has_loss = frames[-1].av_frame.is_corrupt
        return intact_frames

    def flush_frames(self) -> list[DecodedVideoFrame]:
        return _select_intact_frames(super().flush_frames())

    def _open_decoder(self, codec: str, layout: PixelLayout) -> None:
        super()._open_decoder(codec, layout)
        if codec == "hevc":
            self._context.options["flags"] = "+output_corrupt"  # Otherwise such frames vanish without being counted.
