import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers.common import REPOSITORY_ROOT

from phys_mamba_ros.io.image import image_io


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def copy_source(directory):
    return shutil.copytree(
        REPOSITORY_ROOT, directory, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "runs", "__pycache__")
    )


@pytest.fixture(scope="module")
def wheel_file(tmp_path_factory):
    source = copy_source(tmp_path_factory.mktemp("wheel") / "source")
    run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


def assert_replay_succeeds(prefix, directory, rgb, **variables):
    """Restore a frame through the launch file in `prefix`, with no environment active."""
    from helpers.ros_graph import RosGraph  # It skips the test without ROS.

    image_io.write_photo(directory / "in/a.png", image_io.Photo(rgb))
    environment = {
        "AMENT_PREFIX_PATH": f"{prefix}:{os.environ['AMENT_PREFIX_PATH']}",
        "PATH": f"/usr/bin:/bin:{Path(shutil.which('ros2')).parent}",
        "VIRTUAL_ENV": "",
    }
    arguments = f"bag:={directory}/in", "backend:=plain"
    with RosGraph(directory, *arguments, file="replay.launch.py", environment=environment | variables) as graph:
        graph.spin_until(lambda: "process started" in graph.log)
        assert str(prefix) in " ".join(graph.find_child_process("restore_node").cmdline())
        assert graph.process.wait(180) == 0 and "delivered 1 of 1 frames" in graph.log, graph.log


def test_pip_installed_nodes_find_environment(tmp_path, wheel_file, underwater_frame):
    prefix = tmp_path / "my env"
    run_command(sys.executable, "-m", "venv", "--without-pip", prefix)
    run_command(
        sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-deps", "--no-index", wheel_file
    )
    libraries = [path for path in sys.path if path.endswith("-packages")]
    (next(prefix.glob("lib/*/site-packages")) / "libraries.pth").write_text("\n".join(libraries))
    assert_replay_succeeds(prefix, tmp_path, underwater_frame)


@pytest.mark.parametrize("active", ["at the build", "at the launch"])
def test_colcon_built_nodes_find_environment(tmp_path, underwater_frame, active):
    """A distribution's colcon runs under the system's Python, which has none of our libraries."""
    tools = Path(pytest.importorskip("colcon_core").__file__).parents[1]
    copy_source(tmp_path / "src/phys_mamba_ros")
    build_venv, launch_venv = (sys.prefix, "") if active == "at the build" else ("", sys.prefix)
    environment = os.environ | {"PYTHONPATH": str(tools), "VIRTUAL_ENV": build_venv}
    run_command(
        sys._base_executable,
        "-m",
        "colcon",
        "build",
        "--packages-select",
        "phys_mamba_ros",
        cwd=tmp_path,
        env=environment,
    )
    prefix = tmp_path / "install/phys_mamba_ros"
    path = os.pathsep.join([*map(str, prefix.glob("lib/*/site-packages")), os.environ.get("PYTHONPATH", "")])
    assert_replay_succeeds(
        prefix, tmp_path, underwater_frame, PYTHONPATH=path.strip(os.pathsep), VIRTUAL_ENV=launch_venv
    )


def test_node_without_libraries_reports_one_line_error():
    command = [sys.executable, "-S", "-c", "from phys_mamba_ros.nodes.runner import main; main()", "restore_node"]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, env={}, capture_output=True, text=True)
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "cannot import rclpy, numba" in result.stderr


def test_wheel_is_complete_and_importable(tmp_path, wheel_file):
    with zipfile.ZipFile(wheel_file) as wheel:
        wheel.extractall(tmp_path / "site")
        entries = {entry.filename.rpartition(".data/data/")[2]: entry.external_attr >> 16 for entry in wheel.infolist()}
    assert {
        "phys_mamba_ros/weights/clear.safetensors",
        "phys_mamba_ros/weights/lite.safetensors",
        "phys_mamba_ros/weights/yolov8n_uodd.pt",
        "lib/phys_mamba_ros/detect_node",
        "phys_mamba_ros/evaluation/reports/templates/page.html",
        "phys_mamba_ros/streaming/web_viewer.html",
        "phys_mamba_ros/streaming/web_viewer.css",
        "phys_mamba_ros/streaming/web_viewer.js",
        "phys_mamba_training/recipes/paper.yaml",
        "phys_mamba_ros/nodes/parameter_descriptions.json",
        "share/phys_mamba_ros/launch/restore.launch.py",
        "share/phys_mamba_ros/launch/node_group.py",
        "share/phys_mamba_ros/config/parameter_descriptions.json",
        "share/phys_mamba_ros/config/large_frames.xml",
        "share/ament_index/resource_index/packages/phys_mamba_ros",
    } <= entries.keys()
    assert entries["lib/phys_mamba_ros/restore_node"] & 0o100 and not any(
        name.startswith("training") for name in entries
    )
    script = "import sys, phys_mamba_ros.cli as c; print(c.__file__, 'torch' in sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, text=True
    )
    assert output == f"{tmp_path}/site/phys_mamba_ros/cli/__init__.py False\n"
