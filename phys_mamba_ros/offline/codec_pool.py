"""Divides the CPU cores between restoration and the codecs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ..utils import threads

MAX_QUEUED_FRAMES = 3  # Frames that may wait for a codec thread. This bounds memory use.
_MAX_CODEC_THREADS = 4


@contextmanager
def create_codec_pool() -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool for codecs. They are slower than restoration, which is limited to half the cores."""
    pool = ThreadPoolExecutor(min(threads.get_thread_count(), _MAX_CODEC_THREADS))
    with threads.limit_threads(threads.get_thread_count() // 2):
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
