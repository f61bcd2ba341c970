"""The terms of the training loss."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from phys_mamba_ros.model.network import Prediction
from phys_mamba_ros.model.physics import WaterParameters

from ..data.batches import TrainingExample
from ..data.samples import TrainingSample, correct_sample_pixels, interpolate_at_pixels
from ..recipes.schema import LossWeights
from .probe_loss import ProbeLoss

_CHARBONNIER_EPSILON = 1e-3
_MSE_FLOOR = 2e-4  # 37 dB. Without it, the easiest images would take most of the gradient.
_MIN_TARGET_CHROMA = 0.14
_MAX_UNCLIPPED_LEVEL = 0.96
_MIN_TRANSMISSION = 0.02  # Below this, one range looks like another.


def compute_charbonnier_loss(restored: Tensor, target: Tensor) -> Tensor:
    return ((restored - target).square() + _CHARBONNIER_EPSILON**2).sqrt().mean()


def compute_log_mse_loss(restored: Tensor, target: Tensor) -> Tensor:
    """Falls by 0.23 for each decibel of mean PSNR."""
    return ((restored - target).square().mean((1, 2, 3)) / _MSE_FLOOR).log1p().mean()


def compute_ssim_loss(restored: Tensor, target: Tensor) -> Tensor:
    """1 - SSIM, over 4x4 windows."""
    first = F.avg_pool2d(restored, 4)
    second = F.avg_pool2d(target, 4)
    difference = (first - second).square()
    mean_energy = first.square() + second.square()
    difference_variance = F.avg_pool2d((restored - target).square(), 4) - difference
    variances = F.avg_pool2d(restored.square() + target.square(), 4) - mean_energy
    return 1 - ((1 - difference / (mean_energy + 0.01**2)) * (1 - difference_variance / (variances + 0.03**2))).mean()


def _compute_local_contrast(image: Tensor) -> Tensor:
    """The standard deviation of brightness in each 4x4 window."""
    grey = image.mean(1, keepdim=True)
    return ((F.avg_pool2d(grey.square(), 4) - F.avg_pool2d(grey, 4).square()).relu() + 1e-5).sqrt()


def compute_contrast_loss(restored: Tensor, target: Tensor, transmission: Tensor | None = None) -> Tensor:
    """The local contrast that is missing. By the other terms alone, leaving some haze is the safe answer to doubt.

    With the true `transmission`, a sample counts by its mean opacity, so that clear water is not sharpened.
    """
    deficit = (_compute_local_contrast(target) - _compute_local_contrast(restored)).relu().mean((1, 2, 3))
    if transmission is not None:
        deficit = deficit * (1 - transmission[:, 1].mean((1, 2)))
    return deficit.mean()


def compute_consistency_loss(first: Tensor, second: Tensor) -> Tensor:
    """How far two restorations of the same pixels differ, against their contrast, so that fading both is no gain."""
    difference = F.avg_pool2d(first - second, 4).abs().mean((1, 2, 3))
    return (
        difference * 0.05 / (F.avg_pool2d((first + second).mean(1) / 2, 4).diff().abs().mean((1, 2)) + 0.005)
    ).mean()


def compute_anchor_loss(restored: Tensor, initial: Tensor) -> Tensor:
    """The distance from the `initial` weights' result, and the contrast that is lost.

    A weak correction is a consistent one, so without this term a network learns to correct real frames weakly.
    """
    return 0.3 * compute_charbonnier_loss(restored, initial) + 2 * compute_contrast_loss(restored, initial)


def compute_physical_loss(restored: Tensor, water: WaterParameters, batch: TrainingSample) -> Tensor:
    """`|I - (J t + A (1 - t))|`."""
    transmission = interpolate_at_pixels(water.transmission.float(), batch)
    return F.l1_loss(
        torch.lerp(interpolate_at_pixels(water.ambient.float(), batch), restored, transmission), batch.pixels
    )


def _to_opponent_colors(rgb: Tensor) -> Tensor:
    """(batch, 3, h, w) RGB to (batch, h, w, 2): magenta against green, and red against blue."""
    red, green, blue = rgb.unbind(1)
    return torch.stack([(red + blue) / 2 - green, (red - blue) / 2], -1)


def compute_chroma_loss(restored: Tensor, target: Tensor) -> Tensor:
    """The chroma that coloured targets lose, or turn to another hue.

    It is a mean over the pixels whose colour stands out from the frame's, so a laser dot counts like a large buoy.
    """
    actual = _to_opponent_colors(restored.clamp(0, 1))
    expected = _to_opponent_colors(target)
    strength = expected.norm(dim=-1) + 1e-6
    is_target = (strength > _MIN_TARGET_CHROMA) & (
        (expected - expected.mean((1, 2), keepdim=True)).norm(dim=-1) > _MIN_TARGET_CHROMA
    )
    along = (actual * expected).sum(-1) / strength
    across = (actual[..., 0] * expected[..., 1] - actual[..., 1] * expected[..., 0]) / strength
    error = (strength - along).relu() + 0.5 * across.abs()
    return _average_masked_excess(error, is_target)


def compute_clipping_loss(restored: Tensor, pixels: Tensor) -> Tensor:
    """How far pixels that the camera did not clip are pushed into white. The root makes a small highlight count."""
    overshoot = (restored.amax(1) - pixels.amax(1).clamp(min=_MAX_UNCLIPPED_LEVEL)).relu()
    return (overshoot.mean((1, 2)) + 1e-4).sqrt().mean() - 1e-2


def compute_shadow_loss(restored: Tensor, batch: TrainingSample) -> Tensor:
    """How far pixels are pushed below 70% of both the input and the target. Subtracting too much haze does that."""
    return (0.7 * torch.minimum(batch.pixels, batch.target) - restored).relu().mean()


def compute_blotch_loss(restored: Tensor, target: Tensor) -> Tensor:
    """Contrast between neighbouring 4x4 windows that the target lacks, which shows as blotches and halos."""
    actual = F.avg_pool2d(restored, 4)
    expected = F.avg_pool2d(target, 4)
    errors = []
    for axis in (2, 3):
        true_step = expected.diff(dim=axis).abs()
        errors.append(((actual.diff(dim=axis).abs() - true_step).relu() * 0.03 / (true_step + 0.03)).mean())
    return errors[0] + errors[1]


def compute_violet_loss(restored: Tensor, target: Tensor) -> Tensor:
    """How far both red and blue exceed green, beyond the target's own. A white balance does that to bluer water."""
    actual, expected = ((torch.minimum(rgb[:, 0], rgb[:, 2]) - rgb[:, 1]).relu() for rgb in (restored, target))
    return (actual - expected).relu().mean()


