"""Tone-maps PQ and HLG images to SDR, following ITU-R BT.2100 and BT.2408."""

from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

# Transfer functions and primaries, as ITU-T H.273 code points, which FFmpeg and HEIF both use.
HDR_TRANSFER_NAMES = {16: "PQ", 18: "HLG"}
BT709_CODE = 1
_P3_CODE = 12

_WHITE_NITS = 203  # The HDR level of SDR white.
_HLG_PEAK_NITS = 1000  # The display for which HLG has a system gamma of 1.2.
_KNEE = 0.8  # Relative to white. Higher values are compressed into the remaining range, without clipping.
_SDR_GAMMA = 2.4
_LUMA_WEIGHTS = np.array([[0.2627, 0.6780, 0.0593]], np.float32)
_FROM_BT2020 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_TO_BT709 = {
    BT709_CODE: np.eye(3),
    _P3_CODE: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]),
}


@cache
def _build_linearization_table(transfer: str) -> NDArray[np.float32]:
    """Map each 16-bit code to PQ display light with white at 1, or to HLG scene light with the peak at 1."""
    code = np.linspace(0, 1, 65536)
    if transfer == "PQ":
        root = code ** (1 / 78.84375)
        light = (
            (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610) * 10000 / _WHITE_NITS
        )
    else:
        light = np.where(code <= 0.5, code**2 / 3, (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return light.astype(np.float32)


def to_sdr(rgb: NDArray[Any], transfer: int, primaries: int) -> NDArray[np.uint16]:
    """Convert HxWx3 uint16 HDR to uint16 SDR with BT.709 primaries. Unknown `primaries` are treated as BT.2020."""
    light = _build_linearization_table(HDR_TRANSFER_NAMES[transfer])[rgb]
    if HDR_TRANSFER_NAMES[transfer] == "HLG":
        light *= (cv2.transform(light, _LUMA_WEIGHTS) ** 0.2 * (_HLG_PEAK_NITS / _WHITE_NITS))[..., None]
    light = cv2.transform(light, _TO_BT709.get(primaries, _FROM_BT2020))
    np.maximum(light, 0, out=light)
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    compressed_peak = 1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)
    light *= (compressed_peak / peak)[..., None]  # One factor for the three channels keeps the hue.
    return (light ** (1 / _SDR_GAMMA) * 65535 + 0.5).astype(np.uint16)
