"""Transfers EXIF, XMP, IPTC, ICC profiles and comments between image formats."""

import io
import re
import struct
import zlib
from datetime import datetime
from typing import Any

from PIL import Image, PngImagePlugin, TiffTags
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

# The keys are exif, icc_profile, xmp, iptc and comment, and `_TEXT_KEY_PREFIX` plus the keyword of any other PNG text.
ImageMetadata = dict[str, bytes]

EXIF_PREFIX = b"Exif\0\0"
_TEXT_KEY_PREFIX = "text:"
_IPTC_RESOURCE_ID = 0x0404  # JPEG and PNG store IPTC as this Photoshop image resource.
_PHOTOSHOP_PREFIX = b"Photoshop 3.0\0"
_PNG_IPTC_KEYWORD = "Raw profile type iptc"
_JPEG_APP13 = b"\xff\xed"
_MAX_JPEG_SEGMENT_SIZE = 65533
_IFD_ENTRY_SIZE = 12
# TIFF tags that describe how the pixels are stored, and the three that have their own `ImageMetadata` key.
_STORAGE_TAGS = {
    *range(254, 267), 273, 277, 278, 279, 280, 281, 284, *range(317, 348), *range(512, 533),
    Base.XMLPacket, Base.IPTCNAA, Base.InterColorProfile,
}  # fmt: skip


def extract_metadata(image: Image.Image) -> ImageMetadata:
    """Return the metadata that still applies after the image is rotated upright and restored."""
    metadata = {key: image.info[key] for key in ("exif", "icc_profile", "xmp", "comment") if image.info.get(key)}
    exif = image.getexif()
    is_rotated = exif.get(Base.Orientation, 1) != 1
    if is_rotated or (exif and "exif" not in metadata):  # Otherwise the bytes are kept unchanged.
        metadata["exif"] = serialize_exif(exif, Orientation=None)
    if "exif" in metadata:
        metadata["exif"] = _remove_thumbnail(metadata["exif"])
    if "xmp" in metadata and (is_rotated or image.format == "HEIF"):
        metadata["xmp"] = reset_xmp_orientation(metadata["xmp"])
    if image.mode == "LAB":
        metadata.pop("icc_profile", None)
    if iptc := _extract_iptc(image):
        metadata["iptc"] = iptc
    if image.format == "PNG":
        for key, text in image.info.items():
            if isinstance(text, str) and not str(key).startswith(("Raw profile", "XML:")):
                metadata.pop(str(key), None)
                metadata["comment" if str(key).lower() == "comment" else f"{_TEXT_KEY_PREFIX}{key}"] = text.encode()
    return metadata


def reset_xmp_orientation(xmp: bytes) -> bytes:
    """Return `xmp` with its orientation set to upright."""
    return re.sub(rb'(tiff:Orientation(?:="|>))\d', rb"\g<1>1", xmp)


def get_interop_index(image: Image.Image) -> str | None:
    """Return the EXIF interoperability index, which is R98 for sRGB and R03 for Adobe RGB."""
    exif = image.getexif()
    return exif.get_ifd(IFD.Interop).get(Base.InteropIndex) if IFD.Interop in exif.get_ifd(IFD.Exif) else None


def read_iptc_tag(directory: ImageFileDirectory_v2) -> bytes:
    """Return the IPTC data in a TIFF directory, or no bytes if it has none."""
    if Base.IPTCNAA not in directory:
        return b""
    directory.tagtype[Base.IPTCNAA] = TiffTags.UNDEFINED  # Photoshop declares these bytes as 32-bit integers.
    return directory[Base.IPTCNAA]


def _extract_iptc(image: Any) -> bytes:
    if image.format == "TIFF" and Base.IPTCNAA in image.tag_v2:
        return read_iptc_tag(image.tag_v2)
    if profile := re.fullmatch(
        r"\s*\w+\s+\d+\s((?:\s*[0-9a-fA-F]{2})+)\s*", str(image.info.get(_PNG_IPTC_KEYWORD, ""))
    ):
        data = bytes.fromhex(profile[1])
        resource = re.search(rb"8BIM\x04\x04\0\0(....)", data, re.DOTALL)
        return data[resource.end() :][: int.from_bytes(resource[1], "big")] if resource else data
    return image.info.get("photoshop", {}).get(_IPTC_RESOURCE_ID, b"")


def _build_iptc_resource(iptc: bytes) -> bytes:
    return struct.pack(">4sHHI", b"8BIM", _IPTC_RESOURCE_ID, 0, len(iptc)) + iptc + bytes(len(iptc) % 2)


def _remove_thumbnail(exif: bytes) -> bytes:
    """Unlink the thumbnail, which shows the unrestored image. Nothing moves, because maker notes use fixed offsets."""
    tiff = exif.removeprefix(EXIF_PREFIX)
    byte_order: Any = "little" if tiff.startswith(b"II") else "big"
    ifd_offset = int.from_bytes(tiff[4:8], byte_order)
    entry_count = int.from_bytes(tiff[ifd_offset : ifd_offset + 2], byte_order)
    link_start = len(exif) - len(tiff) + ifd_offset + 2 + _IFD_ENTRY_SIZE * entry_count
    link_end = link_start + 4
    return exif[:link_start] + bytes(len(exif[link_start:link_end])) + exif[link_end:]


