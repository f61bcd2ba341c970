"""Weights files: safetensors, with the configuration and a format version in the metadata."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialize_tensors

from ..utils.errors import PhysMambaError, format_error
from ..utils.files import write_atomically
from .config import NetworkConfig

if TYPE_CHECKING:
    from .network import PhysMamba

CHECKPOINT_FORMAT_VERSION = 5
# For each supported format version, the values of the fields that it lacks, where those differ
# from the defaults.
_IMPLIED_FIELDS: dict[str, dict[str, Any]] = {
    "1": {"masking": False, "stretched": (), "levels": False},
    "2": {"masking": False, "stretched": ()},
    "3": {"masking": False},
    "4": {},
    "5": {},
}
_WEIGHTS_DIRECTORY = Path(__file__).parent.parent / "weights"
# The shipped file for each look. The first is the default.
BUNDLED_CHECKPOINTS = {
    "clear": _WEIGHTS_DIRECTORY / "clear.safetensors",
    "natural": _WEIGHTS_DIRECTORY / "lite.safetensors",
    "vivid": _WEIGHTS_DIRECTORY / "lite.safetensors",
}
# The checkpoints that earlier releases shipped. Users' calibrations depend on their exact bytes, so never modify them.
RELEASED_CHECKPOINTS = {
    "0.6.0": {
        "clear": _WEIGHTS_DIRECTORY / "clear-0.6.0.safetensors",
        "natural": _WEIGHTS_DIRECTORY / "lite-0.6.0.safetensors",
        "vivid": _WEIGHTS_DIRECTORY / "lite-0.6.0.safetensors",
    },
}


def list_packaged_checkpoints() -> list[Path]:
    """Return every checkpoint file in the package: the current ones, then those of earlier releases."""
    checkpoint_sets = BUNDLED_CHECKPOINTS, *RELEASED_CHECKPOINTS.values()
    return list(dict.fromkeys(path for checkpoint_set in checkpoint_sets for path in checkpoint_set.values()))


def resolve_look(look: str | None, looks: tuple[str, ...]) -> str:
    """Return `look`, or the first of `looks` if it is empty. Raise PhysMambaError if it is not in `looks`."""
    if look and look not in looks:
        raise PhysMambaError(f"look {look!r} is not one of {', '.join(looks)}")
    return look or looks[0]


def get_bundled_checkpoint_path(look: str | None = None) -> Path:
    """Return the path of the shipped checkpoint for `look`, or for the default look."""
    return BUNDLED_CHECKPOINTS[resolve_look(look, tuple(BUNDLED_CHECKPOINTS))]


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file. Only `build_network` needs PyTorch."""

    path: Path
    config: NetworkConfig
    weights: dict[str, NDArray[np.float32]]

    def build_network(self) -> "PhysMamba":
        """Build an FP32 network on the CPU, with these weights."""
        import torch

        from .network import PhysMamba

        try:
            with torch.random.fork_rng(devices=[]):  # Preserves the caller's random state.
                network = PhysMamba(self.config)
            network.load_state_dict({name: torch.from_numpy(value) for name, value in self.weights.items()})
        except (TypeError, ValueError, RuntimeError) as error:
            raise _build_mismatch_error(self.path, error) from error
        return network.eval()


def _build_mismatch_error(path: Path, error: Exception) -> PhysMambaError:
    return PhysMambaError(f"weights {path}: tensors and configuration disagree ({format_error(error):.200})")


def save_checkpoint(network: "PhysMamba", path: Path) -> None:
    """Write the network. Matrices are stored in FP16; `A_log`, `D` and other vectors stay FP32."""
    tensors = {
        name: (value.half() if value.ndim > 1 and not name.endswith("A_log") else value).cpu().contiguous().numpy()
        for name, value in network.state_dict().items()
    }
    metadata = {"phys_mamba_format": str(CHECKPOINT_FORMAT_VERSION), "config": json.dumps(asdict(network.config))}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_tensors(tensors, metadata))


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read and validate a checkpoint of any released format.

    Raises:
        PhysMambaError: `path` is missing, corrupt or in a newer format.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise PhysMambaError(f"weights {path}: no such file")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get("phys_mamba_format")
            if version is None:
                raise PhysMambaError(f"weights {path}: not a Phys-Mamba checkpoint")
            weights = {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError) as error:
        raise PhysMambaError(f"weights {path}: not a whole safetensors file ({format_error(error)})") from error
    if version not in _IMPLIED_FIELDS:
        raise PhysMambaError(
            f"weights {path}: format {version} needs a newer release; this one reads up to {CHECKPOINT_FORMAT_VERSION}"
        )
    try:
        fields = _IMPLIED_FIELDS[version] | json.loads(metadata["config"])
        fields.pop("keep_grey", None)  # In format 3, a rule with no weights of its own.
        config = NetworkConfig(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})  # type: ignore[arg-type]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _build_mismatch_error(path, error) from error
    if not all(np.isfinite(value).all() for value in weights.values()):
        raise PhysMambaError(f"weights {path}: some values are not finite")
    return Checkpoint(path, config, weights)


def load_network(path: str | Path) -> "PhysMamba":
    """Read a weights file into an FP32 network on the CPU."""
    return read_checkpoint(path).build_network()
