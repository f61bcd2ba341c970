"""Compatibility with rosbag2: the bags that it records, and the rules of its player."""

import sqlite3
from contextlib import closing

import pytest
from helpers import mcap_files, message_builders
from helpers.bag_files import read_messages_by_topic, write_bag
from mcap.reader import make_reader
from rosbags import rosbag1
from rosbags.convert.converter import default_message
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.bags import bag_paths, bag_writer, topic_selection, type_conversion
from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.bags.topic_names import TopicNameAllocator, to_ros2_topic
from phys_mamba_ros.io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, IMAGE_MSGTYPE, get_standard_typestore
from phys_mamba_ros.io.ros_messages.range_messages import RANGE_MSGTYPE

NON_ROS_TOPICS = {
    "/json": mcap_files.McapTopic(("Depth", "jsonschema", b"{}"), "json", [b"{}"]),
    "/schemaless": mcap_files.McapTopic(None, "cdr", [b"\0\1\0\0"]),
}
THEORA_TOPIC = mcap_files.McapTopic(("theora_image_transport/msg/Packet", "", b""), "cdr", [b"\0\1\0\0"])


def write_split(path, log_time_ns):
    path.parent.mkdir(exist_ok=True)
    topic = mcap_files.make_ros2_topic(CAMERA_INFO_MSGTYPE, [message_builders.make_camera_info()], times=[log_time_ns])
    mcap_files.write_mcap(path, {"/info": topic})


def read_log_times(path):
    with BagReader(path) as bag:
        return [message.log_time_ns for message in bag.iter_messages()]


def test_lyrical_splits_are_one_recording(tmp_path):
    directory = tmp_path / "dive_2_2026_05_22-10_30_00"
    for counter in (0, 2, 10):
        write_split(directory / f"{counter}_dive_2_2026_05_22-10_{30 + counter}_00.mcap", 100 + counter)
    (directory / "screenshot.jpg").write_bytes(message_builders.encode_image_file(message_builders.SCENE_IMAGE))
    assert bag_paths.is_bag(directory)
    assert read_log_times(directory) == [100, 102, 110]


def test_camera_raw_directory_with_a_log_file_is_not_a_bag(tmp_path):
    write_split(tmp_path / "telemetry.mcap", 100)
    (tmp_path / "reef.CR3").touch()
    assert not bag_paths.is_bag(tmp_path)


def test_lyrical_recordings_with_one_prefix_are_not_merged(tmp_path):
    names = ["0_rosbag2_2026_05_22-10_30_00.mcap", "0_rosbag2_2026_05_23-08_00_00.mcap"]
    write_split(tmp_path / names[0], 100)
    write_split(tmp_path / names[1], 200)
    with pytest.raises(PhysMambaError, match="not named as splits of one recording"):
        read_log_times(tmp_path)
    (tmp_path / "metadata.yaml").write_text(f"rosbag2_bagfile_information:\n  relative_file_paths: [{names[1]}]")
    assert read_log_times(tmp_path) == [200]


