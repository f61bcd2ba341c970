"""Segmentation of overlays: borders, a dome's rim, telemetry and the vehicle's gripper."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import NetworkConfig

_WIDTH = 8


class OverlaySegmenter(nn.Module):
    """A per-cell classifier, supervised by synthetic overlays. The restoration loss does not train it."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.fine = nn.Conv2d(6, _WIDTH, 2, stride=2)
        self.down = nn.Conv2d(_WIDTH, 2 * _WIDTH, 4, stride=4)
        self.coarse = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(2 * _WIDTH, 2 * _WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(2 * _WIDTH, _WIDTH, 3, padding=1),
        )
        self.join = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1)
        self.head = nn.Conv2d(_WIDTH, 1, 1)
        self.marker = nn.Parameter(torch.zeros(config.widths[0]))  # Added to the features of masked cells.
        nn.init.constant_(self.head.bias, 1)  # type: ignore[arg-type]
        self.place = nn.Parameter(torch.zeros(1, 2 * _WIDTH, config.view // 8, config.view // 8))

    def forward(self, view: Tensor) -> Tensor:
        """(batch, 3, 2n, 2n) to (batch, 1, n, n) logits, which are positive on the scene."""
        inputs = torch.cat([(view + 0.01).log() + 2, 4 * (view - view.mean((2, 3), keepdim=True))], 1)
        fine = self.fine(inputs.contiguous(memory_format=torch.channels_last)).relu()
        coarse = self.coarse(self.down(fine) + self.place)
        joined = self.join(fine) + F.interpolate(coarse, scale_factor=4.0, mode="bilinear")
        return 4 * self.head(joined.relu()).float()


def compute_valid_mask(logits: Tensor) -> Tensor:
    """Convert `logits` to a mask that saturates at 0 and 1, so that a border cannot affect the input's extrema."""
    return (logits / 4 + 0.5).clamp(0, 1)


def fill_overlays(view: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fill overlays with the scene's mean. Return the filled input, that mean, the variance and the valid mask."""
    valid_mask = compute_valid_mask(logits.detach())
    weight = F.interpolate(valid_mask, scale_factor=2.0)
    valid_fraction = weight.mean((2, 3), keepdim=True) + 1e-4
    mean = ((weight + 1e-4) * view).mean((2, 3), keepdim=True) / valid_fraction
    centered = weight * (view - mean)
    return mean + centered, mean, centered.square().mean((2, 3), keepdim=True) / valid_fraction, valid_mask
