"""`phys-mamba evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils import defaults
from ..utils.errors import PhysMambaError
from ..utils.time_range import FULL_TIME_RANGE
from .errors import raise_on_input_errors
from .options import InputOptions, RestorerOptions, SmoothingOption, TopicsOption
from .result_output import BaselinesOption, CompareOption, ImageListOption, ReportOptions, print_results


def _check_options_apply(source_type: str, supported_types: tuple[str, ...], options: dict[str, object]) -> None:
    """Refuse any of `options` that is set, unless `source_type` is in `supported_types`."""
    for option, value in options.items():
        if value and source_type not in supported_types:
            expected = " or a ".join(supported_types)
            raise PhysMambaError(f"{option} does not apply to a {source_type}; it is for a {expected}")


def run_evaluate(
    input_path: Annotated[Path, Argument(metavar="DATASET", help="A directory of images or pairs, a video or a bag.")],
    *,
    size: Annotated[int | None, Option(min=16, max=4096, help="Score at SIZE x SIZE, not at native size.")] = None,
    longest: Annotated[int | None, Option(min=16, help="Downscale each image to this longest side.")] = None,
    reference: Annotated[
        str | None, Option(help="Compare with a directory of references, one image of the scene, or a bag's topic.")
    ] = None,
    chart: Annotated[Path | None, Option(help="A JSON file that locates a colour chart's patches.")] = None,
    ranges: Annotated[Path | None, Option(help="A directory of range maps, to score the transmission by.")] = None,
    thorough: Annotated[bool, Option("--thorough", help="Add the slow measures of stability and keypoints.")] = False,
    image_list: ImageListOption = None,
    compare: CompareOption = None,
    baselines: BaselinesOption = True,
    lpips: Annotated[bool, Option(help="Compute LPIPS, which is slow on a CPU.")] = True,
    topics: TopicsOption = None,
    input_options: InputOptions,
    output_options: ReportOptions,
    smoothing: SmoothingOption = defaults.SMOOTHING,
    restorer_options: RestorerOptions,
) -> None:
    """Score restoration beside the raw input and other methods."""
    from ..evaluation import image_evaluation, sequence_evaluation
    from ..evaluation.reports.html_report import render_restoration_report
    from ..evaluation.results import EvaluationResults
    from ..io import sources

    reference_path = Path(reference) if reference else None
    output_options.check_paths([input_path, chart, ranges, image_list, reference_path])
    source_type = sources.detect_source_type(input_path)
    time_range = input_options.parse_time_range()
    directory_options: dict[str, object] = {
        "--list": image_list,
        "--compare": compare,
        "--longest": longest,
        "--chart": chart,
        "--ranges": ranges,
        "--thorough": thorough,
    }
    _check_options_apply(source_type, ("directory",), directory_options)
    _check_options_apply(source_type, ("bag",), {"--topic": topics})
    _check_options_apply(source_type, ("bag", "directory"), {"--reference": reference})
    _check_options_apply(source_type, ("bag", "video"), {"--start": input_options.start, "--end": input_options.end})

    restorer = restorer_options.create_restorer()
    protocol: dict[str, object] = {"source": input_path.resolve().name}
    protocol["size"] = f"at most {longest}" if longest else size or "native"
    protocol |= restorer_options.build_protocol(restorer)
    if source_type != "directory":
        protocol["smoothing"] = smoothing
    if time_range != FULL_TIME_RANGE:
        protocol["part"] = str(time_range)
    results = EvaluationResults(protocol)

    bits = input_options.bits
    if source_type == "directory":
        options = image_evaluation.EvaluationOptions(
            size, longest, compare or [], baselines, lpips, thorough, chart, ranges
        )
        pairs = image_evaluation.find_evaluation_pairs(input_path, reference_path, image_list)
        image_evaluation.evaluate_images(results, restorer, pairs, options, bits)
    else:
        with sources.open_source(input_path, topics, time_range, bits) as source:
            sequence_evaluation.evaluate_sequence(
                results, restorer, source, size, smoothing, reference, bits, baselines
            )
    if not results.items:
        raise PhysMambaError(f"{input_path}: nothing could be scored")

    print_results(results.protocol, results.build_tables())
    print()
    for headline, evidence in results.format_verdicts():
        print(headline, evidence)
    output_options.write_json(results.to_json())
    output_options.write_report(lambda: render_restoration_report(results))
    raise_on_input_errors(results.error_count)
