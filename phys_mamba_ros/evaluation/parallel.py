"""Scores several methods' outputs for one image in threads. OpenCV and NumPy release the GIL."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from ..io.image.image_io import Pixels
from ..utils import threads

# The metrics need about 100 bytes per pixel, so larger images are scored serially.
_MAX_PARALLEL_VALUES = 3 * 3840 * 2160
_get_thread_pool = cache(ThreadPoolExecutor)


def score_in_parallel(
    images: dict[str, Pixels], score: Callable[[str, Pixels], dict[str, float]]
) -> dict[str, dict[str, float]]:
    """Return `score(method, image)` for each item of `images`, by method."""
    is_small = max(image.size for image in images.values()) <= _MAX_PARALLEL_VALUES
    map_function = _get_thread_pool(threads.get_thread_count()).map if is_small else map
    return dict(zip(images, map_function(score, images, images.values()), strict=True))
