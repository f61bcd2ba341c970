"""Random changes to a training pair."""

import cv2
import numpy as np

from ..recipes.schema import AugmentationConfig
from ..simulation.camera_model import CameraModel, Uint8Image, to_uint8_image
from ..simulation.scene_generation import TextureLibrary, draw_object_mask, generate_scene, sample_equipment_color
from ..simulation.simulator import render_sample
from ..simulation.water_optics import WaterModel, sample_log_uniform

PairImages = tuple[Uint8Image, Uint8Image]  # Input and reference.
_INPUT_TYPES = "clear", "synthetic", "partial", "featureless", "original"
_RENDER_SIZE = 96  # Pixels on a side, at which equipment is drawn and synthetic water is simulated.
_BODY_RENDER_SIZE = 128
_BODY_EQUIPMENT_PROBABILITY = 0.3
_SPLASH_PROBABILITY = 0.4


def transform_pair(pair: PairImages, settings: AugmentationConfig, rng: np.random.Generator) -> PairImages:
    """Crop, flip, transpose and recolour both images alike."""
    height, width = pair[0].shape[:2]
    if rng.random() < settings.crop:
        rows, columns = (max(1, round(side * rng.uniform(settings.crop_min, 1))) for side in (height, width))
        top = rng.integers(height - rows + 1)
        left = rng.integers(width - columns + 1)
        pair = pair[0][top : top + rows, left : left + columns], pair[1][top : top + rows, left : left + columns]
    for axis, probability in ((1, settings.flip), (0, settings.upside_down)):
        if rng.random() < probability:
            pair = cv2.flip(pair[0], axis), cv2.flip(pair[1], axis)
    if settings.transposed and rng.random() < settings.transposed:
        pair = cv2.transpose(pair[0]), cv2.transpose(pair[1])
    if settings.recoloured and rng.random() < settings.recoloured:
        gammas = np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.06, 3))
        table = (255 * np.linspace(0, 1, 256)[None, :, None] ** gammas + 0.5).astype(np.uint8)
        pair = cv2.LUT(pair[0], table), cv2.LUT(pair[1], table)
    return pair


