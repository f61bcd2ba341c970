"""Reads and writes HEIC photos. pillow-heif is imported on first use."""

from functools import cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from . import hdr

_QUALITY = 90


@cache
def load_pillow_heif() -> Any:
    """Import pillow-heif and register its Pillow plug-in."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    return pillow_heif


def is_hdr(info: dict[Any, Any]) -> bool:
    """Return whether an image's `info` describes a PQ or HLG HEIC, which `read_16_bit` tone-maps."""
    transfer = info.get("nclx_profile", {}).get("transfer_characteristics")
    return transfer in hdr.HDR_TRANSFER_NAMES and info["bit_depth"] > 8


def read_16_bit(data: bytes) -> NDArray[np.uint16]:
    """Decode a photo of more than 8 bits as upright SDR. Pillow would reduce it to 8 bits."""
    photo = load_pillow_heif().open_heif(data, convert_hdr_to_8bit=False)
    pixels = np.array(photo)
    if pixels.ndim == 2:
        pixels = np.dstack([pixels] * 3)
    if is_hdr(photo.info):
        nclx = photo.info["nclx_profile"]
        pixels[..., :3] = hdr.to_sdr(pixels[..., :3], nclx["transfer_characteristics"], nclx["color_primaries"])
    return pixels


def write_heif(stream: IO[bytes], pixels: NDArray[Any], **metadata: bytes) -> None:
    """Encode HxWxC pixels with 1, 3 or 4 channels. uint16 is stored as 10 bits."""
    height, width, channel_count = pixels.shape
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[channel_count]
    if pixels.dtype == np.uint16:
        mode += ";16"
    load_pillow_heif().encode(mode, (width, height), pixels.tobytes(), stream, quality=_QUALITY, **metadata)
