"""Procedural seabed textures: sediment, gravel, cobbles and sessile life. No photograph is used."""

import cv2
import numpy as np

from .camera_model import Uint8Image
from .water_optics import Float32Array, generate_smooth_noise, sample_log_uniform

_MAX_STONE_COUNT = 2500


def generate_fractal_noise(
    rng: np.random.Generator, shape: tuple[int, ...], max_cells: int, decay: float
) -> Float32Array:
    """(height, width) noise of unit variance. Each octave up to `max_cells` is `decay` times as strong."""
    noise = np.zeros(shape, np.float32)
    for octave in range(int(np.log2(max_cells / 3)) + 1):
        cell_count = 3 << octave
        noise += np.float32(decay**octave) * generate_smooth_noise(rng, (cell_count, cell_count), shape)
    return noise / noise.std()


def _draw_stones(albedo: Float32Array, height: Float32Array, rng: np.random.Generator) -> None:
    """Draw occluding stones with a power-law size distribution (a dead-leaves model), in place."""
    side = len(height)
    min_radius = side * sample_log_uniform(rng, 0.004, 0.03)
    coverage = sample_log_uniform(rng, 0.01, 3)
    count = min(_MAX_STONE_COUNT, int(coverage * side**2 / (8 * min_radius**2)) + 3)
    radii = np.minimum(min_radius * (1 + rng.pareto(rng.uniform(2, 5), count)), 0.15 * side)
    brightness = rng.lognormal(rng.normal(0, 0.25), rng.uniform(0.08, 0.45), (count, 1))
    chroma = np.where(rng.random((count, 1)) < sample_log_uniform(rng, 0.005, 0.2), 0.45, 0.04)
    colors = albedo.mean((0, 1)) * brightness * np.exp(chroma * rng.normal((0.3, 0, -0.3), (0.8, 0.4, 0.8), (count, 3)))
    for radius, color in zip(radii, colors, strict=True):
        outline = rng.random(2) * side, (2 * radius, 2 * radius * rng.uniform(0.5, 1)), rng.uniform(0, 180)
        cv2.ellipse(albedo, outline, color.tolist(), -1)
        cv2.ellipse(height, outline, min(radius, 6) * rng.uniform(0.5, 1.5), -1)


def render_seabed_texture(side: int, rng: np.random.Generator) -> Uint8Image:
    """A (side, side, 3) RGB seabed from above, shaded by one light and by ambient occlusion."""
    shape = side, side
    color = 0.5 * np.exp(rng.normal(0.05, 0.04) * np.array([1, 0, -1.5]))
    patches = sample_log_uniform(rng, 0.03, 0.25) * generate_fractal_noise(rng, shape, side // 2, rng.uniform(0.7, 1.3))
    tint = sample_log_uniform(rng, 0.01, 0.08) * generate_fractal_noise(rng, shape, side // 8, 0.9)
    albedo = (color * np.exp(patches[..., None] + tint[..., None] * rng.normal((0.7, 0, -1), 0.2))).astype(np.float32)
    height = np.zeros(shape, np.float32)
    _draw_stones(albedo, height, rng)
    height = cv2.GaussianBlur(height, (0, 0), rng.uniform(0.6, 2))
    height += sample_log_uniform(rng, 0.5, 5) * generate_fractal_noise(rng, shape, side // 2, rng.uniform(0.5, 0.8))
    if rng.random() < 0.2:  # Sand ripples.
        phase = np.arange(side)[:, None] / rng.uniform(1.2, 5) + 3 * generate_smooth_noise(rng, (5, 5), shape)
        height += np.float32(rng.uniform(0.3, 1.5) * np.sin(phase))
    row_slope, column_slope = np.gradient(height)
    light_row, light_column = rng.normal(0, 0.5, 2)
    diffuse = (1 + light_row * row_slope + light_column * column_slope) / np.sqrt(1 + row_slope**2 + column_slope**2)
    occlusion = (1 + (height - cv2.GaussianBlur(height, (0, 0), 4)) * rng.uniform(0.05, 0.3)).clip(0.25, 1.1)
    shading = (0.25 + 0.8 * diffuse.clip(0)) * occlusion
    return (255 * albedo * shading[..., None]).clip(0, 255).astype(np.uint8)
