"""Draws what vehicles put over their image: borders, a dome's rim, telemetry and a gripper."""

import string

import cv2
import numpy as np

from .camera_model import Uint8Image
from .water_optics import Float32Array

_SUPERSAMPLING = 4  # Overlays are drawn this many times larger than the view.
_SECOND_OVERLAY_PROBABILITY = 0.2
_CHARACTERS = list(string.ascii_uppercase + 3 * string.digits + "  ..::-/   ")

# Each of these draws on a square RGBA canvas.


def _sample_dark_color(rng: np.random.Generator) -> tuple[float, ...]:
    return (*[0 if rng.random() < 0.6 else rng.uniform(0, 22)] * 3, 255)


def _draw_border(canvas: Uint8Image, rng: np.random.Generator) -> None:
    width = int(len(canvas) * rng.uniform(0.02, 0.2))
    selector = rng.random()
    color = _sample_dark_color(rng)
    if selector < 0.65:  # Letterbox.
        canvas[:width] = canvas[-width:] = color
    if selector > 0.5:  # Pillarbox.
        canvas[:, :width] = canvas[:, -width:] = color


def _draw_dome_rim(canvas: Uint8Image, rng: np.random.Generator) -> None:
    side = len(canvas)
    diameter = side * rng.uniform(0.75, 1.25)
    port = side * rng.normal(0.5, 0.015, 2), (diameter, diameter * rng.uniform(1, 1.8)), 0
    canvas[cv2.ellipse(np.zeros((side, side), np.uint8), port, 1, -1) == 0] = _sample_dark_color(rng)


def _draw_telemetry(canvas: Uint8Image, rng: np.random.Generator) -> None:
    side = len(canvas)
    for edge in ([0], [1], [0, 1])[rng.integers(3)]:
        height = int(side * rng.uniform(0.04, 0.12))
        top = edge * (side - height)
        if rng.random() < 0.7:
            canvas[top : top + height] = _sample_dark_color(rng)
        color = ((255, 255, 255), (255, 255, 255), (255, 255, 0), (0, 255, 0))[rng.integers(4)]
        text = "".join(rng.choice(_CHARACTERS, rng.integers(6, 45)))
        start = int(side * rng.random() ** 2 / 2)
        cv2.putText(canvas, text, (start, top + int(0.8 * height)), 0, height * rng.uniform(0.012, 0.03), (*color, 255))


def _draw_gripper(canvas: Uint8Image, rng: np.random.Generator) -> None:
    side = len(canvas)

    def draw_segment(start: np.ndarray, end: np.ndarray, width: float, level: float) -> None:
        color = (*(level * rng.lognormal(0, 0.03, 3)).clip(0, 255), 255)
        cv2.line(
            canvas, *(tuple((side * point).astype(int)) for point in (start, end)), color, max(1, int(side * width))
        )

    base = np.array([rng.uniform(0.15, 0.85), 1.05])
    wrist = base + (rng.normal(0, 0.06), -rng.uniform(0.1, 0.3))
    draw_segment(
        base, wrist, rng.uniform(0.05, 0.16), rng.uniform(3, 50) if rng.random() < 0.7 else rng.uniform(150, 240)
    )
    spread = rng.uniform(0.02, 0.13)
    reach = rng.uniform(0.06, 0.18)
    width = rng.uniform(0.015, 0.05)
    level = rng.uniform(150, 250) if rng.random() < 0.65 else rng.uniform(3, 50)
    for sign in (-1, 1):
        draw_segment(wrist + (0.03 * sign, 0), wrist + (spread * sign, -reach), width, level)


def draw_random_overlays(view: Float32Array, rng: np.random.Generator) -> tuple[Float32Array, Float32Array]:
    """Return the (3, side, side) view with overlays, and a (1, side / 2, side / 2) mask that is 0 under them."""
    side = view.shape[-1]
    canvas = np.zeros((_SUPERSAMPLING * side, _SUPERSAMPLING * side, 4), np.uint8)
    overlay_count = 2 if rng.random() < _SECOND_OVERLAY_PROBABILITY else 1
    for _ in range(overlay_count):
        (_draw_border, _draw_dome_rim, _draw_telemetry, _draw_gripper)[rng.integers(4)](canvas, rng)
    for _ in range(2):
        canvas = cv2.resize(canvas, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    overlay = np.stack(cv2.split(canvas)) / np.float32(255)
    valid_mask = cv2.resize(overlay[3], (side // 2, side // 2), interpolation=cv2.INTER_AREA) < 0.03
    return view * (1 - overlay[3]) + overlay[:3], valid_mask[None].astype(np.float32)
