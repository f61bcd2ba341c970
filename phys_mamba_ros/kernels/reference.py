"""The reference PyTorch implementation of each kernel. Every other back end is tested against these."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .arrays import compute_row_stride, get_white_level
from .correction import Correction, limit_highlights

_BAND_PIXEL_COUNT = 1 << 18  # Pixels that `apply_correction` works on at once. Each needs about 150 bytes.


def selective_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Selective scan: `h = exp(delta A) h + delta B u`, `y = C h`, in at least FP32.

    u, delta: (batch, length, channels), delta >= 0. A: (channels, state), A <= 0.
    B, C: (batch, length, state). Returns (batch, length, channels).
    """
    dtype = torch.promote_types(u.dtype, torch.float32)
    delta, B, C = delta.to(dtype), B.to(dtype), C.to(dtype)
    decay = torch.exp(delta[..., None] * A)
    state = (delta * u)[..., None] * B[:, :, None]
    # Doubling: after each round, a position holds the effect of the `span` positions up to it.
    span = 1
    while span < u.shape[1]:
        state = torch.cat([state[:, :span], state[:, span:] + decay[:, span:] * state[:, :-span]], 1)
        decay = torch.cat([decay[:, :span], decay[:, span:] * decay[:, :-span]], 1)
        span *= 2
    return (state * C[:, :, None]).sum(-1).to(u.dtype)


def downsample_frame(frame: Tensor, size: int) -> Tensor:
    """Downsample a (height, width, 3) integer frame to (3, size, size) cell means, from 0 to 1."""
    row_stride = compute_row_stride(frame.shape[0], size)
    return F.adaptive_avg_pool2d(frame[row_stride // 2 :: row_stride].float().permute(2, 0, 1), size) / get_white_level(
        frame
    )


def _compute_detail(pixels: Tensor) -> Tensor:
    return pixels - F.avg_pool2d(F.pad(pixels, (1, 1, 1, 1), mode="replicate"), 3, stride=1)


def correct_images(pixels: Tensor, correction: Tensor) -> Tensor:
    """Apply (batch, 16, rows, columns) corrections to whole (batch, 3, h, w) images, 0 to 1, without clamping."""
    upsampled = Correction(F.interpolate(correction, pixels.shape[2:], mode="bilinear"))
    return limit_highlights(upsampled.apply_to_pixels(pixels, _compute_detail(pixels)), pixels)


def apply_correction(frame: Tensor, correction: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Apply a (16, rows, columns) correction to a (height, width, 3) uint8 or uint16 frame.

    This is `correct_images`, a band of rows at a time, so that the memory it takes does not grow with the frame.
    `dtype` is the result's, and defaults to the frame's.
    """
    height, width, _ = frame.shape
    white_level = get_white_level(frame)
    row_coefficients = F.interpolate(correction[None], (height, correction.shape[2]), mode="bilinear")
    out = frame.new_empty(frame.shape, dtype=dtype)
    output_level = get_white_level(out)
    band_height = max(1, _BAND_PIXEL_COUNT // width)
    for top in range(0, height, band_height):
        band = slice(top, top + band_height)
        top_padding = min(top, 1)
        # The detail needs the row above the band and the row below it.
        padded_band = frame[top - top_padding : top + band_height + 1].permute(2, 0, 1)[None]
        pixels = padded_band.to(correction.dtype, memory_format=torch.contiguous_format).div_(white_level)
        inner = (..., slice(top_padding, top_padding + band_height), slice(None))
        coefficients = F.interpolate(row_coefficients[:, :, band], (len(out[band]), width), mode="bilinear")
        corrected = Correction(coefficients).apply_to_pixels(pixels[inner], _compute_detail(pixels)[inner])
        corrected = limit_highlights(corrected, pixels[inner])
        out[band] = corrected[0].mul_(output_level).clamp_(0, output_level).round_().permute(1, 2, 0)
    return out
