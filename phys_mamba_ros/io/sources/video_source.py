"""A video file as a source of frames."""

import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ...utils.time_range import FULL_TIME_RANGE, TimeRange
from ..image import hdr
from ..image.bit_depth import BitDepthScaler
from ..image.image_io import Pixels
from ..video import video_tags
from ..video.gopro_chapters import find_start_time
from ..video.video_reader import VideoReader
from .frame_source import FrameSource, SourceFrame, create_file_frame

log = logging.getLogger(__name__)

# The pixel formats in which a lossless codec stores a sensor's values, which may not fill all 16 bits.
_SENSOR_FORMATS = re.compile(r"(gray16|gbra?p16|(rgb|bgr)(48|a64)|bayer_[rgb]{4}16)[lb]e")


class VideoSource(FrameSource):
    """`video` is the open reader. Each pass after the first replaces it."""

    def __init__(self, path: Path, time_range: TimeRange, bits: int) -> None:
        super().__init__(path, time_range)
        self._bit_depth = BitDepthScaler(str(path), bits)
        self.video = VideoReader(path)
        self._has_started = False
        tags = self.video.container.metadata
        self._start_time = find_start_time(path, self.video)
        self.gps_position = video_tags.parse_gps_position(tags)
        self.frame_count = (self.video.stream.frames or None) if time_range == FULL_TIME_RANGE else None
        self.duration = self.video.duration
        for stream in self.video.video_streams[1:]:
            log.warning(
                "%s: only its first video stream is read, not stream %d; "
                "extract that with `ffmpeg -i INPUT -map 0:%d -c copy OUTPUT`",
                path, stream.index, stream.index,
            )  # fmt: skip

    def close(self) -> None:
        self.video.container.close()

    @property
    def error_count(self) -> int:
        return super().error_count + self.video.error_count

    def iter_frames(self, handle_other_packet: Callable[[Any], None] | None = None) -> Iterator[SourceFrame]:
        """Yield the frames, and call `handle_other_packet` with each packet of the other streams, such as audio."""
        if self._has_started:  # Not every container can seek back.
            self.close()
            self.video = VideoReader(self.path)
        self._has_started = True
        video = self.video
        video.stream.codec_context.thread_type = "AUTO"
        for av_frame in video.decode_frames(handle_other_packet, self.time_range):
            decode_rgb = partial(self._convert_frame, video, av_frame)
            frame = create_file_frame(video.get_timestamp(av_frame), self._start_time, decode_rgb, av_frame)
            yield frame._replace(pixel_aspect_ratio=video.pixel_aspect_ratio)

    def _convert_frame(self, video: VideoReader, av_frame: Any) -> Pixels:
        rgb = video.to_rgb(av_frame, keep_depth=True)
        is_sensor_data = (
            _SENSOR_FORMATS.fullmatch(av_frame.format.name) and av_frame.color_trc not in hdr.HDR_TRANSFER_NAMES
        )
        return self._bit_depth.to_full_range(rgb) if is_sensor_data else rgb
