"""Numba kernels that downsample and correct integer frames on the CPU. `reference` defines both."""

from functools import lru_cache
from typing import Any

import numpy as np
from numba import float32, uint64
from numpy.typing import NDArray

from .arrays import compute_row_stride, get_white_level
from .correction import COEFFICIENT_COUNT, CURVE_INDEX, GAIN_INDEX, MATRIX_INDEX, OFFSET_INDEX
from .jit import acquire_thread_pool, compile_kernel
from .parallel import run_parallel
from .simd import (
    LANE_COUNT,
    clamp_vector,
    fetch_cache_line,
    has_lane_above,
    load_vector,
    select_greater,
    select_lesser,
    store_rgb,
)

Array = NDArray[Any]
compile_leaf = compile_kernel(no_cpython_wrapper=True, _nrt=False)


def flatten_rows(frame: Array) -> Array:
    """Return a (height, 3 * width) view. It is always read-only, since Numba would recompile for a writable one."""
    rows = np.ascontiguousarray(frame).reshape(len(frame), -1)
    rows.flags.writeable = False
    return rows if rows.flags.aligned else flatten_rows(frame.copy())


@compile_kernel(_nrt=False)
def _downsample_rows(frame: Array, row_stride: int, white_level: int, sums: Array, cell_means: Array) -> None:
    size = cell_means.shape[1]
    width = frame.shape[1] // 3
    height = (len(frame) - row_stride // 2 + row_stride - 1) // row_stride
    for i in range(size):
        top = i * height // size
        bottom = -(-(i + 1) * height // size)
        for x in range(3 * width):
            sums[x] = 0
        for y in range(top, bottom):
            row = frame[row_stride // 2 + y * row_stride]
            for x in range(3 * width):
                sums[x] += row[x]
        for j in range(size):
            left = j * width // size
            right = -(-(j + 1) * width // size)
            r = g = b = 0
            for x in range(left, right):
                r += sums[uint64(3 * x)]
                g += sums[uint64(3 * x + 1)]
                b += sums[uint64(3 * x + 2)]
            scale = float32(1) / float32(white_level * (bottom - top) * (right - left))
            cell_means[0, i, j], cell_means[1, i, j], cell_means[2, i, j] = r * scale, g * scale, b * scale


def downsample_frame(frame: Array, size: int) -> NDArray[np.float32]:
    """See `reference.downsample_frame`."""
    cell_means = np.empty((3, size, size), np.float32)
    sums = np.empty(frame[0].size, np.uint32)
    _downsample_rows(
        flatten_rows(frame), compute_row_stride(len(frame), size), get_white_level(frame), sums, cell_means
    )
    return cell_means


# The correction is applied one row at a time, on planar channels, so that every loop vectorises.


@compile_leaf
def _split_planes(row: Array, planes: Array) -> None:
    """Split an interleaved RGB row into three planes, padded with the edge pixel on either side."""
    width = len(row) // 3
    stride = len(planes) // 3
    r, g, b = planes[1:], planes[stride + 1 :], planes[2 * stride + 1 :]
    for x in range(width):
        r[x], g[x], b[x] = row[3 * x], row[3 * x + 1], row[3 * x + 2]
    for start in range(0, len(planes), stride):
        planes[start] = planes[start + 1]
        planes[start + width + 1] = planes[start + width]


@compile_leaf
def _compute_detail(above: Array, row: Array, below: Array, sums: Array, detail: Array) -> None:
    """Compute nine times each value's difference from its 3x3 mean, in integers."""
    for x in range(len(sums)):
        sums[x] = above[x] + row[x] + below[x]
    for x in range(len(sums) - 2):
        detail[x] = 9 * row[x + 1] - sums[x] - sums[x + 1] - sums[x + 2]


@compile_leaf
def _correct_row(
    pixels: Array, detail: Array, row_coefficients: Array, slope: Array, span_starts: Array, fractions: Array,
    white_level: int, out: Array, next_in: Array, next_out: Array,
) -> None:  # fmt: skip
    """Correct one row. Between adjacent cell centres, each coefficient is linear in x.

    This is the slowest loop and accesses no frame memory, so it prefetches the next input and output rows.
    """

    stride = len(pixels) // 3

    def load_sharpened(index: int, gain: Any) -> Any:
        return gain * load_vector(detail, index) + load_vector(pixels, index + 1)

    def interpolate_coefficient(index: int, fraction: Any) -> Any:
        return fraction * slope[uint64(index)] + row_coefficients[uint64(index)]

    def correct_channel(c: int, cell: int, fraction: Any, rgb: Any) -> Any:
        value = interpolate_coefficient(cell + OFFSET_INDEX + c, fraction)
        for i in range(3):
            weight = interpolate_coefficient(cell + MATRIX_INDEX + 3 * c + i, fraction)
            if i == c:
                weight = interpolate_coefficient(cell + CURVE_INDEX + c, fraction) * rgb[c] + weight
            value = weight * rgb[i] + value
        return value

    def compute_highlight_scale(x: int, peak: Any) -> Any:  # See `limit_highlights`.
        red = load_vector(pixels, x + 1)
        green = load_vector(pixels, stride + x + 1)
        blue = load_vector(pixels, 2 * stride + x + 1)
        median = clamp_vector(blue, select_lesser(red, green), select_greater(red, green))
        median = median * (1 / np.iinfo(pixels.dtype).max)
        overshoot = select_greater(peak - (white_level + 0.5), 0) * (1 / white_level)
        return 1 / (1 + overshoot * (1 - median * median))

    for span in range(len(span_starts) - 1):
        cell = span * COEFFICIENT_COUNT
        for x in range(
            span_starts[span], span_starts[span + 1], LANE_COUNT
        ):  # The next span overwrites what this one overshoots.
            fetch_cache_line(next_in, 3 * x)
            fetch_cache_line(next_out, 3 * x)
            x_fraction = load_vector(fractions, x)
            gain = interpolate_coefficient(cell + GAIN_INDEX, x_fraction)
            rgb = load_sharpened(x, gain), load_sharpened(stride + x, gain), load_sharpened(2 * stride + x, gain)
            red = correct_channel(0, cell, x_fraction, rgb)
            green = correct_channel(1, cell, x_fraction, rgb)
            blue = correct_channel(2, cell, x_fraction, rgb)
            peak = select_greater(select_greater(red, green), blue)
            if has_lane_above(peak, white_level):
                scale = compute_highlight_scale(x, peak)
                rounding = 0.5 - 0.5 * scale  # Each value includes 0.5 for rounding, which must not be scaled.
                red = select_lesser(red * scale + rounding, white_level)
                green = select_lesser(green * scale + rounding, white_level)
                blue = select_lesser(blue * scale + rounding, white_level)
            store_rgb(out, 3 * x, select_greater(red, 0), select_greater(green, 0), select_greater(blue, 0))


@compile_kernel(_nrt=False)
def _correct_band(
    band: int, frame: Array, grid: Array, span_starts: Array, fractions: Array, white_level: int, out: Array,
    rings: Array, row_buffers: Array, sum_buffers: Array, coefficients: Array,
) -> None:  # fmt: skip
    height, length = frame.shape
    start = band * height // len(rings)
    stop = (band + 1) * height // len(rings)
    planes = rings[band]
    row_buffer = row_buffers[band]
    sums, detail = sum_buffers[band, 0], sum_buffers[band, 1]
    row_coefficients, slope = coefficients[band, 0], coefficients[band, 1]
    next_coefficients = row_coefficients[COEFFICIENT_COUNT:]
    for y in range(start - 2, stop):
        _split_planes(frame[min(max(y + 1, 0), height - 1)], planes[(y + 1) % 3])
        if y < start:
            continue
        pixels = planes[y % 3]
        grid_y = (y + 0.5) * (len(grid) - 2) / height + 0.5
        top = grid[int(grid_y)]
        bottom = grid[int(grid_y) + 1]
        fraction = float32(grid_y - int(grid_y))
        row = out[y]
        for i in range(len(row_coefficients)):
            row_coefficients[i] = top[i] + fraction * (bottom[i] - top[i])
        for i in range(len(next_coefficients)):
            slope[i] = next_coefficients[i] - row_coefficients[i]
        for i in range(GAIN_INDEX, len(row_coefficients), COEFFICIENT_COUNT):
            if row_coefficients[i]:  # Denoised video often has no gain.
                _compute_detail(planes[(y - 1) % 3], pixels, planes[(y + 1) % 3], sums, detail)
                break
        _correct_row(
            pixels,
            detail,
            row_coefficients,
            slope,
            span_starts,
            fractions,
            white_level,
            row_buffer,
            frame[min(y + 2, height - 1)],
            row,
        )
        for x in range(length):
            row[x] = row_buffer[x]


@compile_kernel(_nrt=False)
def _convert_grid_to_levels(correction: Array, white_level: int, output_level: int, grid: Array) -> None:
    """Fill a (rows + 2, columns + 2, 16) grid, with its edges repeated, as a polynomial from input to output levels."""
    rows, columns = correction.shape[1:]
    for i in range(rows + 2):
        for j in range(columns + 2):
            coefficients = grid[i, j]
            y = min(max(i - 1, 0), rows - 1)
            x = min(max(j - 1, 0), columns - 1)
            for c in range(COEFFICIENT_COUNT):
                coefficients[c] = correction[c, uint64(y), uint64(x)]
            for c in range(3):
                coefficients[MATRIX_INDEX + 4 * c] += float32(1) + coefficients[CURVE_INDEX + c]
                coefficients[OFFSET_INDEX + c] = coefficients[OFFSET_INDEX + c] * float32(output_level) + float32(0.5)
                coefficients[CURVE_INDEX + c] *= float32(-output_level / white_level**2)
            for c in range(MATRIX_INDEX, OFFSET_INDEX):
                coefficients[c] *= float32(output_level / white_level)
            coefficients[GAIN_INDEX] *= float32(1 / 9)


@lru_cache(16)
def _compute_spans(width: int, columns: int) -> tuple[Array, Array]:
    """Return the first pixel index past each cell centre, and each pixel's interpolation weight."""
    position = (np.arange(width + LANE_COUNT) + 0.5) * (columns / width) + 0.5
    return np.searchsorted(position[:width], np.arange(columns + 2)), (position % 1).astype(np.float32)


def _allocate_band_buffers(band_count: int, frame: Array, grid: Array, out: Array) -> tuple[Array, ...]:
    """Allocate the row buffers of `_correct_band`. A kernel that allocates takes longer to compile."""
    length = 3 * (frame.shape[1] + LANE_COUNT + 2)
    return (
        np.zeros((band_count, 3, length), frame.dtype),
        np.zeros((band_count, length), out.dtype),
        np.zeros((band_count, 2, length), np.int16 if frame.itemsize == 1 else np.int32),
        np.zeros((band_count, 2, grid[0].size), np.float32),
    )


def apply_correction(frame: Array, correction: Array, out: Array | None = None, dtype: Any = None) -> Array:
    """See `reference.apply_correction`. `out` must be contiguous, match the result, and not overlap `frame`."""
    height, width, _ = frame.shape
    _, rows, columns = correction.shape
    white_level = get_white_level(frame)
    out = np.empty(frame.shape, dtype or frame.dtype) if out is None else out
    grid = np.empty((rows + 2, columns + 2, COEFFICIENT_COUNT), np.float32)
    _convert_grid_to_levels(np.ascontiguousarray(correction, np.float32), white_level, get_white_level(out), grid)
    spans = _compute_spans(width, columns)
    inputs = flatten_rows(frame), grid.reshape(rows + 2, -1), *spans, get_white_level(out), out.reshape(height, -1)
    with acquire_thread_pool() as thread_count:
        band_count = min(thread_count, height)
        arguments = inputs + _allocate_band_buffers(band_count, frame, grid, out)
        if band_count > 1:
            run_parallel(_correct_band, band_count, *arguments)
            return out
    _correct_band(0, *arguments)  # A forked process must not enter OpenMP.
    return out
