"""Fills the invalid part of an image by mirroring the valid part into it."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

_MAX_FILL_SIDE = 512  # The fill is computed at about this size, which exceeds the network's input size.


def compute_mirror_indices(is_valid: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return, for each pixel, the flat index of its reflection about the nearest valid pixel.

    If the reflection is invalid, the index is that of the nearest valid pixel. `is_valid` is HxW and not all false.
    """
    height, width = is_valid.shape
    labels = cv2.distanceTransformWithLabels(np.uint8(~is_valid), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)[1]
    nearest = np.argwhere(is_valid)[labels - 1]
    positions = np.moveaxis(np.indices((height, width)), 0, -1)
    rows, columns = np.moveaxis((2 * nearest - positions).clip(0, (height - 1, width - 1)), -1, 0)
    return np.where(is_valid[rows, columns], rows * width + columns, nearest @ (width, 1)).ravel()


def fill_transparent_pixels(rgb: NDArray[Any], alpha: NDArray[Any] | None) -> NDArray[Any]:
    """Return HxWx3 `rgb` with the visible scene mirrored into the pixels whose `alpha` is 0. `rgb` is not modified."""
    if alpha is None or alpha.all():
        return rgb
    stride = max(1, max(alpha.shape) // _MAX_FILL_SIDE)
    is_visible = alpha[::stride, ::stride] > 0
    filled = np.zeros_like(rgb)
    if is_visible.any():
        mirrored = rgb[::stride, ::stride].reshape(-1, 3)[compute_mirror_indices(is_visible)]
        filled = cv2.resize(mirrored.reshape(*is_visible.shape, 3), alpha.shape[::-1])
    return cv2.copyTo(rgb, (alpha > 0).view(np.uint8), filled)
