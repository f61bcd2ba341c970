"""Decodes a live stream, and withholds every frame that depends on lost or damaged data."""

import time
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av

from ...utils.defaults import MAX_VIDEO_SIZE
from ...utils.queues import EncodedFrame
from ..video.frame_numbers import FrameNumberTracker

# After a flush, these decoders withhold or flag each frame until the picture is complete. Under intra refresh, that
# needs no key frame. The H.265 decoder does so from libavcodec 62 on.
_SELF_RECOVERING_CODECS = ("h264", "hevc") if av.library_versions["libavcodec"] >= (62,) else ("h264",)


@dataclass
class LossStatistics:
    """Totals since the start. `lost_packets` is known only for a `udp://` source."""

    lost_packets: int = 0
    damaged_frames: int = 0  # Frames that are incomplete, or that depend on a missing or incomplete frame.
    last_loss_time: float = float("-inf")  # On the monotonic clock.

    def add_lost_packets(self, packet_count: int) -> None:
        self.lost_packets += packet_count
        self.last_loss_time = time.monotonic()

    def add_damaged_frame(self) -> None:
        self.damaged_frames += 1
        self.last_loss_time = time.monotonic()

    def format_totals(self) -> str:
        packets = f"{self.lost_packets} RTP packets lost, " if self.lost_packets else ""
        return f"{packets}{self.damaged_frames} frames damaged"


class LiveDecoder:
    """Decodes the frames of one connection.

    Args:
        statistics: Receives the count of damaged frames.
        show_damaged: Return damaged frames too, with libavcodec's error concealment.
        context: A demuxer's codec context. Without one, the decoder follows each frame's `codec`.
    """

    def __init__(self, statistics: LossStatistics, show_damaged: bool = False, context: Any = None) -> None:
        self._statistics = statistics
        self._show_damaged = show_damaged
        self._context: Any = None
        if context is not None:
            self._set_context(context, needs_concealment=True)  # A demuxer does not report a missing slice.

    def _set_context(self, context: Any, needs_concealment: bool) -> None:
        self._context = context
        self._frame_numbers = FrameNumberTracker()
        self._is_synchronized = False  # Whether every reference frame is intact.
        self._has_loss = False  # Whether a loss ended synchronization, as opposed to a late join or a skip.
        context.thread_type = "SLICE"
        if context.name == "hevc":
            context.options["flags"] = "+output_corrupt"  # Otherwise such frames vanish without being counted.
        elif context.name == "h264":
            self._frame_numbers.detect_gap(context.extradata or b"")
            if needs_concealment:
                context.thread_count = 1  # Slice threads disable the detection and concealment of missing slices.

    def decode_frame(self, encoded_frame: EncodedFrame) -> list[Any]:
        """Return the PyAV frames that `encoded_frame` completes. Each one's `pts` is its arrival time."""
        if encoded_frame.codec and (self._context is None or encoded_frame.codec != self._context.name):
            context = av.CodecContext.create(encoded_frame.codec, "r")
            context.options = {"max_pixels": str(MAX_VIDEO_SIZE[0])}
            self._set_context(context, needs_concealment=self._show_damaged)
        has_gap = self._context.name == "h264" and self._frame_numbers.detect_gap(bytes(encoded_frame.data))
        if encoded_frame.follows_skip:
            self._flush_references()
        if encoded_frame.follows_loss or encoded_frame.is_damaged or (has_gap and not encoded_frame.follows_skip):
            self._handle_loss()
        frames = self._decode_packet(encoded_frame) if self._show_damaged or not encoded_frame.is_damaged else []
        if (
            self._show_damaged
            and encoded_frame.is_keyframe
            and not encoded_frame.is_damaged
            and not any(f.is_corrupt for f in frames)
        ):
            self._has_loss = False
        if self._has_loss:
            self._statistics.add_damaged_frame()
        return frames

    def get_pixel_aspect_ratio(self) -> Fraction:
        """Return the width of a pixel of the last decoded frame, divided by its height."""
        ratio = self._context.sample_aspect_ratio
        return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)

    def _decode_packet(self, encoded_frame: EncodedFrame) -> list[Any]:
        packet = av.Packet(encoded_frame.data) if isinstance(encoded_frame.data, bytes) else encoded_frame.data
        packet.pts = packet.dts = encoded_frame.arrival_ns
        try:
            return [frame for frame in self._context.decode(packet) if self._accept_frame(frame)]
        except av.FFmpegError:
            if self._is_synchronized or encoded_frame.is_keyframe:
                self._handle_loss()
            return []

    def _accept_frame(self, frame: Any) -> bool:
        if frame.is_corrupt:
            # Until it is synchronized, the H.265 decoder flags every frame, and a flush would restart its recovery.
            if self._is_synchronized or frame.key_frame or self._context.name != "hevc":
                self._handle_loss()
            return self._show_damaged and self._is_synchronized
        self._is_synchronized |= frame.key_frame or self._context.name in _SELF_RECOVERING_CODECS
        if self._is_synchronized and not self._show_damaged:
            self._has_loss = False
        return self._is_synchronized

    def _handle_loss(self) -> None:
        self._has_loss = True
        if not self._show_damaged:
            self._flush_references()

    def _flush_references(self) -> None:
        """Discard the reference frames. The decoder keeps its parameter sets."""
        self._context.flush_buffers()
        self._is_synchronized = False
