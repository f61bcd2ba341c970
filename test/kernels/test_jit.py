"""Kernels give the same bytes however they were compiled."""

import os
import subprocess
import sys

import pytest

STREAM_SCRIPT = """
import hashlib, sys, numpy as np
from phys_mamba_ros import Restorer
from phys_mamba_ros.utils import threads

rng = np.random.default_rng(0)
scene = np.kron(rng.uniform(-20, 20, (60, 90, 1)), np.ones((8, 8, 1))) + (60, 120, 110)
frames = [np.uint8(scene[:, 3 * index :][:, :640] + rng.normal(0, 3, (480, 640, 3))) for index in range(8)]
restorer = Restorer(device="cpu")
for thread_count in map(int, sys.argv[1:]):
    with threads.limit_threads(thread_count):
        stream = restorer.stream()
        print(hashlib.sha256(np.array([stream.restore(x, index / 30) for index, x in enumerate(frames)])).hexdigest())
"""

FIXED_POINT_SCRIPT = """
import numba, numpy as np
from phys_mamba_ros.kernels.simd_fixed import compute_average, load_fixed, store_fixed

@numba.njit
def apply_operations(left, right, products, averages):
    for index in range(0, len(left), 16):
        store_fixed(products, index, load_fixed(left, index) * (0 - load_fixed(right, index)))
        store_fixed(averages, index, compute_average(load_fixed(left, index), load_fixed(right, index)))

left, right, products, averages = np.random.default_rng(0).integers(0, 1 << 15, (4, 1 << 16), np.int16)
apply_operations(left, right, products, averages)
np.testing.assert_array_equal(products, (np.int64(left) * -right + (1 << 14)) >> 15)
np.testing.assert_array_equal(averages, (np.int64(left) + right + 1) >> 1)
"""


def run_script(script, environment, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout.split()


def test_compiled_and_cached_kernels_give_same_frames(tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NUM_THREADS": "2"}
    compiled = run_script(STREAM_SCRIPT, environment, "1", "2")
    assert list(tmp_path.rglob("*.nbc"))
    cached = run_script(STREAM_SCRIPT, environment, "2", "1")  # This order loads the other copy of each callee first.
    assert compiled + cached == [compiled[0]] * 4


@pytest.mark.parametrize("environment", [{}, {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}])
def test_fixed_point_operations_are_exact_on_any_cpu(environment):
    run_script(FIXED_POINT_SCRIPT, environment)
