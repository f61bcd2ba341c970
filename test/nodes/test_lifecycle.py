"""Lifecycle transitions, and the state that survives a respawn."""

import socket
from pathlib import Path

import numpy as np
import pytest
from helpers import network_streams
from helpers.ros_graph import (
    Image,
    RosGraph,
    exchange_frame,
    get_parameters,
    restore_through_node,
    set_parameter,
    wait_for_status,
)

# isort: split
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from std_srvs.srv import SetBool

from phys_mamba_ros.io.image import image_io


def request_transition(graph, transition_id, node_name="restore"):
    """Send the request once, since a transition is not idempotent."""
    client = graph.node.create_client(ChangeState, f"{node_name}/change_state")
    graph.spin_until(client.service_is_ready)
    get_state(graph, node_name)  # A round trip shows that discovery is complete in both directions.
    future = client.call_async(ChangeState.Request(transition=Transition(id=transition_id)))
    graph.spin_until(future.done)
    return future.result().success


def get_state(graph, node_name="restore"):
    return graph.call_service(GetState, f"{node_name}/get_state").current_state.label


def count_endpoints(graph):
    publisher_count = graph.node.count_publishers(f"{graph.namespace}/restored/image_raw")
    return publisher_count, graph.node.count_subscribers(f"{graph.namespace}/camera/image_raw")


def kill_node(graph, restart_count):
    graph.find_child_process("restore_node").kill()
    graph.spin_until(lambda: f"restart {restart_count}: resuming" in graph.log)


def test_managed_node_has_topics_only_while_active(tmp_path, restorer, underwater_frame):
    video_out = f"video_out:=http://127.0.0.1:{network_streams.find_free_port()}"
    with RosGraph(tmp_path, "autostart:=false", "smoothing:=0", video_out) as graph:
        assert get_state(graph) == "unconfigured"
        assert not request_transition(graph, Transition.TRANSITION_ACTIVATE)
        assert set_parameter(graph, "look", "grim").successful  # It is validated when the weights load.
        assert not request_transition(graph, Transition.TRANSITION_CONFIGURE)
        assert get_state(graph) == "unconfigured"
        graph.wait_for_log("'grim'")
        assert set_parameter(graph, "look", "clear").successful
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        received = graph.collect_messages("restored/image_raw")
        process = graph.find_child_process("restore_node")
        for _ in range(2):
            assert request_transition(graph, Transition.TRANSITION_CONFIGURE)
            assert request_transition(graph, Transition.TRANSITION_ACTIVATE)
            restored = exchange_frame(graph, camera, received, underwater_frame)
            assert np.array_equal(restored, restorer.restore(underwater_frame))
            assert request_transition(graph, Transition.TRANSITION_DEACTIVATE)
            graph.spin_until(lambda: count_endpoints(graph) == (0, 0))
            assert not process.net_connections("tcp")
            assert request_transition(graph, Transition.TRANSITION_CLEANUP)
        assert request_transition(graph, Transition.TRANSITION_UNCONFIGURED_SHUTDOWN)
        assert get_state(graph) == "finalized"
        assert graph.send_sigint() == 0 and "Traceback" not in graph.log and "has died" not in graph.log


def test_player_stops_and_resumes_with_lifecycle_transitions(tmp_path, underwater_frame):
    image_io.write_photo(tmp_path / "a.png", image_io.Photo(underwater_frame[:32]))
    with RosGraph(tmp_path, f"source:={tmp_path}/a.png", "rate:=5", "autostart:=false") as graph:
        received = graph.collect_messages("camera/image_raw")
        assert request_transition(graph, Transition.TRANSITION_CONFIGURE, "play")
        for _ in range(2):
            assert request_transition(graph, Transition.TRANSITION_ACTIVATE, "play")
            graph.spin_until(lambda: received)
            assert request_transition(graph, Transition.TRANSITION_DEACTIVATE, "play")
            graph.spin_until(lambda: not graph.node.count_publishers(f"{graph.namespace}/camera/image_raw"))
            received.clear()
        assert graph.send_sigint() == 0 and "Traceback" not in graph.log


def test_respawned_node_resumes_parameters_bypass_and_lifecycle_state(tmp_path, underwater_frame):
    with RosGraph(tmp_path, "strength:=1.5") as graph:
        assert get_state(graph) == "active"
        settings = {"strength": 0.25, "look": "vivid", "lock": True, "camera0.strength": 0.5}
        for name, value in settings.items():
            assert set_parameter(graph, name, value).successful
        assert not set_parameter(graph, "look", "grim").successful
        assert graph.call_service(SetBool, "restore/enable", data=False).success
        state_directory = Path(graph.find_child_process("restore_node").environ()["PHYS_MAMBA_LAUNCH"])
        assert state_directory.parent == Path("/dev/shm")  # A full disk must not prevent a respawn.

        kill_node(graph, restart_count=1)
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        received = graph.collect_messages("restored/image_raw")
        status, values = wait_for_status(
            graph,
            lambda _, values: values["restarts"] == "1" and values["rate_out_hz"] != "0.0",
            lambda: exchange_frame(graph, camera, received, underwater_frame),
        )
        assert status.level == status.WARN and "restarted with the last settings" in status.message
        assert np.array_equal(restore_through_node(graph, underwater_frame), underwater_frame)
        assert get_parameters(graph, *settings) == list(settings.values())

        assert request_transition(graph, Transition.TRANSITION_DEACTIVATE)
        kill_node(graph, restart_count=2)
        assert get_state(graph) == "inactive"
        assert graph.send_sigint() == 0 and not state_directory.exists()


@pytest.mark.parametrize("is_stereo", [False, True])
def test_respawned_node_keeps_its_lock(tmp_path, underwater_frame, is_stereo):
    other_frame = np.ascontiguousarray(underwater_frame[::-1, :, ::-1])
    arguments = ["lock:=true", "denoise:=0", f"stereo:={is_stereo}"]
    with RosGraph(tmp_path, *arguments) as graph:
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        received = graph.collect_messages("restored/image_raw")
        exchange_frame(graph, camera, received, underwater_frame)
        expected = exchange_frame(graph, camera, received, other_frame)
        kill_node(graph, restart_count=1)
        assert np.array_equal(exchange_frame(graph, camera, received, other_frame), expected)
        for is_locked in (False, True):
            assert set_parameter(graph, "lock", is_locked).successful
        kill_node(graph, restart_count=2)
        assert not np.array_equal(exchange_frame(graph, camera, received, other_frame), expected)


def test_respawned_node_retries_busy_port_and_survives_unwritable_recording(tmp_path, underwater_frame):
    port = network_streams.find_free_port()
    disk = tmp_path / "disk"
    with RosGraph(tmp_path, f"video_out:=http://127.0.0.1:{port},{disk}/dive.mkv") as graph:
        assert get_state(graph) == "active"
        disk.rmdir()
        disk.touch()  # No file can be created below it.
        process = graph.find_child_process("restore_node")
        process.kill()
        process.wait()
        with socket.create_server(("127.0.0.1", port)):
            graph.spin_until(lambda: "the port is in use" in graph.log)
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        received = graph.collect_messages("restored/image_raw")
        wait_for_status(
            graph,
            lambda _, values: values.get("recording") == "failed",
            lambda: exchange_frame(graph, camera, received, underwater_frame),
        )
