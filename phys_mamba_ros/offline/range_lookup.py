"""Looks up the range measurement of each frame, in a topic of its bag or in the depth images of its photos."""

import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..datasets import range_maps
from ..datasets.pairs import ImagePair
from ..io.bags import range_topics
from ..io.image import depth_maps
from ..io.ros_messages import range_messages
from ..io.ros_messages.image_messages import FrameHeader
from ..io.sources import FrameSource
from ..io.sources.bag_source import BagSource
from ..io.sources.photo_source import PhotoSource
from ..utils.errors import PhysMambaError
from ..utils.files import require_path
from ..utils.range_measurement import RangeMeasurement, subsample_depth

log = logging.getLogger(__name__)

_PREROLL_NS = 3 * 10**9  # Measurements are read from this long before the start of the time range.
_MAX_STAMP_REVERSAL_S = 1  # A frame stamp that goes back further follows a clock jump, or has another clock.
_MAX_JUMP_DELAY_S = 3  # Frames are expected to follow a jump of the range topic within this time.


class RangeLookup(NamedTuple):
    """The range measurements of one source."""

    get_range: Callable[[FrameHeader], RangeMeasurement | None]  # None if the frame has no measurement.
    reset_reader: Callable[[], None] = lambda: None  # Must be called before each pass over the frames.


class _TopicRangeLookup:
    """Reads a bag's range topic just ahead of the frames."""

    def __init__(self, source: BagSource, topic: str, is_single_view: bool) -> None:
        connections = range_topics.find_range_connections(source.bag, topic, source.cameras)
        if connections[0].msgtype != range_messages.RANGE_MSGTYPE and not is_single_view:
            raise PhysMambaError(f"{topic} is a depth image, which fits one camera; choose it with --topic")
        self._source = source
        self._topic = connections[0].topic
        self._connections = connections
        self._has_warned = False
        self.reset_reader()

    def reset_reader(self) -> None:
        self._is_at_clock_jump = False  # Whether the last measurement that was read is the first after a backward jump.
        self._jump_stamp_s = -math.inf  # The stamp of the measurement before it.
        self._buffer = range_messages.RangeBuffer()
        self._range_stamps_s = self._read_into_buffer()
        self._last_range_stamp_s: float = -math.inf
        self._last_frame_stamp_s: float = -math.inf

    def get_range(self, header: FrameHeader) -> RangeMeasurement | None:
        if header.stamp_s < self._last_frame_stamp_s - _MAX_STAMP_REVERSAL_S:
            self._read_until(math.inf)
            if self._is_at_clock_jump:
                self._is_at_clock_jump = False
                self._buffer.discard_all_but_last()
            else:
                self.reset_reader()
        elif self._is_at_clock_jump and header.stamp_s > self._jump_stamp_s + _MAX_JUMP_DELAY_S:
            self._is_at_clock_jump = False  # The camera has another clock, which did not jump.
        self._last_frame_stamp_s = header.stamp_s
        self._read_until(header.stamp_s)
        measurement = self._buffer.find_nearest(header.stamp_s)
        if measurement is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s has no range near the frame stamped %.3f s; such frames are restored without range",
                self._topic,
                header.stamp_s,
            )
        return measurement

    def _read_until(self, stamp_s: float) -> None:
        """Read measurements up to the first at or after `stamp_s`, or the first after a backward clock jump."""
        while self._last_range_stamp_s < stamp_s and not self._is_at_clock_jump:
            previous_stamp_s = self._last_range_stamp_s
            self._last_range_stamp_s, is_log_time_reversed = next(self._range_stamps_s, (math.inf, False))
            is_stamp_reversed = self._last_range_stamp_s < previous_stamp_s - _MAX_STAMP_REVERSAL_S
            self._jump_stamp_s = previous_stamp_s
            self._is_at_clock_jump = is_log_time_reversed and is_stamp_reversed

    def _read_into_buffer(self) -> Iterator[tuple[float, bool]]:
        """Add one measurement on each iteration. Yield its stamp in seconds, and whether its log time went back."""
        previous_log_time_ns = 0
        bag = self._source.bag
        start_ns, _ = bag.get_time_bounds(self._source.time_range)
        if start_ns is not None:
            start_ns = max(0, start_ns - _PREROLL_NS)
        for record in range_topics.iter_range_records(bag, self._connections, start_ns):
            try:
                yield self._buffer.add_message(record.message), record.log_time_ns < previous_log_time_ns
                previous_log_time_ns = record.log_time_ns
            except PhysMambaError as error:
                bag.decode_errors.add_error(self._topic, record.log_time_ns, error)


def _create_file_range_lookup(source: PhotoSource, depth_path: Path) -> RangeLookup:
    if not require_path(depth_path).is_dir() and source.path.is_dir():
        raise PhysMambaError(f"{depth_path}: for a directory of photos, --range must be a directory of depth images")
    root = source.path if source.path.is_dir() else source.path.parent
    photos = [ImagePair(file.relative_to(root).as_posix(), file, None) for file in source.files]
    if depth_path.is_dir() and photos:
        depth_paths_by_name = range_maps.find_range_maps(depth_path, photos)
    else:
        depth_paths_by_name = {photo.name: depth_path for photo in photos}
    depth_paths_by_header = {
        frame.header: depth_paths_by_name.get(photo.name)
        for frame, photo in zip(source.iter_frames(), photos, strict=True)
    }

    def read_range(header: FrameHeader) -> RangeMeasurement | None:
        path = depth_paths_by_header[header]
        return RangeMeasurement(subsample_depth(depth_maps.read_depth_map(path))) if path else None

    return RangeLookup(read_range)


def open_range_lookup(source: FrameSource, topic_or_path: str, stereo: bool) -> RangeLookup:
    """Return the lookup from a frame's header to its range measurement.

    Args:
        source: A bag or photos.
        topic_or_path: The value of `--range`: a topic of the bag, or a depth image or a directory of them.
        stereo: Whether the cameras share one view, so that one depth image applies to all.
    """
    if isinstance(source, BagSource):
        lookup = _TopicRangeLookup(source, topic_or_path, stereo or len(source.cameras) == 1)
        return RangeLookup(lookup.get_range, lookup.reset_reader)
    if isinstance(source, PhotoSource):
        return _create_file_range_lookup(source, Path(topic_or_path))
    raise PhysMambaError(f"{source.path}: --range is for bags and photos, and a video has no range")
