"""Trains a detector's own restorer: a Phys-Mamba that turns any water into what that detector reads best."""

from pathlib import Path

from phys_mamba_ros.utils import defaults

from ..recipes.schema import DetectionConfig, Recipe
from ..restoration import training_run
from .detection_data import DetectionSplits
from .mixture import ImageMixture


def train_detector_restorer(
    data: DetectionSplits, model: Path, mixture: ImageMixture, directory: Path, steps: int, seed: int, device: str
) -> Path:
    """Follow the frozen detector's loss across random waters, from the look of `mixture`. Returns the checkpoint.

    `Detector` restores a frame after shrinking it, so training does too.
    """
    detection = DetectionConfig(
        path=data.source,
        splits=data.list_prefix,
        model=str(model),
        start=mixture.look,
        whole=True,
        water=0.6,
        scale=1,
        keep_last=True,
    )
    recipe = Recipe(
        detection=detection,
        weights=str(mixture.weights.resolve()) if mixture.weights else "shipped",
        seed=seed,
        steps=steps,
        validate_every=steps,
        batch=defaults.RESTORER_BATCH,
        optimizer="muon",
        learning_rate=0.002,
        weight_decay=0,
        schedule="linear",
        warmup=10,
        accelerator="cpu" if device == "cpu" else "cuda",
    )
    training_run.run_training(recipe, directory)
    return directory / "best.safetensors"
