"""The multiprocessing start method of the command and the nodes."""

import multiprocessing
import sys


def select_fork_start_method() -> None:
    """Use fork on Linux. Call this only from an entry point, since it applies to the whole process.

    Under forkserver, Python 3.14's default, Numba's lock is a named semaphore. That starts a resource tracker process,
    which reports a leak when a signal ends its parent. Each data loader worker would also get a copy of its data set.
    """
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
