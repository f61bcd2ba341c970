"""Range compensation: removes the residual colour drift with measured range.

Like Sea-thru (Akkaynak and Treibitz, 2019), it assumes that far and near objects have the same mean
colour. It fits two lines against the logarithm of range, so the unit does not matter. Within a frame, a depth image
shows how hue changes. From frame to frame, the mean range or an altitude shows how brightness and contrast change too.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..kernels import arrays
from ..kernels.arrays import Array, clamp_values
from ..kernels.correction import Correction
from ..utils.errors import PhysMambaError
from ..utils.range_measurement import RangeMeasurement, subsample_depth

REGRESSION_TIME_CONSTANT_S = 30.0  # A stream's regression sums decay with this time constant.
_HOLE_FILL_SIGMA = 0.05  # The Gaussian that fills holes, as a fraction of the frame's side.
_FULL_CONFIDENCE_COVERAGE = 0.1  # A depth image with a smaller valid fraction has proportionally less confidence.
_VARIANCE_RIDGE = 0.005  # Of log range. It shrinks the slope to 0 where range varies by much less than 7%.
_REFERENCE_OFFSET = 0.5  # The reference range is this many standard deviations nearer than the mean.
_COLOR_EPSILON = 0.05  # Added to a colour before its logarithm.
_CONTRAST_EPSILON = 0.005  # Added to a contrast before its logarithm.
_MAX_LOG_GAIN = 0.9
# Regression sums are a (19, 1, 1) array of sums over frames, weighted by confidence. With x for a frame's mean log
# range and y for the logarithms of its mean colour and contrast, they are the sums of: 1, x, x x, y, x y; and, within
# the frame, the variance of log range and its covariance with log colour.
_SUM_SIZES = 1, 1, 1, 6, 6, 1, 3
REGRESSION_SUM_COUNT = sum(_SUM_SIZES)

RangeInput = RangeMeasurement | NDArray[Any] | float | None


class RangeGrid(NamedTuple):
    """A `RangeMeasurement` on the correction grid."""

    log_range: Array  # (1, n, n), with holes filled from their neighbourhood
    valid_fraction: Array  # (1, n, n): the fraction of each cell that was measured
    fill_weight: Array  # (1, n, n): 1 in measured cells, falling to 0 inside a hole
    confidence: Array  # (1, 1, 1)


def build_range_grid(ranges: RangeInput, side: int) -> RangeGrid | None:
    """Resample `ranges` to a (side, side) grid in host memory. Return None if it has no valid value."""
    values, confidence = ranges if isinstance(ranges, RangeMeasurement) else (ranges, 1.0)
    if values is None:
        return None
    values = np.asarray(values)
    if values.dtype.kind not in "fiu" or values.ndim not in (0, 2) or not values.size:
        raise PhysMambaError(f"ranges must be a number or an HxW array, not {values.dtype} of shape {values.shape}")
    values = subsample_depth(np.atleast_2d(values))
    is_valid = np.isfinite(values) & (values > 0)
    if not is_valid.any() or confidence <= 0:
        return None
    planes = np.stack([np.log(np.where(is_valid, values, 1)), is_valid]).astype(np.float32)
    log_sum, valid_fraction = arrays.pool_average(planes, side)
    blurred_log_sum = cv2.GaussianBlur(log_sum, (0, 0), _HOLE_FILL_SIGMA * side)
    blurred_fraction = cv2.GaussianBlur(valid_fraction, (0, 0), _HOLE_FILL_SIGMA * side)
    log_range = log_sum + (1 - valid_fraction) * blurred_log_sum / (blurred_fraction + 1e-9)
    fill_weight = np.maximum(valid_fraction, np.minimum(2 * blurred_fraction, 1))
    confidence = confidence * min(1, valid_fraction.mean() / _FULL_CONFIDENCE_COVERAGE)
    return RangeGrid(
        log_range[None], valid_fraction[None], fill_weight[None], np.full((1, 1, 1), confidence, np.float32)
    )


def compute_regression_sums(correction: Correction, cells: Array, ranges: RangeGrid, valid_mask: Array | None) -> Array:
    """Return the regression sums of one frame with (3, n, n) raw `cells`. The sums of several frames are additive."""
    xp = arrays.get_array_namespace(cells)
    weight = ranges.valid_fraction * (1 if valid_mask is None else valid_mask + 1e-3)
    weight = weight / arrays.compute_spatial_mean(weight)
    restored = clamp_values(correction.apply_to_pixels(cells), 0, 1)
    mean_color = arrays.compute_spatial_mean(weight * restored)
    contrast = arrays.compute_spatial_mean(weight * (restored - mean_color) ** 2) ** 0.5
    x = arrays.compute_spatial_mean(weight * ranges.log_range)
    y = xp.log(xp.concatenate([mean_color + _COLOR_EPSILON, contrast + _CONTRAST_EPSILON]))
    centered_range = ranges.log_range - x
    variables = xp.concatenate([centered_range, xp.log(restored + _COLOR_EPSILON)])
    covariances = arrays.compute_spatial_mean(weight * centered_range * variables)
    return ranges.confidence * xp.concatenate([xp.ones_like(x), x, x * x, y, x * y, covariances])


def _compute_means(regression_sums: Array) -> list[Array]:
    return list(arrays.split_channels(regression_sums / regression_sums[:1], _SUM_SIZES))[1:]


def _compute_gain(slope: Array, range_offset: Array, variance: Array, weight: Array) -> Array:
    """Return the gain that cancels `slope` between the reference and a log range `range_offset` beyond the mean."""
    log_gain = -slope * (range_offset + _REFERENCE_OFFSET * variance**0.5)
    return arrays.get_array_namespace(slope).exp(weight * clamp_values(log_gain, -_MAX_LOG_GAIN, _MAX_LOG_GAIN))


def remove_range_drift(
    correction: Correction, ranges: RangeGrid, frame_sums: Array, within_sums: Array, between_sums: Array
) -> Correction:
    """Map the colours at every range to those at the reference range.

    Args:
        correction: The frame's correction.
        ranges: The frame's ranges.
        frame_sums: The frame's own regression sums.
        within_sums: The sums that give the slope within a frame.
        between_sums: The sums that give the slope between frames.
    """
    xp = arrays.get_array_namespace(frame_sums)
    x = _compute_means(frame_sums)[0]

    # Within a frame only hue is corrected: brightness depends more on the scene and its shadows than on the water.
    variance, covariance = _compute_means(within_sums)[-2:]
    slope = covariance / (variance + _VARIANCE_RIDGE)
    luma_slope = 0.3 * slope[0] + 0.59 * slope[1] + 0.11 * slope[2]
    hue_gain = _compute_gain(slope - luma_slope, ranges.log_range - x, variance, ranges.confidence * ranges.fill_weight)
    correction = correction.compose_affine(hue_gain, _COLOR_EPSILON * (hue_gain - 1))

    # Between frames, contrast is scaled about the expected colour at this range, and that colour is shifted.
    mean_x, mean_xx, mean_y, mean_xy = _compute_means(between_sums)[:4]
    variance = abs(mean_xx - mean_x**2)
    slope = (mean_xy - mean_x * mean_y) / (variance + _VARIANCE_RIDGE)
    gains = _compute_gain(slope, x - mean_x, variance, ranges.confidence)
    color_gain, contrast_gain = arrays.split_channels(gains, (3, 3))
    expected_color = xp.exp(mean_y + slope * (x - mean_x))[:3]
    shift = expected_color * (color_gain - contrast_gain) + _COLOR_EPSILON * (contrast_gain - 1)
    return correction.compose_affine(contrast_gain, shift)
