"""The physics branch: transmission t(x) and ambient light A of `I = J t + A (1 - t)`, and their embedding."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import NetworkConfig

_SUMMARY_SIZE = 4  # The embedding reads t averaged over this many cells a side.


class WaterParameters(NamedTuple):
    """t and A. They are latent variables unless the network was trained on simulated water, where they are known."""

    transmission: Tensor  # (batch, 3, h, w)
    ambient: Tensor  # (batch, 3, 1, 1) or (batch, 3, h, w)


class PhysicsBranch(nn.Module):
    """Three 3x3 convolutions with ReLU and average pooling."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        width = config.physics_width
        self.reduction = config.view // config.physics_view
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 3, padding=1),
            nn.ReLU(),
            nn.AvgPool2d(2),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.AvgPool2d(2),
            nn.Conv2d(width, 6, 3, padding=1),
        )

    def forward(self, view: Tensor) -> WaterParameters:
        downsampled = F.avg_pool2d(view, self.reduction)
        transmission, ambient = self.layers((4 * downsampled - 2).contiguous(memory_format=torch.channels_last)).chunk(
            2, 1
        )
        return WaterParameters(transmission.sigmoid(), ambient.mean((2, 3), keepdim=True).sigmoid())


class PhysicsEmbedding(nn.Module):
    """The two-layer MLP from (t, A) to a (batch, embedding) vector."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        size = config.embedding
        self.layers = nn.Sequential(nn.Linear(3 * _SUMMARY_SIZE**2 + 3, size), nn.ReLU(), nn.Linear(size, size))

    def forward(self, water: WaterParameters) -> Tensor:
        summary = F.avg_pool2d(water.transmission, int(water.transmission.shape[-1]) // _SUMMARY_SIZE)
        return self.layers(4 * torch.cat([summary.flatten(1), water.ambient.flatten(1)], 1) - 2)
