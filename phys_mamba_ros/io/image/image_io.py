"""Reads and writes photo files, with their bit depth, alpha and metadata."""

import io
import logging
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base

from ...utils.defaults import MAX_PHOTO_SIZE, validate_frame_size
from ...utils.errors import PhysMambaError, format_error
from ...utils.files import list_visible_files, write_bytes_atomically
from . import camera_raw, heif, icc, image_metadata, jpeg, raw_metadata, tiff_pages
from .bit_depth import infer_bit_depth, scale_to_full_range, to_8_bit
from .image_encoding import encode_image
from .image_metadata import ImageMetadata

log = logging.getLogger(__name__)

IMAGE_FORMATS = {
    ".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP", ".bmp": "BMP",
    ".heic": "HEIF", ".heif": "HEIF", ".hif": "HEIF",
}  # fmt: skip
# For each EXIF orientation: the anticlockwise quarter turns that make the image upright, and whether to mirror first.
_ORIENTATION_TRANSFORMS = {
    2: (0, True), 3: (2, False), 4: (2, True), 5: (1, True), 6: (3, False), 7: (3, True), 8: (1, False),
}  # fmt: skip
_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_SEPARATE_PLANES = 2
_ADOBE_RGB_INDEX = b"R03\0"
_SRGB_INDEX = b"R98\0"

Pixels = NDArray[Any]


@dataclass
class Photo:
    """An upright image with its metadata.

    Attributes:
        rgb: HxWx3 uint8 or uint16.
        alpha: HxW, with the dtype of `rgb`, or None.
        is_grayscale: Whether the image is written as one channel.
        metadata: EXIF, XMP, IPTC, the ICC profile and comments.
        may_use_fewer_bits: Whether it was read from a 16-bit PNG or TIFF, of which a camera may use only the low bits.
    """

    rgb: Pixels
    alpha: Pixels | None = None
    is_grayscale: bool = False
    metadata: ImageMetadata = field(default_factory=dict)
    may_use_fewer_bits: bool = False


def is_camera_raw(path: Path) -> bool:
    """Return whether `path` has the extension of a camera RAW format."""
    return path.suffix.lower() in camera_raw.RAW_SUFFIXES


def is_photo(path: Path) -> bool:
    """Return whether `path` has an extension that `read_photo` accepts."""
    return path.suffix.lower() in IMAGE_FORMATS or is_camera_raw(path)


def find_images(directory: Path) -> list[Path]:
    """Return the photos in a directory tree in natural order, without camera RAW, hidden and system files."""
    return [path for path in list_visible_files(directory) if path.suffix.lower() in IMAGE_FORMATS]


def read_image_header(data: bytes, limit: tuple[int, str]) -> Image.Image:
    """Open an encoded image without decoding its pixels.

    Raises:
        PhysMambaError: The format is unknown, the size exceeds `limit`, or a JPEG is truncated.
    """
    formats = set(IMAGE_FORMATS.values()) - {"HEIF"}
    if data[4:8] == b"ftyp":
        formats = {heif.load_pillow_heif().HeifImageFile.format}
    stream = io.BytesIO(data)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The size is validated below, against our own limit.
            image = Image.open(stream, formats=list(formats))
    except Image.DecompressionBombError as error:
        raise PhysMambaError(f"the image is far past the limit of {limit[1]}") from error
    except (OSError, ValueError) as error:
        raise PhysMambaError("not a readable JPEG, PNG, TIFF, WebP, BMP or HEIC image") from error
    validate_frame_size(*image.size, limit)
    # Decoders would fill the missing rows with grey. Pillow has read up to the start of the scan.
    if image.format in ("JPEG", "MPO") and data.find(jpeg.EOI.to_bytes(2, "big"), stream.tell()) < 0:
        raise PhysMambaError("the JPEG data is cut short")
    return image


def read_photo(path: Path) -> Photo:
    """Read a camera RAW file or a photo in any of `IMAGE_FORMATS`, as upright sRGB.

    Raises:
        PhysMambaError: The file cannot be read. The message names the file and the cause.

    Example:
        photo = read_photo(Path("reef.tif"))
        write_photo(Path("restored.tif"), dataclasses.replace(photo, rgb=restorer.restore(photo.rgb)))
    """
    try:
        decode = _decode_raw_photo if is_camera_raw(path) else decode_photo
        return decode(path.read_bytes(), path)
    except Exception as error:  # Image decoders raise many exception types for a damaged file.
        raise PhysMambaError(f"{path}: {getattr(error, 'strerror', None) or format_error(error)}") from error


