"""Training examples: samples with their valid masks, true water parameters and consistency pairs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from phys_mamba_ros.kernels.numba_tensors import downsample_frame
from phys_mamba_ros.model.physics import WaterParameters

from ..recipes.schema import Recipe
from ..simulation.camera_model import Uint8Image
from ..simulation.overlays import draw_random_overlays
from .samples import TrainingSample, make_sample

_ZOOM_PROBABILITY = 0.3  # That a crop has the same scale on both axes.


class ConsistencyPair(NamedTuple):
    """Two views of one real frame, which should give the same pixels the same colours. No reference is needed."""

    full_view: TrainingSample
    partial_view: TrainingSample  # Cropped, or under an overlay.
    valid_mask: Tensor


class TrainingExample(NamedTuple):
    """One draw from a data set, or a batch of them."""

    sample: TrainingSample
    valid_mask: Tensor  # (1, view / 2, view / 2): 0 under an overlay, and 1 elsewhere.
    water: WaterParameters | None = None  # The truth, in simulated water.
    consistency_pair: ConsistencyPair | None = None


def collate_examples(examples: list[TrainingExample]) -> TrainingExample:
    """Stack each field, over the examples that have it."""
    present: list[list[Any]] = [
        [value for value in field if value is not None] for field in zip(*examples, strict=True)
    ]
    stacked: list[Any] = [default_collate(values) if values else None for values in present]
    return TrainingExample(*stacked)


def apply_random_overlay(
    sample: TrainingSample, probability: float, rng: np.random.Generator
) -> tuple[TrainingSample, Tensor]:
    """Return the sample and its valid mask. Only the view is drawn on, so the loss never reads overlay pixels."""
    if not probability or rng.random() >= probability:
        return sample, torch.ones(1, *(side // 2 for side in sample.view.shape[1:]))
    overlaid, valid_mask = map(torch.from_numpy, draw_random_overlays(sample.view.numpy(), rng))
    return sample._replace(view=overlaid), valid_mask


def has_consistency_pair(index: int, recipe: Recipe) -> bool:
    """Whether example `index` has a consistency pair. Pairs are evenly spaced per device, so batches keep one size."""
    device_index = index // (recipe.devices * recipe.nodes)
    return int((device_index + 1) * recipe.twins.share) > int(device_index * recipe.twins.share)


def make_consistency_pair(
    frame: Uint8Image, look_index: int, view_size: int, recipe: Recipe, rng: np.random.Generator
) -> ConsistencyPair:
    """Pair an (H, W, 3) frame with a crop of it, or with a copy under an overlay, sampled at the same pixels."""
    size = np.array(frame.shape[:2])
    is_cropped = rng.random() < recipe.twins.cropped
    fractions = rng.uniform(0.5, 0.8) if rng.random() < _ZOOM_PROBABILITY else rng.uniform(0.6, 1.15, 2)
    crop_size = np.ceil(size * np.minimum(fractions, 1)).astype(int) if is_cropped else size
    (top, left) = rng.integers(size - crop_size + 1)
    (rows, columns) = crop_size
    crop = np.ascontiguousarray(frame[top : top + rows, left : left + columns])
    partial_view = make_sample(crop, crop, look_index, view_size, min(recipe.tiles, 8), min(recipe.tile, 4), rng)
    full_view = partial_view._replace(
        view=downsample_frame(torch.from_numpy(frame), view_size) if is_cropped else partial_view.view,
        rows=(partial_view.rows * rows + top) / size[0],
        columns=(partial_view.columns * columns + left) / size[1],
    )
    return ConsistencyPair(full_view, *apply_random_overlay(partial_view, 0.1 if is_cropped else 1, rng))
