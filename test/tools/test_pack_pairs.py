import runpy
import sys
import zipfile

import pytest
from helpers.common import REPOSITORY_ROOT, compute_mean_abs_error

from phys_mamba_ros.io.image import image_io
from phys_mamba_training.data.paired_dataset import load_training_pairs
from phys_mamba_training.recipes.schema import load_recipe


@pytest.fixture
def pack_pairs(monkeypatch, tmp_path, pair_directory):
    (tmp_path / "train.txt").write_text("".join(f"{index}.png\n" for index in range(14)))
    (tmp_path / "val.txt").write_text("14.png\n15.png\n")

    def run_tool(*options):
        monkeypatch.setattr(sys, "argv", ["", str(pair_directory), f"{tmp_path}/", f"{tmp_path}/pairs.zip", *options])
        runpy.run_path(str(REPOSITORY_ROOT / "tools/pack_pairs.py"), run_name="__main__")

    return run_tool


def test_archive_fits_limit_and_keeps_splits(pack_pairs, tmp_path, pair_directory):
    pack_pairs("--megabytes", "0.02")
    assert 15_000 < (tmp_path / "pairs.zip").stat().st_size <= 20_000
    with zipfile.ZipFile(tmp_path / "pairs.zip") as archive:
        archive.extractall(tmp_path / "unpacked")
    items = load_training_pairs(load_recipe("paper", [], [tmp_path / "unpacked"]))
    assert 2 <= len(items) < 16
    for item in items:
        index = int(item.pair.raw.stem)
        assert index < 16 and item.split == ("train" if index < 14 else "val")
        for side, image in zip(("input", "reference"), item.load_images(False), strict=True):
            assert compute_mean_abs_error(image, image_io.read_rgb(pair_directory / side / f"{index}.png")) < 4


def test_too_small_limit_writes_nothing(pack_pairs, tmp_path, capsys):
    with pytest.raises(SystemExit):
        pack_pairs("--megabytes", "0.0001")
    assert "--megabytes is 0.0001" in capsys.readouterr().err and not (tmp_path / "pairs.zip").exists()


def test_existing_archive_is_not_overwritten(pack_pairs, tmp_path):
    (tmp_path / "pairs.zip").write_text("mine")
    with pytest.raises(SystemExit):
        pack_pairs()
    assert (tmp_path / "pairs.zip").read_text() == "mine"
