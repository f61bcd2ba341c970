"""COCO's average precision, stored per image so that a bootstrap can weight the images."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...datasets.labels.annotations import LabeledBox
from ...detection.class_names import normalize_class_name
from ...detection.detector import Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_MAX_DETECTIONS = 100  # Of one class in one image.
_RESAMPLE_COUNT = 1000
_MAX_CHUNK_VALUES = 1 << 21  # Resamples x detections in memory at once.

# Match labels.
_TRUE_POSITIVE = 1
_IGNORED = 0
_FALSE_POSITIVE = -1

Float64Array = NDArray[np.float64]


def _compute_iou(detected: Float64Array, labeled: Float64Array, is_ignored: NDArray[np.bool_]) -> Float64Array:
    """Return the (detections, labels) IoU. For an ignored label, the divisor is the detection's own area."""
    sides = np.minimum(detected[:, None, 2:], labeled[:, 2:]) - np.maximum(detected[:, None, :2], labeled[:, :2])
    intersection = sides.clip(0).prod(-1)
    detected_area = (detected[:, 2:] - detected[:, :2]).prod(-1)[:, None]
    labeled_area = (labeled[:, 2:] - labeled[:, :2]).prod(-1)
    union = detected_area + labeled_area - intersection
    return intersection / np.where(is_ignored, detected_area, union).clip(1e-12)


def _match_detections(corners: Float64Array, labels: list[LabeledBox]) -> NDArray[np.int8]:
    """Return the (IoU thresholds, detections) match labels. `corners` is sorted by descending score."""
    match_labels = np.full((len(IOU_THRESHOLDS), len(corners)), _FALSE_POSITIVE, np.int8)
    if not labels:
        return match_labels
    is_ignored = np.array([box.ignored for box in labels])
    ious = _compute_iou(corners, np.array([box.corners for box in labels], float), is_ignored)
    match_labels[ious[:, is_ignored].max(1, initial=0) >= IOU_THRESHOLDS[:, None]] = _IGNORED
    ious = ious[:, ~is_ignored][:, ::-1]  # COCO breaks ties in favour of the last label.
    is_unmatched = np.ones((len(IOU_THRESHOLDS), ious.shape[1]), bool)
    threshold_indices = np.arange(len(IOU_THRESHOLDS))
    for index in np.flatnonzero(ious.max(1, initial=0) >= IOU_THRESHOLDS[0]):
        available_ious = ious[index] * is_unmatched
        best_labels = available_ious.argmax(1)
        is_match = available_ious[threshold_indices, best_labels] >= IOU_THRESHOLDS
        match_labels[is_match, index] = _TRUE_POSITIVE
        is_unmatched[is_match, best_labels[is_match]] = False
    return match_labels


class _RankedDetections(NamedTuple):
    """One class's detections in all images, by descending score."""

    image_indices: NDArray[np.int64]
    match_labels: NDArray[np.int8]
    object_counts: Float64Array  # For each image.

    def compute_envelope(self, weights: Float64Array, threshold_index: int) -> tuple[Float64Array, Float64Array]:
        """Return recall and interpolated precision, each of shape (weightings, true positives)."""
        detection_weights = weights[:, self.image_indices]
        is_true = self.match_labels[threshold_index] == _TRUE_POSITIVE
        is_false = self.match_labels[threshold_index] == _FALSE_POSITIVE
        true_positives = detection_weights[:, is_true].cumsum(1)
        false_positives = (detection_weights * is_false).cumsum(1)[:, is_true]
        precision = true_positives / (true_positives + false_positives).clip(1)
        recall = true_positives / (weights @ self.object_counts).clip(1)[:, None]
        return recall, np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]

    def compute_average_precision(self, weights: Float64Array) -> Float64Array:
        """Return (weightings, IoU thresholds), with NaN where a weighting leaves no object of this class."""
        averages = np.empty((len(weights), len(IOU_THRESHOLDS)))
        for threshold_index in range(len(IOU_THRESHOLDS)):
            recall, precision = self.compute_envelope(weights, threshold_index)
            sample_counts = np.diff(np.searchsorted(RECALL_THRESHOLDS, recall, "right"), prepend=0)
            averages[:, threshold_index] = (sample_counts * precision).sum(1) / len(RECALL_THRESHOLDS)
        return np.where((weights @ self.object_counts)[:, None] > 0, averages, np.nan)


