"""The restore node's live locks, kept in files so that a respawned node gives the same colours."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ..restoration.lock import convert_lock_arrays
from ..restoration.lock_file import LockFile, read_lock_file, write_lock_file
from ..restoration.locked_correction import LockedCorrection
from ..restoration.stream import Stream
from ..utils.errors import PhysMambaError, format_error

log = logging.getLogger(__name__)


class SavedLocks:
    """Mirrors the `live_lock` of each of `streams` in `directory`. Without a directory, nothing is saved."""

    def __init__(self, directory: Path | None, streams: Sequence[Stream]) -> None:
        self._paths = {stream: directory / f"{index}.lock" for index, stream in enumerate(streams) if directory}
        self._saved_locks: dict[Stream, LockedCorrection | None] = {}

    def load_locks(self) -> None:
        """Give each locked stream the lock that an earlier process fitted to its look."""
        for stream, path in self._paths.items():
            if stream.locked and path.exists():
                content = read_lock_file(path)
                pipeline = stream.restorer.pipeline
                if content.look == pipeline.look:
                    stream.live_lock = convert_lock_arrays(content.lock, pipeline.runtime.to_device)
                    self._saved_locks[stream] = stream.live_lock
        self.save_locks()

    def save_locks(self) -> None:
        """Write each new lock, and delete each released one. This does no I/O if none has changed."""
        for stream, path in self._paths.items():
            lock = stream.live_lock
            if stream in self._saved_locks and lock is self._saved_locks[stream]:
                continue
            self._saved_locks[stream] = lock
            try:
                path.unlink(missing_ok=True)
                if lock:
                    _write_lock(path, stream, lock)
            except (OSError, PhysMambaError) as error:
                log.warning("cannot save the lock, so a restart would fit a new one: %s", format_error(error))

    def delete_locks(self) -> None:
        for path in self._paths.values():
            path.unlink(missing_ok=True)


def _write_lock(path: Path, stream: Stream, lock: LockedCorrection) -> None:
    pipeline = stream.restorer.pipeline
    host_lock = convert_lock_arrays(lock, lambda array: pipeline.runtime.to_host(array)[0])
    write_lock_file(path, LockFile(host_lock, pipeline.look, calibration_matrix=None))
