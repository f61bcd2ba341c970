from pathlib import Path

import pytest

from phys_mamba_ros.datasets import split_names


@pytest.mark.parametrize(
    ("image", "pair_split", "label_split"),
    [
        ("Validation/a.jpg", "val", "val"),
        ("x/TRAINING/y/a.jpg", "train", "train"),
        ("test_samples/a.jpg", "test", "test"),
        ("train/valid/a.jpg", "train", "val"),
        ("val2017/a.jpg", None, "val"),
        ("test_tank/a.jpg", None, "test"),
        ("trainval/a.jpg", None, "trainval"),
        ("contest/valley/a.jpg", None, None),
        ("test.jpg", None, None),
    ],
)
def test_split_is_inferred_from_directories_below_root(image, pair_split, label_split):
    assert split_names.infer_pair_split(Path(image)) == pair_split
    assert split_names.infer_label_split(Path("/test", image), Path("/test")) == label_split


def test_split_is_inferred_from_label_file_name():
    assert split_names.find_split_in_path(Path("train/annotations/instances_val2017.json")) == "val"
    assert split_names.parse_split_name("Testing") == "test" and split_names.parse_split_name("test_notes") is None
