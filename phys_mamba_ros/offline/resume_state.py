"""Records which outputs of a directory job exist and what they were made from, so that the job can resume.

Each output has an empty marker file, named `<output key>-<fingerprint>-<input checksum>`. The key is a digest of the
output's relative path and contents, and the fingerprint is a digest of the settings and the input's file status.
A marker is created before its output is renamed into place, so a kill at any moment leaves a valid state. Shards need
no lock, even on a network file system.
"""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..utils.files import list_visible_files

STATE_DIRECTORY_NAME = ".phys-mamba-resume"
_DIGEST_SIZE = 20  # Hexadecimal digits.


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_SIZE]


def describe_files(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of a file, or of each file in a directory tree."""
    files = list_visible_files(path) if path.is_dir() else [path]
    statuses = [(file.name, file.stat()) for file in files if file.exists()]
    return [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]


def _serialize_setting(value: object) -> str:
    """Identify a file, such as a mask or a checkpoint, by its contents and not by its location."""
    return _compute_digest(value.expanduser().read_bytes()) if isinstance(value, Path) else str(value)


def compute_input_checksum(path: Path) -> str:
    """Identify a photo by its contents, since cameras reuse file names."""
    contents = path.read_bytes()
    return f"{len(contents):x}{zlib.crc32(contents):08x}"


class Marker(NamedTuple):
    """The record of one output."""

    path: Path
    fingerprint: str
    input_checksum: str


class ResumeState:
    """The markers in `output_directory`, for a job with these `settings`. Threads may share an instance."""

    def __init__(self, output_directory: Path, settings: Mapping[str, object]) -> None:
        self._output_directory = output_directory
        self._marker_directory = output_directory / STATE_DIRECTORY_NAME
        serialized_settings = json.dumps(settings, sort_keys=True, default=_serialize_setting)
        self._settings_digest = _compute_digest(serialized_settings.encode())
        self._markers_by_key: defaultdict[str, list[Marker]] = defaultdict(list)
        for path in self._marker_directory.glob("*-*-*"):
            key, fingerprint, input_checksum = path.name.split("-", 2)
            self._markers_by_key[key].append(Marker(path, fingerprint, input_checksum))

    def compute_fingerprint(self, input_path: Path) -> str:
        """Return a digest of the settings and of the input file's name, size and modification time."""
        return _compute_digest(json.dumps([self._settings_digest, describe_files(input_path)]).encode())

    def _compute_key(self, output_path: Path, contents: bytes) -> str:
        relative_path = output_path.relative_to(self._output_directory).as_posix()
        checksum = zlib.crc32(contents)  # SHA-256 of a 16-bit TIFF would take longer than restoring it.
        return _compute_digest(json.dumps([relative_path, len(contents), checksum]).encode())

    def find_markers(self, output_path: Path) -> list[Marker]:
        """Return an output's markers. There are none if it is missing, foreign or was modified."""
        if not self._markers_by_key or not output_path.is_file():
            return []
        return self._markers_by_key.get(self._compute_key(output_path, output_path.read_bytes()), [])

    def add_marker(self, output_path: Path, contents: bytes, fingerprint: str, input_checksum: str) -> None:
        """Record `contents`, which are about to be written to `output_path`."""
        self._marker_directory.mkdir(parents=True, exist_ok=True)
        (self._marker_directory / f"{self._compute_key(output_path, contents)}-{fingerprint}-{input_checksum}").touch()
