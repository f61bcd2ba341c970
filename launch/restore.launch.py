"""Restores camera topics; with `source:=`, plays one as well, and with `detect:=true`, detects objects."""

from pathlib import Path

from launch.actions import DeclareLaunchArgument
from launch.launch_description_sources import load_python_launch_file_as_module

from launch import LaunchDescription

node_group = load_python_launch_file_as_module(str(Path(__file__).resolve().with_name("node_group.py")))


def generate_launch_description() -> LaunchDescription:
    arguments = [
        *node_group.declare_arguments("launch", "restore", "detect", "play"),
        DeclareLaunchArgument(
            "source",
            default_value="",
            description="Play this on input_topic: a video, directory, bag, /dev/video0, rtsp://... or udp://HOST:PORT",
        ),
    ]
    nodes = [
        node_group.NodeSpec("restore"),
        node_group.NodeSpec("detect", enabled_by="detect", is_optional=True),
        node_group.NodeSpec("play", enabled_by="source"),
    ]
    return LaunchDescription([node_group.create_group(arguments, nodes, source_argument="source")])
