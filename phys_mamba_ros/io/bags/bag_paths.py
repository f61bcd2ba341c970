"""Identifies the files of a bag by their names, without importing a bag library."""

import re
from pathlib import Path
from typing import NamedTuple

from ...utils.files import get_natural_sort_key, list_visible_files
from ..image import image_io

METADATA_FILE_NAME = "metadata.yaml"
_ROS2_SUFFIXES = (".mcap", ".db3", ".mcap.zstd", ".db3.zstd")
_TIMESTAMP_SUFFIX = r"_\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d"
# rosbag2 names a split {counter}_{prefix}_{timestamp} from Lyrical on, and {prefix}_{counter} before.
_SPLIT_NAMES = (
    re.compile(rf"(?P<counter>\d+)_(?P<prefix>.+){_TIMESTAMP_SUFFIX}(?P<suffix>\.mcap|\.db3)"),
    re.compile(r"(?P<prefix>.*?)(?P<counter>\d+)(?P<suffix>\.mcap|\.db3)"),
)
BAG_SUFFIXES = (".bag", ".bag.active", *_ROS2_SUFFIXES)
SIDECAR_SUFFIX = ".sidecar.mcap"


def get_sidecar_path(bag_file: Path) -> Path:
    """Return the path of the MCAP file that has the channels and records that `bag_file` cannot store."""
    return bag_file.with_name(bag_file.name + SIDECAR_SUFFIX)


def list_bag_files(path: Path) -> list[Path]:
    """Return the splits of a bag directory in recording order, or `[path]` if it is a bag file."""
    if not path.is_dir():
        return [path] if path.name.lower().endswith(BAG_SUFFIXES) else []
    files = [file for file in path.glob("[!.]*") if file.name.lower().endswith(_ROS2_SUFFIXES) and file.is_file()]
    files = [file for file in files if not file.name.endswith(SIDECAR_SUFFIX)]
    # A recorder that is killed while compressing a split leaves both the split and its incomplete .zstd file.
    return sorted((file for file in files if file.with_suffix("") not in files), key=get_natural_sort_key)


class SplitName(NamedTuple):
    prefix: str  # With `suffix`, the part of the name that all splits of one recording share.
    suffix: str = ""
    counter: int | None = None

    @property
    def recording(self) -> tuple[str, str]:
        return self.prefix, self.suffix


def parse_split_name(file_name: str) -> SplitName:
    """Parse a name such as dive_1.mcap.zstd or 1_dive_2026_05_22-10_30_00.mcap. Any other has no counter."""
    file_name = file_name.removesuffix(".zstd")
    for pattern in _SPLIT_NAMES:
        if match := pattern.fullmatch(file_name):
            return SplitName(match["prefix"], match["suffix"], int(match["counter"]))
    return SplitName(file_name)


def find_conflicting_splits(files: list[Path]) -> tuple[Path, Path] | None:
    """Return two of `files` that cannot be splits of one recording: their prefixes differ, or their counters do not."""
    files_by_name: dict[SplitName, Path] = {}
    for file in files:
        name = parse_split_name(file.name)
        if name.recording != parse_split_name(files[0].name).recording:
            return files[0], file
        if name in files_by_name:
            return files_by_name[name], file
        files_by_name[name] = file
    return None


def is_bag(path: Path) -> bool:
    """Return whether `path` is a bag file or a bag directory.

    A directory that also contains photos is a bag only if it has a metadata.yaml, or splits that are named after it.
    """
    files = list_bag_files(path)
    if not files or not path.is_dir() or (path / METADATA_FILE_NAME).is_file():
        return bool(files)
    directory_name = path.resolve().name
    prefix = re.sub(f"{_TIMESTAMP_SUFFIX}$", "", directory_name)
    split_name = re.compile(rf"({re.escape(directory_name)}_\d+|\d+_{re.escape(prefix)}{_TIMESTAMP_SUFFIX})\.")
    return any(split_name.match(file.name) for file in files) or not any(
        map(image_io.is_photo, list_visible_files(path))
    )


def is_bag_only_directory(directory: Path) -> bool:
    """Return whether `directory` contains a ROS 2 bag and no other file."""
    other_paths = (path for path in directory.iterdir() if path.name != METADATA_FILE_NAME)
    return (directory / METADATA_FILE_NAME).exists() and all(path.is_file() and is_bag(path) for path in other_paths)
