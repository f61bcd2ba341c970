"""Scores detectors at their training site and at another, with confidence intervals over seeds and images."""

from collections.abc import Callable
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from ...datasets.labels.annotations import LabeledDataset
from ...detection.detector import Detector
from ...io.image import image_io
from ...utils.progress import create_progress_bar
from ..results import ResultTable
from .average_precision import (
    AveragePrecisionAccumulator,
    Float64Array,
    compute_confidence_interval,
    generate_bootstrap_weights,
)
from .detection_evaluation import match_classes


class DetectorPipeline(NamedTuple):
    """One pipeline to score: a detector for each seed, and the preprocessing of their input."""

    detectors: list[Detector]
    preprocess: Callable[[image_io.Pixels], image_io.Pixels]


def _accumulate_detections(
    dataset: LabeledDataset, classes: list[str], pipelines: dict[str, DetectorPipeline]
) -> dict[str, list[AveragePrecisionAccumulator]]:
    accumulators = {
        name: [AveragePrecisionAccumulator(classes) for _ in pipeline.detectors] for name, pipeline in pipelines.items()
    }
    preprocessors = {pipeline.preprocess for pipeline in pipelines.values()}
    with create_progress_bar() as progress_bar:
        for image in progress_bar.track(dataset.images, description="detecting"):
            raw = image_io.read_rgb(image.path)
            labels = image.get_pixel_boxes(raw.shape[1], raw.shape[0])
            inputs = {preprocess: preprocess(raw) for preprocess in preprocessors}
            for name, (detectors, preprocess) in pipelines.items():
                for accumulator, detector in zip(accumulators[name], detectors, strict=True):
                    accumulator.add_image(labels, detector.detect(inputs[preprocess]))
    return accumulators


def sample_mean_map(seed_accumulators: list[AveragePrecisionAccumulator], rng: np.random.Generator) -> Float64Array:
    """Sample (resamples,) values of the mean mAP@0.5: a bootstrap over images, plus Student's t over seeds."""
    weights = generate_bootstrap_weights(seed_accumulators[0].image_count)
    scores = [accumulator.compute_map()[0, 0] for accumulator in seed_accumulators]
    standard_error = np.std(scores, ddof=1) / np.sqrt(len(scores))
    resampled = np.mean([accumulator.compute_map(weights)[:, 0] for accumulator in seed_accumulators], 0)
    return resampled + standard_error * rng.standard_t(len(scores) - 1, len(weights))


def score_pipelines(dataset: LabeledDataset, pipelines: dict[str, DetectorPipeline]) -> dict[str, Any]:
    """Return each pipeline's scores on `dataset`, from 0 to 1, and its difference from each other pipeline."""
    classes = match_classes(dataset, next(iter(pipelines.values())).detectors[0].classes)[0]
    results: dict[str, Any] = {}
    samples = {}
    rng = np.random.default_rng(0)
    for name, seed_accumulators in _accumulate_detections(dataset, list(classes), pipelines).items():
        scores = [float(accumulator.compute_map()[0, 0]) for accumulator in seed_accumulators]
        samples[name] = sample_mean_map(seed_accumulators, rng)
        precision = np.mean([accumulator.compute_average_precision()[0, :, 0] for accumulator in seed_accumulators], 0)
        results[name] = {
            "map50": float(np.mean(scores)),
            "interval": compute_confidence_interval(samples[name].clip(0, 1)),
            "seeds": scores,
            "ap50": {
                label: float(ap) for label, ap in zip(classes.values(), precision, strict=True) if np.isfinite(ap)
            },
            "difference": {},
        }
    for name, other in permutations(results, 2):
        results[name]["difference"][other] = {
            "value": results[name]["map50"] - results[other]["map50"],
            "interval": compute_confidence_interval(samples[name] - samples[other]),
        }
    return {"images": len(dataset.images), "pipelines": results}


def build_score_table(site: str, results: dict[str, Any]) -> ResultTable:
    """Format the `results` of `score_pipelines` for one site, in percentage points."""
    pipelines = results["pipelines"]
    baseline = next(iter(pipelines))

    def format_row(name: str, result: dict[str, Any]) -> list[str]:
        score = "{:.1f} ({:.1f} to {:.1f})".format(*np.multiply([result["map50"], *result["interval"]], 100))
        change = ""
        if difference := result["difference"].get(baseline):
            change = "{:+.1f} ({:+.1f} to {:+.1f})".format(
                *np.multiply([difference["value"], *difference["interval"]], 100)
            )
        return [name, score, change, *(f"{100 * ap:.1f}" for ap in result["ap50"].values())]

    return (
        f"{site.replace('_', ' ')}, {results['images']} images; in points, with 95% intervals",
        ["Trained on -> fed", "mAP@0.5", "change", *pipelines[baseline]["ap50"]],
        [format_row(name, result) for name, result in pipelines.items()],
    )
