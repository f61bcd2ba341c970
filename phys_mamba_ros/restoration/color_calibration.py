"""Colour calibration matrices and their YAML file format."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..model import checkpoint
from ..utils.errors import PhysMambaError
from ..utils.files import require_path, write_atomically
from ..utils.text import parse_yaml

log = logging.getLogger(__name__)

CALIBRATION_FORMAT_VERSION = 1
_FORMAT_KEY = "phys_mamba_calibration"
_CHANNEL_NAMES = ("red", "green", "blue")
_MAX_FILE_BYTES = 1 << 16
_MAX_COEFFICIENT = 100
_HEADER_COMMENT = "# Each row computes one channel from the look's red, green and blue (0 to 1), plus an offset."


def hash_checkpoints(weights: Mapping[str, Path]) -> str:
    """Return the fingerprint of the checkpoint files in `weights`, which maps each look to its file."""
    content = b"".join(path.expanduser().read_bytes() for path in dict.fromkeys(weights.values()))
    return f"sha256-{hashlib.sha256(content).hexdigest()[:12]}"


def _parse_matrix(rows: Any, location: str) -> NDArray[np.float32]:
    for channel in _CHANNEL_NAMES:
        row = rows.get(channel) if isinstance(rows, dict) else None
        is_numeric = isinstance(row, list) and len(row) == 4 and all(type(value) in (int, float) for value in row)
        if not is_numeric or not all(abs(value) <= _MAX_COEFFICIENT for value in row or ()):
            raise PhysMambaError(f"{location}: {channel} must be four numbers, such as [1.1, 0, 0, 0], not {row!r:.60}")
    return np.array([rows[channel] for channel in _CHANNEL_NAMES], np.float32)


@dataclass(frozen=True)
class Calibration:
    """A colour matrix for each look.

    Args:
        matrices: For each look, a (3, 4) matrix from restored (R, G, B, 1) to the true colour, from 0 to 1.
        weights: The fingerprint of the checkpoints that the matrices were fitted with, or empty for any checkpoints.

    Example:
        >>> calibrate(restorer, rgb).calibration.write("dive.yaml")
        >>> calibrated = Restorer(calibration="dive.yaml")
    """

    matrices: Mapping[str, NDArray[np.float32]]
    weights: str

    @classmethod
    def read(cls, path: str | Path) -> "Calibration":
        """Read a calibration file.

        Raises:
            PhysMambaError: `path` is missing, malformed or in a newer format.
        """
        path = require_path(Path(path).expanduser())
        is_small = path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES
        content = parse_yaml(path.read_bytes(), path) if is_small else None
        if not isinstance(content, dict) or _FORMAT_KEY not in content:
            raise PhysMambaError(f"{path}: not a colour calibration; `phys-mamba calibrate` writes one")
        if str(content[_FORMAT_KEY]) != str(CALIBRATION_FORMAT_VERSION):
            raise PhysMambaError(
                f"{path}: format {content[_FORMAT_KEY]!r:.20} needs a newer release; "
                f"this one reads {CALIBRATION_FORMAT_VERSION}"
            )
        looks = content.get("looks")
        if not isinstance(looks, dict) or not looks:
            raise PhysMambaError(f"{path}: `looks` must give a matrix for at least one look")
        matrices = {str(look): _parse_matrix(rows, f"{path}: {look}") for look, rows in looks.items()}
        return cls(matrices, str(content.get("weights") or ""))

    def write(self, path: str | Path) -> None:
        """Write the calibration to `path` as YAML, replacing any existing file atomically."""
        lines = [_HEADER_COMMENT, f"{_FORMAT_KEY}: {CALIBRATION_FORMAT_VERSION}", f"weights: {self.weights}", "looks:"]
        for look, matrix in self.matrices.items():
            lines.append(f"  {look!r}:" if not look.isalpha() else f"  {look}:")
            for channel, row in zip(_CHANNEL_NAMES, matrix, strict=True):
                lines.append(f"    {channel}: [{', '.join(f'{value:.4f}' for value in row)}]")
        with write_atomically(Path(path).expanduser()) as temporary_path:
            temporary_path.write_text("\n".join(lines) + "\n", "utf-8")

    def get_residual_matrix(self, look: str) -> NDArray[np.float32] | None:
        """Return the look's matrix minus the identity, for `Correction.compose_color_matrix`, or None."""
        return self.matrices[look] - np.eye(3, 4, dtype=np.float32) if look in self.matrices else None


def _iter_checkpoint_sets() -> Iterator[Mapping[str, Path]]:
    """Yield each set of packaged checkpoints that `calibrate` may have run with: a whole release, or one file."""
    for release in (checkpoint.BUNDLED_CHECKPOINTS, *checkpoint.RELEASED_CHECKPOINTS.values()):
        yield release
        for path in dict.fromkeys(release.values()):
            yield {look: path for look in release if release[look] == path}


def _select_checkpoints(calibration: Calibration, weights: Mapping[str, Path]) -> dict[str, Path]:
    """Return `weights`, with each shipped checkpoint replaced by the packaged one that `calibration` was fitted to."""
    selected = dict(weights)
    if not calibration.weights or calibration.weights == hash_checkpoints(weights):
        return selected
    candidates = (paths for paths in _iter_checkpoint_sets() if hash_checkpoints(paths) == calibration.weights)
    fitted_paths = next(candidates, {})
    shipped_paths = {path.resolve() for path in checkpoint.BUNDLED_CHECKPOINTS.values()}
    for look in weights.keys() & calibration.matrices.keys():
        path = weights[look].expanduser().resolve()
        if look in fitted_paths and path.read_bytes() == fitted_paths[look].read_bytes():
            continue
        if look not in fitted_paths or path not in shipped_paths:
            raise PhysMambaError(
                f"the calibration was made with other weights ({calibration.weights!r:.40}) than these "
                f"({hash_checkpoints(weights)!r}), so its colours would be wrong; give --weights the checkpoint that "
                "it was made with, or run `phys-mamba calibrate` again with these"
            )
        selected[look] = fitted_paths[look]
    replacements = sorted({selected[look].name for look in weights if selected[look] != weights[look]})
    if replacements:
        log.warning(
            "using %s, which the calibration was made with; "
            "to use the current weights, run `phys-mamba calibrate` again",
            " and ".join(replacements),
        )
    return selected


def load_calibration(
    source: str | Path | Calibration | None, weights: Mapping[str, Path]
) -> tuple[Calibration | None, dict[str, Path]]:
    """Load a calibration, and select the checkpoints that it is valid for.

    Args:
        source: A calibration, its file, or None.
        weights: The requested checkpoint of each look.

    Returns:
        The calibration or None, and the checkpoint to use for each look. That is the requested one, unless it is
        shipped and the calibration was made with an earlier release's.

    Raises:
        PhysMambaError: The file is invalid, or the calibration was made with any other weights.
    """
    if not source:
        return None, dict(weights)
    calibration = source if isinstance(source, Calibration) else Calibration.read(source)
    selected = _select_checkpoints(calibration, weights)
    if missing := [look for look in weights if look not in calibration.matrices]:
        log.warning("the calibration has no matrix for the %s look, which stays uncalibrated", missing[0])
    return calibration, selected
