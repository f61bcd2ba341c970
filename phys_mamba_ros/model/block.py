"""The physics-guided Mamba block, and the gates that the physics embedding sets."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.backends import ScanFunction
from .config import NetworkConfig

ALPHA = 0.2  # The maximum relative change of Δ, B or C by a gate.
_CONV_KERNEL_SIZE = 4
# The bits of a scan direction.
_REVERSE_BIT = 1
_COLUMN_MAJOR_BIT = 2


class Modulation(nn.Module):
    """Turns the normalised embedding into a feature shift and the gates, for stages of one width."""

    def __init__(self, config: NetworkConfig, width: int, gated: bool) -> None:
        super().__init__()
        sizes = {"delta": config.expansion * width, "B": config.state, "C": config.state}
        self.sizes = {name: sizes[name] for name in config.gates if gated}
        self.shift = nn.Linear(config.embedding, width)
        self.gates = nn.Linear(config.embedding, sum(self.sizes.values())) if self.sizes else None

    def forward(self, embedding: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """(batch, embedding) to a (batch, width, 1, 1) shift and a (batch, 1, size) factor for each gate."""
        shift = self.shift(embedding)[..., None, None]
        if self.gates is None:
            return shift, {}
        factors = 1 + ALPHA * torch.tanh(self.gates(embedding)[:, None])
        return shift, dict(zip(self.sizes, factors.split(list(self.sizes.values()), -1), strict=True))


class MambaBlock(nn.Module):
    """A residual Mamba block over a feature map, read in one of four directions."""

    def __init__(self, config: NetworkConfig, width: int, direction: int) -> None:
        super().__init__()
        inner_width = config.expansion * width
        rank = math.ceil(width / 16)
        self.backwards = bool(direction & _REVERSE_BIT)
        self.by_column = bool(direction & _COLUMN_MAJOR_BIT)
        self.splits = [rank, config.state, config.state]
        self.norm = nn.LayerNorm(width)
        self.in_proj = nn.Linear(width, 2 * inner_width, bias=False)
        self.conv = nn.Conv2d(
            inner_width, inner_width, (1, _CONV_KERNEL_SIZE), padding=(0, _CONV_KERNEL_SIZE - 1), groups=inner_width
        )
        self.x_proj = nn.Linear(inner_width, sum(self.splits), bias=False)
        self.dt_proj = nn.Linear(rank, inner_width)
        self.A_log = nn.Parameter(torch.arange(1.0, config.state + 1).log().repeat(inner_width, 1))
        self.D = nn.Parameter(torch.ones(inner_width))
        self.out_proj = nn.Linear(inner_width, width, bias=False)
        with torch.no_grad():  # Δ starts log-uniform between 0.001 and 0.1.
            delta = torch.empty(inner_width).uniform_(math.log(1e-3), math.log(1e-1)).exp()
            self.dt_proj.bias.copy_(delta.expm1().log())

    def forward(self, features: Tensor, gates: dict[str, Tensor], scan: ScanFunction) -> Tensor:
        """(batch, width, h, w) in and out."""
        cells = features.permute(0, 3, 2, 1) if self.by_column else features.permute(0, 2, 3, 1)
        tokens = cells.flatten(1, 2)
        if self.backwards:
            mixed = self._mix_tokens(tokens.flip(1), gates, scan).flip(1)
        else:
            mixed = self._mix_tokens(tokens, gates, scan)
        mixed = mixed.reshape(cells.shape)
        return features + (mixed.permute(0, 3, 2, 1) if self.by_column else mixed.permute(0, 3, 1, 2))

    def _mix_tokens(self, tokens: Tensor, gates: dict[str, Tensor], scan: ScanFunction) -> Tensor:
        u, z = self.in_proj(self.norm(tokens)).chunk(2, -1)
        # The causal convolution runs as a channels-last 2-D one, which needs no transposed copy.
        u = self.conv(u.contiguous()[:, None].permute(0, 3, 1, 2))
        u = F.silu(u.permute(0, 2, 3, 1)[:, 0, : tokens.shape[1]])
        low_rank_delta, B, C = self.x_proj(u).split(self.splits, -1)
        selective = {"delta": F.softplus(self.dt_proj(low_rank_delta)), "B": B, "C": C}
        delta, B, C = (value * gates[name] if name in gates else value for name, value in selective.items())
        y = scan(u, delta, -self.A_log.exp(), B, C)
        return self.out_proj(torch.addcmul(y, u, self.D) * F.silu(z))
