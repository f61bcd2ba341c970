"""Fits a `LockedCorrection` to a survey, so that a point on the seabed has the same colour in every frame.

The fit is a linear least-squares approximation of the network's results. It uses no random numbers.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..kernels import arrays
from ..kernels.arrays import Array
from ..kernels.correction import COEFFICIENT_COUNT, CURVE_INDEX, GAIN_INDEX, MATRIX_INDEX, OFFSET_INDEX, Correction
from ..utils.errors import PhysMambaError
from .estimate import Estimate
from .locked_correction import FEATURE_COUNT, FeatureExtractor, LockedCorrection, blur_maps
from .pipeline import DeviceFrame, Pipeline
from .postprocessing import LowResInput
from .range_compensation import compute_regression_sums

Floats = NDArray[np.float32]

MAX_LOCK_SAMPLES = 128
# Gaussian standard deviations, as fractions of the frame's side.
_FLAT_FIELD_SIGMA = 0.06
_FEATURE_SIGMAS = 0.1, 0.04, 0.1  # In the order of `FeatureExtractor.blur_matrices`.
_COLOR_EPSILON = 0.05  # Added to a colour before its logarithm.
_MAX_LOG_GAIN = 0.9
_MIN_FLAT_FIELD_FRAMES = 5  # With fewer distinct frames, the scene cannot be separated from the flat field.
_MIN_LEVEL = 0.08  # A darker frame is blank,
_MIN_STD = 0.005  # and so is a more uniform one.
# The weight of matching the network's matrix and curve, which determine the result for colours that no sample has.
_COEFFICIENT_WEIGHT = 3e-4
_SLOPE_RIDGE = 3e-6  # Shrinks the slope of a feature that hardly varies.


def _build_blur_matrix(side: int, sigma: float) -> Floats:
    distance = np.subtract.outer(range(side), range(side)) / (sigma * side)
    weights = np.exp(-0.5 * distance**2)
    return np.where(weights > 1e-8, weights, 0).astype(np.float32)  # Denormal products would be slow.


def _has_content(cells: Floats) -> bool:
    """Return false for the (3, n, n) `cells` of a camera that is starting up, covered or unlit."""
    return bool(np.quantile(cells.max(0), 0.9) > _MIN_LEVEL and cells.std((1, 2)).max() > _MIN_STD)


def _estimate_flat_field(cells: Floats, cell_weights: Floats) -> Floats:
    """Estimate a (3, n, n) gain from (count, 3, n, n) `cells`. It stays near 1 if their mean may show the scene."""
    if len(cells) < _MIN_FLAT_FIELD_FRAMES:
        return np.ones_like(cells[0])
    weights = cell_weights / cell_weights.mean()
    coarse_blur = _build_blur_matrix(len(weights), _FLAT_FIELD_SIGMA)
    fine_blur = _build_blur_matrix(len(weights), _FLAT_FIELD_SIGMA / 3)
    log_cells = np.log(cells + _COLOR_EPSILON)
    log_cells -= arrays.compute_spatial_mean(log_cells * weights)
    first, second = (blur_maps(half.mean(0), weights, coarse_blur) for half in np.array_split(log_cells, 2))
    pattern = (first + second) / 2
    repeatability = (weights * first * second).sum() / ((weights * pattern**2).sum() + 1e-9)
    # The scene's texture averages to zero only if the camera moves.
    texture = blur_maps(log_cells[:, 1], weights, fine_blur) - blur_maps(log_cells[:, 1], weights, coarse_blur)
    static_fraction = np.median(texture.mean(0) ** 2 / ((texture**2).mean(0) + 1e-12))
    confidence = np.clip(repeatability, 0, 1) * np.clip(1 - _MIN_FLAT_FIELD_FRAMES * static_fraction, 0, 1)
    return np.exp(-np.float32(confidence) * pattern.clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN))


def _estimate_cell_weights(pipeline: Pipeline, samples: Sequence[LowResInput]) -> Floats:
    """Return (n, n) weights, which are near 0 where the samples have an overlay or the user's mask."""
    valid_masks = [pipeline.run_network(sample).valid_mask for sample in samples]
    if valid_masks[0] is None:
        side = pipeline.runtime.config.view // 2
        return np.ones((side, side), np.float32)
    return np.mean(pipeline.runtime.to_host(*valid_masks), 0)[0] + 1e-3


def _build_extractor(flat_field: Floats, cell_weights: Floats) -> FeatureExtractor:
    blur_matrices = np.stack([_build_blur_matrix(len(cell_weights), sigma) for sigma in _FEATURE_SIGMAS])
    return FeatureExtractor(flat_field, cell_weights, blur_matrices)


