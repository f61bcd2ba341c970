"""Writes the MCAP sidecar of a ROS bag, for the channels and records that the bag's own format cannot store."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from .mcap_writer import McapWriter


class SidecarWriter:
    """Creates the file at `path` when `mcap_writer` is first used, so that most bags have no sidecar."""

    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        self._path = path
        self._exit_stack = exit_stack

    @cached_property
    def mcap_writer(self) -> McapWriter:
        writer = McapWriter(self._exit_stack.enter_context(self._path.open("wb")), profile="", compression="zstd")
        self._exit_stack.callback(writer.finish_file, self._path.name, {}, embed_metadata=False)
        return writer


@contextmanager
def open_sidecar_writer(path: Path) -> Iterator[SidecarWriter]:
    """Yield a writer whose file, if it has one, is finished when the block exits."""
    with ExitStack() as exit_stack:
        yield SidecarWriter(path, exit_stack)
