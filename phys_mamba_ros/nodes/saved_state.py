"""The operator's changes to a node, kept in a file so that they survive a respawn."""

import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from ..utils.errors import format_error
from .parameters import LAUNCH_ENV_VAR

log = logging.getLogger(__name__)

_STABLE_UPTIME_S = 30.0  # A respawned process that exits sooner counts as a failed restart.
_MAX_FAILED_RESTARTS = 3  # Consecutive ones. After that many, each restart reverts one parameter.


def get_launch_directory() -> Path | None:
    """Get the temporary directory of the launch file that started this process, or None if there is none."""
    directory = os.environ.get(LAUNCH_ENV_VAR, "")
    return Path(directory) if os.path.isdir(directory) else None


class SavedState:
    """JSON values in the launch's temporary directory. Without one of our launch files, nothing is saved.

    A saved parameter may be what crashes the node. While restarts keep failing, parameters therefore revert to their
    launch values, the most recently changed first.

    Attributes:
        directory: The launch's temporary directory, or None.
        values: The values that this process or an earlier one saved.
        restart_count: How many processes ran this node before this one, in this launch.
    """

    def __init__(self, node_name: str) -> None:
        self.directory = get_launch_directory()
        self._path = self.directory / f"{node_name}.json" if self.directory else None
        self.values: dict[str, Any] = {"parameters": {}, "reverted_names": [], "failed_restart_count": 0}
        if self._path and self._path.exists():
            self.values |= json.loads(self._path.read_bytes())
        self.restart_count: int = self.values.get("start_count", 0)
        if self.restart_count:
            log.warning("restart %d: resuming with the last settings", self.restart_count)
            if self.values["failed_restart_count"] >= _MAX_FAILED_RESTARTS:
                self._revert_last_parameter()
            self.values["failed_restart_count"] += 1  # Until `record_uptime` resets it.
        self.save_value("start_count", self.restart_count + 1)

    def _revert_last_parameter(self) -> None:
        if self.values["parameters"]:
            name, value = self.values["parameters"].popitem()
            self.values["reverted_names"].append(name)
            failure_count = self.values["failed_restart_count"]
            log.error("%d restarts have failed, so %s reverts from %r to its launch value", failure_count, name, value)

    def record_uptime(self, start_time: float) -> None:
        """Count this restart as successful if `start_time`, by `time.monotonic`, is long enough ago."""
        if self.values["failed_restart_count"] and time.monotonic() - start_time > _STABLE_UPTIME_S:
            self.save_value("failed_restart_count", 0)

    def get_revert_warning(self) -> str | None:
        """Get a message that names the reverted parameters, or None if each has been changed since."""
        names = ", ".join(self.values["reverted_names"])
        return f"reverted to the launch value after repeated crashes: {names}" if names else None

    def save_parameters(self, changes: dict[str, Any]) -> None:
        """Save `changes` as the most recently changed parameters."""
        unchanged = {name: value for name, value in self.values["parameters"].items() if name not in changes}
        self.values["reverted_names"] = [name for name in self.values["reverted_names"] if name not in changes]
        self.save_value("parameters", unchanged | changes)

    def save_value(self, key: str, value: Any) -> None:
        self.values[key] = value
        if not self._path:
            return
        # The file need not survive a power cut, so it is not synchronised: that would delay frames.
        temporary_path = self._path.with_suffix(".tmp")
        try:
            temporary_path.write_text(json.dumps(self.values), "utf-8")
            temporary_path.replace(self._path)
        except OSError as error:
            log.warning("cannot save %s, so a restart would not keep it: %s", key, format_error(error))
