"""Extracts EXIF, XMP and IPTC from camera RAW files, without the tags that describe the sensor data."""

import re
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

from .image_metadata import ImageMetadata, read_iptc_tag, reset_xmp_orientation
from .tiff_pages import iter_directories

_TIFF_MAGIC = {b"II": b"II*\0", b"MM": b"MM\0*"}
_EMBEDDED_TIFF_HEADER = re.compile(rb"II\*\0\x08\0\0\0|MM\0\*\0\0\0\x08")
_NON_TIFF_MAGICS = b"IIU\0", b"II\x1a\0"  # RW2 and CRW.
_CR3_BRAND = b"ftypcrx "  # Follows the 4-byte size of the first box.
_MAX_HEADER_SIZE = 1 << 20
_XMP_START = b"<x:xmpmeta"
_XMP_END = b"</x:xmpmeta>"
_SRGB_COLOR_SPACE = 1

_IMAGE_TAGS = (
    Base.Make, Base.Model, Base.ImageDescription, Base.Software, Base.DateTime, Base.Artist, Base.Copyright,
)  # fmt: skip
# TIFF/EP files have these in the first directory, and EXIF has them in its own.
_CAPTURE_TAGS = (
    Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.DateTimeOriginal, Base.FocalLength, Base.Flash,
)  # fmt: skip
# A maker note contains offsets into the RAW file, and may exceed the 64 kB that JPEG allows for EXIF.
_EXCLUDED_EXIF_TAGS = {Base.MakerNote, Base.CFAPattern, Base.ExifImageWidth, Base.ExifImageHeight, IFD.Interop}


def extract_raw_metadata(data: bytes) -> ImageMetadata:
    """Return the metadata of a RAW file, for its developed, upright image. CRW and X3F files have no EXIF."""
    metadata: ImageMetadata = {}
    if data.startswith(_CR3_BRAND, 4):
        image_tags, exif_tags, gps_tags = (_read_cr3_box(data, name) for name in (b"CMT1", b"CMT2", b"CMT4"))
    else:
        tiff = _find_tiff(data)
        source = _load_tiff(tiff)
        image_tags = {tag: source[tag] for tag in (*_IMAGE_TAGS, *_CAPTURE_TAGS) if tag in source}
        exif_tags = source.get_ifd(IFD.Exif)
        gps_tags = source.get_ifd(IFD.GPSInfo)
        if Base.IPTCNAA in source:
            _, first_directory = next(iter_directories(tiff))
            metadata["iptc"] = read_iptc_tag(first_directory)

    if image_tags or exif_tags or gps_tags:
        exif = Image.Exif()
        exif.update({tag: image_tags[tag] for tag in _IMAGE_TAGS if tag in image_tags})
        exif[IFD.Exif] = {
            **{tag: image_tags[tag] for tag in _CAPTURE_TAGS if tag in image_tags},
            **{tag: value for tag, value in exif_tags.items() if tag not in _EXCLUDED_EXIF_TAGS},
            Base.ColorSpace: _SRGB_COLOR_SPACE,
        }
        if gps_tags:
            exif[IFD.GPSInfo] = gps_tags
        metadata["exif"] = exif.tobytes()
    xmp_start = data.find(_XMP_START)
    xmp_end = data.find(_XMP_END, xmp_start)
    if 0 <= xmp_start < xmp_end:
        metadata["xmp"] = reset_xmp_orientation(data[xmp_start:xmp_end] + _XMP_END)
    return metadata


def _find_tiff(data: bytes) -> bytes:
    """Return the TIFF structure that holds the EXIF, or no bytes if there is none."""
    if data[:2] in _TIFF_MAGIC and not data.startswith(_NON_TIFF_MAGICS):
        return _TIFF_MAGIC[data[:2]] + data[4:]  # ORF differs from TIFF only in its magic number.
    header = _EMBEDDED_TIFF_HEADER.search(data, 0, _MAX_HEADER_SIZE)  # RAF and RW2 have it in their preview JPEG.
    return data[header.start() :] if header else b""


def _read_cr3_box(data: bytes, name: bytes) -> dict[int, Any]:
    """Return the tags in one of CR3's metadata boxes, each of which is a TIFF structure with one directory."""
    offset = data.find(name, 0, _MAX_HEADER_SIZE)
    return dict(_load_tiff(data[offset + len(name) : _MAX_HEADER_SIZE])) if offset >= 0 else {}


def _load_tiff(data: bytes) -> Image.Exif:
    exif = Image.Exif()
    exif.load(data)
    return exif
