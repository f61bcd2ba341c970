"""Develops camera RAW files with LibRaw, which is imported on first use."""

import io

import numpy as np
from numpy.typing import NDArray

from ...utils.defaults import MAX_PHOTO_SIZE, validate_frame_size
from ...utils.errors import PhysMambaError

# ".raw" is omitted: it usually names a headerless dump, not a photo.
RAW_SUFFIXES = frozenset({
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef", ".mos",
    ".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f",
})  # fmt: skip
_SRGB_CURVE = 2.4, 12.92  # The exponent and the slope of the linear segment.


def develop_raw(data: bytes, suffix: str) -> NDArray[np.uint16]:
    """Demosaic a RAW file to upright HxWx3 sRGB, with the camera's white balance.

    Exposure does not depend on the content, so equal radiance gives equal values in all photos of a survey.

    Args:
        data: The file's contents.
        suffix: Its extension, for error messages.

    Raises:
        PhysMambaError: The file is damaged or too large, or LibRaw does not support its format.
    """
    import rawpy

    try:
        with rawpy.RawPy() as raw:
            raw.open_buffer(io.BytesIO(data))
            validate_frame_size(raw.sizes.width, raw.sizes.height, MAX_PHOTO_SIZE)
            raw.unpack()
            rgb = raw.postprocess(
                use_camera_wb=True, no_auto_bright=True, adjust_maximum_thr=0, gamma=_SRGB_CURVE, output_bps=16
            )
    except rawpy.LibRawError as error:
        name = suffix.removeprefix(".").upper()
        if name == "GPR":
            raise PhysMambaError(
                "LibRaw cannot read GoPro's GPR format; convert it to DNG with Adobe DNG Converter, "
                "or with `gpr_tools -i INPUT.GPR -o OUTPUT.DNG`"
            ) from error
        raise PhysMambaError(
            f"LibRaw cannot read this {name} file; unless it is damaged, convert it to an uncompressed DNG with "
            "Adobe DNG Converter, or export a 16-bit TIFF from the camera maker's software"
        ) from error
    return np.ascontiguousarray(np.broadcast_to(rgb, (*rgb.shape[:2], 3)), np.uint16)  # A sensor may be monochrome.
