"""Limits the rate of warnings that would repeat on every frame."""

import logging
import time

log = logging.getLogger(__name__)

_REPEAT_INTERVAL_S = 5.0
_MAX_MESSAGES = 50  # Distinct warnings per interval.


class WarningThrottle:
    """Call it to log a warning, unless the same one was logged in the last few seconds."""

    def __init__(self) -> None:
        self._log_times: dict[str, float] = {}

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        recent = {
            text: logged_at for text, logged_at in self._log_times.items() if now - logged_at < _REPEAT_INTERVAL_S
        }
        if message not in recent and len(recent) < _MAX_MESSAGES:
            self._log_times = recent | {message: now}  # A new dict, so that any thread may call this.
            log.warning("%s", message)
