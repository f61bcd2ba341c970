"""Image planes for the Numba denoising kernels.

A plane is a contiguous array with MARGIN replicated columns on each side, so that kernels clamp only row indices.
Its values are int16 and never negative. Luma is in units of 1 / LEVEL. Chroma has twice the range, so it is halved
and offset by CHROMA_OFFSET. A weight is a Q15 fraction.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..jit import compile_kernel
from ..simd_fixed import (
    FIXED_LANE_COUNT,
    UNIT,
    broadcast_fixed,
    compute_average,
    join_low_halves,
    load_fixed,
    select_even_lanes,
    select_odd_lanes,
    store_fixed,
)
from .constants import BLUE_WEIGHT, RED_WEIGHT

Array = NDArray[Any]
MARGIN = 48  # With 32, the rows of a 1080p frame would compete for the same cache sets.
CHROMA_OFFSET = UNIT // 2
_CACHE_LINE_BYTES = 64

# For functions that only other kernels call. They get no Python wrapper, which shortens compilation, so a call from
# Python would crash. They allocate nothing, so passing them an array needs no reference counting.
compile_inline = compile_kernel(no_cpython_wrapper=True, _nrt=False, forceinline=True)


def allocate_planes(*shape: int) -> Array:
    """Allocate uninitialised, aligned planes. The last element of `shape` is the width without margins."""
    shape = *shape[:-1], shape[-1] + 2 * MARGIN
    buffer = np.empty(2 * math.prod(shape) + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, np.int16, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)


def convert_to_fixed(values: Array, scales: tuple[float, ...]) -> Array:
    """Multiply each (rows, columns) map of `values` by its scale, and round it to int16. None may be negative.

    NaN becomes the greatest value. It comes from a correction that is not finite, which the pipeline then rejects.
    """
    return np.fmin(values * np.array(scales, np.float32)[:, None, None] + 0.5, UNIT - 1).astype(np.int16)


@compile_inline
def get_row_start(plane: Array, y: int) -> int:
    """Return the flat index of column 0 in row `y`, which is clamped to the plane."""
    return min(max(y, 0), plane.shape[-2] - 1) * plane.shape[-1] + MARGIN


@compile_inline
def fill_margins(plane: Array, start: int, width: int) -> None:
    """Replicate the end pixels of the row of `width` pixels whose column 0 has the flat index `start`."""
    first = broadcast_fixed(plane.flat[start])
    last = broadcast_fixed(plane.flat[start + width - 1])
    for x in range(0, MARGIN, FIXED_LANE_COUNT):
        store_fixed(plane, start - MARGIN + x, first)
        store_fixed(plane, start + width + x, last)


@compile_inline
def fill_row_pair_margins(luma: Array, half_planes: Array, y: int) -> None:
    """Fill the margins of row `y` in `half_planes`, and of rows 2y and 2y + 1 in `luma`."""
    for row in range(2 * y, 2 * y + 2):
        fill_margins(luma, get_row_start(luma, row), luma.shape[1] - 2 * MARGIN)
    for index in range(len(half_planes)):
        fill_margins(half_planes[index], get_row_start(half_planes, y), half_planes.shape[2] - 2 * MARGIN)


@compile_inline
def copy_padded_row(frame: Array, y: int, padded: Array) -> None:
    """Copy row `y` of a (height, 3 * width) frame into `padded`, replicating the last row and the last pixel."""
    row = frame[min(y, len(frame) - 1)]
    for x in range(len(row)):
        padded[x] = row[x]
    for x in range(len(row), len(padded)):
        padded[x] = padded[x - 3]


@compile_inline
def load_block_pair(values: Array, index: int) -> Any:
    """Return the values of two adjacent blocks from `values.flat[index]` on, for a vector at half resolution."""
    return join_low_halves(values.flat[index], values.flat[index + 1])


@compile_inline
def compute_luma(red: Any, green: Any, blue: Any) -> Any:
    """Grey pixels keep their value exactly."""
    return green + ((red - green) * RED_WEIGHT + (blue - green) * BLUE_WEIGHT)


@compile_inline
def compute_chroma(color: Any, luma: Any) -> Any:
    """Return `color` - `luma`, in the units of a chroma plane."""
    return (color - luma) * 0.5 + CHROMA_OFFSET


@compile_inline
def average_quads(upper_left: Any, upper_right: Any, lower_left: Any, lower_right: Any) -> Any:
    """Return the 2x2 means of two adjacent vectors in each of two rows."""
    left = compute_average(upper_left, lower_left)
    right = compute_average(upper_right, lower_right)
    return compute_average(select_even_lanes(left, right), select_odd_lanes(left, right))


@compile_inline
def load_quad_means(plane: Array, upper: int, lower: int) -> Any:
    """`average_quads` of the rows that start at the flat indices `upper` and `lower`."""
    return average_quads(
        load_fixed(plane, upper),
        load_fixed(plane, upper + FIXED_LANE_COUNT),
        load_fixed(plane, lower),
        load_fixed(plane, lower + FIXED_LANE_COUNT),
    )


@compile_inline
def blur_binomial(plane: Array, above: int, center: int, below: int) -> Any:
    """Convolve with the separable kernel (1, 2, 1) / 4, around the flat indices of three rows."""
    left = compute_average(load_fixed(plane, above - 1), load_fixed(plane, below - 1))
    right = compute_average(load_fixed(plane, above + 1), load_fixed(plane, below + 1))
    vertical = compute_average(load_fixed(plane, above), load_fixed(plane, below))
    horizontal = compute_average(load_fixed(plane, center - 1), load_fixed(plane, center + 1))
    diagonal = compute_average(compute_average(left, right), load_fixed(plane, center))
    return compute_average(diagonal, compute_average(vertical, horizontal))


@compile_kernel()
def _halve_rows(source: Array, target: Array) -> None:
    width = target.shape[1] - 2 * MARGIN
    for y in range(len(target)):
        upper = get_row_start(source, 2 * y)
        lower = get_row_start(source, 2 * y + 1)
        start = get_row_start(target, y)
        for x in range(0, width, FIXED_LANE_COUNT):
            store_fixed(target, start + x, load_quad_means(source, upper + 2 * x, lower + 2 * x))
        fill_margins(target, start, width)


def halve_plane(plane: Array) -> Array:
    """Return the 2x2 means of a plane. An odd side is rounded up."""
    half = np.empty(((len(plane) + 1) // 2, (plane.shape[1] + 1) // 2 + MARGIN), np.int16)
    _halve_rows(plane, half)
    return half
