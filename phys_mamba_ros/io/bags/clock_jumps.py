"""Detects that a recorder's clock was set back, so that sorting by log time would interleave a camera's frames."""

from collections import deque
from collections.abc import Iterable

_MAX_JUMP_COUNT = 3  # More reversals than this,
_MAX_JUMP_FRACTION = 0.01  # and than this fraction of the messages, mean that a converter wrote them in any order.


def has_backward_clock_jump(log_times_ns: Iterable[int]) -> bool:
    """Return whether one topic's `log_times_ns`, in storage order, step back and continue from the earlier time.

    A single misplaced message is not a jump, and neither is a shuffled topic.
    """
    window = deque[int](maxlen=4)
    message_count = 0
    reversal_count = 0
    has_jump = False
    for time_ns in log_times_ns:
        message_count += 1
        if window and time_ns < window[-1]:
            reversal_count += 1
        window.append(time_ns)
        if len(window) == window.maxlen and window[2] <= window[3] < window[0] <= window[1]:
            has_jump = True
    return has_jump and reversal_count <= max(_MAX_JUMP_COUNT, _MAX_JUMP_FRACTION * message_count)
