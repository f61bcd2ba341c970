import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from helpers import message_builders, network_streams
from helpers.bag_files import generate_dive_messages, read_messages_by_topic, write_bag
from helpers.common import REPOSITORY_ROOT, compute_mean_abs_error
from helpers.ros_graph import RosGraph

# isort: split
from rclpy.qos import DurabilityPolicy, QoSProfile
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, Image

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.network import live_source
from phys_mamba_ros.io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, IMAGE_MSGTYPE, decode_image


@pytest.mark.parametrize("scheme", ["udp", "rtsp"])
def test_live_h264_source_reconnects_without_logging_password(tmp_path, underwater_frame, scheme):
    port = network_streams.find_free_port()
    url = f"udp://127.0.0.1:{port}" if scheme == "udp" else f"rtsp://pilot:hunter2@127.0.0.1:{port}/live?key=hunter2"
    with RosGraph(tmp_path, f"source:={url}", "strength:=0") as graph:
        received = graph.collect_messages("restored/image_raw")
        for rgb in (underwater_frame, np.ascontiguousarray(underwater_frame[:120, :160, ::-1])):
            if scheme == "udp":
                camera = partial(network_streams.send_rtp, f"rtp://127.0.0.1:{port}?localaddr=127.0.0.1", rgb)
            else:
                camera = partial(network_streams.serve_rtsp, port, "pilot:hunter2", rgb)
            with network_streams.run_in_background(camera):
                graph.spin_until(
                    lambda rgb=rgb: received and decode_image(received[-1], IMAGE_MSGTYPE).rgb.shape == rgb.shape
                )
            assert compute_mean_abs_error(decode_image(received[-1], IMAGE_MSGTYPE).rgb, rgb) < 4
            graph.spin_until(lambda: "(retrying)" in graph.log)
        graph.find_child_process("play_node").kill()  # Launch logs the command line of a process that dies.
        # Wait for its successor, since Ctrl-C while Python starts would be a traceback.
        graph.spin_until(lambda: "(retrying)" in graph.log.partition("process has died")[2].partition("started")[2])
        assert graph.send_sigint() == 0 and "Traceback" not in graph.log
    assert not any("hunter2" in path.read_text() for path in tmp_path.rglob("*.log"))


@pytest.mark.parametrize(
    "url", ["rtsp://a:p@ss@cam:554/x", "rtsp://cam:554/user=a&password=b", "rtsp://cam:554?token=b"]
)
def test_sanitize_url_removes_credentials(url):
    assert live_source.sanitize_url(url) == "rtsp://cam:554"
    assert live_source.sanitize_url(f"{url}&pwd=a@secret") == "rtsp://..."


def test_directory_playback_loops_in_natural_order(tmp_path, underwater_frame):
    for number in (9, 10, 11):
        image_io.write_photo(tmp_path / f"in/{number}.png", image_io.Photo(underwater_frame[:number]))
    with RosGraph(tmp_path, f"source:={tmp_path / 'in'}", "rate:=10") as graph:
        received = graph.collect_messages("camera/image_raw")
        graph.spin_until(lambda: len(received) > 6)
    heights = "".join(f"{len(decode_image(data, IMAGE_MSGTYPE).rgb)}," for data in received[:7])
    assert heights in "9,10,11," * 4


def test_lockstep_replay_matches_offline_restoration(cli, tmp_path, clip):
    bag = write_bag(tmp_path / "in", generate_dive_messages(clip, 0, 24))
    with RosGraph(
        tmp_path, f"bag:={bag}", "lockstep:=true", f"record:={tmp_path / 'live'}", file="replay.launch.py"
    ) as graph:
        assert graph.process.wait(180) == 0 and "delivered 24 of 24 frames" in graph.log, graph.log
    assert cli("restore", bag, tmp_path / "offline").returncode == 0
    live = read_messages_by_topic(tmp_path / "live")
    offline = read_messages_by_topic(tmp_path / "offline")
    for name in ("image_raw", "camera_info"):
        for actual, expected in zip(
            live[f"{graph.namespace}/restored/{name}"], offline[f"/cam/restored/{name}"], strict=True
        ):
            assert abs(actual[0] - expected[0]) < 1000 and actual[1][: len(expected[1])] == expected[1]


