"""Light under water: the simulator's optics, with a true answer.

In linear light, and for each colour, `I = blur(J) E t + A (1 - t')`. E is the daylight and lamplight on the scene, t
the transmission along the line of sight, A the ambient light of open water, and t' the transmission of backscatter.
Arrays are (3, height, width) unless they say otherwise.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]

# Absorption per metre in a camera's red, green and blue bands (about 600, 540 and 465 nm). That of dissolved organic
# matter falls as exp(-0.014 (λ - 440)); a water type is a range of its absorption at 440 nm.
_PURE_WATER = np.array([0.28, 0.055, 0.018])
_DISSOLVED = np.array([0.11, 0.25, 0.70])
WATER_TYPES = {"blue": (0.005, 0.06), "teal": (0.06, 0.22), "green": (0.22, 1.0), "yellow": (1.0, 3.0)}
_WATER_TYPE_PROBABILITIES = 0.3, 0.27, 0.33, 0.1
_MAX_COLOR_CAST = 4.0  # Optical depths between the strongest colour and the weakest. No camera is used beyond that.
_WAVELENGTHS = np.array([600, 540, 465]) / 540
OPEN_WATER_RANGE = 1000.0  # The range of water without end.

_LAMP_BACKSCATTER_PROBABILITY = 0.62
_LAMP_PAIR_PROBABILITY = 0.25
_SHORT_PATH_PROBABILITY = 0.14
_OPEN_SEA_PROBABILITY = 0.4  # In blue or teal water without a lamp.
_LAMP_PARTICLE_PROBABILITY = 0.6
_DAYLIGHT_PARTICLE_PROBABILITY = 0.25
_SILT_CLOUD_PROBABILITY = 0.07


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def to_channel_array(values: object) -> Float32Array:
    return np.asarray(values, np.float32).reshape(3, 1, 1)


@lru_cache(4)
def get_normalized_coordinates(height: int, width: int) -> tuple[Float32Array, Float32Array]:
    """Each row's and each column's position in the frame, from -1 to 1, shaped to broadcast."""
    return np.linspace(-1, 1, height, dtype=np.float32)[:, None], np.linspace(-1, 1, width, dtype=np.float32)[None]


@lru_cache(64)
def _get_interpolation_matrix(length: int, cells: int) -> Float32Array:
    return cv2.resize(np.eye(cells, dtype=np.float32), (cells, length), interpolation=cv2.INTER_CUBIC)


def generate_smooth_noise(rng: np.random.Generator, cells: tuple[int, int], shape: tuple[int, ...]) -> Float32Array:
    """(height, width) noise with a standard deviation near 1, which varies `cells` times down and across."""
    return (
        _get_interpolation_matrix(shape[0], cells[0])
        @ rng.standard_normal(cells, np.float32)
        @ _get_interpolation_matrix(shape[1], cells[1]).T
    )


@dataclass(frozen=True)
class Lamp:
    """A lamp beside the camera. Its position and width are in half frames."""

    light_fraction: float  # Of the light at the beam's centre.
    row: float = 0.0
    column: float = 0.0
    width: float = 0.8
    falloff_exponent: float = 2.0  # The exponent of range.
    color: tuple[float, ...] = (1.0, 1.0, 1.0)
    backscatter: float = 0.0  # Veiling light radiance on the beam's axis, relative to daylight's. 0 is a distant lamp.
    backscatter_exponent: float = 0.5  # Applied to the beam profile.
    backscatter_offset: tuple[float, float] = (0.0, 0.0)  # From the beam's centre towards the lamp.
    separation: float = 0.0  # Half the distance between the beams of a pair of lamps.
    path_growth: float = 0.0  # Extra optical path per unit of squared distance from the beam's axis.


@dataclass(frozen=True)
class WaterModel:
    """One body of water and its light. Optical depths are over a range of 1, the scene's typical range."""

    optical_depth: float  # The optical depth of the clearest colour.
    absorption: tuple[float, ...]  # Each colour's optical depth beyond that.
    daylight: tuple[float, ...]  # What is left of each colour at the scene's depth.
    ambient_light: tuple[float, ...]  # Open water's radiance, as a fraction of the light.
    ambient_gradient: tuple[float, float] = (0.0, 0.0)  # Of its logarithm, per half frame, down and across.
    ambient_variation: float = 0.0  # How unevenly it is bright and coloured.
    ambient_texture: float = 0.0  # Finer unevenness, from ripples, shafts of light and clouds of silt.
    blur_sigma: float = 0.0  # Forward scatter's standard deviation, as a fraction of the frame's width.
    wide_scatter_fraction: float = (
        0.0  # The fraction of the optical depth that scatters light widely, but still forwards.
    )
    particle_count: float = 0.0  # Specks in view.
    lamp: Lamp | None = None
    scattering_slope: float = 0.0  # The exponent of 1 / wavelength in scattering. Fine particles scatter blue most.
    silt: float = 0.0  # The optical depth of a cloud of silt in front of the scene.

    @classmethod
    def sample_random(
        cls, rng: np.random.Generator, water_type: str | None = None, lamp_probability: float = 0.42
    ) -> "WaterModel":
        """Water of the given type, or of any. `lamp_probability` is the probability that a lamp lights it."""
        water_type = (
            water_type or list(WATER_TYPES)[np.searchsorted(np.cumsum(_WATER_TYPE_PROBABILITIES)[:-1], rng.random())]
        )
        per_metre = _PURE_WATER + sample_log_uniform(rng, *WATER_TYPES[water_type]) * _DISSOLVED
        per_metre = (per_metre - per_metre.min()) * rng.lognormal(0, 0.15, 3)
        lamp = None
        if rng.random() < lamp_probability:
            warmth = rng.normal(0.05, 0.15)
            lamp = Lamp(
                light_fraction=1 - sample_log_uniform(rng, 0.005, 0.5),
                row=rng.normal(0.1, 0.35),
                column=rng.normal(0, 0.35),
                width=sample_log_uniform(rng, 0.35, 1.3),
                falloff_exponent=rng.uniform(0.8, 2),
                color=tuple(np.exp([warmth, 0, -1.5 * warmth])),
                backscatter=sample_log_uniform(rng, 0.4, 1.6) * (rng.random() < _LAMP_BACKSCATTER_PROBABILITY),
                backscatter_exponent=rng.uniform(0.4, 1.1),
                backscatter_offset=tuple(rng.normal(0, 0.35, 2)),
                separation=rng.uniform(0.2, 0.7) * (rng.random() < _LAMP_PAIR_PROBABILITY),
                path_growth=rng.uniform(0, 0.3),
            )
        # Scattering is drawn apart from absorption: silt and bubbles make haze with hardly any colour.
        haze = 3.4 * rng.random() ** (2.5 if lamp and not lamp.backscatter else 1.4) + 0.03
        metres = sample_log_uniform(rng, 0.3, 6)
        depth = sample_log_uniform(rng, 0.7, 20)
        if rng.random() < _SHORT_PATH_PROBABILITY:  # A close-up or a tank, with little colour cast.
            metres = sample_log_uniform(rng, 0.1, 1)
            depth = sample_log_uniform(rng, 0.1, 1.5)
        is_blue = water_type in ("blue", "teal")
        if is_blue and not lamp and rng.random() < _OPEN_SEA_PROBABILITY:  # Few particles and long ranges.
            metres = sample_log_uniform(rng, 1, 10)
            depth = sample_log_uniform(rng, 0.2, 8)
            haze = metres * sample_log_uniform(rng, 0.05, 0.3)
        scale = min(1, rng.uniform(0.6, 1) * _MAX_COLOR_CAST / (per_metre.max() * (metres + depth)))
        absorption = np.minimum(scale * metres * per_metre, 2.5)
        # Ambient light is backscatter over attenuation. With few particles, molecular scattering makes it bluer.
        rayleigh_gain = np.exp(np.array([-0.6, 0, 0.7]) * rng.random() * is_blue)
        ambient_light = (
            rayleigh_gain
            * ((haze + 0.1) / (haze + 0.1 + absorption)) ** rng.uniform(0.7, 1.5)
            * rng.lognormal(0, 0.06, 3)
        )
        particle_probability = _LAMP_PARTICLE_PROBABILITY if lamp else _DAYLIGHT_PARTICLE_PROBABILITY
        return cls(
            optical_depth=haze,
            absorption=tuple(absorption),
            daylight=tuple(np.exp(-scale * depth * per_metre)),
            ambient_light=tuple(ambient_light / ambient_light[1] * sample_log_uniform(rng, 0.07, 0.55)),
            ambient_gradient=(rng.normal(-0.12, 0.2), rng.normal(0, 0.1)),
            ambient_variation=rng.uniform(0, 0.12),
            ambient_texture=sample_log_uniform(rng, 0.003, 0.04),
            blur_sigma=sample_log_uniform(rng, 0.0007, 0.03),
            wide_scatter_fraction=rng.uniform(0, 0.45),
            particle_count=rng.uniform(0, 80) * (rng.random() < particle_probability),
            lamp=lamp,
            scattering_slope=1.5 * rng.random() ** 2,
            silt=sample_log_uniform(rng, 0.7, 5) * (rng.random() < _SILT_CLOUD_PROBABILITY),
        )


