"""Triton kernels that downsample and correct integer frames on CUDA. `reference` defines both."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import correction
from .arrays import compute_row_stride, get_white_level

_MATRIX = tl.constexpr(correction.MATRIX_INDEX)
_OFFSET = tl.constexpr(correction.OFFSET_INDEX)
_CURVE = tl.constexpr(correction.CURVE_INDEX)
_GAIN = tl.constexpr(correction.GAIN_INDEX)
_CORRECTION_BLOCK_SIZE = 256  # Pixels of one row that a program corrects.
_DOWNSAMPLE_BLOCK_SIZE = 64  # Pixels of one row that a program sums in each iteration.

# Triton would compile again, in the middle of a video, for a size that is 1 or a multiple of 16, or an odd address.
# These kernels are compiled once for each type of frame.


@triton.jit(do_not_specialize=["Frame", "rows", "width", "step", "size", "white"])
def downsample_kernel(
    Frame: tl.tensor,
    CellMeans: tl.tensor,
    rows: int,
    width: int,
    step: int,
    size: int,
    white: int,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    i, j = tl.program_id(0), tl.program_id(1)
    top = i * rows // size
    bottom = tl.cdiv((i + 1) * rows, size)
    left = j * width // size
    right = tl.cdiv((j + 1) * width, size)
    c = tl.arange(0, 4)
    total = tl.zeros((BLOCK_SIZE, 4), tl.float32)
    for y in range(top, bottom):
        for first in range(left, right, BLOCK_SIZE):
            x = first + tl.arange(0, BLOCK_SIZE)[:, None]
            address = Frame + ((step // 2 + y * step) * width + x) * 3 + c[None, :]
            total += tl.load(address, (x < right) & (c[None, :] < 3), 0).to(tl.float32)
    mean = tl.sum(total, 0) / ((bottom - top) * (right - left)) / white
    tl.store(CellMeans + (i * size + j) * 3 + c, mean, c < 3)


@triton.jit
def _locate_cells(position: tl.tensor, length: int, cells: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the cell indices on either side of a pixel, and its interpolation weight."""
    grid_position = tl.maximum((position + 0.5) * cells / length - 0.5, 0.0)
    index = grid_position.to(tl.int32)
    return index, tl.minimum(index + 1, cells - 1), grid_position - index


@triton.jit
def _load_sharpened(
    Channel: tl.tensor, y: tl.tensor, x: tl.tensor, height: int, width: int, gain: tl.tensor, white: int
) -> tl.tensor:
    centre = tl.load(Channel + (y * width + x) * 3).to(tl.float32)
    total = tl.zeros_like(centre)
    for dy in tl.static_range(-1, 2):
        row = tl.minimum(tl.maximum(y + dy, 0), height - 1)
        for dx in tl.static_range(-1, 2):
            total += tl.load(Channel + (row * width + tl.minimum(tl.maximum(x + dx, 0), width - 1)) * 3).to(tl.float32)
    return (centre + gain * (centre - total / 9)) / white


