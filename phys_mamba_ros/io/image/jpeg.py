"""JPEG segment parsing and decoding, and multi-threaded encoding, which libjpeg does not provide."""

import math
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import cv2
from numpy.typing import NDArray

# Markers, named as in ITU-T T.81.
SOF0 = 0xFFC0
RST0 = 0xFFD0
EOI = 0xFFD9
SOS = 0xFFDA
DQT = 0xFFDB
DRI = 0xFFDD

_MARKER_SIZE = 2
_SOF_HEIGHT_OFFSET = 5
_SOF_WIDTH_OFFSET = 7
_DRI_LENGTH = 4
_RESTART_MARKER_COUNT = 8
_MAX_RESTART_INTERVAL = 0xFFFF  # In MCUs.
_MIN_STRIP_PIXELS = 1 << 18  # For a smaller strip, the thread overhead exceeds the gain.


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Cached per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="jpeg")


def decode_jpeg(data: bytes) -> NDArray[Any]:
    """Decode a three-channel JPEG to the same HxWx3 RGB as Pillow, which needs two more copies to give an array."""
    import imagecodecs

    return imagecodecs.jpeg8_decode(data)


def encode_jpeg(pixels: NDArray[Any], quality: int, threads: int = 1) -> bytes:
    """Encode HxW grey or HxWx3 RGB uint8 pixels as a baseline JPEG.

    Each thread encodes a strip of rows as a separate JPEG. The strips have the same tables, so their scans can be
    joined with restart markers. The decoded pixels do not depend on `threads`.
    """
    height, width = pixels.shape[:2]
    strip_count = min(threads, height * width // _MIN_STRIP_PIXELS)
    if strip_count <= 1:
        return _encode_strip(pixels, quality)
    mcu_size = 16 if pixels.ndim == 3 else 8  # OpenCV subsamples chroma as 4:2:0.
    mcu_columns = math.ceil(width / mcu_size)
    mcu_rows = min(math.ceil(height / (mcu_size * strip_count)), _MAX_RESTART_INTERVAL // mcu_columns)
    strip_height = mcu_rows * mcu_size
    futures = [
        _get_thread_pool(os.getpid()).submit(_encode_strip, pixels[top : top + strip_height], quality)
        for top in range(strip_height, height, strip_height)
    ]
    first_strip = _encode_strip(pixels[:strip_height], quality)
    sof_offset = find_segment(first_strip, SOF0)
    sos_offset = find_segment(first_strip, SOS)
    scan_offset = _find_segment_end(first_strip, sos_offset)
    parts = [
        first_strip[: sof_offset + _SOF_HEIGHT_OFFSET],
        struct.pack(">H", height),
        first_strip[sof_offset + _SOF_WIDTH_OFFSET : sos_offset],
        struct.pack(">HHH", DRI, _DRI_LENGTH, mcu_rows * mcu_columns),
        first_strip[sos_offset:-_MARKER_SIZE],
    ]
    for index, future in enumerate(futures):
        parts.append(struct.pack(">H", RST0 + index % _RESTART_MARKER_COUNT))
        parts.append(future.result()[scan_offset:-_MARKER_SIZE])
    parts.append(struct.pack(">H", EOI))
    return b"".join(parts)


def _encode_strip(pixels: NDArray[Any], quality: int) -> bytes:
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def find_segment(data: bytes, marker: int) -> int:
    """Return the offset of the first header segment that has `marker`."""
    offset = _MARKER_SIZE
    while struct.unpack_from(">H", data, offset)[0] != marker:
        offset = _find_segment_end(data, offset)
    return offset


def _find_segment_end(data: bytes, offset: int) -> int:
    return offset + _MARKER_SIZE + struct.unpack_from(">H", data, offset + _MARKER_SIZE)[0]
