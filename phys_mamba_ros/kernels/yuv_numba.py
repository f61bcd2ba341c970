"""Numba kernels that convert between 8-bit planar YUV and interleaved RGB, in one pass over memory.

A plane is a contiguous (rows, line size) array, whose rows may be longer than the image. Chroma is centred, and has
the full or half resolution along each axis. Each row goes through a padded buffer, since vectors overshoot its end.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float32
from numpy.typing import NDArray

from .frame_numba import flatten_rows
from .jit import compile_kernel
from .simd import (
    LANE_COUNT,
    clamp_vector,
    deinterleave_lanes,
    interleave_lanes,
    load_rgb,
    load_vector,
    store_rgb,
    store_vector,
)

Array = NDArray[Any]

_ROW_PADDING = 2 * LANE_COUNT + 2


@compile_kernel(inline="always")
def _transform_color(row: Any, first: Any, second: Any, third: Any) -> Any:
    """Apply one row of an affine matrix to three vectors."""
    return first * row[0] + (second * row[1] + (third * row[2] + row[3]))


@compile_kernel(_nrt=False)
def _convert_rows_to_rgb(
    planes: Any, x_shift: int, y_shift: int, matrix: Any, levels: Array, chroma: Array, out: Array
) -> None:
    width = out.shape[1] // 3
    chroma_width = (width + x_shift) >> x_shift
    luma, pixels = levels[0], levels[1]
    blended, u, v = chroma[0], chroma[1], chroma[2]
    for y in range(len(out)):
        near_y = y >> y_shift
        far_y = min(max(near_y + y_shift * (2 * (y & 1) - 1), 0), len(planes[1]) - 1)
        for index in range(1, 3):
            near, far, upsampled = planes[index][near_y], planes[index][far_y], chroma[index]
            target = blended[1:] if x_shift else upsampled
            for x in range(chroma_width):
                target[x] = float32(0.75) * float32(near[x]) + float32(0.25) * float32(far[x])
            if x_shift:
                blended[0] = blended[1]
                blended[chroma_width + 1] = blended[chroma_width]
                for x in range(0, chroma_width, LANE_COUNT):
                    center = load_vector(blended, x + 1) * 0.75
                    left, right = interleave_lanes(
                        load_vector(blended, x) * 0.25 + center, load_vector(blended, x + 2) * 0.25 + center
                    )
                    store_vector(upsampled, 2 * x, left)
                    store_vector(upsampled, 2 * x + LANE_COUNT, right)
        source, row = planes[0][y], out[y]
        for x in range(width):
            luma[x] = source[x]
        for x in range(0, width, LANE_COUNT):
            first, second, third = load_vector(luma, x), load_vector(u, x), load_vector(v, x)
            store_rgb(
                pixels,
                3 * x,
                clamp_vector(_transform_color(matrix[0], first, second, third), 0, 255),
                clamp_vector(_transform_color(matrix[1], first, second, third), 0, 255),
                clamp_vector(_transform_color(matrix[2], first, second, third), 0, 255),
            )
        for x in range(3 * width):
            row[x] = pixels[x]


@compile_kernel(_nrt=False)
def _convert_rows_to_yuv(
    frame: Array, x_shift: int, y_shift: int, matrix: Any, levels: Array, chroma: Array, planes: Any
) -> None:
    width = frame.shape[1] // 3
    chroma_width = (width + x_shift) >> x_shift
    pixels, values = levels[0], levels[1]
    u, v = chroma[1], chroma[2]
    for y in range(len(frame)):
        source = frame[y]
        for x in range(3 * width):
            pixels[x] = source[x]
        for x in range(3 * width, 3 * width + 3):  # An odd width's last chroma sample has one column.
            pixels[x] = pixels[x - 3]
        is_second_row = y & y_shift
        for x in range(0, width + x_shift, LANE_COUNT):
            red, green, blue = load_rgb(pixels, 3 * x)
            store_vector(values, x, _transform_color(matrix[0], red, green, blue))
            row_u = _transform_color(matrix[1], red, green, blue)
            row_v = _transform_color(matrix[2], red, green, blue)
            store_vector(u, x, (row_u + load_vector(u, x)) * 0.5 if is_second_row else row_u)
            store_vector(v, x, (row_v + load_vector(v, x)) * 0.5 if is_second_row else row_v)
        target = planes[0][y]
        for x in range(width):
            target[x] = values[x]
        if is_second_row < y_shift and y + 1 < len(frame):
            continue
        for index in range(1, 3):
            full, target = chroma[index], planes[index][y >> y_shift]
            for x in range(0, chroma_width, LANE_COUNT):
                mean = load_vector(full, x << x_shift)
                if x_shift:
                    even, odd = deinterleave_lanes(mean, load_vector(full, 2 * x + LANE_COUNT))
                    mean = (even + odd) * 0.5
                store_vector(values, x, clamp_vector(mean, 0, 255))
            for x in range(chroma_width):
                target[x] = values[x]


def _build_arguments(width: int, shifts: tuple[int, int], matrix: Array) -> tuple[Any, ...]:
    """Return the shifts, the matrix as tuples, which stay in registers, and the row buffers."""
    length = width + _ROW_PADDING
    rows = tuple(map(tuple, matrix.astype(np.float32)))
    return *shifts, rows, np.zeros((2, 3 * length), np.uint8), np.zeros((3, length), np.float32)


def convert_yuv_to_rgb(planes: Sequence[Array], width: int, shifts: tuple[int, int], matrix: Array) -> Array:
    """Return a (height, `width`, 3) uint8 frame. Chroma is interpolated bilinearly.

    Args:
        planes: Y, U and V.
        width: The image's width in pixels.
        shifts: 1 if chroma has half the resolution and otherwise 0, for x and y.
        matrix: The (3, 4) affine map from YUV levels to RGB levels.
    """
    out = np.empty((len(planes[0]), width, 3), np.uint8)
    arguments = _build_arguments(width, shifts, matrix + (0, 0, 0, 0.5))  # `store_rgb` truncates.
    _convert_rows_to_rgb(tuple(map(flatten_rows, planes)), *arguments, out.reshape(len(out), -1))
    return out


def convert_rgb_to_yuv(frame: Array, planes: Sequence[Array], shifts: tuple[int, int], matrix: Array) -> None:
    """Fill `planes` from a uint8 frame of their size, averaging chroma. The inverse of `convert_yuv_to_rgb`."""
    _convert_rows_to_yuv(flatten_rows(frame), *_build_arguments(frame.shape[1], shifts, matrix), tuple(planes))


def compile_conversions() -> None:
    """Compile both kernels, or load them from the cache."""
    planes = list(np.zeros((3, 2, 2), np.uint8))
    matrix = np.zeros((3, 4))
    convert_rgb_to_yuv(convert_yuv_to_rgb(planes, 2, (0, 0), matrix), planes, (0, 0), matrix)
