"""Uniform sampling of a sequence of any length, in constant memory."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Sample = TypeVar("Sample")


def sample_uniformly(
    items: Iterable[Item], max_count: int, load: Callable[[Item], Sample], count: int | None = None
) -> list[Sample]:
    """Return `load(item)` for up to `max_count` evenly spaced items.

    If `count`, the length of `items`, is given, only the returned items are loaded.

    Example:
        >>> sample_uniformly(range(10), 4, str)
        ['0', '4', '8']
    """
    stride = math.ceil((count or 1) / max_count)
    samples: list[Sample] = []
    for index, item in enumerate(items):
        if index == stride * max_count:
            stride *= 2
            samples = samples[::2]
        if index % stride == 0:
            samples.append(load(item))
    return samples
