"""The launch files, alone and included in a vehicle's."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers.common import REPOSITORY_ROOT
from helpers.ros_graph import RosGraph, get_parameters, restore_through_node

# isort: split
import rclpy

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.nodes import dds_profile, parameter_file, parameters
from phys_mamba_ros.utils.errors import PhysMambaError

PARENT_LAUNCH_FILES = {
    "xml": """<launch>
  <include file="$(find-pkg-share phys_mamba_ros)/launch/restore.launch.py">
    <arg name="namespace" value="$(var namespace)"/>
    <arg name="stereo" value="true"/>
    <arg name="detect" value="False"/>
    <arg name="strength" value="0"/>
    <arg name="smoothing" value="0.25"/>
    <arg name="jpeg_quality" value="70"/>
    <arg name="input_topic" value="y"/>
  </include>
</launch>""",
    "yaml": """launch:
- include:
    file: $(find-pkg-share phys_mamba_ros)/launch/restore.launch.py
    arg:
    - {name: namespace, value: "$(var namespace)"}
    - {name: stereo, value: "true"}
    - {name: detect, value: "False"}
    - {name: strength, value: "0"}
    - {name: smoothing, value: "0.25"}
    - {name: jpeg_quality, value: "70"}
    - {name: input_topic, value: "y"}""",
}


def write_parent_launch_file(directory, *includes, file="restore.launch.py"):
    """Write a launch file that runs `sleep` and includes `file` once for each set of arguments."""
    (directory / "rov.launch.py").write_text(f"""
from launch import LaunchDescription
from launch.actions import ExecuteProcess, GroupAction, IncludeLaunchDescription
from launch.launch_description_sources import PythonLaunchDescriptionSource as Source
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import PushRosNamespace

def generate_launch_description():
    include_actions = [
        GroupAction([IncludeLaunchDescription(
            Source({str(REPOSITORY_ROOT / "launch" / file)!r}), launch_arguments=arguments.items())])
        for arguments in {includes!r}
    ]
    group_actions = [PushRosNamespace(LaunchConfiguration("namespace")), *include_actions]
    return LaunchDescription([GroupAction(group_actions), ExecuteProcess(cmd=["sleep", "600"])])
""")
    return directory / "rov.launch.py"


def assert_parent_outlives_nodes(graph):
    """Check that only the parent's `sleep` is running, and that the launch exits cleanly after it."""
    graph.spin_until(lambda: len(psutil.Process(graph.process.pid).children()) == 1)
    graph.find_child_process("sleep").kill()
    assert graph.process.wait(60) == 0 and "Traceback" not in graph.log, graph.log
    assert "sending signal 'SIGINT' to process[sleep" not in graph.log


def test_ros2_runs_without_our_libraries(tmp_path):
    if not Path(sys.prefix, "bin/ros2").exists():
        pytest.skip("this is a distribution's own ros2")
    (tmp_path / "probe.launch.py").write_text("""
from importlib.util import find_spec
from launch import LaunchDescription

def generate_launch_description():
    print("found:", *filter(find_spec, ["rclpy", "phys_mamba_ros", "ruamel", "torch", "cv2"]))
    return LaunchDescription()
""")
    with RosGraph(tmp_path, file=tmp_path / "probe.launch.py") as graph:
        assert graph.process.wait(60) == 0 and "found: rclpy\n" in graph.log


@pytest.mark.parametrize(
    ("file", "player_specs", "source_argument"),
    [
        ("restore.launch.py", parameters.PLAY_PARAMETERS, "source"),
        ("replay.launch.py", parameters.REPLAY_PARAMETERS, "bag"),
    ],
)
def test_each_parameter_is_a_launch_argument(file, player_specs, source_argument):
    launch = runpy.run_path(str(REPOSITORY_ROOT / "launch" / file))
    declared = {argument.name for argument in launch["generate_launch_description"]().get_launch_arguments()}
    specs = parameters.RESTORE_PARAMETERS | parameters.DETECT_PARAMETERS | player_specs
    assert declared == {*specs, source_argument, "namespace", "params_file", "use_sim_time", "detect"}
    assert launch["node_group"].CRASHED == parameters.EXIT_CRASHED
    output = subprocess.check_output(["ros2", "launch", "phys_mamba_ros", file, "--show-args"], text=True)
    assert all(name in output for name in declared)


