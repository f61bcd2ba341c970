import runpy
import sys

import cv2
import numpy as np
import pytest
from helpers.common import REPOSITORY_ROOT

from phys_mamba_ros.datasets.split_names import SPLIT_NAMES
from phys_mamba_ros.io.image import image_io


def read_splits(prefix_path):
    return [prefix_path.with_name(f"{prefix_path.name}{split}.txt").read_text().split() for split in SPLIT_NAMES]


def test_committed_lists_divide_every_pair_in_paper_ratio():
    splits = read_splits(REPOSITORY_ROOT / "training/splits/euvp_")
    assert len(set().union(*splits)) == sum(map(len, splits)) == 11_435
    assert [len(names) / 11_435 for names in splits] == pytest.approx([0.7, 0.1, 0.2], abs=0.01)


def test_near_duplicates_of_test_samples_go_to_test_split(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(30):
        image = cv2.resize(rng.integers(0, 256, (8, 8, 3), np.uint8), (32, 32))
        for side in "trainA", "trainB":
            image_io.write_photo(tmp_path / f"Paired/scenes/{side}/{index}.png", image_io.Photo(image))
        for side in ("Inp", "GTr") if index < 10 else ():
            image_io.write_photo(tmp_path / f"samples/{side}/{index}.jpg", image_io.Photo(cv2.resize(image, (48, 48))))
    monkeypatch.setattr(sys, "argv", ["", f"{tmp_path}/Paired", f"{tmp_path}/samples", f"{tmp_path}/euvp_"])
    runpy.run_path(str(REPOSITORY_ROOT / "tools/euvp_splits.py"), run_name="__main__")
    train, val, test = read_splits(tmp_path / "euvp_")
    assert {f"scenes/{index}.png" for index in range(10)} <= set(test)
    assert [len(train), len(val), len(test)] == [14, 2, 14]
