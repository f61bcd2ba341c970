"""Applies the refinement head to a frame, in bands of rows so that its memory use is bounded."""

from ..kernels import arrays
from ..kernels.arrays import Array
from ..runtime.base_runtime import Runtime

_BAND_PIXEL_COUNT = 1920 * 1080


def refine_frame(runtime: Runtime, raw: Array, corrected: Array, strength: float) -> Array:
    """Return `corrected` plus `strength` times the head's residual. All are (height, width, 3) integer frames."""
    xp = arrays.get_array_namespace(corrected)
    height, width = corrected.shape[:2]
    # Both are even, so that every band has the same phase under the head's stride of 2.
    band_height = 2 * max(1, _BAND_PIXEL_COUNT // (2 * width))
    margin = 2 * len(runtime.config.refinement) + 2  # The radius of the head's receptive field.
    refined = xp.empty_like(corrected)
    for top in range(0, height, band_height):
        start = max(0, top - margin)
        raw_band, band = (
            arrays.normalize_frame(frame[start : top + band_height + margin]) for frame in (raw, corrected)
        )
        band = band + strength * runtime.run_refinement(raw_band, band)
        levels = band[:, top - start :][:, :band_height].clip(0, 1) * arrays.get_white_level(corrected) + 0.5
        refined[top : top + band_height] = xp.moveaxis(levels, 0, -1)
    return refined
