"""`Correction`: the coarse grid of colour transforms that the network predicts for a frame."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from . import arrays
from .arrays import Array

_PART_SIZES = 9, 3, 3, 1
# The first channel index of each part, and the total channel count.
MATRIX_INDEX, OFFSET_INDEX, CURVE_INDEX, GAIN_INDEX, COEFFICIENT_COUNT = accumulate(_PART_SIZES, initial=0)


class CorrectionParts(NamedTuple):
    """A correction's coefficients by name. All zeros is the identity."""

    matrix: Array  # (..., 3, 3, rows, columns): output colour, then input colour
    offset: Array  # (..., 3, rows, columns)
    curve: Array  # (..., 3, rows, columns)
    gain: Array  # (..., 1, rows, columns): above 0 it sharpens, and below 0 it smooths


def build_diagonal_matrix(values: Array) -> Array:
    """Convert (..., 3, rows, columns) values to a (..., 3, 3, rows, columns) diagonal matrix."""
    xp = arrays.get_array_namespace(values)
    red, green, blue = arrays.split_channels(values, (1, 1, 1))
    zero = xp.zeros_like(red)
    entries = xp.concatenate([red, zero, zero, zero, green, zero, zero, zero, blue], -3)
    return entries.reshape(*values.shape[:-3], 3, 3, *values.shape[-2:])


def limit_highlights(corrected: Array, pixels: Array) -> Array:
    """Scale down `corrected` colours that exceed 1, so that a laser dot or a bright buoy keeps its hue when clamped.

    Both are (..., 3, rows, columns). Where two channels of the input `pixels` are near white, the camera may have
    clipped them and the hue is unknown, so the scaling fades out and the colour clamps to white.
    """
    xp = arrays.get_array_namespace(corrected)
    red, green, blue = arrays.split_channels(pixels, (1, 1, 1))
    median = xp.maximum(xp.minimum(red, green), xp.minimum(xp.maximum(red, green), blue))
    overshoot = (xp.amax(corrected, -3)[..., None, :, :] - 1).clip(0, None)
    return corrected / (1 + overshoot * (1 - median * median))


class Correction(NamedTuple):
    """A grid of colour transforms from raw to restored pixels, both from 0 to 1.

        x   = pixel + gain * (pixel - its 3x3 mean)
        out = x + matrix x + offset + curve * x (1 - x)

    `grid` is a float32 array or tensor of shape (..., 16, rows, columns). It is upsampled bilinearly to the frame.
    `limit_highlights` and a clamp then bring `out` into range.

    Example:
        >>> half = restorer.estimate(rgb).correction.scale_strength(0.5)
        >>> half.parts.offset.shape
        (3, 32, 32)
    """

    grid: Array

    @classmethod
    def from_parts(cls, matrix: Array, offset: Array, curve: Array, gain: Array) -> "Correction":
        """Concatenate the fields of `CorrectionParts` into a grid."""
        entries = matrix.reshape(*offset.shape[:-3], -1, *offset.shape[-2:])
        return cls(arrays.get_array_namespace(offset).concatenate([entries, offset, curve, gain], -3))

    @property
    def parts(self) -> CorrectionParts:
        """Views of the grid's coefficients."""
        entries, *rest = arrays.split_channels(self.grid, _PART_SIZES)
        return CorrectionParts(entries.reshape(*entries.shape[:-3], 3, 3, *entries.shape[-2:]), *rest)

    def apply_to_pixels(self, pixels: Array, detail: Array | None = None) -> Array:
        """Correct (..., 3, rows, columns) pixels, each by its own cell. The result is not clamped.

        `detail` is each pixel minus the mean of its 3x3 neighbourhood. Without it, the gain has no effect.
        """
        matrix, offset, curve, gain = self.parts
        x = pixels if detail is None else pixels + gain * detail
        return (matrix * x[..., None, :, :, :]).sum(-3) + offset + x * (1 + curve * (1 - x))

    def scale_strength(self, strength: float) -> "Correction":
        """Scale the correction by `strength`: 0 gives the identity, and 1 leaves it unchanged."""
        return self if strength == 1 else Correction(self.grid * strength)

    def scale_sharpening(self, fraction: Array) -> "Correction":
        """Scale the gain by a (1, rows, columns) `fraction`."""
        matrix, offset, curve, gain = self.parts
        return Correction.from_parts(matrix, offset, curve, gain * fraction)

    def blend_with(self, other: "Correction", weight: Array) -> "Correction":
        """Interpolate linearly towards `other`. `weight` is a scalar, or has one value for each cell."""
        return Correction(self.grid + weight * (other.grid - self.grid))

    def add_offset(self, color: Array) -> "Correction":
        """Add a (3, rows, columns) or (3, 1, 1) `color` to the output."""
        matrix, offset, curve, gain = self.parts
        return Correction.from_parts(matrix, offset + color, curve, gain)

    def compose_affine(self, scale: Array, shift: Array) -> "Correction":
        """Map the output `y` to `scale * y + shift`. Both are (3, 1, 1) or (3, rows, columns)."""
        matrix, offset, curve, gain = self.parts
        matrix = scale[:, None] * matrix + build_diagonal_matrix(scale - 1)
        return Correction.from_parts(matrix, scale * offset + shift, scale * curve, gain)

    def compose_color_matrix(self, residual: Array, pivot: Array) -> "Correction":
        """Map the output `y` to `y + residual @ (y, 1)`, for a (3, 4) matrix `residual`.

        The grid has no cross-channel curve, so those terms are linearised at the (3, rows, columns) `pivot`.
        """
        matrix, offset, curve, gain = self.parts
        weights = residual[:, :3, None, None]
        diagonal = arrays.get_array_namespace(residual).stack([weights[color, color] for color in range(3)])
        cross_curve = (weights - build_diagonal_matrix(diagonal)) * curve
        matrix = matrix + weights + (weights[:, :, None] * matrix).sum(1) + cross_curve * (1 - 2 * pivot)
        offset = offset + residual[:, 3, None, None] + (weights * offset + cross_curve * pivot**2).sum(1)
        return Correction.from_parts(matrix, offset, (1 + diagonal) * curve, gain)

    def to_grayscale(self) -> "Correction":
        """Average the correction over the channels, so that a grey frame stays grey."""
        matrix, offset, curve, gain = self.parts

        def average_channels(terms: Array) -> Array:
            return arrays.get_array_namespace(terms).concatenate([terms.mean(-3, keepdims=True)] * 3, -3)

        return Correction.from_parts(
            build_diagonal_matrix(average_channels(matrix.sum(-3))),
            average_channels(offset),
            average_channels(curve),
            gain,
        )

    def average_rows(self) -> "Correction":
        """Average each row, so that a point has one colour in both images of a rectified stereo pair."""
        return Correction(self.grid.mean(-1, keepdims=True))

    def resize_grid(self, shape: Sequence[int]) -> "Correction":
        """Interpolate a (16, rows, columns) grid to `shape`, (height, width), as `apply_correction` does."""
        return Correction(arrays.resize_bilinear(self.grid, *shape))