def apply_level_stretch(image: Uint8Image) -> Uint8Image:
    """Spread each colour over the full range, letting half a percent clip at each end."""
    table = []
    for channel in range(3):
        fraction = cv2.calcHist([image], [channel], None, [256], [0, 256]).cumsum() / (image.size // 3)
        low, high = np.searchsorted(fraction, [0.005, 0.995])
        table.append((np.arange(256) - low) * 255 / max(high - low, 64) + 0.5)
    return cv2.LUT(image, np.dstack(table).clip(0, 255).astype(np.uint8))


def _apply_channel_gains(image: Uint8Image, gains: np.ndarray) -> Uint8Image:
    return cv2.transform(image, np.diag(gains))


def _generate_featureless_pair(shape: tuple[int, ...], rng: np.random.Generator) -> PairImages:
    """A lens cap, glare, a grey card or open water: nothing to restore, so it must stay as it is."""
    color = [rng.uniform(0, 25, 3), rng.uniform(235, 270, 3), np.full(3, rng.uniform(0, 255)), rng.uniform(0, 255, 3)]
    flat = np.broadcast_to(color[rng.integers(len(color))], (*shape[:2], 3))
    noisy = flat + rng.choice([0, rng.uniform(0, 4)]) * rng.standard_normal(flat.shape, np.float32)
    return noisy.clip(0, 255).astype(np.uint8), flat.clip(0, 255).astype(np.uint8)


def _clip_red_channel(raw: Uint8Image, reference: Uint8Image, rng: np.random.Generator) -> Uint8Image:
    """Clip most of the red away, as a camera's colour matrix does at depth, if the reference has red to learn from."""
    red, green = cv2.mean(reference)[:2]
    if red < 0.6 * green:
        return raw
    ratios = raw[::8, ::8, 0] / (raw[::8, ::8, 1] + 1.0)
    red_gain = rng.uniform(0.5, 1)
    clipped_ratio = np.quantile(ratios, rng.uniform(0.5, 0.98))
    crushed = cv2.transform(raw, np.array([[red_gain, -red_gain * clipped_ratio, 0], [0, 1, 0], [0, 0, 1]]))
    return cv2.transform(crushed, np.array([[1, rng.uniform(0, 0.08), 0], [0, 1, 0], [0, 0, 1]]))


def _add_equipment(pair: PairImages, rng: np.random.Generator) -> PairImages:
    """Buoys and other painted things near the camera. Real pairs have too few to teach that they keep their colour."""
    raw = pair[0].copy()
    reference = pair[1].copy()
    input_mean, reference_mean = (np.array(cv2.mean(image)[:3]) for image in pair)
    for _ in range(rng.integers(1, 4)):
        mask = draw_object_mask(
            _RENDER_SIZE, rng.uniform(0, _RENDER_SIZE, 2), _RENDER_SIZE * sample_log_uniform(rng, 0.03, 0.5), rng
        )
        mask = cv2.resize(mask, raw.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        color = sample_equipment_color(rng)
        haze = rng.uniform(0, 0.5)
        observed_color = color * ((input_mean + 20) / (input_mean.max() + 20)) ** rng.uniform(0, 0.4)
        for image, near, far, fraction in (
            (raw, observed_color, input_mean, haze),
            (reference, color, reference_mean, haze / 2),
        ):
            cv2.subtract(image, image, image, mask)
            cv2.add(image, (*(near + fraction * (far - near)), 0), image, mask)
    return raw, reference


def _generate_grey_body_pair(raw: Uint8Image, rng: np.random.Generator) -> PairImages:
    """A grey animal in open blue water, whose textures come from the real frame `raw`.

    Real pairs teach that whatever is redder than the water is red. But a near grey body is redder than the water too.
    """
    shape = _BODY_RENDER_SIZE, _BODY_RENDER_SIZE
    texture = cv2.resize(raw[..., 1], shape, interpolation=cv2.INTER_AREA).astype(np.float32)[..., None]
    texture = (texture - texture.mean()) / (texture.std() + 1)
    green = rng.uniform(80, 190)
    water = np.array([rng.uniform(0, 0.25) * green, green, min(250, rng.uniform(0.75, 1.6) * green)])
    restored_water = 0.35 * water + 0.65 * green * np.array([0.6, 0.95, 1.25])
    pattern = texture * sample_log_uniform(rng, 0.02, 0.15)
    gradient = 1 + rng.normal(0, 0.08, 3) * np.linspace(-1, 1, _BODY_RENDER_SIZE)[:, None, None]
    input_image = water * gradient * (1 + pattern)
    reference = restored_water * gradient * (1 + 1.6 * pattern)
    for _ in range(rng.integers(1, 4)):
        size = _BODY_RENDER_SIZE * sample_log_uniform(rng, 0.08, 0.9)
        mask = draw_object_mask(_BODY_RENDER_SIZE, rng.uniform(0.1, 0.9, 2) * _BODY_RENDER_SIZE, size, rng)
        coverage = cv2.GaussianBlur(mask / np.float32(255), (0, 0), rng.uniform(0.4, 1.5))[..., None]
        shading = np.exp(rng.uniform(0.1, 0.5) * np.rot90(texture, rng.integers(1, 4)))
        body = sample_log_uniform(rng, 50, 220) * shading
        opacity = coverage * (1 - rng.uniform(0, 0.6) * rng.random())
        cast = np.array([rng.uniform(0.55, 1.05), 1, rng.uniform(0.9, 1.05)])
        input_image = input_image + opacity * (body * cast - input_image)
        reference = reference + np.sqrt(opacity * coverage) * (body - reference)
    if rng.random() < _SPLASH_PROBABILITY:
        foam = (texture[::-1] - rng.uniform(0.8, 2)).clip(0, 0.4) / 0.4
        input_image = input_image + foam * (255 * np.array([rng.uniform(0.6, 1), 1, 1]) - input_image)
        reference = reference + foam * (255 - reference)
    return input_image.clip(0, 255).astype(np.uint8), reference.clip(0, 255).astype(np.uint8)


def augment_input(pair: PairImages, settings: AugmentationConfig, rng: np.random.Generator) -> PairImages:
    """Jitter the input or, at the recipe's rates, replace it with one made from the reference."""
    raw, reference = pair
    probabilities = [settings.clear, settings.synthetic, settings.partial, settings.featureless]
    input_type = _INPUT_TYPES[np.searchsorted(np.cumsum(probabilities), rng.random(), side="right")]
    if input_type == "clear":
        return reference, reference
    if input_type == "synthetic":
        reference = cv2.resize(reference, (_RENDER_SIZE, _RENDER_SIZE), interpolation=cv2.INTER_AREA)
        scene = generate_scene(TextureLibrary([reference]), _RENDER_SIZE, rng, animal_probability=0.4)
        camera = CameraModel.sample_random(rng)
        sample = render_sample(*scene, WaterModel.sample_random(rng, lamp_probability=0.1), camera, rng)
        return camera.apply_degradations(sample.image, rng), to_uint8_image(sample.target)
    if input_type == "partial":
        input_weight = rng.uniform(0.5, 1.25)
        raw = cv2.addWeighted(raw, input_weight, reference, 1 - input_weight, 0)
    if input_type == "featureless":
        return _generate_featureless_pair(raw.shape, rng)
    if settings.grey_bodies and rng.random() < settings.grey_bodies:
        pair = _generate_grey_body_pair(raw, rng)
        return _add_equipment(pair, rng) if rng.random() < _BODY_EQUIPMENT_PROBABILITY else pair
    if settings.starved and rng.random() < settings.starved:
        return _clip_red_channel(raw, reference, rng), reference
    if rng.random() < settings.equipment:
        raw, reference = _add_equipment((raw, reference), rng)
    if rng.random() < settings.jitter:
        gains = 1 + rng.uniform(-1, 1) * settings.brightness + rng.uniform(-1, 1, 3) * settings.colour
        raw = _apply_channel_gains(raw, gains)
    return raw, reference