@dataclass(frozen=True)
class LightField:
    """What reaches the camera, and what made it."""

    radiance: Float32Array
    transmission: Float32Array
    ambient_light: Float32Array
    shading: Float32Array  # (height, width): how brightly the scene is lit.
    color: Float32Array  # (3, 1, 1): white at a range of 1, as the camera sees it, with a greatest value of 1.


def _render_particles(rng: np.random.Generator, count: float, height: int, width: int) -> Float32Array:
    """Specks, (height, width). One that is smaller than a pixel is fainter instead."""
    particles = np.zeros((height, width), np.float32)
    for row, column, size, brightness in rng.random((rng.poisson(count), 4)):
        radius = (0.001 + 0.005 * size**3) * max(height, width)
        cv2.circle(
            particles, (int(column * width), int(row * height)), int(radius), brightness * min(1, 3 * radius**2), -1
        )
    return particles


def _compute_ambient_light(water: WaterModel, log_shading: Float32Array, rng: np.random.Generator) -> Float32Array:
    """Open water's radiance as a fraction of the light on it, with its gradients and its mottle."""
    shape = log_shading.shape
    rows, columns = get_normalized_coordinates(*shape)
    gradient = np.float32(water.ambient_gradient[0]) * rows + np.float32(water.ambient_gradient[1]) * columns
    ambient_light = to_channel_array(water.ambient_light) * np.exp(log_shading + gradient)
    if water.ambient_variation:
        ambient_light *= 1 + to_channel_array(rng.normal(0, 0.5 * water.ambient_variation, 3)) * generate_smooth_noise(
            rng, (3, 3), shape
        ).clip(-2, 2)
        # Daylight has come less far to the water at the top of the view, which is therefore redder.
        ambient_light *= np.exp(
            np.float32(-3.5 * rng.exponential() * water.ambient_variation) * rows * to_channel_array((1, 0, -0.1))
        )
    if water.ambient_texture:
        pattern = generate_smooth_noise(rng, (int(rng.integers(3, 30)), int(rng.integers(5, 30))), shape)
        pattern *= np.exp(0.6 * generate_smooth_noise(rng, (3, 3), shape) - np.float32(0.4) * rows)
        ambient_light *= np.exp(np.float32(water.ambient_texture) * pattern * to_channel_array(rng.normal(1, 0.3, 3)))
    return ambient_light


