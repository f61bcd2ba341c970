"""ROS 2 bags without message definitions, from distributions whose standard types differ."""

import re
import sqlite3
from contextlib import closing

import pytest
from helpers import message_builders
from rosbags.convert.converter import default_message
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from phys_mamba_ros.io.bags import distributions, type_conversion
from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE

RANGE = "sensor_msgs/msg/Range"
MARKER = "visualization_msgs/msg/Marker"
MARKER_ARRAY = "visualization_msgs/msg/MarkerArray"
ALTITUDES = [1.0, 1.5, 2.0]


def serialize_message(distribution, msgtype, **fields):
    typestore = get_typestore(Stores(f"ros2_{distribution}"))
    message = default_message(typestore, msgtype)
    vars(message).update(fields)
    return bytes(typestore.serialize_cdr(message, msgtype))


def serialize_altitudes(distribution):
    return [
        serialize_message(
            distribution, RANGE, header=message_builders.make_header(1 + index), max_range=50.0, range=altitude
        )
        for index, altitude in enumerate(ALTITUDES)
    ]


def write_db3(path, declared_distribution, topics):
    """Write `topics`, which maps names to (msgtype, payloads), and a camera, with rosbag2's tables before Iron."""
    topics = topics | {
        "/cam": (
            IMAGE_MSGTYPE,
            [
                message_builders.make_raw_image(message_builders.PANNING_FRAMES[index], stamp=1 + index)
                for index in range(3)
            ],
        )
    }
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE topics(id, name, type, serialization_format, offered_qos_profiles)")
        database.execute("CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id, timestamp, data)")
        if declared_distribution:
            database.execute("CREATE TABLE schema(schema_version, ros_distro)")
            database.execute("INSERT INTO schema VALUES (3, ?)", [declared_distribution])
        for topic_id, (topic, (msgtype, payloads)) in enumerate(topics.items(), 1):
            database.execute("INSERT INTO topics VALUES (?, ?, ?, 'cdr', '')", [topic_id, topic, msgtype])
            rows = [(topic_id, (1 + index) * 10**9, payload) for index, payload in enumerate(payloads)]
            database.executemany("INSERT INTO messages VALUES (NULL, ?, ?, ?)", rows)
    return path


def read_messages(path, topic):
    """Decode with only the definitions that the bag stores."""
    with AnyReader([path]) as reader:
        return [reader.deserialize(data, c.msgtype) for c, _, data in reader.messages() if c.topic == topic]


@pytest.mark.parametrize("output_name", ["out.mcap", "out.db3", "out.bag"])
@pytest.mark.parametrize(
    ("declared", "actual"), [("humble", "humble"), (None, "foxy"), (None, "jazzy"), ("humble", "jazzy")]
)
def test_every_message_is_decodable_in_the_output(cli, tmp_path, declared, actual, output_name):
    typestore = get_typestore(Stores(f"ros2_{actual}"))
    marker = default_message(typestore, MARKER)
    marker.text = "wreck"
    # An empty array has the same bytes in every distribution.
    marker_arrays = [serialize_message(actual, MARKER_ARRAY, markers=markers) for markers in ([], [marker])]
    topics = {"/altitude": (RANGE, serialize_altitudes(actual)), "/markers": (MARKER_ARRAY, marker_arrays)}
    output = tmp_path / output_name
    result = cli("restore", write_db3(tmp_path / "in.db3", declared, topics), output, "--range", "/altitude")
    assert result.returncode == 0, result.stderr
    topics_with_dropped_fields = {"foxy": [], "humble": ["/markers"], "jazzy": ["/altitude", "/markers"]}[actual]
    expected_warnings = topics_with_dropped_fields if output_name == "out.bag" else []
    assert re.findall("^warning: ([^:]*)", result.stderr, re.MULTILINE) == expected_warnings
    assert [message.range for message in read_messages(output, "/altitude")] == ALTITUDES
    assert [[m.text for m in array.markers] for array in read_messages(output, "/markers")] == [[], ["wreck"]]


@pytest.mark.parametrize(("declared", "has_variance"), [("humble", False), ("jazzy", True), (None, False)])
def test_topic_without_messages_gets_the_declared_distribution(tmp_path, declared, has_variance):
    with BagReader(write_db3(tmp_path / "in.db3", declared, {"/altitude": (RANGE, [])})) as bag:
        fields = dict(type_conversion.get_connection_typestore(bag.connections[0]).fielddefs[RANGE][1])
    assert "range" in fields
    assert ("variance" in fields) == has_variance


def test_corrupt_message_does_not_select_the_definition():
    payloads = serialize_altitudes("jazzy")
    assert "variance" in distributions.select_definition(RANGE, "humble", [payloads[0][:9], *payloads]).data
