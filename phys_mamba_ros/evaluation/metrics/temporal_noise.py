"""Temporal noise of a video, and the ratio of scene detail to it, for a fixed or a moving camera.

Each window of consecutive frames is aligned to its first frame by optical flow. The median of the aligned frames
estimates the scene, and their deviation from it is the noise. A window is used instead of the difference between two
frames, which a temporal filter or a video codec can make small by repeating the same noise.
"""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from ...io.image.image_io import Pixels
from ...utils.cielab import to_lab
from .image_quality import compute_luma

WINDOW_LENGTH = 9  # Frames. It is odd, so that the median is one of the samples.
_MIN_SIDE_PX = 64  # The optical flow needs three pyramid levels.
_MIN_VALID_FRACTION = 0.1  # Of the pixels, which must stay in view throughout a window.
_DETAIL_SIGMAS_PX = (2, 12)
# Lower bounds that keep the ratio finite, in CIELAB units. That of the noise is the error of 8-bit quantisation.
_MIN_NOISE = 0.1
_MIN_DETAIL = 0.01


def _score_window(frames: list[Pixels], valid_mask: NDArray[np.uint8]) -> dict[str, float]:
    """Score aligned (H, W, 3) uint8 RGB `frames`, where `valid_mask` is nonzero."""
    scene = to_lab(_compute_median(frames))
    squared_error = sum(cv2.norm(to_lab(frame), scene, cv2.NORM_L2SQR, valid_mask) for frame in frames)
    noise = math.sqrt(squared_error / (len(frames) * scene.shape[2] * cv2.countNonZero(valid_mask)))
    lightness = cv2.extractChannel(scene, 0)
    fine, coarse = (cv2.GaussianBlur(lightness, (0, 0), sigma) for sigma in _DETAIL_SIGMAS_PX)
    detail = cv2.mean(cv2.absdiff(fine, coarse), valid_mask)[0]
    snr_db = 20 * math.log10(max(detail, _MIN_DETAIL) / max(noise, _MIN_NOISE))
    return {"temporal_noise": noise, "temporal_snr": snr_db}


def _compute_median(frames: list[Pixels]) -> Pixels:
    """Compute the per-pixel median by a partial bubble sort, which is several times faster than `np.median`."""
    remaining = list(frames)
    for _ in range(len(frames) // 2 + 1):
        maximum = remaining.pop()
        for index, frame in enumerate(remaining):
            remaining[index] = np.minimum(frame, maximum)
            maximum = np.maximum(frame, maximum)
    return maximum


class TemporalNoiseMeter:
    """Measures several methods' outputs for one video. All are aligned by the flow of the raw frames."""

    def __init__(self) -> None:
        self._window: _AlignedWindow | None = None

    def add_frames(self, images: dict[str, Pixels]) -> dict[str, dict[str, float]]:
        """Add each method's output for the next frame.

        Args:
            images: (H, W, 3) uint8 RGB by method, including "raw". A change of size starts a new window.

        Returns:
            At the last frame of a window, each method's `temporal_noise` (RMS, in CIELAB units) and `temporal_snr`
            (dB). Otherwise nothing, as also for frames under 64 pixels and for a window that the scene leaves.
        """
        luma = compute_luma(images["raw"])
        if min(luma.shape) < _MIN_SIDE_PX:
            self._window = None
            return {}
        if self._window is None or self._window.first_luma.shape != luma.shape:
            self._window = _AlignedWindow(luma, images)
            return {}
        window = self._window
        window.add_frames(luma, images)
        if len(window.frames["raw"]) < WINDOW_LENGTH:
            return {}
        self._window = None
        if window.is_valid.mean() < _MIN_VALID_FRACTION:
            return {}
        valid_mask = window.is_valid.astype(np.uint8)
        return {method: _score_window(frames, valid_mask) for method, frames in window.frames.items()}


class _AlignedWindow:
    """Each method's `frames`, warped to the first. `is_valid` marks the pixels that are in view in all of them."""

    def __init__(self, luma: Pixels, images: dict[str, Pixels]) -> None:
        self.first_luma = luma
        self.frames = {method: [image.copy()] for method, image in images.items()}
        self.is_valid = np.ones(luma.shape, bool)
        self._flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._flow = np.zeros((*luma.shape, 2), np.float32)
        rows, columns = np.indices(luma.shape, np.float32)
        self._grid = np.dstack([columns, rows])

    def add_frames(self, luma: Pixels, images: dict[str, Pixels]) -> None:
        # The previous flow is the initial estimate, so the displacement may grow large over the window.
        self._flow = self._flow_estimator.calc(self.first_luma, luma, self._flow)
        positions = self._grid + self._flow
        height, width = luma.shape
        self.is_valid &= cv2.inRange(positions, (-0.5, -0.5), (width - 0.5, height - 0.5)) > 0
        for method, image in images.items():
            # Linear interpolation would blur the noise, by an amount that depends on the motion.
            aligned = cv2.remap(image, positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
            self.frames[method].append(aligned)
