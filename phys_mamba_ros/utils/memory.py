"""Settings of the allocator and the garbage collector, for this package's own programs."""

import atexit
import ctypes
import gc
import platform
import sys
import threading

_M_TRIM_THRESHOLD = -1  # mallopt(3) parameters.
_M_MMAP_THRESHOLD = -3
_THRESHOLD_BYTES = 1 << 30
_STARTUP_DURATION_S = 1.0


def configure_allocator() -> None:
    """Have glibc reuse large blocks. By default it unmaps them, and each reuse pays a page fault per 4 kB."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _THRESHOLD_BYTES)


def configure_garbage_collector() -> None:
    """Disable garbage collection during start-up and at exit.

    Libraries such as Numba create many long-lived objects. Scanning them would add 50% to a short command's run time.
    """
    gc.disable()
    timer = threading.Timer(_STARTUP_DURATION_S, gc.enable)
    timer.daemon = True
    timer.start()
    atexit.register(skip_final_collection)


def skip_final_collection() -> None:
    """Call this at exit. If Triton is loaded, the collection must run, or its bindings report each object as a leak."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()
