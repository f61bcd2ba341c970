"""The simulator's camera: lens, white balance, exposure, tone curve, clipping, noise and compression."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from .water_optics import Float32Array, LightField, get_normalized_coordinates, sample_log_uniform, to_channel_array

Uint8Image = NDArray[np.uint8]

GAMMA = 2.2
_TO_LINEAR = ((np.arange(256) / 255) ** GAMMA).astype(np.float32)
_BAND_OVERLAP = np.array([[0, 0.85, 0.15], [0.45, 0, 0.55], [0.1, 0.9, 0]])  # Where each band's overlap comes from.

_UNDEREXPOSURE_PROBABILITY = 0.18
_OVEREXPOSURE_PROBABILITY = 0.2
_ILLUMINANT_BALANCE_PROBABILITY = 0.35
_RED_FILTER_PROBABILITY = 0.05
_PORT_RIM_PROBABILITY = 0.25
_BLACK_LEVEL_PROBABILITY = 0.3
_JPEG_PROBABILITY = 0.1


def to_linear(image: Uint8Image) -> Float32Array:
    """(height, width, 3) sRGB to (3, height, width) linear light."""
    return np.ascontiguousarray(cv2.LUT(image, _TO_LINEAR).transpose(2, 0, 1))


def to_uint8_image(encoded: Float32Array) -> Uint8Image:
    """(3, height, width) from 0 to 1, to (height, width, 3) bytes."""
    return cv2.merge(list((encoded * 255 + 0.5).clip(0, 255).astype(np.uint8)))


def apply_color_matrix(matrix: np.ndarray, planes: Float32Array) -> Float32Array:
    return (matrix.astype(np.float32) @ planes.reshape(3, -1)).reshape(planes.shape)


@dataclass(frozen=True)
class CameraModel:
    """The defaults are an ideal camera, set for daylight, that exposes for mid-grey."""

    spectral_overlap: float = 0.0  # Of the sensor's colour bands. The matrix that undoes it clips a weak red to zero.
    white_balance: float = 0.0  # How much of the cast its white balance takes out.
    balances_illuminant: bool = False  # It balances for the light on the scene, not for the frame's mean.
    tint: tuple[float, ...] = (1.0, 1.0, 1.0)
    saturation: float = 1.0
    exposure: float = 0.46  # The image's mean level.
    vignetting: float = 0.0  # The loss in the corners.
    color_shading: float = 0.0  # How much more of red than of blue the corners lose.
    contrast: float = 0.0  # The strength of the tone curve's S.
    port: tuple[float, ...] | None = None  # A defocused rim: radius, edge width, aspect ratio, centre row and column.
    black_level: float = 0.0  # The encoded level of black. Below 0 it crushes shadows.
    blur_sigma: float = 0.0  # The lens's blur, in pixels.
    noise_std: float = 0.0  # Standard deviation, of full scale. After gamma, shot noise is alike at every brightness.
    jpeg_quality: int = 0  # JPEG's, or 0 for none.

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> "CameraModel":
        """Draw a camera from the training distribution."""
        is_dark = rng.random() < _UNDEREXPOSURE_PROBABILITY
        balances_illuminant = rng.random() < _ILLUMINANT_BALANCE_PROBABILITY
        return cls(
            spectral_overlap=rng.uniform(0, 0.3),
            white_balance=min(1.03, rng.uniform(0.3, 1.4) if balances_illuminant else max(0, rng.uniform(-1.4, 1.2))),
            balances_illuminant=balances_illuminant,
            # A red filter, or an underwater preset, is made for one depth and overcorrects at another.
            tint=tuple(
                rng.lognormal(0, 0.07, 3)
                * (rng.uniform(1.3, 2.4) if rng.random() < _RED_FILTER_PROBABILITY else 1, 1, 1)
            ),
            saturation=1 + 0.35 * rng.random() ** 2,
            exposure=rng.uniform(0.07, 0.35)
            if is_dark
            else rng.uniform(0.36, 0.82 if rng.random() < _OVEREXPOSURE_PROBABILITY else 0.66),
            vignetting=0.6 * rng.random() ** 2,
            color_shading=rng.normal(0, 0.08),
            contrast=rng.uniform(-0.1, 0.75),
            port=(rng.uniform(1.05, 1.6), rng.uniform(0.1, 0.8), rng.uniform(0.55, 1), *rng.normal(0, 0.15, 2))
            if rng.random() < _PORT_RIM_PROBABILITY
            else None,
            black_level=rng.uniform(-0.12, 0.05) * (rng.random() < _BLACK_LEVEL_PROBABILITY),
            blur_sigma=rng.uniform(0.2, 0.7),
            noise_std=sample_log_uniform(rng, 0.001, 0.009) * (1.5 if is_dark else 1),
            jpeg_quality=int(rng.integers(80, 98)) if rng.random() < _JPEG_PROBABILITY else 0,
        )

    @property
    def sensor_matrix(self) -> np.ndarray:
        """The matrix from linear sRGB to the sensor's colours."""
        return (1 - self.spectral_overlap) * np.eye(3) + self.spectral_overlap * _BAND_OVERLAP

    @property
    def saturation_matrix(self) -> np.ndarray:
        """The matrix of its `saturation`."""
        return self.saturation * np.eye(3) + (1 - self.saturation) / 3

    def compute_vignetting(self, height: int, width: int) -> Float32Array:
        rows, columns = get_normalized_coordinates(height, width)
        loss = to_channel_array(self.vignetting + self.color_shading * np.array([0.5, 0, -0.5]))
        return 1 - loss / 2 * (rows**2 + columns**2)

    def compute_port_gain(self, height: int, width: int) -> Float32Array:
        """(height, width): the fraction of the light that passes the port's rim."""
        if not self.port:
            return np.ones((height, width), np.float32)
        rows, columns = get_normalized_coordinates(height, width)
        radius, edge_width, aspect_ratio, row, column = np.array(self.port, np.float32)
        ramp = ((radius - np.hypot(aspect_ratio * (rows - row), columns - column)) / edge_width).clip(0, 1)
        return (ramp * ramp * (3 - 2 * ramp)) ** np.float32(GAMMA) + np.float32(1e-4)

    def process_radiance(self, light: LightField) -> tuple[Float32Array, Float32Array, float]:
        """Return the noise-free image and ambient light, gamma-encoded from 0 to 1, and the exposure gain of white."""
        lens_gain = self.compute_vignetting(*light.shading.shape) * self.compute_port_gain(*light.shading.shape)
        radiance = light.radiance * lens_gain
        white = light.color.ravel() if self.balances_illuminant else radiance.mean((1, 2)) + 1e-9
        gains = np.clip((white[1] / white) ** self.white_balance, 0.15, 10) * self.tint
        matrix = self.saturation_matrix @ np.linalg.inv(self.sensor_matrix) * gains
        linear = np.maximum(apply_color_matrix(matrix, radiance), 0)
        # The meter reads green, or blue where that is far brighter, and spares some of the highlights.
        metered = np.maximum(linear[1, ::2, ::2], 0.5 * linear[:, ::2, ::2].max(0)) ** np.float32(1 / GAMMA)
        gain = self.exposure / max(metered.mean(), 0.45 * self.exposure * metered.max(), 1e-4)

        def encode_planes(planes: Float32Array) -> Float32Array:
            x = np.minimum(np.float32(gain) * planes ** np.float32(1 / GAMMA), 1)
            x = x + np.float32(self.contrast) * x * (1 - x) * (2 * x - 1)
            return np.maximum(x + np.float32(self.black_level) * (1 - x), 0)

        ambient_light = encode_planes(np.maximum(apply_color_matrix(matrix, light.ambient_light * lens_gain), 0))
        return encode_planes(linear), ambient_light, float(gain * (gains * light.color.ravel()).max() ** (1 / GAMMA))

    def apply_degradations(self, encoded: Float32Array, rng: np.random.Generator) -> Uint8Image:
        """Apply lens blur, noise, 8-bit quantisation and JPEG compression to (3, height, width) encoded planes."""
        if self.blur_sigma > 0.3:
            encoded = np.stack([cv2.GaussianBlur(plane, (3, 3), self.blur_sigma) for plane in encoded])
        if self.noise_std:  # Demosaicing leaves most of the noise common to the three colours.
            noise = rng.standard_normal((2, *encoded.shape[1:]), np.float32) * np.float32(self.noise_std)
            encoded = encoded + noise[0] + to_channel_array((0.5, 0, -0.5)) * noise[1]
        image = to_uint8_image(encoded)
        if self.jpeg_quality:
            jpeg_bytes = cv2.imencode(".jpg", image[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, self.jpeg_quality))[1]
            image = cv2.cvtColor(cv2.imdecode(jpeg_bytes, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
        return image
