"""Parameters such as `camera1.look`, which override a restore parameter for one camera of `input_topic`."""

import re
from collections.abc import Iterable
from typing import Any

from ..utils.errors import PhysMambaError
from .parameters import RESTORE_PARAMETERS, ParameterSpec

CAMERA_PARAMETER_NAMES = "look", "strength", "mask", "calibration", "lock_file"
_STEREO_SHARED_NAMES = "look", "calibration", "lock_file"  # They determine a stereo rig's shared correction.
_CAMERA_PARAMETER_PATTERN = re.compile(r"camera\d+\.(.+)")


def build_camera_specs(camera_count: int) -> dict[str, ParameterSpec]:
    return {
        f"camera{index}.{name}": RESTORE_PARAMETERS[name]._replace(is_optional=True)
        for index in range(camera_count)
        for name in CAMERA_PARAMETER_NAMES
    }


def select_parameter_name(settings: dict[str, Any], camera_index: int, name: str) -> str:
    """Select the parameter that sets `name` for a camera: its own if that is not empty, and otherwise `name`."""
    camera_name = f"camera{camera_index}.{name}"
    return name if settings.get(camera_name, "") == "" else camera_name


def get_camera_setting(settings: dict[str, Any], camera_index: int, name: str) -> Any:
    return settings[select_parameter_name(settings, camera_index, name)]


def check_camera_parameter_names(names: Iterable[str], camera_count: int) -> None:
    """Reject an override for a camera that does not exist, or of a parameter that all cameras share."""
    specs = build_camera_specs(camera_count)
    for name in names:
        match = _CAMERA_PARAMETER_PATTERN.fullmatch(name)
        if not match or name in specs:
            continue
        if match[1] in CAMERA_PARAMETER_NAMES:
            raise PhysMambaError(f"{name}: no such camera; input_topic has camera0 to camera{camera_count - 1}")
        if match[1] in RESTORE_PARAMETERS:
            raise PhysMambaError(f"{name}: only {', '.join(CAMERA_PARAMETER_NAMES)} can be set for one camera")


def check_stereo_overrides(settings: dict[str, Any], camera_count: int) -> None:
    """Reject an override that cameras with one shared correction cannot honour."""
    for index in range(camera_count if settings["stereo"] else 0):
        for name in _STEREO_SHARED_NAMES:
            camera_name = select_parameter_name(settings, index, name)
            if camera_name != name:
                raise PhysMambaError(
                    f"{camera_name} is {settings[camera_name]!r}, but stereo cameras share one correction; set {name}"
                )
