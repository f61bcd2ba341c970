import numpy as np
from helpers import message_builders
from helpers.bag_files import read_messages_by_topic, write_bag
from helpers.common import REPOSITORY_ROOT, compute_mean_abs_error
from helpers.ros_graph import Image, RosGraph, publish_until_received, restore_through_node, set_parameter
from helpers.survey_images import simulate_photo
from sensor_msgs.msg import Range

from phys_mamba_ros import Restorer
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE, decode_image

CALIBRATION = REPOSITORY_ROOT / "test/stored/calibration_1_shipped.yaml"


def test_node_matches_offline_output_with_stereo_calibration_and_depth(cli, clip, tmp_path):
    entries = []
    depth = np.geomspace(3, 1, 45, dtype=np.float32)[:, None].repeat(70, 1)
    for index, (rgb, _) in enumerate(clip[:3]):
        stamp = 1 + index / 10
        for topic, pixels in {"depth": depth, "left/image": rgb[:, :-40], "right/image": rgb[:, 40:]}.items():
            data = message_builders.make_raw_image(pixels, "32FC1" if topic == "depth" else "rgb8", stamp)
            entries.append((f"/{topic}", IMAGE_MSGTYPE, 1 + len(entries) / 100, data))
    options = "--stereo", "--range", "depth", "--calibration", CALIBRATION
    assert cli("restore", write_bag(tmp_path / "in", entries), tmp_path / "out", *options).returncode == 0

    topics = "input_topic:=left/image,right/image", "output_topic:=left/restored/image,right/restored/image"
    with RosGraph(tmp_path, *topics, "stereo:=true", "range_topic:=depth", f"calibration:={CALIBRATION}") as graph:
        publishers = {topic: graph.node.create_publisher(Image, topic[1:], 10) for topic, *_ in entries[:3]}
        outputs = {side: graph.collect_messages(f"{side}/restored/image") for side in ("left", "right")}
        graph.spin_until(lambda: all(publisher.get_subscription_count() for publisher in publishers.values()))
        for (
            side,
            received,
        ) in outputs.items():  # A stamp that goes back resets the smoothing, so these frames have no effect.
            publish_until_received(
                graph,
                publishers[f"/{side}/image"],
                received,
                lambda stamp: message_builders.make_raw_image(clip[0][0], stamp=stamp),
            )
        for topic, _, _, data in sorted(entries, key=lambda entry: entry[0] != "/depth"):
            publishers[topic].publish(data)
            publishers[topic].wait_for_all_acked()
            if received := outputs.get(topic.split("/")[1]):
                header = decode_image(data, IMAGE_MSGTYPE).header
                graph.spin_until(
                    lambda received=received, header=header: decode_image(received[-1], IMAGE_MSGTYPE).header == header
                )
    for side, received in outputs.items():
        recorded = [
            decode_image(data, IMAGE_MSGTYPE).rgb
            for _, data, _ in read_messages_by_topic(tmp_path / "out")[f"/{side}/restored/image"]
        ]
        assert np.array_equal([decode_image(data, IMAGE_MSGTYPE).rgb for data in received[-3:]], recorded)


def test_range_topic_reduces_color_drift_and_lock_ignores_distant_content(restorer, clip, tmp_path):
    near, far = (simulate_photo(clip[0][1], altitude_m) for altitude_m in (0.6, 1.6))
    with RosGraph(tmp_path, "range_topic:=altitude", "smoothing:=0") as graph:
        camera = graph.node.create_publisher(Image, "camera/image_raw", 10)
        received = graph.collect_messages("restored/image_raw")

        def restore_frame(rgb, altitude_m=None):
            def make_message(stamp):
                if altitude_m:
                    altitude = Range(range=altitude_m, max_range=50.0)
                    altitude.header.stamp.sec = stamp
                    altimeter.publish(altitude)
                    altimeter.wait_for_all_acked()
                return message_builders.make_raw_image(rgb, stamp=stamp)

            return decode_image(publish_until_received(graph, camera, received, make_message), IMAGE_MSGTYPE).rgb

        assert np.array_equal(restore_frame(near), restorer.restore(near))
        graph.spin_until(lambda: "no range near" in graph.log)
        altimeter = graph.node.create_publisher(Range, "altitude", 10)
        graph.spin_until(altimeter.get_subscription_count)
        pair = [restore_frame(rgb, altitude_m) for rgb, altitude_m in ((near, 0.6), (far, 1.6)) * 3][-2:]
        assert compute_mean_abs_error(*pair) < 0.85 * compute_mean_abs_error(
            restorer.restore(near), restorer.restore(far)
        )

        assert set_parameter(graph, "lock", True).successful
        locked = restore_frame(near, 0.6)
        changed = near.copy()
        changed[:, :60] = 200, 60, 40
        assert compute_mean_abs_error(locked, near) > 15
        for _ in range(4):  # The last frame is too long after the last altitude to use it.
            locked = restore_frame(near)
        assert compute_mean_abs_error(restore_frame(changed)[:, 220:], locked[:, 220:]) < 0.01
        assert set_parameter(graph, "lock", False).successful
        assert np.array_equal(restore_frame(far), restorer.restore(far))


def test_lock_file_gives_api_result_and_fixes_look(underwater_frame, tmp_path):
    path = tmp_path / "site.lock"
    locked = Restorer(device="cpu", look="natural").locked([underwater_frame[::-1]])
    locked.write_lock(path)
    with RosGraph(tmp_path, f"lock_file:={path}") as graph:
        assert np.array_equal(restore_through_node(graph, underwater_frame), locked.restore(underwater_frame))
        assert "locked to the natural look" in set_parameter(graph, "look", "clear").reason
