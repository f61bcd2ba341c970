"""Prepares a live feed's kernels. Compiling them all takes too long for a feed to wait, so it starts with a few.

Run as a module, it is the background process that compiles the others into Numba's cache.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import event

from ..io.ros_messages import image_messages
from ..kernels import yuv_numba
from ..kernels.jit import run_single_threaded
from ..restoration.restorer import Restorer
from ..utils import threads
from ..utils.errors import format_error
from ..utils.processes import select_fork_start_method

log = logging.getLogger(__name__)

_BLANK_FRAME = np.zeros((2, 2, 3), np.uint8)
_BACKGROUND_NICENESS = 10
_is_compiling = threading.Event()


class _KernelNotCached(BaseException):
    """Not an Exception, since Numba would rewrap that."""


class _CompilationGuard(event.Listener):
    """Aborts this thread's compilations. Numba sends the event only for a kernel that its cache lacks."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()

    def on_start(self, _: Any) -> None:
        if threading.current_thread() is self._thread:
            raise _KernelNotCached

    def on_end(self, _: Any) -> None:
        pass


def is_compiling() -> bool:
    """Return whether only the kernels of `compile_correction` are ready."""
    return _is_compiling.is_set()


def compile_correction(restorer: Restorer) -> None:
    """Compile or load the kernels that restore an 8-bit frame on one thread, without denoising."""
    with run_single_threaded():
        restorer.pipeline.restore_frame(_BLANK_FRAME)


def compile_all_kernels() -> None:
    """Compile every CPU kernel that the included weights use, for any thread count, unless it is cached."""
    restorer = Restorer(device="cpu")
    for thread_count in (1, 2):
        with threads.limit_threads(thread_count):
            restorer.warm_up()
    yuv_numba.compile_conversions()


def warm_up_pipeline(restorer: Restorer, wait: bool = False) -> None:
    """Load the kernels and the codecs, so that the first frame is not delayed.

    Args:
        restorer: The feed's restorer.
        wait: Compile any missing kernels before returning. Otherwise `is_compiling` is true until they are ready.
    """
    blank_image = image_messages.ImageFrame(image_messages.FrameHeader(0, ""), _BLANK_FRAME)
    image_messages.decode_image(image_messages.encode_raw_image(blank_image), image_messages.IMAGE_MSGTYPE)
    with _log_model_failure():
        if wait:
            restorer.warm_up()
            return
        compile_correction(restorer)
        if not is_compiling() and not _load_cached_kernels(restorer):
            log.warning("compiling kernels for this computer, once; frames are not denoised until that is done")
            _is_compiling.set()
            threading.Thread(target=_compile_and_load_kernels, args=[restorer], name="compile", daemon=True).start()


@contextmanager
def _log_model_failure() -> Iterator[None]:
    try:
        yield
    except (FloatingPointError, RuntimeError) as error:  # The feed starts anyway, with raw frames.
        log.error("the model failed during warm-up: %s", format_error(error))


def _load_cached_kernels(restorer: Restorer) -> bool:
    """Warm up `restorer`, and return True, unless that needs a compilation."""
    with suppress(_KernelNotCached), event.install_listener("numba:compile", _CompilationGuard()):
        restorer.warm_up()
        return True
    return False


def _compile_and_load_kernels(restorer: Restorer) -> None:
    """The compiler holds the GIL, so it runs in another process. Without a writable cache, `warm_up` compiles again."""
    command = [sys.executable, "-m", __name__]
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=Path(__file__).parents[2]) as process:
            process.wait()
        with _log_model_failure():
            restorer.warm_up()
    finally:
        _is_compiling.clear()
    log.info("the kernels are compiled")


def _exit_on_stdin_eof() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    # The parent holds the other end of the standard input, so this process ends with it, however it ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_on_stdin_eof, daemon=True).start()
    select_fork_start_method()
    os.nice(_BACKGROUND_NICENESS)
    compile_all_kernels()
