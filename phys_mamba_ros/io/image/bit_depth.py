"""Bit depth detection and conversion, for cameras that use only the low bits of 16-bit samples."""

import logging
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...utils.errors import PhysMambaError

log = logging.getLogger(__name__)

_SENSOR_BIT_DEPTHS = (10, 12, 14)
# Out-of-range pixels are defects if they are this sparse and none fills the kernel. Demosaicing spreads one to 3x3.
_MAX_DEFECT_FRACTION = 0.02
_DEFECT_KERNEL = np.ones((4, 4), np.uint8)


def validate_bit_depth(bits: int) -> None:
    """Raise PhysMambaError unless `bits` is 0 or from 8 to 16."""
    if bits and not 8 <= bits <= 16:
        raise PhysMambaError(f"bits must be from 8 to 16, or 0 to find it from the frames, not {bits}")


def infer_bit_depth(rgb: NDArray[Any], min_bits: int = 0) -> int:
    """Return the smallest depth of 10, 12, 14 and 16 bits, at least `min_bits`, that holds an HxWx3 uint16 frame.

    Hot pixels, stuck rows or columns, and a row of embedded metadata are ignored.
    """
    max_value = int(rgb.max())
    for bits in _SENSOR_BIT_DEPTHS:
        if bits >= min_bits and (max_value < 2**bits or _has_only_defects_above(rgb, 2**bits - 1)):
            return bits
    return 16


def _has_only_defects_above(rgb: NDArray[Any], white_level: int) -> bool:
    out_of_range = cv2.bitwise_not(cv2.inRange(rgb, (0,) * 3, (white_level,) * 3))
    if cv2.countNonZero(out_of_range) > _MAX_DEFECT_FRACTION * out_of_range.size:
        return False
    return not cv2.countNonZero(cv2.erode(out_of_range, _DEFECT_KERNEL, borderValue=(0,)))


def scale_to_full_range(rgb: NDArray[Any], bits: int) -> NDArray[Any]:
    """Scale a uint16 frame so that `bits` bits span 0 to 65535. Larger values saturate."""
    return rgb if bits == 16 else cv2.addWeighted(rgb, 65535 / (2**bits - 1), rgb, 0, 0)


def to_8_bit(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale uint16 pixels to uint8. uint8 pixels are returned unchanged."""
    return pixels if pixels.dtype == np.uint8 else cv2.convertScaleAbs(pixels, alpha=1 / 257)


class BitDepthScaler:
    """Scales one camera's frames to full range. If `bits` is 0, the depth is the maximum detected so far.

    The detected depth never decreases, so a scene that darkens is not brightened again.
    """

    def __init__(self, topic: str, bits: int) -> None:
        validate_bit_depth(bits)
        self.topic = topic
        self.bits = bits
        self._is_fixed = bits != 0

    def set_minimum_bits(self, min_bits: int) -> None:
        """Raise the camera's bit depth to at least `min_bits`."""
        if min_bits > self.bits:
            if self.bits or min_bits < 16:
                log.info("%s: taking its 16-bit frames to hold %d bits; `bits` overrides this", self.topic, min_bits)
            self.bits = min_bits

    def to_full_range(self, rgb: NDArray[Any]) -> NDArray[Any]:
        """Scale a uint16 frame so that its significant bits span 0 to 65535. A uint8 frame is returned unchanged."""
        if rgb.dtype == np.uint8:
            return rgb
        if not self._is_fixed and self.bits < 16:
            self.set_minimum_bits(infer_bit_depth(rgb, self.bits))
        return scale_to_full_range(rgb, self.bits)
