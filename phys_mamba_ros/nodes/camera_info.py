"""Republishes a camera's `camera_info`, once for each published frame."""

import time
from collections import deque
from typing import Any

from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo

from ..io.ros_messages import image_messages
from ..utils.errors import PhysMambaError
from .base_node import BaseNode
from .subscriber import AdaptiveSubscriber

_QUEUE_DEPTH = 256  # Covers the frames that a fast camera sends while one slow frame is restored.
_IDLE_TIMEOUT_S = 0.25  # After this time without a frame, messages are republished immediately.


def create_camera_info_publisher(node: BaseNode, topic: str) -> Any:
    """Create a latched publisher, since some drivers and bags send their calibration only once."""
    qos = QoSProfile(depth=10, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    overrides = node.get_qos_overrides(topic, "publisher")
    return node.create_managed_publisher(CameraInfo, topic, qos, qos_overriding_options=overrides)


class CameraInfoRelay(AdaptiveSubscriber):
    """Drops the messages of dropped frames, since a burst of them would overflow a subscriber's queue."""

    def __init__(self, node: BaseNode, input_topic: str, output_topic: str) -> None:
        self._output_topic = output_topic
        self._publisher: Any = None
        self._pending: deque[tuple[int, bytes]] = deque(maxlen=_QUEUE_DEPTH)  # Stamp and message, in arrival order.
        self._unmatched_stamps: deque[int] = deque(maxlen=_QUEUE_DEPTH)  # Of frames that preceded their camera_info.
        self._last_frame_time = -_IDLE_TIMEOUT_S
        super().__init__(node, input_topic, (image_messages.CAMERA_INFO_MSGTYPE,))
        node.create_steady_timer(_IDLE_TIMEOUT_S, self._flush_if_idle)

    def get_queue_depth(self) -> int:
        return _QUEUE_DEPTH

    def on_messages(self, batch: list[bytes], lost_count: int) -> None:
        for data in batch:
            try:
                stamp_ns = image_messages.parse_header(data, image_messages.CAMERA_INFO_MSGTYPE).stamp_ns
            except PhysMambaError as error:
                self.node.warn_throttled(f"{self.topic}: {error}")
                continue
            if stamp_ns in self._unmatched_stamps:
                self._unmatched_stamps.remove(stamp_ns)
                self._pending.clear()
                self._publish_message(data)
            else:
                self._pending.append((stamp_ns, data))
        self._flush_if_idle()

    def publish_for_stamp(self, stamp_ns: int) -> None:
        """Publish the message for a frame that has just been published."""
        self._last_frame_time = time.monotonic()
        self.drain_messages()
        pending_stamps = [stamp for stamp, _ in self._pending]
        if stamp_ns in pending_stamps:
            for _ in range(pending_stamps.index(stamp_ns)):
                self._pending.popleft()
            self._publish_oldest()
        else:  # The message is late or already published, or the driver stamps it differently from the frame.
            self._unmatched_stamps.append(stamp_ns)
            self._flush_pending()

    def _flush_if_idle(self) -> None:
        if time.monotonic() - self._last_frame_time >= _IDLE_TIMEOUT_S:
            self._flush_pending()

    def _flush_pending(self) -> None:
        while self._pending:
            self._publish_oldest()

    def _publish_oldest(self) -> None:
        _, data = self._pending.popleft()
        self._publish_message(data)

    def _publish_message(self, data: bytes) -> None:
        if self._publisher is None:
            self._publisher = create_camera_info_publisher(self.node, self._output_topic)
        self._publisher.publish(data)
