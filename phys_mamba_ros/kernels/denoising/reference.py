"""The reference definition of each denoising kernel, in PyTorch. None synchronises, so they are the CUDA path too.

Frames are (height, width, 3) uint8 or uint16. Planes are float32 in 8-bit levels, padded to whole blocks.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arrays import get_white_level
from .constants import (
    BLOCK,
    BLUE_WEIGHT,
    CHROMA_ERROR_WEIGHT,
    CONFIDENCE_SLOPE,
    CUBIC_COEFFICIENT,
    DILATIONS,
    FIRST_HISTORY_WEIGHT,
    GREEN_WEIGHT,
    HALF_BLOCK,
    HISTORY_GROWTH,
    LIMIT_SLOPE,
    MAX_ERROR,
    MAX_OVERHANG,
    MAX_SNOW_CHROMA,
    MAX_SNOW_LUMA,
    MIN_AREA_THRESHOLD,
    NOISE_REDUCTION,
    RED_WEIGHT,
    get_block_counts,
    get_snow_ring,
)
from .motion_reference import estimate_motion as estimate_motion
from .motion_reference import sample_bilinear, sample_windows


def _convert_frame(frame: Tensor) -> tuple[Tensor, Tensor]:
    """Return (1, height, width) luma and (2, height, width) chroma, with the edges replicated to whole blocks."""
    height, width, _ = frame.shape
    row_count, column_count = get_block_counts(height, width)
    levels = frame.float().permute(2, 0, 1) * (255 / get_white_level(frame))
    padding = 0, BLOCK * column_count - width, 0, BLOCK * row_count - height
    red, green, blue = F.pad(levels, padding, mode="replicate")
    luma = (green + RED_WEIGHT * (red - green) + BLUE_WEIGHT * (blue - green))[None]  # Grey has exactly no chroma.
    return luma, torch.stack([blue, red]) - luma


def _repeat_pixels(planes: Tensor, factor: int) -> Tensor:
    return F.interpolate(planes[None], scale_factor=factor)[0]


def _blur_3x3(planes: Tensor, center_weight: int, dilation: int = 1) -> Tensor:
    """Convolve with the normalised separable kernel (1, `center_weight`, 1), replicating the edges."""
    padded = F.pad(planes, (dilation,) * 4, mode="replicate")
    span = 2 * dilation
    rows = (padded[:, :-span] + padded[:, span:]).add_(padded[:, dilation:-dilation], alpha=center_weight)
    sums = (rows[..., :-span] + rows[..., span:]).add_(rows[..., dilation:-dilation], alpha=center_weight)
    return sums.div_((2 + center_weight) ** 2)


def _join_blocks(blocks: Tensor) -> Tensor:
    """Rearrange (..., rows, columns, side, side) blocks as (..., height, width) planes."""
    return blocks.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def _warp_bicubic(luma: Tensor, flow: Tensor) -> Tensor:
    windows = sample_windows(luma, flow, BLOCK, BLOCK + 3, -1)
    for axis, t in zip((-1, -2), (flow - flow.floor())[..., None, None], strict=True):
        a = CUBIC_COEFFICIENT
        s = 1 - t
        weights = a * t * s * s, ((a + 2) * t - a - 3) * t * t + 1, ((a + 2) * s - a - 3) * s * s + 1, a * s * t * t
        taps = windows.unfold(axis, 4, 1)
        windows = taps[..., 0] * weights[0]
        for index in range(1, 4):
            windows.addcmul_(taps[..., index], weights[index])
    return _join_blocks(windows)


def _measure_diagonal_detail(plane: Tensor, block_side: int) -> Tensor:
    diagonal = (plane[:, ::2, ::2] + plane[:, 1::2, 1::2] - plane[:, ::2, 1::2] - plane[:, 1::2, ::2]) / 4
    return F.avg_pool2d(diagonal.abs(), block_side // 2)


def analyze_frame(frame: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the frame's planes, and the (2, rows, columns) diagonal detail of its blocks.

    The planes are (1, height, width) luma, and four at half resolution: luma, two of chroma, and the running average's
    weight, which is 0. The detail is the mean magnitude of the diagonal Haar coefficient, at full and half resolution.
    """
    luma, chroma = _convert_frame(frame)
    half_luma = F.avg_pool2d(luma, 2)
    half_planes = torch.cat([half_luma, F.avg_pool2d(chroma, 2), torch.zeros_like(half_luma)])
    detail = _measure_diagonal_detail(luma, BLOCK), _measure_diagonal_detail(half_luma, HALF_BLOCK)
    return (luma, half_planes), torch.cat(detail)


