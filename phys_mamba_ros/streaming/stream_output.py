"""The interface of a live output, and a base class that writes in its own thread."""

import threading
import time
from fractions import Fraction
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..io.image.image_io import Pixels
from ..restoration.estimate import Estimate
from ..utils.errors import format_error
from ..utils.queues import LatestValueQueue
from ..utils.throttling import WarningThrottle

FrameType = TypeVar("FrameType")
POLL_TIMEOUT_S = 0.1
_CLOSE_TIMEOUT_S = 3.0  # The longest that a blocked write can delay shutdown.
_STALL_TIMEOUT_S = 3.0


class LiveFrame(NamedTuple):
    raw: Pixels
    output: Pixels  # The restored pixels, or `raw` while restoration is disabled or failing.
    arrival_time: float  # On the monotonic clock.
    estimate: Estimate | None = None  # Set for a restored frame.
    failure: str | None = None  # The error message, if the model failed on this frame.
    pixel_aspect_ratio: Fraction = Fraction(1)  # A pixel's width divided by its height.


class StreamOutput(Protocol):
    def send_frame(self, frame: LiveFrame) -> None:
        """Accept a frame without blocking."""

    def close(self) -> None: ...


class ThreadedOutput(Generic[FrameType]):
    """Writes the latest frame in its own thread. After an error, it warns and reopens after `retry_delay_s`.

    While `is_enabled` is False, it discards frames and holds no file or socket open.
    """

    retry_delay_s = 1.0

    def __init__(self, name: str, is_enabled: bool = True) -> None:
        self.name = name
        self.is_enabled = is_enabled
        self._error: str | None = None
        self._retry_time = float("-inf")
        self._last_poll_time = time.monotonic()
        self._queue = LatestValueQueue[FrameType]()
        self._closed = threading.Event()
        self._warn_throttled = WarningThrottle()
        self._thread = threading.Thread(target=self._write_frames, name=name, daemon=True)
        self._thread.start()

    def write_frame(self, frame: FrameType) -> None:
        raise NotImplementedError

    def release_resources(self) -> None:
        """Close whatever `write_frame` opened, if anything."""
        raise NotImplementedError

    def send_frame(self, frame: FrameType) -> None:
        self._queue.put_item(frame)

    def dequeue_frame(self) -> FrameType | None:
        """Return the next frame, or None after `POLL_TIMEOUT_S`. The thread calls it even while it cannot write."""
        return self._queue.take_item(POLL_TIMEOUT_S)

    def is_frame_enabled(self, frame: FrameType) -> bool:
        """Return whether to write a frame that has just been taken."""
        return self.is_enabled

    def get_error(self) -> str | None:
        """Return the reason that frames are not being written, or None."""
        if time.monotonic() - self._last_poll_time > _STALL_TIMEOUT_S:
            return f"{self.name}: a write has taken over {_STALL_TIMEOUT_S:g} s"
        return self._error

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _write_frames(self) -> None:
        while (frame := self.dequeue_frame()) or not self._closed.is_set():
            self._last_poll_time = time.monotonic()
            if not (self.is_frame_enabled(frame) if frame else self.is_enabled):
                self._try_release_resources()
                self._error = None
                self._retry_time = float("-inf")
            elif frame and time.monotonic() >= self._retry_time:
                self._try_write_frame(frame)
        self._try_release_resources()

    def _try_write_frame(self, frame: FrameType) -> None:
        try:
            self.write_frame(frame)
            self._error = None
        except Exception as error:
            self._error = f"{self.name}: {_format_cause(error)} (retrying)"
            self._warn_throttled(self._error)
            self._try_release_resources()
            self._retry_time = time.monotonic() + self.retry_delay_s

    def _try_release_resources(self) -> None:
        try:
            self.release_resources()
        except Exception as error:
            if not self._error:
                self._warn_throttled(f"{self.name}: {_format_cause(error)}")


def _format_cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or format_error(error)