def compute_hue_loss(restored: Tensor, target: Tensor) -> Tensor:
    """The error in colour over 4x4 windows, and in its strength, without which doubt would fade colours to grey.

    Towards magenta it counts for more, since no water looks like that.
    """
    actual, expected = (_to_opponent_colors(F.avg_pool2d(image, 4)) for image in (restored, target))
    strengths = [(color.square().sum(-1) + 1e-4).sqrt() for color in (actual, expected)]
    return (
        F.l1_loss(actual, expected)
        + 0.25 * (actual - expected)[..., 0].relu().mean()
        + 0.7 * F.l1_loss(strengths[0], strengths[1])
    )


def _compute_redness(rgb: Tensor) -> Tensor:
    """Nearly CIELAB's a*, in hundreds."""
    r, g, b = (rgb.clamp(min=0) ** 2.2).unbind(1)
    x = 0.434 * r + 0.376 * g + 0.19 * b
    y = 0.213 * r + 0.715 * g + 0.072 * b
    return 5 * ((x + 0.005) ** (1 / 3) - (y + 0.005) ** (1 / 3))


def _average_masked_excess(error: Tensor, mask: Tensor) -> Tensor:
    """The mean positive `error` over each frame's `mask` alone, so that a small object counts like a large one."""
    return ((error.relu() * mask).sum((1, 2)) / (mask.sum((1, 2)) + 4)).mean()


def _find_red_and_grey_objects(batch: TrainingSample) -> tuple[Tensor, Tensor]:
    """Return masks of the pixels that the camera recorded as red, and of grey ones in green or blue water."""
    before, expected = map(_compute_redness, (batch.pixels, batch.target))
    water = before.flatten(1).median(1).values[:, None, None]
    is_red = (before > 0.1) & ((expected > 0.08) | (water < -0.03))
    is_grey = (expected.abs() < 0.06) & (before < 0.05) & (before > water + 0.12)
    return is_red, is_grey


def compute_red_loss(restored: Tensor, batch: TrainingSample) -> Tensor:
    """The red taken from what shows it, which green or blue water never adds; and the red given to grey objects."""
    is_red, is_grey = _find_red_and_grey_objects(batch)
    before, after, expected = map(_compute_redness, (batch.pixels, restored, batch.target))
    lost_red = _average_masked_excess(0.9 * before - after, is_red)
    return lost_red + 0.6 * _average_masked_excess(after - expected - 0.02, is_grey)


def compute_brown_loss(restored: Tensor, batch: TrainingSample) -> Tensor:
    """The excess of red over blue that is given to grey objects, such as animals, by a white balance for the water."""
    error = restored - batch.target
    return _average_masked_excess(error[:, 0] - error[:, 2] - 0.03, _find_red_and_grey_objects(batch)[1])


def compute_water_loss(estimate: WaterParameters, truth: WaterParameters) -> Tensor:
    """The L1 error in transmission, in green's optical depth, and in ambient light weighted by 1 - transmission."""
    transmission = estimate.transmission.float()
    ambient = estimate.ambient.float()
    expected = F.adaptive_avg_pool2d(truth.transmission, transmission.shape[-1])
    depths = [(t[:, 1] + _MIN_TRANSMISSION).log() for t in (transmission, expected)]
    ambient_weight = 1 - F.adaptive_avg_pool2d(expected, ambient.shape[-1])
    ambient_error = ambient_weight * (ambient - F.adaptive_avg_pool2d(truth.ambient, ambient.shape[-1])).abs()
    return F.l1_loss(transmission, expected) + F.l1_loss(depths[0], depths[1]) / 2 + ambient_error.mean() / 2


