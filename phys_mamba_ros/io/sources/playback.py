"""Looped playback of a recording at its recorded rate."""

import time
from collections.abc import Callable, Generator, Iterator

from ...utils.errors import PhysMambaError
from . import TimedMessage

_MAX_LAG_S = 0.01  # A longer lag shifts the schedule, because catching up would send a burst.


def loop_messages(
    iter_single_pass: Callable[[], Iterator[TimedMessage]], gap_s: float, source_name: str
) -> Generator[TimedMessage, None, None]:
    """Repeat a recording indefinitely, with increasing timestamps and `gap_s` seconds between passes."""
    timestamp_s = 0.0
    while True:
        offset_s = None
        for message in iter_single_pass():
            offset_s = timestamp_s + gap_s - message.timestamp_s if offset_s is None else offset_s
            timestamp_s = message.timestamp_s + offset_s
            yield message._replace(timestamp_s=timestamp_s)
        if offset_s is None:
            raise PhysMambaError(f"{source_name}: contains no frames")


class PlaybackSchedule:
    """Maps message timestamps to the monotonic clock, starting at the first call of `get_delay`."""

    def __init__(self) -> None:
        self.is_started = False
        self._origin = 0.0  # The monotonic time of timestamp 0.

    def get_delay(self, message: TimedMessage) -> float:
        """Return the seconds until `message` is due."""
        now = time.monotonic()
        if not self.is_started or self._origin + message.timestamp_s < now - _MAX_LAG_S:
            self.is_started = True
            self._origin = now - message.timestamp_s
        return self._origin + message.timestamp_s - now
