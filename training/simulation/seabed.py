"""A rendered flight over a seabed, for the demo and the tests. Nothing in it comes from a photograph."""

from collections.abc import Iterator

import cv2
import numpy as np

from .camera_model import CameraModel, Uint8Image
from .simulator import simulate_underwater_image
from .water_optics import Float32Array, WaterModel

_SIDE = 1536
_ORGANISM_COLORS = (
    (0.80, 0.36, 0.20), (0.82, 0.66, 0.26), (0.56, 0.30, 0.50),
    (0.33, 0.47, 0.22), (0.85, 0.52, 0.48), (0.78, 0.76, 0.70),
)  # fmt: skip
DEMO_WATER = WaterModel(
    optical_depth=1.0,
    absorption=(0.5, 0, 0.35),
    daylight=(0.35, 1, 0.55),
    ambient_light=(0.16, 0.25, 0.19),
    particle_count=30,
)
_CAMERA = CameraModel(exposure=0.52, noise_std=0.004)


def _generate_octave_noise(rng: np.random.Generator, *cell_counts: int) -> Float32Array:
    """Layers of smooth noise, each weaker than the last."""
    layers = (
        cv2.resize(rng.standard_normal((cells, cells), np.float32), (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC)
        * 0.55**i
        for i, cells in enumerate(cell_counts)
    )
    return np.sum(list(layers), 0)


def render_seabed(rng: np.random.Generator) -> Uint8Image:
    """Rippled sand, rocks, and what lives on them, lit from one side."""
    y, x = np.mgrid[:_SIDE, :_SIDE].astype(np.float32)
    rock = (_generate_octave_noise(rng, 9, 22, 60, 150) - 0.35).clip(0)
    sand = (1 - 8 * rock).clip(0, 1)
    height = 30 * np.sqrt(rock + 0.02) + sand * 1.3 * np.sin(
        (y + 0.4 * x) / 5 + 2 * _generate_octave_noise(rng, 14, 40)
    )
    height += (1.6 - 1.3 * sand) * _generate_octave_noise(rng, 130, 330, 700)
    mottle = np.stack([_generate_octave_noise(rng, 40, 120, 400) for _ in range(3)], -1) * [0.05, 0.025, 0.025]
    color = np.where(sand[..., None] > 0.5, (0.78, 0.70, 0.56), (0.46, 0.39, 0.33) + mottle).astype(np.float32)
    for cx, cy in rng.integers(40, _SIDE - 40, (520, 2)):
        if sand[cy, cx] > 0.5 and rng.random() > 0.1:
            continue
        patch = np.s_[cy - 40 : cy + 40, cx - 40 : cx + 40]
        dx = x[patch] - cx
        dy = y[patch] - cy
        arms = rng.choice([5, 9, 17])
        radius = rng.uniform(8, 24) * (1 + (0.45 if arms == 5 else 0.14) * np.cos(arms * np.arctan2(dy, dx) + cx))
        body = (1 - np.hypot(dx, dy) / radius).clip(0)
        height[patch] += 9 * np.sqrt(body)
        color[patch][body > 0] = _ORGANISM_COLORS[rng.integers(len(_ORGANISM_COLORS))]
    down, across = np.gradient(height)
    light = 0.3 + 0.8 * ((0.5 * across + 0.4 * down + 0.77) / np.sqrt(1 + across**2 + down**2)).clip(0)
    light *= (1 + (height - cv2.GaussianBlur(height, (0, 0), 14)) / 14).clip(0.3, 1.1)  # Hollows are dark.
    return (color * light[..., None] * 255).clip(0, 255).astype(np.uint8)


def render_clip(width: int, height: int, frame_count: int, seed: int = 0) -> Iterator[tuple[Uint8Image, Uint8Image]]:
    """Yield each frame as a pair of (height, width, 3) RGB images: through `DEMO_WATER`, and without water."""
    rng = np.random.default_rng(seed)
    seabed = render_seabed(rng)
    distance = 0.65 + np.linspace(1, 0, height, dtype=np.float32)[:, None].repeat(width, 1) ** 1.5
    screen = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
    for index in range(frame_count):
        footprint = np.array([[-620, -950], [620, -950], [330, 0], [-330, 0]]) + (
            768 + 40 * np.sin(index / 40),
            1500 - 3 * index,
        )
        warp = cv2.getPerspectiveTransform(footprint.astype(np.float32), screen)
        clear = cv2.warpPerspective(seabed, warp, (width, height), borderMode=cv2.BORDER_REFLECT)
        yield simulate_underwater_image(clear, distance, DEMO_WATER, _CAMERA, rng), clear
