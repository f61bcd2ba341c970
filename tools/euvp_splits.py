"""Writes the 7:1:2 split lists of EUVP's paired images, with near-duplicates on one side.

A pair that is a near-duplicate of one of EUVP's 515 test samples goes to the test split.
"""

import argparse
from pathlib import Path

import numpy as np

from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.datasets.split_names import SPLIT_NAMES
from phys_mamba_ros.io.image import image_io
from phys_mamba_training.data.split_assignment import assign_splits, compute_fingerprint

SPLIT_RATIO = [7, 1, 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paired", type=Path, help="EUVP's Paired directory")
    parser.add_argument("test_samples", type=Path, help="EUVP's test_samples directory")
    parser.add_argument("prefix", help="of the lists, such as training/splits/euvp_")
    options = parser.parse_args()
    paired, _ = pairs.find_pairs(options.paired)
    test_samples, _ = pairs.find_pairs(options.test_samples)
    references = [pair.reference for pair in paired + test_samples if pair.reference]
    fingerprints = np.stack([compute_fingerprint(image_io.read_rgb(path)) for path in references])
    subsets, subset_indices = np.unique([path.parent.as_posix() for path in references], return_inverse=True)
    fixed_splits: list[str | None] = [None] * len(paired)
    fixed_splits += ["test"] * len(test_samples)
    splits = assign_splits(fingerprints, fixed_splits, subset_indices.tolist(), [SPLIT_RATIO] * len(subsets), seed=0)
    for split in SPLIT_NAMES:
        names = [pair.name for pair, assigned in zip(paired, splits, strict=False) if assigned == split]
        Path(f"{options.prefix}{split}.txt").write_text("".join(f"{name}\n" for name in names), "utf-8")
        print(f"{split}: {len(names)} pairs")


if __name__ == "__main__":
    main()
