"""Post-processing steps: fixed rules that adjust the network's correction before it is applied.

A step takes a `Correction` and the `LowResInput` that it was estimated from, and returns a `Correction`. It uses
`kernels.arrays`, and never branches on a value, so that the same code runs in NumPy, in a CUDA graph and in an export.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..kernels import arrays
from ..kernels.arrays import Array
from ..kernels.correction import Correction
from ..model.config import NetworkConfig
from .range_compensation import RangeGrid

MIN_SUBSAMPLE_SIZE = 64  # Minimum side of `LowResInput.pixels`, unless the frame is smaller.
_CLIPPED_FRACTION = 0.005  # The fraction of pixels that a full stretch would clip at each end of the range.
_STRETCH_STRENGTH = 0.5
_MIN_STRETCH_RANGE = 0.45  # A channel with a narrower range, as in open water, is not stretched.
_FULL_STRETCH_RANGE = 0.65


class LowResInput(NamedTuple):
    """The downsampled frame that prediction and post-processing read. Values are from 0 to 1."""

    cell_means: Array  # (3, 2n, 2n): the network's input
    pixels: Array | None = None  # (3, h, w): subsampled pixels, for the contrast stretch
    valid_mask: Array | None = None  # (1, n, n): 0 on overlays and under the user's mask, and 1 elsewhere
    ranges: RangeGrid | None = None

    @property
    def cells(self) -> Array:
        """The (3, n, n) mean colours on the correction grid."""
        return arrays.pool_average(self.cell_means, int(self.cell_means.shape[1]) // 2)


PostprocessingStep = Callable[[Correction, LowResInput], Correction]


def build_postprocessing_steps(
    config: NetworkConfig, look: str, calibration: Array | None = None
) -> list[PostprocessingStep]:
    """Return the steps of `look` in order. `calibration` is its (3, 4) residual matrix, or None."""
    steps: list[PostprocessingStep] = []
    if look in config.stretched:
        steps.append(partial(apply_contrast_stretch, shared=config.shared_stretch))
    if calibration is not None:
        steps.append(partial(_apply_calibration, calibration))
    return [*steps, keep_grayscale]


def _apply_calibration(calibration: Array, correction: Correction, low_res: LowResInput) -> Correction:
    return correction.compose_color_matrix(calibration, low_res.cells)


def subsample_pixels(frame: Array) -> Array:
    """Return `LowResInput.pixels` for a (height, width, 3) integer frame."""
    row_stride, column_stride = (max(1, side // MIN_SUBSAMPLE_SIZE) for side in frame.shape[:2])
    return arrays.normalize_frame(frame[row_stride // 2 :: row_stride, column_stride // 2 :: column_stride])


def apply_contrast_stretch(correction: Correction, low_res: LowResInput, shared: bool = False) -> Correction:
    """Stretch each channel of the result halfway to the full range.

    A look that is trained on few pairs has less contrast than its references on unseen scenes. With `shared`,
    every channel gets the mean of the three stretches. In open water, separate ones would turn a grey animal red.
    """
    assert low_res.pixels is not None
    xp = arrays.get_array_namespace(low_res.pixels)
    shape = low_res.pixels.shape[1:]
    restored = arrays.clamp_values(correction.resize_grid(shape).apply_to_pixels(low_res.pixels), 0, 1).reshape(3, -1)
    if low_res.valid_mask is None:
        is_valid = restored[0] >= 0
    else:
        is_valid = arrays.resize_bilinear(low_res.valid_mask, *shape).reshape(-1) > 0.75
    is_valid = is_valid | ~is_valid.any()
    rank = _CLIPPED_FRACTION * is_valid.sum()
    max_rank = int(_CLIPPED_FRACTION * len(is_valid)) + 1
    low = arrays.select_kth_value(xp.where(is_valid, restored, 1.0), rank, max_rank)[..., None]
    high = -arrays.select_kth_value(xp.where(is_valid, -restored, 0.0), rank, max_rank)[..., None]
    low, high = ((255 * limit).round() / 255 for limit in (low, high))  # Quantised like an 8-bit result.
    ramp = (high - low - _MIN_STRETCH_RANGE) / (_FULL_STRETCH_RANGE - _MIN_STRETCH_RANGE)
    strength = _STRETCH_STRENGTH * arrays.clamp_values(ramp, 0, 1)
    gain = strength / arrays.clamp_values(high - low, _MIN_STRETCH_RANGE, 1)
    scale = 1 + gain - strength
    shift = -gain * low
    if shared:
        scale = xp.ones_like(scale) * scale.mean()
        shift = xp.ones_like(shift) * shift.mean()
    return correction.compose_affine(scale, shift)


def keep_grayscale(correction: Correction, low_res: LowResInput) -> Correction:
    """Make the correction achromatic if the frame's three channels are equal."""
    is_gray = (low_res.cell_means[1:] == low_res.cell_means[:1]).all()
    return Correction(arrays.select_branch(is_gray, lambda: correction.to_grayscale().grid, lambda: correction.grid))
