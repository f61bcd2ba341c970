"""What both launch files share: argument scoping, and the policy for a node that exits.

`ros2` runs under the system's Python, so this file imports only ROS's own packages.
"""

import atexit
import json
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from launch.actions import (
    DeclareLaunchArgument,
    EmitEvent,
    GroupAction,
    IncludeLaunchDescription,
    LogInfo,
    OpaqueFunction,
)
from launch.events.process import ShutdownProcess
from launch.logging import get_logger
from launch.utilities import normalize_to_list_of_substitutions, perform_substitutions
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue
from launch_ros.substitutions import ExecutableInPackage
from rclpy.validate_namespace import validate_namespace

from launch import LaunchContext

PACKAGE = "phys_mamba_ros"
CRASHED = 70  # A node's exit status after a fault of its own. Any other above 0 means that it is misconfigured.
# Arguments that launch itself reads.
BUILT_IN_ARGUMENTS = {"emulate_tty", "launch-prefix", "launch-prefix-filter", "sigkill_timeout", "sigterm_timeout"}
# Such as camera1.look. These cannot be declared, since the number of cameras is not known yet.
CAMERA_ARGUMENT_PATTERN = re.compile(r"camera\d+\..+")
DESCRIPTIONS_PATH = Path(__file__).resolve().parents[1] / "config" / "parameter_descriptions.json"
SHARED_MEMORY_PATH = "/dev/shm"
MIN_FREE_BYTES = 16 << 20


class NodeSpec(NamedTuple):
    """One node of a group."""

    name: str
    enabled_by: str | None = None  # An argument that must be set, and not to false, for the node to start.
    is_optional: bool = False  # The other nodes continue if this one is misconfigured.
    runs_once: bool = False  # It is not respawned, and the group stops when it exits.


def declare_arguments(*sections: str) -> list[DeclareLaunchArgument]:
    """Declare an argument for each entry in these sections of the descriptions file.

    An empty argument is not passed on, so the parameter file or the node's own default applies.
    """
    descriptions = json.loads(DESCRIPTIONS_PATH.read_text("utf-8"))
    return [
        DeclareLaunchArgument(name, default_value="", description=description)
        for section in sections
        for name, description in descriptions[section].items()
    ]


def create_group(arguments: list[DeclareLaunchArgument], nodes: list[NodeSpec], source_argument: str) -> GroupAction:
    """Create an action that starts `nodes`, with `arguments` as their parameters.

    `source_argument` goes in the environment instead, since anyone can read a parameter and a URL may hold a password.
    """
    names = [argument.name for argument in arguments]
    # The group hides the declared names from the rest of a launch file that includes ours.
    return GroupAction([*arguments, OpaqueFunction(function=start_nodes, args=[names, nodes, source_argument])])


def start_nodes(context: LaunchContext, names: list[str], specs: list[NodeSpec], source_argument: str) -> list[Node]:
    include = find_include_action()
    is_top_level = is_top_level_include(context, include)
    values = get_passed_arguments(context, include, names)
    nodes: dict[Node, NodeSpec] = {}

    def report_failure(message: str) -> None:
        if is_top_level:
            raise RuntimeError(message)  # The only way to a non-zero status, but it would stop a parent too.
        get_logger(PACKAGE).error(message)

    def handle_exit(event: Any, context: LaunchContext) -> list[Any]:
        spec = nodes[event.action]
        will_respawn = not spec.runs_once and (event.returncode <= 0 or event.returncode == CRASHED)
        if context.is_shutdown or will_respawn:
            return []
        if spec.is_optional:
            return [LogInfo(msg=f"going on without the {spec.name} node"), stop_nodes([event.action])]
        if event.returncode:
            report_failure(f"the {spec.name} node stopped; its own message gives the cause")
        return [stop_nodes(nodes)]

    values.setdefault("detect", "false")
    if "params_file" in values:
        values["params_file"] = os.path.expanduser(values["params_file"])
    try:
        validate_arguments(context, values, source_argument)
    except Exception as error:
        report_failure(" ".join(str(error).split()))
        return []

    specs = [spec for spec in specs if not spec.enabled_by or values.get(spec.enabled_by, "false").lower() != "false"]
    environment = {
        "PHYS_MAMBA_SOURCE": values.pop(source_argument, ""),
        "PHYS_MAMBA_LAUNCH": create_state_directory(),
    }
    parameters = {name: ParameterValue(text, value_type=str) for name, text in values.items()}  # The nodes type them.
    for spec in specs:
        node = Node(
            package=PACKAGE,
            executable=f"{spec.name}_node",
            name=spec.name,
            namespace=values.get("namespace", ""),
            parameters=[values["params_file"], parameters] if "params_file" in values else [parameters],
            additional_env=environment,
            output="screen",
            respawn=not spec.runs_once,
            respawn_delay=1.0,
            on_exit=handle_exit,
        )
        nodes[node] = spec
    return list(nodes)


