"""Finds the full-resolution image and the transparency mask among the directories (IFDs) of a TIFF file."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

_REDUCED_RESOLUTION_FLAG = 1  # Bits of NewSubfileType.
_MASK_FLAG = 4
_OLD_REDUCED_RESOLUTION_TYPE = 2  # A value of the deprecated SubfileType.
_BIGTIFF_MAGICS = b"II+\0", b"MM\0+"


class TiffPages(NamedTuple):
    """The full-resolution directories of a file. Overviews and thumbnails are omitted."""

    image_offsets: list[int]  # File offsets.
    mask_indices: list[int]  # Indices among all directories.


def _get_header_size(data: bytes) -> int:
    return 16 if data.startswith(_BIGTIFF_MAGICS) else 8


def iter_directories(data: bytes) -> Iterator[tuple[int, ImageFileDirectory_v2]]:
    """Yield the offset and the tags of each top-level directory. The tags are valid until the next iteration."""
    stream = io.BytesIO(data)
    directory = ImageFileDirectory_v2(stream.read(_get_header_size(data)))
    visited_offsets = set()
    while 0 < directory.next < len(data) and directory.next not in visited_offsets:
        offset = stream.seek(directory.next)
        visited_offsets.add(offset)
        directory.load(stream)
        yield offset, directory


def list_pages(data: bytes) -> TiffPages:
    """Classify the directories of a TIFF file."""
    pages = TiffPages([], [])
    for index, (offset, directory) in enumerate(iter_directories(data)):
        flags = directory.get(Base.NewSubfileType, 0)
        if flags & _REDUCED_RESOLUTION_FLAG or directory.get(Base.SubfileType) == _OLD_REDUCED_RESOLUTION_TYPE:
            continue
        if flags & _MASK_FLAG:
            pages.mask_indices.append(index)
        else:
            pages.image_offsets.append(offset)
    return pages


def select_page(data: bytes, offset: int) -> bytes:
    """Return the file with the directory at `offset` as its first, which is the one that decoders read."""
    field_size = _get_header_size(data) // 2  # The offset is the second half of the header.
    field = offset.to_bytes(field_size, "little" if data.startswith(b"II") else "big")
    return data if data.startswith(field, field_size) else data[:field_size] + field + data[2 * field_size :]


def decode_mask(data: bytes, index: int) -> NDArray[Any]:
    """Decode a transparency mask, as GDAL writes for JPEG-compressed mosaics. The result is true where opaque."""
    import imagecodecs

    return np.asarray(imagecodecs.tiff_decode(data, index), bool)
