"""The refinement head: a full-resolution residual for the detail that a correction grid cannot restore."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_OUTPUT_SCALE = 0.1


class RefinementHead(nn.Module):
    """A 4x4 convolution of stride 2, then 3x3 convolutions and a pixel shuffle. It starts as zero.

    Args:
        widths: The channel count of each hidden layer.
    """

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem = nn.Conv2d(6, widths[0], 4, stride=2, padding=2)
        self.layers = nn.ModuleList(nn.Conv2d(before, after, 3, padding=1) for before, after in pairwise(widths))
        self.output = nn.Conv2d(widths[-1], 12, 3, padding=1)
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def forward(self, raw: Tensor, corrected: Tensor) -> Tensor:
        """Return the residual to add to `corrected`. All are (batch, 3, h, w), of any size, with RGB from 0 to 1."""
        x = self.stem((4 * torch.cat([raw, corrected], 1) - 2).contiguous(memory_format=torch.channels_last))
        for layer in self.layers:
            features = layer(x.relu())
            x = x + features if layer.in_channels == layer.out_channels else features
        residual = F.pixel_shuffle(self.output(x.relu()), 2)[:, :, 1 : raw.shape[2] + 1, 1 : raw.shape[3] + 1]
        residual = _OUTPUT_SCALE * residual.float()
        has_color = (raw[:, 1:] - raw[:, :2]).abs().amax((1, 2, 3), keepdim=True) > 0
        return residual.where(has_color, residual.mean(1, keepdim=True))  # A grey frame stays grey.
