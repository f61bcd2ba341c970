"""Converts images from their ICC profile to sRGB, the colour space of the network, with LittleCMS."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from .bit_depth import to_8_bit

_COLOR_SPACE_FIELD = slice(16, 20)  # In the profile header.
_CREATION_DATE_FIELD = slice(24, 36)
_FIXED_CREATION_DATE = np.array([2000, 1, 1, 0, 0, 0], ">u2").tobytes()
_COLOR_SPACES = {1: "gray", 3: "rgb", 4: "cmyk"}  # By channel count.
_SRGB_TOLERANCE = 1.5  # In 8-bit levels. Vendors' sRGB profiles differ from each other by rounding.
_MATRIX_TOLERANCE = 0.5
_CACHED_PROFILE_COUNT = 16
_STRIP_HEIGHT = 16  # Rows per step, which keeps temporary arrays in the CPU cache.


@cache
def create_profile(name: str) -> bytes:
    """Return the built-in profile "srgb", "adobergb" or "xyz", with a fixed date so that outputs are reproducible."""
    import imagecodecs

    profile = bytearray(imagecodecs.cms_profile(name))  # type: ignore[arg-type]
    profile[_CREATION_DATE_FIELD] = _FIXED_CREATION_DATE
    return bytes(profile)


def convert_to_srgb(pixels: NDArray[Any], profile: bytes) -> NDArray[Any]:
    """Convert HxWxC grey, RGB or CMYK pixels to HxWx3 sRGB of the same dtype, clipping colours outside its gamut.

    Raises:
        ValueError: `profile` is damaged, or is for another colour space.
    """
    if pixels.shape[2] == 3 and (transform := _fit_matrix_transform(profile)):
        return transform.convert_pixels(pixels)
    return _transform_pixels(pixels, profile, "srgb")


@lru_cache(_CACHED_PROFILE_COUNT)
def is_srgb(profile: bytes, channel_count: int) -> bool:
    """Return whether conversion from `profile` would leave pixels unchanged. Raises as `convert_to_srgb` does."""
    if _COLOR_SPACES[channel_count] == "cmyk":
        return False
    probe = _create_probe(channel_count)
    return _compute_max_difference(_transform_pixels(probe, profile, "srgb"), probe) <= _SRGB_TOLERANCE


def _transform_pixels(pixels: NDArray[Any], profile: bytes, target_name: str) -> NDArray[Any]:
    import imagecodecs

    color_space = _COLOR_SPACES[pixels.shape[2]]
    if profile[_COLOR_SPACE_FIELD].strip().lower() != color_space.encode():
        raise ValueError(f"it is not a valid {color_space.upper()} profile")
    flags = int(imagecodecs.CMS.FLAGS.BLACKPOINTCOMPENSATION)
    if pixels.dtype != np.uint8:
        flags |= imagecodecs.CMS.FLAGS.NOOPTIMIZE  # The optimiser's coarse table is wrong by several 8-bit levels.
    try:
        return imagecodecs.cms_transform(
            np.ascontiguousarray(pixels[..., 0] if color_space == "gray" else pixels),
            profile,
            create_profile(target_name),
            colorspace=color_space,
            outcolorspace="xyz" if target_name == "xyz" else "rgb",
            intent=imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC,
            flags=flags,
        )
    except RuntimeError as error:
        raise ValueError("it is damaged") from error


def _create_probe(channel_count: int) -> NDArray[np.uint16]:
    """Return an image that holds a regular grid of colours."""
    levels = np.linspace(6000, 65535, 8).astype(np.uint16)
    return np.stack(np.meshgrid(*[levels] * channel_count), -1).reshape(len(levels), -1, channel_count)


def _compute_max_difference(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the largest difference between two uint16 images, in 8-bit levels."""
    return float(np.abs(first.astype(float) - second).max() / 257)


class _MatrixTransform(NamedTuple):
    """A conversion that consists of a tone curve, a matrix and sRGB's curve. Each curve is a 16-bit lookup table."""

    decoding_table: NDArray[np.uint16]
    matrix: NDArray[np.float64]
    encoding_table: NDArray[np.uint16]

    def convert_pixels(self, rgb: NDArray[Any]) -> NDArray[Any]:
        decoding_table = self.decoding_table[::257].copy() if rgb.dtype == np.uint8 else self.decoding_table
        encoding_table = to_8_bit(self.encoding_table).ravel() if rgb.dtype == np.uint8 else self.encoding_table
        result = np.empty(rgb.shape, rgb.dtype)
        for top in range(0, len(rgb), _STRIP_HEIGHT):
            rows = slice(top, top + _STRIP_HEIGHT)
            linear = cv2.transform(decoding_table.take(rgb[rows], mode="wrap"), self.matrix)
            encoding_table.take(linear, out=result[rows], mode="wrap")  # This mode is the fastest.
        return result


def _measure_profile(profile: bytes) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the linear luminance of each 16-bit grey, and the RGB to XYZ matrix."""
    grays = np.linspace(0, 1, 65536, dtype=np.float32).repeat(3).reshape(256, 256, 3)
    luminance = _transform_pixels(grays, profile, "xyz")[..., 1].ravel()
    primaries = _transform_pixels(np.eye(3, dtype=np.float32)[None], profile, "xyz")[0]
    return luminance.clip(0, 1), primaries.T.astype(np.float64)


@lru_cache(_CACHED_PROFILE_COUNT)
def _fit_matrix_transform(profile: bytes) -> _MatrixTransform | None:
    """Return a much faster equivalent of LittleCMS's exact transform. Working spaces have one, and others may not."""
    luminance, to_xyz = _measure_profile(profile)
    srgb_luminance, srgb_to_xyz = _measure_profile(create_profile("srgb"))
    codes = np.arange(65536)
    transform = _MatrixTransform(
        np.rint(luminance * 65535).astype(np.uint16),
        np.linalg.solve(srgb_to_xyz, to_xyz),
        np.rint(np.interp(codes / 65535, srgb_luminance, codes)).astype(np.uint16),
    )
    probe = _create_probe(3)
    error = _compute_max_difference(transform.convert_pixels(probe), _transform_pixels(probe, profile, "srgb"))
    return transform if error <= _MATRIX_TOLERANCE else None
