"""One decoder stage, built on the cross-scale fusion module (CSFM)."""

import torch.nn.functional as F
from torch import Tensor, nn

from .config import NetworkConfig


class CSFM(nn.Module):
    """`sigmoid(conv(low)) * low + sigmoid(conv(high)) * high`, on maps of one shape."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.low = nn.Conv2d(width, width, 1)
        self.high = nn.Conv2d(width, width, 1)

    def forward(self, low: Tensor, high: Tensor) -> Tensor:
        return self.low(low).sigmoid() * low + self.high(high).sigmoid() * high


class DecoderStage(nn.Module):
    """Doubles the size of the coarse features, fuses the encoder's into them, and refines the result."""

    def __init__(self, config: NetworkConfig, coarse_width: int, width: int) -> None:
        super().__init__()
        self.narrow = nn.Identity() if coarse_width == width else nn.Conv2d(coarse_width, width, 1)
        self.csfm = CSFM(width) if config.csfm else None
        self.refine = nn.Conv2d(width, width, 3, padding=1, groups=config.decoder_groups)

    def forward(self, coarse: Tensor, high: Tensor) -> Tensor:
        low = F.interpolate(self.narrow(coarse), scale_factor=2.0, mode="bilinear")
        fused = low + high if self.csfm is None else self.csfm(low, high)
        return fused + F.silu(self.refine(fused))
