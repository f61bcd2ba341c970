"""The results of an evaluation: each item's scores, their summary by group, and example images."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from statistics import fmean, median
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..io.image.image_io import Pixels, resize_longest_side
from .verdict import Verdict, compare_scores

MethodScores = dict[str, dict[str, float]]  # Method, then metric.

ResultTable = tuple[str, list[str], list[list[str]]]  # Title, headings and formatted rows.


class Metric(NamedTuple):
    """How one metric is summarised and displayed."""

    heading: str
    decimals: int
    description: str  # For the report's reader.
    summarize: Callable[[list[float]], float] = fmean  # Reduces a group's scores to one value.

    def format_value(self, value: float | None) -> str:
        return "" if value is None else f"{value:.{self.decimals}f}"


def _compute_90th_percentile(values: list[float]) -> float:
    return float(np.quantile(values, 0.9))


def _describe_overlay_shift(overlay: str) -> str:
    return f"Median CIE76 colour change at the centre when {overlay} is drawn on the input. Lower is better."


# Each group has up to four tables: the suffix of each one's title, and its metrics.
TABLES = {
    "": {
        "psnr": Metric("PSNR", 2, "Peak signal-to-noise ratio against the reference, in dB. Higher is better."),
        "psnr_luma": Metric("Luma PSNR", 2, "PSNR of the brightness alone, in dB. Higher is better."),
        "ssim": Metric("SSIM", 3, "Structural similarity to the reference, at most 1. Higher is better."),
        "ssim_uniform": Metric("SSIM 7x7", 3, "SSIM with a flat 7x7 window. Higher is better."),
        "true_matches": Metric("True matches", 0, "Keypoints, of 2,000, that match the reference's. Higher is better."),
        "lpips": Metric("LPIPS", 3, "Perceptual distance from the reference. Lower is better."),
        "chart_error": Metric("Chart error", 2, "Colour error of the chart's patches, in CIEDE2000. Lower is better."),
        "range_correlation": Metric(
            "Range correlation",
            2,
            "How well the estimated haze follows the measured range, at most 1. Higher is better.",
        ),
        "clarity": Metric("Clarity", 2, "Of the water in the raw frames: 1 in air, and 0 when only water is visible."),
        "uiqm": Metric(
            "UIQM", 2, "Underwater image quality measure. It rises with colour, sharpness and contrast, true or not."
        ),
        "uciqe": Metric(
            "UCIQE",
            3,
            "Underwater colour image quality evaluation. It rises with saturation and contrast, true or not.",
        ),
        "flicker": Metric(
            "Flicker", 3, "Unsteadiness of the mean colour between frames, in 8-bit levels. Lower is better."
        ),
        "added_flicker": Metric("Added flicker", 3, "Flicker of the colour that restoration adds. Lower is better."),
        "matches": Metric("Matches", 0, "Keypoints, of 2,000, that match the previous frame's. Higher is better."),
    },
    ": tracking and noise": {
        "track_length": Metric(
            "Track length",
            1,
            "Mean number of frames for which a KLT tracker keeps a corner. Higher is better.",
            itemgetter(-1),  # Each frame's value is the mean over all tracks so far.
        ),
        "temporal_noise": Metric(
            "Temporal noise",
            2,
            "RMS deviation of motion-compensated frames from their median, in CIELAB units. It rises with contrast.",
        ),
        "temporal_snr": Metric("Temporal SNR", 1, "Scene detail over temporal noise, in dB. Higher is better."),
    },
    ": effect on colours": {
        "change": Metric(
            "Change",
            1,
            "Median CIE76 distance from the input. It should be small if the input was already clear.",
            median,
        ),
        "shadow_lift": Metric(
            "Shadow lift",
            1,
            "Median lightness (L*) added to the darkest quarter of the image. Large values mean grey shadows.",
            median,
        ),
        "shadow_red_cast": Metric(
            "Shadow red cast",
            1,
            "Red (a*) added to the darkest quarter, at the 90th percentile. Lower is better.",
            _compute_90th_percentile,
        ),
        "red_lost": Metric(
            "Red objects lost", 0, "Total of the red objects that lose over half of their red. Lower is better.", sum
        ),
        "red_objects": Metric("Red objects", 0, "Total of the red regions found in the inputs.", sum),
    },
    ": stability": {
        "letterbox_shift": Metric("Letterbox shift", 1, _describe_overlay_shift("a letterbox"), median),
        "dome_shift": Metric("Dome shift", 1, _describe_overlay_shift("the rim of a dome port"), median),
        "telemetry_shift": Metric("Telemetry shift", 1, _describe_overlay_shift("telemetry text"), median),
        "gripper_shift": Metric("Gripper shift", 1, _describe_overlay_shift("a gripper"), median),
        "overlap_shift": Metric(
            "Overlap shift",
            1,
            "Median CIE76 difference between overlapping crops of one image. Lower is better.",
            median,
        ),
    },
}
METRICS = {name: metric for table in TABLES.values() for name, metric in table.items()}
_BASELINE_LABELS = {"raw": "raw", "clahe": "CLAHE"}  # The methods that a verdict compares with.
_NO_VERDICT = "No verdict: it needs consecutive frames, references (--reference) or a colour chart (--chart)."
_THUMBNAIL_SIDE = 960
_COMPARISON_SIDE = 1920  # A comparison can be enlarged to fill the screen.
_MIN_CANDIDATE_COUNT = 32


@dataclass
class ScoredImage:
    """The scores of one image, or of one frame `seconds` into a recording, and the groups that it counts in."""

    name: str
    scores: MethodScores
    groups: list[str]
    seconds: float | None = None

    @property
    def quality(self) -> float:
        """The key that ranks examples: PSNR or, with no reference, the gain in UIQM."""
        restored = self.scores["restored"]
        return restored.get("psnr", restored["uiqm"] - self.scores["raw"]["uiqm"])


def encode_thumbnail(rgb: Pixels, longest_side: int = _THUMBNAIL_SIDE) -> bytes:
    """Encode an (H, W, 3) uint8 RGB image as a downscaled JPEG, for a report."""
    thumbnail = resize_longest_side(rgb, longest_side)
    return cv2.imencode(".jpg", cv2.cvtColor(thumbnail, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()


ReportExample = tuple[ScoredImage, bytes, bytes]


@dataclass
class EvaluationResults:
    """The scored `items`, and the settings (`protocol`) that they were scored under.

    `error_count` counts the inputs that could not be scored, each of which is in the log.
    """

    protocol: dict[str, Any]
    items: list[ScoredImage] = field(default_factory=list)
    error_count: int = 0
    _extremes: dict[str, ReportExample] = field(default_factory=dict)
    _candidates: list[ReportExample] = field(default_factory=list)  # For the typical example; evenly spaced.
    _candidate_stride: int = 1

    def add_image(self, item: ScoredImage, raw: Pixels, restored: Pixels) -> None:
        """Record an image's scores. Its pixels are kept only if `select_examples` may choose it."""
        extreme_labels = []
        if "best" not in self._extremes or item.quality > self._extremes["best"][0].quality:
            extreme_labels.append("best")
        if "worst" not in self._extremes or item.quality < self._extremes["worst"][0].quality:
            extreme_labels.append("worst")
        is_candidate = len(self.items) % self._candidate_stride == 0
        self.items.append(item)
        if extreme_labels or is_candidate:
            example = item, encode_thumbnail(raw, _COMPARISON_SIDE), encode_thumbnail(restored, _COMPARISON_SIDE)
            self._extremes |= dict.fromkeys(extreme_labels, example)
            if is_candidate:
                self._candidates.append(example)
        if len(self._candidates) == 2 * _MIN_CANDIDATE_COUNT:
            self._candidates = self._candidates[::2]
            self._candidate_stride *= 2

    def select_examples(self) -> dict[str, ReportExample]:
        """Return the typical, the best and the worst item, each with its raw and its restored JPEG."""
        median_quality = median(item.quality for item in self.items)
        return {
            "typical": min(self._candidates, key=lambda example: abs(example[0].quality - median_quality))
        } | self._extremes

    def group_items(self) -> dict[str, list[ScoredImage]]:
        """Return the items of each group, by group name."""
        groups: dict[str, list[ScoredImage]] = {}
        for item in self.items:
            for group in item.groups:
                groups.setdefault(group, []).append(item)
        return dict(sorted(groups.items()))

    def group_cameras(self) -> dict[str, list[ScoredImage]]:
        """Return the items of each camera, or of "all" for photos: the groups that are not subsets."""
        groups = self.group_items()
        return {group: items for group, items in groups.items() if group == "all" or items[0].seconds is not None}

    def format_verdicts(self) -> list[tuple[str, str]]:
        """State how `restored` compares with raw and with CLAHE, each as a headline and the metrics that decide it."""
        statements = []
        for group, items in self.group_cameras().items():
            summary = _summarize_scores(items)
            prefix = "" if group == "all" else f"{group}: "
            for baseline, verdict in _compare_with_baselines(summary).items():
                preposition = "from" if verdict.outcome == "no different" else "than"
                headline = f"{prefix}Restored is {verdict.outcome} {preposition} {_BASELINE_LABELS[baseline]}."
                statements.append((headline, _format_evidence(verdict, summary["restored"], summary[baseline])))
        return statements or [(_NO_VERDICT, "UIQM and UCIQE rise with contrast, even if the image is wrong.")]

    def build_tables(self) -> list[ResultTable]:
        """Format each group's summary."""
        tables = []
        for group, items in self.group_items().items():
            summary = _summarize_scores(items)
            scored_names = {name for scores in summary.values() for name in scores}
            for title_suffix, metrics in TABLES.items():
                names = [name for name in metrics if name in scored_names]
                rows = [
                    [method, *(metrics[name].format_value(scores.get(name)) for name in names)]
                    for method, scores in summary.items()
                    if scores.keys() & names
                ]
                if rows:
                    headings = ["Method", *(metrics[name].heading for name in names)]
                    tables.append((f"{group} ({len(items)}){title_suffix}", headings, rows))
        return tables

    def list_metrics(self) -> list[Metric]:
        """List the metrics that the tables show, in their order."""
        scored_names = {name for item in self.items for scores in item.scores.values() for name in scores}
        return [metric for name, metric in METRICS.items() if name in scored_names]

    def to_json(self) -> dict[str, Any]:
        """Return the object that `--json` writes."""
        verdicts = {}
        for group, items in self.group_cameras().items():
            comparisons = _compare_with_baselines(_summarize_scores(items))
            verdicts[group] = {baseline: verdict._asdict() for baseline, verdict in comparisons.items()}
        return {
            "protocol": self.protocol,
            "verdicts": verdicts,
            "groups": {
                group: {"count": len(items), "means": _summarize_scores(items)}
                for group, items in self.group_items().items()
            },
            "items": [vars(item) for item in self.items],
        }


