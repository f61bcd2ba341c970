"""Scores a directory of images, with or without references, for several methods under one protocol."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..calibration.color_chart import compute_chart_error
from ..datasets import pairs
from ..io.image import image_io
from ..io.image.image_io import Pixels
from ..io.image.photo_reader import PhotoReader
from ..restoration.restorer import Restorer
from ..utils.errors import PhysMambaError, format_error, is_torch_missing
from ..utils.files import require_path
from ..utils.progress import create_progress_bar
from .methods import MethodSet
from .metrics import image_quality, keypoints, stability
from .metrics.chart_annotations import ChartAnnotations
from .metrics.color_effects import ColorEffectScorer
from .metrics.range_correlation import RangeCorrelationScorer
from .parallel import score_in_parallel
from .results import EvaluationResults, MethodScores, ScoredImage

log = logging.getLogger(__name__)

_MIN_HIGH_RESOLUTION_PIXELS = 1280 * 720


def find_evaluation_pairs(source: Path, reference: Path | None, list_path: Path | None) -> list[pairs.ImagePair]:
    """List the images to score. `reference` is a directory of references, or one reference for all of them."""
    if reference is None or require_path(reference).is_dir():
        return pairs.find_listed_pairs(source, reference, list_path)
    image_io.read_photo(reference)  # Report a damaged file once, not for each pair.
    image_pairs = [
        pair for pair in pairs.find_listed_pairs(source, None, list_path) if not pair.raw.samefile(reference)
    ]
    if not image_pairs:
        raise PhysMambaError(f"{source}: holds no image but the reference; add the raw images to score")
    return [replace(pair, reference=reference) for pair in image_pairs]


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `phys-mamba evaluate`. `size` and `longest` resize images before any method runs."""

    size: int | None = None
    longest: int | None = None
    compare: list[str] = field(default_factory=list)
    baselines: bool = True
    lpips: bool = True
    thorough: bool = False
    chart: Path | None = None
    ranges: Path | None = None

    def __post_init__(self) -> None:
        if self.size and self.longest:
            raise PhysMambaError("give --size or --longest, not both")

    def resize_image(self, rgb: Pixels) -> Pixels:
        """Resize `rgb` to the size that is scored."""
        if self.size:
            return image_io.resize_square(rgb, self.size)
        return image_io.resize_longest_side(rgb, self.longest) if self.longest else rgb


def _load_lpips(device: str) -> Callable[[dict[str, Pixels], Pixels], dict[str, float]] | None:
    """Return the LPIPS scoring function, or None if it is unavailable. Only this metric imports PyTorch."""
    try:
        from .metrics.lpips import Lpips

        return Lpips().to(device).score_images
    except (PhysMambaError, ModuleNotFoundError) as error:
        if not isinstance(error, PhysMambaError) and not is_torch_missing(error):
            raise
        log.warning("leaving LPIPS out: %s", format_error(error))
        return None


