"""ONNX graph stages: their file format, their file names and their sessions.

A graph holds no weights, so one serves every checkpoint of a configuration. Its file name is a digest of everything
that determines it, so a stale file is never read.
"""

import hashlib
import json
import os
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..model.checkpoint import Checkpoint
from ..model.config import NetworkConfig
from ..utils.files import write_atomically

SCAN_INPUT_NAMES = ("u", "delta", "A", "B", "C")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
BUNDLED_GRAPH_DIRECTORY = _PACKAGE_DIRECTORY / "weights"
_SOURCE_PATTERNS = (
    "model/*.py",
    "kernels/arrays.py",
    "kernels/correction.py",
    "runtime/pytorch.py",
    "runtime/tracing.py",
)


class GraphStage(NamedTuple):
    """The part of the network between two scans, or the refinement head, which is the last stage."""

    model: bytes
    weights: dict[str, list[int]]  # The shape of each tensor that it takes from the checkpoint.


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Official builds report usage unless told not to.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_onnx_session(
    model: bytes,
    weights: dict[str, NDArray[Any]] | None = None,
    optimized_model_path: Path | None = None,
    threads: int = 1,
) -> Any:
    """Create an ONNX Runtime session. With `optimized_model_path`, save the constant-folded model there.

    Restoration uses `threads=1`, since a second thread pool would contend with Numba's.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # A thread that sleeps between operations wakes too late to help, and one that spins for long is slow on busy cores.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "50")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # For versions that lack the setting above.
    options.log_severity_level = 3
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(value) for value in (weights or {}).values()]
    if values:
        options.add_external_initializers(list(weights or {}), values)
    if optimized_model_path:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(optimized_model_path)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    session.weights = values  # Keeps the buffers alive, since the session may read them in place.
    return session


def get_graph_file_name(config: NetworkConfig, *versions: str) -> str:
    """Return a file name that hashes `config`, the source that defines the graphs, and library `versions`."""
    fields = asdict(config) | {"looks": len(config.looks), "stretched": None, "shared_stretch": None}
    sources = [
        path.read_text("utf-8") for pattern in _SOURCE_PATTERNS for path in sorted(_PACKAGE_DIRECTORY.glob(pattern))
    ]
    return f"graphs-{hashlib.sha256(json.dumps([fields, sources, versions]).encode()).hexdigest()[:16]}.zip"


def write_stages(stages: list[GraphStage], path: Path) -> None:
    """Write `stages` to `path` as a reproducible zip archive."""
    files = {f"{index}.onnx": stage.model for index, stage in enumerate(stages)}
    files["weights.json"] = json.dumps([stage.weights for stage in stages]).encode()
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def read_stages(path: Path, checkpoint: Checkpoint) -> list[GraphStage] | None:
    """Read the stages at `path`. Return None if it is missing or corrupt, or does not match `checkpoint`."""
    try:
        with zipfile.ZipFile(path) as archive:
            weights = json.loads(archive.read("weights.json"))
            stages = [GraphStage(archive.read(f"{index}.onnx"), shapes) for index, shapes in enumerate(weights)]
    except Exception:  # zipfile and zlib have many types for a damaged file.
        return None
    expected_shapes = {name: shape for stage in stages for name, shape in stage.weights.items()}
    actual_shapes = {name: list(value.shape) for name, value in checkpoint.weights.items()}
    return stages if actual_shapes == expected_shapes else None
