"""`phys-mamba export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ..utils import defaults
from ..utils.files import write_atomically
from .errors import check_output_file
from .options import CalibrationOption, ForceOption, LookOption, WeightsOption


def run_export(
    output_path: Annotated[Path, Argument(metavar="OUTPUT.onnx", help="The file to write.")],
    *,
    look: LookOption = defaults.LOOK,
    weights: WeightsOption = None,
    calibration: CalibrationOption = None,
    force: ForceOption = False,
) -> None:
    """Write the network as ONNX, for TensorRT and other runtimes."""
    from ..model import checkpoint
    from ..restoration.color_calibration import load_calibration
    from ..restoration.export import to_onnx

    check_output_file(output_path, ".onnx", force)
    checkpoint_paths = checkpoint.BUNDLED_CHECKPOINTS
    if weights:
        checkpoint_paths = dict.fromkeys(checkpoint.read_checkpoint(weights).config.looks, weights)
    look = checkpoint.resolve_look(look, tuple(checkpoint_paths))
    loaded_calibration, checkpoint_paths = load_calibration(calibration, checkpoint_paths)
    network = checkpoint.load_network(checkpoint_paths[look])
    color_matrix = loaded_calibration.get_residual_matrix(look) if loaded_calibration else None
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(to_onnx(network, look, color_matrix))
    print(output_path)
