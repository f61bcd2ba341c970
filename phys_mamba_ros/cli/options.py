"""Options that several commands share: single options as type aliases, and option groups as dataclasses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..utils import defaults
from ..utils.errors import PhysMambaError
from ..utils.time_range import TimeRange

if TYPE_CHECKING:
    from phys_mamba_training.detection.mixture import ImageMixture

    from ..io.sources import FrameSource
    from ..restoration.restorer import Restorer

WeightsOption = Annotated[Path | None, Option(help="Use this checkpoint instead of the included weights.")]
DeviceOption = Annotated[str, Option(help="The compute device: auto, cpu, cuda or cuda:N.")]
BackendOption = Annotated[str, Option(help="The kernel back end: auto, plain, numba, triton or mamba_ssm.")]
LookOption = Annotated[
    str, Option(help="The look: clear, natural or vivid. Default: the first that the weights have.", show_default=False)
]
StrengthOption = Annotated[float, Option(help="Scales the correction: 0 is none, 1 is as trained, 2 is the maximum.")]
DenoiseOption = Annotated[float, Option(help="The amount of noise reduction: 0 is off, and 2 is the maximum.")]
RemoveSnowOption = Annotated[
    bool, Option("--remove-snow", help="Remove marine snow, and with it any other small white spot.")
]
MaskOption = Annotated[Path | None, Option(help="An image that is black where frames must be ignored and unchanged.")]
CalibrationOption = Annotated[Path | None, Option(help="Correct colours with this file, which `calibrate` wrote.")]
SmoothingOption = Annotated[float, Option(help="The time constant of colour smoothing, in seconds; 0 turns it off.")]
ForceOption = Annotated[bool, Option("--force", help="Replace an existing output.")]
BitsOption = Annotated[
    int, Option(help="The significant bits of 16-bit frames or photos, from 8 to 16; 0 detects them from the frames.")
]
TopicsOption = Annotated[
    list[str] | None, Option("--topic", help="Use this topic of a bag; repeat it for more. Default: every camera.")
]
ThresholdOption = Annotated[float, Option(help="The minimum confidence of a detection.")]
FootageArgument = Annotated[
    Path, Argument(metavar="INPUT", help="A raw photo, directory of photos, video or bag of the dive.")
]
UltralyticsSettingsArgument = Annotated[
    list[str] | None, Argument(help="Ultralytics settings, such as epochs=20 imgsz=640.")
]


@dataclass(frozen=True)
class RestorerOptions:
    """Each field is the argument of `Restorer` with the same name."""

    look: LookOption = defaults.LOOK
    strength: StrengthOption = defaults.STRENGTH
    denoise: DenoiseOption = defaults.DENOISE
    remove_snow: RemoveSnowOption = defaults.REMOVE_SNOW
    mask: MaskOption = None
    calibration: CalibrationOption = None
    lock_file: Annotated[Path | None, Option(help="Use this saved lock, which `lock` wrote.")] = None
    weights: WeightsOption = None
    device: DeviceOption = defaults.DEVICE
    backend: BackendOption = defaults.BACKEND

    def create_restorer(self) -> "Restorer":
        from ..restoration.restorer import Restorer
        from ..utils.memory import configure_allocator

        configure_allocator()
        return Restorer(**vars(self))

    def build_protocol(self, restorer: "Restorer") -> dict[str, object]:
        """Return the settings to record with the results of `restorer`. Files are recorded without their directory."""
        protocol: dict[str, object] = {"look": restorer.look, "strength": restorer.strength}
        protocol |= {"denoise": restorer.denoise, "remove_snow": restorer.remove_snow}
        if self.mask:
            protocol["mask"] = self.mask.name
        if self.calibration:
            protocol["calibration"] = self.calibration.name
        if self.lock_file:
            protocol["lock_file"] = self.lock_file.name
        protocol["weights"] = get_weights_name(self.weights)
        return protocol


@dataclass(frozen=True)
class InputOptions:
    """Selects the part of a recording to read, and its bit depth."""

    start: Annotated[str | None, Option(metavar="TIME", help="Start at this time in a video or a bag: 90 or 1:30.")] = (
        None
    )
    end: Annotated[str | None, Option(metavar="TIME", help="Stop at this time in a video or a bag.")] = None
    bits: BitsOption = defaults.BITS

    def parse_time_range(self) -> TimeRange:
        return TimeRange.from_strings(self.start, self.end)


@dataclass(frozen=True)
class SingleCameraOptions(InputOptions):
    """`InputOptions` for a command that reads exactly one camera."""

    topic: Annotated[str | None, Option(help="The camera to use from a bag that has several.")] = None

    @contextmanager
    def open_source(self, path: Path) -> Iterator["FrameSource"]:
        from ..io.sources import open_source

        topics = [self.topic] if self.topic else None
        with open_source(path, topics, self.parse_time_range(), self.bits) as source:
            if len(source.cameras) > 1:
                raise PhysMambaError(f"{path} has several cameras; choose with --topic: {', '.join(source.cameras)}")
            yield source


@dataclass(frozen=True)
class DetectorTrainingOptions:
    """Options of the commands that train detectors."""

    lists: Annotated[
        str | None, Option(metavar="PREFIX", help="Read the splits from PREFIXtrain.txt, PREFIXval.txt and so on.")
    ] = None
    model: Annotated[str, Option(help="Initial weights, `shipped`, or an architecture.")] = "yolov8n.yaml"
    look: LookOption = defaults.LOOK
    weights: WeightsOption = None
    device: DeviceOption = defaults.DEVICE

    def create_mixture(self, specification: str) -> "ImageMixture":
        """Parse `specification`, a value of --images."""
        from phys_mamba_training.detection.mixture import ImageMixture

        return ImageMixture(specification, self.weights, self.device, self.look)


def get_weights_name(path: Path | None) -> str:
    """Return the name under which results record a weights file. None is the included weights."""
    return path.name if path else "shipped"


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` for Typer, so that each dataclass parameter becomes one option for each of its fields."""
    groups: dict[str, Any] = {}
    expanded_parameters: list[Parameter] = []
    for parameter in signature(command).parameters.values():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            expanded_parameters.extend(signature(parameter.annotation).parameters.values())
        else:
            expanded_parameters.append(parameter)

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        group_arguments = {}
        for name, group in groups.items():
            field_values = {field.name: arguments.pop(field.name) for field in fields(group)}
            group_arguments[name] = group(**field_values)
        command(**arguments, **group_arguments)

    keyword_parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in expanded_parameters]
    run_command.__signature__ = Signature(keyword_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in keyword_parameters}
    return run_command
