"""Synthetic low-contrast clips with known motion, noise and marine snow, for the denoising tests."""

import cv2
import numpy as np

from phys_mamba_ros.kernels.correction import Correction, build_diagonal_matrix

WATER_COLOR = np.float32([70, 110, 100])


def render_panning_clip(frame_count, size=(128, 192), velocity=(1.3, 0.4), seed=0):
    """Return float frames of a faint texture, seen by a camera that moves by `velocity` (x, y) pixels per frame."""
    rng = np.random.default_rng(seed)
    layers = [rng.standard_normal((size[0] + 128, size[1] + 128), np.float32) for _ in range(3)]
    texture = sum(
        5 * sigma * cv2.GaussianBlur(layer, (0, 0), sigma) for layer, sigma in zip(layers, (1.5, 4, 10), strict=True)
    )
    frames = []
    for index in range(frame_count):
        matrix = np.column_stack([np.eye(2), -64 - index * np.float64(velocity)])
        frames.append(cv2.warpAffine(texture, matrix, size[::-1], flags=cv2.INTER_LANCZOS4)[..., None] + WATER_COLOR)
    return np.array(frames)


def add_noise(frames, sigma, dtype=np.uint8):
    """Add Gaussian noise of `sigma` 8-bit levels to each channel, and quantise. The noise is the same in every call."""
    noisy = frames + sigma * np.random.default_rng(1).standard_normal(frames.shape, np.float32)
    return (noisy.clip(0, 255) * (np.iinfo(dtype).max / 255)).round().astype(dtype)


def add_snow(frames, particle_count):
    """Add white particles with a radius of 1 or 2 pixels, at new positions in each frame."""
    rng = np.random.default_rng(2)
    snow = np.zeros(frames.shape[:3], np.float32)
    for plane in snow:
        for center in rng.integers(0, plane.shape[::-1], (particle_count, 2)):
            cv2.circle(plane, center.tolist(), int(rng.integers(1, 3)), rng.uniform(30, 70), -1)
        cv2.GaussianBlur(plane, (0, 0), 0.8, plane)
    return frames + snow[..., None]


def build_gain_grid(gain):
    """Return the grid of a correction that multiplies differences from WATER_COLOR by the (rows, columns) `gain`."""
    excess = np.float32([gain] * 3) - 1
    zeros = np.zeros_like(excess)
    offset = -excess * WATER_COLOR[:, None, None] / 255
    return Correction.from_parts(build_diagonal_matrix(excess), offset, zeros, zeros[:1]).grid
