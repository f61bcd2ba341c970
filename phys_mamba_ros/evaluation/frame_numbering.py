"""Numbers frames as in the whole recording, even if only a time range of it is read."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..io.ros_messages.image_messages import ImageFrame
from ..io.sources import FrameSource, SourceFrame, detect_source_type


def _count_video_frames_before(path: Path, seconds: float) -> int:
    """Count packets without decoding them. If their timestamps are unusable, assume a constant frame rate."""
    from ..io.video.video_reader import VideoReader

    with VideoReader(path) as video:
        constant_rate_count = round(seconds * video.frame_rate)
        if video.container.format.name == "avi":  # It stores no presentation times.
            return constant_rate_count
        frame_count = 0
        previous_dts = -math.inf
        for packet in video.container.demux(video.stream):
            if packet.size == 0:
                continue
            if packet.pts is None:
                return constant_rate_count
            if 0 <= video.get_timestamp(packet) < seconds:
                frame_count += 1
            if packet.dts is not None:
                if packet.dts < previous_dts:  # The encoder restarted.
                    return constant_rate_count
                if packet.dts * packet.time_base - video.start_time_s >= seconds:
                    break
                previous_dts = packet.dts
        return frame_count


def _count_skipped_frames(source: FrameSource, first_frame: SourceFrame) -> Counter[str]:
    """Count each camera's frames before `source.time_range`."""
    if source.time_range.start == 0:
        return Counter()
    if detect_source_type(source.path) != "bag":
        return Counter({first_frame.camera: _count_video_frames_before(source.path, first_frame.offset_s)})

    from ..io.bags.bag_reader import BagReader

    # A separate reader, so that damage outside the time range does not count as an error of `source`.
    with BagReader(source.path) as bag:
        start_ns, _ = bag.get_time_bounds(source.time_range)
        return Counter(message.connection.topic for message in bag.iter_messages(source.cameras, None, start_ns))


def iter_numbered_frames(source: FrameSource) -> Iterator[tuple[int, SourceFrame, ImageFrame]]:
    """Yield each readable frame of a video or a bag, with its number and its image. Each camera counts from 1."""
    frame_counts = None
    for frame in source.iter_frames():
        if frame_counts is None:
            frame_counts = _count_skipped_frames(source, frame)
        frame_counts[frame.camera] += 1
        for _, image in source.iter_images([frame]):
            yield frame_counts[frame.camera], frame, image
