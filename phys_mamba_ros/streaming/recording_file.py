"""A video file that never replaces another, and stays playable after a power cut."""

import itertools
import logging
import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import av

from ..utils.errors import PhysMambaError

log = logging.getLogger(__name__)

_SYNC_INTERVAL_S = 0.25  # The muxer buffers the same duration.
_FRAGMENTED_MP4 = {"movflags": "empty_moov+default_base_moof", "frag_duration": "250000"}
# For each suffix, the muxer options that make the file playable without a trailing index.
CONTAINER_OPTIONS = {".mkv": {"cluster_time_limit": "250"}, ".mp4": _FRAGMENTED_MP4, ".mov": _FRAGMENTED_MP4, ".ts": {}}


class RecordingFile:
    """Creates the first of dive.mkv, dive-2.mkv and so on that does not exist, and keeps it synced to the disk.

    Add one stream to `muxer` before `mux_packets`. `close` deletes the file if it is empty.
    """

    def __init__(self, requested_path: Path) -> None:
        self._requested_path = requested_path
        self._has_started = False
        requested_path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            self.path = requested_path.with_stem(f"{requested_path.stem}-{number}") if number > 1 else requested_path
            with suppress(FileExistsError):
                self._handle = self.path.open("xb")
                break
        options = CONTAINER_OPTIONS[self.path.suffix.lower()] | {"flush_packets": "1"}
        self.muxer: Any = av.open(f"file:{self.path}", "w", container_options=options)
        self._closed = threading.Event()
        self._sync_thread = threading.Thread(target=self._sync_periodically, daemon=True)  # A slow fsync drops nothing.
        self._sync_thread.start()

    def mux_packets(self, packets: Iterable[Any]) -> None:
        for packet in packets:
            packet.stream = self.muxer.streams[0]
            self.muxer.mux(packet)
        if not self._has_started:
            self._has_started = True
            reason = f", because {self._requested_path.name} already exists"
            log.info("recording to %s%s", self.path, reason if self.path != self._requested_path else "")

    def close(self) -> None:
        try:
            self.muxer.close()
        finally:
            self._closed.set()
            self._sync_thread.join()
            with self._handle:
                is_empty = not os.fstat(self._handle.fileno()).st_size
            if is_empty:
                self.path.unlink(missing_ok=True)

    def _sync_periodically(self) -> None:
        with suppress(OSError), ExitStack() as stack:  # Not every file system can sync a directory.
            directory_descriptor = os.open(self.path.parent, os.O_RDONLY)
            stack.callback(os.close, directory_descriptor)
            os.fsync(directory_descriptor)
        is_closed = False
        while not is_closed:
            is_closed = self._closed.wait(_SYNC_INTERVAL_S)
            with suppress(OSError):  # The writer gets the same error, and reports it.
                os.fsync(self._handle.fileno())


def check_writable(path: Path) -> None:
    """Create the directory of `path`. Raises PhysMambaError if no file can be created in it."""
    try:
        RecordingFile(path.absolute()).close()
    except OSError as error:
        raise PhysMambaError(f"{path}: cannot be written ({error.strerror})") from error
