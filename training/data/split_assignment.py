"""Seeded splits by pair that keep near-duplicates on one side."""

from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from phys_mamba_ros.datasets.split_names import SPLIT_NAMES

from ..simulation.camera_model import Uint8Image

_DUPLICATE_CORRELATION = 0.95  # Correlation of two fingerprints above which the images count as near-duplicates.
_SEQUENCE_CORRELATION = 0.6  # The same for two that come one after the other, as frames of a video do.


def compute_fingerprint(image: Uint8Image) -> NDArray[np.float32]:
    """A 16x16 grey thumbnail less its shading, of length 1. It survives resizing, compression and a cast."""
    small = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (16, 16), interpolation=cv2.INTER_AREA)
    layout = (small - cv2.blur(small.astype(np.float32), (7, 7))).ravel()
    return layout / (np.linalg.norm(layout) + 1e-6)


def _label_duplicates(fingerprints: NDArray[np.float32]) -> NDArray[np.int64]:
    """A label for each image, shared along chains of near-duplicates."""
    label = np.arange(len(fingerprints))
    for start in range(0, len(label), 1024):
        for is_duplicate in fingerprints[start : start + 1024] @ fingerprints.T > _DUPLICATE_CORRELATION:
            joined = np.unique(label[is_duplicate])
            if len(joined) > 1:
                label[np.isin(label, joined)] = joined[0]
    return label


def _split_sequence(fingerprints: NDArray[np.float32], quotas: NDArray[np.float64]) -> list[int | None]:
    """Divide one long video sequence, in order. A frame that is too like one in an earlier split is left out."""
    ends = np.round(np.cumsum(quotas) / quotas.sum() * len(fingerprints)).astype(int)
    return [
        None if (fingerprints[:start] @ fingerprints[index] > _DUPLICATE_CORRELATION).any() else split_index
        for split_index, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        for index in range(start, end)
    ]


def assign_splits(
    fingerprints: NDArray[np.float32],
    fixed_splits: list[str | None],
    dataset_indices: list[int],
    ratios: list[list[int]],
    seed: int,
) -> list[str | None]:
    """A split for each pair, or None to leave it out. Pairs with a fixed split keep it, and near-duplicates follow.

    Near-duplicates are sought across data sets too, since public ones borrow from each other.
    """
    label = _label_duplicates(fingerprints)
    split_by_label = {
        label[index]: split
        for split in SPLIT_NAMES
        for index, fixed_split in enumerate(fixed_splits)
        if fixed_split == split
    }
    initial_splits = [fixed_split or split_by_label.get(label[index]) for index, fixed_split in enumerate(fixed_splits)]
    unassigned = [index for index, split in enumerate(initial_splits) if not split]
    for before, after in pairwise(unassigned):
        if (
            dataset_indices[before] == dataset_indices[after]
            and fingerprints[before] @ fingerprints[after] > _SEQUENCE_CORRELATION
        ):
            label[label == label[after]] = label[before]
    sequences = [np.flatnonzero(label == shared).tolist() for shared in dict.fromkeys(label[unassigned].tolist())]
    np.random.default_rng(seed).shuffle(sequences)
    counts = np.bincount([dataset_indices[index] for index in unassigned], minlength=len(ratios))
    quota = np.array(ratios) / np.sum(ratios, 1, keepdims=True) * counts[:, None]

    for allow_cuts in (False, True):  # Sequences are cut only if a split would be under half full.
        splits = list(initial_splits)
        capacity = quota.copy()
        for sequence in sorted(sequences, key=len, reverse=True):
            remaining = capacity[dataset_indices[sequence[0]]]
            quotas = quota[dataset_indices[sequence[0]]]
            # The emptiest split that the sequence fits in, or else the one with most capacity.
            fits = remaining >= min(len(sequence), remaining.max()) - 0.99
            split_indices: list[int | None] = [
                int(np.argmax(np.where(fits, remaining / (quotas + 1e-9), -np.inf)))
            ] * len(sequence)
            if allow_cuts and len(sequence) > quotas[1] + 1:
                split_indices = _split_sequence(fingerprints[sequence], quotas)
            for index, split_index in zip(sequence, split_indices, strict=True):
                if split_index is not None:
                    splits[index] = SPLIT_NAMES[split_index]
                    capacity[dataset_indices[index], split_index] -= 1
        if (capacity < quota / 2 + 0.5).all():
            break
    return splits
