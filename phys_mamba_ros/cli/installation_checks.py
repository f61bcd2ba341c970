"""The checks of `phys-mamba doctor`. Each problem comes with its fix."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ..nodes import dds_profile
from ..restoration.restorer import Restorer
from ..runtime.devices import count_gpus, get_cuda_error
from ..utils import threads
from ..utils.errors import PhysMambaError, format_error
from ..utils.files import write_atomically

_MIN_SHARED_MEMORY_BYTES = 256 << 20  # A quarter of it holds two 4K frames.
_MIN_RECEIVE_BUFFER_BYTES = 8 << 20
_EXTRA_MODULES = {"detect": "ultralytics", "train": "lightning", "lpips": "torchmetrics"}


class CheckResult(NamedTuple):
    """One line of the report. A `note` concerns only some uses, and a `problem` sets exit status 1."""

    level: Literal["ok", "note", "problem"]
    subject: str
    message: str
    fix: str = ""


def _get_import_error(module: str) -> str | None:
    """Import `module`, and return the error message if that fails, as it does if built for another Python or NumPy."""
    try:
        if module == "ultralytics":
            import_module("..detection.detector", __package__).load_ultralytics()
        import_module(module)
    except Exception as error:
        return f"{format_error(error):.200}"
    return None


def _check_torch_and_device() -> Iterator[CheckResult]:
    import_error = _get_import_error("torch")
    if import_error:
        message = "it cannot be imported; a GPU, detection, training, export and networks of your own need it"
        yield CheckResult("note", "PyTorch", message, "in the package's directory, run `make setup` or `pip install .`")
    else:
        yield CheckResult("ok", "PyTorch", import_module("torch").__version__)
    has_gpu = not import_error and count_gpus() > 0
    cuda_error = get_cuda_error() if has_gpu else None
    fix = "install the PyTorch build that matches the GPU and its driver; on a Jetson, NVIDIA's own"
    if cuda_error:
        message = f"cpu: PyTorch sees a GPU, but cannot run a kernel on it: {cuda_error}"
        yield CheckResult("problem", "device", message, fix)
    elif has_gpu:
        yield CheckResult("ok", "device", import_module("torch.cuda").get_device_name())
    elif shutil.which("nvidia-smi") or Path("/etc/nv_tegra_release").exists():
        yield CheckResult("note", "device", "cpu: NVIDIA's driver is installed, but PyTorch sees no GPU", fix)
    else:
        yield CheckResult("ok", "device", f"cpu, {threads.get_thread_count()} threads")


def _check_backend() -> Iterator[CheckResult]:
    try:
        restorer = Restorer()
        restorer.restore(np.zeros((48, 64, 3), np.uint8))
    except (PhysMambaError, RuntimeError, FloatingPointError) as error:
        yield CheckResult("problem", "back end", format_error(error), "install the package again")
        return
    if restorer.backend.startswith("plain") or "+" not in restorer.backend:
        library = "triton" if restorer.device != "cpu" else "numba onnxruntime"
        yield CheckResult("note", "back end", f"{restorer.backend}, which is slow", f"pip install --upgrade {library}")
    else:
        yield CheckResult("ok", "back end", restorer.backend)


def _check_extras() -> Iterator[CheckResult]:
    for extra, module in _EXTRA_MODULES.items():
        if import_error := _get_import_error(module):
            yield CheckResult("note", extra, import_error, f"in the package's directory, pip install '.[{extra}]'")
        else:
            yield CheckResult("ok", extra, module)


def _check_ros(environment: Mapping[str, str]) -> Iterator[CheckResult]:
    distribution = environment.get("ROS_DISTRO")
    import_error = _get_import_error("rclpy.node") if distribution else "none is sourced"
    if import_error:
        fix = "source /opt/ros/DISTRO/setup.bash, and use a Python that sees it; or run `make setup`"
        yield CheckResult("problem" if distribution else "note", "ROS 2", f"the nodes need rclpy: {import_error}", fix)
        return
    if distribution in ("humble", "jazzy", "kilted"):
        yield CheckResult("ok", "ROS 2", distribution)
    else:
        yield CheckResult(
            "note", "ROS 2", f"{distribution} is not tested", "if a node fails, use Humble, Jazzy or Kilted"
        )
    if not dds_profile.find_profile_template(environment):
        fix = f"source the workspace or, after pip, export AMENT_PREFIX_PATH={sys.prefix}:$AMENT_PREFIX_PATH"
        yield CheckResult("problem", "package", "ROS cannot find phys_mamba_ros", fix)
    if _get_import_error("vision_msgs.msg"):
        fix = f"sudo apt install ros-{distribution}-vision-msgs"
        yield CheckResult("note", "vision_msgs", "missing, and the detect node needs it", fix)
    yield from check_dds(environment)


def check_dds(environment: Mapping[str, str]) -> Iterator[CheckResult]:
    """Check the DDS settings in `environment`, and the system limits that large frames depend on."""
    middleware = environment.get("RMW_IMPLEMENTATION") or "rmw_fastrtps_cpp"
    discovery_range = "this computer only" if dds_profile.is_discovery_local(environment) else "the network"
    yield CheckResult(
        "ok", "DDS", f"{middleware}, domain {environment.get('ROS_DOMAIN_ID') or 0}, discovery on {discovery_range}"
    )
    if "fastrtps" in middleware:
        for name in dds_profile.PROFILE_ENV_VARS:
            path = environment.get(name)
            if path and not os.path.isfile(path):
                yield CheckResult("problem", "profile", f"{name} names {path}, which is not there", f"unset {name}")
        free_bytes = dds_profile.get_free_shared_memory()
        if free_bytes < _MIN_SHARED_MEMORY_BYTES:
            fix = "enlarge /dev/shm (in Docker, --shm-size=1g), or clear dead segments with `fastdds shm clean`"
            message = f"{free_bytes >> 20} MB free, so large frames may be lost"
            yield CheckResult("problem", "shared memory", message, fix)
        if not any(map(environment.get, dds_profile.PROFILE_ENV_VARS)):
            variable = dds_profile.get_profile_env_var(environment)
            fix = f"start the camera's driver with {variable} set to a file from `doctor --profile`"
            yield CheckResult("note", "profile", "a best-effort camera loses large frames on the default profile", fix)
    limit_path = Path("/proc/sys/net/core/rmem_max")
    if limit_path.exists():
        buffer_bytes = int(limit_path.read_text())
        if buffer_bytes < _MIN_RECEIVE_BUFFER_BYTES:
            message = f"{buffer_bytes >> 10} kB, so raw frames that come over UDP may be lost"
            yield CheckResult("note", "receive buffer", message, "sudo sysctl -w net.core.rmem_max=67108864")


def write_dds_profile(path: Path) -> None:
    """Write the Fast DDS profile that the nodes would use in this environment."""
    template = dds_profile.find_profile_template(os.environ)
    if not template:
        raise PhysMambaError("ROS cannot find phys_mamba_ros; `phys-mamba doctor` gives the fix")
    profile = dds_profile.render_profile(template, os.environ, dds_profile.get_free_shared_memory())
    if not profile:
        raise PhysMambaError("no profile applies: DDS has settings of yours or is not Fast DDS, or /dev/shm is full")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(profile)


def run_checks() -> Iterator[CheckResult]:
    """Check Python, PyTorch, the device, the back end, the extras, ROS and DDS."""
    yield CheckResult("ok", "Python", f"{sys.version.split()[0]}, NumPy {np.__version__}")
    yield from _check_torch_and_device()
    yield from _check_backend()
    yield from _check_extras()
    yield from _check_ros(os.environ)
