"""The image subscriber: timeouts, publisher restarts, invalid frames, overload and camera_info."""

import itertools
import time

import numpy as np
import pytest
from helpers import message_builders
from helpers.ros_graph import (  # noqa: F401
    BEST_EFFORT_QOS,
    STAMP_COUNTER,
    RosGraph,
    camera_fixture,
    exchange_frame,
    graph_fixture,
    publish_until_received,
    rclpy,
    spawn_node,
    wait_for_status,
)

# isort: split
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.qos import QoSProfile
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, IMAGE_MSGTYPE, decode_image


def test_frame_timeout_lists_publishers_and_image_topics(graph):
    other = graph.node.create_publisher(CompressedImage, "elsewhere/compressed", 1)
    warning = f"no frames on {graph.namespace}/camera/image_raw; its publishers: none; image topics that exist: "
    graph.spin_until(lambda: f"{warning}{graph.namespace}/elsewhere/compressed\n" in graph.log)
    assert "no frames" in wait_for_status(graph, lambda level, _: level == DiagnosticStatus.WARN)[0].message
    graph.node.destroy_publisher(other)


def test_subscription_adapts_to_new_qos_and_message_type(graph, restorer, underwater_frame):
    def get_subscription_reliabilities():
        return [
            s.qos_profile.reliability
            for s in graph.node.get_subscriptions_info_by_topic(f"{graph.namespace}/camera/image_raw")
        ]

    for message_class, qos in (
        (Image, BEST_EFFORT_QOS),
        (Image, QoSProfile(depth=1)),
        (CompressedImage, QoSProfile(depth=1)),
    ):
        camera = graph.node.create_publisher(message_class, "camera/image_raw", qos)
        graph.spin_until(lambda qos=qos: get_subscription_reliabilities() == [qos.reliability])
        make_message = (
            (lambda s: message_builders.make_raw_image(underwater_frame, stamp=s))
            if message_class is Image
            else (
                lambda s: message_builders.make_compressed_image(
                    message_builders.encode_image_file(underwater_frame, ".png"), "png", s
                )
            )
        )
        assert np.array_equal(
            decode_image(publish_until_received(graph, camera, graph.out, make_message), IMAGE_MSGTYPE).rgb,
            restorer.restore(underwater_frame),
        )
        graph.node.destroy_publisher(camera)


def test_invalid_frames_are_logged_once_and_do_not_stop_node(graph, camera, restorer, underwater_frame):
    def make_valid_message(stamp):
        return message_builders.make_raw_image(underwater_frame, stamp=stamp)

    publish_until_received(graph, camera, graph.out, make_valid_message)
    wait_for_status(
        graph,
        lambda _, v: int(v["bad_frames"]) > 2,
        lambda: camera.publish(message_builders.make_raw_image(underwater_frame[..., :2], "rgb8")),
    )
    warning = f"{graph.namespace}/camera/image_raw: step is 640 but a rgb8 row"
    graph.wait_for_log(warning)
    assert graph.log.count(warning) == 1
    for data in message_builders.generate_malformed_images(underwater_frame[:20, :20], 1000):
        camera.publish(data)
        time.sleep(0.002)
    assert np.array_equal(
        decode_image(publish_until_received(graph, camera, graph.out, make_valid_message), IMAGE_MSGTYPE).rgb,
        restorer.restore(underwater_frame),
    )
    assert "Traceback" not in graph.log and "has died" not in graph.log and graph.log.count("WARN") < 200


def test_overload_keeps_newest_frame_and_counts_drops(graph, camera, underwater_frame):
    small = underwater_frame[:20, :20]
    node = graph.find_child_process("restore_node")
    exchange_frame(graph, camera, graph.out, small)
    initial_dropped_count = int(wait_for_status(graph, lambda _, values: values["rate_in_hz"] == "0.0")[1]["dropped"])
    graph.out.clear()
    # While it is busy with a large frame, six more arrive.
    camera.publish(message_builders.make_raw_image(np.zeros((4000, 8000), np.uint8), "bayer_rggb8", 1))
    graph.spin_until(
        lambda: node.cpu_percent(0.02) > 40 and camera.wait_for_all_acked(rclpy.duration.Duration(seconds=5))
    )
    for stamp in range(2, 8):
        camera.publish(message_builders.make_raw_image(small, stamp=stamp))
    graph.spin_until(lambda: graph.out and image_messages.parse_header(graph.out[-1], IMAGE_MSGTYPE).stamp_s == 7)
    _, values = wait_for_status(graph, lambda _, values: values["rate_in_hz"] == "0.0")
    assert (
        int(values["dropped"]) - initial_dropped_count >= 1
        and len(graph.out) + int(values["dropped"]) - initial_dropped_count <= 7
    )
    assert (
        values["backend"]
        and values["device"]
        and float(values["latency_p99_ms"]) >= float(values["latency_p50_ms"]) > 0
    )


@pytest.mark.parametrize("info_first", [True, False])
def test_camera_info_is_published_for_each_frame_at_high_rate(graph, camera, underwater_frame, info_first):
    publisher = graph.node.create_publisher(CameraInfo, "camera/camera_info", 100)
    small = underwater_frame[:16, :16]
    infos = graph.collect_messages("restored/camera_info", CameraInfo, 100)
    publish_until_received(graph, publisher, infos, message_builders.make_camera_info, CAMERA_INFO_MSGTYPE)
    exchange_frame(graph, camera, graph.out, small)

    def get_stamps(received, msgtype):
        return {image_messages.parse_header(data, msgtype).stamp_s for data in received}

    for _ in range(5):
        sent = list(itertools.islice(STAMP_COUNTER, 60))
        pairs = [
            [
                (publisher, message_builders.make_camera_info(stamp)),
                (camera, message_builders.make_raw_image(small, stamp=stamp)),
            ]
            for stamp in sent
        ]
        for target, data in (message for pair in pairs for message in (pair if info_first else pair[::-1])):
            target.publish(data)
        graph.spin_until(lambda sent=sent: sent[-1] in get_stamps(graph.out, IMAGE_MSGTYPE))
        graph.spin_until(
            lambda sent=sent: (
                get_stamps(graph.out, IMAGE_MSGTYPE) & set(sent) <= get_stamps(infos, CAMERA_INFO_MSGTYPE)
            ),
            timeout_s=30,
        )
    graph.node.destroy_publisher(publisher)


def test_subscription_switches_type_before_killed_publisher_expires(tmp_path, underwater_frame):
    code = """
camera = node.create_publisher(Image, "camera/image_raw", 1)
node.create_timer(0.05, lambda: camera.publish(Image(width=8, height=8, step=8, encoding="mono8", data=bytes(64))))
"""
    with RosGraph(tmp_path) as graph, spawn_node(graph, code) as first:
        received = graph.collect_messages("restored/image_raw")
        graph.spin_until(lambda: received)
        first.kill()
        second = graph.node.create_publisher(CompressedImage, "camera/image_raw", 1)
        publish_until_received(
            graph,
            second,
            received,
            lambda stamp: message_builders.make_compressed_image(
                message_builders.encode_image_file(underwater_frame), stamp=stamp
            ),
        )
        if "fastrtps" in rclpy.utilities.get_rmw_implementation_identifier():  # The dead one is listed for 20 s.
            assert graph.node.count_publishers(f"{graph.namespace}/camera/image_raw") == 2
