"""ColorChecker Classic reference colours, and the colour error of measured patches."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..io.image.image_io import Pixels
from ..utils.cielab import compute_ciede2000, to_lab

# The 24 patches in sRGB, by rows from dark skin to black. They are numbered from 1.
REFERENCE_PATCH_COLORS = np.frombuffer(
    bytes.fromhex(
        "735244 c29682 627a9d 576c43 8580b1 67bdaa "
        "d67e2c 505ba6 c15a63 5e3c6c 9dbc40 e0a32e "
        "383d96 469449 af363c e7c71f bb5695 0885a1 "
        "f3f3f2 c8c8c8 a0a0a0 7a7a79 555555 343434"
    ),
    np.uint8,
).reshape(-1, 3)
_GAMMA = 2.2

Colors = NDArray[Any]
PatchBoxes = dict[int, tuple[float, float, float, float]]  # By patch number: left, top, right and bottom, in pixels.


def measure_patch_colors(image: Pixels, boxes: PatchBoxes) -> Colors:
    """Return the (patches, 3) median colours of `boxes`."""
    patches = [
        image[math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)]
        for left, top, right, bottom in boxes.values()
    ]
    return np.array([np.median(patch, (0, 1)) for patch in patches])


def compute_exposure_gain(measured: Colors, reference: Colors) -> float:
    """Return the gain that gives the `reference` colours the mean linear intensity of the `measured` ones."""
    return float(np.mean(measured**_GAMMA) / np.mean(reference**_GAMMA)) ** (1 / _GAMMA)


def compute_patch_errors(measured: Colors, reference: Colors) -> Colors:
    """Return the CIEDE2000 of (patches, 3) colours from 0 to 255, after matching the exposure of `reference`."""
    if gain := compute_exposure_gain(measured, reference):
        measured = np.minimum(measured / gain, 255)
    return compute_ciede2000(to_lab(measured[None]), to_lab(reference[None]))[0]


def compute_chart_error(image: Pixels, boxes: PatchBoxes) -> float:
    """Return the mean of `compute_patch_errors` over `boxes` in an 8-bit image."""
    reference = REFERENCE_PATCH_COLORS[np.array(list(boxes)) - 1]
    return float(compute_patch_errors(measure_patch_colors(image, boxes), reference).mean())