def test_killed_node_respawns_and_sigint_exits_cleanly(tmp_path, restorer, underwater_frame):
    with RosGraph(tmp_path, "smothing:=1", "camera:=/front", "sigterm_timeout:=5") as graph:
        graph.spin_until(lambda: "listening to" in graph.log)
        assert not graph.find_child_process("restore_node").children()  # Such as multiprocessing's resource tracker.
        graph.find_child_process("restore_node").kill()
        assert np.array_equal(restore_through_node(graph, underwater_frame), restorer.restore(underwater_frame))
        assert graph.send_sigint() == 0 and "Traceback" not in graph.log and "finished cleanly" in graph.log
        assert "no argument 'smothing'; did you mean 'smoothing'?" in graph.log
        assert "no argument 'camera'; --show-args lists" in graph.log and graph.log.count("no argument") == 2


@pytest.mark.parametrize(
    ("signal_number", "log_text"),
    [(signal.SIGKILL, "listening to"), (signal.SIGTERM, "[play_node-2]: process started")],
)
def test_nodes_exit_when_launch_is_killed(tmp_path, underwater_frame, signal_number, log_text):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    image_io.write_photo(tmp_path / "in/a.png", image_io.Photo(underwater_frame))
    with RosGraph(tmp_path, f"source:={tmp_path / 'in'}", "rate:=1") as graph:
        graph.spin_until(lambda: log_text in graph.log)
        nodes = psutil.Process(graph.process.pid).children()
        graph.process.send_signal(signal_number)
        assert len(nodes) == 2 and graph.spin_until(lambda: all(map(has_exited, nodes)))


def test_restoration_continues_when_detector_cannot_start(tmp_path, restorer, underwater_frame):
    pytest.importorskip("vision_msgs.msg", reason="vision_msgs is not installed")
    with RosGraph(tmp_path, "detect:=true", "model:=absent.pt") as graph:
        graph.spin_until(lambda: "going on without the detect node" in graph.log)
        assert np.array_equal(restore_through_node(graph, underwater_frame), restorer.restore(underwater_frame))
        assert graph.log.count("model absent.pt: no such file") == 1 and "Traceback" not in graph.log


@pytest.mark.parametrize("language", PARENT_LAUNCH_FILES)
def test_included_from_xml_and_yaml_with_booleans_and_numbers(tmp_path, underwater_frame, language):
    parent = tmp_path / f"rov.launch.{language}"
    parent.write_text(PARENT_LAUNCH_FILES[language])
    with RosGraph(tmp_path, file=parent) as graph:
        assert np.array_equal(restore_through_node(graph, underwater_frame, "y"), underwater_frame)
        assert get_parameters(graph, "stereo", "smoothing", "jpeg_quality") == [True, 0.25, 70]


def test_arguments_override_parameter_file_and_keep_string_type(tmp_path):
    weights = shutil.copy(REPOSITORY_ROOT / "phys_mamba_ros/weights/lite.safetensors", tmp_path / "é 🐟: '#$(x) \\n")
    (tmp_path / "p.yaml").write_text("""
/rov/restore: {ros__parameters: {strength: 0, smoothing: 2}}
/**: {ros__parameters: {stereo: true, jpeg_quality: 50, detect: true}}
""")
    arguments = "strength:=0.5", "stereo:=FALSE", "output_topic:=true", f"weights:={weights}", "use_sim_time:=True"
    with RosGraph(tmp_path, "namespace:=rov", f"params_file:={tmp_path}/p.yaml", *arguments) as graph:
        names = ["strength", "smoothing", "stereo", "jpeg_quality", "output_topic", "weights", "use_sim_time"]
        values = get_parameters(graph, *names, node_name="/rov/restore")
        assert values == [0.5, 2, False, 50, "true", str(weights), True]
        graph.wait_for_log("only the launch argument detect:=true starts the detect node")


