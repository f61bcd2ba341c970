"""Messages and connections of a bag, independent of its storage format."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from rosbags.interfaces import (
    Connection,
    ConnectionExtRosbag1,
    ConnectionExtRosbag2,
    MessageDefinition,
    MessageDefinitionFormat,
    QosDurability,
)
from rosbags.rosbag2.metadata import parse_qos

ReadErrorCallback = Callable[[str], None]  # Called with a description of each unreadable part of a file.
TRUNCATED_MESSAGE = "the recording is truncated"
CORRUPT_RECORD_MESSAGE = "a corrupt record was skipped"
QOS_METADATA_KEY = "offered_qos_profiles"
ROS_SERIALIZATION_FORMATS = ("ros1", "cdr")
NO_DEFINITION = MessageDefinition(MessageDefinitionFormat.NONE, "")
_DEFINITION_FORMATS = {"ros2msg": MessageDefinitionFormat.MSG, "ros2idl": MessageDefinitionFormat.IDL}
_parse_qos = cache(parse_qos)  # Parsing YAML is slow, and topics usually share one profile.


class BagMessage(NamedTuple):
    """One serialised message of a bag."""

    connection: Connection
    log_time_ns: int  # When the recorder received the message.
    data: bytes
    publish_time_ns: int | None = None  # Only MCAP stores this and `sequence`.
    sequence: int = 0


class McapSchema(NamedTuple):
    name: str
    encoding: str
    data: bytes


class McapChannel(NamedTuple):
    """A channel as an MCAP file declares it. It is the `owner` of a connection that was read from MCAP."""

    schema: McapSchema | None
    encoding: str
    metadata: tuple[tuple[str, str], ...]


def get_mcap_channel(connection: Connection) -> McapChannel | None:
    """Return the MCAP channel that `connection` was read from, if any."""
    return connection.owner if isinstance(connection.owner, McapChannel) else None


def get_serialization_format(connection: Connection) -> str:
    """Return "ros1", "cdr" for ROS 2, or another MCAP message encoding, such as "json" or "protobuf"."""
    return "ros1" if isinstance(connection.ext, ConnectionExtRosbag1) else connection.ext.serialization_format


def is_latched(connection: Connection) -> bool:
    """Return whether a late-joining subscriber receives the connection's last message."""
    if isinstance(connection.ext, ConnectionExtRosbag1):
        return bool(connection.ext.latching)
    return any(qos.durability == QosDurability.TRANSIENT_LOCAL for qos in connection.ext.offered_qos_profiles)


def get_connection_key(connection: Connection) -> tuple[object, ...]:
    """Return a key that identifies the same connection in different splits of a bag."""
    return connection.topic, connection.msgtype, repr(connection.ext), get_mcap_channel(connection)


def is_ros_connection(connection: Connection) -> bool:
    """Return whether `connection` has a type and a ROS serialisation, which an MCAP channel need not have."""
    return get_serialization_format(connection) in ROS_SERIALIZATION_FORMATS and bool(connection.msgtype)


def normalize_msgtype(msgtype: str) -> str:
    """Convert sensor_msgs/Image to sensor_msgs/msg/Image, and foxglove.RawImage to foxglove_msgs/msg/RawImage."""
    msgtype = re.sub(r"^foxglove(\.|::)", "foxglove_msgs/", msgtype)
    return re.sub(r"^(\w+)/(\w+)$", r"\1/msg/\2", msgtype)


def create_ros2_connection(
    topic: str,
    msgtype: str,
    serialization_format: str,
    qos_yaml: str,
    definition_encoding: str = "",
    definition_text: str = "",
) -> Connection:
    """Create a connection. It has no definition unless `definition_encoding` is "ros2msg" or "ros2idl"."""
    definition = NO_DEFINITION
    if definition_encoding in _DEFINITION_FORMATS:
        definition = MessageDefinition(_DEFINITION_FORMATS[definition_encoding], definition_text)
    try:
        qos_profiles = _parse_qos(qos_yaml)
    except Exception:  # The messages are still readable if the QoS is malformed.
        qos_profiles = []
    extension = ConnectionExtRosbag2(serialization_format, qos_profiles)
    return Connection(0, topic, normalize_msgtype(msgtype), definition, "", 0, extension, None)


def create_ros1_connection(topic: str, msgtype: str, definition_text: str, header: dict[str, str]) -> Connection:
    """Create a connection from the fields of a ROS 1 connection `header`."""
    latching = int(header["latching"] in ("1", "true")) if header.get("latching") else None
    extension = ConnectionExtRosbag1(header.get("callerid"), latching)
    definition = MessageDefinition(MessageDefinitionFormat.MSG, definition_text)
    return Connection(0, topic, normalize_msgtype(msgtype), definition, header.get("md5sum", ""), 0, extension, None)
