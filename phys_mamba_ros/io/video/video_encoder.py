"""Selects a video file's codec, pixel format and colour tags, and encodes its frames."""

import logging
import math
from fractions import Fraction
from typing import Any

from av.video.reformatter import ColorRange

from ..image import hdr
from ..image.image_io import Pixels, to_8_bit
from .color_conversion import BT601_CODE, ENCODER_OPTIONS, ColorConverter
from .tracks import QUICKTIME_SUFFIXES
from .video_reader import VideoReader

log = logging.getLogger(__name__)

# The containers that do not take H.264 or H.265.
CODECS_BY_SUFFIX = {
    ".webm": ("libvpx-vp9", {"crf": "24", "b": "0", "cpu-used": "4", "row-mt": "1"}),
    ".gif": ("gif", {}),
}
_8_BIT_SUFFIXES = (".avi", *CODECS_BY_SUFFIX)  # PyAV's VP9 encoder is built for 8 bits only.
_DEFAULT_TIME_BASE = Fraction(1, 90_000)
_MIN_H265_SIDE = 32
_MAX_UNORDERED_FRAMES = 2  # x265 leaves the decoding timestamps of so short a clip unset.


class VideoEncoder:
    """Adds a video stream to `output`, and encodes RGB frames for it.

    Args:
        output: The open PyAV container, whose file name ends in `suffix`.
        suffix: The lower-case extension.
        rgb: The first frame, (height, width, 3), which sets the size and the bit depth.
        av_frame: The first frame of `video`, whose colour tags the stream takes.
        video: The input, or None if that is not a video file.
        frame_rate: The nominal rate, in frames per second.
    """

    def __init__(
        self, output: Any, suffix: str, rgb: Pixels, av_frame: Any, video: VideoReader | None, frame_rate: Any
    ) -> None:
        height, width = rgb.shape[:2]
        can_store_10_bits = suffix not in _8_BIT_SUFFIXES and min(height, width) >= _MIN_H265_SIDE
        self._is_10_bit = video is not None and rgb.itemsize == 2 and can_store_10_bits
        # Few players and editors open 10-bit H.264, and nearly all open H.265's Main 10.
        codec, options = CODECS_BY_SUFFIX.get(suffix, ENCODER_OPTIONS["hevc" if self._is_10_bit else "h264"])
        if codec == "libx264" and video and av_frame.color_range == ColorRange.MPEG:
            # x264 omits a limited range tag unless some other field of the video signal type is set.
            options = options | {"x264-params": "videoformat=component"}
        self.stream = output.add_stream(codec, frame_rate, options)
        self._context = self.stream.codec_context
        self._context.height = height
        self._context.width = width
        self._context.thread_type = "AUTO"
        chroma = "444" if codec == "libx264" and (height % 2 or width % 2) else "420"
        self._context.pix_fmt = "pal8" if codec == "gif" else f"yuv{chroma}p{'10le' if self._is_10_bit else ''}"
        self.quicktime_tag = "hvc1" if codec == "libx265" else "avc1"
        if suffix in QUICKTIME_SUFFIXES:
            self._context.codec_tag = self.quicktime_tag  # Apple's players reject FFmpeg's default for H.265.
        self._time_base = av_frame.time_base if video else _DEFAULT_TIME_BASE
        if suffix == ".avi":
            self._time_base = 1 / frame_rate
        self._context.time_base = self._time_base
        self._set_color_tags(av_frame, video)
        self._converter = ColorConverter()
        self._previous_pts = -math.inf
        self._frame_count = 0

    def _set_color_tags(self, av_frame: Any, video: VideoReader | None) -> None:
        context = self._context
        if video and av_frame.color_trc in hdr.HDR_TRANSFER_NAMES:
            log.info("%s: its %s HDR is written as SDR", video.name, hdr.HDR_TRANSFER_NAMES[av_frame.color_trc])
        if not video or av_frame.color_trc in hdr.HDR_TRANSFER_NAMES:
            context.colorspace = context.color_primaries = context.color_trc = hdr.BT709_CODE
            context.color_range = ColorRange.MPEG
        else:
            is_yuv = not (av_frame.format.is_rgb or av_frame.format.has_palette)
            context.colorspace = av_frame.colorspace if is_yuv else BT601_CODE
            context.color_range = av_frame.color_range if is_yuv else ColorRange.MPEG
            context.color_primaries = av_frame.color_primaries
            context.color_trc = av_frame.color_trc

    def encode_frame(self, rgb: Pixels, timestamp_s: float) -> list[Any]:
        """Return the packets that are ready."""
        frame = self._converter.from_rgb(rgb if self._is_10_bit else to_8_bit(rgb), self._context)
        frame.time_base = self._time_base
        frame.pts = max(round(timestamp_s / self._time_base), self._previous_pts + 1)
        self._previous_pts = frame.pts
        self._frame_count += 1
        return self.stream.encode(frame)

    def flush_packets(self) -> list[Any]:
        packets = self.stream.encode(None)
        if self._frame_count <= _MAX_UNORDERED_FRAMES:
            for packet in packets:
                packet.dts = packet.pts
        return packets
