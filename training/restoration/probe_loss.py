"""A loss on small coloured targets that are not in the frame.

The correction is a colour transform, and a target smaller than a cell does not change it. So every transform can be
tried on such targets, at almost no cost. Rendered targets are too rare to outweigh the gain from fading all colours.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from phys_mamba_ros.kernels.correction import Correction, limit_highlights

from ..data.samples import TrainingSample

_GRID_SIDE = 4  # Probes are placed at this many positions down and across.
_RETAINED_FRACTION = 0.8
_MID_GREY = 0.45
# Painted equipment, as recorded at close range in a frame exposed for mid-grey.
_EQUIPMENT_COLORS = (
    (0.28, 0.1, 0.11), (0.45, 0.2, 0.2), (0.8, 0.2, 0.2), (0.7, 0.4, 0.2), (0.85, 0.55, 0.48), (0.2, 0.62, 0.28),
)  # fmt: skip
_LASER_COLORS = (0.04, 0.7, 0.07), (0.02, 0.35, 0.04)  # Added to the pixel.


class ProbeLoss(nn.Module):
    """The excess of a probe's dominant channel over the others that the correction takes away."""

    colors: Tensor
    is_dominant: Tensor

    def __init__(self) -> None:
        super().__init__()
        colors = torch.tensor(_EQUIPMENT_COLORS + _LASER_COLORS)[:, None, :, None, None]
        self.register_buffer("colors", colors, persistent=False)
        self.register_buffer("is_dominant", colors == colors.amax(2, keepdim=True), persistent=False)

    def _compute_excess(self, probes: Tensor, background: Tensor) -> Tensor:
        """The excess of each of the (probe, batch, 3, h, w) `probes`, beyond any that its `background` has."""
        probe_excess, background_excess = (
            (rgb * self.is_dominant).sum(2) - torch.where(self.is_dominant, -1, rgb).amax(2)
            for rgb in (probes, background)
        )
        return probe_excess - background_excess.relu()

    def forward(self, correction: Tensor, batch: TrainingSample, transmission: Tensor | None) -> Tensor:
        """`correction` is the predicted grid, and `transmission` the true one, if it is known."""
        cells = Correction(F.interpolate(correction, _GRID_SIDE, mode="nearest-exact"))
        background = F.interpolate(batch.pixels, _GRID_SIDE, mode="nearest-exact")
        opacity: Tensor | float = 1.0
        if transmission is not None:
            # Probes are at half the scene's range. Nearer ones would penalise the gain that dense haze needs.
            opacity = F.interpolate(transmission[:, 1:2], _GRID_SIDE, mode="nearest-exact").sqrt()
        exposure = (background[:, 1:2] / _MID_GREY).clamp(0.2, 1.1)
        equipment, lasers = (self.colors * exposure).split([len(_EQUIPMENT_COLORS), len(_LASER_COLORS)])
        probes = (background + opacity * torch.cat([equipment - background, lasers])).clamp(0, 1)
        limited = (limit_highlights(cells.apply_to_pixels(rgb), rgb) for rgb in (probes, background))
        restored, restored_background = (rgb.clamp(0, 1).lerp(rgb, 0.05) for rgb in limited)
        before = self._compute_excess(probes, background)
        after = self._compute_excess(restored, restored_background)
        return ((_RETAINED_FRACTION * before - after).relu() * (before > 0.04)).mean()
