"""The subscriber of `range_topic`."""

from rclpy.serialization import deserialize_message

from ..io.ros_messages import range_messages
from ..utils.errors import format_error
from ..utils.range_measurement import RangeMeasurement
from .base_node import BaseNode
from .subscriber import AdaptiveSubscriber, import_message_class

_QUEUE_DEPTH = 4


class RangeSubscriber(AdaptiveSubscriber):
    """Keeps a sensor's latest depth images or altitudes. A frame never waits for one."""

    def __init__(self, node: BaseNode, topic: str) -> None:
        self._buffer = range_messages.RangeBuffer()
        super().__init__(node, topic, range_messages.RANGE_SOURCE_MSGTYPES)

    def get_queue_depth(self) -> int:
        return _QUEUE_DEPTH

    def on_messages(self, batch: list[bytes], lost_count: int) -> None:
        for data in batch:
            try:  # By rclpy, since the fields of Range differ between distributions.
                self._buffer.add_message(deserialize_message(data, import_message_class(self.msgtype)))
            except Exception as error:  # An invalid range message must not stop restoration.
                self.node.warn_throttled(f"{self.topic}: {format_error(error)}")

    def find_nearest(self, stamp_s: float) -> RangeMeasurement | None:
        """Find the measurement that is nearest to a frame's stamp. Returns None if all are stale."""
        self.drain_messages()
        measurement = self._buffer.find_nearest(stamp_s)
        if measurement is None:
            self.node.warn_throttled(f"{self.topic}: no range near the frames' stamps, so they are restored without it")
        return measurement
