"""Runs a detector's arithmetic in bfloat16, on the CPUs where that is quicker."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def wrap_bfloat16_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """Results stay in FP32, since in bfloat16 the loss could not place a box to within a pixel."""

    @wraps(function)
    def run_in_bfloat16(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return tree_map_only(torch.Tensor, torch.Tensor.float, function(*args, **kwargs))

    return run_in_bfloat16
