"""Replay of several cameras and a range topic."""

import numpy as np
import pytest
from helpers.bag_files import read_messages_by_topic, write_bag
from helpers.message_builders import make_raw_image
from helpers.ros_graph import RosGraph

# isort: split
from rclpy.serialization import deserialize_message
from rosbags.rosbag1 import Writer
from rosbags.typesys import Stores, get_typestore
from sensor_msgs.msg import Range

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE, decode_image
from phys_mamba_ros.io.ros_messages.range_messages import RANGE_MSGTYPE
from phys_mamba_ros.nodes import bag_playback


@pytest.fixture
def stereo_bag(tmp_path, clip):
    """A depth image, the right frame and the left frame, for each of three stamps."""
    depth = np.geomspace(3, 1, 45, dtype=np.float32)[:, None].repeat(70, 1)
    entries = []
    for index, (rgb, _) in enumerate(clip[:3]):
        for topic, pixels in {"/depth": depth, "/right/image": rgb[:, 40:], "/left/image": rgb[:, :-40]}.items():
            data = make_raw_image(pixels, "32FC1" if topic == "/depth" else "rgb8", 1 + index / 10)
            entries.append((topic, IMAGE_MSGTYPE, 1 + len(entries) / 100, data))
    return write_bag(tmp_path / "in", entries)


def test_replay_of_stereo_and_depth_matches_offline_output(cli, tmp_path, stereo_bag):
    arguments = (
        f"bag:={stereo_bag}",
        f"record:={tmp_path / 'live'}",
        "input_topic:=left/image,right/image",
        "output_topic:=left/restored/image,right/restored/image",
        "range_topic:=depth",
        "stereo:=true",
        "lockstep:=true",
    )
    assert cli("restore", stereo_bag, tmp_path / "offline", "--stereo", "--range", "depth").returncode == 0
    with RosGraph(tmp_path, *arguments, file="replay.launch.py") as graph:
        assert graph.process.wait(180) == 0 and graph.log.count("delivered 3 of 3 frames") == 2, graph.log
        assert "no range near" not in graph.log

    def read_frames(name, topic):
        return [decode_image(data, IMAGE_MSGTYPE).rgb for _, data, _ in read_messages_by_topic(tmp_path / name)[topic]]

    for topic in ("/left/restored/image", "/right/restored/image"):
        assert np.array_equal(read_frames("live", graph.namespace + topic), read_frames("offline", topic))


@pytest.mark.parametrize(
    ("bag_topic", "input_topics", "expected"),
    [
        ("", ["/rov/right/image", "/rov/left/image"], ["/right/image", "/left/image"]),
        ("", ["/a", "/b"], ["/left/image", "/right/image"]),
        ("right/image, left/image", ["/a", "/b"], ["right/image", "left/image"]),
    ],
)
def test_select_camera_topics_matches_by_name_or_order(stereo_bag, bag_topic, input_topics, expected):
    assert bag_playback.select_camera_topics(stereo_bag, bag_topic, input_topics) == expected


def test_topic_selection_errors_name_the_cause(stereo_bag):
    with pytest.raises(PhysMambaError, match="are /left/image, /right/image; choose 3 with bag_topic"):
        bag_playback.select_camera_topics(stereo_bag, "", ["/a", "/b", "/c"])
    with pytest.raises(PhysMambaError, match="bag_topic is 'left/image'; expected 2 topics"):
        bag_playback.select_camera_topics(stereo_bag, "left/image", ["/a", "/b"])
    with pytest.raises(PhysMambaError, match="altitude is not among its depth and Range topics: /depth"):
        bag_playback.select_range_topic(stereo_bag, "altitude", "/rov/altitude")


def test_iter_range_messages_converts_range_without_variance(tmp_path):
    typestore = get_typestore(Stores.ROS1_NOETIC)
    stamp = typestore.types["builtin_interfaces/msg/Time"](7, 5)
    header = typestore.types["std_msgs/msg/Header"](0, stamp, "dvl")
    recorded = typestore.types[RANGE_MSGTYPE](header, 0, 0.5, 0.25, 50.0, 1.5)
    with Writer(tmp_path / "in.bag") as writer:
        connection = writer.add_connection("/altitude", RANGE_MSGTYPE, typestore=typestore)
        writer.write(connection, 7 * 10**9, typestore.serialize_ros1(recorded, RANGE_MSGTYPE))
    (message,) = bag_playback.iter_range_messages(tmp_path / "in.bag", "altitude")
    actual = deserialize_message(message.data, Range)
    assert (actual.range, actual.max_range, actual.header.stamp.nanosec, actual.header.frame_id) == (1.5, 50, 5, "dvl")
