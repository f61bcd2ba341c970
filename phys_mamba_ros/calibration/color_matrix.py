"""Fits a colour calibration to a chart or a grey card, and scores it by leave-one-out cross-validation."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..io.image.image_io import Pixels, to_8_bit
from ..kernels.arrays import get_white_level
from ..restoration.color_calibration import Calibration, hash_checkpoints
from ..restoration.pipeline import validate_frame
from ..restoration.restorer import Restorer
from ..utils.cielab import to_lab
from ..utils.errors import PhysMambaError
from .chart_detection import ChartCorners, find_chart_corners, iter_patch_layouts
from .color_chart import (
    REFERENCE_PATCH_COLORS,
    PatchBoxes,
    compute_exposure_gain,
    compute_patch_errors,
    measure_patch_colors,
)

Floats = NDArray[np.float64]

_REFERENCE_COLORS = REFERENCE_PATCH_COLORS / 255
# Regularisation towards the identity, in squared CIELAB units. It keeps the offset near grey, which would otherwise
# tint shadows and dark water; and near zero, since lifting the chart's darkest patches would make the frame hazy.
_RIDGE = 10 * np.eye(12) + np.kron(1e5 * (np.eye(3) - 1 / 3) + 1e4 * np.eye(3), np.diag([0, 0, 0, 1]))
_HUBER_THRESHOLD = 2.0  # A patch with a larger residual, such as one under a finger or glare, has less weight.
_REWEIGHTING_ITERATIONS = 6
_MIN_CHART_CORRELATION = 0.6  # Between the measured and the reference patch colours.
_MIN_CARD_LEVEL = 0.08
_MAX_CARD_LEVEL = 0.98


class ChartNotFoundError(PhysMambaError):
    """The frame shows no colour chart."""


class CalibrationResult(NamedTuple):
    """A calibration and, for a chart, the patches' mean CIEDE2000 in the restorer's look before and after it.

    `after` scores each patch with a fit to all the other patches.
    """

    calibration: Calibration
    before: float | None = None
    after: float | None = None


def _compute_cie94_jacobians(colors: Floats) -> Floats:
    """Return (patches, 3, 3) matrices from a small RGB change to CIE94's lightness, chroma and hue differences."""
    low, high = ((colors[:, None] + step * np.eye(3)).clip(0, 1) for step in (-0.02, 0.02))
    slopes = (to_lab(255 * high) - to_lab(255 * low)) / (high - low).sum(2, keepdims=True)
    _, a, b = to_lab(255 * colors[:, None]).transpose(2, 0, 1)
    chroma = np.hypot(a, b)
    rotated = (slopes[..., 1] + 1j * slopes[..., 2]) * np.exp(-1j * np.arctan2(b, a))
    return np.stack([slopes[..., 0], rotated.real / (1 + 0.045 * chroma), rotated.imag / (1 + 0.015 * chroma)], 1)


def fit_color_matrix(measured: Floats, reference: Floats) -> Floats:
    """Fit a (3, 4) matrix from `measured` to `reference`, both (patches, 3) from 0 to 1, preserving exposure."""
    reference = (reference * compute_exposure_gain(measured, reference)).clip(0, 1)
    jacobians = _compute_cie94_jacobians(reference)
    design = (jacobians[..., None] * np.c_[measured, np.ones(len(measured))][:, None, None]).reshape(-1, 3, 12)
    target = np.einsum("nij,nj->ni", jacobians, reference - measured)
    weights = np.ones(len(measured))
    for _ in range(_REWEIGHTING_ITERATIONS):
        normal_matrix = np.einsum("n,nci,ncj->ij", weights, design, design) + _RIDGE
        coefficients = np.linalg.solve(normal_matrix, np.einsum("n,nci,nc->i", weights, design, target))
        residuals = np.linalg.norm(design @ coefficients - target, axis=1)
        weights = _HUBER_THRESHOLD / np.maximum(residuals, _HUBER_THRESHOLD)
    return np.eye(3, 4) + coefficients.reshape(3, 4)


def _predict_leave_one_out(measured: Floats) -> Floats:
    """Return each patch's colour under a matrix that is fitted to the other patches."""
    predictions = []
    for index, color in enumerate(measured):
        matrix = fit_color_matrix(np.delete(measured, index, 0), np.delete(_REFERENCE_COLORS, index, 0))
        predictions.append(matrix @ (*color, 1))
    return np.array(predictions).clip(0, 1)


def _compute_chart_correlation(restored: Pixels, boxes: PatchBoxes) -> float:
    """Return the correlation of the colours in `boxes` with the reference, or -1 if a box is outside the image."""
    edges = np.array(list(boxes.values()))
    if not (edges.min() >= 0 and (edges[:, 2:] <= restored.shape[1::-1]).all()):
        return -1.0
    measured = measure_patch_colors(restored, boxes)
    measured = measured - measured.mean(0)
    reference = _REFERENCE_COLORS - _REFERENCE_COLORS.mean(0)
    return float((measured * reference).sum() / (np.linalg.norm(measured) * np.linalg.norm(reference) + 1e-9))


