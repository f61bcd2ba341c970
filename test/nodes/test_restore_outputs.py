"""What the restore node publishes for a frame."""

import cv2
import numpy as np
import pytest
from helpers import message_builders
from helpers.common import compute_mean_abs_error
from helpers.ros_graph import (  # noqa: F401
    BEST_EFFORT_QOS,
    STAMP_COUNTER,
    RosGraph,
    camera_fixture,
    exchange_frame,
    graph_fixture,
    publish_until_received,
    set_parameter,
    wait_for_status,
)

# isort: split
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import CameraInfo, CompressedImage, Image

from phys_mamba_ros import Restorer
from phys_mamba_ros.io.image.image_io import to_8_bit
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.ros_messages.image_messages import COMPRESSED_IMAGE_MSGTYPE, IMAGE_MSGTYPE, decode_image
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.runtime.devices import count_gpus


def test_output_matches_restorer_for_reliable_and_best_effort_subscribers(graph, camera, restorer, underwater_frame):
    best_effort_received = graph.collect_messages("restored/image_raw", qos=BEST_EFFORT_QOS)
    for received in (graph.out, best_effort_received):
        data = publish_until_received(
            graph,
            camera,
            received,
            lambda stamp: message_builders.make_raw_image(underwater_frame[..., ::-1], "bgr8", stamp),
        )
        image = deserialize_message(data, Image)
        assert (image.encoding, image.width, image.height, image.step, image.header.frame_id) == (
            "rgb8",
            320,
            180,
            960,
            "optical",
        )
        assert bytes(image.data) == restorer.restore(underwater_frame).tobytes()


def test_encoding_and_size_may_change_mid_stream(graph, camera, restorer, underwater_frame):
    for index, name in enumerate(["nv12", "mono16", "bayer_gbrg8", "yuv422"]):
        pixels = message_builders.make_pixels_by_encoding(cv2.resize(underwater_frame, (160 * (index + 1), 120)))[name]
        out = decode_image(
            publish_until_received(
                graph,
                camera,
                graph.out,
                lambda stamp, p=pixels, n=name: message_builders.make_raw_image(p, n, stamp, row_padding=3),
            ),
            IMAGE_MSGTYPE,
        )
        assert out.mono == (name == "mono16")
        sent = image_messages.ImageDecoder("", 16)(message_builders.make_raw_image(pixels, name), IMAGE_MSGTYPE).rgb
        assert np.array_equal(out.rgb, to_8_bit(restorer.restore(sent)))


def test_bit_depth_is_detected_after_black_first_frame(graph, camera, restorer, underwater_frame):
    for frame in (underwater_frame * 0, underwater_frame):
        pixels = (frame / 255 * 4095).round().astype(np.uint16)
        out = decode_image(
            publish_until_received(
                graph, camera, graph.out, lambda stamp, p=pixels: message_builders.make_raw_image(p, "rgb16", stamp)
            ),
            IMAGE_MSGTYPE,
        )
    assert compute_mean_abs_error(out.rgb, restorer.restore(underwater_frame)) < 1.5


def test_optional_outputs_and_camera_info(graph, camera, restorer, underwater_frame):
    def receive_output(name, msgtype):
        received = graph.collect_messages(
            f"restored/image_raw/{name}", Image if msgtype == IMAGE_MSGTYPE else CompressedImage
        )
        return decode_image(
            publish_until_received(
                graph,
                camera,
                received,
                lambda stamp: message_builders.make_raw_image(underwater_frame, stamp=stamp),
                msgtype,
            ),
            msgtype,
        ).rgb

    assert (
        compute_mean_abs_error(
            receive_output("compressed", COMPRESSED_IMAGE_MSGTYPE), restorer.restore(underwater_frame)
        )
        < 6
    )
    assert np.array_equal(
        receive_output("side_by_side", IMAGE_MSGTYPE), np.hstack([underwater_frame, restorer.restore(underwater_frame)])
    )
    assert (
        compute_mean_abs_error(
            receive_output("transmission", IMAGE_MSGTYPE).mean(),
            255 * restorer.estimate(underwater_frame).transmission.mean(),
        )
        < 2
    )
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    graph.node.create_publisher(CameraInfo, "camera/camera_info", latched).publish(message_builders.make_camera_info())
    infos = graph.collect_messages("restored/camera_info", CameraInfo, latched, raw=False)
    assert list(graph.spin_until(lambda: infos)[0].k) == list(range(9))


def test_cpu_node_does_not_load_pytorch(graph, camera, underwater_frame):
    if count_gpus():
        pytest.skip("a GPU is run through PyTorch")
    transmission = graph.collect_messages("restored/image_raw/transmission")
    for look in ("natural", "vivid", "clear"):
        assert set_parameter(graph, "look", look).successful
        exchange_frame(graph, camera, transmission, underwater_frame)
    libraries = " ".join(entry.path for entry in graph.find_child_process("restore_node").memory_maps())
    assert "onnxruntime" in libraries and "libtorch" not in libraries


