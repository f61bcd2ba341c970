"""Loads a network's ONNX graphs from the package or the user's cache, or traces and caches them."""

import os
from contextlib import suppress
from pathlib import Path

from ..model.checkpoint import Checkpoint
from .graphs import (
    BUNDLED_GRAPH_DIRECTORY,
    GraphStage,
    get_graph_file_name,
    import_onnxruntime,
    read_stages,
    write_stages,
)

_MAX_CACHED_FILE_COUNT = 8  # The least recently used files are deleted first.


def load_stages(checkpoint: Checkpoint) -> list[GraphStage]:
    """Return the stages of the checkpoint's network. Import PyTorch only if they are neither shipped nor cached."""
    if stages := read_stages(BUNDLED_GRAPH_DIRECTORY / get_graph_file_name(checkpoint.config), checkpoint):
        return stages
    from importlib.metadata import version

    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "phys_mamba_ros")
    path = cache_directory / get_graph_file_name(checkpoint.config, version("torch"), import_onnxruntime().__version__)
    if stages := read_stages(path, checkpoint):
        with suppress(OSError):
            path.touch()
        return stages
    from .tracing import trace_stages

    stages = trace_stages(checkpoint.build_network())
    with suppress(OSError):
        write_stages(stages, path)
        for stale_path in sorted(cache_directory.glob("*.zip"), key=os.path.getmtime)[:-_MAX_CACHED_FILE_COUNT]:
            stale_path.unlink()
    return stages
