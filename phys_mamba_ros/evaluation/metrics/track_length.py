"""Mean track length of a KLT feature tracker, configured like the front end of a visual odometry system."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ...io.image.image_io import Pixels

_MAX_TRACK_COUNT = 150
_CORNER_QUALITY = 0.01  # The minimum response, as a fraction of the strongest corner's.
_WIDTH_PER_SPACING = 32  # Corners are at least width / 32 apart.
_MAX_ROUND_TRIP_ERROR_PX = 0.5


class TrackLengthMeter:
    """Tracks Shi-Tomasi corners with pyramidal Lucas-Kanade, and replaces lost tracks in each frame.

    Example:
        >>> meter = TrackLengthMeter()
        >>> for luma in frames:
        ...     meter.add_frame(luma)
        >>> meter.mean_length
    """

    def __init__(self) -> None:
        self._previous_luma: Pixels | None = None
        self._points: NDArray[np.float32] = np.empty((0, 2), np.float32)
        self._track_count = 0
        self._observation_count = 0

    @property
    def mean_length(self) -> float:
        """The mean length of all tracks so far, in frames; 0 if no corner was found."""
        return self._observation_count / max(self._track_count, 1)

    def add_frame(self, luma: Pixels) -> None:
        """Track into the next frame, which is (H, W) uint8. A change of size ends every track."""
        if self._previous_luma is not None and self._previous_luma.shape == luma.shape:
            self._start_tracks(self._previous_luma)
            self._observation_count += len(self._points)
            self._advance_tracks(self._previous_luma, luma)
        else:
            self._points = self._points[:0]
        self._previous_luma = luma

    def _start_tracks(self, luma: Pixels) -> None:
        missing_count = _MAX_TRACK_COUNT - len(self._points)
        if missing_count == 0:  # OpenCV reads a limit of 0 as no limit.
            return
        spacing_px = luma.shape[1] // _WIDTH_PER_SPACING
        search_mask = np.full(luma.shape, 255, np.uint8)
        for x, y in self._points:
            cv2.circle(search_mask, (int(x), int(y)), spacing_px, 0, cv2.FILLED)
        corners = cv2.goodFeaturesToTrack(luma, missing_count, _CORNER_QUALITY, spacing_px, mask=search_mask)
        if corners is not None:
            self._points = np.concatenate([self._points, corners.reshape(-1, 2)])
            self._track_count += len(corners)

    def _advance_tracks(self, previous_luma: Pixels, luma: Pixels) -> None:
        if len(self._points) == 0:
            return
        points, status, _ = cv2.calcOpticalFlowPyrLK(previous_luma, luma, self._points, None)
        returned_points, _, _ = cv2.calcOpticalFlowPyrLK(luma, previous_luma, points, None)
        height, width = luma.shape
        is_found = status.ravel() == 1
        is_consistent = np.hypot(*(returned_points - self._points).T) < _MAX_ROUND_TRIP_ERROR_PX
        is_inside = np.all((points >= 0) & (points < (width - 1, height - 1)), axis=1)
        self._points = points[is_found & is_consistent & is_inside]
