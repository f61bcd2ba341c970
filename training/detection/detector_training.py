"""Trains YOLOv8 through ultralytics, on a mixture of image variants."""

import json
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from phys_mamba_ros.datasets.labels.annotations import LabeledDataset
from phys_mamba_ros.detection import detector
from phys_mamba_ros.detection.class_names import normalize_class_name
from phys_mamba_ros.evaluation.detection.detection_evaluation import match_classes
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.runtime.devices import resolve_device
from phys_mamba_ros.utils import defaults
from phys_mamba_ros.utils.errors import PhysMambaError, format_error
from phys_mamba_ros.utils.files import write_atomically
from phys_mamba_ros.utils.memory import configure_allocator
from phys_mamba_ros.utils.progress import create_progress_bar
from phys_mamba_ros.utils.text import parse_yaml

from ..run_directory import validate_run_directory, warn_run_finished
from .detection_data import DetectionSplits, to_yolo_boxes
from .mixture import ImageMixture

# Where these differ from ultralytics' defaults, they suit a short run on a few thousand seabed images.
SETTINGS: dict[str, Any] = {
    "epochs": 50, "imgsz": 320, "batch": 16, "nbs": 16, "optimizer": "Muon", "lr0": 0.003, "lrf": 0.02,
    "weight_decay": 0.03, "warmup_epochs": 0.5, "warmup_bias_lr": 0.0, "close_mosaic": 1, "cls": 1.0,
    "scale": 0.3, "hsv_s": 0.4, "hsv_v": 0.3, "amp": False, "plots": False, "deterministic": False,
}  # fmt: skip
_RESERVED_SETTINGS = (
    "data",
    "device",
    "exist_ok",
    "mode",
    "model",
    "name",
    "project",
    "resume",
    "save",
    "save_dir",
    "task",
)


def _write_variant_images(data: DetectionSplits, directory: Path, mixture: ImageMixture, side: int) -> None:
    """Write each variant's images at the detector's size, with YOLO labels. Complete variants are skipped.

    Only the first variant has validation images.
    """
    index = {normalize_class_name(name): number for number, name in enumerate(data.classes)}
    for split, images, variants in (("train", data.train, mixture.variants), ("val", data.val, mixture.variants[:1])):
        parts = {directory / variant.directory_name / split: variant for variant in variants}
        parts = {part: variant for part, variant in parts.items() if not (part / "complete").exists()}
        rng = np.random.default_rng(0)
        with create_progress_bar() as bar:
            for number, image in enumerate(bar.track(images if parts else [], description=f"preparing {split}")):
                rgb = image_io.read_rgb(image.path)
                height, width = rgb.shape[:2]
                lines = [" ".join(map(str, row)) for row in to_yolo_boxes(image, width, height, index)]
                scale = min(1, side / max(height, width))
                for part, variant in parts.items():
                    if variant.offline_augmentation:
                        small = mixture.methods[variant.method](
                            variant.offline_augmentation(detector.resize_for_detector(rgb, scale), rng)
                        )
                    else:
                        small = detector.resize_for_detector(mixture.methods[variant.method](rgb), scale)
                    for name in ("images", "labels"):
                        (part / name).mkdir(parents=True, exist_ok=True)
                    Image.fromarray(small).save(part / "images" / f"{number}.jpg", quality=95, subsampling=0)
                    (part / "labels" / f"{number}.txt").write_text("\n".join(lines))
        for part in parts:
            (part / "complete").touch()


def read_settings(overrides: list[str]) -> dict[str, Any]:
    """Our defaults, changed by entries of the form name=value."""
    detector.load_ultralytics()
    from ultralytics.cfg import DEFAULT_CFG_DICT, get_cfg

    settings = dict(SETTINGS)
    for override in overrides:
        name, equals, text = override.partition("=")
        if not equals or name not in DEFAULT_CFG_DICT or name in _RESERVED_SETTINGS:
            raise PhysMambaError(f"{override!r}: give name=value, where name is one of ultralytics' training settings")
        settings[name] = parse_yaml(text, override)
    if type(settings["epochs"]) is not int or settings["epochs"] < 0:
        raise PhysMambaError(f"epochs must be a whole number, 0 or more, not {settings['epochs']!r}")
    try:
        get_cfg(overrides=settings | {"epochs": 1})  # It would refuse 0.
    except (TypeError, ValueError) as error:
        raise PhysMambaError(format_error(error)) from error
    if not isinstance(settings["imgsz"], int) or settings["imgsz"] < 64:
        raise PhysMambaError(f"imgsz must be one number, 64 or more, not {settings['imgsz']!r}")
    return settings | {"imgsz": detector.round_up_to_stride(settings["imgsz"])}


class _TrainedDetector(NamedTuple):
    network: Any
    side: int
    trained_on: str | None  # The names of the image variants, separated by commas.

    def save(self, path: Path, restorer: Path | None = None) -> None:
        """Ultralytics' own file also holds the run's paths, and the git remote of the directory that it ran in."""
        network = deepcopy(self.network).half()
        network.args = {"imgsz": self.side, "task": "detect"}
        vars(network).pop("pt_path", None)
        saved = {"model": network, "train_args": network.args, "trained_on": self.trained_on, "license": "AGPL-3.0"}
        if restorer:
            saved["restorer"] = torch.from_numpy(np.fromfile(restorer, np.uint8))
        with write_atomically(path) as temporary_path:
            torch.save(saved, temporary_path)


