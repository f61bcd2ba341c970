"""`phys-mamba train-detector`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils import defaults
from .errors import require_training_extra
from .options import DetectorTrainingOptions, UltralyticsSettingsArgument


def run_train_detector(
    dataset_path: Annotated[Path, Argument(metavar="DATASET", help="A COCO, YOLO or VOC directory, or a data.yaml.")],
    settings: UltralyticsSettingsArgument = None,
    *,
    images: Annotated[
        str,
        Option(
            help="mixed, raw, restored, a look, a baseline, recoloured or simulated; or several, with commas. "
            "End with :restorer to give the detector a restorer of its own."
        ),
    ] = "raw,recoloured,recoloured",
    restorer_steps: Annotated[
        int, Option(min=1, help="Training steps for the detector's own restorer, of 8 images each.")
    ] = defaults.RESTORER_STEPS,
    output: Annotated[Path, Option(help="The run's directory.")] = Path("runs/detector"),
    options: DetectorTrainingOptions,
) -> None:
    """Train YOLOv8 to be robust to changes in the water. The same command resumes a run that was stopped."""
    from phys_mamba_training.detection.detection_data import read_detection_splits
    from phys_mamba_training.detection.detector_training import train_detector

    splits = read_detection_splits(dataset_path, options.lists)
    mixture = options.create_mixture(images)
    with require_training_extra():
        weights_path = train_detector(
            splits, output, mixture, options.model, settings or [], options.device, restorer_steps=restorer_steps
        )
    print(weights_path)
