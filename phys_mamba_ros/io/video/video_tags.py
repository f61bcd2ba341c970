"""A video file's tags: its creation time, location and timecode, and their values in a restored copy."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

from . import quicktime
from .timecode import advance_timecode

_LOCAL_TIME_KEY = "com.apple.quicktime.creationdate"
_UTC_TIME_KEY = "creation_time"
_LOCATION_KEYS = ("com.apple.quicktime.location.iso6709", "location")
_CONTAINER_KEYS = {"major_brand", "minor_version", "compatible_brands", "encoder", "duration"}
# Both MP4 and QuickTime have a dedicated box for each of these.
_STANDARD_KEYS = {
    "title", "artist", "album", "comment", "copyright", "date", "genre", "location", "timecode", _UTC_TIME_KEY,
}  # fmt: skip
_UNIX_EPOCH_YEAR = 1970


def _parse_time(text: str) -> datetime | None:
    for time_format in ("%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%dT%H:%M:%S.%f%z"):
        with suppress(ValueError):
            return datetime.strptime(text.partition(";")[0], time_format)  # FFmpeg joins duplicate tags with ";".
    return None


def _format_utc(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%dT%H:%M:%S.%f}Z"


def parse_creation_time(tags: Mapping[str, str]) -> datetime | None:
    """Return the creation time, in the camera's time zone if known, or None if the camera's clock was not set."""
    lowercase_tags = {key.lower(): value for key, value in tags.items()}
    time = _parse_time(lowercase_tags.get(_LOCAL_TIME_KEY, "")) or _parse_time(lowercase_tags.get(_UTC_TIME_KEY, ""))
    return time if time and time.year > _UNIX_EPOCH_YEAR else None


def parse_gps_position(tags: Mapping[str, str]) -> tuple[float, float] | None:
    """Return the latitude and longitude from an ISO 6709 tag in decimal degrees."""
    for key, value in tags.items():
        match = re.match(r"([+-]\d{1,2}(?:\.\d+)?)([+-]\d{1,3}(?:\.\d+)?)", value)
        if key.lower() in _LOCATION_KEYS and match:
            return float(match[1]), float(match[2])
    return None


def build_creation_tags(capture_time: datetime | None) -> dict[str, str]:
    """Return the tags of a video whose first frame has `capture_time`."""
    return {_UTC_TIME_KEY: _format_utc(capture_time)} if capture_time else {}


def build_copy_tags(tags: Mapping[str, str], skipped_s: float, frame_rate: float) -> dict[str, str]:
    """Return the tags of a file or a stream, for a copy that omits its first `skipped_s` seconds."""
    copied = {key: value for key, value in tags.items() if key.lower() not in _CONTAINER_KEYS}
    for key, value in list(copied.items()):
        time = _parse_time(value)
        if key.lower() == _UTC_TIME_KEY and time:
            copied[key] = _format_utc(time + timedelta(seconds=skipped_s))
        elif key.lower() == _LOCAL_TIME_KEY and time and skipped_s:
            copied[key] = f"{time + timedelta(seconds=skipped_s):%Y-%m-%dT%H:%M:%S%z}"
        elif key.lower() == "timecode" and skipped_s:
            copied[key] = advance_timecode(value, skipped_s, frame_rate) or ""
    return {key: value for key, value in copied.items() if value}


def write_quicktime_keys(path: Path, tags: Mapping[str, str]) -> None:
    """Add the non-standard `tags` to a finished MP4 or QuickTime file, as phones store them.

    FFmpeg can write such keys too, but then writes no standard tags, and puts the keys where Apple's programs do not
    look.
    """
    custom_tags = {
        key: value for key, value in tags.items() if re.sub("-[a-z]{3}$", "", key.lower()) not in _STANDARD_KEYS
    }
    if custom_tags:
        quicktime.append_boxes(path, quicktime.build_metadata_box(custom_tags))
