"""Publishing while a subscriber is dead or frozen."""

import signal

import cv2
import pytest
from helpers import message_builders
from helpers.ros_graph import RosGraph, publish_until_received, rclpy, spawn_node

# isort: split
from sensor_msgs.msg import Image


@pytest.mark.parametrize("signal_number", [signal.SIGSTOP, signal.SIGKILL])
def test_fallback_publisher_bypasses_dead_reliable_subscriber(tmp_path, underwater_frame, signal_number):
    if "fastrtps" not in rclpy.utilities.get_rmw_implementation_identifier():
        pytest.skip("only Fast DDS needs a second publisher")
    large = cv2.resize(underwater_frame, (1280, 720))
    viewer_code = 'node.create_subscription(Image, "restored/image_raw", lambda _: print(flush=True), 10, raw=True)'
    with RosGraph(tmp_path) as graph, spawn_node(graph, viewer_code) as viewer:
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        received = graph.collect_messages("restored/image_raw")

        def exchange_large_frame():
            return publish_until_received(
                graph, camera, received, lambda stamp: message_builders.make_raw_image(large, stamp=stamp)
            )

        def count_publishers():
            return graph.node.count_publishers(f"{graph.namespace}/restored/image_raw")

        graph.spin_until(viewer.stdout.read, exchange_large_frame)
        assert len({exchange_large_frame() for _ in range(5)}) == 5
        viewer.send_signal(signal_number)
        graph.spin_until(
            lambda: exchange_large_frame() and "using a second publisher" in graph.log and count_publishers() == 2
        )
        assert len({exchange_large_frame() for _ in range(30)}) == 30
        if signal_number == signal.SIGSTOP:
            viewer.stdout.read()
            viewer.send_signal(signal.SIGCONT)
            graph.spin_until(lambda: exchange_large_frame() and count_publishers() == 1)
            graph.spin_until(viewer.stdout.read, exchange_large_frame)
        assert graph.send_sigint() == 0 and "Traceback" not in graph.log
