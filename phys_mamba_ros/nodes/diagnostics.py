"""Frame rates, drop counts and latency of one camera, as a diagnostic status."""

import time
from collections import Counter, deque
from collections.abc import Callable

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue

from .base_node import BaseNode

_FRAME_TIMEOUT_S = 2.0
_PUBLISH_PERIOD_S = 1.0
_RESTART_WARNING_S = 10.0
_LATENCY_WINDOW = 300  # Frames.


def publish_diagnostics(node: BaseNode, get_statuses: Callable[[], list[DiagnosticStatus]]) -> None:
    """Publish the result of `get_statuses` on /diagnostics at 1 Hz."""
    publisher = node.create_managed_publisher(DiagnosticArray, "/diagnostics", 10)

    def publish_statuses() -> None:
        array = DiagnosticArray(status=get_statuses())
        array.header.stamp = node.get_clock().now().to_msg()
        publisher.publish(array)

    node.create_steady_timer(_PUBLISH_PERIOD_S, publish_statuses)


class FrameStatistics:
    """Statistics of one topic. Rates cover the time since the last status, and totals the time since activation.

    Attributes:
        failure: The model's error, while it is failing.
        warning: Any other problem, while it lasts.
    """

    def __init__(self, node: BaseNode, topic: str) -> None:
        self.name = f"{node.get_name()}: {topic}"
        self.totals = Counter[str]()
        self.failure: str | None = None
        self.warning: str | None = None
        self.last_arrival_time = time.monotonic()
        self._rejection_reason = ""
        self._rejection_time = float("-inf")
        self._latencies_s: deque[float] = deque(maxlen=_LATENCY_WINDOW)
        self._last_status_time = time.monotonic()
        self._last_status_totals = Counter[str]()
        self._node = node

    @property
    def is_timed_out(self) -> bool:
        return time.monotonic() - self.last_arrival_time > _FRAME_TIMEOUT_S

    def record_arrival(self, dropped_count: int, age_s: float = 0) -> None:
        """Count a frame that arrived `age_s` seconds ago, and the `dropped_count` older frames that it replaced."""
        self.last_arrival_time = time.monotonic() - age_s
        self.totals.update({"in": 1 + dropped_count, "dropped": dropped_count})

    def record_publication(self) -> None:
        self._latencies_s.append(time.monotonic() - self.last_arrival_time)
        self.totals["out"] += 1

    def record_rejection(self, reason: str) -> None:
        self._rejection_reason = reason
        self._rejection_time = time.monotonic()
        self.totals["bad"] += 1

    def get_warnings(self) -> list[str]:
        """Get the current problems other than `failure` and a timeout, the most urgent first."""
        has_rejection = self._rejection_time > min(self._last_status_time, time.monotonic() - _PUBLISH_PERIOD_S)
        rejection = f"bad frame: {self._rejection_reason}" if has_rejection else None
        return list(filter(None, [rejection, self.warning, self._node.saved_state.get_revert_warning()]))

    def get_status(self, activity: str, **extra_values: str) -> DiagnosticStatus:
        """Get the status since the last call. Its message is `activity` if its level is OK."""
        now = time.monotonic()
        elapsed_s = max(now - self._last_status_time, 1e-9)
        counts = self.totals - self._last_status_totals
        p50_ms, p99_ms = np.percentile(self._latencies_s or [0], [50, 99]) * 1e3
        level, message = self._get_level_and_message(activity)
        self._last_status_time = now
        self._last_status_totals = self.totals.copy()
        values = {
            "rate_in_hz": f"{counts['in'] / elapsed_s:.1f}",
            "rate_out_hz": f"{counts['out'] / elapsed_s:.1f}",
            "dropped": str(self.totals["dropped"]),
            "bad_frames": str(self.totals["bad"]),
            "restarts": str(self._node.saved_state.restart_count),
            "latency_p50_ms": f"{p50_ms:.1f}",
            "latency_p99_ms": f"{p99_ms:.1f}",
        }
        pairs = [KeyValue(key=key, value=value) for key, value in (values | extra_values).items()]
        device = extra_values.get("device", "")
        return DiagnosticStatus(level=level, name=self.name, message=message, hardware_id=device, values=pairs)

    def _get_level_and_message(self, activity: str) -> tuple[bytes, str]:
        if self.failure:
            return DiagnosticStatus.ERROR, f"passing raw frames through: {self.failure}"
        if self.is_timed_out:
            message = f"no frames for {time.monotonic() - self.last_arrival_time:.0f} s"
            return DiagnosticStatus.WARN, f"{message}; {self.warning}" if self.warning else message
        if warnings := self.get_warnings():
            return DiagnosticStatus.WARN, warnings[0]
        if self._node.saved_state.restart_count and time.monotonic() - self._node.start_time < _RESTART_WARNING_S:
            return DiagnosticStatus.WARN, f"restarted with the last settings; {activity}"
        return DiagnosticStatus.OK, activity
