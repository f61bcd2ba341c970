"""Trains each pipeline of the cross-water test, with the same budget and seeds."""

import json
import logging
import shutil
from copy import copy
from importlib import import_module
from pathlib import Path

from phys_mamba_ros.datasets.labels.annotations import LabeledDataset
from phys_mamba_ros.detection.detector import Detector
from phys_mamba_ros.evaluation.detection.cross_water_scores import DetectorPipeline
from phys_mamba_ros.evaluation.detection.detection_evaluation import match_classes, select_listed_images
from phys_mamba_ros.utils import defaults
from phys_mamba_ros.utils.errors import PhysMambaError

from ..run_directory import validate_run_directory
from .detection_data import DetectionSplits, read_all_splits, read_detection_splits
from .detector_training import read_settings, train_detector
from .mixture import ImageMixture

log = logging.getLogger(__name__)

# The first is the one that the others are compared with.
DEFAULT_MIXTURES = (
    "raw",
    "raw,recoloured,recoloured",
    "raw,simulated,simulated",
    "balanced_clahe",
    "restored",
    "mixed",
)


def read_sites(
    source: Path, other: Path | None, list_prefix: str | None
) -> tuple[DetectionSplits, dict[str, LabeledDataset]]:
    """What to train on, and the images to score in each water. The test images are `other`'s, if it is given."""
    if not other and not list_prefix:
        raise PhysMambaError("give the second site with --other DATASET, or divide this one with --lists PREFIX")
    data = read_detection_splits(source, list_prefix)
    test = read_all_splits(other or source)
    test_sets = {
        "same_water": LabeledDataset(data.val, data.classes),
        "other_water": select_listed_images(test, Path(f"{list_prefix}test.txt")) if list_prefix else test,
    }
    train_paths = {image.path.resolve() for image in data.train}
    for labelled in test_sets.values():
        if leaked_paths := [image.path for image in labelled.images if image.path.resolve() in train_paths]:
            raise PhysMambaError(
                f"{len(leaked_paths)} of the images to score are also for training, such as {leaked_paths[0]}"
            )
        match_classes(labelled, data.classes)  # So that this fails before the training, not after it.
    return data, test_sets


def train_detectors(
    data: DetectionSplits,
    directory: Path,
    mixtures: dict[str, ImageMixture],
    seed_count: int,
    model: str,
    overrides: list[str],
    device: str,
) -> dict[str, list[Path]]:
    """The weights of each mixture's detectors, by seed. Those that `directory` holds already are not trained again.

    A run keeps its last epoch, so that the validation images can be scored fairly. A detector's own restorer takes a
    third of the epochs, so that every run reads the same number of images.
    """
    if any(override.startswith("seed=") for override in overrides):
        raise PhysMambaError("each run has its own seed; give their number with --seeds")
    if any(mixture.trains_restorer for mixture in mixtures.values()):
        import_module("lightning")  # So that, if it is missing, no other pipeline is trained first.
    overrides = ["val=false", *overrides]
    record_path = directory / "cross_water.json"
    restorer = next(iter(mixtures.values())).restorer
    settings = read_settings(overrides)
    record = json.dumps({"data": data.name, "restorer": restorer, "model": model, **settings}, indent=1)
    restorer_epochs = settings["epochs"] // 3
    steps = max(1, round(restorer_epochs * len(data.train) / defaults.RESTORER_BATCH))
    validate_run_directory(record_path, rb'\A{\n "data": .*\n "restorer": ')
    if record_path.exists() and record_path.read_text() != record:
        if any(directory.glob("*/*/weights/last.pt")) or any(directory.glob("*/*/detector.pt")):
            raise PhysMambaError(f"{directory} holds a test with other settings; choose another --output")
        shutil.rmtree(directory / "copies", ignore_errors=True)
    directory.mkdir(parents=True, exist_ok=True)
    record_path.write_text(record)
    weights: dict[str, list[Path]] = {name: [] for name in mixtures}
    for seed in range(seed_count):
        for name, mixture in mixtures.items():
            log.info("training on %s, seed %d", name, seed)
            epochs = settings["epochs"] - (restorer_epochs if mixture.trains_restorer else 0)
            run_directory = directory / name / f"seed{seed}"
            run_overrides = [*overrides, f"seed={seed}", f"epochs={epochs}"]
            weights[name].append(
                train_detector(data, run_directory, mixture, model, run_overrides, device, directory / "copies", steps)
            )
    return weights


def build_pipelines(
    mixtures: dict[str, ImageMixture],
    feeds: dict[str, list[str]],
    weights: dict[str, list[Path]],
    device: str,
    threshold: float,
) -> dict[str, DetectorPipeline]:
    """A pipeline for each mixture's detectors and each of its `feeds`; and one more through their own restorers."""
    pipelines: dict[str, DetectorPipeline] = {}
    methods = next(iter(mixtures.values())).methods  # Shared, so that each frame is restored once.
    for name, mixture in mixtures.items():
        detectors = [Detector(path, device, threshold) for path in weights[name]]
        bare_detectors = list(map(copy, detectors))
        for detector in bare_detectors:
            detector.restorer = None
        pipelines |= {f"{name} -> {feed}": DetectorPipeline(bare_detectors, methods[feed]) for feed in feeds[name]}
        if mixture.trains_restorer:
            pipelines[f"{name} -> its restorer"] = DetectorPipeline(detectors, methods["raw"])
    return pipelines
