import os
import shutil
import subprocess
import sys

import pytest
from helpers.common import REPOSITORY_ROOT, compile_kernels

FIRST_LAUNCH_SCRIPT = """
import threading
import numpy as np
from numba.core import event
from phys_mamba_ros import Restorer
from phys_mamba_ros.streaming import warm_up
from phys_mamba_ros.streaming.failsafe import FailsafeRestorer
from phys_mamba_ros.streaming.stream_output import LiveFrame

rgb = np.random.default_rng(0).integers(90, 110, (96, 128, 3), np.uint8)
restorer = Restorer(device="cpu", remove_snow=True)
stream = restorer.stream(0)
failsafe = FailsafeRestorer("camera")
may_compile = threading.Event()
compile_and_load = warm_up._compile_and_load_kernels
warm_up._compile_and_load_kernels = lambda restorer: may_compile.wait() and compile_and_load(restorer)

warm_up.warm_up_pipeline(restorer)
(thread,) = (thread for thread in threading.enumerate() if thread.name == "compile")
with event.install_recorder("numba:compile") as compilations:
    first = failsafe.restore_frame(stream, LiveFrame(rgb, rgb, 0), 0).output
    may_compile.set()
    thread.join()
    later = failsafe.restore_frame(stream, LiveFrame(rgb, rgb, 1), 1).output
assert not compilations.buffer and not warm_up.is_compiling()
assert np.array_equal(first, Restorer(device="cpu", denoise=0).restore(rgb))
assert np.array_equal(later, restorer.restore(rgb)) and not np.array_equal(first, later)
"""
WARM_UP_SCRIPT = """
from phys_mamba_ros import Restorer
from phys_mamba_ros.streaming import warm_up
warm_up.warm_up_pipeline(Restorer(device="cpu"))
assert not warm_up.is_compiling()
"""


def run_script(script, directory, environment):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("thread_count", ["1", "2"])
def test_launch_after_compile_command_compiles_nothing(thread_count):
    compile_kernels()
    assert not run_script(WARM_UP_SCRIPT, REPOSITORY_ROOT, os.environ | {"OMP_NUM_THREADS": thread_count})


def test_first_launch_restores_while_another_process_compiles(tmp_path):
    compile_kernels()
    without_one_kernel = shutil.ignore_patterns("snow_numba.*.nb?")
    shutil.copytree(REPOSITORY_ROOT / "phys_mamba_ros", tmp_path / "phys_mamba_ros", ignore=without_one_kernel)
    assert run_script(FIRST_LAUNCH_SCRIPT, tmp_path, os.environ).count("not denoised until") == 1


def test_background_compiler_exits_with_its_parent(tmp_path):
    command = [sys.executable, "-m", "phys_mamba_ros.streaming.warm_up"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.run(command, input=b"", env=environment).returncode == 0
    assert not list(tmp_path.rglob("yuv_numba.*"))  # These are compiled last.
