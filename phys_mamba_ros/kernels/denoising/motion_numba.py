"""Block motion estimation on the CPU. `motion_reference` defines it."""

import math
from typing import Any

import numpy as np
from numba import float32

from ..jit import compile_kernel
from ..parallel import run_bands
from ..simd import LANE_COUNT, broadcast_scalar, get_magnitude, load_vector, sum_lanes
from ..simd_fixed import LEVEL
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
from .planes_numba import MARGIN, Array, compile_inline, get_row_start, halve_plane

_OUTLIER_VARIANCE = OUTLIER_VARIANCE * LEVEL**2
_OVERLAP = (WINDOW - HALF_BLOCK) // 2


@compile_inline
def _clamp_column(plane: Array, x: int) -> int:
    return min(max(x, -MARGIN), plane.shape[1] - MARGIN - WINDOW - 1)


@compile_inline
def _compute_cost(current: Array, previous: Array, top: int, left: int, u: float, v: float) -> float:
    """Return the window's sum of absolute differences, at the nearest integer displacement."""
    source_left = _clamp_column(previous, left + math.floor(u + 0.5))
    shift = math.floor(v + 0.5)
    total = broadcast_scalar(0)
    for y in range(top, top + WINDOW):
        source = get_row_start(previous, y + shift) + source_left
        target = get_row_start(current, y) + left
        for x in range(0, WINDOW, LANE_COUNT):
            total = total + get_magnitude(load_vector(previous, source + x) - load_vector(current, target + x))
    return sum_lanes(total)


@compile_inline
def _predict_component(parent: Array, row: int, column: int) -> float:
    """Upsample one component of the parent level's field bilinearly."""
    i = row // 2
    j = column // 2
    other_i = min(max(i + 2 * (row % 2) - 1, 0), parent.shape[0] - 1)
    other_j = min(max(j + 2 * (column % 2) - 1, 0), parent.shape[1] - 1)
    return (9 * parent[i, j] + 3 * (parent[other_i, j] + parent[i, other_j]) + parent[other_i, other_j]) / 8


