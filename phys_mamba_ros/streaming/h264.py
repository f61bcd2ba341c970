"""Zero-latency H.264 encoding, in hardware if FFmpeg has a usable hardware encoder."""

import logging
from fractions import Fraction
from functools import cache
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange

from ..io.image.image_io import Pixels, to_8_bit
from ..io.ros_messages.image_messages import FrameHeader
from ..io.ros_messages.video_packets import PacketDecoder, VideoPacket
from ..io.video.color_conversion import BT601_CODE, ColorConverter
from ..utils.errors import PhysMambaError

log = logging.getLogger(__name__)

SOFTWARE_ENCODER = "libx264"
RTP_TIME_BASE = Fraction(1, 90000)
# In order of preference. The options disable frame delay, and repeat SPS and PPS at each forced key frame.
_ENCODER_OPTIONS = {
    "h264_nvenc": {"preset": "p3", "tune": "ull", "rc": "cbr", "zerolatency": "1", "delay": "0", "forced-idr": "1"},
    "h264_qsv": {"preset": "veryfast", "async_depth": "1", "forced_idr": "1"},
    "h264_amf": {"usage": "ultralowlatency", "rc": "cbr", "async_depth": "1", "forced_idr": "1"},
    "h264_v4l2m2m": {},
    SOFTWARE_ENCODER: {"preset": "ultrafast", "tune": "zerolatency", "forced-idr": "1", "x264-params": "deblock=0,0"},
}
# The rate control buffer holds this duration or this number of frames, whichever is longer, and at most 1 s.
_RATE_BUFFER_S = 0.2
_RATE_BUFFER_FRAMES = 4
_MAX_KEYFRAME_INTERVAL_S = 1.01
MIN_FRAME_INTERVAL_S = 0.002  # Matroska timestamps have a resolution of 1 ms.
_failed_encoders = set[str]()  # Encoders that passed `_is_encoder_usable` and failed later.


def validate_encoder_name(name: str) -> str:
    if name != "auto" and name not in _ENCODER_OPTIONS:
        raise PhysMambaError(f"encoder {name!r} is not one of auto, {', '.join(_ENCODER_OPTIONS)}")
    return name


def get_encoded_size(rgb: Pixels) -> tuple[int, int]:
    """Return the encoded (width, height). 4:2:0 needs even sizes, so an odd last row or column is cropped."""
    return rgb.shape[1] & ~1, rgb.shape[0] & ~1


def select_encoder(requested_name: str, size: tuple[int, int]) -> str:
    """Return `requested_name`, or the first hardware encoder for "auto", if usable at `size`; otherwise libx264."""
    for name in _ENCODER_OPTIONS if requested_name == "auto" else [requested_name]:
        if name == SOFTWARE_ENCODER or (name not in _failed_encoders and _is_encoder_usable(name, size)):
            return name
    log.warning("encoder %s does not work on this computer at %dx%d; using %s", requested_name, *size, SOFTWARE_ENCODER)
    return SOFTWARE_ENCODER


@cache
def _is_encoder_usable(name: str, size: tuple[int, int]) -> bool:
    """Encode a test stream, and decode it without its first packet.

    FFmpeg lists encoders whose hardware is missing, and some hardware encoders never repeat SPS and PPS.
    """
    width, height = size
    gray_image = np.full((height, width, 3), 128, np.uint8)
    decoder = PacketDecoder()
    try:
        encoder = H264Encoder(av.CodecContext.create(name, "w"), size, rate=4, bitrate=4_000_000)
        payloads = [bytes(packet) for index in range(8) for packet in encoder.encode_frame(gray_image, index / 4)]
        packets = [VideoPacket(FrameHeader(0, ""), "", payload) for payload in payloads[1:]]
        frames = [frame for packet in packets for frame in decoder.decode_packet(packet)]
    except (av.FFmpegError, ValueError):
        return False
    return len(payloads) > 6 and bool(frames) and abs(float(frames[-1].to_image().rgb.mean()) - 128) < 8