def _parse_corners(corners: Sequence[float]) -> ChartCorners:
    points = np.array(corners, np.float32)
    if points.size != 8 or not np.isfinite(points).all():
        raise PhysMambaError(f"the chart's corners must be four pairs of x and y, not {points.tolist()!s:.80}")
    if not cv2.isContourConvex(points.reshape(4, 2)):
        raise PhysMambaError(f"the chart's corners must be in order around the chart, not {points.tolist()}")
    return points.reshape(4, 2)


def _locate_chart_patches(raw: Pixels, restored: Pixels, corners: Sequence[float] | None) -> PatchBoxes:
    """Try both images and every orientation, since the detector can miss a chart or report it upside down."""
    if corners is None:
        candidates = [find_chart_corners(to_8_bit(image)) for image in (restored, raw)]
    else:
        candidates = [_parse_corners(corners)]
    scored_layouts = [
        (_compute_chart_correlation(restored, boxes), boxes)
        for candidate in candidates
        if candidate is not None
        for boxes in iter_patch_layouts(candidate)
    ]
    correlation, boxes = max(scored_layouts, key=lambda pair: pair[0], default=(-1.0, {}))
    if correlation >= _MIN_CHART_CORRELATION:
        return boxes
    if corners is None:
        raise ChartNotFoundError("no colour chart was found; mark its --corners, or a --grey-card")
    raise ChartNotFoundError("the colours between those corners are not those of a ColorChecker Classic")


def _validate_grey_card(raw: Pixels, box: Sequence[float]) -> PatchBoxes:
    height, width, _ = raw.shape
    if len(box) != 4:
        raise PhysMambaError(f"the grey card has {len(box)} numbers; expected left, top, right and bottom")
    left, top, right, bottom = box
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise PhysMambaError(
            f"the grey card must be left, top, right and bottom, inside the {width}x{height} frame, "
            f"not {left:g},{top:g},{right:g},{bottom:g}"
        )
    boxes = {0: (left, top, right, bottom)}
    level = measure_patch_colors(raw, boxes).max() / get_white_level(raw)
    if not _MIN_CARD_LEVEL < level < _MAX_CARD_LEVEL:
        raise PhysMambaError(
            f"the grey card is too dark or overexposed: its level is {level:.0%} of white; "
            f"expected {_MIN_CARD_LEVEL:.0%} to {_MAX_CARD_LEVEL:.0%}"
        )
    return boxes


def _fit_white_balance(measured: Floats) -> Floats:
    """Return the diagonal (3, 4) matrix that makes the (1, 3) `measured` colour neutral, preserving its luma."""
    color = np.maximum(measured[0], _MIN_CARD_LEVEL)
    return np.eye(3, 4) * (color @ (0.3, 0.59, 0.11) / color)[:, None]


def calibrate(
    restorer: Restorer, rgb: Pixels, corners: Sequence[float] | None = None, grey_card: Sequence[float] | None = None
) -> CalibrationResult:
    """Calibrate each look from one raw frame that shows a ColorChecker Classic or a grey card.

    Args:
        restorer: A restorer with the weights and the mask of the dive, and no calibration or lock.
        rgb: An HxWx3 array of uint8 or uint16.
        corners: x and y of the four outer corners of the chart's patches, in order around it; None detects them.
        grey_card: Left, top, right and bottom of a box inside a grey card, in place of a chart.

    Returns:
        The calibration and, for a chart, its CIEDE2000 error before and after.

    Raises:
        ChartNotFoundError: No chart is detected, or the colours within `corners` are not a chart's.
        PhysMambaError: An argument is invalid.

    Example:
        >>> result = calibrate(Restorer(), rgb)
        >>> calibrated = Restorer(calibration=result.calibration)
    """
    if restorer.calibration or restorer.lock:
        raise PhysMambaError("calibrate needs a restorer with no calibration and no lock")
    if corners is not None and grey_card is not None:
        raise PhysMambaError("give a chart's corners or a grey card, not both")
    validate_frame(rgb)
    full_strength = copy(restorer)
    full_strength.strength = 1
    if grey_card is None:
        boxes = _locate_chart_patches(rgb, full_strength.restore(rgb), corners)
    else:
        boxes = _validate_grey_card(rgb, grey_card)
    measured = {}
    matrices = {}
    for look in restorer.looks:
        full_strength.look = look
        colors = measure_patch_colors(full_strength.restore(rgb), boxes) / get_white_level(rgb)
        matrix = fit_color_matrix(colors, _REFERENCE_COLORS) if grey_card is None else _fit_white_balance(colors)
        measured[look] = colors
        matrices[look] = matrix.astype(np.float32)
    calibration = Calibration(matrices, hash_checkpoints(restorer.weights))
    if grey_card is not None:
        return CalibrationResult(calibration)
    colors = measured[restorer.look]
    error_before = compute_patch_errors(255 * colors, REFERENCE_PATCH_COLORS).mean()
    error_after = compute_patch_errors(255 * _predict_leave_one_out(colors), REFERENCE_PATCH_COLORS).mean()
    return CalibrationResult(calibration, float(error_before), float(error_after))
