"""Reads depth map files."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...utils.defaults import MAX_PHOTO_SIZE
from ...utils.errors import PhysMambaError, format_error
from . import image_io


def read_depth_map(path: Path) -> NDArray[np.float32]:
    """Read a greyscale image of integers or floats as HxW float32, in the file's own unit."""
    try:
        data = path.read_bytes()
        image = image_io.read_image_header(data, MAX_PHOTO_SIZE)
        if len(image.getbands()) == 1 and image.mode != "P":
            return np.asarray(image, np.float32)
        rgb = image_io.decode_photo(data, path).rgb  # Some tools save grey as three equal channels.
        if (rgb != rgb[..., :1]).any():
            raise PhysMambaError("a range map must have one channel, not colours")
        return rgb[..., 0].astype(np.float32)
    except Exception as error:  # Image decoders raise many types for a damaged file.
        raise PhysMambaError(f"{path}: {format_error(error)}") from error
