"""The correction of the `clear` look: the inverse of the image formation model `I = J t + A (1 - t)`.

    J = L C (A + (I - A) / t)

t is one map, with an exponent for each channel. The ambient light A is a smooth, weighted mean of the frame's colours.
The illumination L is smooth and achromatic, and the colour matrix C is global. So the correction can remove water, but
has no term that could recolour one object.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.correction import Correction
from .config import NetworkConfig
from .physics import WaterParameters

_MAX_LOG_GAIN = 3.0
# Gaussian standard deviations, as fractions of the frame's side.
_AMBIENT_SIGMA = 0.085  # For the ambient light and the illumination.
_OPEN_WATER_SIGMA = 0.03  # For the boundary of open water.
_HEAD_SCALE = 0.25
# Channel counts: optical depth, open water, ambient brightness, ambient locality, sharpening; two averaging weights;
# illumination and ambient colour.
_LOCAL_SIZES = 1, 1, 1, 1, 1, 2, 4
# Channel counts: exponents, the highlight shoulder; and for two matrices, their mixing, gains and grey-world weight.
_GLOBAL_SIZES = 3, 1, 18, 6, 2


def _build_blur_matrix(side: int, sigma: float) -> Tensor:
    """Build a (side, side) matrix that blurs along one axis. Its long tails span cells that have no weight."""
    distance = (torch.arange(side)[:, None] - torch.arange(side)).abs() / (sigma * side)
    weights = (-0.5 * distance.square()).exp() + 0.01 * (-0.5 * distance).exp()
    return weights / weights.sum(1, keepdim=True)


class OpticsHead(nn.Module):
    """Refines the physics branch's t and A with the decoder's features, and inverts them."""

    blur: Tensor
    soften: Tensor

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.smooth_ambient = config.smooth_ambient
        self.local_head = nn.Conv2d(config.widths[0], sum(_LOCAL_SIZES), 1, bias=False)
        self.global_head = nn.Linear(config.widths[-1], sum(_LOCAL_SIZES) + sum(_GLOBAL_SIZES))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("blur", _build_blur_matrix(config.view // 2, _AMBIENT_SIGMA), persistent=False)
        self.register_buffer("soften", _build_blur_matrix(config.view // 2, _OPEN_WATER_SIGMA), persistent=False)

    def forward(
        self,
        features: Tensor,
        context: Tensor,
        view: Tensor,
        valid_mask: Tensor | None,
        initial_water: WaterParameters | None,
    ) -> tuple[Tensor, WaterParameters]:
        """Return the (batch, 16, n, n) correction, and the t and A that it inverts.

        Args:
            features: (batch, width, n, n) decoder features.
            context: (batch, width) global features.
            view: The (batch, 3, 2n, 2n) network input.
            valid_mask: The (batch, 1, n, n) weight of each cell, or None.
            initial_water: The physics branch's estimate, or None.
        """
        shift, global_terms = (_HEAD_SCALE * self.global_head(context).float()).split(
            [sum(_LOCAL_SIZES), sum(_GLOBAL_SIZES)], 1
        )
        local_terms = _HEAD_SCALE * self.local_head(features).float() + shift[..., None, None]
        with torch.autocast(view.device.type, enabled=False):
            return self._invert_image_formation(
                local_terms.contiguous(), global_terms, F.avg_pool2d(view, 2).contiguous(), valid_mask, initial_water
            )

    def _invert_image_formation(
        self,
        local_terms: Tensor,
        global_terms: Tensor,
        cells: Tensor,
        valid_mask: Tensor | None,
        initial_water: WaterParameters | None,
    ) -> tuple[Tensor, WaterParameters]:
        depth, open_water_logit, brightness, locality, sharpening, weights, smooth_terms = local_terms.split(
            list(_LOCAL_SIZES), 1
        )
        exponents, shoulder, *matrix_terms = global_terms.split(list(_GLOBAL_SIZES), 1)
        weights = (4 * weights.tanh()).exp()
        ambient_weight, gray_weight = (weights if valid_mask is None else weights * (valid_mask + 1e-3)).chunk(2, 1)

        # t is scaled by the fraction that is not open water, which holds only noise and gets no gain.
        if initial_water is not None:
            coarse = -initial_water.transmission[:, 1:2].float().clamp(min=0.05).log()
            depth = depth + 0.4 * F.interpolate(coarse, cells.shape[2:], mode="bilinear")
        depth = F.softplus(4 * depth - 1) / 2
        scene_fraction = self.soften @ (2 - 4 * open_water_logit).sigmoid() @ self.soften.T
        # Green's exponent is not part of t: it allows for the camera's tone curve, through which t is inverted.
        log_tone_exponent = 0.6 * exponents[:, 1:2].tanh() + 0.1
        exponents = 1.5 * (exponents - exponents[:, 1:2]).tanh()
        depths = depth * exponents.exp()[..., None, None]
        transmission = scene_fraction * (-depths).exp()
        gain = (scene_fraction * (depths * log_tone_exponent.exp()[..., None, None]).clamp(max=_MAX_LOG_GAIN)).exp()

        # An error in A is multiplied by the gain, so the predicted residual is divided by the gain.
        weighted = torch.cat([ambient_weight * cells, ambient_weight], 1)
        blurred = self.blur @ torch.cat([weighted, smooth_terms], 1) @ self.blur.T
        color_sum, weight, log_illumination, ambient_tint = blurred.split([3, 1, 1, 3], 1)
        total = weighted.mean((2, 3), keepdim=True)
        local_mean = color_sum / weight
        mean = total[:, :3] / total[:, 3:]
        if self.smooth_ambient:
            brightness = self.blur @ brightness @ self.blur.T
        residual = 0.5 * brightness + 0.3 * ambient_tint
        if initial_water is not None:
            residual = residual + (initial_water.ambient.float() - mean)
        ambient = mean + (2 * locality + 1).sigmoid() * (local_mean - mean) + residual / gain[:, 1:2]
        backscatter = ((gain - 1) * ambient).relu()

        # C, for the scene and for open water, which the scene's white balance would turn grey or violet.
        gray = (gray_weight * (gain * cells - backscatter)).mean((2, 3)) / gray_weight.mean((2, 3))
        scene_matrix, water_matrix = _build_color_matrices(
            torch.stack([gray, mean.flatten(1)], 1), *matrix_terms
        ).chunk(2, 1)
        water_weight = (1 - transmission[:, 1:2]).square()
        matrix = (
            log_illumination.clamp(-2, 2).exp() * (scene_matrix + water_weight * (water_matrix - scene_matrix))
        ).unflatten(1, (3, 3))
        offset = -(matrix * backscatter[:, None]).sum(2)
        matrix = matrix * gain[:, None]
        parts = _add_highlight_curve(matrix, offset, local_mean, (4 * shoulder - 1).sigmoid()[..., None, None])
        return Correction.from_parts(*parts, 2 * sharpening).grid, WaterParameters(transmission, ambient)


def _build_color_matrices(grays: Tensor, mixing: Tensor, gains: Tensor, gray_world_logits: Tensor) -> Tensor:
    """Build two colour matrices, (batch, 18, 1, 1). Each partly neutralises one of the (batch, 2, 3) `grays`."""
    eye = torch.eye(3, device=grays.device)
    mixing = eye + mixing.unflatten(1, (2, 3, 3)) * (1 - eye)
    log_mixed = ((mixing * grays[:, :, None]).sum(3).relu() + 0.05).log()
    log_brightness = (grays.mean(2, keepdim=True).relu() + 0.05).log()
    balance = gains.unflatten(1, (2, 3)) + (4 * gray_world_logits).sigmoid()[..., None] * (log_brightness - log_mixed)
    return (balance.clamp(-2, 2).exp()[..., None] * mixing).reshape(-1, 18, 1, 1)


def _add_highlight_curve(
    matrix: Tensor, offset: Tensor, pivot: Tensor, shoulder: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the correction's matrix, offset and curve for `matrix x + offset`, curved to map white to white.

    A colour that would fall short of white curves up, or clipped highlights would turn pink. One that would overshoot
    curves down about `pivot`, by the fraction `shoulder` of the maximum that keeps it monotonic.
    """
    eye = torch.eye(3, device=matrix.device)[..., None, None]
    gray_slope = matrix.sum(2)
    pivot = pivot.clamp(max=0.9)
    overshoot = gray_slope + offset - 1
    headroom = 1 - pivot
    slope = torch.minimum(gray_slope, (matrix * eye).sum(2))
    compression = shoulder * torch.minimum(overshoot / headroom, slope / 2).relu() / headroom
    curve = compression - (-overshoot).relu()
    diagonal = 2 * compression * pivot - curve - 1
    return matrix + eye * diagonal[:, None], offset - compression * pivot.square(), curve
