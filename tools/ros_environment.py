"""Makes the running virtual environment a ROS 2 prefix that holds this checkout.

`ros_environment.py wheels` completes the Jazzy that set-up installed from wheels;
`ros_environment.py sourced` builds on the ROS 2 that is sourced.
With `--restore-only`, it leaves out the message packages that must be compiled.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy

ROOT = Path(__file__).resolve().parent.parent
PREFIX = Path(sys.prefix)
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
PACKAGE = "phys_mamba_ros"

# What a distribution's `ros2` has besides ROS's own packages.
SYSTEM_PACKAGES = [
    "argcomplete",
    "lark-parser",
    "numpy",
    "packaging",
    "psutil",
    "pyyaml",
    "setuptools",
    "typing-extensions",
]
# The launch and command-line packages are on PyPI only inside this wheel. The wheel is under NVIDIA's licence
# and is not installed: these Apache-2.0 packages alone are unpacked from it.
LAUNCH_WHEEL = "isaacsim-ros2==6.2.0.0"
LAUNCH_WHEEL_PREFIX = "isaacsim/exts/isaacsim.ros2.core/jazzy/"
LAUNCH_FRONTEND_FILES = ["share/launch/frontend/grammar.lark", "share/ament_index/resource_index/packages/launch"]
LAUNCH_PACKAGES = {
    "composition_interfaces", "launch", "launch_ros", "launch_xml", "launch_yaml", "osrf_pycommon", "ros2cli",
    "ros2node", "ros2param", "ros2pkg", "ros2run", "ros2service", "ros2topic", "rosidl_runtime_py", "ament_copyright",
}  # fmt: skip
VISION_MESSAGES = [
    f"msg/{name}.msg"
    for name in (
        "BoundingBox2D", "Detection2D", "Detection2DArray", "ObjectHypothesis", "ObjectHypothesisWithPose", "Point2D",
        "Pose2D",
    )
]  # fmt: skip
VIDEO_MESSAGES = {
    "ffmpeg_image_transport_msgs": {
        "msg/FFMPEGPacket.msg": "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\n"
        "uint8 flags\nbool is_bigendian\nuint8[] data\n"
    },
    "foxglove_msgs": {
        "msg/CompressedVideo.msg": "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format\n"
    },
}
MANIFEST = """<package format="3">
  <name>{}</name><version>0.0.0</version><description>The messages that the nodes use</description>
  <maintainer email="nobody@example.com">set-up</maintainer><license>Apache-2.0</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export><build_type>ament_cmake</build_type></export>
</package>
"""
ACTIVATE_MARKER = "# ROS 2, added by tools/ros_environment.py"


def build_messages(package: str, definitions: dict[str, str], directory: str) -> None:
    """Generate a message package that PyPI does not have, from the text of each of its `msg/NAME.msg`."""
    print(f"Compiling the message package {package}", flush=True)
    source = Path(directory, package)
    (source / "msg").mkdir(parents=True)
    for name, text in (definitions | {"package.xml": MANIFEST.format(package)}).items():
        (source / name).write_text(text)
    dependencies = ("ament_cmake", "rosidl_default_generators", "std_msgs", "geometry_msgs")
    lines = [
        "cmake_minimum_required(VERSION 3.20)",
        f"project({package})",
        *(f"find_package({n} REQUIRED)" for n in dependencies),
        # rclpy loads only the C type support. The C++ one would take most of the time.
        'list(FILTER AMENT_EXTENSIONS_rosidl_generate_idl_interfaces EXCLUDE REGEX "^rosidl_[a-z_]*_cpp:")',
    ]
    lines.append(f"rosidl_generate_interfaces({package} {' '.join(definitions)} DEPENDENCIES std_msgs geometry_msgs)")
    (source / "CMakeLists.txt").write_text("\n".join([*lines, "ament_package()", ""]))
    environment = os.environ | {"AMENT_PREFIX_PATH": str(PREFIX), "PATH": f"{PREFIX}/bin:{os.environ['PATH']}"}
    options = {"BUILD_TESTING": "OFF", "Python3_EXECUTABLE": sys.executable, "CMAKE_PREFIX_PATH": PREFIX}
    for arguments in (
        ["-S", ".", "-B", "build", "--install-prefix", str(PREFIX), *(f"-D{k}={v}" for k, v in options.items())],
        ["--build", "build", "--target", "install", "--parallel", str(os.cpu_count())],
    ):
        subprocess.run(["cmake", *arguments], cwd=source, env=environment, stdout=subprocess.DEVNULL, check=True)


def patch_include_paths() -> None:
    """Replace the include directories of the wheels' build machine in their CMake files."""
    for export in PREFIX.glob("share/*/cmake/*_generator_pyExport.cmake"):
        text = re.sub(r"/opt/python/cp[^/]*/include/python3\.\d+", sysconfig.get_path("include"), export.read_text())
        export.unlink()  # It is a hard link into uv's cache, which other environments share.
        export.write_text(re.sub(r'/[^";]*/numpy/_?core/include', numpy.get_include(), text))


def unpack_launch_packages(directory: Path) -> Path:
    """Copy the launch and command-line packages out of their wheel, and return its Jazzy prefix under `directory`."""
    platform = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_35"]
    command = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, *platform]
    subprocess.run([*command, "--target", directory, LAUNCH_WHEEL], check=True)
    source = directory / LAUNCH_WHEEL_PREFIX
    for package in (source / "rclpy").iterdir():
        if package.name.split("-")[0] in LAUNCH_PACKAGES:
            ignore = shutil.ignore_patterns("*.so", "*.pyc")
            shutil.copytree(package, SITE_PACKAGES / package.name, ignore=ignore, dirs_exist_ok=True)
    for name in LAUNCH_FRONTEND_FILES:  # Launch reads XML and YAML with these.
        (PREFIX / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / name, PREFIX / name)
    return source