@pytest.mark.parametrize("encoding", ["", "unknown"])
def test_empty_definition_does_not_prevent_indexed_reading(tmp_path, encoding):
    entries = [("/altitude", "rov/msg/Altitude", stamp, b"\0\1\0\0" + bytes(4)) for stamp in (3, 1, 2)]
    directory = write_bag(tmp_path / "in", entries, "SQLITE3")
    with closing(sqlite3.connect(directory / "in.db3")) as database, database:
        database.execute("UPDATE message_definitions SET encoding = ?, encoded_message_definition = ''", [encoding])
    with BagReader(directory) as bag:
        assert [message.log_time_ns // 10**9 for message in bag.iter_messages()] == [1, 2, 3]
        assert [connection.msgcount for connection in bag.connections] == [3]
        assert not bag.read_errors


@pytest.mark.parametrize(
    ("topic", "expected"),
    [
        ("/cam/0/image_raw", "/cam/n0/image_raw"),
        ("3d/points", "n3d/points"),
        ("/front-cam//image raw/", "/front_cam/image_raw"),
        ("~/caméra", "_/cam_ra"),
        ("/", "/unnamed"),
        ("/fibonacci/_action/status", "/fibonacci/_action/status"),
    ],
)
def test_to_ros2_topic(topic, expected):
    assert to_ros2_topic(topic) == expected


def test_assigned_names_are_unique():
    allocator = TopicNameAllocator(["/a-b", "/a_b"])
    requests = [("/a-b", "A"), ("/a_b", "A"), ("/a_b", "B"), ("/a-b", "A")]
    assert [allocator.assign_name(*request) for request in requests] == ["/a_b_2", "/a_b", "/a_b_3", "/a_b_2"]


@pytest.mark.parametrize(
    ("output_name", "namespace"), [("out.mcap", "/cam/n0"), ("out.db3", "/cam/n0"), ("out.bag", "/cam/0")]
)
def test_ros1_topic_names_are_renamed_only_for_ros2(cli, tmp_path, output_name, namespace):
    data = message_builders.make_raw_image(message_builders.SCENE_IMAGE)
    with rosbag1.Writer(tmp_path / "in.bag") as writer:
        typestore = get_typestore(Stores.ROS1_NOETIC)
        connection = writer.add_connection("/cam/0/image_raw", IMAGE_MSGTYPE, typestore=typestore)
        writer.write(connection, 1, get_standard_typestore().cdr_to_ros1(data, IMAGE_MSGTYPE))
    result = cli("restore", tmp_path / "in.bag", tmp_path / output_name)
    assert result.returncode == 0
    assert f"/cam/0/image_raw -> {namespace}/restored/image_raw" in result.stderr
    assert result.stderr.count("no field seq") == (0 if output_name == "out.bag" else 1)
    topics = set(read_messages_by_topic(tmp_path / output_name))
    assert topics == {f"{namespace}/image_raw", f"{namespace}/restored/image_raw"}


@pytest.mark.parametrize(
    ("output_name", "storage_name"), [("out", "out/out.mcap"), ("out.db3", "out.db3"), ("out.bag", "out.bag")]
)
def test_non_ros_channels_round_trip_through_sidecar(cli, tmp_path, output_name, storage_name):
    source = mcap_files.write_mcap(tmp_path / "in.mcap", {"/cam": mcap_files.make_camera_topic()} | NON_ROS_TOPICS)
    expected = {name: topic for name, topic in mcap_files.read_mcap(source).items() if name in NON_ROS_TOPICS}
    result = cli("restore", source, tmp_path / output_name)
    assert result.returncode == 0
    assert "/json, which is json" in result.stderr
    assert "/schemaless, which has no schema" in result.stderr
    assert list(read_messages_by_topic(tmp_path / output_name)) == ["/cam", "/restored/cam"]
    assert mcap_files.read_mcap(tmp_path / f"{storage_name}.sidecar.mcap") == expected
    log_times = read_log_times(tmp_path / output_name)
    assert len(log_times) == 8 and log_times == sorted(log_times)
    assert cli("restore", tmp_path / output_name, tmp_path / "copy.db3", "--replace").returncode == 0
    assert mcap_files.read_mcap(tmp_path / "copy.db3.sidecar.mcap") == expected


@pytest.mark.parametrize("output_name", ["out", "out.db3"])
def test_sidecar_is_replaced_with_its_bag(cli, tmp_path, output_name):
    camera = {"/cam": mcap_files.make_camera_topic()}
    cli("restore", mcap_files.write_mcap(tmp_path / "a.mcap", camera | NON_ROS_TOPICS), tmp_path / output_name)
    assert len(list(tmp_path.rglob("*.sidecar.mcap"))) == 1
    arguments = "restore", mcap_files.write_mcap(tmp_path / "b.mcap", camera), tmp_path / output_name
    if output_name == "out.db3":
        (tmp_path / output_name).unlink()
    assert "exists; --force" in cli(*arguments).stderr
    assert cli(*arguments, "--force").returncode == 0
    assert not list(tmp_path.rglob("*.sidecar.mcap"))


def test_non_ros_camera_is_restored_to_a_directory(cli, tmp_path):
    image_file = message_builders.encode_image_file(message_builders.SCENE_IMAGE)
    fields = {"timestamp": (1, 0), "frame_id": "optical", "data": image_file, "format": "jpeg"}
    topic = mcap_files.FoxgloveCodec("CompressedImage", "protobuf").make_topic([fields])
    source = mcap_files.write_mcap(tmp_path / "in.mcap", {"/cam": topic}, profile="")
    assert cli("restore", source, tmp_path / "out").returncode == 0
    with BagReader(tmp_path / "out") as bag:
        assert [message.connection.topic for message in bag.iter_messages()] == ["/cam", "/restored/cam"]
        assert not bag.read_errors


@pytest.mark.parametrize("topic", NON_ROS_TOPICS)
def test_mcap_with_non_ros_channel_is_not_labelled_ros2(cli, tmp_path, topic):
    topics = {"/cam": mcap_files.make_camera_topic(), topic: NON_ROS_TOPICS[topic]}
    result = cli("restore", mcap_files.write_mcap(tmp_path / "in.mcap", topics), tmp_path / "out.mcap")
    assert "rosbag2 cannot play out.mcap" in result.stderr
    assert mcap_files.read_mcap(tmp_path / "out.mcap")[topic].payloads == topics[topic].payloads
    with (tmp_path / "out.mcap").open("rb") as file:
        assert make_reader(file).get_header().profile == ""


def test_dropped_field_is_logged(tmp_path, caplog):
    with bag_writer.create_bag(tmp_path / "out.bag") as writer:
        writer.add_connection(bag_writer.create_standard_connection("/altitude", RANGE_MSGTYPE))
        writer.add_connection(bag_writer.create_standard_connection("/info", CAMERA_INFO_MSGTYPE))
    assert caplog.messages == [f"/altitude: dropping the fields that ROS 1's {RANGE_MSGTYPE} lacks: variance"]


def test_nested_dropped_fields_are_listed():
    connection = bag_writer.create_standard_connection("/markers", "visualization_msgs/msg/MarkerArray")
    dropped_fields = type_conversion.convert_connection_to_ros1(connection).dropped_fields
    assert dropped_fields == tuple(
        f"markers.{name}" for name in ("texture_resource", "texture", "uv_coordinates", "mesh_file")
    )


@pytest.mark.parametrize("output_name", ["out.mcap", "out.db3", "out.bag"])
def test_humble_range_with_jazzy_definition_is_decodable(cli, tmp_path, output_name):
    """Release 0.6.0 wrote such files from Humble bags."""
    humble_typestore = get_typestore(Stores.ROS2_HUMBLE)
    message = default_message(humble_typestore, RANGE_MSGTYPE)
    vars(message).update(header=message_builders.make_header(1), max_range=50.0, range=2.5)
    range_topic = mcap_files.make_ros2_topic(
        RANGE_MSGTYPE, [bytes(humble_typestore.serialize_cdr(message, RANGE_MSGTYPE))]
    )
    source = mcap_files.write_mcap(
        tmp_path / "in.mcap", {"/cam": mcap_files.make_camera_topic(), "/altitude": range_topic}
    )
    result = cli("restore", source, tmp_path / output_name, "--range", "/altitude")
    assert result.returncode == 0
    assert "warning" not in result.stderr
    with AnyReader([tmp_path / output_name]) as reader:
        altitudes = [
            reader.deserialize(data, c.msgtype).range for c, _, data in reader.messages() if c.topic == "/altitude"
        ]
    assert altitudes == [2.5]


@pytest.mark.parametrize("requested_topics", [None, ["cam/theora"]])
def test_undecodable_theora_topic_is_rejected_by_name(tmp_path, requested_topics):
    path = mcap_files.write_mcap(tmp_path / "in.mcap", {"/cam/theora": THEORA_TOPIC})
    with BagReader(path) as bag, pytest.raises(PhysMambaError, match="/cam/theora is Theora video without its header"):
        topic_selection.select_cameras(bag, requested_topics)


def test_undecodable_theora_topic_is_logged_if_another_camera_exists(tmp_path, caplog):
    path = mcap_files.write_mcap(
        tmp_path / "in.mcap", {"/aft/theora": THEORA_TOPIC, "/cam": mcap_files.make_camera_topic()}
    )
    with BagReader(path) as bag:
        assert [camera.topic for camera in topic_selection.select_cameras(bag)] == ["/cam"]
    assert "/aft/theora is Theora video" in caplog.text
