"""Reads a camera's calibration as drivers do, from a `camera_info_url`."""

import math
import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ament_index_python.packages import get_package_share_directory
from sensor_msgs.msg import CameraInfo, RegionOfInterest

from ..utils import defaults
from ..utils.errors import PhysMambaError
from ..utils.files import require_path
from ..utils.text import parse_yaml

_MAX_INTEGER = 65535
_ROI_INTEGER_KEYS = ("x_offset", "y_offset", "width", "height")
_OPTIONAL_KEYS = ("distortion_model", "binning_x", "binning_y", "roi")
_COEFFICIENT_COUNTS = {"plumb_bob": 5, "equidistant": 4}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DECIMAL_HINT = "write decimals with a point, and separate values with commas"


def read(url: str, camera_name: str = defaults.CAMERA_NAME) -> CameraInfo:
    """Read the YAML file that camera_calibration writes, as a message with an empty header.

    `camera_name` replaces `${NAME}` in `url`.
    """
    path = require_path(_resolve_url(url, camera_name))
    document = parse_yaml(path.read_bytes(), path, resolve_types=False)
    if not isinstance(document, dict) or "image_width" not in document:
        raise PhysMambaError(f"{path}: not a camera calibration; its image_width is missing")
    try:
        return _parse_camera_info(document)
    except PhysMambaError as error:
        raise PhysMambaError(f"{path}: {error}") from None


def get_frame_size(info: CameraInfo) -> tuple[int, int]:
    """The width and height of the frames that `info` describes, after its region of interest and binning."""
    width = (info.roi.width or info.width) // (info.binning_x or 1)
    height = (info.roi.height or info.height) // (info.binning_y or 1)
    return width, height


def _resolve_url(url: str, camera_name: str) -> Path:
    url = url.replace("${ROS_HOME}", os.environ.get("ROS_HOME") or str(Path.home() / ".ros"))
    url = url.replace("${NAME}", camera_name)
    if match := re.fullmatch(r"(?i)package://([^/]+)/(.+)", url):
        try:
            return Path(get_package_share_directory(match[1]), match[2])
        except (KeyError, ValueError):
            raise PhysMambaError(f"camera_info_url: there is no package {match[1]!r}") from None
    filename = re.sub(r"(?i)^file://", "", url)
    if "://" in filename:
        raise PhysMambaError("camera_info_url must be file:///PATH, package://NAME/PATH or a path")
    return Path(filename).expanduser()


def _parse_camera_info(document: dict[str, Any]) -> CameraInfo:
    _check_key_spelling(document, _OPTIONAL_KEYS)
    distortion_model = str(document.get("distortion_model", "plumb_bob"))
    return CameraInfo(
        width=_parse_integer("image_width", document["image_width"], minimum=1),
        height=_parse_integer("image_height", document.get("image_height"), minimum=1),
        k=_parse_matrix(document, "camera_matrix", 9),
        r=_parse_matrix(document, "rectification_matrix", 9),
        p=_parse_matrix(document, "projection_matrix", 12),
        distortion_model=distortion_model,
        d=_parse_distortion(document, distortion_model),
        binning_x=_parse_integer("binning_x", document.get("binning_x", "0")),
        binning_y=_parse_integer("binning_y", document.get("binning_y", "0")),
        roi=_parse_roi(document.get("roi") or {}),
    )


def _check_key_spelling(mapping: dict[str, Any], optional_keys: tuple[str, ...]) -> None:
    """Reject a misspelt optional key, whose value would otherwise be replaced by the default."""
    absent_keys = [key for key in optional_keys if key not in mapping]
    for key in mapping:
        matches = get_close_matches(str(key).lower(), absent_keys, n=1, cutoff=0.85)
        if matches and key not in optional_keys:
            raise PhysMambaError(f"unknown key {key!r}; did you mean {matches[0]!r}?")


def _parse_integer(key: str, text: Any, minimum: int = 0) -> int:
    if text is None:
        raise PhysMambaError(f"{key} is missing")
    if not re.fullmatch(r"\+?\d{1,5}", str(text)) or not minimum <= int(text) <= _MAX_INTEGER:
        raise PhysMambaError(f"{key} is {text!r:.40}; expected an integer from {minimum} to {_MAX_INTEGER}")
    return int(text)


def _parse_number(key: str, text: Any) -> float:
    try:
        value = float(text)
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise PhysMambaError(f"{key} contains {text!r:.40}, which is not a finite number; {_DECIMAL_HINT}")
    return value


def _parse_matrix(document: dict[str, Any], key: str, expected_count: int | None = None) -> list[float]:
    """The matrix's values, whose count must equal `expected_count` or, without one, the file's `rows` x `cols`."""
    matrix = document.get(key)
    if not isinstance(matrix, dict) or not isinstance(matrix.get("data"), list):
        raise PhysMambaError(f"{key} is missing, or has no list named data")
    values = [_parse_number(key, text) for text in matrix["data"]]
    if expected_count is None and "cols" in matrix:
        row_count = _parse_integer(f"{key}.rows", matrix.get("rows", "1"))
        expected_count = row_count * _parse_integer(f"{key}.cols", matrix["cols"])
    if expected_count not in (None, len(values)):
        raise PhysMambaError(
            f"{key} has {len(values)} values; expected {expected_count} (rows x cols): {_DECIMAL_HINT}"
        )
    return values


def _parse_distortion(document: dict[str, Any], model: str) -> list[float]:
    key = "distortion_coefficients"
    values = _parse_matrix(document, key)
    max_count = _COEFFICIENT_COUNTS.get(model, len(values))
    if "cols" not in document[key] and len(values) > max_count:
        raise PhysMambaError(f"{key} has {len(values)} values; expected {max_count} for {model}: {_DECIMAL_HINT}")
    return values


def _parse_roi(roi: Any) -> RegionOfInterest:
    if not isinstance(roi, dict):
        raise PhysMambaError(f"roi is {roi!r:.40}; expected a mapping of {', '.join(_ROI_INTEGER_KEYS)} and do_rectify")
    _check_key_spelling(roi, (*_ROI_INTEGER_KEYS, "do_rectify"))
    do_rectify = str(roi.get("do_rectify", "false"))
    if do_rectify.lower() not in _BOOLEANS:
        raise PhysMambaError(f"roi.do_rectify is {do_rectify!r:.40}; expected true or false")
    fields = {key: _parse_integer(f"roi.{key}", roi.get(key, "0")) for key in _ROI_INTEGER_KEYS}
    return RegionOfInterest(**fields, do_rectify=_BOOLEANS[do_rectify.lower()])
