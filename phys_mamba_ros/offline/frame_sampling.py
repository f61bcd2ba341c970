"""Uniform frame sampling, for models that are fitted to a whole recording."""

from collections.abc import Callable, Collection
from typing import TypeVar

from ..io.ros_messages.image_messages import ImageFrame
from ..io.sources import FrameSource, SourceFrame
from ..utils.errors import PhysMambaError
from ..utils.progress import create_progress_bar
from ..utils.sampling import sample_uniformly

Sample = TypeVar("Sample")


def sample_frames(
    source: FrameSource, cameras: Collection[str], max_count: int, transform: Callable[[ImageFrame], Sample]
) -> list[Sample]:
    """Return `transform(image)` for up to `max_count` evenly spaced frames of `cameras`. Reports damaged frames."""

    def load_sample(frame: SourceFrame) -> list[Sample]:
        try:
            image = frame.decode_image()
        except PhysMambaError as error:
            source.report_error(frame, error)
            return []
        return [transform(image)]

    count = source.frame_count and source.frame_count * len(cameras) // len(source.cameras)
    with create_progress_bar() as bar:
        selected_frames = (frame for frame in source.iter_frames() if frame.camera in cameras)
        frames = bar.track(selected_frames, count, description="sample")
        return [sample for loaded in sample_uniformly(frames, max_count, load_sample, count) for sample in loaded]
