"""Detects sonar displays and other false-colour images from their pixels."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ..image.image_io import Pixels

_SAMPLE_SIZE = 160  # Pixels along the longer side of the image that is analysed.
_BACKGROUND_TOLERANCE = 3  # 8-bit levels, for compression noise.
_MIN_FAN_AREA_FRACTION = 0.15
_MIN_FAN_IOU = 0.95
_MAX_FAN_EDGE_ERROR = 0.01  # RMS distance of a side from a straight line, as a fraction of the side's length.
_MIN_FAN_EDGE_ROWS = 12
_MIN_FAN_EDGE_SLOPE = 0.15  # Tangent of half the field of view.
# Colour maps that consist of water's own blues and greens, such as ocean and winter, would match cameras.
_COLORMAPS = {
    "inferno": cv2.COLORMAP_INFERNO,
    "magma": cv2.COLORMAP_MAGMA,
    "plasma": cv2.COLORMAP_PLASMA,
    "viridis": cv2.COLORMAP_VIRIDIS,
    "hot": cv2.COLORMAP_HOT,
    "jet": cv2.COLORMAP_JET,
    "turbo": cv2.COLORMAP_TURBO,
}
_COLORMAP_SAMPLE_COUNT = 1024
_COLORMAP_TOLERANCE = 12  # Euclidean distance in 8-bit RGB, for interpolation and compression.
_MIN_COLORMAP_FRACTION = 0.85
_MIN_COLORMAP_INDEX_RANGE = 48  # Of 256. A uniform scene can match a short section of any colour map.


def find_colormap(rgb: Pixels) -> str | None:
    """Return the name of the colour map that an HxWx3 uint8 image is drawn in, if any. Black is background."""
    step = max(1, max(rgb.shape[:2]) // _SAMPLE_SIZE)
    pixels = rgb[::step, ::step].reshape(-1, 3)
    pixels = pixels[pixels.max(axis=1) > _COLORMAP_TOLERANCE]
    if len(pixels) < _COLORMAP_SAMPLE_COUNT:
        return None
    samples = pixels[np.linspace(0, len(pixels) - 1, _COLORMAP_SAMPLE_COUNT, dtype=int)].astype(np.float32)
    for name, colormap in _COLORMAPS.items():
        palette = cv2.applyColorMap(np.arange(256, dtype=np.uint8), colormap).reshape(256, 3)[:, ::-1]
        distances, indices = cv2.batchDistance(samples, palette.astype(np.float32), cv2.CV_32F, K=1)
        matched_indices = indices[distances <= _COLORMAP_TOLERANCE]
        if len(matched_indices) >= _MIN_COLORMAP_FRACTION * len(samples):
            low, high = np.percentile(matched_indices, (2, 98))
            if high - low >= _MIN_COLORMAP_INDEX_RANGE:
                return name
    return None


def has_fan_shape(rgb: Pixels) -> bool:
    """Return whether an HxWx3 uint8 image is a circular sector on a uniform background, in any of four directions."""
    scale = _SAMPLE_SIZE / max(rgb.shape[:2])
    size = max(1, round(rgb.shape[1] * scale)), max(1, round(rgb.shape[0] * scale))
    sample = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    background = np.median(sample[[0, 0, -1, -1], [0, -1, 0, -1]], axis=0)
    foreground = (np.abs(sample - background).max(axis=2) > _BACKGROUND_TOLERANCE).astype(np.uint8)
    contours = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if not contours:
        return False
    # The largest contour excludes labels beside the fan, and its hull includes the shadows inside it.
    hull = cv2.convexHull(max(contours, key=cv2.contourArea))
    mask = cv2.fillConvexPoly(np.zeros_like(foreground), hull, (1,)).astype(bool)
    return bool(mask.mean() >= _MIN_FAN_AREA_FRACTION) and any(_is_sector(np.rot90(mask, k)) for k in range(4))


def _is_sector(mask: NDArray[np.bool_]) -> bool:
    """Return whether a convex mask is a sector that opens downwards. Its apex may be cut off at a minimum range."""
    widths = mask.sum(axis=1)
    occupied_rows = np.flatnonzero(widths)
    edge_rows = np.arange(occupied_rows[0] + 2, widths.argmax() - 1)
    if len(edge_rows) < _MIN_FAN_EDGE_ROWS:
        return False
    half_widths = widths[edge_rows] / 2
    slope, intercept = np.polyfit(edge_rows, half_widths, 1)
    edge_error = np.std(half_widths - slope * edge_rows) / (len(edge_rows) * (1 + slope**2))
    if slope < _MIN_FAN_EDGE_SLOPE or edge_error > _MAX_FAN_EDGE_ERROR or half_widths[0] > half_widths[-1] / 2:
        return False
    rows, columns = np.indices(mask.shape)
    apex_row = -intercept / slope
    forward = rows - apex_row
    lateral = np.abs(columns - np.nonzero(mask)[1].mean())
    is_in_range = (rows >= occupied_rows[0]) & (np.hypot(forward, lateral) <= occupied_rows[-1] + 0.5 - apex_row)
    sector = is_in_range & (lateral <= slope * forward)
    return bool((sector & mask).sum() >= _MIN_FAN_IOU * (sector | mask).sum())