@triton.jit
def _interpolate_plane(Plane: tl.tensor, corners: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.sum(tl.load(Plane + corners) * weights, 1)


@triton.jit
def _correct_channel(
    Grid: tl.tensor, plane_size: int, corners: tl.tensor, weights: tl.tensor,
    channel: tl.constexpr, level: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor,
) -> tl.tensor:  # fmt: skip
    Planes = Grid + channel * plane_size
    value = level + _interpolate_plane(Planes + plane_size * _OFFSET, corners, weights)
    value += _interpolate_plane(Planes + plane_size * _CURVE, corners, weights) * level * (1 - level)
    Row = Grid + plane_size * _MATRIX + 3 * channel * plane_size
    value += _interpolate_plane(Row, corners, weights) * red
    value += _interpolate_plane(Row + plane_size, corners, weights) * green
    return value + _interpolate_plane(Row + 2 * plane_size, corners, weights) * blue


@triton.jit(do_not_specialize=["Frame", "Grid", "height", "width", "rows", "columns", "white", "output_white"])
def apply_correction_kernel(
    Frame: tl.tensor, Grid: tl.tensor, Out: tl.tensor,
    height: int, width: int, rows: int, columns: int, white: int, output_white: int, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    y = tl.program_id(0)
    unclamped = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x = tl.minimum(unclamped, width - 1)
    top, bottom, y_fraction = _locate_cells(y, height, rows)
    left, right, x_fraction = _locate_cells(x, width, columns)
    is_bottom = tl.arange(0, 4)[None, :] >= 2
    is_right = tl.arange(0, 4)[None, :] % 2 == 1
    corners = tl.where(is_bottom, bottom, top) * columns + tl.where(is_right, right[:, None], left[:, None])
    weights = tl.where(is_bottom, y_fraction, 1 - y_fraction) * tl.where(
        is_right, x_fraction[:, None], 1 - x_fraction[:, None]
    )
    plane_size = rows * columns

    gain = _interpolate_plane(Grid + plane_size * _GAIN, corners, weights)
    red = _load_sharpened(Frame, y, x, height, width, gain, white)
    green = _load_sharpened(Frame + 1, y, x, height, width, gain, white)
    blue = _load_sharpened(Frame + 2, y, x, height, width, gain, white)
    out_red = _correct_channel(Grid, plane_size, corners, weights, 0, red, red, green, blue)
    out_green = _correct_channel(Grid, plane_size, corners, weights, 1, green, red, green, blue)
    out_blue = _correct_channel(Grid, plane_size, corners, weights, 2, blue, red, green, blue)

    # See `limit_highlights`.
    pixel = (y * width + x) * 3
    in_red = tl.load(Frame + pixel).to(tl.float32)
    in_green = tl.load(Frame + pixel + 1).to(tl.float32)
    in_blue = tl.load(Frame + pixel + 2).to(tl.float32)
    median = tl.maximum(tl.minimum(in_red, in_green), tl.minimum(tl.maximum(in_red, in_green), in_blue)) / white
    overshoot = tl.maximum(tl.maximum(tl.maximum(out_red, out_green), out_blue) - 1, 0.0)
    scale = 1 / (1 + overshoot * (1 - median * median))
    for c in tl.static_range(3):
        value = out_red if c == 0 else (out_green if c == 1 else out_blue)  # Before 3.3, Triton cannot index a tuple.
        level = tl.minimum(tl.maximum(value * scale, 0.0), 1.0) * output_white + 0.5
        tl.store(Out + pixel + c, level.to(tl.int32), unclamped < width)


def downsample_frame(frame: Tensor, size: int) -> Tensor:
    """See `reference.downsample_frame`."""
    height, width, _ = frame.shape
    step = compute_row_stride(height, size)
    rows = len(range(step // 2, height, step))
    cell_means = frame.new_empty((size, size, 3), dtype=torch.float32)
    with torch.cuda.device_of(frame):
        downsample_kernel[size, size](
            frame.contiguous(), cell_means, rows, width, step, size, get_white_level(frame), _DOWNSAMPLE_BLOCK_SIZE
        )
    return cell_means.permute(2, 0, 1)


def apply_correction(frame: Tensor, grid: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """See `reference.apply_correction`."""
    height, width, _ = frame.shape
    out = frame.new_empty(frame.shape, dtype=dtype)
    grid = grid.float().contiguous()
    with torch.cuda.device_of(frame):
        apply_correction_kernel[height, triton.cdiv(width, _CORRECTION_BLOCK_SIZE)](
            frame.contiguous(),
            grid,
            out,
            height,
            width,
            *grid.shape[1:],
            get_white_level(frame),
            get_white_level(out),
            _CORRECTION_BLOCK_SIZE,
        )
    return out
