"""The reference definition of block motion estimation, in PyTorch. It never synchronises, so it is the CUDA path too.

It is pyramidal Lucas-Kanade with robust weights. Each cell starts from the best of a few candidate vectors, so that
an object can move differently from its background.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .constants import (
    COARSE_ITERATIONS,
    DAMPING,
    HALF_BLOCK,
    MAX_COARSEST_SIDE,
    MAX_STEP,
    MIN_CANDIDATE_DISTANCE,
    MIN_DAMPING,
    MIN_VARIANCE,
    NEIGHBOR_OFFSETS,
    OUTLIER_VARIANCE,
    PREDICTION_BIAS,
    SMOOTHING_DISTANCE,
    WINDOW,
    get_motion_decimation,
)

_OVERLAP = (WINDOW - HALF_BLOCK) // 2


def _halve_plane(plane: Tensor) -> Tensor:
    return F.avg_pool2d(plane[None], 2, ceil_mode=True)[0]


def sample_windows(planes: Tensor, shifts: Tensor, step: int, size: int, origin: int = 0) -> Tensor:
    """Read one square window for each cell of a grid. Coordinates are clamped to the plane.

    Args:
        planes: (..., height, width) values.
        shifts: (2, ..., rows, columns) displacements (x, y), which are rounded down.
        step: Pixels from one cell to the next.
        size: Side of a window.
        origin: Offset of a window from its cell, on both axes.

    Returns:
        (..., rows, columns, size, size) values.
    """
    rows, columns, offsets = (torch.arange(count, device=planes.device) for count in (*shifts.shape[-2:], size))
    x, y = shifts.floor().long() + origin
    x = ((x + step * columns)[..., None] + offsets).clamp(0, planes.shape[-1] - 1)
    y = ((y + step * rows[:, None])[..., None] + offsets).clamp(0, planes.shape[-2] - 1)
    return planes[..., y[..., :, None], x[..., None, :]]


def sample_bilinear(planes: Tensor, flow: Tensor, size: int, origin: int = 0) -> Tensor:
    """`sample_windows` at fractional (2, rows, columns) displacements, for cells of HALF_BLOCK pixels."""
    windows = sample_windows(planes, flow, HALF_BLOCK, size + 1, origin)
    across, down = (flow - flow.floor())[..., None, None]
    windows = windows[..., :-1].lerp(windows[..., 1:], across)
    return windows[..., :-1, :].lerp(windows[..., 1:, :], down)


def _select_candidate(windows: Tensor, previous: Tensor, parent: Tensor, last_flow: Tensor) -> Tensor:
    """Return, for each cell, the candidate vector with the least sum of absolute differences."""
    row_count, column_count = windows.shape[:2]
    parent = 2 * parent[None]
    predicted = F.interpolate(parent, scale_factor=2, mode="bilinear")[0, :, :row_count, :column_count]
    padded = F.pad(F.interpolate(parent, scale_factor=2), (2, 2, 2, 2), mode="replicate")[0]
    neighbors = [padded[:, 2 + i :, 2 + j :][:, :row_count, :column_count] for i, j in NEIGHBOR_OFFSETS]
    candidates = torch.stack([predicted, *neighbors, last_flow, torch.zeros_like(predicted)], 1)
    costs = (sample_windows(previous, candidates + 0.5, HALF_BLOCK, WINDOW, -_OVERLAP) - windows).abs().sum((-2, -1))
    is_near = (candidates[:, 1:] - predicted[:, None]).square().sum(0) < MIN_CANDIDATE_DISTANCE**2
    costs = torch.cat([PREDICTION_BIAS * costs[:1], costs[1:].masked_fill(is_near, torch.inf)])
    return candidates.gather(1, costs.argmin(0).expand(2, 1, -1, -1))[:, 0]


def _refine_flow(windows: Tensor, gradients: Tensor, previous: Tensor, flow: Tensor) -> tuple[Tensor, ...]:
    """Take one Lucas-Kanade step. Returns the flow, its confidence, and the residual's variance and mean."""
    residuals = sample_bilinear(previous, flow, WINDOW, -_OVERLAP) - windows
    terms = torch.cat([gradients, residuals[None]]).flatten(-2)
    weights = 1 / (OUTLIER_VARIANCE + terms.square().sum(0))
    weights = weights / weights.sum(-1, keepdim=True)
    means = (weights * terms).sum(-1)
    terms = terms - means[..., None]  # A change of brightness is not motion.
    weighted = weights * terms
    xx, yy, variance = (weighted * terms).sum(-1)
    xr, xy, yr = (weighted * terms.roll(1, 0)).sum(-1)
    damping = DAMPING * variance + MIN_DAMPING
    xx = xx + damping
    yy = yy + damping
    determinant = (xx * yy - xy * xy).clamp(min=MIN_DAMPING**2)
    step = (torch.stack([yy * xr - xy * yr, xx * yr - xy * xr]) / determinant).clamp(-MAX_STEP, MAX_STEP)
    variance = (variance - step[0] * xr - step[1] * yr).clamp(min=0)
    return flow - step, (xx + yy) / (variance + MIN_VARIANCE), variance, means[2]


def _smooth_flow(flow: Tensor, confidence: Tensor) -> Tensor:
    """Average each vector with the confident and similar ones in its 3x3 neighbourhood."""
    padded = F.pad(torch.cat([flow, confidence[None]]), (1, 1, 1, 1), mode="replicate")
    neighbors = padded.unfold(1, 3, 1).unfold(2, 3, 1)
    weights = neighbors[2] / (SMOOTHING_DISTANCE**2 + (neighbors[:2] - flow[..., None, None]).square().sum(0))
    return (weights * neighbors[:2]).sum((-2, -1)) / weights.sum((-2, -1))


def estimate_motion(
    current: Tensor, previous: Tensor, last_flows: tuple[Tensor, ...]
) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
    """Find where each cell of HALF_BLOCK pixels in `current` was in `previous`.

    Args:
        current: Half-resolution luma.
        previous: The same of the running average.
        last_flows: The flows that the last call returned, or an empty tuple.

    Returns:
        A (2, rows, columns) flow for each pyramid level, coarsest first, in that level's pixels; and the variance and
        the mean of the residual in each cell of the finest level.
    """
    decimation = get_motion_decimation(*current.shape)
    pyramid = [(current, previous)]
    while min(current.shape) > MAX_COARSEST_SIDE:
        current = _halve_plane(current)
        previous = _halve_plane(previous)
        pyramid.append((current, previous))
    del pyramid[:decimation]
    flows: list[Tensor] = []
    for level, (current, previous) in enumerate(reversed(pyramid)):
        zeros = current.new_zeros(2, *(-(-side // HALF_BLOCK) for side in current.shape))
        padded = sample_windows(current, zeros, HALF_BLOCK, WINDOW + 2, -_OVERLAP - 1)
        windows = padded[..., 1:-1, 1:-1]
        gradients = (
            torch.stack(
                [padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]]
            )
            / 2
        )
        flow = _select_candidate(
            windows, previous, flows[-1] if flows else zeros, last_flows[level] if last_flows else zeros
        )
        for _ in range(1 if level == len(pyramid) - 1 else COARSE_ITERATIONS):
            flow, confidence, variance, mean = _refine_flow(windows, gradients, previous, flow)
        flows.append(_smooth_flow(flow, confidence))
    return tuple(flows), variance, mean