def _compute_off_axis(lamp: Lamp, shape: tuple[int, ...], offset: tuple[float, float] = (0, 0)) -> Float32Array:
    """Each pixel's squared distance from the axis of the nearer beam, moved by `offset`, in beam widths."""
    rows, columns = get_normalized_coordinates(*shape)
    across = columns - np.float32(lamp.column + offset[1])
    if lamp.separation:
        across = np.hypot(across, np.float32(0.3)) - np.float32(lamp.separation)
    return ((rows - np.float32(lamp.row + offset[0])) ** 2 + across**2) / np.float32(lamp.width**2)


def _compute_illumination(
    water: WaterModel, distance: Float32Array, shading: Float32Array
) -> tuple[Float32Array, Float32Array, Float32Array, Float32Array]:
    """Return the irradiance of the scene and of the water, the scene's shading, and white's colour at range 1."""
    absorption = to_channel_array(water.absorption)
    daylight = to_channel_array(water.daylight)
    white = daylight * np.exp(-absorption)
    lamp = water.lamp
    if lamp is None:
        return daylight * shading, daylight, shading, white
    off_axis = _compute_off_axis(lamp, distance.shape)
    beam = np.float32(lamp.light_fraction) / (1 + 0.5 * off_axis) ** 3
    spot = beam * np.maximum(distance, 0.5) ** np.float32(-lamp.falloff_exponent)
    color = to_channel_array(lamp.color) * np.exp(-absorption * np.float32(lamp.path_growth) * np.minimum(off_axis, 3))
    if lamp.backscatter:  # A lamp close to the camera lights the water in front of the lens.
        profile = 1 + 0.5 * _compute_off_axis(lamp, distance.shape, lamp.backscatter_offset)
        backscatter = np.float32(lamp.light_fraction * lamp.backscatter) * profile ** np.float32(
            -3 * lamp.backscatter_exponent
        )
    else:
        backscatter = np.float32(0.3 * np.exp(-0.7 * water.optical_depth)) * np.sqrt(beam)
    ambient_fraction = np.float32(1 - lamp.light_fraction)
    scene_irradiance = ambient_fraction * daylight * shading + spot * color * np.exp(
        -absorption * np.minimum(distance, 4)
    )
    water_irradiance = ambient_fraction * daylight + backscatter * color * np.exp(-absorption)
    white = ambient_fraction * white + lamp.light_fraction * to_channel_array(lamp.color) * np.exp(-2 * absorption)
    return scene_irradiance, water_irradiance, ambient_fraction * shading + spot, white


