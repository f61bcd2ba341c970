"""Scenes whose range follows their content: seabeds in perspective, rocks, bodies, equipment and open water."""

import colorsys
from dataclasses import dataclass, field

import cv2
import numpy as np

from .camera_model import Uint8Image, to_linear
from .water_optics import (
    OPEN_WATER_RANGE,
    Float32Array,
    generate_smooth_noise,
    get_normalized_coordinates,
    sample_log_uniform,
)

Scene = tuple[Uint8Image, Float32Array]  # An RGB image, and each pixel's range.
_TYPICAL_STD = 50  # The usual standard deviation of a clear photo's levels.

# `generate_scene` draws a uniform number, and takes the first scene type whose threshold is above it.
_RGBD_THRESHOLD = 0.1
_OPEN_WATER_THRESHOLD = 0.2
_SEABED_THRESHOLD = 0.55
_SAND_THRESHOLD = 0.65  # The rest are single textures.
# `_add_object` selects an object type in the same way.
_ROCK_THRESHOLD = 0.3
_EQUIPMENT_THRESHOLD = 0.6
_GREY_BODY_THRESHOLD = 0.9  # The rest are multicoloured.

_OPEN_WATER_ANIMAL_PROBABILITY = 0.5
_SEABED_ANIMAL_PROBABILITY = 0.25
_SMALL_TARGETS_PROBABILITY = 0.3
_LASER_DOTS_PROBABILITY = 0.12


@dataclass
class TextureLibrary:
    """The images that scenes are made of."""

    photos: list[Uint8Image] = field(default_factory=list)  # Taken in air.
    seabeds: list[Uint8Image] = field(default_factory=list)  # Textures, from `extract_seabed_texture`.
    rgbd_scenes: list[Scene] = field(default_factory=list)  # Photos with a depth map.

    def sample_texture(self, rng: np.random.Generator) -> Uint8Image:
        pool = self.seabeds if self.seabeds and (rng.random() < 0.5 or not self.photos) else self.photos
        return pool[rng.integers(len(pool))]


def extract_seabed_texture(reference: Uint8Image) -> Uint8Image:
    """The foreground of an enhanced underwater image, less the cast and the uneven light that are left in it."""
    near = reference[len(reference) // 3 :].astype(np.float32) + 8
    local_mean = cv2.resize(
        cv2.GaussianBlur(cv2.resize(near, (16, 16), interpolation=cv2.INTER_AREA), (0, 0), 2), near.shape[1::-1]
    )
    return (near * (120 / local_mean) ** 0.85 - 8).clip(0, 255).astype(np.uint8)


def sample_crop_transform(shape: tuple[int, ...], side: int, min_scale: float, rng: np.random.Generator) -> np.ndarray:
    """An affine map from a square of `side` pixels to a random part of an image, mirrored half the time."""
    size = np.array(shape[1::-1]) * np.minimum(rng.uniform(min_scale, 1) * rng.uniform(1, 1.2, 2), 1)
    left, top = rng.random(2) * (np.array(shape[1::-1]) - size)
    across, down = (size - 1) / side
    if rng.random() < 0.5:
        left = left + size[0] - 1
        across = -across
    return np.array([[across, 0, left], [0, down, top]])


def warp_image(image: np.ndarray, transform: np.ndarray, side: int) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, transform, (side, side), flags=flags, borderMode=cv2.BORDER_REFLECT)


