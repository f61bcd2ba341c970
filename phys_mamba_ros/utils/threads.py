"""The CPU thread count shared by the kernels, OpenCV and PyTorch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

_configured_count = 0  # 0 until `set_thread_count` is called.


def get_thread_count() -> int:
    """Return the configured count; else PyTorch's, if it is imported; else OMP_NUM_THREADS; else the core count."""
    if _configured_count:
        return _configured_count
    if get_num_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return get_num_threads()
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_thread_count(threads: int) -> None:
    """Set the maximum number of CPU threads that restore a frame, for the whole process."""
    global _configured_count
    _configured_count = max(1, threads)
    cv2.setNumThreads(_configured_count)
    apply_torch_thread_count()


def apply_torch_thread_count() -> None:
    """Apply the configured count to PyTorch. Call this after importing it."""
    torch = sys.modules.get("torch")
    if _configured_count and torch:
        torch.set_num_threads(_configured_count)


@contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    """Apply `set_thread_count` for the duration of a `with` block."""
    global _configured_count
    previous_configured_count = _configured_count
    previous_count = get_thread_count()
    previous_opencv_count = cv2.getNumThreads()
    set_thread_count(threads)
    try:
        yield
    finally:
        set_thread_count(previous_count)
        _configured_count = previous_configured_count
        cv2.setNumThreads(previous_opencv_count)