def remove_snow(frame: Tensor, frame_planes: tuple[Tensor, Tensor], threshold: float | Tensor) -> Tensor:
    """Return `frame` without its small, bright, isolated and colourless spots.

    A spot is a local maximum of half-resolution luma that exceeds every point of a ring around it by `threshold`. A
    rope or a net crosses that ring. A laser dot is kept by its colour, or because it saturates the sensor. Near a
    spot, luma is limited to the ring's mean. `frame_planes` are those of `analyze_frame`.
    """
    luma = frame_planes[0]
    planes = frame_planes[1][:3]
    _, height, width = planes.shape
    radius, reach, offsets = get_snow_ring(height, width)
    padded = F.pad(planes, (radius,) * 4, mode="replicate")
    ring_mean = torch.zeros_like(planes)
    ring_max = torch.zeros_like(planes[0])
    for i, j in offsets:
        point = padded[:, radius + i :, radius + j :][:, :height, :width]
        ring_mean.add_(point, alpha=1 / len(offsets))
        ring_max = ring_max.maximum(point[0])
    excess = planes - ring_mean
    is_spot = (planes[0] > ring_max + threshold) & (planes[0] >= F.max_pool2d(planes[:1], 3, 1, 1)[0])
    is_spot &= (excess[1:].square().sum(0) < (MAX_SNOW_CHROMA * excess[0]).square()) & (planes[0] < MAX_SNOW_LUMA)
    ceiling = -F.max_pool2d(-ring_mean[:1].where(is_spot, 255), 2 * reach + 1, 1, reach)
    snow = (luma - _repeat_pixels(ceiling, 2)).clamp(min=0)[0, : frame.shape[0], : frame.shape[1], None]
    return (frame.float() - snow * (get_white_level(frame) / 255)).clamp_(min=0).round_().int().to(frame.dtype)


