"""The image variants that a detector is trained on: raw, restored, recoloured, or put under other water."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from phys_mamba_ros.evaluation.methods import build_method_functions
from phys_mamba_ros.io.image.image_io import Pixels
from phys_mamba_ros.restoration.restorer import Restorer
from phys_mamba_ros.utils.errors import PhysMambaError

from ..simulation.camera_model import CameraModel
from ..simulation.scene_generation import generate_range_map
from ..simulation.simulator import simulate_underwater_image
from ..simulation.water_optics import WaterModel

Method = Callable[[Pixels], Pixels]
Augmentation = Callable[[Pixels, np.random.Generator], Pixels]

_HAZE_SCALE = 0.4  # The fraction of the simulator's haze and blur. A frame has some, and objects must stay in sight.
_SCENE_MEAN = 115  # The typical mean of a scene without water, in levels.
_SCENE_STD = 40  # Its typical standard deviation.
_MAX_STRETCH = 3


def _transform_about_mean(rgb: Pixels, matrix: np.ndarray, mean: np.ndarray) -> Pixels:
    """Multiply each colour's difference from the image's mean by `matrix`, and put it around a new `mean`."""
    return cv2.transform(rgb, np.column_stack([matrix, mean - matrix @ cv2.mean(rgb)[:3]]))


def apply_color_jitter(rgb: Pixels, rng: np.random.Generator) -> Pixels:
    """An (H, W, 3) image with a random cast, saturation, contrast, brightness and gamma. No optics are modelled."""
    saturation = rng.uniform(0, 1.6)
    contrast = np.exp(rng.uniform(-1, 0.7))
    matrix = contrast * (saturation * np.eye(3) + (1 - saturation) / 3) * rng.lognormal(0, 0.2, (3, 1))
    mean = rng.uniform(50, 190, 3) if rng.random() < 0.7 else rng.lognormal(0, 0.25, 3) * cv2.mean(rgb)[:3]
    gamma = (255 * np.linspace(0, 1, 256) ** rng.lognormal(0, 0.25)).round().astype(np.uint8)
    return cv2.LUT(_transform_about_mean(rgb, matrix, mean), gamma)


def apply_simulated_water(rgb: Pixels, rng: np.random.Generator) -> Pixels:
    """An (H, W, 3) image without its own cast and veiling light, as a random camera would record it in random water."""
    stretch = np.clip(_SCENE_STD / (cv2.meanStdDev(rgb)[1].mean() + 1), 1, _MAX_STRETCH)
    scene = _transform_about_mean(rgb, stretch * (0.5 * np.eye(3) + 0.5 / 3), np.full(3, _SCENE_MEAN))
    water = WaterModel.sample_random(rng)
    water = replace(water, optical_depth=_HAZE_SCALE * water.optical_depth, blur_sigma=_HAZE_SCALE * water.blur_sigma)
    # A silt cloud or a port's rim would hide labelled objects.
    water = replace(water, silt=0.0)
    camera = replace(CameraModel.sample_random(rng), port=None)
    return simulate_underwater_image(scene, generate_range_map(rgb, rng), water, camera, rng)


AUGMENTATIONS: dict[str, Augmentation] = {"recoloured": apply_color_jitter, "simulated": apply_simulated_water}


def _copy_with_look(restorer: Restorer, look: str) -> Restorer:
    other = copy(restorer)
    other.look = look
    return other


class ImageVariant(NamedTuple):
    """`offline_augmentation` and `method` make the copies in `directory_name`, once.

    `online_augmentation` is applied each time that a copy is read.
    """

    directory_name: str
    offline_augmentation: Augmentation | None
    method: str
    online_augmentation: Augmentation | None


class ImageMixture:
    """The variants that `images` names, separated by commas. A name that is repeated is drawn more often.

    A name is a key of `methods`, an augmentation, AUGMENTATION+METHOD, or `mixed`, which stands for some of each.
    With `:restorer` after the last name, the detector also gets a restorer of its own.
    `weights`, `device` and `look` are the restorer's.
    """

    def __init__(self, images: str, weights: Path | None, device: str, look: str | None) -> None:
        images, colon, suffix = (part.strip() for part in images.partition(":"))
        if colon and suffix != "restorer":
            raise PhysMambaError(f"images: only the word restorer may follow the colon, not {suffix!r}")
        restorer = Restorer(weights, device, look)
        self.look = restorer.look
        self.weights = weights
        self.trains_restorer = bool(colon)
        self.methods: dict[str, Method] = build_method_functions(restorer, baselines=True)
        self.methods |= {name: _copy_with_look(restorer, name).restore for name in restorer.looks}
        mixed = [self.look, *restorer.looks, "raw", "recoloured", "simulated", *[f"simulated+{self.look}"] * 2]
        requested_names = [name.strip() for name in images.split(",")]
        self.names = [part for name in requested_names for part in (mixed if name == "mixed" else [name])]
        self.variants = [
            self._parse_variant(name, self.names[:index].count(name)) for index, name in enumerate(self.names)
        ]
        self.restorer = f"{self.look} by {weights.resolve() if weights else 'shipped'}"
        self.description = ",".join(self.names)
        if {"restored", *restorer.looks} & {name.split("+")[-1] for name in self.names}:
            self.description += f" as {self.restorer}"

    def select_input_methods(self, requested: str) -> list[str]:
        """Return the comma-separated `requested` methods if the mixture has raw frames, or else its first method."""
        names = [name.strip() for name in requested.split(",")]
        known = [variant.method for variant in self.variants]
        if unknown := [name for name in names if name not in self.methods]:
            raise PhysMambaError(f"feeds: {unknown[0]!r} is not one of {', '.join(self.methods)}")
        return names if "raw" in known else known[:1]

    def _parse_variant(self, name: str, repeat: int) -> ImageVariant:
        first, _, second = name.partition("+")
        if name in self.methods:
            return ImageVariant(name, None, name, None)
        if name in AUGMENTATIONS:
            return ImageVariant("raw", None, "raw", AUGMENTATIONS[name])
        if first in AUGMENTATIONS and second in self.methods:  # Each repeat has other random draws.
            return ImageVariant(f"{name}.{repeat}", AUGMENTATIONS[first], second, None)
        raise PhysMambaError(f"images: {name!r} is not one of {', '.join(('mixed', *self.methods, *AUGMENTATIONS))}")
