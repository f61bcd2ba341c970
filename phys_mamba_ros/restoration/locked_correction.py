"""A lock's correction for one frame: a fixed function of each cell's neighbourhood, evaluated without the network.

The network's white balance and exposure depend on the whole frame, so a point changes colour as the camera moves. Under
a lock, a cell's coefficients are linear in the local mean colour and local contrast, which both vary with transmission.
Haze removal therefore follows each frame, but content outside the neighbourhood has no effect.

This module follows the rules in `postprocessing`. Saved locks depend on its arithmetic, so a change needs a new format.
"""

from typing import NamedTuple

from ..kernels import arrays
from ..kernels.arrays import Array
from ..kernels.correction import Correction, build_diagonal_matrix

FEATURE_COUNT = 4  # Local mean red, green and blue, and local log contrast.
_CONTRAST_EPSILON = 0.002  # Added to the contrast before its logarithm.
_CONTRAST_SCALE = 0.1  # Gives log contrast about the variance of the colour features.


class FeatureExtractor(NamedTuple):
    """The camera's flat field, and the filters that compute each cell's features on an n x n grid."""

    flat_field: Array  # (3, n, n): a gain that cancels the lamp's beam and vignetting
    cell_weights: Array  # (n, n): near 0 on overlays, and 1 on the scene
    blur_matrices: Array  # (3, n, n): one-axis blurs for mean colour, the high-pass filter and mean contrast

    def compute_features(self, cells: Array) -> Array:
        """Return the (FEATURE_COUNT, n, n) features of (3, n, n) raw `cells`."""
        xp = arrays.get_array_namespace(cells)
        color_blur, detail_blur, contrast_blur = self.blur_matrices
        flattened = cells * self.flat_field
        brightness = flattened.sum(0)[None] / 3
        detail = abs(brightness - blur_maps(brightness, self.cell_weights, detail_blur))
        contrast = blur_maps(detail, self.cell_weights, contrast_blur)
        log_contrast = _CONTRAST_SCALE * xp.log(contrast + _CONTRAST_EPSILON)
        return xp.concatenate([blur_maps(flattened, self.cell_weights, color_blur), log_contrast])


class LockedCorrection(NamedTuple):
    """A fitted lock. Every array is float32, on one device."""

    extractor: FeatureExtractor
    feature_limits: Array  # (2, FEATURE_COUNT, 1, 1): the fitted minimum and maximum, which prevent extrapolation
    coefficients: Array  # (16, 1 + FEATURE_COUNT): each correction coefficient's intercept and slopes
    regression_sums: Array | None = None  # The survey's range regression sums, if it had range

    def predict_correction(self, cells: Array) -> Correction:
        """Return the correction for a frame with (3, n, n) raw `cells`."""
        xp = arrays.get_array_namespace(cells)
        minimum, maximum = self.feature_limits
        features = xp.minimum(xp.maximum(self.extractor.compute_features(cells), minimum), maximum)
        grid = self.coefficients[:, :1] + self.coefficients[:, 1:] @ features.reshape(FEATURE_COUNT, -1)
        matrix, offset, curve, sharpening = Correction(grid.reshape(-1, *cells.shape[1:])).parts
        gain = self.extractor.flat_field
        return Correction.from_parts(matrix * gain + build_diagonal_matrix(gain - 1), offset, curve * gain, sharpening)


def blur_maps(maps: Array, cell_weights: Array, blur_matrix: Array) -> Array:
    """Blur (..., n, n) `maps` by normalised convolution with a symmetric (n, n) `blur_matrix`."""
    return blur_matrix @ (maps * cell_weights) @ blur_matrix / (blur_matrix @ cell_weights @ blur_matrix)