def _find_outside(flow: Tensor, size: Sequence[int]) -> Tensor:
    """Return which half-resolution pixels were outside the last frame. Padding counts as the last row or column."""
    u, v = _repeat_pixels(flow, HALF_BLOCK)
    last_y, last_x = ((side - 1) // 2 for side in size)
    y = torch.arange(v.shape[0], device=flow.device).clamp(max=last_y)[:, None] + v
    x = torch.arange(u.shape[1], device=flow.device).clamp(max=last_x) + u
    return (y.minimum(x) < -MAX_OVERHANG) | ((y - last_y).maximum(x - last_x) > MAX_OVERHANG)


def _clamp_magnitude(values: Tensor, limit: Tensor) -> Tensor:
    """Clamp `values` to [-`limit`, `limit`]. A negative limit counts as 0."""
    limit = limit.clamp(min=0)
    return values.clamp(-limit, limit)


def filter_temporal(
    planes: tuple[Tensor, Tensor], average: tuple[Tensor, Tensor], flow: Tensor, parameters: Tensor, size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Add a frame to the motion-compensated running average.

    Args:
        planes: The new frame's planes, from `analyze_frame`. Another back end may overwrite them.
        average: The last result, or the last frame's planes.
        flow: (2, rows, columns) displacements of the blocks, in half-resolution pixels.
        parameters: (3, rows, columns) values for each block. The first two are differences from the average at which
            it is discarded: the root mean square over about 6x6 pixels, and that of a single pixel's luma where the
            first is 0. The third is the average's greatest weight.
        size: The frame's height and width.

    Returns:
        The planes of the new average.
    """
    luma, half_planes = planes
    chroma = half_planes[1:3]
    area_threshold, pixel_threshold, max_weight = _repeat_pixels(parameters, HALF_BLOCK).split(1)
    difference = _warp_bicubic(average[0], 2 * flow).clamp(0, 256) - luma
    warped_chroma, last_weight = _join_blocks(sample_bilinear(average[1][1:], flow, HALF_BLOCK)).split(2)
    error = F.avg_pool2d(difference, 2).square() + CHROMA_ERROR_WEIGHT * (warped_chroma - chroma).square().sum(0)
    error = (error / area_threshold.clamp(min=MIN_AREA_THRESHOLD).square()).clamp(max=MAX_ERROR)
    error = error.masked_fill(_find_outside(flow, size), MAX_ERROR)
    # Each row of blocks is blurred on its own, so that the CPU can filter it in one pass.
    similarity = (1 - _blur_3x3(error.view(-1, HALF_BLOCK, error.shape[2]), 2).view_as(error)).clamp(min=0)
    weight = (FIRST_HISTORY_WEIGHT + HISTORY_GROWTH * last_weight).minimum(max_weight)
    weight = weight * (CONFIDENCE_SLOPE * similarity).clamp(max=1)
    # A thin line changes its neighbourhood more than a single noisy pixel does, so it meets a lower threshold.
    margin = _repeat_pixels(pixel_threshold * similarity.square(), 2) - difference.abs()
    luma = luma + _clamp_magnitude(difference, 2 * margin) * _repeat_pixels(weight, 2)
    return luma, torch.cat([F.avg_pool2d(luma, 2), chroma.lerp(warped_chroma, weight), weight])


def filter_spatial(frame: Tensor, average: tuple[Tensor, Tensor], parameters: Tensor) -> Tensor:
    """Shrink the small-amplitude detail of the running average, and convert it to RGB.

    Args:
        frame: The frame that was last added. It supplies full-resolution chroma at strong colour edges.
        average: A result of `filter_temporal`, or the frame's planes.
        parameters: (6, rows, columns) values for each block: the most that each of the two chroma passes may change a
            pixel; the chroma difference at which `frame` is used instead; the most that smoothing may change luma; the
            gain, up to 1, that is added to mid-frequency luma; and the most that this gain may add.

    Returns:
        A uint16 frame.
    """
    luma = average[0]
    wide_mean, chroma, weight = average[1].split([1, 2, 1])
    noise_fraction = 1 - NOISE_REDUCTION * weight
    for dilation, limit in zip(DILATIONS, _repeat_pixels(parameters[:2], HALF_BLOCK) * noise_fraction, strict=True):
        wide_mean = _blur_3x3(wide_mean, 1, dilation)
        step = _blur_3x3(chroma, 1, dilation) - chroma
        chroma = chroma + _clamp_magnitude(step, limit - LIMIT_SLOPE * step.abs().amax(0))
    half_planes = torch.cat([chroma, wide_mean])
    chroma, wide_mean = F.interpolate(half_planes[None], scale_factor=2, mode="bilinear")[0].split(2)

    edge_threshold, limit, boost, boost_limit = _repeat_pixels(parameters[2:], BLOCK)
    mean = _blur_3x3(luma, 2)
    step = mean - luma
    luma = luma + _clamp_magnitude(step, limit * _repeat_pixels(noise_fraction, 2) - LIMIT_SLOPE * step.abs())
    luma = luma + _clamp_magnitude(boost * (mean - wide_mean), boost_limit)

    _, raw_chroma = _convert_frame(frame)
    step = chroma - raw_chroma
    blue, red = raw_chroma + _clamp_magnitude(step, 2 * (edge_threshold - step.abs().amax(0)))
    green = -(BLUE_WEIGHT * blue + RED_WEIGHT * red) / GREEN_WEIGHT
    rgb = (torch.stack([red, green, blue], -1) + luma[0, ..., None])[: frame.shape[0], : frame.shape[1]]
    return (257 * rgb).clamp_(0, 65535).round_().int().to(torch.uint16)
