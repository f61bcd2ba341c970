"""A recipe's data as simulated water: the images that scenes are made of, and the draws from them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import Dataset

from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.io.image import depth_maps, image_io
from phys_mamba_ros.model.physics import WaterParameters
from phys_mamba_ros.utils.errors import PhysMambaError

from ..recipes.schema import DatasetConfig, Recipe
from ..simulation import scene_generation
from ..simulation.camera_model import CameraModel, Uint8Image, to_uint8_image
from ..simulation.simulator import SyntheticSample, add_fluorescent_target, add_near_grey_body, render_sample
from ..simulation.textures import render_seabed_texture
from ..simulation.water_optics import Float32Array, WaterModel, generate_smooth_noise, to_channel_array
from . import batches
from .samples import make_sample

_VALIDATION_DIVISOR = 10  # Without split lists, the last of this many parts of a source is for validation.
_MIN_TEXTURE_CONTRAST = 9  # Levels of local contrast. A reference with less is mostly haze or open water.
_CODEC_DRIFT = 0.003  # At most: the error that a video codec leaves in the mean colour of a flat block.
_VIEW_NOISE = 0.002  # At most. A view's cells are means of many pixels.


def read_depth(path: Path) -> Float32Array:
    """Positive ranges in the file's own units. Zero is how depth cameras say "no return", so it counts as far."""
    depth = np.nan_to_num(depth_maps.read_depth_map(path), posinf=0)
    if (depth % 1).any():  # Floating-point metres.
        depth *= 65535 / depth.max()
    if depth.max() > 255:
        depth[depth == 0] = depth.max()
    return np.maximum(depth, 1)