def tile_texture(texture: Uint8Image, rng: np.random.Generator) -> Uint8Image:
    """The texture mirrored and reduced 1.5 to 4 times, like gravel seen through a wide lens."""
    factor = rng.uniform(1.5, 4)
    height, width = texture.shape[:2]
    tile = cv2.resize(texture, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    return cv2.copyMakeBorder(tile, 0, height - tile.shape[0], 0, width - tile.shape[1], cv2.BORDER_REFLECT)


def _neutralize_colors(image: Uint8Image, rng: np.random.Generator) -> Uint8Image:
    """Move the mean colour close to grey or sand, and the contrast halfway to `_TYPICAL_STD`."""
    mean, std = (values.ravel() + 5 for values in cv2.meanStdDev(image))
    warmth = rng.normal(0.035, 0.035)
    gains = (
        (mean.mean() / mean) ** rng.uniform(0.75, 1) * (120 / mean.mean()) ** 0.7 * np.exp([warmth, 0, -1.4 * warmth])
    )
    contrast = rng.uniform(0.85, 1.15) * (_TYPICAL_STD / (std * gains).mean()) ** 0.5
    saturation = rng.uniform(0.7, 1.3) / max(contrast, 1)
    matrix = contrast * (saturation * np.eye(3) + (1 - saturation) / 3) * gains
    return cv2.transform(image, np.column_stack([matrix, (1 - contrast) * gains * mean]))


def generate_range_map(image: Uint8Image, rng: np.random.Generator) -> Float32Array:
    """Ranges for an image with no depth map: it recedes towards the top, and its dark parts are hollows."""
    shape = image.shape[:2]
    rows, columns = get_normalized_coordinates(*shape)
    darkness = cv2.resize(cv2.resize(image[..., 1], (12, 12), interpolation=cv2.INTER_AREA), shape[::-1]) / np.float32(
        -255
    )
    tilt = np.float32(rng.uniform(0, 0.8) ** 1.5) * -rows + np.float32(rng.normal(0, 0.08)) * columns
    relief = rng.uniform(0, 0.5) * (darkness - darkness.mean()) + rng.uniform(0, 0.08) * generate_smooth_noise(
        rng, (4, 4), shape
    )
    return np.exp(tilt + relief).astype(np.float32)


def _estimate_range_factor(image: Uint8Image) -> Float32Array:
    """A factor on range that puts featureless parts far away, as they nearly always are under water."""
    green = image[..., 1].astype(np.float32)
    kernel = (len(image) // 32) | 1, (len(image) // 32) | 1
    texture = cv2.blur(cv2.absdiff(green, cv2.blur(green, np.maximum(kernel, 3))), np.maximum(kernel, 3) * 3)
    return 1 + 4 * np.exp(-((texture / 1.5) ** 2))


def _generate_seabed_scene(library: TextureLibrary, side: int, rng: np.random.Generator) -> Scene:
    """A textured floor with some relief, from a camera that looks ahead or down."""
    rows, columns = get_normalized_coordinates(side, side)
    horizon = rng.uniform(-2.2, 0.3)
    roll = rng.normal(0, 0.12)
    below = rows - np.float32(horizon) + np.float32(roll) * columns
    below = below + np.float32(rng.uniform(0, 0.12)) * generate_smooth_noise(
        rng, (4, int(rng.integers(3, 9))), (side, side)
    )
    distance = np.float32(0.4 - 0.7 * horizon + 0.2) / np.maximum(below, 1e-3)
    texture = library.sample_texture(rng)
    if rng.random() < 0.25:
        texture = tile_texture(texture, rng)
    # Perspective is eased, since real seabeds have large things that show from afar.
    scale = np.float32(rng.uniform(0.3, 0.6) * texture.shape[1])
    perspective = np.sqrt(np.minimum(distance, 16))
    x = columns * perspective * scale + np.float32(rng.uniform(0, texture.shape[1]))
    y = (0.6 * rows - perspective) * scale + np.float32(rng.uniform(0, len(texture)))
    image = cv2.remap(texture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    return _neutralize_colors(image, rng), np.minimum(distance, OPEN_WATER_RANGE)


def _sample_surface(library: TextureLibrary, side: int, rng: np.random.Generator) -> Uint8Image:
    texture = library.sample_texture(rng)
    return warp_image(texture, sample_crop_transform(texture.shape, side, 0.4, rng), side)


def _sample_tinted_surface(
    library: TextureLibrary, side: int, color: np.ndarray, texture_weight: float, rng: np.random.Generator
) -> Uint8Image:
    """Return a surface of one colour, modulated by a random texture with weight `texture_weight`."""
    surface = _sample_surface(library, side, rng)
    return cv2.transform(
        surface, np.outer(color, [0, texture_weight / (cv2.mean(surface)[1] + 10), 0, 1 - texture_weight])
    )


def _generate_sand_scene(library: TextureLibrary, side: int, rng: np.random.Generator) -> Scene:
    """A pale floor with little texture, and a few dark things on it. Only those show how much haze there is."""
    color = rng.uniform(130, 200) * np.exp(rng.normal(0.05, 0.03) * np.array([1, 0, -1.6]))
    image = _sample_tinted_surface(library, side, color, rng.uniform(0.3, 0.8), rng)
    distance = generate_range_map(image, rng)
    for _ in range(rng.integers(2, 9)):
        mask = draw_object_mask(side, rng.uniform(0, side, 2), side * sample_log_uniform(rng, 0.03, 0.2), rng)
        image[mask > 0] = image[mask > 0] * rng.uniform(0.05, 0.3)
    return image, distance


def _generate_rgbd_scene(library: TextureLibrary, side: int, rng: np.random.Generator) -> Scene:
    """Crop an RGB-D photo and stretch its ranges. Its background is moved far away, or replaced by open water."""
    image, depth = library.rgbd_scenes[rng.integers(len(library.rgbd_scenes))]
    transform = sample_crop_transform(depth.shape, side, 0.6, rng)
    image = warp_image(image, transform, side)
    depth = warp_image(depth, transform, side)
    near = depth.min()
    far = depth.max()
    distance = (depth / np.float32(0.65 * near + 0.35 * far)) ** np.float32(rng.uniform(0.7, 2))
    distance[depth > near + rng.uniform(0.35, 0.6) * (far - near)] = (
        OPEN_WATER_RANGE if rng.random() < 0.6 else rng.uniform(2.5, 6)
    )
    return _neutralize_colors(image, rng), distance


def sample_equipment_color(rng: np.random.Generator) -> np.ndarray:
    """A colour of painted equipment, from 0 to 255. Red, orange and yellow are the most common."""
    hue = rng.uniform(-0.03, 0.16) % 1 if rng.random() < 0.55 else rng.random()
    return 255 * np.array(colorsys.hsv_to_rgb(hue, rng.uniform(0.45, 0.95), rng.uniform(0.25, 0.98)))


def draw_object_mask(side: int, center: np.ndarray, size: float, rng: np.random.Generator) -> Uint8Image:
    """The mask of a buoy, a bar or a body with fins. `centre` and `size` are in pixels."""
    mask = np.zeros((side, side), np.uint8)
    selector = rng.random()
    angle = rng.uniform(0, 180)
    if selector < 0.25:
        box = cv2.boxPoints((center, (1.6 * size, max(1.5, size * sample_log_uniform(rng, 0.06, 0.8))), angle))
        return cv2.fillConvexPoly(mask, box.astype(np.int32), 255)
    cv2.ellipse(mask, (center, (size, size * rng.uniform(0.3, 1)), angle), 255, -1)
    fin_count = 3 if selector > 0.5 else 0
    for fin in center + rng.normal(0, 0.22 * size, (fin_count, 2)):
        cv2.ellipse(mask, (fin, (0.6 * size, size * rng.uniform(0.1, 0.4)), rng.uniform(0, 180)), 255, -1)
    return mask


def _shade_cylinder(surface: Uint8Image, center: np.ndarray, size: float, rng: np.random.Generator) -> Uint8Image:
    """Darken a surface towards one side, as on a rounded body. `centre` and `size` are in pixels."""
    steps = np.arange(len(surface), dtype=np.float32)
    across, down = rng.normal(0, 0.6, 2).astype(np.float32)
    position = (across * (steps - center[0]) + down * (steps[:, None] - center[1])) / size
    return (surface * (0.85 + 0.3 * np.tanh(2 * position))[..., None]).clip(0, 255).astype(np.uint8)


def _add_small_targets(scene: Scene, rng: np.random.Generator) -> None:
    """Scatter small coloured things, such as distant buoys, markers and sponges, just in front of the background."""
    image, distance = scene
    side = len(image)
    for _ in range(rng.integers(1, 7)):
        center = rng.uniform(0.03, 0.97, 2) * side
        mask = draw_object_mask(side, center, side * sample_log_uniform(rng, 0.015, 0.1), rng) > 0
        image[mask] = sample_equipment_color(rng)
        distance[mask] = min(distance[int(center[1]), int(center[0])] * rng.uniform(0.7, 1), rng.uniform(0.6, 2))


def _add_laser_dots(reflectance: Float32Array, rng: np.random.Generator) -> None:
    """Add the pair of green or red dots of a laser scaler, as reflectance above 1, in place."""
    rows, columns = get_normalized_coordinates(*reflectance.shape[1:])
    row, column = rng.uniform(-0.5, 0.5, 2)
    radius = sample_log_uniform(rng, 0.01, 0.035)
    channel = 1 if rng.random() < 0.7 else 0
    squared_distance = (rows - row) ** 2 + (np.abs(columns - column) - rng.uniform(0.05, 0.25)) ** 2
    reflectance[channel] += sample_log_uniform(rng, 0.7, 5) * np.exp(-squared_distance / (2 * radius**2))


def _add_object(scene: Scene, library: TextureLibrary, rng: np.random.Generator, is_animal: bool = False) -> None:
    """A rock, a grey body, painted equipment or a many-coloured thing, in front of what is there."""
    image, distance = scene
    side = len(image)
    selector = rng.random()
    center = rng.uniform(0.05, 0.95, 2) * side
    background_range = float(distance[min(side - 1, int(center[1] + 0.1 * side)), int(center[0])])
    object_range = min(background_range * (1 - 0.7 * rng.random() ** 2), sample_log_uniform(rng, 0.25, 2.2))
    size = side * min(0.8, sample_log_uniform(rng, 0.04, 0.55) / max(object_range, 0.6))
    if is_animal:
        selector = _EQUIPMENT_THRESHOLD  # Selects a grey body.
        object_range = min(object_range, sample_log_uniform(rng, 0.15, 0.8))
        size = side * rng.uniform(0.25, 0.8)
    if selector < _ROCK_THRESHOLD:
        surface = _neutralize_colors(_sample_surface(library, side, rng), rng)
    elif selector < _GREY_BODY_THRESHOLD:
        if selector < _EQUIPMENT_THRESHOLD:
            color = sample_equipment_color(rng)
            size *= 0.7
        else:
            color = sample_log_uniform(rng, 28, 230) * rng.lognormal(0, 0.03, 3)
            size *= 1.2
        surface = _sample_tinted_surface(library, side, color, rng.uniform(0.1, 0.8), rng)
        if rng.random() < 0.5:
            surface = _shade_cylinder(surface, center, size, rng)
    else:
        tiles = np.array(
            [sample_equipment_color(rng) if rng.random() < 0.7 else np.full(3, rng.uniform(20, 245)) for _ in range(16)]
        )
        cells = int(np.clip(5 * side / size, 6, 28))
        pattern = tiles.astype(np.uint8)[rng.integers(16, size=(cells, cells))]
        surface = cv2.resize(pattern, (side, side), interpolation=cv2.INTER_NEAREST)
        size = 1.4 * size
    mask = draw_object_mask(side, center, size, rng) & (distance > object_range)
    cv2.copyTo(surface, mask, image)
    distance[mask > 0] = object_range


def generate_scene(
    library: TextureLibrary, side: int, rng: np.random.Generator, animal_probability: float = 0
) -> tuple[Float32Array, Float32Array]:
    """Generate a random scene for `render_sample`.

    Args:
        library: The images that surfaces are cut from.
        side: The scene's width and height, in pixels.
        rng: The source of every random draw.
        animal_probability: The probability of forcing open water, which often has a large grey body in it.

    Returns:
        (3, side, side) linear reflectances, and (side, side) ranges, of which a typical one is 1.
    """
    force_open_water = animal_probability and rng.random() < animal_probability
    selector = _RGBD_THRESHOLD if force_open_water else rng.random()
    object_count = int(rng.integers(0, 4))
    if selector < _RGBD_THRESHOLD and library.rgbd_scenes:
        scene = _generate_rgbd_scene(library, side, rng)
        object_count = 0
    elif _RGBD_THRESHOLD <= selector < _OPEN_WATER_THRESHOLD:
        scene = np.zeros((side, side, 3), np.uint8), np.full((side, side), OPEN_WATER_RANGE, np.float32)
        object_count = int(rng.integers(0, 4))
        if rng.random() < _OPEN_WATER_ANIMAL_PROBABILITY:
            _add_object(scene, library, rng, is_animal=True)
    elif selector < _SEABED_THRESHOLD:
        scene = _generate_seabed_scene(library, side, rng)
        if rng.random() < _SEABED_ANIMAL_PROBABILITY:
            scene[1][:] = np.minimum(scene[1] * rng.uniform(1, 2.5), OPEN_WATER_RANGE)
            _add_object(scene, library, rng, is_animal=True)
    elif selector < _SAND_THRESHOLD:
        scene = _generate_sand_scene(library, side, rng)
        object_count = object_count // 2
    else:
        texture = library.sample_texture(rng)
        if rng.random() < 0.3:
            texture = tile_texture(texture, rng)
        image = _neutralize_colors(
            warp_image(texture, sample_crop_transform(texture.shape, side, 0.55, rng), side), rng
        )
        scene = image, generate_range_map(image, rng) * _estimate_range_factor(image)
    for _ in range(object_count):
        _add_object(scene, library, rng)
    if rng.random() < _SMALL_TARGETS_PROBABILITY:
        _add_small_targets(scene, rng)
    # Photos have crushed blacks, but no surface reflects nothing.
    reflectance = to_linear(scene[0]) + np.float32(sample_log_uniform(rng, 0.002, 0.03))
    if rng.random() < _LASER_DOTS_PROBABILITY:
        _add_laser_dots(reflectance, rng)
    return reflectance, scene[1]
