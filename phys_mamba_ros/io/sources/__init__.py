"""A common interface to the frames of a photo, a directory of photos, a video or a bag.

To add a source type, subclass `FrameSource` in a module of this package, and register it in `detect_source_type` and
`open_source`. Each type is imported on first use, so opening a photo loads neither FFmpeg nor the bag libraries.
"""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from ...utils import defaults
from ...utils.errors import PhysMambaError
from ...utils.files import is_special_file, require_path
from ...utils.time_range import FULL_TIME_RANGE, TimeRange
from ..bags.bag_paths import is_bag
from ..image import image_io
from .frame_source import DEFAULT_FRAME_ID, FrameSource, RenderFunction, SourceFrame, TimedMessage
from .photo_source import PhotoSource

__all__ = [
    "DEFAULT_FRAME_ID",
    "FrameSource",
    "PhotoSource",
    "RenderFunction",
    "SourceFrame",
    "TimedMessage",
    "detect_source_type",
    "open_source",
    "iter_recorded_messages",
]

SourceType = Literal["bag", "directory", "photo", "video"]


def detect_source_type(path: Path) -> SourceType:
    """Return the type of `path`, judged by file names. Raises PhysMambaError unless it is a file or a directory."""
    if is_special_file(require_path(path)):
        raise PhysMambaError(f"{path}: not a regular file or a directory")
    if is_bag(path):
        return "bag"
    if path.name == "metadata.yaml" and is_bag(path.parent):
        raise PhysMambaError(f"{path}: this file only describes a bag; give the directory that it is in")
    if path.is_dir():
        return "directory"
    return "photo" if image_io.is_photo(path) else "video"


@contextmanager
def open_source(
    path: Path,
    topics: Collection[str] | None = None,
    time_range: TimeRange = FULL_TIME_RANGE,
    bits: int = defaults.BITS,
    rate: float = defaults.FRAME_RATE,
) -> Iterator[FrameSource]:
    """Open a recording for the duration of a `with` block.

    Args:
        path: A photo, a directory of photos, a video or a bag.
        topics: The cameras to read from a bag; by default, all of them.
        time_range: The part of the recording to read.
        bits: The significant bits of 16-bit samples; 0 detects them from the frames.
        rate: The frame rate assigned to photos, in frames per second.

    Raises:
        PhysMambaError: `path` does not exist or cannot be opened, or a topic is not in the bag.

    Example:
        with open_source(Path("dive.mp4")) as source:
            for frame, image in source.iter_images():
                print(frame.offset_s, image.rgb.shape)
    """
    source_type = detect_source_type(path)
    if source_type == "bag":
        from .bag_source import open_bag_source

        with open_bag_source(path, topics, time_range, bits) as bag:
            yield bag
    elif source_type == "video":
        from .video_source import VideoSource

        with closing(VideoSource(path, time_range, bits)) as video:
            yield video
    else:
        yield PhotoSource(path, time_range, rate, bits)


def iter_recorded_messages(
    path: Path, rate: float, topic: str = "", bits: int = defaults.BITS
) -> Iterator[TimedMessage]:
    """Yield one pass over a recording as ROS messages. A bag's 16-bit frames keep their recorded values.

    Other recordings are played in 8 bits, and `bits` is as for `open_source`.
    """
    bits = 16 if detect_source_type(path) == "bag" else bits
    with open_source(path, [topic] if topic else None, bits=bits, rate=rate) as source:
        yield from source.iter_messages()
