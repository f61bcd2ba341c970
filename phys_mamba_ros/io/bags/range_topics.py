"""Finds and reads a bag's depth image and `Range` topics."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from rosbags.interfaces import Connection

from ...utils.errors import PhysMambaError
from ..ros_messages import range_messages
from ..ros_messages.image_messages import BytesLike, deserialize_message
from . import type_conversion
from .bag_reader import BagReader
from .records import ROS_SERIALIZATION_FORMATS, get_serialization_format


class RangeRecord(NamedTuple):
    log_time_ns: int
    msgtype: str
    cdr_data: BytesLike  # With the fields of the distribution that recorded it.
    message: Any


def find_range_connections(bag: BagReader, topic: str, camera_topics: Collection[str] = ()) -> list[Connection]:
    """Find the connections of `topic`, with or without its leading slash.

    Raises:
        PhysMambaError: If `topic` is not a depth or `Range` topic of the bag, or is one of `camera_topics`.
    """
    candidates = [
        connection
        for connection in bag.connections
        if connection.msgtype in range_messages.RANGE_SOURCE_MSGTYPES
        and connection.topic not in camera_topics
        and get_serialization_format(connection) in ROS_SERIALIZATION_FORMATS
    ]
    connections = [connection for connection in candidates if connection.topic.lstrip("/") == topic.lstrip("/")]
    if not connections:
        names = ", ".join(dict.fromkeys(connection.topic for connection in candidates)) or "none"
        raise PhysMambaError(f"{bag.path}: {topic} is not among its depth and Range topics: {names}")
    return connections


def iter_range_records(
    bag: BagReader, connections: list[Connection], start_ns: int | None = None
) -> Iterator[RangeRecord]:
    """Yield the messages of one topic's `connections`. An invalid one is added to the bag's errors and skipped."""
    typestores = {connection.id: type_conversion.get_connection_typestore(connection) for connection in connections}
    for connection, log_time_ns, data, *_ in bag.iter_messages([connections[0].topic], start_ns):
        if typestore := typestores.get(connection.id):
            try:
                cdr_data = type_conversion.get_cdr_converter(connection, typestore)(data)
                _, message = deserialize_message(cdr_data, connection.msgtype, typestore)
            except PhysMambaError as error:
                bag.decode_errors.add_error(connection.topic, log_time_ns, error)
            else:
                yield RangeRecord(log_time_ns, connection.msgtype, cdr_data, message)
