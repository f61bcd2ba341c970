"""The spatial filter on the CPU. `reference` defines it."""

from typing import Any

import numpy as np

from ..frame_numba import flatten_rows
from ..jit import compile_kernel
from ..parallel import run_bands
from ..simd import fetch_cache_line
from ..simd_fixed import (
    FIXED_LANE_COUNT,
    LEVEL,
    UNIT,
    clamp_magnitude,
    compute_average,
    compute_excess,
    get_fixed_magnitude,
    interleave_high_halves,
    interleave_low_halves,
    load_fixed,
    load_fixed_rgb,
    select_max,
    store_fixed,
    store_fixed_rgb,
)
from .constants import (
    BLOCK,
    BLUE_WEIGHT,
    DILATIONS,
    GREEN_WEIGHT,
    HALF_BLOCK,
    LIMIT_SLOPE,
    NOISE_REDUCTION,
    RED_WEIGHT,
)
from .planes_numba import (
    MARGIN,
    Array,
    blur_binomial,
    compile_inline,
    compute_chroma,
    compute_luma,
    convert_to_fixed,
    copy_padded_row,
    fill_margins,
    get_row_start,
    load_block_pair,
)

_HALO = DILATIONS[1] + 1  # Half-resolution rows that an output row reads on each side, after the first mean.
_RING = 8  # Rows in a ring buffer: a power of two, and more than 2 * DILATIONS[1].
_WIDE_RING = 4  # The same for the rows that are upsampled, of which three are in use.


@compile_inline
def _compute_mean_step(plane: Array, above: int, center: int, below: int, dilation: int) -> Any:
    """Return the 3x3 mean minus the centre value, at the flat indices of three rows. Columns are `dilation` apart."""
    upper = compute_average(load_fixed(plane, above - dilation), load_fixed(plane, above + dilation))
    lower = compute_average(load_fixed(plane, below - dilation), load_fixed(plane, below + dilation))
    horizontal = compute_average(load_fixed(plane, center - dilation), load_fixed(plane, center + dilation))
    vertical = compute_average(load_fixed(plane, above), load_fixed(plane, below))
    neighbors = compute_average(compute_average(upper, lower), compute_average(horizontal, vertical))
    return (neighbors - load_fixed(plane, center)) * (8 / 9)


@compile_inline
def _reduce_limit(limit: Any, weight: Any) -> Any:
    """Lower a spatial limit where the temporal filter has removed noise."""
    return limit - limit * (weight * NOISE_REDUCTION)


@compile_inline
def _smooth_row(
    source: Array, rows: tuple[int, int, int], dilation: int, half_planes: Array, y: int, limits: Array, target: Array
) -> None:
    """Write row `y` of the ring buffer `target`: the local mean of luma, and chroma moved towards its local mean."""
    source_size = source[0].size
    target_size = target[0].size
    above = get_row_start(source, rows[0])
    center = get_row_start(source, rows[1])
    below = get_row_start(source, rows[2])
    start = get_row_start(target, y % target.shape[1])
    weights = 3 * half_planes[0].size + get_row_start(half_planes, y)
    for column in range(0, len(limits), 2):
        x = column * HALF_BLOCK
        luma_step = _compute_mean_step(source, above + x, center + x, below + x, dilation)
        blue = x + source_size
        blue_step = _compute_mean_step(source, above + blue, center + blue, below + blue, dilation)
        red = blue + source_size
        red_step = _compute_mean_step(source, above + red, center + red, below + red, dilation)
        magnitude = select_max(get_fixed_magnitude(blue_step), get_fixed_magnitude(red_step))
        limit = _reduce_limit(load_block_pair(limits, column), load_fixed(half_planes, weights + x))
        limit = compute_excess(limit, magnitude * LIMIT_SLOPE)
        index = start + x
        store_fixed(target, index, load_fixed(source, center + x) + luma_step)
        store_fixed(target, index + target_size, load_fixed(source, center + blue) + clamp_magnitude(blue_step, limit))
        store_fixed(
            target, index + 2 * target_size, load_fixed(source, center + red) + clamp_magnitude(red_step, limit)
        )
    for plane in range(3):
        fill_margins(target, plane * target_size + start, len(limits) * HALF_BLOCK)


@compile_inline
def _interpolate_quarter(near: Any, far: Any) -> Any:
    return compute_average(near, compute_average(near, far))


