"""The paper's detection protocol: one fixed detector, on each method's output for the same labelled images."""

import logging
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets import pairs
from ...datasets.labels.annotations import LabeledDataset, LabeledImage
from ...detection import boxes
from ...detection.class_names import get_canonical_class_name, normalize_class_name
from ...detection.detector import Detector
from ...io.image import image_io
from ...utils.errors import PhysMambaError
from ...utils.progress import create_progress_bar
from ..methods import MethodSet
from ..results import ResultTable, encode_thumbnail
from .average_precision import AveragePrecisionAccumulator, compute_confidence_interval, generate_bootstrap_weights

log = logging.getLogger(__name__)

_MAX_EXAMPLE_COUNT = 8
_MAP_METRICS = ("map50", "map50_95")


@dataclass
class DetectionResults:
    """The results of `evaluate_detector`. `error_count` counts the images that could not be scored."""

    protocol: dict[str, Any]
    accumulators: dict[str, AveragePrecisionAccumulator]
    classes: dict[str, str]  # The display name of each class key.
    unmatched_classes: dict[str, list[str]]
    trained_on: str | None
    examples: dict[str, dict[str, bytes]] = field(default_factory=dict)  # By image, then method.
    error_count: int = 0

    @property
    def note(self) -> str:
        prefix = f"This detector was trained on {self.trained_on} images. " if self.trained_on else ""
        return (
            f"{prefix}A detector favours the kind of image that it was trained on, so these changes are not "
            "the worth of restoration. For that, compare with a detector trained on the other kind."
        )

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The object that `--json` writes. Scores are from 0 to 1."""
        image_count = self.accumulators["raw"].image_count
        weights = generate_bootstrap_weights(image_count)
        means = {name: accumulator.compute_map()[0] for name, accumulator in self.accumulators.items()}
        samples = {name: accumulator.compute_map(weights) for name, accumulator in self.accumulators.items()}
        summary: dict[str, Any] = {"protocol": self.protocol, "images": image_count}
        summary |= {
            metric: {name: float(means[name][index]) for name in means} for index, metric in enumerate(_MAP_METRICS)
        }
        summary["difference"] = {
            name: {
                metric: {
                    "value": float(means[name][index] - means["raw"][index]),
                    "interval": compute_confidence_interval(samples[name][:, index] - samples["raw"][:, index]),
                }
                for index, metric in enumerate(_MAP_METRICS)
            }
            for name in means
            if name != "raw"
        }
        summary["classes"] = {}
        for method, accumulator in self.accumulators.items():
            for name, precision in zip(self.classes.values(), accumulator.compute_average_precision()[0], strict=True):
                if np.isfinite(precision[0]):
                    scores = summary["classes"].setdefault(name, {"ap50": {}, "ap50_95": {}})
                    scores["ap50"][method] = float(precision[0])
                    scores["ap50_95"][method] = float(precision.mean())
        return summary | {
            "unmatched_classes": self.unmatched_classes,
            "detector_trained_on": self.trained_on,
            "note": self.note,
        }

    def build_tables(self) -> list[ResultTable]:
        """Format the mAP of each method, and its AP@0.5 for each class."""
        summary = self.summary
        map_rows = []
        class_rows = []
        for method in self.accumulators:
            cells = []
            for metric in _MAP_METRICS:
                difference = summary["difference"].get(method, {}).get(metric)
                cells.append(f"{summary[metric][method]:.3f}")
                cells.append(_format_difference(difference) if difference else "")
            map_rows.append([method, *cells])
            class_rows.append([method, *(f"{scores['ap50'][method]:.3f}" for scores in summary["classes"].values())])
        map_title = f"{summary['images']} images; changes are from raw, with 95% intervals"
        return [
            (map_title, ["Method", "mAP@0.5", "change", "mAP@0.5:0.95", "change"], map_rows),
            ("AP@0.5 by class", ["Method", *summary["classes"]], class_rows),
        ]


def _format_difference(difference: dict[str, Any]) -> str:
    low, high = difference["interval"]
    return f"{difference['value']:+.3f} ({low:+.3f} to {high:+.3f})"


def match_classes(dataset: LabeledDataset, detector_classes: list[str]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Match the classes of `dataset` to a detector's.

    Returns:
        The name of each shared class by key, and the classes that only the "dataset" or the "detector" has.

    Raises:
        PhysMambaError: If no labelled box has a class that the detector knows.
    """
    dataset_names = {normalize_class_name(name): name for name in dataset.classes}
    detector_names = {normalize_class_name(name): name for name in detector_classes}
    shared = {key: get_canonical_class_name(name) for key, name in dataset_names.items() if key in detector_names}
    used_keys = {normalize_class_name(box.name) for image in dataset.images for box in image.boxes if not box.ignored}
    if not used_keys:
        raise PhysMambaError("these images have no boxes to score against")
    if not used_keys & shared.keys():
        raise PhysMambaError(
            f"no class of the labels ({', '.join(dataset_names.values())}) has a name that the detector knows "
            f"({', '.join(detector_names.values()):.300})"
        )
    unmatched = {}
    for side, description, names in (("dataset", "data set", dataset_names), ("detector", "detector", detector_names)):
        unmatched[side] = [name for key, name in names.items() if key not in shared]
        if unmatched[side]:
            class_list = ", ".join(unmatched[side])
            log.warning("only the %s has these classes, so they are left out: %s", description, class_list)
    return shared, unmatched


