"""Auto-contrast: a learned fraction of the stretch that maps each channel's extrema to black and white.

Reference images usually span the full range. Convolutions estimate extrema poorly, so the network receives them.
"""

import torch
from torch import Tensor, nn

from ..kernels.correction import Correction, build_diagonal_matrix
from .config import NetworkConfig

_RANGE_FLOOR = 0.1  # Added to a colour's range before dividing by it, which caps the stretch.
_HEAD_SCALE = 0.3


class AutoContrast(nn.Module):
    """Measures the extrema of the input, and predicts the strength of a per-channel stretch."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(12, 64), nn.SiLU(), nn.Linear(64, config.embedding))
        self.head = nn.Linear(config.widths[-1], 6)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def measure_levels(self, view: Tensor, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each channel's minimum and stretch gain, both (batch, 3, 1, 1), and a term for the embedding."""
        low = view.amin((2, 3), keepdim=True)
        high = view.amax((2, 3), keepdim=True)
        statistics = torch.cat([4 * mean - 2, 2 * std.log() + 4, 6 * low - 1, 4 * high - 3], 1)
        return low, 1 / (high - low + _RANGE_FLOOR), self.embed(statistics.flatten(1))

    def compute_stretch(self, context: Tensor, low: Tensor, gain: Tensor) -> Tensor:
        """Return the stretch as a (batch, 16, 1, 1) correction, with its strength predicted from `context`."""
        strength, black_shift = (_HEAD_SCALE * self.head(context).float())[..., None, None].chunk(2, 1)
        residual_gain = strength * ((1 + _RANGE_FLOOR) * gain - 1)
        zero = torch.zeros_like(low)
        offset = -(residual_gain + strength + black_shift) * low
        return Correction.from_parts(build_diagonal_matrix(residual_gain), offset, zero, zero[:, :1]).grid
