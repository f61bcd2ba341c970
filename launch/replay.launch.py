"""Plays a recording once through the live nodes, prints delivery and latency, and exits."""

from pathlib import Path

from launch.actions import DeclareLaunchArgument
from launch.launch_description_sources import load_python_launch_file_as_module

from launch import LaunchDescription

node_group = load_python_launch_file_as_module(str(Path(__file__).resolve().with_name("node_group.py")))


def generate_launch_description() -> LaunchDescription:
    arguments = [
        DeclareLaunchArgument("bag", default_value="", description="A bag, a video or a directory of images"),
        *node_group.declare_arguments("replay", "launch", "restore", "detect", "play"),
    ]
    nodes = [
        node_group.NodeSpec("restore"),
        node_group.NodeSpec("detect", enabled_by="detect"),
        node_group.NodeSpec("replay", runs_once=True),
    ]
    return LaunchDescription([node_group.create_group(arguments, nodes, source_argument="bag")])
