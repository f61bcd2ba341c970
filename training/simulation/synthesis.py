"""Makes a paired data set by putting clear images under water."""

import logging
from pathlib import Path

import cv2
import numpy as np

from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.utils.errors import PhysMambaError
from phys_mamba_ros.utils.progress import create_progress_bar

from ..data.simulated_dataset import read_depth
from .camera_model import CameraModel
from .scene_generation import generate_range_map
from .simulator import simulate_underwater_image
from .water_optics import WATER_TYPES, Float32Array, WaterModel

log = logging.getLogger(__name__)

_RANGE_LIMITS = 0.5, 1.8  # What a depth map's nearest and farthest become, where a typical range is 1.


def _read_range_map(path: Path, shape: tuple[int, ...]) -> Float32Array:
    depth_map = cv2.resize(read_depth(path), shape[1::-1])
    return np.interp(depth_map, (depth_map.min(), depth_map.max() + 1e-3), _RANGE_LIMITS).astype(np.float32)


def synthesize_dataset(
    clear_directory: Path,
    output_directory: Path,
    depth_directory: Path | None,
    water_type: str | None,
    lamp_probability: float,
    variant_count: int,
    seed: int,
) -> int:
    """Write `output/input` and `output/reference`, and return the number of pairs.

    Args:
        clear_directory: A directory of clear images.
        output_directory: An empty or new directory.
        depth_directory: A directory of depth maps with the images' names, or None to estimate range from each image.
        water_type: One of `WATER_TYPES`, or None for any.
        lamp_probability: The probability that a pair is lit by a lamp.
        variant_count: The number of pairs to make from each image.
        seed: The seed of every random draw.

    Raises:
        PhysMambaError: An argument is invalid, or some images could not be read. The readable ones are written.
    """
    if water_type is not None and water_type not in WATER_TYPES:
        raise PhysMambaError(f"water {water_type!r} is not one of {', '.join(WATER_TYPES)}")
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise PhysMambaError(f"{output_directory} is not empty; choose a new directory")
    images = pairs.index_images_by_key(clear_directory)
    depths = pairs.index_images_by_key(depth_directory) if depth_directory else {}
    if not images:
        raise PhysMambaError(f"{clear_directory}: no images found")
    if depth_directory and (missing := [name for name in images if name not in depths]):
        raise PhysMambaError(f"{depth_directory}: no depth map for {len(missing)} images, such as {images[missing[0]]}")
    failure_count = 0
    with create_progress_bar() as bar:
        for index, (name, path) in enumerate(bar.track(images.items(), description="synthesizing")):
            try:
                image = image_io.read_rgb(path)
                measured_ranges = _read_range_map(depths[name], image.shape) if depth_directory else None
            except PhysMambaError as error:
                log.warning("%s", error)
                failure_count += 1
                continue
            for variant in range(variant_count):
                rng = np.random.default_rng([seed, index, variant])
                distance = generate_range_map(image, rng) if measured_ranges is None else measured_ranges
                degraded = simulate_underwater_image(
                    image,
                    distance,
                    WaterModel.sample_random(rng, water_type, lamp_probability),
                    CameraModel.sample_random(rng),
                    rng,
                )
                for directory, pixels in (("input", degraded), ("reference", image)):
                    image_io.write_photo(output_directory / directory / f"{name}_{variant}.png", image_io.Photo(pixels))
    if failure_count:
        raise PhysMambaError(
            f"{failure_count} of {len(images)} images could not be read (named above); the rest are done"
        )
    return len(images) * variant_count