def _run_yolo_trainer(
    data: DetectionSplits, directory: Path, mixture: ImageMixture, settings: dict[str, Any], cache_directory: Path
) -> _TrainedDetector:
    """Run ultralytics' trainer, from where it stopped. Returns the best epoch."""
    from .yolo_trainer import MixtureTrainer

    last_path = directory / "weights/last.pt"
    if not last_path.exists() or detector.load_yolo_model(last_path).ckpt["epoch"] + 1 < settings["epochs"]:
        shutil.rmtree(directory / "data", ignore_errors=True)
        _write_variant_images(data, cache_directory, mixture, settings["imgsz"])
        layout: dict[str, Any] = {
            split: str(cache_directory / mixture.variants[0].directory_name / split / "images")
            for split in ("train", "val")
        }
        layout |= {"names": dict(enumerate(data.classes)), "nc": len(data.classes), "channels": 3}
        settings = settings | {
            "data": str(cache_directory),
            "save_dir": str(directory),
            "exist_ok": True,
            "cache": False,
        }
        settings |= {"resume": str(last_path) if last_path.exists() else False}
        try:
            MixtureTrainer(
                settings,
                layout,
                [
                    (cache_directory / variant.directory_name / "train/images", variant.online_augmentation)
                    for variant in mixture.variants
                ],
            ).train()
        except (AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise PhysMambaError(f"ultralytics: {format_error(error):.300}") from error
    best = detector.load_yolo_model(directory / "weights/best.pt")
    return _TrainedDetector(best.model, settings["imgsz"], ",".join(dict.fromkeys(mixture.names)))


def _load_pretrained_detector(data: DetectionSplits, model: str, mixture: ImageMixture) -> _TrainedDetector:
    """A detector that is only to be given a restorer."""
    if not mixture.trains_restorer:
        raise PhysMambaError("with epochs=0 only a restorer is trained, so --images must end in :restorer")
    if not model.endswith(".pt") or (yolo := detector.load_yolo_model(model)).task != "detect":
        raise PhysMambaError("with epochs=0, --model must be a .pt file of a plain detector")
    pretrained = detector.Detector(model, "cpu")
    match_classes(LabeledDataset(data.train, data.classes), pretrained.classes)
    return _TrainedDetector(yolo.model, pretrained.image_size, pretrained.trained_on)


def train_detector(
    data: DetectionSplits,
    directory: Path,
    mixture: ImageMixture,
    model: str,
    overrides: list[str],
    device: str,
    cache_directory: Path | None = None,
    restorer_steps: int = defaults.RESTORER_STEPS,
) -> Path:
    """Train a detector, or resume the run that `directory` holds.

    Args:
        data: The labelled images.
        directory: The run's output directory.
        mixture: The image variants to train on.
        model: The weights to start from, or the YAML file of an architecture.
        overrides: Ultralytics' settings, as `name=value`.
        device: A PyTorch device, or `auto`.
        cache_directory: Prepared images, shared by runs of the same data and size. By default, a run has its own.
        restorer_steps: The training steps of the detector's own restorer, if `mixture` asks for one.

    Returns:
        The path of the best weights.

    Raises:
        PhysMambaError: A setting is invalid, or `directory` holds something other than this run.
    """
    settings = read_settings(overrides)
    directory = directory.absolute()
    device = resolve_device(device)
    if not model.endswith(".yaml"):
        model = str(detector.load_yolo_model(model).ckpt_path)
    if mixture.trains_restorer:  # Here, so that a missing library stops the run at once.
        from .detector_restorer import train_detector_restorer
    pretrained = None if settings["epochs"] else _load_pretrained_detector(data, model, mixture)
    restorer_record = {"restorer": f"{restorer_steps} steps from {mixture.restorer}"} if mixture.trains_restorer else {}
    record = json.dumps(
        {"data": data.name, "input": mixture.description, "model": model, **settings, **restorer_record}, indent=1
    )
    record_path = directory / "run.json"
    result_path = directory / "detector.pt"
    bare_path = directory / "without_restorer.pt"
    validate_run_directory(record_path, rb'\A{\n "data": .*\n "input": ')
    if data.source.is_relative_to((directory / "data").resolve()):
        raise PhysMambaError(f"{data.source}: lies where the run keeps its own copies; choose another --output")
    has_started = any(path.exists() for path in (directory / "weights/last.pt", bare_path, result_path))
    if has_started and record_path.read_text() != record:
        raise PhysMambaError(f"{directory} holds a run with other settings; choose another --output")
    if result_path.exists():
        warn_run_finished(directory)
        return result_path

    configure_allocator()
    torch.set_flush_denormal(True)
    directory.mkdir(parents=True, exist_ok=True)
    record_path.write_text(record)
    settings |= {"model": model, "device": device}
    trained = pretrained or _run_yolo_trainer(
        data, directory, mixture, settings, (cache_directory or directory / "data").absolute()
    )
    restorer = None
    if mixture.trains_restorer:
        trained.save(bare_path)
        seed = settings.get("seed", 0)
        restorer = train_detector_restorer(
            data, bare_path, mixture, directory / "restorer", restorer_steps, seed, device
        )
    trained.save(result_path, restorer)
    return result_path