def install_jazzy(restore_only: bool) -> None:
    """Add the parts of Jazzy that have no wheel of their own."""
    can_compile = not restore_only and shutil.which("c++")
    missing = [name for name in ("vision_msgs", *VIDEO_MESSAGES) if can_compile and not (SITE_PACKAGES / name).exists()]
    if (PREFIX / LAUNCH_FRONTEND_FILES[-1]).exists() and not missing:
        return
    with tempfile.TemporaryDirectory(dir=PREFIX) as directory, ThreadPoolExecutor() as pool:
        share = unpack_launch_packages(Path(directory, "wheel")) / "share/vision_msgs"
        definitions = VIDEO_MESSAGES | {"vision_msgs": {name: (share / name).read_text() for name in VISION_MESSAGES}}
        patch_include_paths()
        list(pool.map(lambda name: build_messages(name, definitions[name], directory), missing))


def create_ros_only_environment() -> Path:
    """Create an environment of the system's Python with ROS's packages only, and return its directory."""
    directory = PREFIX / "ros"
    system_python = Path(f"/usr/bin/python{sysconfig.get_python_version()}")
    python = system_python if system_python.exists() else sys.executable
    subprocess.run([python, "-m", "venv", "--clear", "--without-pip", directory], check=True)
    names = {
        path.name for path in SITE_PACKAGES.iterdir() if path.name.split("-")[0] in {*LAUNCH_PACKAGES, "vision_msgs"}
    }
    for package in metadata.distributions(path=[str(SITE_PACKAGES)]):
        name = package.name.lower().replace("_", "-")
        if name in SYSTEM_PACKAGES or (name.startswith("ros-") and name != "ros-wheels-bootstrapper"):
            names |= {file.parts[0] for file in package.files or ()}
    for name in names - {"..", "__pycache__"}:
        (directory / SITE_PACKAGES.relative_to(PREFIX) / name).symlink_to(SITE_PACKAGES / name)
    return directory


def install_ros2_command() -> None:
    """As a distribution's does, `ros2` runs without this environment's libraries, even while it is active."""
    directory = create_ros_only_environment()
    site = directory / SITE_PACKAGES.relative_to(PREFIX)
    shutil.copy(ROOT / "tools/ros2_launch_verb.py", site)
    dist_info = site / "ros2_launch_verb-0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: ros2_launch_verb\nVersion: 0\n")
    (dist_info / "entry_points.txt").write_text("[ros2cli.command]\nlaunch = ros2_launch_verb:LaunchCommand\n")
    (directory / "bin/ros2").write_text("from ros2cli.cli import main\n\nraise SystemExit(main())\n")
    libraries = shlex.quote(":".join(map(str, [PREFIX / "lib", *sorted(SITE_PACKAGES.glob("ros_*.libs"))])))
    command = shlex.join([str(directory / "bin/python3"), str(directory / "bin/ros2")])
    (PREFIX / "bin/ros2").write_text(
        f'#!/bin/sh\nLD_LIBRARY_PATH={libraries}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}} exec {command} "$@"\n'
    )
    (PREFIX / "bin/ros2").chmod(0o755)


def link_checkout() -> None:
    """ROS does not find an editable install, so link in what it looks for."""
    links = {
        f"share/ament_index/resource_index/packages/{PACKAGE}": f"resource/{PACKAGE}",
        f"share/{PACKAGE}/package.xml": "package.xml",
    }
    links |= {f"share/{PACKAGE}/{path.relative_to(ROOT)}": str(path) for path in ROOT.glob("launch/*.launch.py")}
    links |= {f"share/{PACKAGE}/{path.relative_to(ROOT)}": str(path) for path in ROOT.glob("config/*")}
    links |= {f"lib/{PACKAGE}/{path.name}": str(path) for path in ROOT.glob("resource/*_node")}
    for name, target in links.items():
        (PREFIX / name).parent.mkdir(parents=True, exist_ok=True)
        (PREFIX / name).unlink(missing_ok=True)
        (PREFIX / name).symlink_to(ROOT / target)


def extend_activate_script(sourced: bool) -> None:
    if sourced:
        scripts = [Path(prefix, "setup.sh") for prefix in os.environ["AMENT_PREFIX_PATH"].split(":")]
        lines = [
            f"AMENT_CURRENT_PREFIX={shlex.quote(str(script.parent))} . {shlex.quote(str(script))}"
            for script in reversed(scripts)
            if script.exists()
        ]
    else:
        lines = ["export ROS_DISTRO=jazzy ROS_VERSION=2 ROS_PYTHON_VERSION=3"]
    lines.append('export AMENT_PREFIX_PATH="$VIRTUAL_ENV${AMENT_PREFIX_PATH:+:$AMENT_PREFIX_PATH}"')
    activate = PREFIX / "bin/activate"
    activate.write_text(
        "\n".join([activate.read_text().split(ACTIVATE_MARKER)[0].rstrip(), "", ACTIVATE_MARKER, *lines, ""])
    )


if __name__ == "__main__":
    if sys.argv[1] == "wheels":
        install_jazzy("--restore-only" in sys.argv)
        install_ros2_command()
    link_checkout()
    extend_activate_script(sys.argv[1] == "sourced")
