"""Phys-Mamba: predicts a correction grid from a downsampled frame."""

from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.backends import ScanFunction
from ..kernels.correction import COEFFICIENT_COUNT, Correction
from .auto_contrast import AutoContrast
from .block import MambaBlock, Modulation
from .config import NetworkConfig
from .contrast_statistics import REGION_STAGE, ContrastStatistics
from .fusion import DecoderStage
from .masking import OverlaySegmenter, fill_overlays
from .optics import OpticsHead
from .physics import PhysicsBranch, PhysicsEmbedding, WaterParameters
from .refinement import RefinementHead

# Added to a channel's standard deviation before dividing by it, so that a channel of mere noise is not stretched.
_STD_EPSILON = 0.05
_HEAD_SCALE = 0.1


class Prediction(NamedTuple):
    """The network's outputs for a batch of inputs of side 2n."""

    correction: Tensor  # (batch, 16, n, n): a `Correction`'s grid, in FP32
    water: WaterParameters | None  # With `optics`, the t and A that the correction inverts; otherwise `initial_water`
    initial_water: WaterParameters | None  # The physics branch's own estimate, which gates the encoder
    valid_logits: Tensor | None  # (batch, 1, n, n) logits, negative on overlays


class PhysMamba(nn.Module):
    """Physics branch, gated Mamba encoder and CSFM decoder."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        widths = config.widths
        direction = count()
        self.physics = PhysicsBranch(config) if config.physics else None
        self.embed = PhysicsEmbedding(config) if config.physics and config.embed else None
        self.levels = AutoContrast(config) if config.levels else None
        self.masking = OverlaySegmenter(config) if config.masking else None
        self.looks = nn.Embedding(len(config.looks), config.embedding)
        nn.init.normal_(self.looks.weight, std=0.1)
        self.norm = nn.LayerNorm(config.embedding)
        gated_widths = {width for width, blocks in zip(widths, config.blocks, strict=True) if blocks}
        self.guides = nn.ModuleDict({str(w): Modulation(config, w, w in gated_widths) for w in dict.fromkeys(widths)})
        input_channel_count = 6 + (3 if config.levels else 0) + (6 if config.optics else 0)
        self.downs = nn.ModuleList(
            nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)
            for in_channels, out_channels in zip((input_channel_count, *widths), widths, strict=False)
        )
        self.stages = nn.ModuleList(
            nn.ModuleList(MambaBlock(config, width, next(direction) % 4) for _ in range(blocks))
            for width, blocks in zip(widths, config.blocks, strict=True)
        )
        self.context = nn.Linear(widths[-1], widths[-1])
        self.ups = nn.ModuleList(
            DecoderStage(config, widths[i + 1], widths[i]) for i in reversed(range(len(widths) - 1))
        )
        self.optics = OpticsHead(config) if config.optics else None
        if not config.optics:
            self.local_head = nn.Conv2d(widths[0], COEFFICIENT_COUNT, 1, bias=False)
            self.global_head = nn.Linear(widths[-1], COEFFICIENT_COUNT)
            for parameter in (*self.local_head.parameters(), *self.global_head.parameters()):
                nn.init.zeros_(parameter)
        self.statistics = ContrastStatistics(config) if config.statistics else None
        self.refinement = RefinementHead(config.refinement) if config.refinement else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, view: Tensor, look: Tensor, scan: ScanFunction) -> Prediction:
        """Predict a correction for each downsampled frame.

        Args:
            view: (batch, 3, side, side) RGB from 0 to 1, where side is `config.view`.
            look: (batch,) indices into `config.looks`.
            scan: A back end's `selective_scan`.
        """
        logits = None
        valid_mask = None
        view = view.contiguous()
        if self.masking is None:
            mean = view.mean((2, 3), keepdim=True)
            variance = (view - mean).square().mean((2, 3), keepdim=True)
        else:
            logits = self.masking(view)
            view, mean, variance, valid_mask = fill_overlays(view, logits)
        initial_water = None if self.physics is None else self.physics(view)
        embedding = self.looks(look)
        if self.embed is not None:
            embedding = embedding + self.embed(initial_water)

        # The encoder reads the view both as it is and standardised, which shows faint structure in thick haze.
        std = variance.sqrt() + _STD_EPSILON
        inputs = [4 * view - 2, (view - mean) * (1.5 / std)]
        if self.levels is not None:
            low, gain, summary = self.levels.measure_levels(view, mean, std)
            inputs.append((view - low) * (4 * gain) - 2)
            embedding = embedding + summary
        region_features = None
        context_shift = None
        if self.optics is not None:  # Haze shows as a loss of local contrast, over two orders of magnitude.
            detail = view - F.avg_pool2d(view, 3, 1, 1, count_include_pad=False)
            inputs += [1.5 * (view + 0.03).log() + 1.5, 8 * detail / (detail.abs() + 0.003).sqrt()]
            if self.statistics is not None:
                region_features, summary, context_shift = self.statistics(view, detail, variance)
                embedding = embedding + summary
        skips = self._encode_features(torch.cat(inputs, 1), self.norm(embedding), valid_mask, region_features, scan)
        x, context = self._decode_features(skips, context_shift)
        if self.optics is not None:
            correction, water = self.optics(x, context, view, valid_mask, initial_water)
            return Prediction(correction, water, initial_water, logits)
        head = self.local_head(x).float() + self.global_head(context).float()[..., None, None]
        correction = _as_correction(_HEAD_SCALE * head, mean, std)
        if self.levels is not None:
            correction = correction + self.levels.compute_stretch(context, low, gain)
        return Prediction(correction, initial_water, initial_water, logits)

    def _encode_features(
        self,
        inputs: Tensor,
        embedding: Tensor,
        valid_mask: Tensor | None,
        region_features: Tensor | None,
        scan: ScanFunction,
    ) -> list[Tensor]:
        """Return the features of each stage."""
        modulations = {width: modulation(embedding) for width, modulation in self.guides.items()}
        x = inputs.contiguous(memory_format=torch.channels_last)
        skips: list[Tensor] = []
        for width, down, blocks in zip(self.config.widths, self.downs, self.stages, strict=True):
            shift, gates = modulations[str(width)]
            if self.masking is not None and valid_mask is not None and not skips:
                shift = shift + (1 - valid_mask) * (4 * self.masking.marker[:, None, None])
            if region_features is not None and len(skips) == REGION_STAGE:
                shift = shift + region_features
            x = F.silu(down(x) + shift)
            for block in blocks.children():
                x = block(x, gates, scan)
            skips.append(x)
        return skips

    def _decode_features(self, skips: list[Tensor], context_shift: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the decoder's (batch, width, n, n) features, and a (batch, width) summary of the deepest ones."""
        x = skips.pop()
        context = self.context(x.mean((2, 3)))
        context = F.silu(context if context_shift is None else context + context_shift)
        x = x + context[..., None, None]
        for up in self.ups:
            x = up(x, skips.pop())
        return x, context


def _as_correction(head: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Convert the head's transform of standardised colours, which is easier to learn, to one of raw colours."""
    matrix, offset, curve, gain = Correction(head).parts
    matrix = matrix / std[:, None]
    curve = 4 * curve
    offset = offset - (matrix * mean[:, None]).sum(2) - curve * mean * (1 - mean)
    return Correction.from_parts(matrix, offset, curve, 8 * gain).grid