def read_rgb(path: Path) -> NDArray[np.uint8]:
    """Read a photo as HxWx3 uint8 RGB. The bit depth of a 16-bit file is detected from this file alone."""
    photo = read_photo(path)
    return to_8_bit(scale_to_full_range(photo.rgb, detect_bit_depth(photo)) if photo.may_use_fewer_bits else photo.rgb)


def detect_bit_depth(photo: Photo) -> int:
    """Return the significant bits of a 16-bit photo. An ICC profile defines white as 65535, even in a dark photo."""
    if "icc_profile" in photo.metadata:
        return 16
    return infer_bit_depth(photo.rgb if photo.alpha is None else photo.rgb * (photo.alpha[..., None] > 0))


def resize_image(pixels: Pixels, height: int, width: int) -> Pixels:
    """Resize with area interpolation, which every metric and figure uses."""
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


def resize_square(pixels: Pixels, side: int) -> Pixels:
    """Resize to `side` x `side`, regardless of the aspect ratio."""
    return resize_image(pixels, side, side)


def resize_longest_side(pixels: Pixels, max_side: int) -> Pixels:
    """Downscale, keeping the aspect ratio, so that the longer side is at most `max_side`."""
    return _downscale_image(pixels, max_side / max(pixels.shape[:2]))


def resize_shortest_side(pixels: Pixels, max_side: int) -> Pixels:
    """Downscale, keeping the aspect ratio, so that the shorter side is at most `max_side`."""
    return _downscale_image(pixels, max_side / min(pixels.shape[:2]))


def _downscale_image(pixels: Pixels, scale: float) -> Pixels:
    """Return a new array, which is never larger than `pixels` and never empty."""
    height, width = pixels.shape[:2]
    scale = min(scale, 1)
    return cv2.resize(pixels, None, fx=max(scale, 1 / width), fy=max(scale, 1 / height), interpolation=cv2.INTER_AREA)


def stack_horizontally(panels: list[Pixels]) -> Pixels:
    """Concatenate images of equal height from left to right. A single image is not copied."""
    return np.hstack(panels) if len(panels) > 1 else panels[0]


def _decode_raw_photo(data: bytes, path: Path) -> Photo:
    rgb = camera_raw.develop_raw(data, path.suffix)
    metadata = raw_metadata.extract_raw_metadata(data)
    if "exif" not in metadata:
        log.warning("%s: no EXIF was found; convert it to DNG to keep the capture time and lens data", path)
    return Photo(rgb, metadata=metadata | {"icc_profile": icc.create_profile("srgb")})


def decode_photo(data: bytes, path: Path) -> Photo:
    """Decode the contents of a file in any of `IMAGE_FORMATS`. `path` is used only in warnings."""
    image = read_image_header(data, MAX_PHOTO_SIZE)
    is_opaque = None
    if image.format == "TIFF":
        pages = tiff_pages.list_pages(data)
        page_count = len(pages.image_offsets)
        if pages.mask_indices:
            is_opaque = tiff_pages.decode_mask(data, pages.mask_indices[0])
        if page_count:
            data = tiff_pages.select_page(data, pages.image_offsets[0])
            image = read_image_header(data, MAX_PHOTO_SIZE)
        elif Base.SubIFDs in image.getexif():
            raise PhysMambaError("its main image is only a preview; if it is a camera RAW file, name it .dng or .nef")
    else:
        # The other frames of an MPO are previews. A HEIC has a primary image, and the others may be its tiles.
        page_count = 1 if image.format in ("MPO", "HEIF") else getattr(image, "n_frames", 1)
    if page_count > 1:
        raise PhysMambaError("it holds several pages or frames; save each as a file of its own")

    orientation = image.getexif().get(Base.Orientation, 1)
    metadata = image_metadata.extract_metadata(image)
    is_grayscale = Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")
    bits = _get_bits_per_sample(image, data)
    pixels: Pixels
    if image.format == "HEIF" and image.info["bit_depth"] > 8:
        pixels = heif.read_16_bit(data)
    elif bits > 8:
        pixels = _decode_16_bit(image, data, is_grayscale)
    elif (image.format, image.mode) == ("JPEG", "RGB"):
        pixels = jpeg.decode_jpeg(data)
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        pixels = np.array(image if image.mode == mode else image.convert(mode))
    alpha = pixels[..., 3] if pixels.shape[2] == 4 else None
    photo = Photo(pixels[..., :3], alpha, is_grayscale, metadata, may_use_fewer_bits=bits == 16)
    _convert_to_srgb(photo, image, path)
    if image.format != "TIFF":  # Both TIFF decoders apply the orientation themselves.
        photo.rgb = _apply_orientation(photo.rgb, orientation)
        photo.alpha = None if alpha is None else _apply_orientation(alpha, orientation)
    elif is_opaque is not None and alpha is None:
        photo.alpha = _apply_orientation(is_opaque, orientation).astype(pixels.dtype) * np.iinfo(pixels.dtype).max
    photo.rgb = np.ascontiguousarray(photo.rgb)
    return photo


