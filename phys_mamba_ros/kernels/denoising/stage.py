"""The denoising stage: it measures the noise, sets each block's thresholds, and calls one back end's kernels.

It runs on NumPy arrays and, without synchronising, on tensors in a CUDA graph.
Noise is the standard deviation of half-resolution luma, in 8-bit levels.
"""

import math
from types import ModuleType
from typing import NamedTuple

from .. import arrays
from ..arrays import Array, clamp_values, compute_spatial_median
from ..correction import Correction
from .constants import EPSILON, HALF_BLOCK, get_motion_decimation


class _Threshold(NamedTuple):
    """A threshold in levels. It has a part for sensor noise, and one for a codec's errors, which have heavy tails."""

    per_noise: float
    codec_floor: float


_BLOCK_CHANGE = _Threshold(2, 1.5)
_AREA_CHANGE = _Threshold(3, 4.5)
_PIXEL_CHANGE = _Threshold(12, 7.5)
_FINE_CHROMA = _Threshold(6, 2)
_COARSE_CHROMA = _Threshold(3.5, 1.2)
_CHROMA_EDGE = _Threshold(12, 6)
_LUMA_DETAIL = _Threshold(1.6, 3.9)
_BOOST_LIMIT = _Threshold(2.5, 0.6)
_SNOW_CONTRAST = _Threshold(2.5, 5)

_MAX_HISTORY_WEIGHT = 0.92
_MIN_NOISE = 0.25
_MAX_NOISE = 4.0
_TEXTURE_NOISE = 0.4  # Texture alone can give this spatial estimate, so it is subtracted in quadrature.
_CODEC_NOISE = 0.4  # Below this noise, the codec floors shrink with its square, so clean photos stay sharp.
_MAX_CODEC_NOISE = 1.2  # The most temporal noise that is accepted without spatial noise to confirm it.
_INVISIBLE_NOISE = 0.2  # Amplified noise at which filtering starts.
_VISIBLE_NOISE = 0.5  # Amplified noise at which filtering has its full strength.
_MAX_BOOST = 0.5  # The gain that is added to faint mid-frequency detail.
_FULL_BOOST_GAIN = 3.0  # The correction's gain at which the boost has that value.
_RAMP_FRAMES = 8  # Frames over which the boost and the sharpening change fully.
_CUT_RESIDUAL = 2.0  # Levels above the noise. A larger median residual is a cut, or a jump in exposure.


class DenoisingState(NamedTuple):
    """What a video carries to its next frame. The layout of the arrays belongs to the back end."""

    average: tuple[Array, ...]
    flows: tuple[Array, ...]
    boost_fraction: Array  # Rises from 0 to 1 after a restart, so that sharpness does not jump.
    compression: Array  # 1 if the video's noise is a codec's, and 0 if half of it is white. It changes as slowly.
    sharpening: Array  # (1, rows, columns): the fraction of the correction's sharpening to apply to this frame.


