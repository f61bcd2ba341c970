"""The lock file: safetensors, with the format version, the look and the calibration matrix in its metadata."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialize_tensors

from ..kernels.correction import COEFFICIENT_COUNT
from ..utils.errors import PhysMambaError, format_error
from ..utils.files import require_path, write_atomically
from .locked_correction import FEATURE_COUNT, FeatureExtractor, LockedCorrection
from .range_compensation import REGRESSION_SUM_COUNT

LOCK_FORMAT_VERSION = 1
_METADATA_KEY = "phys_mamba_lock"  # The only key, since safetensors writes several in a random order.
_MAX_FILE_BYTES = 16 << 20


class LockFile(NamedTuple):
    """The contents of a lock file. A lock does not run the network, so it is independent of the weights.

    Attributes:
        lock: The lock, in host memory.
        look: The look that it was fitted to.
        calibration_matrix: The rows of the calibration matrix that it includes, or None.
    """

    lock: LockedCorrection
    look: str
    calibration_matrix: list[list[float]] | None


def write_lock_file(path: Path, content: LockFile) -> None:
    """Write `content` to `path` atomically. Equal locks give equal bytes."""
    fields = content.lock._asdict()
    fields |= fields.pop("extractor")._asdict()
    tensors = {name: np.ascontiguousarray(array, np.float32) for name, array in fields.items() if array is not None}
    header = {"format": LOCK_FORMAT_VERSION, "look": content.look, "calibration": content.calibration_matrix}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_tensors(tensors, {_METADATA_KEY: json.dumps(header)}))


def _build_lock(tensors: dict[str, np.ndarray]) -> LockedCorrection:
    """Raise KeyError, TypeError or ValueError if a tensor is missing or invalid."""
    side = len(tensors["cell_weights"])
    expected_shapes = {
        "flat_field": (3, side, side),
        "cell_weights": (side, side),
        "blur_matrices": (3, side, side),
        "feature_limits": (2, FEATURE_COUNT, 1, 1),
        "coefficients": (COEFFICIENT_COUNT, 1 + FEATURE_COUNT),
        "regression_sums": (REGRESSION_SUM_COUNT, 1, 1),
    }
    for name, array in tensors.items():
        if array.shape != expected_shapes[name]:
            raise ValueError(f"{name} has shape {array.shape}; expected {expected_shapes[name]}")
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite float32 values")
    extractor = FeatureExtractor._make(tensors[name] for name in FeatureExtractor._fields)
    return LockedCorrection(
        extractor, tensors["feature_limits"], tensors["coefficients"], tensors.get("regression_sums")
    )


def read_lock_file(path: Path) -> LockFile:
    """Read and validate a lock file.

    Raises:
        PhysMambaError: `path` is missing, corrupt or in a newer format.
    """
    message = f"lock_file {path}: not a valid lock file; `phys-mamba lock` writes one"
    if not require_path(path).is_file() or path.stat().st_size > _MAX_FILE_BYTES:
        raise PhysMambaError(message)
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format"] == LOCK_FORMAT_VERSION:
            return LockFile(_build_lock(tensors), str(header["look"]), header["calibration"])
    except KeyError as error:
        raise PhysMambaError(f"{message} (missing or unknown entry {error!s:.60})") from error
    except (SafetensorError, OSError, TypeError, ValueError) as error:
        raise PhysMambaError(f"{message} ({format_error(error):.200})") from error
    raise PhysMambaError(
        f"lock_file {path}: format {header['format']!r:.20} needs a newer release; this one reads {LOCK_FORMAT_VERSION}"
    )