def _list_split_files(source: DatasetConfig, split: str) -> list[tuple[Path, Path | None]]:
    """Each image of the split, with its reference or depth map."""
    found: list[tuple[Path, Path | None]]
    if source.use == "rgbd":
        rgb_paths, depth_paths = (
            list(pairs.index_images_by_key(source.path / name).values()) for name in ("RGB", "Depth")
        )
        if len(rgb_paths) != len(depth_paths):
            raise PhysMambaError(f"{source.path}: RGB has {len(rgb_paths)} images, but Depth has {len(depth_paths)}")
        found = list(zip(rgb_paths, depth_paths, strict=True))
    else:
        listed = pairs.find_pairs(source.path, source.reference)[0]
        if source.splits:
            listed = pairs.select_listed_pairs(listed, Path(f"{source.splits}{split}.txt"))
        found = [(pair.raw, pair.reference) for pair in listed]
    train_count = len(found) - max(1, len(found) // _VALIDATION_DIVISOR)
    return found if source.splits else found[:train_count] if split == "train" else found[train_count:]


def _resize_shortest_side(image: np.ndarray, side: int) -> np.ndarray:
    scale = side / min(image.shape[:2])
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def _extend_by_reflection(rendered: SyntheticSample, side: int, rng: np.random.Generator) -> SyntheticSample:
    """Mirror a sample out to `side` pixels, which makes its texture, blur and lighting finer, as a wide lens does."""
    margin = side - rendered.image.shape[-1]
    if not margin:
        return rendered
    top, left = rng.integers(margin + 1, size=2)
    padding = (0, 0), (top, margin - top), (left, margin - left)
    return SyntheticSample._make(np.pad(planes, padding, "symmetric") for planes in rendered)


def _add_codec_drift(image: Float32Array, rng: np.random.Generator) -> Float32Array:
    """Add the smooth errors of colour that 4:2:0 video has. Where haze is removed, they show as coloured blotches."""
    cell_count = int(rng.integers(6, 25))
    drift = generate_smooth_noise(rng, (cell_count, cell_count), image.shape[1:])
    return (image + drift * to_channel_array(rng.normal(0, _CODEC_DRIFT * rng.random(), 3))).clip(0, 1)


def _resize_planes(planes: Float32Array, side: int) -> torch.Tensor:
    return torch.from_numpy(
        np.stack([cv2.resize(plane, (side, side), interpolation=cv2.INTER_AREA) for plane in planes])
    )


class SimulatedDataset(Dataset[batches.TrainingExample]):
    """Example n depends only on the seed, the split and n. A `library` replaces the recipe's data."""

    def __init__(
        self, recipe: Recipe, split: str, look: int, view: int, library: scene_generation.TextureLibrary | None = None
    ) -> None:
        self.recipe = recipe
        self.look = look
        self.view = view
        self.side = view * recipe.simulation.scale
        self.seed = [recipe.seed, 2] if split == "train" else [0, 3]
        self.library = library or scene_generation.TextureLibrary()
        self.footage = list[Uint8Image]()
        for source in [] if library else recipe.data:
            for image, paired_path in _list_split_files(source, split):
                self._load_image(source.use, image, paired_path)
        rng = np.random.default_rng(self.seed)
        texture_count = recipe.simulation.textures // (1 if split == "train" else _VALIDATION_DIVISOR)
        self.library.seabeds += [render_seabed_texture(3 * self.side // 2, rng) for _ in range(texture_count)]
        if not self.library.photos:
            raise PhysMambaError(f"no photos are left for the {split} split; give a directory of ten or more")

    def _load_image(self, use: str, path: Path, paired_path: Path | None) -> None:
        image = _resize_shortest_side(
            image_io.read_rgb(path), 5 * self.view // 2 if use == "seabed" else 3 * self.side // 2
        )
        if use == "photos":
            self.library.photos.append(image)
        elif use == "rgbd" and paired_path:
            self.library.rgbd_scenes.append((image, cv2.resize(read_depth(paired_path), image.shape[1::-1])))
        else:
            self.footage.append(image)
            if paired_path:
                texture = scene_generation.extract_seabed_texture(
                    _resize_shortest_side(image_io.read_rgb(paired_path), max(2 * self.view, 3 * self.side // 2))
                )
                if cv2.absdiff(texture, cv2.blur(texture, (9, 9))).mean() > _MIN_TEXTURE_CONTRAST:
                    self.library.seabeds.append(texture)

    def _sample_in_air(self, rng: np.random.Generator) -> SyntheticSample | None:
        """A photo that is right as it is, unless it is so green or blue that real water could be taken for it."""
        photo = self.library.photos[rng.integers(len(self.library.photos))]
        photo = scene_generation.warp_image(
            photo, scene_generation.sample_crop_transform(photo.shape, self.side, 0.55, rng), self.side
        )
        planes = np.stack(cv2.split(photo)) / np.float32(255)
        planes **= rng.lognormal(0, 0.12) * rng.lognormal(0, 0.05, (3, 1, 1))  # Prevents memorisation.
        red, green, blue = planes.mean((1, 2))
        resembles_water = red < 0.92 * green or (blue < 0.85 * green and red < 1.1 * green) or green < 0.3
        return None if resembles_water else SyntheticSample(planes, planes, np.ones_like(planes), planes)

    def render_random_sample(self, rng: np.random.Generator) -> tuple[SyntheticSample, CameraModel]:
        """Render a random scene, water and camera or, with probability `augment.clear`, return a photo in air."""
        if rng.random() < self.recipe.augment.clear and (in_air := self._sample_in_air(rng)):
            return in_air, CameraModel(noise_std=0.002)
        camera = CameraModel.sample_random(rng)
        is_wide = rng.random() < self.recipe.simulation.wide
        side = int(self.side / rng.uniform(1.2, 2.2)) if is_wide else self.side
        if is_wide:
            camera = replace(camera, port=None)
        rendered = render_sample(
            *scene_generation.generate_scene(self.library, side, rng), WaterModel.sample_random(rng), camera, rng
        )
        equipment_probability = self.recipe.augment.equipment
        if equipment_probability and rng.random() < equipment_probability:
            rendered = add_fluorescent_target(rendered, rng)
        body_probability = self.recipe.augment.grey_bodies
        if body_probability and rng.random() < body_probability:
            rendered = add_near_grey_body(rendered, rng)
        return _extend_by_reflection(rendered, self.side, rng), camera

    def iter_pairs(self, count: int) -> Iterator[tuple[Uint8Image, Uint8Image]]:
        """The first draws, as whole images without the sensor's noise, and their targets."""
        for index in range(count):
            rendered = self.render_random_sample(np.random.default_rng([*self.seed, index]))[0]
            yield to_uint8_image(rendered.image), to_uint8_image(rendered.target)

    def __getitem__(self, index: int) -> batches.TrainingExample:
        """A rendered pixel stands for many of a real frame, so the network's input gets only part of its noise."""
        recipe = self.recipe
        rng = np.random.default_rng([*self.seed, index])
        rendered, camera = self.render_random_sample(rng)
        image = _add_codec_drift(rendered.image, rng)
        recorded = camera.apply_degradations(image, rng)
        target = to_uint8_image(rendered.target)
        sample = make_sample(recorded, target, self.look, self.view, recipe.tiles, recipe.tile, rng)
        view = _resize_planes(image, self.view)
        view = view.lerp(sample.view, rng.uniform(0, min(1, recipe.simulation.scale * _VIEW_NOISE / camera.noise_std)))
        sample, valid_mask = batches.apply_random_overlay(sample._replace(view=view), recipe.augment.overlaid, rng)
        consistency_pair = None
        if batches.has_consistency_pair(index, recipe):
            frame = self.footage[rng.integers(len(self.footage))] if self.footage else to_uint8_image(image)
            consistency_pair = batches.make_consistency_pair(frame, self.look, self.view, recipe, rng)
        true_water = WaterParameters(
            _resize_planes(rendered.transmission, self.view // 2), _resize_planes(rendered.ambient, self.view // 2)
        )
        return batches.TrainingExample(sample, valid_mask, true_water, consistency_pair)
