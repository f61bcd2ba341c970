"""Encodes pixels and metadata as the bytes of a photo file."""

import io
from typing import Any

import cv2
from numpy.typing import NDArray
from PIL import Image

from . import heif, image_metadata, jpeg
from .bit_depth import to_8_bit
from .image_metadata import ImageMetadata

_JPEG_OPTIONS = [
    cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
]  # fmt: skip
_WEBP_OPTIONS: dict[str, Any] = {"lossless": True, "exact": True, "quality": 0, "method": 0}
_PNG_HEADER_SIZE = 33  # The signature and the IHDR chunk.
# By channel count. OpenCV cannot write grey with alpha, so that becomes BGRA.
_OPENCV_CHANNEL_ORDERS = {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}
_TIFF_UNCOMPRESSED = 1
_TIFF_BLACK_IS_ZERO = 1
_TIFF_RGB = 2
_TIFF_UNASSOCIATED_ALPHA = 2


def encode_image(pixels: NDArray[Any], image_format: str, metadata: ImageMetadata) -> bytes:
    """Encode an image in memory, because Pillow does not report a file write that a full disk truncates.

    Args:
        pixels: HxWxC uint8 or uint16, with the channels L, LA, RGB or RGBA.
        image_format: A Pillow format name.
        metadata: Written as far as the format supports it.
    """
    if encode := {"JPEG": _encode_jpeg, "PNG": _encode_png, "TIFF": _encode_tiff}.get(image_format):
        return encode(pixels, metadata)
    stream = io.BytesIO()
    options = image_metadata.build_save_options(metadata, image_format)
    if image_format == "HEIF":
        heif.write_heif(stream, pixels, **options)
    else:
        image = Image.fromarray(to_8_bit(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
        image.save(stream, image_format, **(_WEBP_OPTIONS if image_format == "WEBP" else {}), **options)
    return stream.getvalue()


def _encode_tiff(pixels: NDArray[Any], metadata: ImageMetadata) -> bytes:
    """Write a header and one strip directly, because Pillow cannot write 16-bit colour and OpenCV cannot write EXIF."""
    height, width, channel_count = pixels.shape
    strip = pixels.astype(pixels.dtype.newbyteorder("<"), copy=False).tobytes()
    header = image_metadata.build_tiff_header(
        metadata,
        ImageWidth=width,
        ImageLength=height,
        BitsPerSample=(8 * pixels.itemsize,) * channel_count,
        Compression=_TIFF_UNCOMPRESSED,
        PhotometricInterpretation=_TIFF_RGB if channel_count > 2 else _TIFF_BLACK_IS_ZERO,
        SamplesPerPixel=channel_count,
        RowsPerStrip=height,
        StripOffsets=0,  # Pillow adds the header's size.
        StripByteCounts=len(strip),
        ExtraSamples=_TIFF_UNASSOCIATED_ALPHA if channel_count in (2, 4) else None,
    )
    return header + strip


def _encode_png(pixels: NDArray[Any], metadata: ImageMetadata) -> bytes:
    """Use OpenCV, which writes 16 bits and is several times as fast as Pillow, and insert the metadata chunks."""
    data = cv2.imencode(".png", pixels[..., _OPENCV_CHANNEL_ORDERS[pixels.shape[2]]])[1].tobytes()
    return data[:_PNG_HEADER_SIZE] + image_metadata.build_png_chunks(metadata) + data[_PNG_HEADER_SIZE:]


def _encode_jpeg(pixels: NDArray[Any], metadata: ImageMetadata) -> bytes:
    """Join Pillow's metadata segments to image data from OpenCV, which releases the GIL while it encodes."""
    stream = io.BytesIO()
    Image.new("L", (1, 1)).save(stream, "JPEG", **image_metadata.build_save_options(metadata, "JPEG"))
    header = stream.getvalue()
    pixels = to_8_bit(pixels)
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.shape[2:] == (3,) else pixels
    data = cv2.imencode(".jpg", bgr, _JPEG_OPTIONS)[1].tobytes()
    # The quantisation tables are the first segment after the metadata.
    return header[: jpeg.find_segment(header, jpeg.DQT)] + data[jpeg.find_segment(data, jpeg.DQT) :]
