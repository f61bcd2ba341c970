"""Finds the frames of a video file that FFmpeg's demuxers and decoders drop without returning an error."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...utils.time_range import TimeRange
from .matroska import find_first_cluster

# These demuxers skip damaged data silently, and their containers have no padding between packets.
_UNPADDED_FORMATS = ("matroska", "flv")
_MAX_PACKET_OVERHEAD_BYTES = 64  # A packet's block header, and the header of a cluster that it starts.
_MAX_REORDER_FRAMES = 16  # A skipped B-frame may be displayed this long before the packet that preceded it.
_MAX_SKIPPED_VOP_BYTES = 19  # An MPEG-4 packet of this size repeats the previous frame, and decodes to none.
# H.264 and H.265 escape zero bytes, so zeros are valid only before a start code or at the end of a packet.
_ZERO_RUN = bytes(64)
_ZERO_RUN_IN_NAL_UNIT = re.compile(rb"\x00*[^\x00\x01]")


class FrameLossDetector:
    """Compares the packets and frames of one pass over a video stream, and calls `report` once for each loss.

    A gap in the timestamps alone is valid at a variable frame rate. It counts as a loss if a packet in it decoded to
    no frame, or if the demuxer skipped bytes there. Times are in seconds, on the stream's own clock.
    """

    def __init__(
        self, path: Path, stream: Any, rate: float, time_range: TimeRange, report: Callable[[str], None]
    ) -> None:
        self._path = path
        self._stream = stream
        self._time_range = time_range
        self._report = report
        self._format = stream.container.format.name.split(",")[0]
        self._codec = stream.codec_context.codec.canonical_name
        self._period = 1 / rate
        self._origin = float((stream.start_time or 0) * (stream.time_base or 0))
        self._packet_count = 0
        self._packet_position: int | None = None
        self._packet_time = -math.inf
        self._demuxed_bytes = 0  # Of all streams, since `_packet_position`.
        self._skipped_ranges: list[tuple[float, float]] = []
        self._undecoded_times: list[float] = []
        self._frame_time: float | None = None
        self._is_interlaced = False

    def add_demuxed_packet(self, packet: Any) -> None:
        """Record a packet of any stream, in the order of the file."""
        if not packet.size:
            return
        if packet.stream is self._stream:
            self._packet_count += 1
            if self._format in _UNPADDED_FORMATS and packet.pts is not None:
                self._check_position(packet)
        side_data_bytes = sum(side_data.data_size for side_data in packet.iter_sidedata())
        self._demuxed_bytes += packet.size + side_data_bytes + _MAX_PACKET_OVERHEAD_BYTES

    def _check_position(self, packet: Any) -> None:
        time = float(packet.pts * packet.time_base)
        if self._packet_position is None:
            self._check_first_packet(packet.pos or 0, time)
        elif (packet.pos or 0) - self._packet_position > self._demuxed_bytes:
            self._skipped_ranges.append((self._packet_time - _MAX_REORDER_FRAMES * self._period, time))
        self._packet_position = packet.pos or 0
        self._packet_time = time
        self._demuxed_bytes = 0

    def _check_first_packet(self, position: int, time: float) -> None:
        """A stream may start late, but not after data that the demuxer skipped."""
        count = round(time / self._period)
        if self._format != "matroska" or self._time_range.start or count < 1:
            return
        if position - find_first_cluster(self._path) > self._demuxed_bytes + 2 * _MAX_PACKET_OVERHEAD_BYTES:
            self._report(f"up to {count} frames are missing at the start, because the data is damaged")

    def add_decoder_input(self, packet: Any) -> None:
        """Record a packet of the video stream that is about to be decoded."""
        if not packet.size or packet.is_discard:
            return
        time = None if packet.pts is None else float(packet.pts * packet.time_base)
        if self._codec in ("h264", "hevc") and _has_zeroed_block(bytes(packet)):
            name = f"frame {self._packet_count}" if time is None else f"the frame at {time - self._origin:.2f} s"
            self._report(f"{name} is damaged: part of its data is zeros")
        if time is None:
            return
        if self._frame_time is None and packet.is_keyframe:  # Earlier frames lack their references in a valid file too.
            self._frame_time = time - self._period
        if self._codec != "mpeg4" or packet.size > _MAX_SKIPPED_VOP_BYTES:
            self._undecoded_times.append(time)

    def add_frame(self, frame: Any) -> None:
        """Record a decoded frame, before its `pts` is corrected."""
        if frame.pts is None:
            self._undecoded_times.clear()
            return
        time = float(frame.pts * self._stream.time_base)
        self._is_interlaced = frame.interlaced_frame
        if self._frame_time is None or time > self._frame_time:
            self._check_gap(time)
            self._frame_time = time
        self._undecoded_times = [other for other in self._undecoded_times if other > time]
        self._skipped_ranges = [skipped for skipped in self._skipped_ranges if max(skipped) > time]

    def finish_stream(self) -> None:
        """Check the end of the stream, after the decoder is flushed."""
        if self._format == "avi":  # It has no timestamps, so lost frames leave no gap.
            indexed_count = len(self._stream.index_entries)
            count = indexed_count - self._packet_count
            if count > 0:
                self._report(f"{count} of {indexed_count} frames are missing, because the data is damaged")
        if self._undecoded_times:
            self._check_gap(max(self._undecoded_times) + self._period)

    def _check_gap(self, end: float) -> None:
        start = self._frame_time
        if start is None or end - start < 1.5 * self._period or self._format == "avi":
            return
        if end - self._origin <= self._time_range.start or start - self._origin >= self._time_range.end:
            return
        margin = 0.5 * self._period  # A hidden reference frame has nearly the timestamp of a visible one.
        count = sum(start + margin < time < end - margin for time in self._undecoded_times)
        if self._is_interlaced and count == 1:  # Each field may be a packet.
            count = 0
        if any(min(skipped) < end and max(skipped) > start for skipped in self._skipped_ranges):
            count = round((end - start) / self._period) - 1
        if count:
            self._report(
                f"{count} {'frame is' if count == 1 else 'frames are'} missing between "
                f"{max(start - self._origin, 0):.2f} and {end - self._origin:.2f} s, because the data is damaged"
            )


def _has_zeroed_block(data: bytes) -> bool:
    index = data.find(_ZERO_RUN)
    return index >= 0 and bool(_ZERO_RUN_IN_NAL_UNIT.match(data, index))
