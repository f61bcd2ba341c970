"""Subscribers that adapt their message type and QoS to their topic's publishers."""

import logging
import time
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription, SubscriptionEventCallbacks
from rclpy.utilities import get_rmw_implementation_identifier

from ..io.ros_messages import image_messages, video_packets
from ..io.ros_messages.message_decoder import MessageDecoder, ReceivedFrame
from ..utils.errors import PhysMambaError, format_error
from .base_node import BaseNode
from .diagnostics import FrameStatistics

log = logging.getLogger(__name__)

_MATCH_PERIOD_S = 0.25
_IMAGE_QUEUE_DEPTH = 8
_PACKET_QUEUE_DEPTH = 64  # Video cannot be decoded with packets missing.
# Time without a message before switching to a publisher of another type: a new one, or one that was tried before.
_NEW_PUBLISHER_TIMEOUT_S = 0.75
_TRIED_PUBLISHER_TIMEOUT_S = 5.0
_MAX_DRAIN_S = 0.01  # Time for which a callback may keep taking messages before it returns to the executor.
_HAS_MESSAGE_INFO = hasattr(Subscription, "CallbackType")  # On Humble, a callback receives only the message.

_MessageWithInfo = tuple[bytes, dict[str, Any]]


class _SubscriptionConfig(NamedTuple):
    msgtype: str
    reliability: ReliabilityPolicy = ReliabilityPolicy.RELIABLE
    durability: DurabilityPolicy = DurabilityPolicy.VOLATILE


def import_message_class(msgtype: str, required_by: str = "") -> type:
    """Import the class of a type such as `sensor_msgs/msg/Image`. Even a raw subscription needs it.

    Raises:
        PhysMambaError: If its package is not installed. The message names `required_by`.
    """
    package, _, name = msgtype.split("/")
    try:
        return getattr(import_module(f"{package}.msg"), name)
    except (ModuleNotFoundError, AttributeError) as error:
        fix = f"sudo apt install ros-$ROS_DISTRO-{package.replace('_', '-')}"
        raise PhysMambaError(f"{required_by or msgtype} needs {package}: {fix}") from error


