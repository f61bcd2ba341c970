"""Scores the network's transmission against measured range. Transmission should fall as range rises."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ...datasets import pairs
from ...datasets.range_maps import find_range_maps
from ...io.image.depth_maps import read_depth_map
from ...io.image.image_io import Pixels
from ...restoration.restorer import Restorer
from ...utils.errors import PhysMambaError

_MIN_TRANSMISSION = 1e-12  # Keeps the logarithm finite.


def _compute_ranks(values: NDArray[np.floating]) -> NDArray[np.floating]:
    """Rank `values` from 1. Ties get the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def compute_range_correlation(transmission: NDArray[np.floating], ranges: NDArray[np.floating]) -> float | None:
    """Compute Spearman's correlation of range with -log t, averaged over the channels.

    Args:
        transmission: (3, h, w).
        ranges: (H, W) of any size, with 0 or NaN where range is unknown.

    Returns:
        The correlation, or None if range is unknown or constant.
    """
    valid_mask = np.isfinite(ranges) & (ranges > 0)
    if not valid_mask.any() or np.ptp(ranges[valid_mask]) == 0:
        return None
    optical_depth = -np.log(np.maximum(transmission, _MIN_TRANSMISSION)).mean(0)
    estimated = cv2.resize(optical_depth, ranges.shape[::-1], interpolation=cv2.INTER_LINEAR)[valid_mask]
    if np.ptp(optical_depth) == 0 or np.ptp(estimated) == 0:
        return 0.0
    return float(np.corrcoef(_compute_ranks(estimated), _compute_ranks(ranges[valid_mask]))[0, 1])


class RangeCorrelationScorer:
    """Scores those of `image_pairs` that have a range map in `directory`."""

    def __init__(self, directory: Path, image_pairs: list[pairs.ImagePair], restorer: Restorer) -> None:
        self.restorer = restorer
        self._range_map_paths = find_range_maps(directory, image_pairs)
        if self._estimate_transmission(np.zeros((1, 1, 3), np.uint8)) is None:
            raise PhysMambaError("--ranges needs weights that estimate transmission, and these have no physics branch")

    def _estimate_transmission(self, raw: Pixels) -> NDArray[np.floating] | None:
        return self.restorer.estimate(raw).transmission

    def score_pair(self, pair: pairs.ImagePair, raw: Pixels) -> dict[str, float]:
        """Return the `range_correlation` of the pair's input `raw`, or nothing if it has no usable range map."""
        transmission = self._estimate_transmission(raw) if pair.name in self._range_map_paths else None
        if transmission is None:
            return {}
        correlation = compute_range_correlation(transmission, read_depth_map(self._range_map_paths[pair.name]))
        return {} if correlation is None else {"range_correlation": correlation}