def test_simulated_time_jumping_back_resets_smoothing(tmp_path, restorer, clip):
    """What `ros2 bag play --clock --loop` sends."""
    with RosGraph(tmp_path, "use_sim_time:=true") as graph:
        clock = graph.node.create_publisher(Clock, "/clock", 1)
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        received = graph.collect_messages("restored/image_raw")
        for index in (5, 6, 7, 0):
            stamp = 10 + index / 30
            clock_message = Clock()
            clock_message.clock.sec = 10
            clock_message.clock.nanosec = index * 10**9 // 30

            def publish_frame(clock_message=clock_message, stamp=stamp, index=index):
                clock.publish(clock_message)
                camera.publish(message_builders.make_raw_image(clip[index][0], stamp=stamp))

            graph.spin_until(
                lambda stamp=stamp: (
                    received and abs(decode_image(received[-1], IMAGE_MSGTYPE).header.stamp_s - stamp) < 1e-6
                ),
                publish_frame,
            )
        assert (
            compute_mean_abs_error(decode_image(received[-1], IMAGE_MSGTYPE).rgb, restorer.restore(clip[0][0])) < 0.01
        )
        # The node's timers keep running while simulated time is paused.
        graph.spin_until(lambda: "no frames on" in graph.log.rpartition("listening")[2])


def test_demo_restores_image_directory(tmp_path, restorer, underwater_frame):
    image_io.write_photo(tmp_path / "my dive/a.png", image_io.Photo(underwater_frame))
    command = [sys.executable, REPOSITORY_ROOT / "tools/demo.py", "my dive"]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"ROS_LOG_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "frames/s; latency" in result.stdout, result.stdout + result.stderr
    assert (
        compute_mean_abs_error(
            image_io.read_rgb(tmp_path / "demo.png")[60::2, 640::2], restorer.restore(underwater_frame)[30:]
        )
        < 0.01
    )


def test_play_node_uses_parameter_file_and_forwards_single_camera_info(tmp_path, underwater_frame):
    bag = write_bag(
        tmp_path / "in",
        [
            ("/c/camera_info", CAMERA_INFO_MSGTYPE, 1, message_builders.make_camera_info()),
            ("/c/i", IMAGE_MSGTYPE, 1, message_builders.make_raw_image(underwater_frame)),
            ("/c/i", IMAGE_MSGTYPE, 999, message_builders.make_raw_image(underwater_frame)),
        ],
    )
    (tmp_path / "p.yaml").write_text(
        "/**: {ros__parameters: {output_topic: o/i}}\n/**/restore: {ros__parameters: {input_topic: f/i}}"
    )
    with RosGraph(tmp_path, f"source:={bag}", f"params_file:={tmp_path / 'p.yaml'}") as graph:
        infos = graph.collect_messages(
            "o/camera_info", CameraInfo, QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        )
        assert graph.spin_until(lambda: infos)[0].startswith(message_builders.make_camera_info())


def test_lockstep_replay_fails_on_lost_frames(tmp_path, underwater_frame):
    entries = [
        (
            "/cam",
            IMAGE_MSGTYPE,
            1 + i,
            message_builders.make_raw_image(underwater_frame, stamp=i, **({"step": 1} if i else {})),
        )
        for i in range(100)
    ]
    with RosGraph(
        tmp_path, f"bag:={write_bag(tmp_path / 'in', entries)}", "lockstep:=true", file="replay.launch.py"
    ) as graph:
        assert graph.process.wait(120) != 0 and "99 of 100 frames did not come back" in graph.log
