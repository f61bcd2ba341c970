"""Renders the results of an evaluation as one self-contained HTML page."""

import base64
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from ...io.image.image_io import Pixels
from ..results import METRICS, EvaluationResults, ResultTable, ScoredImage, encode_thumbnail

if TYPE_CHECKING:
    from ..detection.detection_evaluation import DetectionResults

_MAX_PLOT_POINTS = 600
_METHOD_COLORS = ("#b3601a", "#0b6fb0", "#2e8540", "#8e44ad", "#c2185b", "#566873", "#8a7d00")


def _format_svg_points(xs: np.ndarray, ys: np.ndarray) -> str:
    """Map points in the unit square to the `points` of a polyline on the templates' axes."""
    return " ".join(f"{50 + 300 * x:.1f},{130 - 120 * y:.1f}" for x, y in zip(xs, ys, strict=True))


def _format_time(seconds: float) -> str:
    """Format a time in a recording as `--start` accepts it: 754.2 gives 12:34.20."""
    minutes, centiseconds = divmod(round(seconds * 100), 6000)
    return f"{minutes}:{centiseconds / 100:05.2f}"


def _get_plotted_methods(items: list[ScoredImage]) -> list[str]:
    has_clahe_series = items[0].seconds is not None and "clahe" in items[0].scores
    return ["raw", "restored", "clahe"] if has_clahe_series else ["raw", "restored"]


def _normalize_range(values: np.ndarray) -> np.ndarray:
    return (values - values.min()) / (np.ptp(values) or 1)


def _build_plot(items: list[ScoredImage], metric_name: str) -> dict[str, Any] | None:
    """Plot a metric over time or, for photos, by rank. Return None if there is no line to draw."""
    items = [item for item in items if metric_name in item.scores["raw"]]
    metric = METRICS[metric_name]
    if len(items) < 2 or metric.summarize is sum:  # Object counts are not plotted.
        return None
    is_time_series = items[0].seconds is not None
    methods = [method for method in _get_plotted_methods(items) if metric_name in items[0].scores[method]]
    rows = np.array([[item.seconds or 0, *(item.scores[method][metric_name] for method in methods)] for item in items])
    if not is_time_series:
        rows = np.sort(rows, axis=0)
        rows[:, 0] = np.linspace(0, 100, len(rows))
    x_labels = ("lowest image", "highest image")
    if is_time_series:
        x_labels = (_format_time(rows[:, 0].min()), _format_time(rows[:, 0].max()))
    rows = np.array([chunk.mean(0) for chunk in np.array_split(rows, min(len(rows), _MAX_PLOT_POINTS))])
    xs = _normalize_range(rows[:, 0])
    scores = rows[:, 1:]
    lines = zip(methods, _normalize_range(scores).T, strict=True)
    return {
        "title": metric.heading,
        "x": x_labels,
        "y": [metric.format_value(scores.min()), metric.format_value(scores.max())],
        "lines": {method: _format_svg_points(xs, ys) for method, ys in lines},
    }


def _render_template(template_name: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["time"] = _format_time
    return environment.get_template(template_name).render(values)


def render_restoration_report(results: EvaluationResults) -> str:
    """Render the report of `evaluate`."""
    plots = {
        group: list(filter(None, (_build_plot(items, name) for name in METRICS)))
        for group, items in results.group_cameras().items()
    }
    methods = _get_plotted_methods(results.items)
    return _render_template("restoration.html", results=results, plots=plots, methods=methods)


def render_detection_report(results: "DetectionResults") -> str:
    """Render the report of `evaluate-detection`."""
    from ..detection.average_precision import RECALL_THRESHOLDS  # This imports PyTorch, through the detector.

    curves = {
        name: [
            _format_svg_points(RECALL_THRESHOLDS, accumulator.compute_precision_curve(key))
            for accumulator in results.accumulators.values()
        ]
        for key, name in results.classes.items()
        if name in results.summary["classes"]
    }
    return _render_template("detection.html", results=results, curves=curves, colors=_METHOD_COLORS)


def render_adaptation_report(
    protocol: dict[str, Any],
    tables: list[ResultTable],
    examples: list[tuple[Pixels, Pixels, Pixels]],
    rejection_reason: str | None,
) -> str:
    """Render the report of `adapt`. Each example is a raw frame, and its restoration before and after tuning."""
    results = {"protocol": protocol, "error_count": 0, "build_tables": lambda: tables}
    thumbnails = [map(encode_thumbnail, example) for example in examples]
    return _render_template("adaptation.html", results=results, examples=thumbnails, rejection_reason=rejection_reason)