class _ImageScorer:
    """Computes every metric that the options and the data allow."""

    def __init__(self, restorer: Restorer, image_pairs: list[pairs.ImagePair], options: EvaluationOptions) -> None:
        self.options = options
        self.methods = MethodSet(restorer, image_pairs, options.compare, options.baselines)
        self.chart = ChartAnnotations(options.chart, image_pairs) if options.chart else None
        self.ranges = RangeCorrelationScorer(options.ranges, image_pairs, restorer) if options.ranges else None
        self.has_single_reference = len({pair.reference for pair in image_pairs}) == 1
        self.lpips = _load_lpips(restorer.device) if options.lpips and image_pairs[0].reference else None

    def apply_methods(self, pair: pairs.ImagePair, native: Pixels) -> dict[str, Pixels]:
        """Return each method's output for `native`, at the size that is scored."""
        images = self.methods.apply_methods(pair, self.options.resize_image(native))
        for name, files in self.methods.files.items():
            images[name] = self.options.resize_image(images[name])
            if images[name].shape != images["raw"].shape:
                raise PhysMambaError(
                    f"{files[pair.name]}: has shape {images[name].shape}; expected {images['raw'].shape}, "
                    "like its input; score with --size"
                )
        return images

    def compute_full_reference_scores(self, images: dict[str, Pixels], reference: Pixels) -> MethodScores:
        scores = score_in_parallel(
            images, lambda _, image: image_quality.compute_full_reference_metrics(image, reference)
        )
        if self.has_single_reference or self.options.thorough:
            reference_keypoints = keypoints.detect_keypoints(reference)
            for name, image in images.items():
                scores[name]["ssim_uniform"] = image_quality.compute_uniform_ssim(image, reference)
                scores[name]["true_matches"] = keypoints.count_correct_matches(
                    keypoints.detect_keypoints(image), reference_keypoints
                )
        if self.lpips:
            for name, distance in self.lpips(images, reference).items():
                scores[name]["lpips"] = distance
        return scores

    def compute_no_reference_scores(
        self, pair: pairs.ImagePair, native: Pixels, images: dict[str, Pixels]
    ) -> MethodScores:
        raw = images["raw"]
        effects = ColorEffectScorer(raw)
        scores = score_in_parallel(
            images, lambda _, image: image_quality.compute_no_reference_metrics(image) | effects.score_image(image)
        )
        boxes = self.chart.get_patch_boxes(pair, native, raw) if self.chart else None
        if boxes:
            for name, image in images.items():
                scores[name]["chart_error"] = compute_chart_error(image, boxes)
        if self.ranges:
            scores["restored"] |= self.ranges.score_pair(pair, raw)
        if self.options.thorough:
            for name, method in self.methods.functions.items():
                scores[name] |= stability.compute_overlay_shifts(method, raw)
                scores[name] |= stability.compute_overlap_shift(method, raw)
        return scores


def evaluate_images(
    results: EvaluationResults,
    restorer: Restorer,
    image_pairs: list[pairs.ImagePair],
    options: EvaluationOptions,
    bits: int = 0,
) -> None:
    """Score each pair, and add it to `results`. An unreadable pair is logged and counted in `results.error_count`.

    Args:
        results: Receives one item for each pair.
        restorer: The method named `restored`.
        image_pairs: From `find_evaluation_pairs`.
        options: Selects the methods, the metrics and the size.
        bits: The significant bits of 16-bit inputs; 0 detects them.

    Raises:
        PhysMambaError: If a file or directory in `options` is invalid.

    Example:
        >>> results = EvaluationResults({})
        >>> image_pairs = find_evaluation_pairs(Path("LSUI"), None, None)
        >>> evaluate_images(results, Restorer(), image_pairs, EvaluationOptions(size=256))
    """
    reader = PhotoReader([pair.raw for pair in image_pairs], bits)
    scorer = _ImageScorer(restorer, image_pairs, options)
    brightness = []
    has_several_splits = len({pair.split for pair in image_pairs}) > 1
    with create_progress_bar() as progress_bar:
        for pair in progress_bar.track(image_pairs, description="scoring"):
            try:
                native = image_io.to_8_bit(reader.read_photo(pair.raw).rgb)
                reference = pairs.read_pair(pair, native)[1] if pair.reference else None
                images = scorer.apply_methods(pair, native)
                scores = scorer.compute_no_reference_scores(pair, native, images)
            except PhysMambaError as error:
                log.warning("%s", error)
                results.error_count += 1
                continue
            if reference is not None:
                reference_scores = scorer.compute_full_reference_scores(images, options.resize_image(reference))
                scores = {name: reference_scores[name] | scores[name] for name in images}
            groups = ["all"]
            if native.shape[0] * native.shape[1] >= _MIN_HIGH_RESOLUTION_PIXELS:
                groups.append("high_resolution")
            if pair.split and has_several_splits:
                groups.append(pair.split)
            results.add_image(ScoredImage(pair.name, scores, groups), images["raw"], images["restored"])
            brightness.append(image_quality.compute_luma(images["raw"]).mean())

    uciqe = [item.scores["raw"]["uciqe"] for item in results.items]
    for group, values in (("low_uciqe", uciqe), ("low_brightness", brightness)):
        for index in np.argsort(values, kind="stable")[: len(values) // 4]:
            results.items[index].groups.append(group)
