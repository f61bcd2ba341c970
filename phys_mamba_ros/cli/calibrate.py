"""`phys-mamba calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils import defaults
from ..utils.errors import PhysMambaError
from .options import (
    DeviceOption,
    FootageArgument,
    ForceOption,
    MaskOption,
    RestorerOptions,
    SingleCameraOptions,
    WeightsOption,
)

_MAX_SEARCHED_FRAMES = 24


def _parse_coordinates(text: str | None, option: str) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(token) for token in text.replace(",", " ").split()]
    except ValueError as error:
        raise PhysMambaError(f"{option} must be numbers of pixels with commas between them, not {text!r}") from error


def run_calibrate(
    input_path: FootageArgument,
    output_path: Annotated[Path, Argument(metavar="OUTPUT.yaml", help="The file to give to --calibration.")],
    *,
    corners: Annotated[
        str | None, Option(metavar="X,Y,...", help="The four outer corners of the chart's patches, in order around it.")
    ] = None,
    grey_card: Annotated[
        str | None, Option(metavar="LEFT,TOP,RIGHT,BOTTOM", help="A box inside a grey card, instead of a chart.")
    ] = None,
    input_options: SingleCameraOptions,
    force: ForceOption = False,
    mask: MaskOption = None,
    weights: WeightsOption = None,
    device: DeviceOption = defaults.DEVICE,
) -> None:
    """Calibrate colours with a ColorChecker Classic or a grey card.

    --corners and --grey-card refer to the first frame from --start.
    """
    from ..calibration import color_matrix
    from ..io.ros_messages.image_messages import ImageFrame
    from ..offline.frame_sampling import sample_frames
    from ..offline.output_target import OutputTarget

    chart_corners = _parse_coordinates(corners, "--corners")
    grey_card_box = _parse_coordinates(grey_card, "--grey-card")
    output_path = OutputTarget(output_path, input_path, force).resolve_file_with_suffix(".yaml", ".yml")
    restorer = RestorerOptions(mask=mask, weights=weights, device=device).create_restorer()

    def calibrate_if_chart_found(frame: ImageFrame) -> color_matrix.CalibrationResult | None:
        try:
            return color_matrix.calibrate(restorer, frame.rgb)
        except color_matrix.ChartNotFoundError:
            return None

    with input_options.open_source(input_path) as source:
        results = []
        if chart_corners is None and grey_card_box is None:
            results = sample_frames(source, source.cameras, _MAX_SEARCHED_FRAMES, calibrate_if_chart_found)
        elif first_image := next(source.iter_images(), None):
            _, frame = first_image
            results = [color_matrix.calibrate(restorer, frame.rgb, chart_corners, grey_card_box)]
        if not results:
            raise source.build_no_frames_error()
    if not any(results):
        raise PhysMambaError(
            f"{input_path}: no colour chart was found in {len(results)} of its frames; "
            "in a video, use --start and --end; or mark the chart's --corners or a --grey-card"
        )
    calibration, error_before, error_after = min(filter(None, results), key=lambda result: result.after or 0)
    if error_before and error_after and error_after >= error_before:
        raise PhysMambaError(
            f"calibrating would take the chart's error from {error_before:.1f} up to {error_after:.1f} CIEDE2000"
        )
    calibration.write(output_path)
    if error_after:
        print(f"{output_path}: chart error {error_before:.1f} -> {error_after:.1f} CIEDE2000")
    else:
        print(f"{output_path}: the grey card is neutral")
