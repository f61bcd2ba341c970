"""Metrics of a method's effect on colours: the mean change, and the change in shadows and red objects."""

import cv2
import numpy as np

from ...io.image.image_io import Pixels, resize_longest_side
from ...utils.cielab import compute_mean_cie76, to_lab

_MAX_SIDE_PX = 1280  # Larger images are downscaled, which bounds the cost and fixes the scale of the sizes below.
_SHADOW_BLUR_PX = 31  # Excludes isolated dark pixels from the shadows.
_MIN_RED_A = 12  # The a* above which a pixel is red.
_MAX_WATER_A = -5  # The median a* below which a frame is green or blue.
_MIN_OBJECT_AREA_PX = 60
_BACKGROUND_LABEL = 0


class ColorEffectScorer:
    """Finds a raw frame's shadows and red objects once, and then scores each method's version of the frame."""

    def __init__(self, raw: Pixels) -> None:
        self._lab = to_lab(resize_longest_side(raw, _MAX_SIDE_PX))
        lightness, redness, _ = cv2.split(self._lab)
        blurred = cv2.blur(lightness, (_SHADOW_BLUR_PX, _SHADOW_BLUR_PX))
        self._shadow_mask = (blurred <= np.quantile(blurred, 0.25)).astype(np.uint8)
        self._red_objects = _find_red_objects(redness)
        self._redness_thresholds = [np.median(redness[pixels]) / 2 for pixels in self._red_objects]

    def score_image(self, image: Pixels) -> dict[str, float]:
        """Score a method's output for the raw frame, by metric name. `image` is (H, W, 3) uint8 RGB."""
        lab = to_lab(resize_longest_side(image, _MAX_SIDE_PX))
        raw_lightness, raw_redness, *_ = cv2.mean(self._lab, self._shadow_mask)
        new_lightness, new_redness, *_ = cv2.mean(lab, self._shadow_mask)
        scores = {
            "change": compute_mean_cie76(self._lab, lab),
            "shadow_lift": new_lightness - raw_lightness,
            "shadow_red_cast": max(new_redness - max(raw_redness, 0), 0.0),  # Only positive a* is a cast.
        }
        if self._red_objects:
            redness = [np.median(lab[..., 1][pixels]) for pixels in self._red_objects]
            scores |= {"red_lost": int(np.less(redness, self._redness_thresholds).sum()), "red_objects": len(redness)}
        return scores


def _find_red_objects(redness: Pixels) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the rows and columns of each red region's pixels. `redness` is the a* of a green or blue frame."""
    if np.median(redness) >= _MAX_WATER_A:
        return []
    _, labels, stats, _ = cv2.connectedComponentsWithStats((redness > _MIN_RED_A).astype(np.uint8))
    objects = []
    for label, (left, top, width, height, area) in enumerate(stats):
        if label != _BACKGROUND_LABEL and area >= _MIN_OBJECT_AREA_PX:
            rows, columns = np.nonzero(labels[top : top + height, left : left + width] == label)
            objects.append((rows + top, columns + left))
    return objects