def to_image_pairs(images: list[LabeledImage]) -> list[pairs.ImagePair]:
    """Convert `images` to pairs without references, named by their path below their common directory."""
    root = images[0].path.parent
    while not all(image.path.is_relative_to(root) for image in images):
        root = root.parent
    return [pairs.ImagePair(image.path.relative_to(root).as_posix(), image.path, None) for image in images]


def select_listed_images(dataset: LabeledDataset, list_path: Path) -> LabeledDataset:
    """Keep the images that the text file `list_path` names, one on each line."""
    listed_paths = {pair.raw for pair in pairs.select_listed_pairs(to_image_pairs(dataset.images), list_path)}
    if not listed_paths:
        raise PhysMambaError(f"{list_path}: the list is empty")
    return dataset._replace(images=[image for image in dataset.images if image.path in listed_paths])


def evaluate_detector(
    protocol: dict[str, Any], dataset: LabeledDataset, detector: Detector, methods: MethodSet
) -> DetectionResults:
    """Run `detector` on each method's output for each image of `dataset`. Unreadable images are logged and skipped.

    Args:
        protocol: The settings to record with the results.
        dataset: The images and their labels.
        detector: The detector, which is the same for all methods.
        methods: Built on `to_image_pairs(dataset.images)`.

    Raises:
        PhysMambaError: If the classes do not match, or no image can be read.
    """
    classes, unmatched = match_classes(dataset, detector.classes)
    accumulators = {name: AveragePrecisionAccumulator(list(classes)) for name in methods.names}
    results = DetectionResults(protocol, accumulators, classes, unmatched, detector.trained_on)
    example_stride = math.ceil(len(dataset.images) / _MAX_EXAMPLE_COUNT)
    images_and_pairs = list(zip(dataset.images, methods.pairs, strict=True))
    with create_progress_bar() as progress_bar:
        for index, (image, pair) in enumerate(progress_bar.track(images_and_pairs, description="detecting")):
            try:
                raw = image_io.read_rgb(image.path)
                labels = image.get_pixel_boxes(raw.shape[1], raw.shape[0])
                outputs = methods.apply_methods(pair, raw)
            except PhysMambaError as error:
                log.warning("%s", error)
                results.error_count += 1
                continue
            annotated = {}
            for name, rgb in outputs.items():
                detections = detector.detect(rgb)
                scale_x = raw.shape[1] / rgb.shape[1]
                scale_y = raw.shape[0] / rgb.shape[0]
                detections = detections._replace(corners=detections.corners * [scale_x, scale_y, scale_x, scale_y])
                results.accumulators[name].add_image(labels, detections)
                if index % example_stride == 0:
                    annotated[name] = boxes.draw_detections(
                        image_io.resize_image(rgb, *raw.shape[:2]),
                        detections.corners,
                        detections.names,
                        detections.scores,
                    )
            if annotated:
                label_image = boxes.draw_detections(
                    raw, [box.corners for box in labels], [get_canonical_class_name(box.name) for box in labels]
                )
                results.examples[pair.name] = {
                    name: encode_thumbnail(rgb) for name, rgb in ({"labels": label_image} | annotated).items()
                }
    if not results.accumulators["raw"].image_count:
        raise PhysMambaError("no image could be scored")
    return results
