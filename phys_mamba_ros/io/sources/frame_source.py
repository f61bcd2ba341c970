"""The base class and frame types of all sources."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta, timezone
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import PhysMambaError
from ...utils.time_range import FULL_TIME_RANGE, TimeRange
from ..image.image_io import Pixels
from ..ros_messages import image_messages
from ..ros_messages.image_messages import FrameHeader, ImageFrame

log = logging.getLogger(__name__)

DEFAULT_FRAME_ID = "camera"  # For frames that have no ROS header.
UNIX_EPOCH = datetime.fromtimestamp(0, timezone.utc)


class SourceFrame(NamedTuple):
    """One frame of a recording. Its pixels are converted only when `decode_image` is called."""

    camera: str  # Its topic in a bag, and otherwise empty.
    offset_s: float  # From the start of the recording.
    capture_time: datetime | None  # None if the recording has no date.
    header: FrameHeader
    # Returns upright 8- or 16-bit pixels at full range. Raises PhysMambaError if the frame is damaged.
    decode_image: Callable[[], ImageFrame]
    av_frame: Any = None  # A video file's frame as FFmpeg decoded it, with its colour tags.
    pixel_aspect_ratio: Fraction = Fraction(1)  # The displayed width over height of a decoded pixel.


# Maps a frame's HxWx3 RGB pixels to the panels, each of that size, that the output shows side by side.
RenderFunction = Callable[[Pixels, SourceFrame], list[Pixels]]


class TimedMessage(NamedTuple):
    """A serialised ROS message, and its playback time."""

    timestamp_s: float  # On the recording's own clock.
    msgtype: str
    data: bytes
    topic: str = ""  # The image or range topic that a player publishes it for.


def create_file_frame(
    offset_s: float, start_time: datetime | None, decode_rgb: Callable[[], Pixels], av_frame: Any = None
) -> SourceFrame:
    """Return a photo or video frame with a synthetic ROS header. `start_time` is the first frame's capture time."""
    header = FrameHeader(round(offset_s * 1e9), DEFAULT_FRAME_ID)
    capture_time = start_time + timedelta(seconds=offset_s) if start_time else None
    return SourceFrame("", offset_s, capture_time, header, lambda: ImageFrame(header, decode_rgb()), av_frame)


class FrameSource(ABC):
    """The frames of a recording within `time_range`. A subclass must implement only `iter_frames`.

    Each call of `iter_frames` or `iter_images` starts from the beginning, so a source can be read several times.
    """

    def __init__(self, path: Path, time_range: TimeRange) -> None:
        self.path = path
        self.time_range = time_range
        self.cameras = [""]  # Each value that a frame's `camera` takes.
        self.frame_count: int | None = None  # None if unknown.
        self.duration: float | None = None  # Of the whole recording, in seconds. None if unknown.
        self.gps_position: tuple[float, float] | None = None  # Latitude and longitude, in degrees.
        self._reported_frames: set[tuple[str, float]] = set()

    @abstractmethod
    def iter_frames(self) -> Iterator[SourceFrame]:
        """Yield the frames of all cameras, in recording order."""

    def iter_continuous_frames(self) -> Iterator[SourceFrame]:
        """Yield the frames with offsets that exclude any jumps of the recorder's clock, as a video needs them."""
        return self.iter_frames()

    def iter_images(self, frames: Iterable[SourceFrame] | None = None) -> Iterator[tuple[SourceFrame, ImageFrame]]:
        """Decode `frames`, by default all frames. An unreadable frame is reported and skipped."""
        for frame in self.iter_frames() if frames is None else frames:
            try:
                image = frame.decode_image()
            except PhysMambaError as error:
                self.report_error(frame, error)
            else:
                yield frame, image

    def iter_messages(self) -> Iterator[TimedMessage]:
        """Yield the frames as Image messages, with stamps that start at the current time."""
        start_ns = time.time_ns()
        for frame, image in self.iter_images():
            header = FrameHeader(start_ns + round(frame.offset_s * 1e9), DEFAULT_FRAME_ID)
            data = image_messages.encode_raw_image(image._replace(header=header))
            yield TimedMessage(frame.offset_s, image_messages.IMAGE_MSGTYPE, data)

    def report_error(self, frame: SourceFrame, error: PhysMambaError) -> None:
        """Log an unusable frame and add it to `error_count`, once even if several passes report it."""
        key = frame.camera, frame.offset_s
        if key not in self._reported_frames:
            self._reported_frames.add(key)
            log.warning("%s", error)

    @property
    def error_count(self) -> int:
        """The number of unreadable parts. All are logged by the time the source is closed."""
        return len(self._reported_frames)

    def build_no_frames_error(self) -> PhysMambaError:
        """Return the error for a source that yielded no image."""
        message = f"{self.path}: no frame can be read"
        if self.time_range != FULL_TIME_RANGE:
            message += f" {self.time_range}"
        if self.duration and self.time_range.start >= self.duration:
            message += f"; the recording is only {self.duration:.1f} s long"
        return PhysMambaError(message)