def _compare_with_baselines(summary: MethodScores) -> dict[str, Verdict]:
    verdicts = {}
    for baseline in _BASELINE_LABELS:
        if verdict := compare_scores(summary.get("restored", {}), summary.get(baseline, {})):
            verdicts[baseline] = verdict
    return verdicts


def _format_evidence(verdict: Verdict, restored: dict[str, float], baseline: dict[str, float]) -> str:
    """List the metrics of `verdict` by outcome, with their values."""
    sentences = []
    for outcome in ("worse", "better", "no different"):
        comparisons = []
        for name, metric_outcome in verdict.metrics.items():
            if metric_outcome == outcome:
                metric = METRICS[name]
                values = f"{metric.format_value(restored[name])} against {metric.format_value(baseline[name])}"
                comparisons.append(f"{metric.heading} {values}")
        if comparisons:
            sentences.append(f"{outcome.capitalize()}: {', '.join(comparisons)}.")
    return " ".join(sentences)


def _summarize_scores(items: list[ScoredImage]) -> MethodScores:
    summary: MethodScores = {method: {} for method in items[0].scores}
    for method, scores in summary.items():
        for name, metric in METRICS.items():
            values = [item.scores[method][name] for item in items if name in item.scores[method]]
            if values:
                scores[name] = metric.summarize(values)
    return summary
