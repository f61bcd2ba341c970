"""Turns a pair of images into what a training step reads.

The network needs only its small view, and the loss needs only some of the full-size pixels: a grid of
small tiles. That keeps a step's cost the same for any size of image.
"""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from phys_mamba_ros.kernels.correction import Correction
from phys_mamba_ros.kernels.numba_tensors import downsample_frame

from ..simulation.camera_model import Uint8Image


class TrainingSample(NamedTuple):
    """One pair, or a batch of them. n is tiles x tile. Colours and positions run from 0 to 1."""

    view: Tensor  # (3, view, view)
    pixels: Tensor  # (3, n, n)
    detail: Tensor  # (3, n, n)
    target: Tensor  # (3, n, n)
    rows: Tensor  # (n,) where in the image each row of pixels comes from
    columns: Tensor  # (n,)
    look: Tensor  # ()


def _sample_tile_indices(length: int, tiles: int, tile: int, rng: np.random.Generator) -> np.ndarray:
    """Indices of one run of `tile` pixels at a random offset in each of `tiles` equal spans."""
    starts = ((np.arange(tiles) + rng.random(tiles)) / tiles * max(length - tile + 1, 1)).astype(int)
    return (starts[:, None] + np.arange(tile)).ravel().clip(max=length - 1)


def make_sample(
    raw: Uint8Image, reference: Uint8Image, look: int, view: int, tiles: int, tile: int, rng: np.random.Generator
) -> TrainingSample:
    """The view of `raw`, and a grid of `tiles` x `tiles` squares of `tile` pixels from both images."""
    height, width = raw.shape[:2]
    rows = _sample_tile_indices(height, tiles, tile, rng)
    columns = _sample_tile_indices(width, tiles, tile, rng)

    def gather_columns(lines: np.ndarray) -> Tensor:
        return torch.from_numpy(lines.take(columns, 1).transpose(2, 0, 1).astype(np.float32, order="C")) / 255

    lines = raw[rows]
    column_sums = lines.astype(np.uint16) + raw[(rows - 1).clip(0)] + raw[(rows + 1).clip(max=height - 1)]
    neighborhood_sum = cv2.boxFilter(column_sums, -1, (3, 1), normalize=False, borderType=cv2.BORDER_REPLICATE)
    pixels = gather_columns(lines)
    return TrainingSample(
        view=downsample_frame(torch.from_numpy(raw), view),
        pixels=pixels,
        detail=pixels - gather_columns(neighborhood_sum) / 9,
        target=gather_columns(reference[rows]),
        rows=torch.from_numpy((rows + 0.5) / height).float(),
        columns=torch.from_numpy((columns + 0.5) / width).float(),
        look=torch.tensor(look),
    )


def interpolate_at_pixels(grid: Tensor, batch: TrainingSample) -> Tensor:
    """Interpolate a (batch, channels, side, side) grid at the batch's pixels, as `paint` does."""
    side = grid.shape[-1]

    def compute_weights(positions: Tensor) -> Tensor:
        cells = (positions * side - 0.5).clamp(0, side - 1)
        return (1 - (cells[:, None, :, None] - torch.arange(side, device=grid.device)).abs()).relu()

    with torch.autocast(grid.device.type, enabled=False):
        return compute_weights(batch.rows) @ (grid.contiguous() @ compute_weights(batch.columns).mT)


def correct_sample_pixels(correction: Tensor, batch: TrainingSample) -> Tensor:
    """The batch's pixels, corrected and not clamped."""
    return Correction(interpolate_at_pixels(correction, batch)).apply_to_pixels(batch.pixels, batch.detail)
