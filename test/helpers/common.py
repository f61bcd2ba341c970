"""The repository root, and comparisons that many tests share."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np

REPOSITORY_ROOT = Path(__file__).parents[2]


def compute_mean_abs_error(first, second):
    """Return the mean absolute difference, in levels."""
    return np.abs(np.asarray(first, float) - second).mean()


def run_evaluate(cli, tmp_path, *arguments):
    """Run `phys-mamba evaluate`, and return its JSON results and standard output."""
    result = cli("evaluate", *arguments, "--json", tmp_path / "out.json", "--force")
    assert result.returncode == 0, result.stderr
    return json.loads((tmp_path / "out.json").read_text()), result.stdout


@cache
def compile_kernels():
    """Fill Numba's cache. Without that, a node or `stream` starts without denoising."""
    subprocess.run([sys.executable, "-m", "phys_mamba_ros", "compile"], check=True, stdout=subprocess.DEVNULL)
