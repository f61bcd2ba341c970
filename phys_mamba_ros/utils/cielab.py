"""CIELAB conversion and colour differences."""

import cv2
import numpy as np
from numpy.typing import NDArray

LabColors = NDArray[np.floating]  # (..., 3): L* from 0 to 100, a* and b*.

# The terms of CIEDE2000's hue weighting function T: amplitude, harmonic, and phase in degrees.
_HUE_WEIGHT_TERMS = ((-0.17, 1, -30), (0.24, 2, 0), (0.32, 3, 6), (-0.20, 4, -63))


def to_lab(rgb: NDArray[np.number]) -> LabColors:
    """Convert an HxWx3 sRGB image with values from 0 to 255 to CIELAB."""
    return cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)


def compute_mean_cie76(first: LabColors, second: LabColors) -> float:
    """Return the mean Euclidean distance between corresponding pixels of two HxWx3 images."""
    squared_distance = cv2.transform(np.square(first - second), np.ones((1, 3)))
    return float(np.sqrt(squared_distance).mean(dtype=np.float64))


def _compute_chroma_weight(chroma: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.sqrt(chroma**7 / (chroma**7 + 25.0**7))


def compute_ciede2000(first: LabColors, second: LabColors) -> NDArray[np.floating]:
    """Return the CIEDE2000 difference of each pair of colours, with kL = kC = kH = 1."""
    lightness, a, b = np.moveaxis(np.array([first, second], np.float64), -1, 0)
    a = a * (1.5 - 0.5 * _compute_chroma_weight(np.hypot(a, b).mean(0)))
    chroma = np.hypot(a, b)
    hue = np.degrees(np.arctan2(b, a)) % 360

    # Hue differences and means use the shorter arc. The hue of an achromatic colour has no effect.
    delta_hue = hue[1] - hue[0]
    delta_hue = np.where(np.abs(delta_hue) > 180, delta_hue - 360 * np.sign(delta_hue), delta_hue)
    mean_hue = (hue[0] + delta_hue / 2) % 360
    mean_chroma = chroma.mean(0)
    centered_lightness = lightness.mean(0) - 50
    hue_weight = 1 + sum(
        amplitude * np.cos(np.radians(harmonic * mean_hue + phase)) for amplitude, harmonic, phase in _HUE_WEIGHT_TERMS
    )

    lightness_scale = 1 + 0.015 * centered_lightness**2 / np.sqrt(20 + centered_lightness**2)
    lightness_term = (lightness[1] - lightness[0]) / lightness_scale
    chroma_term = (chroma[1] - chroma[0]) / (1 + 0.045 * mean_chroma)
    hue_term = 2 * np.sqrt(chroma.prod(0)) * np.sin(np.radians(delta_hue / 2)) / (1 + 0.015 * mean_chroma * hue_weight)
    rotation_angle = np.radians(60 * np.exp(-(((mean_hue - 275) / 25) ** 2)))
    rotation = -2 * _compute_chroma_weight(mean_chroma) * np.sin(rotation_angle)
    return np.sqrt(lightness_term**2 + chroma_term**2 + hue_term**2 + rotation * chroma_term * hue_term)
