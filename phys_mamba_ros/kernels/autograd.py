"""An autograd function around a back end's forward and backward scan kernels."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor


class _SelectiveScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: ModuleType, *inputs: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(*inputs)
        return kernels.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        du, ddelta, *partial_sums = ctx.kernels.backward(*ctx.saved_tensors, *dy)
        return None, du, ddelta, *(part.sum(0) for part in partial_sums)


def run_differentiable_scan(kernels: ModuleType, *inputs: Tensor) -> Tensor:
    """Run `kernels.forward`, and record `kernels.backward` if gradients are on."""
    return _SelectiveScanFunction.apply(kernels, *inputs) if torch.is_grad_enabled() else kernels.forward(*inputs)