def create_state_directory() -> str:
    """Create the directory in which the nodes keep their settings across respawns. It lasts as long as this launch.

    It is in memory if there is room, since a recording may fill the disk that holds the temporary directory.
    """
    has_memory = os.access(SHARED_MEMORY_PATH, os.W_OK) and shutil.disk_usage(SHARED_MEMORY_PATH).free > MIN_FREE_BYTES
    directory = tempfile.mkdtemp(prefix="phys_mamba_", dir=SHARED_MEMORY_PATH if has_memory else None)
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def stop_nodes(nodes: Collection[Node]) -> EmitEvent:
    return EmitEvent(event=ShutdownProcess(process_matcher=lambda action: action in nodes))


def find_include_action() -> IncludeLaunchDescription | None:
    """Find the action that is including our launch file. `ros2 launch` uses one too.

    Launch merges an include's arguments into its parent's configurations, and has no API that tells them apart. It
    visits actions recursively, however, so the innermost include on the call stack is ours.
    """
    for frame, _ in traceback.walk_stack(None):
        for value in frame.f_locals.values():
            if isinstance(value, IncludeLaunchDescription):
                return value
    return None


def is_top_level_include(context: LaunchContext, include: IncludeLaunchDescription | None) -> bool:
    """Whether `include` is the one that `ros2 launch` wraps around the file that it was given."""
    root = getattr(context.locals.event, "launch_description", None)
    return root is not None and list(root.entities) == [include]


def get_passed_arguments(
    context: LaunchContext, include: IncludeLaunchDescription | None, names: list[str]
) -> dict[str, str]:
    """Get the non-empty arguments that `include` passes, and log the unknown and the inherited ones."""
    names = [*names, *filter(CAMERA_ARGUMENT_PATTERN.fullmatch, context.launch_configurations)]
    values = {name: context.launch_configurations[name] for name in names if context.launch_configurations[name]}
    if include is None:
        return values
    passed_names = {
        perform_substitutions(context, normalize_to_list_of_substitutions(name)) for name, _ in include.launch_arguments
    }
    logger = get_logger(PACKAGE)
    for name in sorted(passed_names - {*names, *BUILT_IN_ARGUMENTS}):
        matches = get_close_matches(name.lower(), names, n=1, cutoff=0.75)
        hint = f"did you mean {matches[0]!r}?" if matches else "--show-args lists the arguments"
        logger.warning(f"there is no argument {name!r}; {hint}")
    inherited_names = sorted(values.keys() - passed_names)
    if inherited_names:
        logger.info(f"ignoring the parent launch file's {', '.join(inherited_names)}: not passed to the include")
    return {name: value for name, value in values.items() if name in passed_names}


def validate_arguments(context: LaunchContext, values: dict[str, str], source_argument: str) -> None:
    """Reject what launch would ignore, or raise on later and so stop a parent. The nodes validate all the rest."""
    if source_argument == "bag" and "bag" not in values:
        raise ValueError("give the recording to play with bag:=PATH")
    if values["detect"].lower() not in ("true", "false"):
        raise ValueError(f"detect must be true or false, not {values['detect']!r}")
    if "params_file" in values and not os.path.isfile(values["params_file"]):
        raise ValueError(f"params_file {values['params_file']}: no such file")
    validate_namespace("/" + values.get("namespace", "").rstrip("/").removeprefix("/"))
    ExecutableInPackage("restore_node", PACKAGE).perform(context)
