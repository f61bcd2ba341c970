"""Marine snow removal on the CPU. `reference.remove_snow` defines it. Spots are sparse, so only the search is SIMD."""

import math

import numpy as np

from ..arrays import get_white_level
from ..frame_numba import flatten_rows
from ..jit import compile_kernel
from ..simd_fixed import FIXED_LANE_COUNT, LEVEL, load_fixed, select_min, store_fixed
from .constants import BLUE_WEIGHT, GREEN_WEIGHT, MAX_SNOW_CHROMA, MAX_SNOW_LUMA, RED_WEIGHT, get_snow_ring
from .planes_numba import MARGIN, Array, compile_inline, get_row_start

_ROUNDING_ERROR = 8  # Bounds the error of a difference in a luma plane. Candidates are checked again in the frame.


@compile_inline
def _read_pixel(frame: Array, y: int, x: int) -> tuple[float, float, float]:
    """Return Y, B - Y and R - Y of a pixel in the frame's own units. Coordinates past the frame are clamped."""
    row = frame[min(y, len(frame) - 1)]
    index = min(3 * x, frame.shape[1] - 3)
    luma = RED_WEIGHT * row[index] + GREEN_WEIGHT * row[index + 1] + BLUE_WEIGHT * row[index + 2]
    return luma, row[index + 2] - luma, row[index] - luma


@compile_inline
def _read_half_pixel(frame: Array, half_luma: Array, y: int, x: int) -> tuple[float, float, float]:
    """`_read_pixel` at half resolution."""
    top = 2 * min(max(y, 0), len(half_luma) - 1)
    left = 2 * min(max(x, 0), half_luma.shape[1] - 2 * MARGIN - 1)
    luma = blue = red = 0.0
    for corner in range(4):
        pixel = _read_pixel(frame, top + corner // 2, left + corner % 2)
        luma = luma + pixel[0]
        blue = blue + pixel[1]
        red = red + pixel[2]
    return luma / 4, blue / 4, red / 4


@compile_inline
def _measure_row_excess(half_luma: Array, y: int, offsets: Array, excess: Array) -> None:
    """Write how far each pixel in row `y` exceeds the brightest point of its ring."""
    start = get_row_start(half_luma, y)
    for x in range(0, len(excess), FIXED_LANE_COUNT):
        store_fixed(excess, x, load_fixed(half_luma, start + x))
    for index in range(len(offsets)):
        point = get_row_start(half_luma, y + offsets[index, 0]) + offsets[index, 1]
        for x in range(0, len(excess), FIXED_LANE_COUNT):
            difference = load_fixed(half_luma, start + x) - load_fixed(half_luma, point + x)
            store_fixed(excess, x, select_min(load_fixed(excess, x), difference))


@compile_inline
def _remove_spot(
    frame: Array, half_luma: Array, y: int, x: int, offsets: Array, reach: int, threshold: float, level: int, out: Array
) -> None:
    """If half-resolution (y, x) is a spot, limit luma around it to the ring's mean. `level` is 1 or 257."""
    luma, blue, red = _read_half_pixel(frame, half_luma, y, x)
    for neighbor in range(9):
        if luma < _read_half_pixel(frame, half_luma, y + neighbor // 3 - 1, x + neighbor % 3 - 1)[0]:
            return
    ring_luma = ring_blue = ring_red = ring_max = 0.0
    for index in range(len(offsets)):
        point = _read_half_pixel(frame, half_luma, y + offsets[index, 0], x + offsets[index, 1])
        ring_max = max(ring_max, point[0])
        ring_luma += point[0] / len(offsets)
        ring_blue += point[1] / len(offsets)
        ring_red += point[2] / len(offsets)
    is_colored = math.hypot(blue - ring_blue, red - ring_red) >= MAX_SNOW_CHROMA * (luma - ring_luma)
    if is_colored or not ring_max + threshold * level < luma < MAX_SNOW_LUMA * level:
        return
    for row in range(max(2 * (y - reach), 0), min(2 * (y + reach + 1), len(frame))):
        for column in range(max(2 * (x - reach), 0), min(2 * (x + reach + 1), frame.shape[1] // 3)):
            snow = _read_pixel(frame, row, column)[0] - ring_luma
            for index in range(3 * column, 3 * column + 3):
                out[row, index] = min(out[row, index], max(frame[row, index] - snow + 0.5, 0))


@compile_kernel()
def _remove_spots(
    frame: Array, half_luma: Array, offsets: Array, reach: int, threshold: float, level: int, out: Array
) -> None:
    excess = np.empty(half_luma.shape[1] - 2 * MARGIN, np.int16)
    min_excess = int(threshold * LEVEL) - _ROUNDING_ERROR
    for y in range(len(half_luma)):
        _measure_row_excess(half_luma, y, offsets, excess)
        for x in range(len(excess)):
            if excess[x] > min_excess:
                _remove_spot(frame, half_luma, y, x, offsets, reach, threshold, level, out)


def remove_snow(frame: Array, frame_planes: tuple[Array, Array], threshold: float) -> Array:
    """See `reference.remove_snow`."""
    half_luma = frame_planes[1][0]
    _, reach, offsets = get_snow_ring(len(half_luma), half_luma.shape[1] - 2 * MARGIN)
    out = frame.copy()
    settings = np.array(offsets), reach, float(threshold), get_white_level(frame) // 255
    _remove_spots(flatten_rows(frame), half_luma, *settings, out.reshape(len(out), -1))
    return out