def test_node_uses_large_frame_profile_and_removes_its_segment(tmp_path):
    if not dds_profile.render_profile(
        REPOSITORY_ROOT / "config/large_frames.xml", os.environ, dds_profile.get_free_shared_memory()
    ):
        pytest.skip("DDS is configured by the user")
    with RosGraph(tmp_path) as graph:
        graph.spin_until(lambda: "listening to" in graph.log)
        segments = [
            entry for entry in graph.find_child_process("restore_node").memory_maps() if "/dev/shm/fast" in entry.path
        ]
        large_paths = [Path(entry.path) for entry in segments if entry.size >= 1 << 20]  # The default is half of that.
        assert graph.send_sigint() == 0 and "finished cleanly" in graph.log
        assert not all(path.exists() for path in large_paths)  # The others belong to other processes.


def test_second_include_respawns_in_parent_namespace(tmp_path, underwater_frame):
    (tmp_path / "p.yaml").write_text("/**:\n  ros__parameters: {input_topic: down, strength: 0}")
    parent = write_parent_launch_file(
        tmp_path,
        {"namespace": "a"},
        {"namespace": "b", "params_file": f"{tmp_path}/p.yaml"},
    )
    with RosGraph(tmp_path, file=parent) as graph:
        graph.spin_until(lambda: graph.log.count("listening to") == 2)
        graph.find_child_process(f"{graph.namespace}/b").kill()
        assert np.array_equal(
            restore_through_node(graph, underwater_frame, "b/down", "b/restored/image_raw"), underwater_frame
        )


@pytest.mark.parametrize("action", ["*includes", "TimerAction(period=0.1, actions=includes)"])
def test_include_uses_only_passed_arguments(tmp_path, action):
    """The includes are not grouped, so the first one's arguments are in scope for the second."""
    parent_path = tmp_path / "rov.launch.py"
    parent_path.write_text(f"""
from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, IncludeLaunchDescription, OpaqueFunction, TimerAction
from launch.substitutions import LaunchConfiguration

def create_include(**arguments):
    path = {str(REPOSITORY_ROOT / "launch/restore.launch.py")!r}
    include = IncludeLaunchDescription(path, launch_arguments=arguments.items())
    return OpaqueFunction(function=lambda context: [include])

def generate_launch_description():
    namespace = LaunchConfiguration("namespace")
    includes = [
        create_include(namespace=namespace, look=LaunchConfiguration("look"), strength="0.5"),
        create_include(namespace=[namespace, "/b"], smothing="1"),
    ]
    return LaunchDescription([DeclareLaunchArgument("device", default_value="/dev/ttyUSB0"), {action}])
""")
    with RosGraph(tmp_path, "model:=bluerov2", "look:=vivid", "params_file:=/no/such", file=parent_path) as graph:
        for node_name, expected in {"restore": ["auto", "vivid", 0.5], "b/restore": ["auto", "clear", 1.0]}.items():
            assert get_parameters(graph, "device", "look", "strength", node_name=node_name) == expected
        assert "ignoring the parent launch file's device, model, params_file:" in graph.log
        assert "no argument 'smothing'; did you mean 'smoothing'?" in graph.log


def test_misconfigured_include_does_not_stop_parent(tmp_path, underwater_frame):
    image_io.write_photo(tmp_path / "in/a.png", image_io.Photo(underwater_frame))
    (tmp_path / "broken.yaml").write_text("/**:\n  ros__parameters: [")
    (tmp_path / "other.yaml").write_text("thrusters:\n  ros__parameters: {gain: 2}")
    failures = {
        "other.yaml: has no ros__parameters for": {"params_file": f"{tmp_path}/other.yaml"},
        "weights /no/such: no such file": {"weights": "/no/such", "source": f"{tmp_path}/in"},
        "params_file /no/such: no such file": {"params_file": "/no/such"},
        "broken.yaml, line 2": {"params_file": f"{tmp_path}/broken.yaml"},
        "detect must be true or false, not 'maybe'": {"detect": "maybe"},
        "namespace must not contain": {"namespace": "a b"},
    }
    includes = [{"namespace": f"n{index}"} | arguments for index, arguments in enumerate(failures.values())]
    with RosGraph(tmp_path, file=write_parent_launch_file(tmp_path, *includes)) as graph:
        graph.spin_until(lambda: all(cause in graph.log for cause in failures))
        assert_parent_outlives_nodes(graph)
        assert all(graph.log.count(cause) == 1 for cause in failures), graph.log


