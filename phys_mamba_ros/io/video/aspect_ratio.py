"""Resampling of anamorphic frames, for outputs that cannot store a pixel aspect ratio."""

from fractions import Fraction

import cv2

from ..image.image_io import Pixels


def resize_to_square_pixels(pixels: Pixels, pixel_aspect_ratio: Fraction) -> Pixels:
    """Resample pixels whose width over height is `pixel_aspect_ratio`. One axis is enlarged, so no detail is lost."""
    if pixel_aspect_ratio == 1:
        return pixels
    height, width = pixels.shape[:2]
    size = round(width * max(pixel_aspect_ratio, 1)), round(height / min(pixel_aspect_ratio, 1))
    return cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC)
