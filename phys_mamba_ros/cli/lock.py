"""`phys-mamba lock`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils import defaults
from ..utils.errors import PhysMambaError
from .errors import raise_on_input_errors
from .options import (
    CalibrationOption,
    DeviceOption,
    FootageArgument,
    ForceOption,
    LookOption,
    MaskOption,
    RestorerOptions,
    SingleCameraOptions,
    WeightsOption,
)


def run_lock(
    input_path: FootageArgument,
    output_path: Annotated[Path, Argument(metavar="OUTPUT.lock", help="The file to give to --lock-file.")],
    *,
    range_source: Annotated[
        str | None, Option("--range", help="Also fit the colour drift with this range, as `restore --range` reads it.")
    ] = None,
    input_options: SingleCameraOptions,
    force: ForceOption = False,
    look: LookOption = defaults.LOOK,
    mask: MaskOption = None,
    calibration: CalibrationOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = defaults.DEVICE,
) -> None:
    """Fit the lock of `restore --lock` and save it, for other dives, jobs and machines."""
    from ..offline.output_target import OutputTarget
    from ..offline.stream_factory import StreamFactory

    output_path = OutputTarget(output_path, input_path, force).resolve_file_with_suffix(".lock")
    options = RestorerOptions(look=look, mask=mask, calibration=calibration, weights=weights, device=device)
    restorer = options.create_restorer()
    with input_options.open_source(input_path) as source:
        factory = StreamFactory(restorer, source, lock=True, stereo=False, ranges=range_source)
    locked = factory.get_restorer(source.cameras[0])
    if not locked.lock:
        raise PhysMambaError(f"{input_path}: no frame could be read, and a lock needs at least one")
    locked.write_lock(output_path)
    print(output_path)
    raise_on_input_errors(source.error_count)
