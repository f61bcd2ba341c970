"""The user's mask: a region of every frame that is excluded from the estimate and passed through unchanged."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..kernels.arrays import Array
from ..runtime.base_runtime import Runtime
from ..utils.errors import PhysMambaError, format_error
from ..utils.inpainting import compute_mirror_indices

_BLACK_THRESHOLD = 0.15  # A fraction of the mask's maximum, which tolerates JPEG ringing.
_CACHED_SIZE_COUNT = 8


class ResizedMask(NamedTuple):
    """A mask resized to one frame size, on one runtime's device."""

    passthrough_mask: Array  # (height, width) uint8: 1 where the frame is passed through
    source_indices: Array  # (view * view,): for each input cell, the flat index of the cell that replaces it
    valid_mask: Array  # (1, view / 2, view / 2): 1 where no pixel is masked

    def fill_masked_cells(self, cell_means: Array) -> Array:
        """Return the (3, view, view) `cell_means` with unmasked cells mirrored into the masked region."""
        return cell_means.reshape(3, -1)[:, self.source_indices].reshape(cell_means.shape)


def _read_mask_image(path: Path) -> NDArray[Any]:
    """Read a mask as RGB. Transparent pixels count as white, so a mask may be drawn on an empty layer."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise PhysMambaError(f"mask {path}: not a readable image ({format_error(error)})") from error
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


class UserMask:
    """A mask from an image file or array of any size, resized to each frame. Black pixels are masked."""

    def __init__(self, image: str | Path | NDArray[Any]) -> None:
        levels = image if isinstance(image, np.ndarray) else _read_mask_image(Path(image).expanduser())
        if levels.ndim not in (2, 3) or not levels.size:
            raise PhysMambaError(f"mask must be an HxW or HxWx3 array, not one of shape {levels.shape}")
        levels = np.atleast_3d(levels)[..., :3].max(2)
        self._is_masked = (levels <= _BLACK_THRESHOLD * levels.max()).view(np.uint8)
        if self._is_masked.all():
            raise PhysMambaError("mask is black all over, so it would leave nothing to restore")
        self.get_resized = lru_cache(_CACHED_SIZE_COUNT)(self._resize_mask)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the pixels without the cache of resized masks."""
        return UserMask, (1 - self._is_masked,)

    def _resize_mask(self, height: int, width: int, runtime: Runtime) -> ResizedMask:
        passthrough_mask = cv2.resize(self._is_masked, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        downsampled = runtime.downsample_frame(runtime.to_device(cv2.merge([passthrough_mask] * 3)))
        masked_fraction = runtime.to_host(downsampled)[0][0]
        is_valid = masked_fraction == masked_fraction.min()
        valid_mask = is_valid.reshape(1, len(is_valid) // 2, 2, -1, 2).all((2, 4)).astype(np.float32)
        fields = passthrough_mask, compute_mirror_indices(is_valid), valid_mask
        return ResizedMask._make(map(runtime.to_device, fields))
