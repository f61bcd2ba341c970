"""The motion-compensated recursive filter on the CPU. `reference` defines it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float64

from ..jit import compile_kernel
from ..parallel import run_bands
from ..simd import fetch_cache_line
from ..simd_fixed import (
    FIXED_LANE_COUNT,
    LEVEL,
    UNIT,
    broadcast_fixed,
    clamp_magnitude,
    compute_excess,
    get_fixed_magnitude,
    interleave_high_halves,
    interleave_low_halves,
    join_low_halves,
    load_fixed,
    multiply_integers,
    select_max,
    select_min,
    store_fixed,
)
from .constants import (
    BLOCK,
    CHROMA_ERROR_WEIGHT,
    CONFIDENCE_SLOPE,
    CUBIC_COEFFICIENT,
    FIRST_HISTORY_WEIGHT,
    HALF_BLOCK,
    HALF_PLANE_COUNT,
    HISTORY_GROWTH,
    MAX_ERROR,
    MAX_OVERHANG,
    MIN_AREA_THRESHOLD,
)
from .planes_numba import (
    MARGIN,
    Array,
    average_quads,
    blur_binomial,
    compile_inline,
    convert_to_fixed,
    fill_margins,
    fill_row_pair_margins,
    get_row_start,
    load_block_pair,
    load_quad_means,
)

# Differences are scaled by MIN_AREA_THRESHOLD / threshold. This is the square of one that equals the threshold.
_UNIT_ERROR = round(MIN_AREA_THRESHOLD * LEVEL) ** 2
_MAX_DIFFERENCE = math.isqrt(MAX_ERROR * _UNIT_ERROR - 1)
_CHROMA_SCALE = 2 * math.sqrt(CHROMA_ERROR_WEIGHT)
_CONFIDENCE_STEP = round(CONFIDENCE_SLOPE * UNIT / _UNIT_ERROR)


@compile_inline
def _get_cubic_weights(t: float) -> tuple[Any, Any, Any]:
    """Return the weights of the samples at -1, 1 and 2, for a position `t` in [0, 1)."""
    a = CUBIC_COEFFICIENT
    s = 1 - t
    near = ((a + 2) * s - a - 3) * s * s + 1
    return broadcast_fixed(a * t * s * s), broadcast_fixed(near), broadcast_fixed(a * s * t * t)


@compile_inline
def _interpolate_cubic(a: Any, b: Any, c: Any, d: Any, weights: tuple[Any, Any, Any]) -> Any:
    """This form has no rounding error in a flat region, where the recursion would accumulate it."""
    return b + ((a - b) * weights[0] + (d - b) * weights[2] + (c - b) * weights[1])


@compile_inline
def _sample_cubic(luma: Array, y: int, x: int, weights: tuple[Any, Any, Any]) -> Any:
    index = get_row_start(luma, y) + x
    a = load_fixed(luma, index)
    b = load_fixed(luma, index + 1)
    return _interpolate_cubic(a, b, load_fixed(luma, index + 2), load_fixed(luma, index + 3), weights)


@compile_inline
def _warp_luma(luma: Array, flow: Array, block_row: int, warped: Array) -> None:
    """Resample one row of blocks bicubically, into the (BLOCK, width) array `warped`."""
    for column in range(flow.shape[2]):
        u = 2.0 * flow[0, block_row, column]
        v = 2.0 * flow[1, block_row, column]
        across = _get_cubic_weights(u - math.floor(u))
        down = _get_cubic_weights(v - math.floor(v))
        left = min(max(column * BLOCK + math.floor(u) - 1, -MARGIN), luma.shape[1] - MARGIN - BLOCK - 3)
        top = block_row * BLOCK + math.floor(v)
        a = _sample_cubic(luma, top - 1, left, across)
        b = _sample_cubic(luma, top, left, across)
        c = _sample_cubic(luma, top + 1, left, across)
        for y in range(BLOCK):
            d = _sample_cubic(luma, top + y + 2, left, across)
            value = select_max(_interpolate_cubic(a, b, c, d, down), 0)
            store_fixed(warped, y * warped.shape[1] + column * BLOCK, value)
            a = b
            b = c
            c = d


@compile_inline
def _locate_half_block(plane: Array, flow: Array, block_row: int, column: int) -> tuple[int, int, float, float]:
    """Return the row and column where a block was at half resolution, and the fractions of both."""
    u = float64(flow[0, block_row, column])
    v = float64(flow[1, block_row, column])
    left = min(max(column * HALF_BLOCK + math.floor(u), -MARGIN), plane.shape[-1] - MARGIN - FIXED_LANE_COUNT - 1)
    return block_row * HALF_BLOCK + math.floor(v), left, v - math.floor(v), u - math.floor(u)


@compile_inline
def _sample_linear(planes: Array, first: int, second: int, fraction: Any) -> Any:
    """Interpolate a row of each of two blocks, from the flat indices `first` and `second` on."""
    left = join_low_halves(load_fixed(planes, first), load_fixed(planes, second))
    right = join_low_halves(load_fixed(planes, first + 1), load_fixed(planes, second + 1))
    return left + (right - left) * fraction


@compile_inline
def _warp_half_planes(planes: Array, flow: Array, block_row: int, warped: Array) -> None:
    """Resample one row of blocks bilinearly, in all planes but luma. A vector holds a row of two blocks."""
    plane_size = planes[0].size
    warped_size = warped[0].size
    for column in range(0, flow.shape[2], 2):
        first_top, first_left, first_down, first_across = _locate_half_block(planes, flow, block_row, column)
        second_top, second_left, second_down, second_across = _locate_half_block(planes, flow, block_row, column + 1)
        across = join_low_halves(first_across, second_across)
        down = join_low_halves(first_down, second_down)
        blue = red = weight = down  # The first iteration replaces these.
        for y in range(HALF_BLOCK + 1):
            first = plane_size + get_row_start(planes, first_top + y) + first_left
            second = plane_size + get_row_start(planes, second_top + y) + second_left
            next_blue = _sample_linear(planes, first, second, across)
            next_red = _sample_linear(planes, first + plane_size, second + plane_size, across)
            next_weight = _sample_linear(planes, first + 2 * plane_size, second + 2 * plane_size, across)
            if y:
                index = warped_size + get_row_start(warped, y - 1) + column * HALF_BLOCK
                store_fixed(warped, index, blue + (next_blue - blue) * down)
                store_fixed(warped, index + warped_size, red + (next_red - red) * down)
                store_fixed(warped, index + 2 * warped_size, weight + (next_weight - weight) * down)
            blue = next_blue
            red = next_red
            weight = next_weight


@compile_inline
def _square_difference(difference: Any, scale: Any) -> Any:
    scaled = select_min(get_fixed_magnitude(difference) * scale, _MAX_DIFFERENCE)
    return multiply_integers(scaled, scaled)


@compile_inline
def _measure_row_error(
    half_planes: Array, y: int, scales: Array, warped_luma: Array, warped: Array, luma: Array
) -> None:
    """Write the error of half-resolution row `y` to the first plane of `warped`, and prefetch its rows of `luma`."""
    width = warped_luma.shape[1]
    plane_size = half_planes[0].size
    warped_size = warped[0].size
    source = get_row_start(half_planes, y)
    start = get_row_start(warped, y % HALF_BLOCK)
    upper = 2 * (y % HALF_BLOCK) * width
    next_luma = get_row_start(luma, 2 * y)
    for column in range(0, len(scales), 2):
        x = column * HALF_BLOCK
        fetch_cache_line(luma, next_luma + 4 * x)
        fetch_cache_line(luma, next_luma + 4 * x + 2 * FIXED_LANE_COUNT)
        scale = load_block_pair(scales, column)
        mean = load_quad_means(warped_luma, upper + 2 * x, upper + width + 2 * x)
        error = _square_difference(mean - load_fixed(half_planes, source + x), scale)
        for plane in range(1, 3):
            previous = load_fixed(warped, plane * warped_size + start + x)
            difference = previous - load_fixed(half_planes, plane * plane_size + source + x)
            error = error + _square_difference(difference, scale * _CHROMA_SCALE)
        store_fixed(warped, start + x, error)


@compile_inline
def _is_outside(index: int, displacement: float, size: int) -> bool:
    """Return whether a half-resolution row or column was outside the last frame. Padding counts as the last index."""
    return not -MAX_OVERHANG <= min(index, size - 1) + displacement <= size - 1 + MAX_OVERHANG


@compile_inline
def _reject_outside(flow: Array, block_row: int, height: int, width: int, error: Array) -> None:
    """Give the greatest error to pixels that have just entered the frame, and fill the margins of `error`."""
    top = block_row * HALF_BLOCK
    for column in range(flow.shape[2]):
        u = flow[0, block_row, column]
        v = flow[1, block_row, column]
        left = column * HALF_BLOCK
        has_outside_row = _is_outside(top, v, height) or _is_outside(top + HALF_BLOCK - 1, v, height)
        if has_outside_row or _is_outside(left, u, width) or _is_outside(left + HALF_BLOCK - 1, u, width):
            for y in range(HALF_BLOCK):
                for x in range(left, left + HALF_BLOCK):
                    if _is_outside(top + y, v, height) or _is_outside(x, u, width):
                        error[y, MARGIN + x] = UNIT - 1
    for y in range(HALF_BLOCK):
        fill_margins(error, get_row_start(error, y), flow.shape[2] * HALF_BLOCK)


@compile_inline
def _blend_luma(luma: Array, index: int, previous: Any, weight: Any, threshold: Any) -> Any:
    value = load_fixed(luma, index)
    difference = previous - value
    margin = compute_excess(threshold, get_fixed_magnitude(difference))
    value = value + clamp_magnitude(difference, margin + margin) * weight
    store_fixed(luma, index, value)
    return value


@compile_inline
def _blend_row_pair(
    luma: Array, half_planes: Array, y: int, parameters: Array, warped_luma: Array, warped: Array, old_luma: Array
) -> None:
    """Blend the warped average into half-resolution row `y`, and prefetch `old_luma` for the next row of blocks."""
    width = warped_luma.shape[1]
    stride = luma.shape[1]
    plane_size = half_planes[0].size
    warped_size = warped[0].size
    row = y % HALF_BLOCK
    above = get_row_start(warped, row - 1)
    center = get_row_start(warped, row)
    below = get_row_start(warped, row + 1)
    start = get_row_start(half_planes, y)
    upper = get_row_start(luma, 2 * y)
    next_luma = get_row_start(luma, 2 * y + BLOCK + 2)
    thresholds = parameters[1, y // HALF_BLOCK]
    max_weights = parameters[2, y // HALF_BLOCK]
    for column in range(0, len(thresholds), 2):
        x = column * HALF_BLOCK
        fetch_cache_line(old_luma, next_luma + 4 * x)
        fetch_cache_line(old_luma, next_luma + 4 * x + 2 * FIXED_LANE_COUNT)
        margin = compute_excess(_UNIT_ERROR, blur_binomial(warped, above + x, center + x, below + x))
        confidence = multiply_integers(select_min(margin, (UNIT - 1) // _CONFIDENCE_STEP), _CONFIDENCE_STEP)
        weight = load_fixed(warped, 3 * warped_size + center + x) * HISTORY_GROWTH + FIRST_HISTORY_WEIGHT
        weight = select_min(weight, load_block_pair(max_weights, column)) * confidence
        store_fixed(half_planes, 3 * plane_size + start + x, weight)
        for plane in range(1, 3):
            value = load_fixed(half_planes, plane * plane_size + start + x)
            difference = load_fixed(warped, plane * warped_size + center + x) - value
            store_fixed(half_planes, plane * plane_size + start + x, value + difference * weight)

        similarity = multiply_integers(select_min(margin, _UNIT_ERROR - 1), UNIT // _UNIT_ERROR)
        threshold = load_block_pair(thresholds, column) * similarity * similarity
        source = 2 * (row * width + x)
        target = upper + 2 * x
        weights = interleave_low_halves(weight, weight)
        limits = interleave_low_halves(threshold, threshold)
        upper_left = _blend_luma(luma, target, load_fixed(warped_luma, source), weights, limits)
        lower_left = _blend_luma(luma, target + stride, load_fixed(warped_luma, source + width), weights, limits)
        source += BLOCK
        target += BLOCK
        weights = interleave_high_halves(weight, weight)
        limits = interleave_high_halves(threshold, threshold)
        upper_right = _blend_luma(luma, target, load_fixed(warped_luma, source), weights, limits)
        lower_right = _blend_luma(luma, target + stride, load_fixed(warped_luma, source + width), weights, limits)
        store_fixed(half_planes, start + x, average_quads(upper_left, upper_right, lower_left, lower_right))
    fill_row_pair_margins(luma, half_planes, y)


@compile_kernel()
def _filter_rows(
    band: int, edges: Array, luma: Array, half_planes: Array, old_luma: Array, old_half_planes: Array, flow: Array,
    parameters: Array, half_height: int, half_width: int,
) -> None:  # fmt: skip
    """Filter whole rows of blocks, each in buffers that fit in the L2 cache."""
    warped_luma = np.empty((BLOCK, luma.shape[1] - 2 * MARGIN), np.int16)
    warped = np.empty((HALF_PLANE_COUNT, HALF_BLOCK, half_planes.shape[2]), np.int16)
    for block_row in range(edges[band], edges[band + 1]):
        _warp_luma(old_luma, flow, block_row, warped_luma)
        _warp_half_planes(old_half_planes, flow, block_row, warped)
        for y in range(block_row * HALF_BLOCK, (block_row + 1) * HALF_BLOCK):
            _measure_row_error(half_planes, y, parameters[0, block_row], warped_luma, warped, luma)
        _reject_outside(flow, block_row, half_height, half_width, warped[0])
        for y in range(block_row * HALF_BLOCK, (block_row + 1) * HALF_BLOCK):
            _blend_row_pair(luma, half_planes, y, parameters, warped_luma, warped, old_luma)


def filter_temporal(
    planes: tuple[Array, Array], average: tuple[Array, Array], flow: Array, parameters: Array, size: Sequence[int]
) -> tuple[Array, Array]:
    """See `reference.filter_temporal`. The result overwrites `planes`."""
    scales = MIN_AREA_THRESHOLD / np.maximum(parameters[:1], MIN_AREA_THRESHOLD)
    parameters = convert_to_fixed(np.concatenate([scales, parameters[1:]]), (UNIT, LEVEL, UNIT))
    arguments = *planes, *average, np.ascontiguousarray(flow), parameters, *((side + 1) // 2 for side in size)
    run_bands(_filter_rows, flow.shape[1], *arguments)
    return planes
