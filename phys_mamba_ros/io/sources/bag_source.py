"""A bag's cameras as a source of frames."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import PhysMambaError
from ...utils.time_range import FULL_TIME_RANGE, TimeRange
from ..bags import camera_reader, topic_selection
from ..bags.bag_reader import BagReader
from ..bags.camera_reader import BagCameraReader, BagFrame
from ..bags.message_adapters import ImageMessageAdapter
from ..ros_messages import image_messages
from .frame_source import UNIX_EPOCH, FrameSource, SourceFrame, TimedMessage

log = logging.getLogger(__name__)

_YEAR_2000_NS = 946_684_800 * 10**9  # An earlier stamp is time since boot, not a date.
_MIN_STAMP_STEP_NS = 100_000  # Stamps with a smaller step are frame counters, not times.
_MAX_CLOCK_JUMP_NS = 10 * 10**9  # The maximum by which a stamp step may exceed the log time step.
_MAX_SILENCE_NS = 60 * 10**9  # A longer interval without any message is a clock jump,
_MAX_SILENCE_STEPS = 20  # unless it is within this many frame intervals, as in a time-lapse recording.
_MAX_FIRST_STEP_NS = 1800 * 10**9  # The limit until a frame interval is known.


class _FrameTimes(NamedTuple):
    stamp_ns: int
    log_time_ns: int
    offset_ns: int  # From the start of the bag.
    step_ns: int | None  # From the frame before it.


@contextmanager
def open_bag_source(
    path: Path, topics: Collection[str] | None, time_range: TimeRange, bits: int
) -> Iterator["BagSource"]:
    """Open a bag's cameras. The arguments are those of `open_source`."""
    with BagReader(path) as bag:
        yield BagSource(bag, time_range, topic_selection.select_cameras(bag, topics, bits))


class BagSource(FrameSource):
    """Frames are timed by their header stamps, or by their log times where the stamps are unusable.

    `bag` is the open bag, and `readers_by_topic` holds the reader of each selected camera.
    """

    def __init__(self, bag: BagReader, time_range: TimeRange, readers: list[BagCameraReader]) -> None:
        super().__init__(bag.path, time_range)
        self.bag = bag
        self.readers_by_topic = {reader.topic: reader for reader in readers}
        self.cameras = list(self.readers_by_topic)
        count = sum(connection.msgcount for connection in bag.connections if connection.topic in self.readers_by_topic)
        self.frame_count = (count or None) if time_range == FULL_TIME_RANGE else None

    def split_by_topic(self, topic: str, bits: int) -> tuple["BagSource", "BagSource"]:
        """Return a source without `topic`, and a source with all frames of `topic`. They share one error count."""
        selected = BagSource(self.bag, FULL_TIME_RANGE, topic_selection.select_cameras(self.bag, [topic], bits))
        others = [camera for camera in self.readers_by_topic.values() if camera.topic not in selected.readers_by_topic]
        return BagSource(self.bag, self.time_range, others), selected

    @property
    def error_count(self) -> int:
        return self.bag.error_count

    def report_error(self, frame: SourceFrame, error: PhysMambaError) -> None:
        self.bag.decode_errors.add_error(frame.camera, self.bag.start_time_ns + round(frame.offset_s * 1e9), error)

    def _is_clock_jump(self, previous: _FrameTimes, step_ns: int, log_time_ns: int) -> bool:
        """Whether a step between two frames is implausibly long, and no topic has a message in its middle half."""
        if previous.step_ns is None:
            max_step_ns = _MAX_FIRST_STEP_NS
        else:
            max_step_ns = max(_MAX_SILENCE_NS, _MAX_SILENCE_STEPS * previous.step_ns)
        if step_ns <= max_step_ns:
            return False
        margin_ns = (log_time_ns - previous.log_time_ns) // 4
        messages = self.bag.iter_messages(None, previous.log_time_ns + margin_ns, log_time_ns - margin_ns)
        return next(messages, None) is None

    def iter_continuous_frames(self) -> Iterator[SourceFrame]:
        return self.iter_frames(remove_clock_jumps=True)

    def iter_frames(self, remove_clock_jumps: bool = False) -> Iterator[SourceFrame]:
        previous_times: dict[str, _FrameTimes] = {}
        for frame in camera_reader.iter_messages_and_frames(
            self.bag, self.readers_by_topic.values(), (), *self.bag.get_time_bounds(self.time_range)
        ):
            if not isinstance(frame, BagFrame):
                continue
            topic = frame.message.connection.topic
            stamp_ns = frame.header.stamp_ns
            log_time_ns = frame.message.log_time_ns
            offset_ns = max(0, log_time_ns - self.bag.start_time_ns)
            step_ns = None
            if previous := previous_times.get(topic):
                stamp_step = stamp_ns - previous.stamp_ns
                log_time_step = log_time_ns - previous.log_time_ns
                if log_time_step < 0:  # The recorder's clock was set back.
                    log_time_step = previous.step_ns or 0
                is_stamp_usable = _MIN_STAMP_STEP_NS <= stamp_step < log_time_step + _MAX_CLOCK_JUMP_NS
                step_ns = stamp_step if is_stamp_usable else log_time_step
                if remove_clock_jumps and self._is_clock_jump(previous, step_ns, log_time_ns):
                    log.warning(
                        "%s: the clock jumps by %.0f s, or the recording pauses; the video continues without the gap",
                        topic, step_ns / 1e9,
                    )  # fmt: skip
                    step_ns = previous.step_ns or 0
                offset_ns = previous.offset_ns + step_ns
            if frame.header != camera_reader.EMPTY_HEADER:
                previous_times[topic] = _FrameTimes(stamp_ns, log_time_ns, offset_ns, step_ns)
            capture_time_ns = stamp_ns if stamp_ns > _YEAR_2000_NS else log_time_ns
            capture_time = None
            if capture_time_ns > _YEAR_2000_NS:
                capture_time = UNIX_EPOCH + timedelta(microseconds=capture_time_ns // 1000)
            yield SourceFrame(topic, offset_ns / 1e9, capture_time, frame.header, frame.decode_image)

    def iter_messages(self) -> Iterator[TimedMessage]:
        """Yield the first camera and its camera_info at their log times. Standard messages are unchanged."""
        camera = self.readers_by_topic[self.cameras[0]]
        info_topic = image_messages.get_camera_info_topic(camera.topic)
        log.info("playing %s", camera.topic)
        info_adapters = {
            connection.id: ImageMessageAdapter(connection)
            for connection in self.bag.connections
            if (connection.topic, connection.msgtype) == (info_topic, image_messages.CAMERA_INFO_MSGTYPE)
        }
        for item in camera_reader.iter_messages_and_frames(
            self.bag, [camera], [info_topic], *self.bag.get_time_bounds(self.time_range)
        ):
            message = item.message if isinstance(item, BagFrame) else item
            try:
                if isinstance(item, BagFrame):
                    msgtype, data = item.standard_message or (
                        image_messages.IMAGE_MSGTYPE,
                        image_messages.encode_raw_image(item.decode_image()),
                    )
                elif adapter := info_adapters.get(message.connection.id):
                    msgtype = image_messages.CAMERA_INFO_MSGTYPE
                    data = adapter.to_standard(message.data)
                else:
                    continue
            except PhysMambaError as error:
                self.bag.decode_errors.add_error(message.connection.topic, message.log_time_ns, error)
            else:
                yield TimedMessage(message.log_time_ns / 1e9, msgtype, bytes(data))
