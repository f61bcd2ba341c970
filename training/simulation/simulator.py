"""Renders a scene through simulated water and a camera, with the target that the `clear` look is trained on."""

from typing import NamedTuple

import numpy as np

from .camera_model import GAMMA, CameraModel, Uint8Image, apply_color_matrix, to_linear
from .scene_generation import draw_object_mask
from .water_optics import (
    Float32Array,
    LightField,
    WaterModel,
    generate_smooth_noise,
    propagate_light,
    sample_log_uniform,
    to_channel_array,
)

_MIN_TRANSMISSION = 0.025  # Where half of the scene is given up as lost in the noise.
_MID_GREY = 0.41
_MAX_SCENE_LEVEL = 0.75  # A scene that is far brighter than the water is held to about this level.
_EXPOSURE_EXPONENT = 0.7  # An exponent: the rest of the way to mid-grey is made up.
_DARK_LEVEL = 0.3  # Below this mean level, exposure is raised further.
_DARK_LIFT = 0.25  # The exponent of that further gain.
_SHADING_CORRECTION = 0.55  # The exponent of the gain that flattens uneven lighting.
_MAX_GAIN = 2.6  # The limit on that gain, and on the exposure gain.
_MUTED_BLUE = to_channel_array((0.5, 1.08, 1.45))  # With a luma of 1.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class SyntheticSample(NamedTuple):
    """Each is (3, height, width), from 0 to 1."""

    image: Float32Array  # Before `CameraModel.apply_degradations`.
    target: Float32Array
    transmission: Float32Array
    ambient: Float32Array


def _compute_luma(planes: Float32Array) -> Float32Array:
    return (_LUMA @ planes.reshape(3, -1)).reshape(planes.shape[1:])


def _compute_open_water_target(ambient_light: Float32Array) -> Float32Array:
    """Return the target colour of open water: blue and grey are kept, and green becomes a muted blue-grey."""
    mean = ambient_light.mean((1, 2), keepdims=True) + np.float32(0.02)
    red, green, blue = mean.ravel()
    saturation = np.clip(1.5 * (1 - min(red, blue) / max(green, blue)), 0, 1)
    retained_fraction = np.interp(blue / green, (0.7, 1.1), (0.1, 0.6))
    muted_hue = 1 + saturation * np.interp(blue / green, (0.6, 1.0), (0.25, 1)) * (_MUTED_BLUE - 1)
    # The change is in proportion to brightness alone, so the water keeps its own variety of colour.
    change = np.float32(1 - retained_fraction) * (np.float32(muted_hue) - mean / _compute_luma(mean))
    water = np.maximum(ambient_light + change * _compute_luma(ambient_light), 0)
    # No water is violet, although a camera's white balance can make it so.
    water[0] = np.minimum(water[0], water[1] * np.minimum(np.sqrt(water[1] / (water[2] + np.float32(1e-6))), 1.05))
    return water


def compress_highlights(planes: Float32Array, knee: float = 0.6) -> Float32Array:
    """Map the brightest values to 0.97 with an extended Reinhard curve above `knee`, preserving hue."""
    peak = planes.max(0) + np.float32(1e-6)
    headroom = 0.97 - knee
    white = max(1.0, (float(np.quantile(peak[::2, ::2], 0.997)) - knee) / headroom)
    excess = np.maximum(peak - np.float32(knee), 0) / np.float32(headroom)
    compressed = np.minimum(peak, knee) + headroom * excess * (1 + excess / white**2) / (1 + excess)
    return np.minimum(planes * (compressed / peak), 1).astype(np.float32)


def _compute_target(
    scene: Float32Array,
    light: LightField,
    camera: CameraModel,
    image: Float32Array,
    ambient_light: Float32Array,
    gain: float,
) -> Float32Array:
    """The scene in white and nearly even light, behind only the haze that cannot be taken out."""
    green = light.transmission[1]
    shading = (light.shading * camera.compute_vignetting(*green.shape)[1]) ** np.float32(1 / GAMMA)
    reference_shading = (shading**3 * (green + 1e-6)).sum() / (shading**2 * (green + 1e-6)).sum()
    lift = np.minimum((reference_shading / shading) ** np.float32(_SHADING_CORRECTION), _MAX_GAIN)
    recovered = green**2 / (green**2 + np.float32(_MIN_TRANSMISSION**2))
    lit_scene = (
        np.float32(gain)
        * shading
        * lift
        * np.maximum(apply_color_matrix(camera.saturation_matrix, scene), 0) ** np.float32(1 / GAMMA)
    )
    scene_level = ((_compute_luma(lit_scene) ** 4 * recovered).sum() / (recovered.sum() + 1e-6)) ** 0.25
    lit_scene *= np.float32(min(1, _MAX_SCENE_LEVEL / (scene_level + 1e-6)))
    # What is far away keeps the water's hue. Its red never arrived, and without the hue it would be plain grey.
    water = _compute_open_water_target(ambient_light)
    hue_weight = (1 - green) ** np.float32(2) * np.sqrt(1 - light.transmission[0])
    hue = water.mean((1, 2), keepdims=True) + np.float32(1e-4)
    port = camera.compute_port_gain(*green.shape) ** np.float32(1 / GAMMA)  # Its rim stays as dark as it was.
    composite = (
        recovered * port * lit_scene * (1 + hue_weight * (hue / _compute_luma(hue) - 1)) + (1 - recovered) * water
    )
    # The exposure follows the image's own. Lifted shadows add to it, and do not dim what was well lit.
    aperture = float(port.mean())
    level = float(_compute_luma(image).mean()) / aperture + 1e-4
    mean_lift = float((1 + recovered * (lift - 1)).mean())
    target_level = (level * mean_lift) ** _EXPOSURE_EXPONENT * _MID_GREY ** (1 - _EXPOSURE_EXPONENT)
    target_level *= max(1, _DARK_LEVEL / level) ** _DARK_LIFT
    target_level = level * (min(target_level / level, _MAX_GAIN)) ** min(1, 0.3 + 2 * float(recovered.mean()))
    return compress_highlights(
        composite * np.float32(target_level * aperture / (_compute_luma(composite).mean() + 1e-4))
    )


