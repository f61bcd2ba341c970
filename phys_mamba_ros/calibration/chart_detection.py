"""Detects a ColorChecker Classic with OpenCV, and locates its patches from its corners."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..io.image.image_io import Pixels
from ..utils.errors import PhysMambaError
from .color_chart import PatchBoxes

ChartCorners = NDArray[np.float32]  # (4, 2): x and y in pixels, in order around the chart.

_ROW_COUNT = 4
_COLUMN_COUNT = 6
_MAX_ASPECT_RATIO = 6  # The detector scales the shorter side to 1,000 pixels, so a thin strip would exhaust memory.
_SAMPLE_RADIUS = 0.2  # Of the box that is sampled in each patch, as a fraction of the patch pitch.


def find_chart_corners(rgb: Pixels) -> ChartCorners | None:
    """Return the outer patch corners of the best chart detection in an 8-bit image, or None."""
    mcc: Any = getattr(cv2, "mcc", None)
    if mcc is None:
        raise PhysMambaError(
            f"OpenCV {cv2.__version__} has no chart detector here; install opencv-python-headless 5, "
            "or mark the chart with --corners or a grey card with --grey-card"
        )
    if max(rgb.shape[:2]) > _MAX_ASPECT_RATIO * min(rgb.shape[:2]):
        return None
    detector = mcc.CCheckerDetector.create()
    bgr = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    try:
        # OpenCV 4's contrib module must be told the type of chart, which is the default in OpenCV 5.
        found = detector.process(bgr) if hasattr(detector, "setColorChartType") else detector.process(bgr, mcc.MCC24)
    except cv2.error:  # It asserts on some images that hold no chart.
        return None
    return np.array(detector.getBestColorChecker().getBox(), np.float32) if found else None


def iter_patch_layouts(corners: ChartCorners) -> Iterator[PatchBoxes]:
    """Yield the patch boxes for each of the chart's eight orientations within `corners`."""
    chart_corners = np.array([(0, 0), (_COLUMN_COUNT, 0), (_COLUMN_COUNT, _ROW_COUNT), (0, _ROW_COUNT)], np.float32)
    centers = np.mgrid[:_ROW_COUNT, :_COLUMN_COUNT][::-1].reshape(2, -1).T + 0.5
    patch_pitch = np.linalg.norm(corners - np.roll(corners, 1, 0), axis=1).mean() / ((_ROW_COUNT + _COLUMN_COUNT) / 2)
    radius = _SAMPLE_RADIUS * patch_pitch
    for winding in (corners, corners[::-1]):
        for rotation in range(4):
            homography = cv2.getPerspectiveTransform(chart_corners, np.roll(winding, rotation, 0))
            points = cv2.perspectiveTransform(centers[None], homography)[0]
            yield {number: (x - radius, y - radius, x + radius, y + radius) for number, (x, y) in enumerate(points, 1)}
