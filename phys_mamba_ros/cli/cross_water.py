"""`phys-mamba cross-water`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils import defaults
from .errors import require_training_extra
from .options import DetectorTrainingOptions, ThresholdOption, UltralyticsSettingsArgument
from .result_output import JsonOptions, print_results


def run_cross_water(
    dataset_path: Annotated[Path, Argument(metavar="DATASET", help="Labelled images of the training site.")],
    settings: UltralyticsSettingsArgument = None,
    *,
    other: Annotated[Path | None, Option(help="Labelled images of the test site.")] = None,
    images: Annotated[
        list[str] | None, Option(help="As in train-detector; repeat for each pipeline. Default: six.")
    ] = None,
    feeds: Annotated[
        str, Option(help="The inputs of detectors that trained on raw frames: looks or baselines, with commas.")
    ] = "raw,restored",
    seeds: Annotated[int, Option(min=2, help="Detectors to train for each pipeline.")] = 3,
    threshold: ThresholdOption = defaults.THRESHOLD,
    output: Annotated[Path, Option(help="The directory for the detectors.")] = Path("runs/cross_water"),
    options: DetectorTrainingOptions,
    output_options: JsonOptions,
) -> None:
    """Train detectors in several ways at one site, and score them at another. The same command resumes."""
    from phys_mamba_training.detection.cross_water_training import (
        DEFAULT_MIXTURES,
        build_pipelines,
        read_sites,
        train_detectors,
    )

    from ..evaluation.detection.cross_water_scores import build_score_table, score_pipelines

    output_options.check_paths([dataset_path, other])
    defaults.validate_range("threshold", threshold, 1)
    splits, test_sets = read_sites(dataset_path, other, options.lists)
    mixtures = {name: options.create_mixture(name) for name in images or DEFAULT_MIXTURES}
    input_methods = {name: mixture.select_input_methods(feeds) for name, mixture in mixtures.items()}
    with require_training_extra():
        weights_paths = train_detectors(splits, output, mixtures, seeds, options.model, settings or [], options.device)
    pipelines = build_pipelines(mixtures, input_methods, weights_paths, options.device, threshold)
    scores = {site: score_pipelines(dataset, pipelines) for site, dataset in test_sets.items()}
    protocol = {
        "source": dataset_path.resolve().name,
        "other": other.resolve().name if other else None,
        "lists": options.lists,
        "model": options.model,
        "settings": " ".join(settings or []),
        "seeds": seeds,
        "threshold": threshold,
    }
    tables = [build_score_table(site, site_scores) for site, site_scores in scores.items()]
    print_results({name: value for name, value in protocol.items() if value}, tables)
    output_options.write_json({"protocol": protocol, **scores})
