"""Reads a set of photos at full range, with one bit depth for all 16-bit photos of one size."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...utils.errors import PhysMambaError
from ...utils.sampling import sample_uniformly
from . import image_io
from .bit_depth import scale_to_full_range, validate_bit_depth

log = logging.getLogger(__name__)

_MAX_SAMPLE_COUNT = 32

_Layout = tuple[tuple[int, ...], bool]  # The sorted shape, which a rotation leaves unchanged, and whether it is grey.


def _get_layout(photo: image_io.Photo) -> _Layout:
    return tuple(sorted(photo.rgb.shape)), photo.is_grayscale


class PhotoReader:
    """Reads any of `paths`, from any thread. `bits` is the bit depth of 16-bit PNG and TIFF files; 0 detects it.

    Detection samples `paths`, so that a dark photo is scaled by the same factor as the bright ones of its camera.
    """

    def __init__(self, paths: Sequence[Path], bits: int) -> None:
        validate_bit_depth(bits)
        self._paths = [path for path in paths if image_io.IMAGE_FORMATS.get(path.suffix.lower()) in ("PNG", "TIFF")]
        self._bits = bits
        self._sampled_bits: dict[_Layout, int] | None = None
        self._logged_bits = {16}
        self._lock = threading.Lock()

    def read_photo(self, path: Path) -> image_io.Photo:
        """As `image_io.read_photo`, with 16-bit samples scaled to span 0 to 65535."""
        photo = image_io.read_photo(path)
        if photo.may_use_fewer_bits:
            photo.rgb = scale_to_full_range(photo.rgb, self._bits or self._detect_bit_depth(photo, path))
        return photo

    def _detect_bit_depth(self, photo: image_io.Photo, path: Path) -> int:
        bits = image_io.detect_bit_depth(photo)
        if bits == 16:
            return bits
        with self._lock:
            if self._sampled_bits is None:
                self._sampled_bits = self._sample_bit_depths() if len(self._paths) > 1 else {}
            bits = max(bits, self._sampled_bits.get(_get_layout(photo), 0))
            if bits not in self._logged_bits:
                self._logged_bits.add(bits)
                log.info("%s: detected %d-bit samples in a 16-bit file; --bits overrides this", path, bits)
        return bits

    def _sample_bit_depths(self) -> dict[_Layout, int]:
        bit_depths: dict[_Layout, int] = {}
        for path in sample_uniformly(self._paths, _MAX_SAMPLE_COUNT, Path, len(self._paths)):
            with suppress(PhysMambaError):  # A damaged file is reported when it is restored.
                photo = image_io.read_photo(path)
                if photo.may_use_fewer_bits:
                    layout = _get_layout(photo)
                    bit_depths[layout] = max(bit_depths.get(layout, 0), image_io.detect_bit_depth(photo))
        return bit_depths
