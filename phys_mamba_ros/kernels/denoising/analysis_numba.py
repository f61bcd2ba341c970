"""Conversion of a frame to planes on the CPU, and the measure of its detail. `reference` defines both."""

import numpy as np
from numba import float32

from ..frame_numba import flatten_rows
from ..jit import compile_kernel
from ..parallel import run_bands
from ..simd_fixed import (
    FIXED_LANE_COUNT,
    LEVEL,
    broadcast_fixed,
    get_fixed_magnitude,
    load_fixed,
    load_fixed_rgb,
    select_even_lanes,
    select_odd_lanes,
    store_fixed,
)
from .constants import BLOCK, HALF_BLOCK, HALF_PLANE_COUNT, get_block_counts
from .planes_numba import (
    MARGIN,
    Array,
    allocate_planes,
    average_quads,
    compile_inline,
    compute_chroma,
    compute_luma,
    copy_padded_row,
    fill_row_pair_margins,
    get_row_start,
)


@compile_inline
def _accumulate_diagonal_detail(plane: Array, upper: int, width: int, sums: Array) -> None:
    """Add the magnitudes of the diagonal Haar coefficients of two rows to `sums`."""
    lower = upper + plane.shape[-1]
    for x in range(0, width, 2 * FIXED_LANE_COUNT):
        left = load_fixed(plane, upper + x) - load_fixed(plane, lower + x)
        right = load_fixed(plane, upper + x + FIXED_LANE_COUNT) - load_fixed(plane, lower + x + FIXED_LANE_COUNT)
        coefficients = (select_even_lanes(left, right) - select_odd_lanes(left, right)) * 0.25
        store_fixed(sums, x // 2, load_fixed(sums, x // 2) + get_fixed_magnitude(coefficients))


@compile_inline
def _measure_blocks(plane: Array, block_row: int, side: int, sums: Array, means: Array) -> None:
    """Write the mean magnitude of the diagonal Haar coefficient in each block of `side` pixels, in levels."""
    count = side // 2
    for x in range(len(sums)):
        sums[x] = 0
    for y in range(block_row * side, (block_row + 1) * side, 2):
        _accumulate_diagonal_detail(plane, get_row_start(plane, y), len(means) * side, sums)
    for column in range(len(means)):
        total = 0
        for x in range(count):
            total += sums.flat[column * count + x]
        means[column] = float32(total) * float32(1 / (LEVEL * count * count))


@compile_inline
def _convert_row_pair(pixels: Array, y: int, luma: Array, half_planes: Array) -> None:
    """Convert the two padded rows in `pixels` to row `y` of `half_planes`, and rows 2y and 2y + 1 of `luma`."""
    stride = luma.shape[1]
    width = stride - 2 * MARGIN
    plane_size = half_planes[0].size
    upper = get_row_start(luma, 2 * y)
    start = get_row_start(half_planes, y)
    for half_x in range(0, width // 2, FIXED_LANE_COUNT):
        x = 2 * half_x
        a = load_fixed_rgb(pixels, 3 * x)
        b = load_fixed_rgb(pixels, 3 * (x + FIXED_LANE_COUNT))
        c = load_fixed_rgb(pixels, 3 * (width + x))
        d = load_fixed_rgb(pixels, 3 * (width + x + FIXED_LANE_COUNT))
        lumas = compute_luma(*a), compute_luma(*b), compute_luma(*c), compute_luma(*d)
        store_fixed(luma, upper + x, lumas[0])
        store_fixed(luma, upper + x + FIXED_LANE_COUNT, lumas[1])
        store_fixed(luma, upper + stride + x, lumas[2])
        store_fixed(luma, upper + stride + x + FIXED_LANE_COUNT, lumas[3])
        half_luma = average_quads(*lumas)
        index = start + half_x
        store_fixed(half_planes, index, half_luma)
        store_fixed(half_planes, index + plane_size, compute_chroma(average_quads(a[2], b[2], c[2], d[2]), half_luma))
        store_fixed(
            half_planes, index + 2 * plane_size, compute_chroma(average_quads(a[0], b[0], c[0], d[0]), half_luma)
        )
        store_fixed(half_planes, index + 3 * plane_size, broadcast_fixed(0))
    fill_row_pair_margins(luma, half_planes, y)


@compile_kernel()
def _analyze_rows(band: int, edges: Array, frame: Array, luma: Array, half_planes: Array, detail: Array) -> None:
    width = luma.shape[1] - 2 * MARGIN
    pixels = np.empty((2, 3 * width), frame.dtype)
    sums = np.empty(width // 2, np.int16)
    for block_row in range(edges[band], edges[band + 1]):
        for y in range(block_row * HALF_BLOCK, (block_row + 1) * HALF_BLOCK):
            for row in range(2):
                copy_padded_row(frame, 2 * y + row, pixels[row])
            _convert_row_pair(pixels, y, luma, half_planes)
        _measure_blocks(luma, block_row, BLOCK, sums, detail[0, block_row])
        _measure_blocks(half_planes[0], block_row, HALF_BLOCK, sums, detail[1, block_row])


def analyze_frame(frame: Array) -> tuple[tuple[Array, Array], Array]:
    """See `reference.analyze_frame`."""
    row_count, column_count = get_block_counts(*frame.shape[:2])
    luma = allocate_planes(row_count * BLOCK, column_count * BLOCK)
    half_planes = allocate_planes(HALF_PLANE_COUNT, row_count * HALF_BLOCK, column_count * HALF_BLOCK)
    detail = np.empty((2, row_count, column_count), np.float32)
    run_bands(_analyze_rows, row_count, flatten_rows(frame), luma, half_planes, detail)
    return (luma, half_planes), detail