@compile_inline
def _select_candidate(
    current: Array, previous: Array, parent: Array, last_flow: Array, row: int, column: int
) -> tuple[float, float]:
    top = row * HALF_BLOCK - _OVERLAP
    left = column * HALF_BLOCK - _OVERLAP
    predicted_u = _predict_component(parent[0], row, column)
    predicted_v = _predict_component(parent[1], row, column)
    best_u = predicted_u
    best_v = predicted_v
    best_cost = -1.0
    for index in range(len(NEIGHBOR_OFFSETS) + 2):
        u = v = 0.0
        if index < len(NEIGHBOR_OFFSETS):
            i = min(max((row + NEIGHBOR_OFFSETS[index][0]) // 2, 0), parent.shape[1] - 1)
            j = min(max((column + NEIGHBOR_OFFSETS[index][1]) // 2, 0), parent.shape[2] - 1)
            u = 2 * parent[0, i, j]
            v = 2 * parent[1, i, j]
        elif index == len(NEIGHBOR_OFFSETS):
            u = last_flow[0, row, column]
            v = last_flow[1, row, column]
        if (u - predicted_u) ** 2 + (v - predicted_v) ** 2 < MIN_CANDIDATE_DISTANCE**2:
            continue
        if best_cost < 0:
            best_cost = PREDICTION_BIAS * _compute_cost(current, previous, top, left, predicted_u, predicted_v)
        cost = _compute_cost(current, previous, top, left, u, v)
        if cost < best_cost:
            best_u = u
            best_v = v
            best_cost = cost
    return best_u, best_v


@compile_inline
def _refine_vector(
    current: Array, previous: Array, top: int, left: int, u: float, v: float
) -> tuple[float, float, float, float, float]:
    """Take one Lucas-Kanade step. Returns u, v, confidence, residual variance and mean residual."""
    source_left = _clamp_column(previous, left + math.floor(u))
    shift = math.floor(v)
    across = float32(u - math.floor(u))
    down = float32(v - shift)

    def sample_row(y: int, x: int) -> Any:
        index = get_row_start(previous, y + shift) + source_left + x
        return load_vector(previous, index) * (1 - across) + load_vector(previous, index + 1) * across

    # Weighted sums of the gradients (x, y), the residual (r) and their products.
    total = sum_x = sum_y = sum_r = sum_xx = sum_xy = sum_yy = sum_xr = sum_yr = sum_rr = broadcast_scalar(0)
    for x in range(0, WINDOW, LANE_COUNT):
        upper = sample_row(top, x)
        above = get_row_start(current, top - 1) + left + x
        index = get_row_start(current, top) + left + x
        for y in range(top, top + WINDOW):
            below = get_row_start(current, y + 1) + left + x
            lower = sample_row(y + 1, x)
            residual = upper + (lower - upper) * down - load_vector(current, index)
            gradient_x = (load_vector(current, index + 1) - load_vector(current, index - 1)) * 0.5
            gradient_y = (load_vector(current, below) - load_vector(current, above)) * 0.5
            upper = lower
            above = index
            index = below
            weight = 1 / (_OUTLIER_VARIANCE + residual * residual + gradient_x * gradient_x + gradient_y * gradient_y)
            weighted_x = weight * gradient_x
            weighted_y = weight * gradient_y
            weighted_r = weight * residual
            total = total + weight
            sum_x = sum_x + weighted_x
            sum_y = sum_y + weighted_y
            sum_r = sum_r + weighted_r
            sum_xx = sum_xx + weighted_x * gradient_x
            sum_xr = sum_xr + weighted_x * residual
            sum_yy = sum_yy + weighted_y * gradient_y
            sum_yr = sum_yr + weighted_y * residual
            sum_xy = sum_xy + weighted_x * gradient_y
            sum_rr = sum_rr + weighted_r * residual
    scale = 1.0 / (LEVEL * sum_lanes(total))  # The results are in 8-bit levels.
    mean_x = scale * sum_lanes(sum_x)
    mean_y = scale * sum_lanes(sum_y)
    mean_r = scale * sum_lanes(sum_r)
    scale /= LEVEL
    variance = max(scale * sum_lanes(sum_rr) - mean_r * mean_r, 0.0)
    damping = DAMPING * variance + MIN_DAMPING
    xx = max(scale * sum_lanes(sum_xx) - mean_x * mean_x, 0.0) + damping
    yy = max(scale * sum_lanes(sum_yy) - mean_y * mean_y, 0.0) + damping
    xy = scale * sum_lanes(sum_xy) - mean_x * mean_y
    xr = scale * sum_lanes(sum_xr) - mean_x * mean_r
    yr = scale * sum_lanes(sum_yr) - mean_y * mean_r
    determinant = max(xx * yy - xy * xy, MIN_DAMPING**2)
    step_u = min(max((yy * xr - xy * yr) / determinant, -MAX_STEP), MAX_STEP)
    step_v = min(max((xx * yr - xy * xr) / determinant, -MAX_STEP), MAX_STEP)
    variance = max(variance - step_u * xr - step_v * yr, 0.0)
    return u - step_u, v - step_v, (xx + yy) / (variance + MIN_VARIANCE), variance, mean_r


@compile_kernel()
def _match_rows(
    band: int,
    edges: Array,
    current: Array,
    previous: Array,
    parent: Array,
    last_flow: Array,
    iterations: int,
    matches: Array,
) -> None:
    for row in range(edges[band], edges[band + 1]):
        for column in range(matches.shape[2]):
            u, v = _select_candidate(current, previous, parent, last_flow, row, column)
            for _ in range(iterations):
                match = _refine_vector(
                    current, previous, row * HALF_BLOCK - _OVERLAP, column * HALF_BLOCK - _OVERLAP, u, v
                )
                u, v = match[:2]
                for index in range(len(match)):
                    matches[index, row, column] = match[index]


@compile_kernel()
def _smooth_flow(matches: Array, flow: Array) -> None:
    _, row_count, column_count = flow.shape
    for row in range(row_count):
        for column in range(column_count):
            total = sum_u = sum_v = float32(0)
            for neighbor in range(9):
                i = min(max(row + neighbor // 3 - 1, 0), row_count - 1)
                j = min(max(column + neighbor % 3 - 1, 0), column_count - 1)
                u = matches[0, i, j]
                v = matches[1, i, j]
                delta_u = u - matches[0, row, column]
                delta_v = v - matches[1, row, column]
                weight = matches[2, i, j] / (float32(SMOOTHING_DISTANCE**2) + delta_u * delta_u + delta_v * delta_v)
                total = total + weight
                sum_u = sum_u + weight * u
                sum_v = sum_v + weight * v
            flow[0, row, column] = sum_u / total
            flow[1, row, column] = sum_v / total


def estimate_motion(
    current: Array, previous: Array, last_flows: tuple[Array, ...]
) -> tuple[tuple[Array, ...], Array, Array]:
    """See `motion_reference.estimate_motion`."""
    pyramid = [(current, previous)]
    while min(len(current), current.shape[1] - 2 * MARGIN) > MAX_COARSEST_SIDE:
        current = halve_plane(current)
        previous = halve_plane(previous)
        pyramid.append((current, previous))
    del pyramid[: get_motion_decimation(len(pyramid[0][0]), pyramid[0][0].shape[1] - 2 * MARGIN)]
    flows: list[Array] = []
    for level, planes in enumerate(reversed(pyramid)):
        current, previous = (plane.astype(np.float32) for plane in planes)
        shape = -(-len(current) // HALF_BLOCK), -(-(current.shape[1] - 2 * MARGIN) // HALF_BLOCK)
        flow = np.zeros((2, *shape), np.float32)
        matches = np.empty((5, *shape), np.float32)
        parent = flows[-1] if flows else flow
        last_flow = last_flows[level] if last_flows else flow
        iterations = 1 if level == len(pyramid) - 1 else COARSE_ITERATIONS
        run_bands(_match_rows, shape[0], current, previous, parent, last_flow, iterations, matches)
        _smooth_flow(matches, flow)
        flows.append(flow)
    return tuple(flows), matches[3], matches[4]
