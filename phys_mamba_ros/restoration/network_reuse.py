"""Reuse of the network's outputs while a video's scene is unchanged. It follows the rules in `postprocessing`."""

from collections.abc import Callable
from typing import NamedTuple

from ..kernels import arrays
from ..kernels.arrays import Array
from ..runtime.base_runtime import NetworkOutputs

# The limits are for the change since the network last ran, so that slow changes accumulate.
_MAX_CELL_CHANGE = 0.04  # Below this, smoothing gives a cell mostly its average, whatever the network predicts.
_MAX_MEAN_CHANGE = 0.005
_MAX_AGE = 0.43  # In smoothing time constants. No usual frame interval divides it, so rounding never decides.


class CachedOutputs(NamedTuple):
    """The network's latest outputs, and the frame that they are for."""

    outputs: NetworkOutputs
    cells: Array  # (3, n, n)
    age: Array  # A scalar, in smoothing time constants.


def update_cached_outputs(
    cached: CachedOutputs | None, cells: Array, normalized_dt: float, run_network: Callable[[], NetworkOutputs]
) -> CachedOutputs:
    """Return `cached` if it still describes the frame, and otherwise the result of `run_network`.

    The choice depends only on pixels and stamps, so it is reproducible. A GPU makes the same choice, but saves no time.

    Args:
        cached: The result for the previous frame, or None.
        cells: The frame's (3, n, n) mean colours.
        normalized_dt: The time since the previous frame, divided by the smoothing time constant.
        run_network: Runs the network on the frame.
    """

    def refresh_outputs() -> CachedOutputs:
        return CachedOutputs(run_network(), cells, 0 * cells[0, 0, 0])

    if cached is None:
        return refresh_outputs()
    aged = cached._replace(age=cached.age + normalized_dt)
    change = cells - cached.cells
    has_same_content = abs(change).max() < _MAX_CELL_CHANGE
    has_same_light = abs(arrays.compute_spatial_mean(change)).max() < _MAX_MEAN_CHANGE
    is_reusable = has_same_content & has_same_light & (aged.age < _MAX_AGE)
    return arrays.select_branch(is_reusable, lambda: aged, refresh_outputs)
