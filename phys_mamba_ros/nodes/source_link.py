"""Carries a live source's encoded frames and status from the player node to the restore node's `video_out`.

The player publishes decoded frames, from which neither can be recovered. Both topics are hidden.
"""

import json
import threading
import time
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import String

from ..io.network import rtp
from ..io.network.live_source import LiveSource
from ..io.ros_messages import image_messages, video_packets
from ..io.ros_messages.image_messages import COMPRESSED_IMAGE_MSGTYPE, FrameHeader
from ..utils.queues import EncodedFrame
from .base_node import BaseNode
from .subscriber import AdaptiveSubscriber

_FRAMES_SUFFIX = "/_encoded"
_STATUS_SUFFIX = "/_status"
_KEYFRAME_FLAG = "keyframe"
_QUEUE_DEPTH = 120  # Frames.
_STATUS_PERIOD_S = 0.5
_STATUS_TIMEOUT_S = 3.0


class SourceLinkPublisher:
    """Publishes beside `topic`. A frame is a CompressedImage whose `format` is "CODEC;" or "CODEC;keyframe".

    The status is a JSON object with `warnings` and `pixel_aspect_ratio`.
    """

    def __init__(self, node: BaseNode, topic: str, source: LiveSource) -> None:
        self._source = source
        self._frame_publisher = node.create_managed_publisher(CompressedImage, topic + _FRAMES_SUFFIX, _QUEUE_DEPTH)
        status_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._status_publisher = node.create_managed_publisher(String, topic + _STATUS_SUFFIX, status_qos)
        self._pixel_aspect_ratio = Fraction(1)  # In the last status.
        self._lock = threading.Lock()  # The source's thread must not use a destroyed publisher.
        node.create_steady_timer(_STATUS_PERIOD_S, self._publish_status)
        node.exit_stack.callback(self._detach_source)
        source.on_encoded_frame = self._publish_frame

    def _detach_source(self) -> None:
        with self._lock:
            self._source.on_encoded_frame = None

    def _publish_frame(self, frame: EncodedFrame, extradata: bytes) -> None:
        with self._lock:
            if not self._source.on_encoded_frame or not self._frame_publisher.get_subscription_count():
                return
            data = bytes(frame.data) if frame.codec != "rawvideo" else b""
            if frame.is_keyframe:
                data = rtp.prepend_parameter_sets(data, extradata, frame.codec)
            label = f"{frame.codec};{_KEYFRAME_FLAG if frame.is_keyframe else ''}"
            header = FrameHeader(frame.arrival_ns, "")
            payload = np.frombuffer(data, np.uint8)
            message = image_messages.serialize_image_message(COMPRESSED_IMAGE_MSGTYPE, header, label, payload)
            self._frame_publisher.publish(message)

    def update_pixel_aspect_ratio(self) -> None:
        """Call this before publishing a decoded frame, so that a new ratio precedes it."""
        if self._source.pixel_aspect_ratio != self._pixel_aspect_ratio:
            self._publish_status()

    def _publish_status(self) -> None:
        self._pixel_aspect_ratio = self._source.pixel_aspect_ratio
        status = {"warnings": self._source.get_warnings(), "pixel_aspect_ratio": str(self._pixel_aspect_ratio)}
        self._status_publisher.publish(String(data=json.dumps(status)))


class EncodedFrameSubscriber(AdaptiveSubscriber):
    """Calls `callback` with every frame that the player of `topic` receives."""

    def __init__(self, node: BaseNode, topic: str, callback: Callable[[EncodedFrame], None]) -> None:
        self._callback = callback
        super().__init__(node, topic + _FRAMES_SUFFIX, (COMPRESSED_IMAGE_MSGTYPE,))

    def get_queue_depth(self) -> int:
        return _QUEUE_DEPTH

    def on_messages(self, batch: list[bytes], lost_count: int) -> None:
        if lost_count:
            self.node.warn_throttled("the original recording lacks frames, because the restore node is overloaded")
        for data in batch:
            packet = video_packets.parse_packet(data, self.msgtype)
            codec, _, flag = packet.format.partition(";")
            self._callback(EncodedFrame(packet.header.stamp_ns, packet.data, flag == _KEYFRAME_FLAG, codec))


class SourceStatusSubscriber(AdaptiveSubscriber):
    """Keeps the latest faults and `pixel_aspect_ratio` that the player of `topic` has reported."""

    def __init__(self, node: BaseNode, topic: str) -> None:
        self.pixel_aspect_ratio: Fraction | None = None
        self._warnings: list[str] = []
        super().__init__(node, topic + _STATUS_SUFFIX, ("std_msgs/msg/String",))

    def get_queue_depth(self) -> int:
        return 1

    def on_messages(self, batch: list[bytes], lost_count: int) -> None:
        status = json.loads(deserialize_message(batch[-1], String).data)
        self._warnings = status["warnings"]
        self.pixel_aspect_ratio = Fraction(status["pixel_aspect_ratio"])

    def get_warnings(self) -> list[str]:
        if self.pixel_aspect_ratio and time.monotonic() - self._last_message_time > _STATUS_TIMEOUT_S:
            return ["the player node has stopped, or is not active"]
        return self._warnings
