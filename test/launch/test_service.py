"""The systemd unit's command and stop signal, run as systemd runs them."""

import configparser
import os
import shlex
import shutil
import signal
import subprocess

import pytest
from helpers.common import REPOSITORY_ROOT, compute_mean_abs_error
from helpers.ros_graph import Image, RosGraph, exchange_frame

from phys_mamba_ros.io.video.video_reader import VideoReader

UNIT = REPOSITORY_ROOT / "config/phys-mamba.service"
# What a distribution's setup.bash sets, and what keeps this test's discovery on this machine.
ROS_VARIABLES = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "AMENT_PREFIX_PATH", "ROS_", "RMW_")
VEHICLE_LAUNCH_FILE = """
from launch import LaunchDescription
from launch.actions import IncludeLaunchDescription
from launch.launch_description_sources import AnyLaunchDescriptionSource
from launch_ros.substitutions import FindPackageShare

def generate_launch_description():
    source = AnyLaunchDescriptionSource([FindPackageShare("phys_mamba_ros"), "/launch/restore.launch.py"])
    arguments = {"namespace": "service", "video_out": "~/dive.mp4"}
    return LaunchDescription([IncludeLaunchDescription(source, launch_arguments=arguments.items())])
"""


def test_systemd_accepts_the_unit():
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    result = subprocess.run(["systemd-analyze", "verify", UNIT], capture_output=True, text=True)
    assert result.returncode == 0 and UNIT.name not in result.stderr, result.stderr


def test_unit_starts_in_empty_environment_and_stop_signal_closes_recording(tmp_path, restorer, underwater_frame):
    install = tmp_path / "ros2_ws/install"
    variables = {name: value for name, value in os.environ.items() if name.startswith(ROS_VARIABLES)}
    variables["AMENT_PREFIX_PATH"] += f":{install}"
    for name, text in {
        "setup.bash": "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()),
        "share/ament_index/resource_index/packages/my_vehicle": "",
        "share/my_vehicle/launch/vehicle.launch.py": VEHICLE_LAUNCH_FILE,
    }.items():
        (install / name).parent.mkdir(parents=True, exist_ok=True)
        (install / name).write_text(text)
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    service = unit["Service"]
    command = ["env", "-i", f"HOME={tmp_path}", service["Environment"], *shlex.split(service["ExecStart"])]

    with RosGraph(tmp_path, command=command) as graph:
        camera = graph.node.create_publisher(Image, "/service/camera/image_raw", 1)
        received = graph.collect_messages("/service/restored/image_raw")
        for _ in range(3):
            exchange_frame(graph, camera, received, underwater_frame)
        os.killpg(graph.process.pid, getattr(signal, service["KillSignal"]))  # systemd signals every process.
        assert graph.process.wait(30) == 0 and "finished cleanly" in graph.log and "Traceback" not in graph.log
    restored = restorer.restore(underwater_frame)
    with VideoReader(tmp_path / "dive.mp4") as video:
        assert (
            compute_mean_abs_error(video.to_rgb(next(video.decode_frames())), restored)
            < compute_mean_abs_error(underwater_frame, restored) / 2
        )
