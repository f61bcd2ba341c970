"""Times restoration beside CLAHE, a memory copy and any peer, from uint8 to uint8 in host memory."""

import math
import platform
import re
import resource
import sys
import time
from collections.abc import Callable
from copy import copy
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..restoration.restorer import Frame, Restorer
from ..utils import threads
from ..utils.defaults import FRAME_RATE, validate_frame_size
from ..utils.errors import PhysMambaError, format_error
from .baselines import apply_clahe

_ROUND_COUNT = 5  # Methods are interleaved, so that a change in system load affects all of them.
_PAN_FRACTION = 0.008  # Of the width, between video frames.


def parse_size(text: str) -> tuple[int, int]:
    """Parse "WIDTHxHEIGHT" as (width, height)."""
    match = re.fullmatch(r"(\d+)[x×](\d+)", text.strip().lower())
    if not match:
        raise PhysMambaError(f"size {text!r} must look like 1920x1080")
    width, height = map(int, match.groups())
    validate_frame_size(width, height)
    return width, height


def import_comparison_method(name: str) -> Callable[[Frame], Any]:
    """Import `module:callable`, also from the working directory. It takes and returns an RGB array."""
    module, _, attribute = name.partition(":")
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_module(module), attribute).__call__
    except (ImportError, AttributeError, ValueError) as error:
        raise PhysMambaError(f"peer {name!r} must be module:callable ({format_error(error)})") from error


def _generate_frames(width: int, height: int) -> list[Frame]:
    """Generate two green frames with structure and noise. CLAHE is unrealistically fast on a flat frame.

    The second is panned far enough that a `Stream` which alternates between them runs the network on each.
    """
    rng = np.random.default_rng(0)
    layout = rng.integers((10, 90, 70), (80, 190, 160), (27, 48, 3), np.uint8)
    scene = cv2.resize(layout, (width, height))
    shifts = 0, math.ceil(_PAN_FRACTION * width)
    return [np.roll(scene, shift, 1) + rng.integers(0, 8, scene.shape, np.uint8) for shift in shifts]


def time_methods(
    methods: dict[str, Callable[[], Any]], seconds: float, synchronize: Callable[[], Any] | None = None
) -> dict[str, dict[str, float]]:
    """Time each method for about `seconds`, and return its `median_ms`, `p99_ms` and number of `runs`.

    `synchronize` is called inside each timing, to wait for asynchronous work on a device.
    """
    durations_s: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(_ROUND_COUNT):
        for name, method in methods.items():
            method()  # Warm-up: it fills caches, and lets the previous method's threads go idle.
            start = time.perf_counter()
            deadline = start + seconds / _ROUND_COUNT
            while start <= deadline:
                method()
                if synchronize:
                    synchronize()
                end = time.perf_counter()
                durations_s[name].append(end - start)
                start = end
    return {
        name: {"median_ms": np.median(runs) * 1e3, "p99_ms": np.percentile(runs, 99) * 1e3, "runs": len(runs)}
        for name, runs in durations_s.items()
    }


def _get_cuda_module(restorer: Restorer) -> Any:
    return None if restorer.device == "cpu" else import_module("torch.cuda")


def _describe_hardware(restorer: Restorer) -> dict[str, Any]:
    cpuinfo_path = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    cuda = _get_cuda_module(restorer)
    return {
        "cpu": model[1] if model else platform.machine(),
        "threads": threads.get_thread_count(),
        "device": cuda.get_device_name(restorer.device) if cuda else "cpu",
        "backend": restorer.backend,
        "torch": version("torch") if find_spec("torch") else None,
        "opencv": cv2.__version__,
    }


def _create_stream_method(restorer: Restorer, frames: list[Frame]) -> Callable[[], Any]:
    stream = restorer.stream()
    video = enumerate(cycle(frames))

    def restore_next_frame() -> Frame:
        index, rgb = next(video)
        return stream.restore(rgb, index / FRAME_RATE)

    return restore_next_frame


def _time_frame_size(
    restorer: Restorer, frames: list[Frame], peers: dict[str, Callable[[Frame], Any]], seconds: float
) -> dict[str, Any]:
    pipeline = restorer.pipeline
    rgb = frames[0]
    without_denoising = copy(restorer)
    without_denoising.denoise = 0
    cuda = _get_cuda_module(restorer)
    frame = pipeline.upload_frame(rgb)
    estimate = pipeline.estimate_correction(frame)
    methods: dict[str, Callable[[], Any]] = {
        "restore": lambda: restorer.restore(rgb),
        "restore, denoise 0": lambda: without_denoising.restore(rgb),
        "shrink": lambda: pipeline.downsample_frame(frame),
        "shrink+network": lambda: pipeline.estimate_correction(frame),
        "paint": lambda: pipeline.apply_correction(frame, estimate),
        "stream": _create_stream_method(restorer, frames),
        "stream, denoise 0": _create_stream_method(without_denoising, frames),
        "stream, denoise 0, static": _create_stream_method(without_denoising, [rgb]),
        "clahe": lambda: apply_clahe(rgb),
        "copy": rgb.copy,
    }
    if cuda:
        methods["restore, on the GPU"] = lambda: restorer.restore(frame.pixels)
    methods |= {name: partial(peer, rgb) for name, peer in peers.items()}
    return time_methods(methods, seconds, partial(cuda.synchronize, restorer.device) if cuda else None)


def run_benchmark(restorer: Restorer, sizes: list[str], peers: list[str], seconds: float) -> dict[str, Any]:
    """Time `restorer`, its stages and the baselines.

    Args:
        restorer: The restorer to time.
        sizes: Frame sizes, such as "1920x1080".
        peers: Further methods to time, each as "module:callable".
        seconds: The approximate time to spend on each method at each size.

    Returns:
        `hardware`, `sizes` (the result of `time_methods` for each size) and `peak_memory_mb`.

    Raises:
        PhysMambaError: If a size is invalid or a peer cannot be imported.
    """
    frame_sizes = [parse_size(size) for size in sizes]
    peer_functions = {name: import_comparison_method(name) for name in peers}
    timings = {
        f"{width}x{height}": _time_frame_size(restorer, _generate_frames(width, height), peer_functions, seconds)
        for width, height in frame_sizes
    }
    rss_units_per_mb = 1e6 if sys.platform == "darwin" else 1e3
    peak_memory_mb = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / rss_units_per_mb}
    if cuda := _get_cuda_module(restorer):
        peak_memory_mb["cuda"] = cuda.max_memory_allocated(restorer.device) / 1e6
    return {"hardware": _describe_hardware(restorer), "sizes": timings, "peak_memory_mb": peak_memory_mb}
