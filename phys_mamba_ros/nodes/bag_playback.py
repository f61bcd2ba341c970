"""Selects the topics that the player takes from a bag, and converts its range messages for publishing."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rclpy.serialization import serialize_message
from sensor_msgs.msg import Range

from ..io import sources
from ..io.bags import range_topics
from ..io.bags.bag_reader import BagReader
from ..io.ros_messages.range_messages import RANGE_MSGTYPE
from ..io.sources import TimedMessage
from ..utils.errors import PhysMambaError

_RANGE_FIELDS = "radiation_type", "field_of_view", "min_range", "max_range", "range"


def select_camera_topics(path: Path, bag_topic: str, input_topics: list[str]) -> list[str]:
    """Select the recorded camera for each of `input_topics`. An empty name selects a recording's first camera.

    Without `bag_topic`, several cameras are matched by name or, failing that, in alphabetical order.
    """
    camera_count = len(input_topics)
    if camera_count > 1 and sources.detect_source_type(path) != "bag":
        raise PhysMambaError(f"{path} has one camera, but input_topic names {camera_count} topics; use a bag")
    if bag_topic:
        topics = [topic.strip() for topic in bag_topic.split(",")]
        if len(topics) != camera_count or not all(topics):
            raise PhysMambaError(f"bag_topic is {bag_topic!r}; expected {camera_count} topics, as in input_topic")
        return topics
    if camera_count == 1:
        return [""]
    with sources.open_source(path) as source:
        cameras = sorted(source.cameras)
    # A topic in a namespace, such as /rov/left/image, matches the recorded /left/image.
    matches = [[camera for camera in cameras if topic.endswith("/" + camera.lstrip("/"))] for topic in input_topics]
    if all(matches):
        return [max(candidates, key=len) for candidates in matches]
    if len(cameras) != camera_count:
        raise PhysMambaError(
            f"input_topic names {camera_count} topics, but the cameras of {path} are {', '.join(cameras)}; "
            f"choose {camera_count} with bag_topic"
        )
    return cameras


def select_range_topic(path: Path, name: str, resolved_name: str) -> str:
    """Select the recorded topic for one entry of `range_topic`, which is `name` before resolution.

    Raises:
        PhysMambaError: If the recording has no such depth or `Range` topic.
    """
    if sources.detect_source_type(path) != "bag":
        raise PhysMambaError(f"range_topic is {name!r}, but {path} is not a bag, and so has no range")
    with BagReader(path) as bag:
        has_resolved_name = any(connection.topic == resolved_name for connection in bag.connections)
        return range_topics.find_range_connections(bag, resolved_name if has_resolved_name else name)[0].topic


def iter_range_messages(path: Path, topic: str) -> Iterator[TimedMessage]:
    """Yield one pass over a bag's depth or `Range` topic, serialised for this ROS distribution."""
    with BagReader(path) as bag:
        for record in range_topics.iter_range_records(bag, range_topics.find_range_connections(bag, topic)):
            data = _serialize_range(record.message) if record.msgtype == RANGE_MSGTYPE else bytes(record.cdr_data)
            yield TimedMessage(record.log_time_ns / 1e9, record.msgtype, data)


def _serialize_range(recorded: Any) -> bytes:
    """Copy the fields one by one, since `variance` was added after Humble."""
    message = Range(**{name: getattr(recorded, name) for name in _RANGE_FIELDS})
    if hasattr(message, "variance"):
        message.variance = getattr(recorded, "variance", 0.0)
    message.header.frame_id = recorded.header.frame_id
    message.header.stamp.sec = recorded.header.stamp.sec
    message.header.stamp.nanosec = recorded.header.stamp.nanosec
    return serialize_message(message)