class AdaptiveSubscriber:
    """Subscribes to `topic` as whichever of `msgtypes` is published, and passes serialised messages to `on_messages`.

    It is reliable unless a publisher is best effort: best effort loses large frames, and a reliable subscription
    receives nothing from a best-effort publisher.
    """

    def __init__(self, node: BaseNode, topic: str, msgtypes: tuple[str, ...]) -> None:
        self.node = node
        self.topic = topic
        self.msgtypes = msgtypes
        self.subscription: Any = None
        self._config = _SubscriptionConfig(msgtypes[0])
        self._last_message_time = time.monotonic()
        self._last_sequence_number: int | None = None  # None if the middleware does not number messages.
        self._gap_index = 0  # The index, in the current batch, of the first message after the last lost one.
        self._tried_gids = set[bytes]()  # Of the publishers that have been subscribed to.
        self._match_publishers()
        node.exit_stack.callback(lambda: node.destroy_subscription(self.subscription))
        node.create_steady_timer(_MATCH_PERIOD_S, self._match_publishers)

    @property
    def msgtype(self) -> str:
        return self._config.msgtype

    def get_queue_depth(self) -> int:
        """Get the subscription's history depth."""
        raise NotImplementedError

    def on_messages(self, batch: list[bytes], lost_count: int) -> None:
        """Handle the queued messages, oldest first. `lost_count` others are known to have been dropped unread."""
        raise NotImplementedError

    def drain_messages(self) -> bool:
        """Handle the queued messages without the executor. Returns whether there were any."""
        messages = self._take_messages(self.subscription.qos_profile.depth)
        if messages:
            self._handle_batch(messages)
        return bool(messages)

    def _take_messages(self, max_count: int) -> list[_MessageWithInfo]:
        messages: list[_MessageWithInfo] = []
        handle = self.subscription.handle
        with handle:
            while len(messages) < max_count and (message := handle.take_message(self.subscription.msg_type, True)):
                messages.append(message)
        return messages

    def _on_message(self, data: bytes, info: dict[str, Any]) -> None:
        deadline = time.monotonic() + _MAX_DRAIN_S
        self._handle_batch([(data, info), *self._take_messages(self.subscription.qos_profile.depth - 1)])
        while time.monotonic() < deadline and self.drain_messages():
            pass  # One iteration of rclpy's executor costs as much as a third of a small frame.

    def _handle_batch(self, messages: list[_MessageWithInfo]) -> None:
        sequence_numbers: list[Any] = [info.get("publication_sequence_number") for _, info in messages]
        lost_count = 0
        if self._last_sequence_number and sequence_numbers[-1]:
            lost_count = max(0, sequence_numbers[-1] - self._last_sequence_number - len(messages))
        if lost_count and self.node.count_publishers(self.topic) > 1:  # Each publisher numbers its own messages.
            lost_count = 0
        self._last_sequence_number = sequence_numbers[-1]
        self._gap_index = 0
        if lost_count:
            for index, (previous, current) in enumerate(pairwise(sequence_numbers), 1):
                if current != previous + 1:
                    self._gap_index = index
        self.on_messages([data for data, _ in messages], lost_count)
        self._last_message_time = time.monotonic()

    def _can_subscribe(self, msgtype: str) -> bool:
        try:
            return msgtype in self.msgtypes and bool(import_message_class(msgtype, self.topic))
        except PhysMambaError as error:
            self.node.warn_throttled(f"{error}, and restart")
            return False

    def _select_msgtype(self, publishers: list[Any]) -> str:
        """A killed publisher stays in the graph for 20 s, so only a timeout shows that another has replaced it."""
        others = [publisher for publisher in publishers if publisher.topic_type != self.msgtype]
        untried = [publisher for publisher in others if bytes(publisher.endpoint_gid) not in self._tried_gids]
        timeout_s = _NEW_PUBLISHER_TIMEOUT_S if untried else _TRIED_PUBLISHER_TIMEOUT_S
        if others and (len(others) == len(publishers) or time.monotonic() - self._last_message_time > timeout_s):
            return (untried or others)[0].topic_type
        return self.msgtype

    def _match_publishers(self) -> None:
        config = self._config
        endpoints = self.node.get_publishers_info_by_topic(self.topic)
        publishers = [endpoint for endpoint in endpoints if self._can_subscribe(endpoint.topic_type)]
        if publishers:
            msgtype = self._select_msgtype(publishers)
            selected = [publisher for publisher in publishers if publisher.topic_type == msgtype]
            self._tried_gids &= {bytes(publisher.endpoint_gid) for publisher in publishers}
            self._tried_gids |= {bytes(publisher.endpoint_gid) for publisher in selected}
            offers = [publisher.qos_profile for publisher in selected]
            is_reliable = all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers)
            is_latched = all(offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers)
            config = _SubscriptionConfig(
                msgtype,
                ReliabilityPolicy.RELIABLE if is_reliable else ReliabilityPolicy.BEST_EFFORT,
                DurabilityPolicy.TRANSIENT_LOCAL if is_latched else DurabilityPolicy.VOLATILE,
            )
        if self.subscription is None or config != self._config:
            self._config = config
            self._create_subscription()

    def _create_subscription(self) -> None:
        if self.subscription is not None:
            self.node.destroy_subscription(self.subscription)
        msgtype, reliability, durability = self._config
        self._last_sequence_number = None
        self.subscription = self.node.create_subscription(
            import_message_class(msgtype),
            self.topic,
            self._on_message if _HAS_MESSAGE_INFO else lambda data: self._on_message(data, {}),
            QoSProfile(depth=self.get_queue_depth(), reliability=reliability, durability=durability),
            raw=True,
            qos_overriding_options=self.node.get_qos_overrides(self.topic, "subscription"),
            # The default callbacks warn of a QoS mismatch, which `_match_publishers` corrects.
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
        )
        self._last_message_time = time.monotonic()


