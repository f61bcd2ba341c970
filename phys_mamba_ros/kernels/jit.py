"""Compilation options and thread pool access for the Numba kernels."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numba

from ..utils import threads

# OpenMP is PyTorch's pool too. Numba's own first choice, TBB, would be a second pool on the same cores.
if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ:
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

_EXACT_MATH = {"nsz", "nnan", "ninf"}  # These cannot change how a finite result is rounded.
_RELAXED_MATH = _EXACT_MATH | {"contract", "reassoc", "arcp"}
_POOL_LOCK = threading.Lock()  # Without OpenMP, Numba aborts when two threads enter its pool at once.
_IS_SINGLE_THREADED = ContextVar("single_threaded", default=False)


def compile_kernel(is_relaxed: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, cached on disk beside the source or, if that is read-only, in the user's cache.

    Numba optimises a copy of a callee again inside each caller, and a process runs whichever copy it loaded first.
    That is a different one after a compilation than after a cache hit, so all copies must round alike. `is_relaxed`
    lets LLVM reorder and fuse float operations. Such a kernel is inlined, so that each caller runs its own copy.
    """
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    options |= {"fastmath": _RELAXED_MATH, "forceinline": True} if is_relaxed else {"fastmath": _EXACT_MATH}

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # No cache directory is writable: compile at each start.
            return numba.njit(**options)(function)

    return compile_lazily


@contextmanager
def run_single_threaded() -> Iterator[None]:
    """Run this thread's kernels without the pool, whose threads spin for milliseconds after their work."""
    token = _IS_SINGLE_THREADED.set(True)
    try:
        yield
    finally:
        _IS_SINGLE_THREADED.reset(token)


@contextmanager
def acquire_thread_pool() -> Iterator[int]:
    """Acquire Numba's thread pool exclusively, and yield its thread count."""
    with _POOL_LOCK:
        requested_count = threads.get_thread_count()
        thread_count = 1 if _IS_SINGLE_THREADED.get() else min(requested_count, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        numba.set_num_threads(thread_count)
        torch = sys.modules.get("torch")
        if (
            torch and threads.get_thread_count() != requested_count
        ):  # Numba's start-up resets the OpenMP pool that they share.
            torch.set_num_threads(requested_count)
        yield thread_count