def test_included_replay_stops_only_its_own_nodes(tmp_path, underwater_frame):
    image_io.write_photo(tmp_path / "in/a.png", image_io.Photo(underwater_frame))
    with RosGraph(
        tmp_path, file=write_parent_launch_file(tmp_path, {}, {"bag": f"{tmp_path}/in"}, file="replay.launch.py")
    ) as graph:
        graph.spin_until(lambda: "delivered 1 of 1 frames" in graph.log)
        assert_parent_outlives_nodes(graph)
        assert "give the recording to play with bag:=PATH" in graph.log


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("weights:=/no/such.safetensors", "weights /no/such.safetensors: no such file"),
        ("strength:=1,5", "strength must be a number, not '1,5'"),
        ("output_topic:=camera/image_raw", "is both an input and an output"),
        ("input_topic:=a b", "input_topic 'a b' is not a valid topic name"),
        ("params_file:=/no/such.yaml", "params_file /no/such.yaml: no such file"),
        ("source:=/no/such.mp4", "/no/such.mp4: no such file"),
        ("detect:=maybe", "detect must be true or false, not 'maybe'"),
    ],
)
def test_misconfigured_top_level_launch_fails_with_one_message(tmp_path, argument, cause):
    with RosGraph(tmp_path, argument) as graph:
        assert graph.process.wait(120) != 0
        assert graph.log.count(cause) == 1 and "Traceback" not in graph.log


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("restore:\n  ros__parameters: {look: vivid}", "has no ros__parameters for /test_"),
        ("/*:\n  ros__parameters: {look: vivid}", "has no ros__parameters for /test_"),
        (
            "/**:\n  ros__parameters: {a: 1}\n/**/restore_node:\n  ros__parameters: {a: 1}",
            "is restore, not restore_node",
        ),
        ("/**/restore:\n  ros__parameters: {strenght: 0.5}", "no parameter 'strenght'; did you mean 'strength'?"),
    ],
)
def test_unmatched_parameter_file_fails_launch(tmp_path, text, cause):
    (tmp_path / "p.yaml").write_text(text)
    with RosGraph(tmp_path, f"params_file:={tmp_path / 'p.yaml'}") as graph:
        assert graph.process.wait(120) != 0 and graph.log.count(cause) == 1


def test_parameter_file_error_names_tab_indentation(tmp_path):
    (tmp_path / "p.yaml").write_text("/**:\n  ros__parameters:\n    look:\tvivid\n\tstereo: true\n")
    (tmp_path / "arguments").write_text(f"/detect:\n ros__parameters:\n  params_file: {tmp_path}/p.yaml")
    with pytest.raises(PhysMambaError, match="line 4 is indented with a tab"):
        parameter_file.build_parameter_overrides(["--params-file", str(tmp_path / "arguments")])


def test_node_reports_unloadable_rclpy(tmp_path):
    """ROS's own rclpy, without the compiled part that suits this Python."""
    shutil.copytree(Path(rclpy.__file__).parent, tmp_path / "rclpy", ignore=shutil.ignore_patterns("*.so"))
    command = [sys.executable, "-c", "from phys_mamba_ros.nodes.runner import main; main()", "restore_node"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == parameters.EXIT_MISCONFIGURED and result.stderr.count("\n") == 1
    assert "cannot import rclpy (No module named" in result.stderr and "source ROS 2" in result.stderr


@pytest.mark.parametrize(
    ("file_text", "arguments", "topic"),
    [
        ("/rov/restore: {ros__parameters: {output_topic: [a, b]}}", "", "a,b"),
        ("/rov/restore: {ros__parameters: {output_topic: a}}", "output_topic: b", "b"),
        ("/rov/play: {ros__parameters: {output_topic: a}}", "", None),
    ],
)
def test_detect_node_inherits_output_topic_from_restore_section(tmp_path, file_text, arguments, topic):
    (tmp_path / "p.yaml").write_text(file_text)
    (tmp_path / "arguments").write_text(
        f"/rov/detect:\n ros__parameters:\n  params_file: {tmp_path}/p.yaml\n  {arguments}"
    )
    overrides = parameter_file.build_parameter_overrides(["--params-file", str(tmp_path / "arguments")])
    settings = overrides["/rov/detect/**"]["ros__parameters"]
    assert settings.get("output_topic") == topic