def serialize_exif(exif: Image.Exif, **tags: Any) -> bytes:
    """Serialise `exif` with its storage tags replaced by `tags`. A tag whose value is None is removed."""
    result = Image.Exif()
    result.endian = "<"
    for tag in exif:
        if tag not in _STORAGE_TAGS:
            result[tag] = dict(exif.get_ifd(tag)) if tag in (IFD.Exif, IFD.GPSInfo) else exif[tag]
    if IFD.Interop in result.get(IFD.Exif, ()):
        result[IFD.Exif][IFD.Interop] = exif.get_ifd(IFD.Interop)
    for name, value in tags.items():
        if value is None:
            result.pop(Base[name], None)
        else:
            result[Base[name]] = value
    return result.tobytes()


def build_frame_exif(
    capture_time: datetime | None, description: str, position: tuple[float, float] | None
) -> ImageMetadata:
    """Return EXIF for a frame of a recording. `position` is the latitude and longitude in degrees."""
    exif = Image.Exif()
    exif[Base.ImageDescription] = description
    if capture_time:
        date_time = f"{capture_time:%Y:%m:%d %H:%M:%S}"
        offset = f"{capture_time:%z}"
        exif[Base.DateTime] = date_time
        exif[IFD.Exif] = {
            Base.DateTimeOriginal: date_time,
            Base.SubsecTimeOriginal: f"{capture_time.microsecond // 1000:03}",
            Base.OffsetTimeOriginal: f"{offset[:3]}:{offset[3:5]}",
        }
    if position:
        latitude, longitude = position
        exif[IFD.GPSInfo] = {
            GPS.GPSLatitudeRef: "S" if latitude < 0 else "N",
            GPS.GPSLatitude: _to_degrees_minutes_seconds(abs(latitude)),
            GPS.GPSLongitudeRef: "W" if longitude < 0 else "E",
            GPS.GPSLongitude: _to_degrees_minutes_seconds(abs(longitude)),
        }
    return {"exif": exif.tobytes()}


def _to_degrees_minutes_seconds(degrees: float) -> tuple[float, float, float]:
    return degrees // 1, degrees * 60 % 60 // 1, degrees * 3600 % 60


def build_tiff_header(metadata: ImageMetadata, **storage: Any) -> bytes:
    """Return a TIFF header: an EXIF block with the `storage` tags that describe the pixel data after it."""
    exif = Image.Exif()
    exif.load(metadata.get("exif", b""))
    header = serialize_exif(
        exif,
        InterColorProfile=metadata.get("icc_profile"),
        XMLPacket=metadata.get("xmp"),
        IPTCNAA=metadata.get("iptc"),
        **storage,
    )
    return header.removeprefix(EXIF_PREFIX)


def build_png_chunks(metadata: ImageMetadata) -> bytes:
    """Return the metadata as PNG chunks, for insertion after IHDR."""
    stream = io.BytesIO()
    if "icc_profile" in metadata:
        PngImagePlugin.putchunk(stream, b"iCCP", b"ICC\0\0" + zlib.compress(metadata["icc_profile"]))
    if "exif" in metadata:
        PngImagePlugin.putchunk(stream, b"eXIf", metadata["exif"].removeprefix(EXIF_PREFIX))
    if "iptc" in metadata:  # As ExifTool and ImageMagick write it.
        resource = _build_iptc_resource(metadata["iptc"])
        PngImagePlugin.putchunk(
            stream, b"tEXt", f"{_PNG_IPTC_KEYWORD}\0\niptc\n{len(resource):8}\n{resource.hex()}\n".encode()
        )
    for key, text in metadata.items():
        name = {"xmp": "XML:com.adobe.xmp", "comment": "Comment"}.get(key, key.partition(_TEXT_KEY_PREFIX)[2])
        if name:
            PngImagePlugin.putchunk(stream, b"iTXt", name.encode("latin-1") + bytes(5) + text)
    return stream.getvalue()


def build_save_options(metadata: ImageMetadata, image_format: str) -> dict[str, bytes]:
    """Return the metadata as keyword arguments of Pillow's `save`."""
    options: ImageMetadata = {key: metadata[key] for key in ("icc_profile", "xmp") if key in metadata}
    if "exif" in metadata:
        options["exif"] = EXIF_PREFIX + metadata["exif"].removeprefix(EXIF_PREFIX)
    if image_format == "JPEG" and "comment" in metadata:
        options["comment"] = metadata["comment"]
    if image_format == "JPEG" and "iptc" in metadata:
        segment = _PHOTOSHOP_PREFIX + _build_iptc_resource(metadata["iptc"])
        if len(segment) > _MAX_JPEG_SEGMENT_SIZE:
            raise ValueError(f"the IPTC data has {len(segment)} bytes, and JPEG allows {_MAX_JPEG_SEGMENT_SIZE}")
        options["extra"] = struct.pack(">2sH", _JPEG_APP13, len(segment) + 2) + segment
    return options
