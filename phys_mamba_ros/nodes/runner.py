"""A node's process: start-up, main loop, signal handling and exit status."""

import atexit
import gc
import json
import logging
import os
import signal
import stat
import sys
import tempfile
import threading
import time
import traceback
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn

from ..utils.errors import PhysMambaError, escape_control_characters, format_error
from ..utils.memory import configure_allocator
from ..utils.processes import select_fork_start_method
from . import dds_profile
from .parameters import EXIT_CRASHED, EXIT_MISCONFIGURED, LAUNCH_ENV_VAR, NODE_NAMES
from .saved_state import get_launch_directory

log = logging.getLogger("phys_mamba_ros")

_SHUTDOWN_TIMEOUT_S = 5.0  # For a node to close its files after the launch process has exited.
_INACTIVE_TIMEOUT_S = 1.0  # Python runs a signal handler only when the executor's wait returns.
_REQUIRED_LIBRARIES = "rclpy", "numba", "rosbags", "onnxruntime"
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class _RosLogHandler(logging.Handler):
    def __init__(self, logger: Any) -> None:
        super().__init__()
        self.logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        message = escape_control_characters(record.getMessage())
        # rclpy ties a severity to each line of code that logs.
        if record.levelno >= logging.ERROR:
            self.logger.error(message)
        elif record.levelno >= logging.WARNING:
            self.logger.warning(message)
        else:
            self.logger.info(message)


def main() -> None:
    """`phys-mamba-node NAME_node [--ros-args ...]`, which the package's ROS executables run."""
    name = sys.argv[1].removesuffix("_node") if len(sys.argv) > 1 else ""
    if name not in NODE_NAMES:
        sys.exit(f"usage: phys-mamba-node {'|'.join(NODE_NAMES)} [--ros-args ...]")
    missing_libraries = [library for library in _REQUIRED_LIBRARIES if not find_spec(library)]
    if missing_libraries:
        # A workspace that was built outside its virtual environment works while that is active.
        virtual_environment = os.environ.pop("VIRTUAL_ENV", "")
        python = f"{virtual_environment}/bin/python3"
        if virtual_environment and os.path.exists(python):
            os.execv(python, [python, *sys.argv])
        fix = (
            "source ROS 2" if missing_libraries == ["rclpy"] else "activate the environment that pip installed them in"
        )
        print(f"{sys.executable} cannot import {', '.join(missing_libraries)}: {fix}", file=sys.stderr)
        sys.exit(EXIT_MISCONFIGURED)
    run_node(name)


def _stop_on_stdin_eof() -> None:
    """Launch holds the other end of our standard input, which therefore closes however launch dies."""
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SHUTDOWN_TIMEOUT_S)
    os._exit(EXIT_CRASHED)


def _init_rclpy() -> None:
    import rclpy
    from rclpy.signals import SignalHandlerOptions

    from . import parameter_file

    directory = get_launch_directory()  # It is in memory, so a node can respawn while the disk is full.
    os.environ.update(dds_profile.build_profile_environment(os.environ, directory))
    arguments = list(sys.argv)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml", dir=directory) as file:
        if LAUNCH_ENV_VAR in os.environ:
            json.dump(parameter_file.build_parameter_overrides(arguments), file, ensure_ascii=False)
            file.flush()
            arguments += ["--ros-args", "--params-file", file.name]
        rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)


def run_node(name: str) -> None:
    """Run the node in the module `name` until it finishes or receives a stop signal, and exit the process."""
    for signal_number in _STOP_SIGNALS:  # Nothing needs closing yet, and imports take seconds.
        signal.signal(signal_number, lambda *_: os._exit(0))
    if LAUNCH_ENV_VAR in os.environ and stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
        threading.Thread(target=_stop_on_stdin_eof, daemon=True).start()
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")  # Limits the busy-waiting of idle OpenMP threads.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # Otherwise its threads spin during start-up.
    configure_allocator()
    select_fork_start_method()
    gc.disable()  # Start-up creates many objects and little garbage.

    try:
        import rclpy
        from rclpy.executors import SingleThreadedExecutor
    except ImportError as error:  # It is installed, but its libraries are not on the path, or are for another Python.
        cause = str(error).partition("\n")[0]
        fix = f"source ROS 2, and check that it is built for Python {sys.version_info.major}.{sys.version_info.minor}"
        print(f"{sys.executable} cannot import rclpy ({cause}): {fix}", file=sys.stderr)
        sys.exit(EXIT_MISCONFIGURED)

    handler = _RosLogHandler(rclpy.logging.get_logger(name))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        _init_rclpy()
        module = import_module(f"{__package__}.{name}")
        node = getattr(module, f"{name.title()}Node")()
    except Exception as error:
        log.error("%s", format_error(error))
        sys.exit(EXIT_MISCONFIGURED)
    if not node.set_initial_state(node.settings["autostart"]):
        # A configuration that has worked can fail temporarily, as when a port is in use, so launch must retry.
        sys.exit(EXIT_CRASHED if node.saved_state.values.get("has_started") else EXIT_MISCONFIGURED)
    node.saved_state.save_value("has_started", True)
    gc.freeze()  # Later collections skip those objects, and so never delay a frame for long.
    gc.enable()
    handler.logger = node.get_logger()
    for signal_number in _STOP_SIGNALS:  # An active node has a timer or timeout, which wakes the main loop.
        signal.signal(signal_number, lambda *_: setattr(node, "is_finished", True))

    executor = SingleThreadedExecutor()
    exit_status = 0
    executor.add_node(node)
    try:
        try:
            while not node.is_finished:
                node.saved_state.record_uptime(node.start_time)
                if node.is_active:
                    node.run_iteration(executor.spin_once)
                else:
                    executor.spin_once(_INACTIVE_TIMEOUT_S)
        finally:
            for signal_number in _STOP_SIGNALS:
                signal.signal(signal_number, signal.SIG_IGN)
            node.destroy_node()
    except (PhysMambaError, OSError) as error:
        log.error("%s", format_error(error))
        exit_status = EXIT_MISCONFIGURED
    except Exception:
        traceback.print_exc()
        exit_status = EXIT_CRASHED
    executor.shutdown()  # Left to the interpreter's exit, this can print a traceback.
    rclpy.try_shutdown()
    _exit_without_finalization(exit_status)


def _exit_without_finalization(exit_status: int) -> NoReturn:
    """With PyTorch loaded, finalising the interpreter can outlast launch's timeout, which ends in SIGKILL."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(exit_status)