class H264Encoder:
    """Encodes RGB frames as H.264, with a key frame every second.

    Args:
        context: An unopened PyAV encoder context.
        size: (width, height), from `get_encoded_size`.
        rate: Frames per second.
        bitrate: Bits per second.
        pixel_aspect_ratio: A pixel's width divided by its height.
        is_file_output: Use constant quality, with a maximum of twice `bitrate`.
    """

    def __init__(
        self,
        context: Any,
        size: tuple[int, int],
        rate: float,
        bitrate: int,
        pixel_aspect_ratio: Fraction = Fraction(1),
        is_file_output: bool = False,
    ) -> None:
        self.size = size
        self.rate = rate
        self._pixel_aspect_ratio = pixel_aspect_ratio
        self._context = context
        self._converter = ColorConverter()
        buffer_duration_s = min(max(_RATE_BUFFER_S, _RATE_BUFFER_FRAMES / rate), 1)
        rate_options = {"maxrate": str(bitrate), "bufsize": str(round(bitrate * buffer_duration_s))}
        if is_file_output:
            rate_options = dict.fromkeys(rate_options, str(2 * bitrate))
            if context.name == SOFTWARE_ENCODER:
                rate_options["crf"] = "20"
        context.options = _ENCODER_OPTIONS[context.name] | rate_options
        context.width, context.height = size
        context.pix_fmt = "nv12" if context.name == "h264_qsv" else "yuv420p"
        context.time_base = RTP_TIME_BASE
        context.framerate = Fraction(rate).limit_denominator(100)
        context.bit_rate = bitrate
        context.sample_aspect_ratio = pixel_aspect_ratio
        context.max_b_frames = 0
        context.gop_size = 250  # `encode_frame` forces the key frames.
        context.colorspace = BT601_CODE
        context.color_range = ColorRange.MPEG
        context.thread_type = "SLICE"
        self._last_keyframe_s = -np.inf
        self._last_frame_s = -np.inf

    def has_format(self, size: tuple[int, int], pixel_aspect_ratio: Fraction) -> bool:
        return (size, pixel_aspect_ratio) == (self.size, self._pixel_aspect_ratio)

    def is_keyframe_due(self, timestamp_s: float) -> bool:
        """Return whether the frame after the one at `timestamp_s` would exceed the key frame interval."""
        next_timestamp_s = timestamp_s + min(timestamp_s - self._last_frame_s, 1)
        return next_timestamp_s - self._last_keyframe_s > _MAX_KEYFRAME_INTERVAL_S

    def encode_frame(self, rgb: Pixels, timestamp_s: float) -> list[Any]:
        """Return the packets of an HxWx3 frame. `timestamp_s` must increase by at least 1 ms per frame."""
        width, height = self.size
        frame = self._converter.from_rgb(to_8_bit(rgb[:height, :width]), self._context)
        frame.pts = round(timestamp_s / RTP_TIME_BASE)
        frame.time_base = RTP_TIME_BASE
        if self.is_keyframe_due(timestamp_s):
            frame.pict_type = PictureType.I
            self._last_keyframe_s = timestamp_s
        self._last_frame_s = timestamp_s
        try:
            return self._context.encode(frame)
        except av.FFmpegError:
            _failed_encoders.add(self._context.name)
            raise


class MonotonicTimeline:
    """Converts arrival times to strictly increasing seconds since the first frame."""

    def __init__(self) -> None:
        self._origin_s: float | None = None
        self._last_frame_s = -1.0

    def get_timestamp(self, arrival_time: float) -> float:
        self._origin_s = arrival_time if self._origin_s is None else self._origin_s
        self._last_frame_s = max(arrival_time - self._origin_s, self._last_frame_s + MIN_FRAME_INTERVAL_S)
        return self._last_frame_s
