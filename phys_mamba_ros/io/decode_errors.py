"""A log of the messages and frames that could not be decoded, with one line for each topic and cause."""

import logging
import re

from ..utils.errors import PhysMambaError

log = logging.getLogger(__name__)


class DecodeErrorLog:
    """Collects errors with `add_error`, and logs them with `log_errors`. Its length is the number of bad messages."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], tuple[str, set[int]]] = {}

    def __len__(self) -> int:
        return sum(len(times_ns) for _, times_ns in self._entries.values())

    def add_error(self, topic: str, time_ns: int, error: PhysMambaError) -> None:
        """A message that is added twice counts once. Causes that differ only in their numbers share a line."""
        line = f"{topic} at {time_ns / 1e9:.3f} s: {error}"
        key = topic, re.sub(r"\d+", "", str(error))
        _, times_ns = self._entries.setdefault(key, (line, set()))
        times_ns.add(time_ns)

    def log_errors(self) -> None:
        for line, times_ns in self._entries.values():
            suffix = (
                f" (and {len(times_ns) - 1} more, the last at {max(times_ns) / 1e9:.3f} s)" if len(times_ns) > 1 else ""
            )
            log.warning("%s%s", line, suffix)