def compute_smoothness_loss(correction: Tensor) -> Tensor:
    """Change between neighbouring cells, which shows as halos on a large frame."""
    return correction.diff(dim=2).square().mean() + correction.diff(dim=3).square().mean()


def clamp_with_gradient(restored: Tensor) -> Tensor:
    """Values below 0 are nearly free, since the output is clamped. Values above 1 lose detail, and cost in full."""
    return restored.clamp(min=0).lerp(restored, 0.1)


class CompositeLoss(nn.Module):
    """The weighted terms that a recipe asks for. `refine` adds the refinement head's residual to corrected pixels."""

    def __init__(self, weights: LossWeights, refine: Callable[[Tensor, TrainingSample], Tensor] | None = None) -> None:
        super().__init__()
        self.weights = {name: weight for name, weight in weights if weight}
        self.probe = ProbeLoss()
        self.refine = refine
        self.lpips = None
        if weights.lpips:
            from phys_mamba_ros.evaluation.metrics.lpips import Lpips

            self.lpips = Lpips()

    def forward(
        self, prediction: Prediction, example: TrainingExample, initial_correction: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return each weighted term.

        `prediction` covers the samples, then the partial views, then the full views. `initial_correction` is that of
        the initial weights for the full views.
        """
        batch = example.sample
        consistency_pair = example.consistency_pair
        count = len(example.valid_mask)
        correction = prediction.correction[:count]
        unclamped = correct_sample_pixels(correction, batch)
        restored = clamp_with_gradient(unclamped)
        if self.refine:
            restored = self.refine(restored, batch)
        true_transmission = example.water.transmission if example.water else None
        terms = {
            "charbonnier": lambda: compute_charbonnier_loss(restored, batch.target),
            "log_mse": lambda: compute_log_mse_loss(restored, batch.target),
            "structure": lambda: compute_ssim_loss(restored, batch.target),
            "contrast": lambda: compute_contrast_loss(restored, batch.target, true_transmission),
            "hue": lambda: compute_hue_loss(restored, batch.target),
            "red": lambda: compute_red_loss(restored, batch),
            "brown": lambda: compute_brown_loss(restored, batch),
            "chroma": lambda: compute_chroma_loss(restored, batch.target),
            "clipping": lambda: compute_clipping_loss(restored, batch.pixels),
            "violet": lambda: compute_violet_loss(restored, batch.target),
            "blotch": lambda: compute_blotch_loss(restored, batch.target),
            "shadow": lambda: compute_shadow_loss(unclamped, batch),
            "probe": lambda: self.probe(correction, batch, true_transmission),
            "roughness": lambda: compute_smoothness_loss(correction),
        }
        # With `optics` these are two estimates, the physics branch's and the refined one; otherwise they are the same.
        waters = [
            WaterParameters(*(part[:count] for part in water))
            for water in (prediction.water, prediction.initial_water)
            if water
        ]
        if waters:
            terms["physical"] = lambda: compute_physical_loss(restored, waters[0], batch)
        if waters and (truth := example.water):
            terms["water"] = lambda: torch.stack([compute_water_loss(water, truth) for water in waters]).sum()
        if (logits := prediction.valid_logits) is not None:
            valid_mask = (
                torch.cat(
                    [example.valid_mask, consistency_pair.valid_mask, torch.ones_like(consistency_pair.valid_mask)]
                )
                if consistency_pair
                else example.valid_mask
            )
            terms["mask"] = lambda: F.binary_cross_entropy_with_logits(logits, valid_mask)
        if consistency_pair:
            part, full_correction = prediction.correction[count:].chunk(2)
            full_view = consistency_pair.full_view
            restored_part = clamp_with_gradient(correct_sample_pixels(part, consistency_pair.partial_view))
            restored_full = clamp_with_gradient(correct_sample_pixels(full_correction, full_view))
            terms["steady"] = lambda: compute_consistency_loss(restored_part, restored_full)
            if initial_correction is not None:
                initial = correct_sample_pixels(initial_correction, full_view).clamp(0, 1)
                terms["anchor"] = lambda: compute_anchor_loss((restored_part + restored_full) / 2, initial)
            if "clipping" in self.weights:
                # These frames have no reference, but their highlights must survive too.
                terms["clipping"] = lambda: (
                    compute_clipping_loss(restored, batch.pixels)
                    + compute_clipping_loss(restored_full, full_view.pixels) / 2
                )
        if (lpips := self.lpips) is not None:
            terms["lpips"] = lambda: lpips(restored, batch.target).mean()
        return {name: weight * terms[name]() for name, weight in self.weights.items() if name in terms}
