"""A frame publisher that stays fast when a subscriber dies.

Fast DDS keeps sending to a dead or frozen subscriber for 20 s. Over shared memory it rebuilds that subscriber's port
for each 64 kB of a frame, which makes publishing ten times slower, and no publisher setting prevents that.
A new DDS participant never discovers the dead subscriber, so one publishes until the subscriber's lease expires.
"""

import logging
import math
import os
import time
from typing import Any

from rclpy.context import Context
from rclpy.node import Node
from rclpy.qos import QoSProfile
from rclpy.utilities import get_rmw_implementation_identifier

from ..utils.errors import format_error
from . import dds_profile
from .base_node import BaseNode

log = logging.getLogger(__name__)

_QUEUE_DEPTH = 3  # Enough to resend a lost frame. Each entry is a whole image.
_LARGE_MESSAGE_BYTES = 1 << 19  # A smaller message is cheap even with a dead subscriber.
# Publishing is slow when its CPU time exceeds the minimum by this factor, for this many consecutive frames.
_SLOWDOWN_FACTOR = 5
_MIN_SLOW_FRAMES = 3
_INITIAL_BACKOFF_S = 2.0  # Between fallbacks. It doubles, in case the slowdown has another cause.
# A new participant discovers a subscriber immediately, or within 3 s if it misses the reply to its first announcement.
_MIN_DISCOVERY_S = 0.5
_MAX_DISCOVERY_S = 3.5
_MAX_FALLBACK_S = 30.0  # A subscriber that is still matched after this time is alive.
_MAX_ATTEMPTS = 3  # New participants to try while none discovers a subscriber.


class _FallbackPublisher:
    """A copy of a publisher, in a separate DDS participant."""

    def __init__(self, owner: Node, publisher: Any, attempt: int) -> None:
        self.attempt = attempt
        self.context = Context()
        self.context.init([], initialize_logging=False, domain_id=owner.context.get_domain_id())
        self.node = Node(
            f"_{owner.get_name()}_fallback_{os.getpid()}_{id(self):x}",
            context=self.context,
            namespace=owner.get_namespace(),
            use_global_arguments=False,
            enable_rosout=False,
            start_parameter_services=False,
        )
        self.publisher = self.node.create_publisher(publisher.msg_type, publisher.topic_name, publisher.qos_profile)
        self.start_time = time.monotonic()

    def close(self) -> None:
        self.node.destroy_node()
        self.context.shutdown()
        self.context.destroy()


class FramePublisher:
    """Publishes serialised messages on `topic`, with reliable QoS."""

    def __init__(self, node: BaseNode, topic: str, message_class: type) -> None:
        self.node = node
        self.topic = topic
        qos = QoSProfile(depth=_QUEUE_DEPTH)
        overrides = node.get_qos_overrides(topic, "publisher")
        self._primary = node.create_managed_publisher(message_class, topic, qos, qos_overriding_options=overrides)
        self._fallback: _FallbackPublisher | None = None
        self._is_fast_dds = "fastrtps" in get_rmw_implementation_identifier()
        self._subscription_count = 0
        self._min_cost = math.inf  # CPU seconds per byte, at that subscription count.
        self._slow_frame_count = 0
        self._backoff_s = _INITIAL_BACKOFF_S
        self._retry_time = 0.0
        node.exit_stack.callback(self._stop_fallback)

    def get_subscription_count(self) -> int:
        return self._select_publisher().get_subscription_count()

    def publish(self, data: bytes) -> None:
        publisher = self._select_publisher()
        start_time = time.thread_time()
        publisher.publish(data)
        cost = (time.thread_time() - start_time) / max(len(data), 1)
        is_discovering = self._fallback is not None and publisher is self._primary
        if self._is_fast_dds and len(data) >= _LARGE_MESSAGE_BYTES and not is_discovering and self._is_slow(cost):
            log.warning("%s: a subscriber seems to have died or frozen; using a second publisher", self.topic)
            self._retry_time = time.monotonic() + self._backoff_s
            self._backoff_s *= 2
            self._start_fallback(attempt=1)

    def _select_publisher(self) -> Any:
        if self._fallback is None:
            return self._primary
        age_s = time.monotonic() - self._fallback.start_time
        if age_s > _MIN_DISCOVERY_S:
            primary_count = self._primary.get_subscription_count()
            fallback_count = self._fallback.publisher.get_subscription_count()
            if fallback_count >= primary_count or age_s > _MAX_FALLBACK_S:  # The subscriber has expired or resumed.
                self._stop_fallback()
            elif fallback_count == primary_count - 1 or age_s > _MAX_DISCOVERY_S:
                return self._fallback.publisher
            elif fallback_count == 0 and self._fallback.attempt < _MAX_ATTEMPTS:
                self._start_fallback(self._fallback.attempt + 1)
        return self._primary

    def _is_slow(self, cost: float) -> bool:
        subscription_count = self._primary.get_subscription_count()
        if subscription_count != self._subscription_count:
            self._subscription_count = subscription_count
            self._min_cost = math.inf
            self._backoff_s = _INITIAL_BACKOFF_S
        if not self._fallback:
            self._min_cost = min(self._min_cost, cost)
        self._slow_frame_count = self._slow_frame_count + 1 if cost > _SLOWDOWN_FACTOR * self._min_cost else 0
        return self._slow_frame_count >= _MIN_SLOW_FRAMES and time.monotonic() > self._retry_time

    def _start_fallback(self, attempt: int) -> None:
        self._stop_fallback()
        try:
            if not dds_profile.has_enough_shared_memory(os.environ):
                raise OSError("/dev/shm is too full")
            self._fallback = _FallbackPublisher(self.node, self._primary, attempt)
        except Exception as error:  # rcl's error types differ between distributions.
            log.warning("%s: cannot start a second publisher: %s", self.topic, format_error(error))

    def _stop_fallback(self) -> None:
        if self._fallback:
            self._fallback.close()
        self._fallback = None
        self._slow_frame_count = 0