def test_mask_parameter_leaves_masked_pixels_unchanged(tmp_path, underwater_frame):
    mask = np.full(underwater_frame.shape[:2], 255, np.uint8)
    mask[:40] = 0
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    with RosGraph(tmp_path, f"mask:={tmp_path / 'mask.png'}", "smoothing:=0") as graph:
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        received = graph.collect_messages("restored/image_raw")
        out = exchange_frame(graph, camera, received, underwater_frame)
    assert np.array_equal(out[:40], underwater_frame[:40]) and np.array_equal(
        out, Restorer(mask=mask).restore(underwater_frame)
    )


def test_stereo_with_one_camera_logs_warning(tmp_path):
    with RosGraph(tmp_path, "stereo:=true") as graph:
        graph.spin_until(lambda: "stereo is on, but there is one camera" in graph.log)


def test_stereo_pair_from_parameter_file_with_overrides(tmp_path, underwater_frame):
    (tmp_path / "p.yaml").write_bytes(
        "\ufeff/**:\r\n  ros__parameters:\r\n    input_topic: [/left/i, /right/i]\r\n    output_topic: l/o, r/o\r\n"
        "    stereo:\ttrue\r\n    strength: '0'\r\n    imu_topic: /imu\r\n    bits: 12\r\n"
        "    qos_overrides./left/i.subscription.reliability: best_effort\r\n".encode()
    )
    with RosGraph(tmp_path, f"params_file:={tmp_path / 'p.yaml'}", "strength:=1", "denoise:=0") as graph:
        cameras = [graph.node.create_publisher(Image, topic, 1) for topic in ("/left/i", "/right/i")]
        left = graph.collect_messages("l/o")
        right = graph.collect_messages("r/o")

        def send_pair():
            stamp = next(STAMP_COUNTER)
            for camera, view in zip(cameras, (underwater_frame[:, :-40], underwater_frame[:, 40:]), strict=True):
                camera.publish(message_builders.make_raw_image(view, stamp=stamp))

        graph.spin_until(
            lambda: (
                left
                and right
                and image_messages.parse_header(left[-1], IMAGE_MSGTYPE)
                == image_messages.parse_header(right[-1], IMAGE_MSGTYPE)
            ),
            send_pair,
        )
        left = decode_image(left[-1], IMAGE_MSGTYPE).rgb
        right = decode_image(right[-1], IMAGE_MSGTYPE).rgb
        assert (
            np.array_equal(left[:, 41:-1], right[:, 1:-41])
            and compute_mean_abs_error(left, underwater_frame[:, :-40]) > 5
        )
        assert (
            graph.node.get_subscriptions_info_by_topic("/left/i")[0].qos_profile.reliability
            == ReliabilityPolicy.BEST_EFFORT
        )

        def send_dark_pair():
            stamp = next(STAMP_COUNTER)
            for camera, view in zip(cameras, (underwater_frame * 0, underwater_frame), strict=True):
                camera.publish(message_builders.make_raw_image(view, stamp=stamp))

        reports = graph.collect_messages("/diagnostics", DiagnosticArray, raw=False)
        graph.spin_until(
            lambda: any("cameras disagree" in s.message for r in reports for s in r.status), send_dark_pair
        )
        graph.wait_for_log("/right/i: restored on its own")

        def send_mixed_pair():
            stamp = next(STAMP_COUNTER)
            cameras[0].publish(message_builders.make_raw_image(underwater_frame[..., 1], "mono8", stamp))
            cameras[1].publish(message_builders.make_raw_image(underwater_frame.astype(np.uint16) * 16, "rgb16", stamp))

        right_received = graph.collect_messages("r/o")
        graph.spin_until(
            lambda: (
                sum(decode_image(data, IMAGE_MSGTYPE).rgb.shape == underwater_frame.shape for data in right_received)
                > 2
            ),
            send_mixed_pair,
        )
        assert np.abs(decode_image(right_received[-1], IMAGE_MSGTYPE).rgb.mean((0, 1)) - right.mean((0, 1))).max() < 15


def test_model_failure_publishes_raw_frames_until_recovery(tmp_path, restorer, underwater_frame):
    network = checkpoint.load_network(checkpoint.get_bundled_checkpoint_path("vivid")).requires_grad_(False)
    # Finite weights whose output overflows for the second look alone.
    network.looks.weight[1] = 0
    network.looks.weight[1, 0] = 6e4
    network.norm.weight[0] = 6e37
    network.norm.bias[0] = 0
    for guide in network.guides.values():
        for layer in filter(None, (guide.shift, guide.gates)):
            layer.weight[:, 0] = 0
    checkpoint.save_checkpoint(network, tmp_path / "w.safetensors")
    with RosGraph(tmp_path, f"weights:={tmp_path / 'w.safetensors'}", "look:=vivid") as graph:
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        received = graph.collect_messages("restored/image_raw")

        def restore_frame():
            return exchange_frame(graph, camera, received, underwater_frame)

        assert np.array_equal(restore_frame(), underwater_frame)
        assert "not finite" in wait_for_status(graph, lambda level, _: level == DiagnosticStatus.ERROR)[0].message
        set_parameter(graph, "look", "natural")
        assert compute_mean_abs_error(restore_frame(), underwater_frame) > 5
        wait_for_status(graph, lambda level, _: level == DiagnosticStatus.OK, restore_frame)