def _fit_coefficients(grids: Floats, cells: Floats, extractor: FeatureExtractor) -> LockedCorrection:
    """Fit a lock, in host memory, to the network's (count, 16, n, n) `grids` for the flat-fielded `cells`."""
    features = np.stack([extractor.compute_features(frame_cells) for frame_cells in cells])
    weights = extractor.cell_weights.ravel().astype(np.float64)
    weights /= weights.sum() * len(cells)
    feature_mean = (features.reshape(len(cells), FEATURE_COUNT, -1) * weights).sum((0, 2))

    # A channel's output has five terms: red, green, blue, the curve and the offset. Each is multiplied by each basis
    # function: 1 and the centred features. The moments of the last row hold the right-hand side.
    basis_size = 1 + FEATURE_COUNT
    output_moments = np.zeros((3, 5 * basis_size + 1, 5 * basis_size + 1))
    basis_moments = np.zeros((basis_size, basis_size))
    grid_moments = np.zeros((COEFFICIENT_COUNT, basis_size))
    ones = np.ones_like(weights)
    for grid, raw, frame_features in zip(grids, cells, features, strict=True):
        flattened = raw * extractor.flat_field
        residual = (Correction(grid).apply_to_pixels(flattened).clip(0, 1) - flattened).reshape(3, -1)
        curve_terms = (flattened * (1 - raw)).reshape(3, -1)  # The curve is 0 at raw white, so white stays white.
        basis = np.vstack([ones, frame_features.reshape(FEATURE_COUNT, -1) - feature_mean[:, None]])
        basis_moments += (basis * weights) @ basis.T
        grid_moments += (grid.reshape(COEFFICIENT_COUNT, -1) * weights) @ basis.T
        for channel in range(3):
            terms = np.vstack([flattened.reshape(3, -1), curve_terms[channel], ones])
            rows = np.vstack([(terms[:, None] * basis).reshape(-1, len(ones)), residual[channel]])
            output_moments[channel] += (rows * weights) @ rows.T

    ridge = _SLOPE_RIDGE * np.diag([0] + [1] * FEATURE_COUNT)
    term_weights = _COEFFICIENT_WEIGHT * np.array([1, 1, 1, 1, 0])
    regularizer = np.kron(np.diag(term_weights), basis_moments) + np.kron(np.eye(5), ridge)
    coefficients = np.zeros((COEFFICIENT_COUNT, basis_size))
    coefficients[GAIN_INDEX] = np.linalg.solve(basis_moments + ridge, grid_moments[GAIN_INDEX])
    for channel, moments in enumerate(output_moments):
        row_start = MATRIX_INDEX + 3 * channel
        indices = [row_start, row_start + 1, row_start + 2, CURVE_INDEX + channel, OFFSET_INDEX + channel]
        right_side = moments[-1, :-1] + (term_weights[:, None] * grid_moments[indices]).ravel()
        coefficients[indices] = np.linalg.solve(moments[:-1, :-1] + regularizer, right_side).reshape(5, basis_size)
    coefficients[:, 0] -= coefficients[:, 1:] @ feature_mean
    limits = np.stack([features.min((0, 2, 3)), features.max((0, 2, 3))])[..., None, None]
    return LockedCorrection(extractor, limits, coefficients.astype(np.float32))


def convert_lock_arrays(lock: LockedCorrection, convert: Callable[[Array], Array]) -> LockedCorrection:
    """Return `lock` with `convert` applied to each of its arrays, for example to move it to another device."""
    extractor = FeatureExtractor._make(map(convert, lock.extractor))
    regression_sums = None if lock.regression_sums is None else convert(lock.regression_sums)
    return LockedCorrection(extractor, convert(lock.feature_limits), convert(lock.coefficients), regression_sums)


def fit_lock(pipeline: Pipeline, samples: Sequence[LowResInput]) -> LockedCorrection:
    """Fit a lock to downsampled frames of a survey, in capture order. Blank frames are ignored unless all are blank.

    Raises:
        PhysMambaError: `samples` is empty.
    """
    if not samples:
        raise PhysMambaError("a lock needs at least one frame")
    runtime = pipeline.runtime
    samples = [sample for sample in samples if _has_content(*runtime.to_host(sample.cells))] or samples
    cell_weights = _estimate_cell_weights(pipeline, samples)
    cells = np.array(runtime.to_host(*(sample.cells for sample in samples)))
    flat_field = _estimate_flat_field(cells, cell_weights)
    input_gain = runtime.to_device(arrays.resize_bilinear(flat_field, *samples[0].cell_means.shape[1:]))
    grids = []
    for sample in samples:
        flattened = sample._replace(cell_means=arrays.clamp_values(sample.cell_means * input_gain, 0, 1), ranges=None)
        grids.append(pipeline.compute_correction(flattened).correction.grid)
    lock = _fit_coefficients(np.array(runtime.to_host(*grids)), cells, _build_extractor(flat_field, cell_weights))
    lock = convert_lock_arrays(lock, runtime.to_device)
    valid_mask = lock.extractor.cell_weights[None]
    frame_sums = [
        compute_regression_sums(lock.predict_correction(sample.cells), sample.cells, sample.ranges, valid_mask)
        for sample in samples
        if sample.ranges
    ]
    return lock._replace(regression_sums=sum(frame_sums) if frame_sums else None)


def fit_lock_to_frame(pipeline: Pipeline, frame: DeviceFrame, estimate: Estimate) -> LockedCorrection | None:
    """Fit a lock, with no flat field, to one frame's `estimate`. Return None if the frame is blank."""
    low_res = pipeline.downsample_frame(frame)
    grid, cells = pipeline.require_finite(estimate, estimate.correction.grid, low_res.cells)
    if not _has_content(cells):
        return None
    extractor = _build_extractor(np.ones_like(cells), _estimate_cell_weights(pipeline, [low_res]))
    return convert_lock_arrays(_fit_coefficients(grid[None], cells[None], extractor), pipeline.runtime.to_device)
