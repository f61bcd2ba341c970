"""Statistics of contrast, from which the network reads the haze and the colour of the light.

Transmission is a ratio of contrasts, and white balance a ratio of channels. In logarithms both are differences, which
one linear layer can take. Convolutions of the frame itself learn them only slowly, and only for familiar textures.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import NetworkConfig

REGION_STAGE = 2  # The encoder stage whose cells are the regions.
_REGION_SIDE = 2 << REGION_STAGE  # In pixels of the network's input.
_CONTRAST_FLOOR = 5e-4  # An eighth of an 8-bit level.
_LEVEL_FLOOR = 0.02
_BAND_CHANNEL_COUNT = 15
_HIDDEN_WIDTH = 64


class ContrastStatistics(nn.Module):
    """Each channel's contrast at two scales, and its mean, minimum and maximum, by region and for the whole frame."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.regions = nn.Conv2d(_BAND_CHANNEL_COUNT, config.widths[REGION_STAGE], 1)
        self.frame = nn.Linear(_BAND_CHANNEL_COUNT + 6, _HIDDEN_WIDTH)
        self.embedding = nn.Linear(_HIDDEN_WIDTH, config.embedding)
        self.context = nn.Linear(_HIDDEN_WIDTH, config.widths[-1])
        for layer in (self.regions, self.embedding, self.context):  # A warm start then begins with the same result.
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, view: Tensor, detail: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the terms to add to the features of `REGION_STAGE`, to the embedding and to the context.

        Args:
            view: The (batch, 3, side, side) network input.
            detail: `view` minus its 3x3 mean.
            variance: The (batch, 3, 1, 1) variance of `view`.
        """
        coarse = F.avg_pool2d(view, _REGION_SIDE // 2)
        coarse_detail = coarse - F.avg_pool2d(coarse, 3, 1, 1, count_include_pad=False)
        contrasts = torch.cat([F.avg_pool2d(detail.abs(), _REGION_SIDE), F.avg_pool2d(coarse_detail.abs(), 2)], 1)
        extrema = F.max_pool2d(torch.cat([view, -view], 1), _REGION_SIDE).abs()
        levels = torch.cat([F.avg_pool2d(coarse, 2), extrema], 1)
        regions = torch.cat([(contrasts + _CONTRAST_FLOOR).log() + 4.5, 1.5 * (levels + _LEVEL_FLOOR).log() + 1.5], 1)

        # Most detail is achromatic, so its regression on green is the colour of the light that the scene returns.
        covariance = (detail * detail[:, 1:2]).mean((2, 3)) + _CONTRAST_FLOOR**2
        detail_color = (covariance / covariance[:, 1:2]).clamp(0.03, 3).log()
        log_std = 0.5 * (variance.flatten(1) + _CONTRAST_FLOOR**2).log() + 2.5
        hidden = F.silu(self.frame(torch.cat([regions.mean((2, 3)), 2 * detail_color, log_std], 1)))
        return self.regions(regions), self.embedding(hidden), self.context(hidden)