def _apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    quarter_turns, is_mirrored = _ORIENTATION_TRANSFORMS.get(orientation, (0, False))
    return np.rot90(pixels[:, ::-1] if is_mirrored else pixels, quarter_turns)


def _convert_to_srgb(photo: Photo, image: Image.Image, path: Path) -> None:
    """Convert `photo`, which was decoded from `image`, to sRGB in place, and update its metadata."""
    metadata = photo.metadata
    profile = metadata.get("icc_profile")
    # A camera that is set to Adobe RGB embeds no profile. Its EXIF has this interoperability index instead.
    if _ADOBE_RGB_INDEX in metadata.get("exif", b"") and image_metadata.get_interop_index(image) == "R03":
        profile = profile or icc.create_profile("adobergb")
        metadata["exif"] = metadata["exif"].replace(_ADOBE_RGB_INDEX, _SRGB_INDEX, 1)
    if not profile:
        return
    pixels = photo.rgb[..., :1] if photo.is_grayscale else photo.rgb
    if image.mode == "CMYK":
        pixels = np.asarray(image)
    try:
        if not heif.is_hdr(image.info):  # Tone mapping has already converted the primaries.
            if icc.is_srgb(profile, pixels.shape[2]):
                return
            photo.rgb = icc.convert_to_srgb(pixels, profile)
            photo.may_use_fewer_bits = False
    except ValueError as error:
        log.warning("%s: ignoring the ICC profile, because %s; the colours are read as sRGB", path, error)
    if photo.is_grayscale:
        photo.rgb = np.repeat(photo.rgb[..., 1:2], 3, 2)
        metadata.pop("icc_profile", None)
    else:
        metadata["icc_profile"] = icc.create_profile("srgb")


def _get_bits_per_sample(image: Image.Image, data: bytes) -> int:
    if image.format == "PNG":
        return data[_PNG_BIT_DEPTH_OFFSET]
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(Base.BitsPerSample, 8)))
    return 8


def _decode_16_bit(image: Image.Image, data: bytes, is_grayscale: bool) -> Pixels:
    """Decode a PNG or TIFF as RGB or RGBA with OpenCV, because Pillow would reduce it to 8 bits."""
    is_planar = image.format == "TIFF" and image.getexif().get(Base.PlanarConfiguration) == _TIFF_SEPARATE_PLANES
    if is_planar and not is_grayscale:  # OpenCV would decode it incorrectly.
        raise PhysMambaError("its 16-bit colours are in separate planes; save it with interleaved pixels")
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise PhysMambaError("its samples are damaged or use an unsupported encoding")
    if pixels.dtype != np.uint16:
        raise PhysMambaError(f"its samples are {pixels.dtype}; expected 8- or 16-bit unsigned integers")
    if pixels.ndim == 2:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB)


def get_output_format(path: Path) -> str:
    """Return the Pillow format that the extension of `path` selects, or raise PhysMambaError."""
    if path.suffix.lower() not in IMAGE_FORMATS:
        raise PhysMambaError(f"{path}: the name must end in one of {', '.join(IMAGE_FORMATS)}")
    return IMAGE_FORMATS[path.suffix.lower()]


def encode_photo(path: Path, photo: Photo) -> bytes:
    """Return the bytes that `write_photo` writes to `path`."""
    image_format = get_output_format(path)
    pixels = photo.rgb[..., :1] if photo.is_grayscale else photo.rgb
    if photo.alpha is not None and image_format != "JPEG":
        pixels = np.dstack([photo.rgb if image_format in ("BMP", "HEIF") else pixels, photo.alpha])
    try:
        data = encode_image(pixels, image_format, photo.metadata)
    except (ValueError, RuntimeError) as error:
        raise PhysMambaError(f"{path}: {format_error(error)}; PNG and TIFF can hold it") from error
    if "iptc" in photo.metadata and image_format not in ("JPEG", "PNG", "TIFF"):
        log.warning("%s: this format cannot store IPTC captions; JPEG, PNG and TIFF keep them", path)
    return data


def write_photo(path: Path, photo: Photo) -> None:
    """Write a photo atomically, in the format that the extension of `path` selects.

    JPEG, WebP and BMP store 8 bits, and HEIC 10. JPEG stores no alpha.

    Raises:
        PhysMambaError: The extension is unknown, or the size or metadata exceeds the format's limits.
    """
    write_bytes_atomically(path, encode_photo(path, photo))
