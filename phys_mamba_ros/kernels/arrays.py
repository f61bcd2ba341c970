"""Array operations whose NumPy and PyTorch interfaces differ.

Code that uses these is written once, and runs on arrays on a CPU, on tensors on a GPU, in training and in an export.
None of them synchronises a GPU with the host.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import cv2
import numpy as np

Array = Any  # A NumPy array or a PyTorch tensor.


def is_tensor(value: object) -> bool:
    """Return whether `value` is a PyTorch tensor, without importing PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def get_array_namespace(array: Array) -> Any:
    """Return the `numpy` or `torch` module, whichever `array` belongs to."""
    return sys.modules["torch"] if is_tensor(array) else np


def get_white_level(frame: Array) -> int:
    """Return the maximum level of a uint8 or uint16 frame."""
    return 256**frame.itemsize - 1


def compute_row_stride(height: int, size: int) -> int:
    """Return the row stride of `downsample_frame`, which leaves at least three rows in each of `size` cells."""
    return max(1, height // (3 * size))


def normalize_frame(frame: Array) -> Array:
    """Convert a (height, width, 3) integer frame to (3, height, width) float32, from 0 to 1."""
    if is_tensor(frame):
        return frame.permute(2, 0, 1).float() / get_white_level(frame)
    return frame.transpose(2, 0, 1).astype(np.float32, order="C") / get_white_level(frame)


def expand_mono_frame(frame: Array) -> Array:
    """Convert a (height, width) frame to three equal channels. Return a (height, width, 3) frame unchanged."""
    if frame.ndim == 3:
        return frame
    if is_tensor(frame):
        return frame[..., None].expand(-1, -1, 3).contiguous()
    return cv2.cvtColor(np.require(frame, requirements=["C", "A"]), cv2.COLOR_GRAY2RGB)


def extract_green_channel(frame: Array) -> Array:
    """Return the green channel of a (height, width, 3) frame as a contiguous (height, width) copy."""
    return frame[..., 1].contiguous() if is_tensor(frame) else cv2.extractChannel(frame, 1)


def split_channels(maps: Array, sizes: Sequence[int]) -> Sequence[Array]:
    """Split (..., channels, h, w) maps into groups of `sizes` channels."""
    if is_tensor(maps):
        return maps.split(list(sizes), -3)
    return [maps[..., start:stop, :, :] for start, stop in pairwise(accumulate(sizes, initial=0))]


def clamp_values(values: Array, low: float, high: float) -> Array:
    """Clamp `values` to [`low`, `high`]. NumPy scalars take a faster path."""
    return values.clip(low, high) if values.ndim or is_tensor(values) else np.float32(min(max(values, low), high))


def select_branch(condition: Array, if_true: Callable[[], Array], if_false: Callable[[], Array]) -> Array:
    """Select a result by `condition`. PyTorch evaluates both branches, since reading it would stall a GPU.

    A result is an array, or a named tuple of results and None.
    """
    if is_tensor(condition):
        return _select_tensors(condition, if_true(), if_false())
    return if_true() if condition else if_false()


def _select_tensors(condition: Array, if_true: Any, if_false: Any) -> Any:
    if isinstance(if_true, tuple):
        return type(if_true)(*(_select_tensors(condition, *pair) for pair in zip(if_true, if_false, strict=True)))
    return None if if_true is None else get_array_namespace(condition).where(condition, if_true, if_false)


def compute_spatial_mean(maps: Array) -> Array:
    """Reduce (..., h, w) maps to their (..., 1, 1) means."""
    return maps.sum((-2, -1), keepdims=True) / (maps.shape[-2] * maps.shape[-1])  # np.mean takes twice as long.


def compute_spatial_median(maps: Array) -> Array:
    """Reduce (..., h, w) maps to their (...) lower medians."""
    values = maps.reshape(*maps.shape[:-2], -1)
    middle = (values.shape[-1] - 1) // 2
    return (values.sort().values if is_tensor(maps) else np.sort(values))[..., middle]


def select_kth_value(rows: Array, rank: Array, max_rank: int) -> Array:
    """Return the (rows, 1) values at index `rank` of each sorted row. `rank` must not exceed `max_rank`."""
    if is_tensor(rows):
        smallest = rows.topk(min(max_rank + 1, int(rows.shape[1])), largest=False).values
        return smallest.index_select(1, rank.long().reshape(1))
    return np.partition(rows, int(rank))[:, int(rank), None]


def resize_bilinear(maps: Array, height: int, width: int) -> Array:
    """Resize (channels, h, w) maps to (channels, height, width) by bilinear interpolation."""
    if is_tensor(maps):
        interpolate = get_array_namespace(maps).nn.functional.interpolate
        return interpolate(maps[None], (int(height), int(width)), mode="bilinear")[0]
    return np.stack([cv2.resize(plane, (width, height)) for plane in maps])


def pool_average(maps: Array, side: int) -> Array:
    """Average-pool (channels, h, w) maps to (channels, side, side)."""
    if is_tensor(maps):
        return get_array_namespace(maps).nn.functional.adaptive_avg_pool2d(maps[None], side)[0]
    return np.stack([cv2.resize(plane, (side, side), interpolation=cv2.INTER_AREA) for plane in maps])


def dilate_3x3(plane: Array) -> Array:
    """Return the maximum of each 3x3 neighbourhood of an (h, w) map."""
    if is_tensor(plane):
        return get_array_namespace(plane).max_pool2d(plane[None], 3, 1, 1)[0]
    return cv2.dilate(plane, None)


def copy_where(mask: Array, source: Array, target: Array) -> Array:
    """Return the (height, width, 3) `target` with `source` copied in where the uint8 `mask` is not 0."""
    if is_tensor(target):
        byte = get_array_namespace(target).uint8  # PyTorch cannot select among uint16.
        return source.view(byte).where(mask.bool()[..., None], target.view(byte)).view(target.dtype)
    cv2.copyTo(source, mask, target)
    return target