def render_sample(
    scene: Float32Array, distance: Float32Array, water: WaterModel, camera: CameraModel, rng: np.random.Generator
) -> SyntheticSample:
    """Render a scene under water, with its restoration target and its true water parameters.

    Args:
        scene: (3, height, width) reflectances, in linear sRGB.
        distance: (height, width) ranges, of which a typical one is 1.
        water: The water and its lighting.
        camera: The camera. Its blur, noise and compression are left to `CameraModel.apply_degradations`.
        rng: The source of every random draw.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> scene, distance = generate_scene(TextureLibrary([photo]), 128, rng)
        >>> sample = render_sample(scene, distance, WaterModel.sample_random(rng), CameraModel(), rng)
    """
    light = propagate_light(apply_color_matrix(camera.sensor_matrix, scene), distance, water, rng)
    image, ambient_light, gain = camera.process_radiance(light)
    return SyntheticSample(
        image, _compute_target(scene, light, camera, image, ambient_light, gain), light.transmission, ambient_light
    )


def add_fluorescent_target(sample: SyntheticSample, rng: np.random.Generator) -> SyntheticSample:
    """Add a nearby buoy with fluorescent paint. It turns green light into red, so it is red where nothing else is."""
    side = sample.image.shape[-1]
    size = side * sample_log_uniform(rng, 0.03, 0.25)
    mask = draw_object_mask(side, rng.uniform(0.05, 0.95, 2) * side, size, rng) > 0
    red = rng.uniform(0.35, 0.97)
    green = red * rng.uniform(0.25, 0.7)
    color = to_channel_array((red, green, green * rng.uniform(0.5, 1.2)))
    return sample._replace(
        image=np.where(mask, color, sample.image),
        target=np.where(mask, color * to_channel_array((1, 0.85, 0.85)), sample.target),
        transmission=np.where(mask, np.maximum(sample.transmission, np.float32(0.7)), sample.transmission),
    )


def add_near_grey_body(sample: SyntheticSample, rng: np.random.Generator) -> SyntheticSample:
    """In water that has lost its red, add an animal so near and so directly lit that it is recorded grey."""
    red, green, blue = sample.image.mean((1, 2))
    if red > 0.6 * max(green, blue):
        return sample
    side = sample.image.shape[-1]
    mask = draw_object_mask(side, rng.uniform(0.2, 0.8, 2) * side, side * sample_log_uniform(rng, 0.12, 0.8), rng) > 0
    pattern = generate_smooth_noise(rng, (5, 5), mask.shape) + 0.4 * generate_smooth_noise(rng, (16, 16), mask.shape)
    grey = np.minimum(
        np.float32(rng.uniform(0.5, 1.1) * green) * np.exp(np.float32(rng.uniform(0.1, 0.3)) * pattern), 1
    )
    haze = np.float32(rng.uniform(0, 0.25)) * (1 + generate_smooth_noise(rng, (4, 4), mask.shape).clip(-1, 1))
    body = grey * to_channel_array((rng.uniform(0.85, 1.15), 1, rng.uniform(0.9, 1.05)))
    return sample._replace(
        image=np.where(mask, np.minimum(body + haze * (sample.ambient - body), 1), sample.image),
        target=np.where(mask, grey, sample.target),
        transmission=np.where(mask, 1 - haze, sample.transmission),
    )


def simulate_underwater_image(
    clear: Uint8Image, distance: Float32Array, water: WaterModel, camera: CameraModel, rng: np.random.Generator
) -> Uint8Image:
    """How a (height, width, 3) RGB image would be recorded through `water`, at ranges of the same height and width."""
    light = propagate_light(apply_color_matrix(camera.sensor_matrix, to_linear(clear)), distance, water, rng)
    return camera.apply_degradations(camera.process_radiance(light)[0], rng)