class ImageSubscriber(AdaptiveSubscriber):
    """Calls `callback` with a camera's newest frame, and keeps its `statistics`.

    Older queued frames count as dropped. An error in the callback is logged, and counts as a bad frame.
    """

    def __init__(self, node: BaseNode, topic: str, callback: Callable[[ReceivedFrame], None]) -> None:
        self.callback = callback
        self.on_batch: Callable[[list[bytes]], None] | None = None  # Gets every message, before any is dropped.
        self.statistics = FrameStatistics(node, topic)
        self._decoder = MessageDecoder(topic, node.settings["bits"])
        msgtypes = [image_messages.IMAGE_MSGTYPE, image_messages.COMPRESSED_IMAGE_MSGTYPE]
        if topic.endswith("/compressed"):
            msgtypes.reverse()
        super().__init__(node, topic, (*msgtypes, *video_packets.PACKET_MSGTYPES))
        node.create_steady_timer(1.0, self._warn_if_timed_out)

    def on_messages(self, batch: list[bytes], lost_count: int) -> None:
        self.statistics.record_arrival(dropped_count=len(batch) - 1 + lost_count)
        if self.on_batch:
            self.on_batch(batch)
        frame = None
        if lost_count:
            self._decoder.handle_loss()
        for data in self._decoder.skip_to_keyframe(batch[self._gap_index :], self.msgtype):
            try:
                frame = self._decoder.decode_message(data, self.msgtype) or frame
            except Exception as error:
                self._reject_frame(error)
        self.statistics.warning = "waiting for a key frame" if self._decoder.is_awaiting_keyframe else None
        if self._decoder.has_loss:
            self.statistics.warning = "packet loss: waiting for a key frame"
            self.node.warn_throttled(f"{self.topic}: packet loss; frames are withheld until the next key frame")
        try:
            if frame:
                self.callback(frame)
        except Exception as error:  # No frame may stop the node.
            self._reject_frame(error)

    def _reject_frame(self, error: Exception) -> None:
        self.statistics.record_rejection(format_error(error))
        self.node.warn_throttled(f"{self.topic}: {format_error(error)}")

    def get_queue_depth(self) -> int:
        if self.msgtype != image_messages.IMAGE_MSGTYPE:
            return _PACKET_QUEUE_DEPTH
        # With sequence numbers, DDS can drop stale frames unread. Without them, frames are read so as to be counted.
        has_sequence_numbers = _HAS_MESSAGE_INFO and "fastrtps" in get_rmw_implementation_identifier()
        return 1 if has_sequence_numbers else _IMAGE_QUEUE_DEPTH

    def _create_subscription(self) -> None:
        super()._create_subscription()
        reliability = self.subscription.qos_profile.reliability.name.lower()
        log.info("listening to %s (%s, %s)", self.topic, self.msgtype, reliability)

    def _warn_if_timed_out(self) -> None:
        if not self.statistics.is_timed_out:
            return
        publishers = map(_describe_endpoint, self.node.get_publishers_info_by_topic(self.topic))
        image_topics = [
            topic
            for topic, msgtypes in self.node.get_topic_names_and_types()
            if set(msgtypes) & set(self.msgtypes) and "/_" not in topic and self._has_external_publisher(topic)
        ]
        self.node.warn_throttled(
            f"no frames on {self.topic}; its publishers: {', '.join(publishers) or 'none'}; "
            f"image topics that exist: {', '.join(image_topics) or 'none'}"
        )

    def _has_external_publisher(self, topic: str) -> bool:
        own_name = self.node.get_name(), self.node.get_namespace()
        publishers = self.node.get_publishers_info_by_topic(topic)
        return any((publisher.node_name, publisher.node_namespace) != own_name for publisher in publishers)


def _describe_endpoint(endpoint: Any) -> str:
    qos = endpoint.qos_profile
    return f"{endpoint.topic_type} ({qos.reliability.name.lower()}, {qos.durability.name.lower()})"
