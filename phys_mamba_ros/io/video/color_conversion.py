"""Converts video frames to RGB and back, by their own colour matrix and range."""

import threading
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter
from PIL import Image

from ..image import hdr
from ..image.image_io import Pixels, to_8_bit

BT601_CODE = 6
# By codec: the encoder and its settings, for recordings.
ENCODER_OPTIONS = {
    "h264": ("libx264", {"crf": "18", "preset": "veryfast"}),
    "hevc": ("libx265", {"crf": "18", "preset": "superfast", "x265-params": "log-level=none"}),
}
# The weights of red and blue in luma, by FFmpeg's colour space tag. An untagged video is BT.601.
_LUMA_WEIGHTS = {
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    BT601_CODE: (0.299, 0.114),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
# The chroma shifts in x and y of the formats that `yuv_numba` converts. FFmpeg's fast path darkens them by over a
# level, and its exact one is slow.
_CHROMA_SHIFTS = {
    f"{prefix}{subsampling}p": shifts
    for prefix in ("yuv", "yuvj")
    for subsampling, shifts in {420: (1, 1), 422: (1, 0), 440: (0, 1), 444: (0, 0)}.items()
}


def _resolve_colorspace(tag: int) -> int:
    return tag if tag in _LUMA_WEIGHTS else BT601_CODE


def _build_rgb_to_yuv_matrix(colorspace: int, is_full_range: bool) -> Pixels:
    """The 4x4 affine map from 8-bit RGB."""
    red, blue = _LUMA_WEIGHTS[_resolve_colorspace(colorspace)]
    y = np.array([red, 1 - red - blue, blue])
    rows = np.array([y, ((0, 0, 1) - y) / (2 - 2 * blue), ((1, 0, 0) - y) / (2 - 2 * red)])
    affine = np.eye(4)
    affine[:3, :3] = rows if is_full_range else rows * [[219], [224], [224]] / 255
    affine[:3, 3] = 0 if is_full_range else 16, 128, 128
    return affine


def _has_over_8_bits(frame: Any) -> bool:
    return frame.format.components[0].bits > 8


def _get_planes(frame: Any) -> list[Pixels]:
    return [np.ndarray((plane.height, plane.line_size), np.uint8, plane) for plane in frame.planes]


def _convert_planar_to_rgb(frame: Any) -> Pixels:
    from ...kernels import yuv_numba  # Numba is slow to import, and programs that read no video do not need it.

    is_full_range = frame.color_range == ColorRange.JPEG or "j" in frame.format.name
    matrix = np.linalg.inv(_build_rgb_to_yuv_matrix(frame.colorspace, is_full_range))[:3]
    return yuv_numba.convert_yuv_to_rgb(_get_planes(frame), frame.width, _CHROMA_SHIFTS[frame.format.name], matrix)


def _convert_rgb_to_planar(rgb: Pixels, encoder: Any) -> Any:
    from ...kernels import yuv_numba

    frame = av.VideoFrame(encoder.width, encoder.height, encoder.pix_fmt)
    if rgb.shape[:2] != (frame.height, frame.width):
        rgb = cv2.resize(rgb, (frame.width, frame.height), interpolation=cv2.INTER_AREA)
    matrix = _build_rgb_to_yuv_matrix(encoder.colorspace, encoder.color_range == ColorRange.JPEG)[:3]
    yuv_numba.convert_rgb_to_yuv(rgb, _get_planes(frame), _CHROMA_SHIFTS[encoder.pix_fmt], matrix)
    return frame


class ColorConverter:
    """Holds FFmpeg's conversion context from frame to frame. Threads may share it."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._lock = threading.Lock()

    def _reformat_frame(self, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            return self._reformatter.reformat(*arguments, **options)

    def to_rgb(self, frame: Any) -> Pixels:
        """A PyAV frame as HxWx3 RGB: uint8, or uint16 if it has over 8 bits. HDR becomes SDR, in uint16."""
        is_hdr = frame.color_trc in hdr.HDR_TRANSFER_NAMES
        if not is_hdr and frame.format.name in _CHROMA_SHIFTS:
            return _convert_planar_to_rgb(frame)
        rgb = self._reformat_frame(
            frame,
            format="rgb48le" if is_hdr or _has_over_8_bits(frame) else "rgb24",
            src_colorspace=_resolve_colorspace(frame.colorspace),
            src_color_range=frame.color_range,
            dst_color_range=ColorRange.JPEG,
        ).to_ndarray()
        return hdr.to_sdr(rgb, frame.color_trc, frame.color_primaries) if is_hdr else rgb

    def from_rgb(self, rgb: Pixels, encoder: Any) -> Any:
        """HxWx3 RGB as a PyAV frame with the size, format and colour tags of the codec context `encoder`."""
        if encoder.pix_fmt == "pal8":  # FFmpeg's own palette is fixed, with four levels of blue.
            image = Image.fromarray(to_8_bit(rgb)).resize((encoder.width, encoder.height)).quantize()
            palette = np.full((256, 4), 255, np.uint8)
            palette[:, 1:] = np.resize(image.getpalette() or [], (256, 3))
            return av.VideoFrame.from_ndarray((np.asarray(image), palette), "pal8")  # type: ignore[arg-type]
        if rgb.itemsize == 1 and encoder.pix_fmt in _CHROMA_SHIFTS:
            return _convert_rgb_to_planar(rgb, encoder)
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24" if rgb.itemsize == 1 else "rgb48le")
        frame.colorspace = _resolve_colorspace(
            encoder.colorspace
        )  # PyAV 17 ignores a `dst_colorspace` of BT.2020, and takes this.
        return self._reformat_frame(
            frame,
            encoder.width,
            encoder.height,
            encoder.pix_fmt,
            dst_colorspace=_resolve_colorspace(encoder.colorspace),
            src_color_range=ColorRange.JPEG,
            dst_color_range=encoder.color_range or ColorRange.MPEG,
        )
