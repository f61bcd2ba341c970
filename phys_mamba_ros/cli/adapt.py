"""`phys-mamba adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..utils import defaults
from .errors import require_training_extra
from .options import FootageArgument, ForceOption, SingleCameraOptions, WeightsOption, get_weights_name
from .result_output import print_results, write_text_file

_DEFAULT_OUTPUT = Path("adapted.safetensors")
_MAX_SAMPLED_FRAMES = 256  # For training and validation together.


def run_adapt(
    input_path: FootageArgument,
    *,
    output: Annotated[Path, Option(help="The weights to write. The report is written beside them.")] = _DEFAULT_OUTPUT,
    steps: Annotated[int, Option(min=1, help="The number of training steps.")] = defaults.ADAPT_STEPS,
    input_options: SingleCameraOptions,
    force: ForceOption = False,
    weights: WeightsOption = None,
) -> None:
    """Fine-tune the clear look on your own unlabelled footage. The weights are written only if they score better."""
    from ..evaluation.reports.html_report import render_adaptation_report
    from ..io.image.image_io import resize_shortest_side
    from ..offline.frame_sampling import sample_frames
    from ..offline.output_target import OutputTarget

    OutputTarget(output, input_path, force).resolve_file_with_suffix(".safetensors")
    report_path = OutputTarget(output.with_suffix(".html"), input_path, force).resolve_file_with_suffix(".html")
    with require_training_extra():
        from phys_mamba_training.adapt import FRAME_SIZE, adapt
    with input_options.open_source(input_path) as source:
        frames = sample_frames(
            source, source.cameras, _MAX_SAMPLED_FRAMES, lambda frame: resize_shortest_side(frame.rgb, FRAME_SIZE)
        )
    result = adapt(frames, weights, steps)
    protocol = {
        "source": input_path.resolve().name,
        "frames": len(frames),
        "steps": steps,
        "weights": get_weights_name(weights),
    }
    rows = [[name, f"{before:.2f}", f"{result.after[name]:.2f}"] for name, before in result.before.items()]
    tables = [("Held-out scores", ["Measure", "Before", "After"], rows)]
    print_results(protocol, tables)
    write_text_file(report_path, render_adaptation_report(protocol, tables, result.examples, result.rejection_reason))
    result.save(output)
    print(output)
