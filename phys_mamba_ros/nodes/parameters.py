"""Parameter specifications and parsing. The descriptions are in a data file, which the launch files also read."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from ..utils import defaults
from ..utils.errors import PhysMambaError

NODE_NAMES = ("restore", "detect", "play", "replay")
LAUNCH_ENV_VAR = "PHYS_MAMBA_LAUNCH"  # Our launch files set it to a temporary directory for `SavedState`.
# Not a parameter: anyone on the network can read parameters, and a URL may hold a password.
SOURCE_ENV_VAR = "PHYS_MAMBA_SOURCE"
EXIT_MISCONFIGURED = 2
EXIT_CRASHED = 70

_SECTIONS = json.loads(Path(__file__).with_name("parameter_descriptions.json").read_text("utf-8"))
DESCRIPTIONS = {name: description for section in _SECTIONS.values() for name, description in section.items()}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
# Similarity ratios between an unknown name and a known one.
_TYPO_SIMILARITY = 0.85
_SUGGESTION_SIMILARITY = 0.75


class ParameterSpec(NamedTuple):
    default: Any  # Its type is the parameter's.
    limits: tuple[float, float] | None = None  # Inclusive.
    is_dynamic: bool = False  # It can be changed while the node runs.
    is_optional: bool = False  # It may be empty, and is empty by default.


def get_base_name(name: str) -> str:
    """Get a parameter's name without its camera prefix, such as `look` for `camera1.look`."""
    return name.rpartition(".")[2]


def parse_parameter(name: str, value: Any, spec: ParameterSpec) -> Any:
    """Convert `value` to the type of `spec.default`.

    Raises:
        PhysMambaError: If `value` cannot be converted, or is outside `spec.limits`.
    """
    if spec.is_optional and value == "":
        return value
    expected_type = type(spec.default)
    if (expected_type, type(value)) in ((float, int), (float, str), (int, str)):
        with suppress(ValueError):
            value = expected_type(value)
    if expected_type is str and isinstance(value, list) and name.endswith(("_topic", "video_out")):
        value = ",".join(map(str, value))
    if name == "bitrate" and type(value) in (int, float):
        value = str(value)
    if type(value) is not expected_type:
        raise PhysMambaError(f"{name} must be {_TYPE_NAMES[expected_type]}, not {value!r}")
    if spec.limits:
        minimum, maximum = spec.limits
        if not minimum <= value <= maximum:
            raise PhysMambaError(f"{name} must be from {minimum:g} to {maximum:g}, not {value!r}")
    return value


def find_misspellings(names: Iterable[str], known_names: Collection[str]) -> Iterator[tuple[str, bool]]:
    """For each name that resembles a known one, yield a message and whether it is certainly a typo."""
    for name in sorted(set(names) - set(known_names)):
        similarity, nearest = max((SequenceMatcher(None, name.lower(), known).ratio(), known) for known in known_names)
        is_anagram = sorted(name.lower()) == sorted(nearest)
        is_typo = is_anagram or (similarity > _TYPO_SIMILARITY and len(name) > 4)
        if is_typo or similarity >= _SUGGESTION_SIMILARITY or nearest.startswith(f"{name}_"):
            yield f"there is no parameter {name!r}; did you mean {nearest!r}?", is_typo and not name[-1].isdigit()


RESTORE_PARAMETERS = {
    "input_topic": ParameterSpec("camera/image_raw"),
    "output_topic": ParameterSpec("restored/image_raw"),
    "weights": ParameterSpec(""),
    "device": ParameterSpec(defaults.DEVICE),
    "backend": ParameterSpec(defaults.BACKEND),
    "look": ParameterSpec(defaults.LOOK, is_dynamic=True),
    "mask": ParameterSpec(""),
    "calibration": ParameterSpec(""),
    "lock_file": ParameterSpec(""),
    "strength": ParameterSpec(defaults.STRENGTH, (0, defaults.MAX_STRENGTH), is_dynamic=True),
    "denoise": ParameterSpec(defaults.DENOISE, (0, defaults.MAX_DENOISE), is_dynamic=True),
    "remove_snow": ParameterSpec(defaults.REMOVE_SNOW, is_dynamic=True),
    "smoothing": ParameterSpec(defaults.SMOOTHING, (0, defaults.MAX_SMOOTHING), is_dynamic=True),
    "jpeg_quality": ParameterSpec(defaults.JPEG_QUALITY, (1, 100), is_dynamic=True),
    "bits": ParameterSpec(defaults.BITS, (0, 16)),
    "stereo": ParameterSpec(False),
    "lock": ParameterSpec(False, is_dynamic=True),
    "range_topic": ParameterSpec(""),
    "threads": ParameterSpec(0, (0, 256)),
    "video_out": ParameterSpec(""),
    "record_original": ParameterSpec(True),
    "bitrate": ParameterSpec(defaults.BITRATE),
    "encoder": ParameterSpec(defaults.ENCODER),
    "autostart": ParameterSpec(True),
}
DETECT_PARAMETERS = {
    "image_topic": ParameterSpec(""),
    "detections_topic": ParameterSpec("detections"),
    "model": ParameterSpec(""),
    "threshold": ParameterSpec(defaults.THRESHOLD, (0, 1), is_dynamic=True),
    "iou": ParameterSpec(defaults.IOU, (0, 1), is_dynamic=True),
    "image_size": ParameterSpec(defaults.IMAGE_SIZE, (0, defaults.MAX_IMAGE_SIZE), is_dynamic=True),
} | {
    name: RESTORE_PARAMETERS[name]
    for name in ("input_topic", "output_topic", "device", "jpeg_quality", "bits", "threads", "autostart")
}
PLAY_PARAMETERS = {
    "input_topic": RESTORE_PARAMETERS["input_topic"],
    "autostart": RESTORE_PARAMETERS["autostart"],
    "range_topic": RESTORE_PARAMETERS["range_topic"],
    "bag_topic": ParameterSpec(""),
    "rate": ParameterSpec(defaults.FRAME_RATE, (0.01, 1000)),
    "frame_id": ParameterSpec(""),
    "camera_info_url": ParameterSpec(""),
    "camera_name": ParameterSpec(defaults.CAMERA_NAME),
}
REPLAY_PARAMETERS = PLAY_PARAMETERS | {
    "output_topic": RESTORE_PARAMETERS["output_topic"],
    "detect": ParameterSpec(False),
    "detections_topic": DETECT_PARAMETERS["detections_topic"],
    "image_topic": DETECT_PARAMETERS["image_topic"],
    "lockstep": ParameterSpec(False),
    "record": ParameterSpec(""),
}
ALL_PARAMETERS = RESTORE_PARAMETERS | DETECT_PARAMETERS | REPLAY_PARAMETERS
