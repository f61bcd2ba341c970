"""Counts ORB keypoint matches: with a reference image of the scene, or with the previous frame."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...io.image.image_io import Pixels
from .image_quality import compute_luma

_MAX_KEYPOINTS = 2000
_ORB_PATCH_PX = 32
_MAX_MATCH_ERROR_PX = 3  # From the reference's keypoint.
_MAX_EPIPOLAR_ERROR_PX = 2.0
_RANSAC_CONFIDENCE = 0.99
_MIN_MATCH_COUNT = 15  # Any seven matches fit some fundamental matrix.


class Keypoints(NamedTuple):
    """OpenCV's keypoints, and their descriptors."""

    points: Sequence[Any]
    descriptors: Any


def detect_keypoints(rgb: Pixels) -> Keypoints:
    """Detect the keypoints of an (H, W, 3) uint8 image. An image no larger than ORB's patch has none."""
    if min(rgb.shape[:2]) <= _ORB_PATCH_PX:
        return Keypoints((), None)
    return Keypoints(*cv2.ORB.create(_MAX_KEYPOINTS).detectAndCompute(compute_luma(rgb), None))


def _match_keypoints(first: Keypoints, second: Keypoints) -> tuple[Pixels, Pixels]:
    """Return the (n, 2) positions in each image of the mutual nearest neighbours."""
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    matches = matcher.match(first.descriptors, second.descriptors) if first.points and second.points else []
    first_positions = np.reshape([first.points[match.queryIdx].pt for match in matches], (-1, 2))
    second_positions = np.reshape([second.points[match.trainIdx].pt for match in matches], (-1, 2))
    return first_positions, second_positions


def _count_within(distance_px: float, first_positions: Pixels, second_positions: Pixels) -> int:
    return int((np.hypot(*(second_positions - first_positions).T) < distance_px).sum())


def count_correct_matches(first: Keypoints, second: Keypoints) -> int:
    """Count the matches between two aligned images that have the same position in both."""
    return _count_within(_MAX_MATCH_ERROR_PX, *_match_keypoints(first, second))


class KeypointTracker:
    """Counts the keypoints of each frame that match the previous frame's under one camera motion."""

    def __init__(self) -> None:
        self._previous_keypoints: Keypoints | None = None

    def count_inlier_matches(self, rgb: Pixels) -> int | None:
        """Return the count for the next frame, which is (H, W, 3) uint8 RGB, or None for the first frame."""
        previous_keypoints = self._previous_keypoints
        keypoints = detect_keypoints(rgb)
        self._previous_keypoints = keypoints
        if previous_keypoints is None:
            return None
        previous_positions, positions = _match_keypoints(previous_keypoints, keypoints)
        if len(positions) < _MIN_MATCH_COUNT:
            return 0
        matrix, inlier_mask = cv2.findFundamentalMat(
            previous_positions, positions, cv2.FM_RANSAC, _MAX_EPIPOLAR_ERROR_PX, _RANSAC_CONFIDENCE
        )
        inlier_count = 0 if matrix is None else int(inlier_mask.sum())
        # The fit is degenerate for a static camera, where the stationary matches are the correct ones.
        return max(inlier_count, _count_within(_MAX_EPIPOLAR_ERROR_PX, previous_positions, positions))
