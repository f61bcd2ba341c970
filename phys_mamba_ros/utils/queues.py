"""Thread-safe queues that drop frames to bound the latency of a slow consumer."""

import threading
import time
from collections import deque
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")


class LatestValueQueue(Generic[Item]):
    """Holds one item. A new item replaces an unread one, which increments `dropped_count`."""

    def __init__(self) -> None:
        self.dropped_count = 0
        self._item: Item | None = None
        self._condition = threading.Condition()

    def put_item(self, item: Item) -> None:
        with self._condition:
            if self._item is not None:
                self.dropped_count += 1
            self._item = item
            self._condition.notify()

    def take_item(self, timeout_s: float) -> Item | None:
        """Remove and return the item, or return None after `timeout_s` seconds."""
        with self._condition:
            self._condition.wait_for(lambda: self._item is not None, timeout_s)
            item = self._item
            self._item = None
        return item


class EncodedFrame(NamedTuple):
    arrival_ns: int  # Nanoseconds since the epoch.
    data: Any
    is_keyframe: bool  # A decoder can start here.
    codec: str = ""  # libavcodec's name for it, unless a demuxer provides the decoder.
    completion_time: int = 0  # When its last packet left the reorder buffer, if that is later than `arrival_ns`.
    is_damaged: bool = False  # Part of its data is missing.
    follows_loss: bool = False  # The network lost data since the previous frame.
    follows_skip: bool = False  # The sender restarted, or the receiver dropped frames, since the previous frame.


class DecoderQueue:
    """A decoder's input queue. Each frame depends on earlier ones, so frames are dropped up to a key frame."""

    _SKIP_DELAY_S = 0.05  # Above this delay, skip to the latest queued key frame.
    _MAX_DELAY_S = 0.4  # Above this delay, discard the queue and wait for a key frame.
    _KEYFRAME_TIMEOUT_S = 5.0  # Some streams have no key frames.

    def __init__(self) -> None:
        self.dropped_count = 0
        self._frames: deque[EncodedFrame] = deque()
        self._condition = threading.Condition()
        self._is_closed = False
        self._keyframe_deadline = 0.0
        self._dropped_at_last_take = 0

    def put_item(self, frame: EncodedFrame) -> None:
        with self._condition:
            if not frame.is_keyframe and time.monotonic() < self._keyframe_deadline:
                self.dropped_count += 1
                return
            self._keyframe_deadline = 0
            self._frames.append(frame)
            self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def take_item(self) -> EncodedFrame | None:
        """Block until a frame is available and return it. Return None once the queue is closed and empty."""
        with self._condition:
            while self._condition.wait_for(lambda: self._frames or self._is_closed) and self._frames:
                if self._get_delay() > self._SKIP_DELAY_S:
                    keyframe_indices = (index for index, frame in enumerate(self._frames) if frame.is_keyframe)
                    self._drop_frames(max(keyframe_indices, default=0))
                if self._get_delay() < self._MAX_DELAY_S:
                    frame = self._frames.popleft()
                    has_dropped = self.dropped_count > self._dropped_at_last_take
                    self._dropped_at_last_take = self.dropped_count
                    return frame._replace(follows_skip=True) if has_dropped else frame
                self._drop_frames(len(self._frames))
                self._keyframe_deadline = time.monotonic() + self._KEYFRAME_TIMEOUT_S
            return None

    def _get_delay(self) -> float:
        """Return the seconds for which the oldest frame has been complete. Time spent on the network is excluded."""
        return (time.time_ns() - max(self._frames[0].arrival_ns, self._frames[0].completion_time)) / 1e9

    def _drop_frames(self, count: int) -> None:
        self.dropped_count += count
        for _ in range(count):
            self._frames.popleft()