class AveragePrecisionAccumulator:
    """Accumulates one method's detections, matched to the labels. `classes` are keys from `normalize_class_name`."""

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes
        self.image_count = 0
        # For each class and image: the scores, the match labels and the object count.
        self._records: dict[str, list[tuple[Float64Array, NDArray[np.int8], int]]] = defaultdict(list)

    def add_image(self, labels: list[LabeledBox], detections: Detections) -> None:
        """Match one image's `detections` to its `labels`. Both are in the same pixel coordinates."""
        detection_keys = np.array([normalize_class_name(name) for name in detections.names])
        label_keys = [normalize_class_name(box.name) for box in labels]
        order = np.argsort(-detections.scores, kind="stable")
        for key in self.classes:
            class_labels = [box for box, label_key in zip(labels, label_keys, strict=True) if label_key == key]
            indices = order[detection_keys[order] == key][:_MAX_DETECTIONS] if len(order) else order
            match_labels = _match_detections(detections.corners[indices], class_labels)
            object_count = sum(not box.ignored for box in class_labels)
            self._records[key].append((detections.scores[indices], match_labels, object_count))
        self.image_count += 1

    def _rank_detections(self, key: str) -> _RankedDetections:
        scores, match_labels, object_counts = zip(*self._records[key], strict=True)
        order = np.argsort(-np.concatenate(scores), kind="stable")
        image_indices = np.repeat(np.arange(self.image_count), [len(image_scores) for image_scores in scores])
        return _RankedDetections(
            image_indices[order], np.concatenate(match_labels, 1)[:, order], np.array(object_counts, float)
        )

    def compute_average_precision(self, weights: Float64Array | None = None) -> Float64Array:
        """Return (weightings, classes, IoU thresholds). `weights` is (weightings, images); by default, one row of 1."""
        weights = np.ones((1, self.image_count)) if weights is None else weights
        class_precisions = []
        for ranked in map(self._rank_detections, self.classes):
            chunk_count = min(len(weights), 1 + len(weights) * len(ranked.image_indices) // _MAX_CHUNK_VALUES)
            chunks = np.array_split(weights, chunk_count)
            class_precisions.append(np.concatenate([ranked.compute_average_precision(chunk) for chunk in chunks]))
        return np.stack(class_precisions, 1)

    def compute_map(self, weights: Float64Array | None = None) -> Float64Array:
        """Return (weightings, 2): mAP@0.5 and mAP@0.5:0.95, over the classes that have objects."""
        precision = self.compute_average_precision(weights)
        means = np.nansum(precision, 1) / np.isfinite(precision).sum(1).clip(1)
        return np.stack([means[:, 0], means.mean(1)], 1)

    def compute_precision_curve(self, key: str) -> Float64Array:
        """Return the precision of class `key` at each of `RECALL_THRESHOLDS`, at an IoU of 0.5."""
        recall, precision = self._rank_detections(key).compute_envelope(np.ones((1, self.image_count)), 0)
        return np.append(precision[0], 0)[np.searchsorted(recall[0], RECALL_THRESHOLDS)]


def generate_bootstrap_weights(image_count: int) -> Float64Array:
    """Return (resamples, images) counts. The seed is fixed, so the resamples of different methods are paired."""
    probabilities = np.full(image_count, 1 / image_count)
    return np.random.default_rng(0).multinomial(image_count, probabilities, _RESAMPLE_COUNT).astype(float)


def compute_confidence_interval(values: Float64Array) -> list[float]:
    """Return the 2.5th and 97.5th percentiles of bootstrap `values`."""
    return np.percentile(values, [2.5, 97.5]).tolist()
