"""Temporal smoothing of the correction, without motion trails. It follows the rules in `postprocessing`."""

from typing import NamedTuple

from ..kernels import arrays
from ..kernels.arrays import Array, clamp_values
from ..kernels.correction import Correction
from .network_reuse import CachedOutputs
from .postprocessing import LowResInput

_MOTION_THRESHOLD = 0.06  # A cell whose colour changes by this much has new content.
_STATIC_THRESHOLD = 0.01  # If the median cell changes by less, the frame is static and the averages slow down.
_MIN_RATE_FACTOR = 0.15  # The limit of that slowdown.
_CUT_THRESHOLD = 0.05  # A scene cut changes the median cell by at least this much,
_CUT_CORRELATION = 0.6  # and has a lower correlation than this between the coarse layouts.
_LIGHT_CHANGE_THRESHOLD = 0.05  # A signed median change of this size also counts as a cut.


class SmoothingState(NamedTuple):
    """The state that a stream carries between frames. Each average is exponential in time."""

    last_cells: Array  # (3, n, n): the previous frame's colours
    cells: Array  # Their average
    correction: Correction  # The average of the unsmoothed corrections
    mean_color_shift: Array  # (3, 1, 1): the average of the mean colour that the correction adds
    cached_outputs: CachedOutputs | None = None  # The pipeline sets it.


def _has_layout_changed(previous: Array, current: Array) -> Array:
    a, b = (arrays.pool_average(cells - arrays.compute_spatial_mean(cells), 8) for cells in (previous, current))
    return (a * b).sum() < _CUT_CORRELATION * ((a * a).sum() * (b * b).sum()) ** 0.5 + 1e-12


def _is_scene_cut(previous: Array, current: Array) -> Array:
    """Detect a cut. Medians ignore a fish or a blinking light, and fast panning preserves the coarse layout."""
    change = current - previous
    magnitude = arrays.get_array_namespace(change).amax(abs(change), 0)
    has_changed = arrays.compute_spatial_median(magnitude) >= _CUT_THRESHOLD

    def has_new_light_or_layout() -> Array:
        has_new_light = abs(arrays.compute_spatial_median(change)).max() > _LIGHT_CHANGE_THRESHOLD
        return has_new_light | _has_layout_changed(previous, current)

    return arrays.select_branch(has_changed, has_new_light_or_layout, lambda: has_changed)


def _compute_color_shift(restored: Array, cells: Array) -> Array:
    return arrays.compute_spatial_mean(clamp_values(restored, 0, 1) - cells)


def smooth_correction(
    correction: Correction, low_res: LowResInput, state: SmoothingState | None, normalized_dt: float
) -> tuple[Correction, SmoothingState]:
    """Return the smoothed correction, and the state for the next frame.

    Args:
        correction: The frame's own correction.
        low_res: The downsampled frame.
        state: The previous frame's state, or None for the first frame.
        normalized_dt: The time since the previous frame, divided by the time constant.
    """
    xp = arrays.get_array_namespace(low_res.cell_means)
    cells = low_res.cells
    if state is None:
        color_shift = _compute_color_shift(correction.apply_to_pixels(cells), cells)
        return correction, SmoothingState(cells, cells, correction, color_shift)

    change = cells - state.cells
    motion = xp.amax(abs(change), 0)
    # While the majority of cells are static, the water is unchanged, whatever moves through the frame.
    rate_factor = clamp_values(arrays.compute_spatial_median(motion) / _STATIC_THRESHOLD, _MIN_RATE_FACTOR, 1)
    rate = 1 - xp.exp(-normalized_dt * rate_factor)
    # Lamps that fade in, or light part of the frame, are no cut, so the rate also rises with the lag.
    lag = abs(arrays.compute_spatial_mean(change)).max() / _LIGHT_CHANGE_THRESHOLD
    rate = clamp_values(xp.maximum(rate, lag**3) + _is_scene_cut(state.last_cells, cells), 0, 1)
    average = state.correction.blend_with(correction, rate)

    # Cells with new content, and their neighbours, take the frame's own correction: the average would leave a trail.
    motion_weight = clamp_values((arrays.dilate_3x3(motion) / _MOTION_THRESHOLD) ** 2, 0, 1)
    # They also take the tint that the average gives to the static cells, or they would show as halos.
    static_weight = 1.01 - motion_weight
    averaged = average.apply_to_pixels(cells)
    difference = averaged - correction.apply_to_pixels(cells)
    mean_difference = arrays.compute_spatial_mean(difference * static_weight) / arrays.compute_spatial_mean(
        static_weight
    )
    tint = motion_weight * mean_difference
    color_shift = _compute_color_shift(averaged - motion_weight * difference + tint, cells)
    smoothed_shift = color_shift + (1 - rate) ** 2 * (state.mean_color_shift - color_shift)
    smoothed = average.blend_with(correction, motion_weight).add_offset(tint + (smoothed_shift - color_shift))
    return smoothed, SmoothingState(cells, state.cells + rate * change, average, smoothed_shift)