def _add_silt_cloud(light: LightField, water: WaterModel, rng: np.random.Generator) -> LightField:
    """Put a billowing cloud of sediment in front of everything. It is textured, but is not part of the scene."""
    shape = light.shading.shape
    density_noise = generate_smooth_noise(rng, (4, 4), shape)
    for octave in range(1, 4):
        density_noise += np.float32(0.5**octave) * generate_smooth_noise(rng, (4 << octave, 4 << octave), shape)
    transmission = np.exp(np.float32(-water.silt) * np.exp(np.float32(rng.uniform(0.3, 1)) * density_noise))
    relief = density_noise - np.roll(density_noise, max(1, shape[0] // 32), 0)
    color = light.color * to_channel_array((1.1, 1, 0.8)) * light.shading
    color *= np.float32(rng.uniform(1, 2.5)) * light.radiance[1].mean() / (color[1].mean() + np.float32(1e-9))
    cloud = (0.5 * color + 0.5 * light.ambient_light) * np.exp(
        np.float32(rng.uniform(0.05, 0.3)) * (0.5 * density_noise + relief)
    )
    return replace(
        light,
        radiance=cloud + transmission * (light.radiance - cloud),
        transmission=transmission * light.transmission,
        ambient_light=cloud + transmission * (light.ambient_light - cloud),
    )


def propagate_light(
    scene: Float32Array, distance: Float32Array, water: WaterModel, rng: np.random.Generator
) -> LightField:
    """Light a `scene` of linear reflectances, at (height, width) ranges, and carry it to the camera."""
    height, width = distance.shape
    absorption = to_channel_array(water.absorption)
    scattering = to_channel_array(water.optical_depth * _WAVELENGTHS**-water.scattering_slope)
    transmission = np.exp(-np.minimum((scattering + absorption) * distance, 30))
    backscatter_transmission = np.exp(-np.minimum((scattering + 0.6 * absorption) * distance, 30))

    cell_count = int(rng.choice([3, 3, 4, 6]))
    log_shading = np.float32(water.ambient_variation) * generate_smooth_noise(
        rng, (cell_count, cell_count), distance.shape
    )
    scene_irradiance, water_irradiance, shading, white = _compute_illumination(water, distance, np.exp(log_shading))
    ambient_light = _compute_ambient_light(water, log_shading, rng) * water_irradiance

    reflected = scene * scene_irradiance
    direct = reflected * transmission
    sigma = water.blur_sigma * width
    if sigma > 0.3:
        spread = np.stack([cv2.GaussianBlur(plane, (0, 0), sigma) for plane in direct])
        direct += (1 - transmission[1] ** np.float32(0.3)) * (spread - direct)
    radiance = direct + ambient_light * (1 - backscatter_transmission)
    if water.wide_scatter_fraction:  # It takes the place of some of the veiling light, and is nearly as smooth.
        deviation = rng.uniform(0.7, 2.5)
        small = (cv2.resize(plane, (16, 16), interpolation=cv2.INTER_AREA) for plane in reflected * (distance < 8))
        wide = np.stack([cv2.resize(cv2.GaussianBlur(plane, (0, 0), deviation), (width, height)) for plane in small])
        growth = np.expm1(np.minimum(np.float32(water.wide_scatter_fraction * water.optical_depth) * distance, 10))
        radiance = np.maximum(radiance + transmission * growth * (wide - 0.5 * ambient_light), 0)
    if water.particle_count:
        radiance += (
            _render_particles(rng, water.particle_count, height, width) * ambient_light * (6 if water.lamp else 1.5)
        )
    light = LightField(
        *(np.asarray(part, "f4") for part in (radiance, transmission, ambient_light, shading, white / white.max()))
    )
    return _add_silt_cloud(light, water, rng) if water.silt else light
