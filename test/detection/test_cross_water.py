import json

import numpy as np
import pytest
from helpers import labeled_datasets

from phys_mamba_ros.datasets.labels.annotations import LabeledBox
from phys_mamba_ros.detection.detector import Detections, load_ultralytics, load_yolo_model
from phys_mamba_ros.evaluation.detection.average_precision import (
    AveragePrecisionAccumulator,
    compute_confidence_interval,
)
from phys_mamba_ros.evaluation.detection.cross_water_scores import sample_mean_map
from phys_mamba_training.detection.cross_water_training import build_pipelines
from phys_mamba_training.detection.mixture import AUGMENTATIONS, ImageMixture

FAST_TRAINING_ARGUMENTS = "epochs=1", "imgsz=64", "--seeds", 2


@pytest.fixture(scope="module")
def sites(labeled_scenes, tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    training_site = labeled_datasets.write_coco_dataset(
        root / "home", {"train": labeled_scenes["train"][:6], "val": labeled_scenes["train"][6:]}
    )
    return training_site, labeled_datasets.write_yolo_dataset(root / "away", {"test": labeled_scenes["test"][:5]})


def build_accumulator(detected_count, images=400):
    """Simulate a detector that finds the one object in the first `detected_count` images."""
    accumulator = AveragePrecisionAccumulator(["a"])
    box = (0.0, 0.0, 9.0, 9.0)
    for number in range(images):
        count = int(number < detected_count)
        accumulator.add_image(
            [LabeledBox("a", box)], Detections(np.tile(box, (count, 1)), np.ones(count), ["a"] * count)
        )
    return accumulator


def test_confidence_interval_includes_image_and_seed_variance():
    rng = np.random.default_rng(0)
    equal_seeds, varied_seeds = (
        compute_confidence_interval(sample_mean_map(list(map(build_accumulator, detected_count)), rng))
        for detected_count in ((200, 200, 200), (160, 200, 240))
    )
    assert equal_seeds == pytest.approx([0.45, 0.55], abs=0.015)  # A binomial's.
    assert varied_seeds == pytest.approx([0.25, 0.75], abs=0.05)  # Student's, for a deviation of 0.1 over three seeds.


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_changes_colors_but_not_geometry(name):
    image = np.full((48, 64, 3), (40, 150, 130), np.uint8)
    image[20:30, 40:50] //= 4
    rng = np.random.default_rng(0)
    changed = np.array([AUGMENTATIONS[name](image, rng) for _ in range(30)])
    assert changed.dtype == np.uint8 and changed.mean((1, 2)).std(0).min() > 15
    row, column = np.unravel_index(changed.mean((0, 3)).argmin(), (48, 64))
    assert 20 <= row < 30 and 40 <= column < 50


def test_each_image_load_samples_an_image_type(cli, sites, tmp_path, monkeypatch):
    load_ultralytics()
    from phys_mamba_training.detection.yolo_trainer import MixtureTrainer

    loaded_images = []

    def load_images(trainer):
        trainer.setup_model()
        images = trainer.build_dataset(trainer.data["train"], batch=16)
        for _ in range(40):
            images[0]
            loaded_images.append(images.load_image(0)[0].tobytes())
        raise SystemExit(0)

    monkeypatch.setattr(MixtureTrainer, "train", load_images)
    cli("train-detector", sites[0], "imgsz=64", "--images", "raw,clahe,simulated", "--output", tmp_path)
    counts = sorted(map(loaded_images.count, set(loaded_images)))
    assert min(counts[-2:]) > 3 and len(counts) > 5 and set(counts[:-2]) == {1}


def test_mixed_trains_on_every_image_type(cli, sites, tmp_path):
    result = cli("train-detector", sites[0], "epochs=1", "imgsz=64", "--images", "mixed", "--output", tmp_path)
    assert result.returncode == 0
    image_types = load_yolo_model(tmp_path / "detector.pt").ckpt["trained_on"].split(",")
    assert image_types == ["clear", "natural", "vivid", "raw", "recoloured", "simulated", "simulated+clear"]
    assert len({path.read_bytes() for path in tmp_path.glob("data/*/train/images/0.jpg")}) == 6


def test_cross_water_compares_sites_and_reuses_trained_detectors(cli, sites, tmp_path):
    command = (
        "cross-water",
        sites[0],
        *FAST_TRAINING_ARGUMENTS,
        "--other",
        sites[1],
        "--images",
        "raw",
        "--images",
        "clahe",
    )
    command += "--model", "shipped", "--threshold", 0.001, "--output", tmp_path / "run", "--json", tmp_path / "out.json"
    result = cli(*command)
    assert result.returncode == 0 and "other water, 5 images" in result.stdout
    results = json.loads((tmp_path / "out.json").read_text())
    rows = results["other_water"]["pipelines"]
    assert list(rows) == ["raw -> raw", "raw -> restored", "clahe -> clahe"]
    assert results["same_water"]["images"] == 4
    raw = rows["raw -> raw"]
    clahe = rows["clahe -> clahe"]
    assert len(raw["seeds"]) == 2 and raw["map50"] == pytest.approx(np.mean(raw["seeds"]))
    assert clahe["difference"]["raw -> raw"]["value"] == pytest.approx(clahe["map50"] - raw["map50"])
    assert len({path.read_bytes() for path in tmp_path.glob("run/*/seed*/detector.pt")}) == 4
    assert "--force replaces it" in cli(*command).stderr
    command += ("--force",)
    second_result = cli(*command)
    assert "epoch" not in second_result.stderr and second_result.stdout == result.stdout
    assert "other settings" in cli(*command, "--look", "vivid").stderr


def test_restorer_uses_part_of_budget_and_is_scored_on_and_off(cli, sites, tmp_path):
    command = (
        "cross-water",
        sites[0],
        "epochs=4",
        *FAST_TRAINING_ARGUMENTS[1:],
        "--other",
        sites[1],
        "--images",
        "raw:restorer",
    )
    result = cli(*command, "--feeds", "raw", "--output", tmp_path)
    assert result.returncode == 0 and "raw:restorer -> its restorer" in result.stdout
    record = json.loads((tmp_path / "raw:restorer/seed1/run.json").read_text())
    assert record["epochs"] == 3 and record["restorer"].startswith("1 steps")
    mixture = ImageMixture("raw:restorer", None, "cpu", None)
    weights = [tmp_path / "raw:restorer/seed1/detector.pt"]
    pipelines = build_pipelines({"x": mixture}, {"x": ["raw"]}, {"x": weights}, "cpu", 0.25)
    assert pipelines["x -> raw"].detectors[0].restorer is None and pipelines["x -> its restorer"].detectors[0].restorer


def test_cross_water_rejects_invalid_setups_before_training(cli, sites, labeled_scenes, tmp_path):
    training_site, test_site = sites
    crabs = labeled_datasets.write_yolo_dataset(tmp_path / "crabs", labeled_scenes)
    (crabs / "data.yaml").write_text("test: test/images\nnames: [crab]")
    for split, names in {"train": "0.png\n1.png", "val": "2.png", "test": "1.png"}.items():
        (tmp_path / f"{split}.txt").write_text(names)
    for arguments, cause in (
        ((training_site,), "--other DATASET"),
        ((training_site, "--other", training_site), "also for training"),
        ((test_site, "--lists", f"{tmp_path}/"), "1 of the images to score are also for training"),
        ((training_site, "--other", crabs), "no class of the labels (crab)"),
        ((training_site, "--other", test_site, "--images", "clear+raw"), "is not one of mixed"),
        ((training_site, "--other", test_site, "--feeds", "raw,simulated"), "feeds: 'simulated' is not one of"),
        ((training_site, "seed=1", "--other", test_site), "--seeds"),
    ):
        result = cli("cross-water", *arguments, "--output", tmp_path / "run")
        assert result.returncode == 1 and cause in result.stderr and not (tmp_path / "run").exists()
    assert (
        "choose another --output"
        in cli("cross-water", training_site, "--other", test_site, "--output", test_site).stderr
    )
