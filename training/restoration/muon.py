"""Muon (Jordan et al., 2024) for weight matrices, in FP32.

`torch.optim.Muon` takes no convolutions and works in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from phys_mamba_ros.runtime.cuda import CudaGraphRunner


def compute_orthogonal_update(matrix: Tensor) -> Tensor:
    """Move every singular value near 1, by five quintic Newton-Schulz steps."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x


def _compute_updates(directions: list[Tensor]) -> list[Tensor]:
    """Orthogonalise each tensor as a matrix, and scale it to the size of an AdamW update."""
    updates = []
    for direction in directions:
        matrix = compute_orthogonal_update(direction.flatten(1))
        scaled = 0.2 * max(matrix.shape) ** 0.5 * matrix
        updates.append(torch.empty_like(direction).copy_(scaled.reshape(direction.shape)))
    return updates


def build_parameter_groups(network: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Weight matrices; and biases, norms, heads, A_log and D, which are never decayed."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in network.named_parameters():
        is_matrix = parameter.ndim > 1 and min(parameter.flatten(1).shape) >= 16
        if is_matrix and "head" not in name and not name.endswith(("A_log", "place")):
            matrices.append(parameter)
        else:
            others.append(parameter)
    return [
        {"params": matrices, "weight_decay": weight_decay, "orthogonal": True},
        {"params": others, "weight_decay": 0.0},
    ]


class Muon(torch.optim.AdamW):
    """AdamW, except that groups with `orthogonal` set take orthogonalised momentum steps of the same size."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, lr=lr, betas=(0.9, 0.99), foreach=True)
        self._compute_updates: Callable[[list[Tensor]], list[Tensor]] | None = None

    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if group.get("orthogonal") and weights:
                    self._update_matrices(weights, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _update_matrices(self, weights: list[Any], lr: float, decay: float) -> None:
        if self._compute_updates is None:  # On a GPU, its hundreds of small launches replay as one CUDA graph.
            device = weights[0].device
            self._compute_updates = (
                CudaGraphRunner(_compute_updates, device) if device.type == "cuda" else _compute_updates
            )
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(momentum=torch.zeros_like(weight), step=torch.tensor(0.0))
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 0.05)
        updates = self._compute_updates(list(torch._foreach_lerp(gradients, momenta, 0.95)))
        torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, updates, alpha=-lr)
        for weight in weights:
            weight.grad = None  # AdamW passes over it.