def _compute_median(values: Array, valid_mask: Array | None) -> Array:
    """Return the median of (rows, columns) `values` away from the masked region, or of all if that leaves none."""
    if valid_mask is None:
        return compute_spatial_median(values)
    is_valid = arrays.dilate_3x3(arrays.resize_bilinear(1 - valid_mask, *values.shape)[0]) == 0
    is_valid = is_valid | ~is_valid.any()
    candidates = arrays.get_array_namespace(values).where(is_valid, values, math.inf).reshape(1, -1)
    return arrays.select_kth_value(candidates, (is_valid.sum() - 1) // 2, candidates.shape[1] // 2)[0, 0]


def _estimate_spatial_noise(detail: Array, valid_mask: Array | None = None) -> Array:
    """White noise has half the amplitude at half resolution, whereas natural texture has at least as much."""
    variance = _compute_median(detail[0] ** 2 - detail[1] ** 2, valid_mask) * (4 / 3) * (math.pi / 2)
    return clamp_values(variance - _TEXTURE_NOISE**2, 0, _MAX_NOISE**2) ** 0.5


def _estimate_video_noise(
    spatial_noise: Array, residual_variance: Array, residual_mean: Array, valid_mask: Array | None
) -> tuple[Array, Array]:
    """Return the noise, and whether the frame continues the running average. Motion inflates the residual."""
    xp = arrays.get_array_namespace(residual_mean)
    residual = _compute_median(residual_variance, valid_mask) ** 0.5
    noise = xp.minimum(residual, _MAX_CODEC_NOISE + 2 * spatial_noise)
    brightness_change = _compute_median(residual_mean, valid_mask)
    layout_change = _compute_median(abs(residual_mean - brightness_change), valid_mask)
    change = xp.maximum(xp.maximum(residual / 2, abs(brightness_change)), 3 * layout_change)
    # A repeated still image adds no information, so it gets the same result as a photo.
    is_new = (residual_variance + residual_mean**2).max() > EPSILON
    is_continuous = is_new & (change < noise + _CUT_RESIDUAL)
    # A large frame's residual is measured at a lower resolution, which has less white noise.
    noise = xp.maximum(noise, xp.minimum(spatial_noise, 4 * residual))
    return arrays.select_branch(is_continuous, lambda: noise, lambda: spatial_noise), is_continuous


def _expand_cells(maps: Array, shape: tuple[int, int]) -> tuple[Array, int]:
    """Repeat the values of a decimated pyramid level, to give one for each block. Also return the factor."""
    factor = 1 << get_motion_decimation(shape[0] * HALF_BLOCK, shape[1] * HALF_BLOCK)
    if arrays.is_tensor(maps):
        return maps.repeat_interleave(factor, -1).repeat_interleave(factor, -2)[..., : shape[0], : shape[1]], factor
    return maps.repeat(factor, -1).repeat(factor, -2)[..., : shape[0], : shape[1]], factor


def remove_marine_snow(kernels: ModuleType, frame: Array) -> Array:
    """Return a copy of a uint8 or uint16 frame without the marine snow that stands out from its noise."""
    planes, detail = kernels.analyze_frame(frame)
    threshold = _SNOW_CONTRAST.per_noise * _estimate_spatial_noise(detail) + _SNOW_CONTRAST.codec_floor
    return kernels.remove_snow(frame, planes, threshold)


def denoise_frame(
    kernels: ModuleType,
    frame: Array,
    grid: Array,
    amount: float,
    state: DenoisingState | None,
    valid_mask: Array | None = None,
) -> tuple[Array, DenoisingState]:
    """Denoise a frame before its correction is applied.

    Args:
        kernels: `reference` or `numba_kernels`.
        frame: A (height, width, 3) uint8 or uint16 frame.
        grid: The `Correction` grid that will be applied. Its gain decides how visible the noise will be.
        amount: Scales every threshold.
        state: The result for the previous frame, which has the same size; or None.
        valid_mask: A (1, rows, columns) map that is 0 where the frame must not affect the noise estimate; or None.

    Returns:
        The uint16 frame, and the state for the next frame.
    """
    xp = arrays.get_array_namespace(frame)
    planes, detail = kernels.analyze_frame(frame)
    noise = spatial_noise = _estimate_spatial_noise(detail, valid_mask)
    shape = detail.shape[1:]
    flows: tuple[Array, ...] = ()
    is_continuous = False
    boost_fraction = compression = 0 * noise
    if state:
        flows, variance, mean = kernels.estimate_motion(planes[1][0], state.average[1][0], state.flows)
        noise, is_continuous = _estimate_video_noise(spatial_noise, variance, mean, valid_mask)
        boost_fraction = clamp_values(state.boost_fraction + 1 / _RAMP_FRAMES, 0, 1) * is_continuous
        change = 1 - 2 * spatial_noise / (noise + EPSILON) - state.compression
        compression = state.compression + clamp_values(change, -1 / _RAMP_FRAMES, 1 / _RAMP_FRAMES)
        compression = clamp_values(compression, 0, 1) * is_continuous
    noise = clamp_values(noise, _MIN_NOISE, _MAX_NOISE)
    codec_fraction = clamp_values(noise / _CODEC_NOISE, 0, 1) ** 2

    def compute_threshold(threshold: _Threshold) -> Array:
        return xp.hypot(threshold.per_noise * noise, threshold.codec_floor * codec_fraction)

    gain = 1 + Correction(grid).parts.matrix.sum((0, 1))[None] / 3
    # A sharp, clean video has a residual too, from resampling. So it counts only as far as the gain amplifies it.
    visible_noise = spatial_noise + noise * (gain - 1)
    cell_scale = amount * clamp_values((visible_noise - _INVISIBLE_NOISE) / (_VISIBLE_NOISE - _INVISIBLE_NOISE), 0, 1)
    # Haze, the codec and averaging all attenuate faint mid-frequency detail. Only an average has the SNR to restore it.
    boost = clamp_values((gain - 1) / (_FULL_BOOST_GAIN - 1), 0, 1) * (_MAX_BOOST * boost_fraction)
    scale, boost = arrays.resize_bilinear(xp.concatenate([cell_scale, boost]), *shape)

    if state:  # After a cut, a weight of 0 discards the average. A GPU would have to synchronise to skip this.
        flow, factor = _expand_cells(flows[-1], shape)
        # Particles hardly affect the robust residual, so a large one means that the block's vector is wrong.
        match_quality = clamp_values(2 - 2 * variance**0.5 / compute_threshold(_BLOCK_CHANGE), 0, 1)
        max_weight, _ = _expand_cells(match_quality * _MAX_HISTORY_WEIGHT * is_continuous, shape)
        parameters = [scale * compute_threshold(_AREA_CHANGE), scale * compute_threshold(_PIXEL_CHANGE), max_weight]
        planes = kernels.filter_temporal(planes, state.average, factor * flow, xp.stack(parameters), frame.shape[:2])
    parameters = [scale * compute_threshold(row) for row in (_FINE_CHROMA, _COARSE_CHROMA, _CHROMA_EDGE, _LUMA_DETAIL)]
    parameters += [boost, scale * compute_threshold(_BOOST_LIMIT)]
    # Averaging recovers fine detail from white noise. But where a codec has removed that noise, the finest band holds
    # little but particles and block edges, so the boost replaces the correction's sharpening.
    sharpening = 1 - clamp_values(cell_scale, 0, 1) * compression
    denoised = kernels.filter_spatial(frame, planes, xp.stack(parameters))
    return denoised, DenoisingState(planes, flows, boost_fraction, compression, sharpening)
