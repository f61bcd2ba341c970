"""Applies the refinement head to the windows of a training batch."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from phys_mamba_ros.model.refinement import RefinementHead
from phys_mamba_ros.utils.errors import PhysMambaError

from ..data.samples import TrainingSample

_MIN_WINDOW_SIZE = 16  # In a smaller window, the head would see little but its own padding.


def _refine_windows(head: RefinementHead, window_size: int, corrected: Tensor, batch: TrainingSample) -> Tensor:
    """Refine each window of the (batch, 3, n, n) mosaic `corrected` separately, since they are not adjacent."""
    tile_count = corrected.shape[-1] // window_size

    def split_windows(mosaic: Tensor) -> Tensor:
        tiles = mosaic.reshape(-1, 3, tile_count, window_size, tile_count, window_size)
        return tiles.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)

    residual = head(split_windows(batch.pixels), split_windows(corrected.clamp(0, 1)))
    residual = residual.unflatten(0, (-1, tile_count, tile_count)).permute(0, 3, 1, 4, 2, 5)
    return corrected + residual.reshape(corrected.shape)


def build_window_refiner(head: RefinementHead | None, tile: int) -> Callable[[Tensor, TrainingSample], Tensor] | None:
    """Return the function that refines a batch's corrected pixels, or None without a `head`.

    Raises:
        PhysMambaError: The recipe's `tile` is too small to train the head.
    """
    if head is None:
        return None
    if tile < _MIN_WINDOW_SIZE:
        raise PhysMambaError(
            f"tile is {tile}; expected at least {_MIN_WINDOW_SIZE} for a network with a refinement head, "
            "as in tile=32 tiles=2"
        )
    return partial(_refine_windows, head, tile)