@compile_inline
def _upsample_row(smoothed: Array, y: int, wide: Array) -> None:
    """Double the width of the one row in each plane of `smoothed`, into row `y` of the ring buffer `wide`."""
    for plane in range(3):
        source = plane * smoothed.shape[2] + MARGIN
        target = (plane * _WIDE_RING + y % _WIDE_RING) * wide.shape[2]
        for x in range(0, wide.shape[2] // 2, FIXED_LANE_COUNT):
            center = load_fixed(smoothed, source + x)
            even = _interpolate_quarter(center, load_fixed(smoothed, source + x - 1))
            odd = _interpolate_quarter(center, load_fixed(smoothed, source + x + 1))
            store_fixed(wide, target + 2 * x, interleave_low_halves(even, odd))
            store_fixed(wide, target + 2 * x + FIXED_LANE_COUNT, interleave_high_halves(even, odd))


@compile_inline
def _compose_row(
    pixels: Array, y: int, luma: Array, half_planes: Array, wide: Array, parameters: Array, out: Array, next_row: Array
) -> None:
    """Write full-resolution row `y` as interleaved 16-bit RGB, and prefetch the rows that are read next."""
    wide_size = wide[0].size
    above = get_row_start(luma, y - 1)
    center = get_row_start(luma, y)
    below = get_row_start(luma, y + 1)
    next_luma = get_row_start(luma, y + 2)
    far_y = min(max(y // 2 + 2 * (y % 2) - 1, 0), half_planes.shape[1] - 1)
    near = y // 2 % _WIDE_RING * wide.shape[2]
    far = far_y % _WIDE_RING * wide.shape[2]
    weights = 3 * half_planes[0].size + get_row_start(half_planes, y // 2)
    edge_thresholds = parameters[2, y // BLOCK]
    luma_limits = parameters[3, y // BLOCK]
    boosts = parameters[4, y // BLOCK]
    boost_limits = parameters[5, y // BLOCK]
    for column in range(len(boosts)):
        x = column * BLOCK
        fetch_cache_line(luma, next_luma + x)
        fetch_cache_line(next_row, 3 * x)
        weight = load_fixed(half_planes, weights + column * HALF_BLOCK)
        weight = interleave_low_halves(weight, weight)
        value = load_fixed(luma, center + x)
        mean = blur_binomial(luma, above + x, center + x, below + x)
        step = mean - value
        limit = compute_excess(_reduce_limit(luma_limits[column], weight), get_fixed_magnitude(step) * LIMIT_SLOPE)
        band = mean - _interpolate_quarter(load_fixed(wide, near + x), load_fixed(wide, far + x))
        boost = clamp_magnitude(band * boosts[column], boost_limits[column])
        red, green, blue = load_fixed_rgb(pixels, 3 * x)
        raw_luma = compute_luma(red, green, blue)
        luma_step = value - raw_luma + clamp_magnitude(step, limit) + boost

        index = wide_size + x
        blue_step = _interpolate_quarter(load_fixed(wide, near + index), load_fixed(wide, far + index))
        blue_step = blue_step - compute_chroma(blue, raw_luma)
        index += wide_size
        red_step = _interpolate_quarter(load_fixed(wide, near + index), load_fixed(wide, far + index))
        red_step = red_step - compute_chroma(red, raw_luma)
        magnitude = select_max(get_fixed_magnitude(blue_step), get_fixed_magnitude(red_step))
        margin = compute_excess(edge_thresholds[column], magnitude)
        blue_step = clamp_magnitude(blue_step, margin + margin)
        red_step = clamp_magnitude(red_step, margin + margin)
        blue_step = blue_step + blue_step  # From the units of chroma to those of luma.
        red_step = red_step + red_step
        green_step = blue_step * (-BLUE_WEIGHT / GREEN_WEIGHT) - red_step * (RED_WEIGHT / GREEN_WEIGHT)
        red = red + (luma_step + red_step)
        store_fixed_rgb(out, 3 * x, red, green + (luma_step + green_step), blue + (luma_step + blue_step))


@compile_kernel()
def _filter_rows(
    band: int, edges: Array, frame: Array, luma: Array, half_planes: Array, parameters: Array, out: Array
) -> None:
    """Filter rows of blocks in one pass. Ring buffers hold the half-resolution rows that are still needed."""
    _, half_height, stride = half_planes.shape
    width = luma.shape[1] - 2 * MARGIN
    ring = np.empty((3, _RING, stride), np.int16)
    smoothed = np.empty((3, 1, stride), np.int16)
    wide = np.empty((3, _WIDE_RING, width), np.int16)
    pixels = np.empty(3 * width, frame.dtype)
    padded_row = np.empty(3 * width, np.uint16)
    near, far = DILATIONS
    begin = edges[band] * HALF_BLOCK
    for y in range(max(begin - _HALO, 0), edges[band + 1] * HALF_BLOCK + _HALO):
        if y < half_height:
            _smooth_row(
                half_planes, (y - near, y, y + near), near, half_planes, y, parameters[0, y // HALF_BLOCK], ring
            )
        second_y = y - far
        if max(begin - 1, 0) <= second_y < half_height:
            rows = max(second_y - far, 0) % _RING, second_y % _RING, min(y, half_height - 1) % _RING
            _smooth_row(ring, rows, far, half_planes, second_y, parameters[1, second_y // HALF_BLOCK], smoothed)
            _upsample_row(smoothed, second_y, wide)
        half_y = y - _HALO
        for full_y in range(2 * max(half_y, begin), min(2 * half_y + 2, len(frame))):
            copy_padded_row(frame, full_y, pixels)
            row = out[full_y]
            is_padded = len(row) < len(padded_row)
            next_row = frame[min(full_y + 1, len(frame) - 1)]
            _compose_row(
                pixels, full_y, luma, half_planes, wide, parameters, padded_row if is_padded else row, next_row
            )
            for x in range(len(row) if is_padded else 0):
                row[x] = padded_row[x]


def filter_spatial(frame: Array, average: tuple[Array, Array], parameters: Array) -> Array:
    """See `reference.filter_spatial`."""
    out = np.empty(frame.shape, np.uint16)
    parameters = convert_to_fixed(parameters, (LEVEL / 2, LEVEL / 2, LEVEL / 2, LEVEL, UNIT, LEVEL))
    arguments = flatten_rows(frame), *average, parameters, out.reshape(len(out), -1)
    run_bands(_filter_rows, parameters.shape[1], *arguments)
    return out
