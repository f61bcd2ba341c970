"""Converts between RGB and the pixel data of raw and compressed image messages."""

import gzip
import re
import struct
import zlib
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ...utils.defaults import MAX_VIDEO_SIZE, validate_frame_size
from ...utils.errors import PhysMambaError
from ..image import image_io, jpeg
from ..image.image_io import Pixels


class _EncodingLayout(NamedTuple):
    sample_size: int  # Bytes.
    channel_count: int  # Samples per pixel, in the first plane.
    conversion_code: int | None  # For cv2.cvtColor to RGB.
    size_factor: float = 1  # The size of all planes, relative to the first.
    size_alignment: tuple[int, int] = (1, 1)  # The chroma subsampling, which must divide the width and the height.


# OpenCV names a Bayer pattern by its second row, and ROS by its first.
_BAYER_CONVERSIONS = {
    "rggb": cv2.COLOR_BayerBG2RGB,
    "bggr": cv2.COLOR_BayerRG2RGB,
    "gbrg": cv2.COLOR_BayerGR2RGB,
    "grbg": cv2.COLOR_BayerGB2RGB,
}
# The channel count and conversion code of the encodings that have an 8-bit and a 16-bit variant.
_CHANNEL_LAYOUTS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    **{f"bayer_{pattern}": (1, code) for pattern, code in _BAYER_CONVERSIONS.items()},
}
_ENCODINGS = {
    **{
        f"{name}{8 * sample_size}": _EncodingLayout(sample_size, channel_count, conversion_code)
        for name, (channel_count, conversion_code) in _CHANNEL_LAYOUTS.items()
        for sample_size in (1, 2)
    },
    "uyvy": _EncodingLayout(1, 2, cv2.COLOR_YUV2RGB_UYVY, size_alignment=(2, 1)),
    "yuyv": _EncodingLayout(1, 2, cv2.COLOR_YUV2RGB_YUY2, size_alignment=(2, 1)),
    "nv12": _EncodingLayout(1, 1, cv2.COLOR_YUV2RGB_NV12, size_factor=1.5, size_alignment=(2, 2)),
    "nv21": _EncodingLayout(1, 1, cv2.COLOR_YUV2RGB_NV21, size_factor=1.5, size_alignment=(2, 2)),
    "nv24": _EncodingLayout(1, 1, cv2.COLOR_YUV2RGB, size_factor=3),
}
_ENCODING_ALIASES = {
    "yuv422": "uyvy",
    "yuv422_yuy2": "yuyv",
    "yuy2": "yuyv",
    "8uc1": "mono8",
    "8uc3": "bgr8",
    "8uc4": "bgra8",
    "16uc3": "bgr16",
    "16uc4": "bgra16",
}
_DEPTH_ENCODINGS = ("16uc1", "16sc1", "32fc1", "64fc1")
_MAX_PADDING_ROWS = 64  # Hardware aligns a buffer's height to at most this.
_MAX_PADDING_COLUMNS = 256
_MAX_PIXEL_SIZE = 8  # Bytes, for rgba16.
_ZSTD_HEADER = struct.Struct("<IIBII")  # height, width, is_bigendian, step, and the length of the encoding's name.
_AUTO_DETECT_GZIP_HEADER = 32  # A flag in zlib's wbits.
_JPEG_START = re.compile(rb"\xff\xd8\xff[\xc0\xc4\xdb\xdd\xe0-\xef\xfe]")  # SOI, and the first segment's marker.
_JPEG_FIRST_LENGTH_FIELD = slice(4, 6)
_JPEG_MARKER_PREFIX = b"\xff"


class NonCameraImageError(PhysMambaError):
    """A valid message whose content is not a supported camera image, such as depth."""


class RawImageFields(NamedTuple):
    """The fields of a sensor_msgs/Image after its header, in definition order."""

    height: int
    width: int
    encoding: str
    is_bigendian: int
    step: int
    data: NDArray[np.uint8]


class DecodedPixels(NamedTuple):
    rgb: Pixels  # HxWx3, uint8 or uint16.
    mono: bool
    codec: str | None = None


def decode_raw_pixels(raw: RawImageFields) -> DecodedPixels:
    """Convert the fields of an Image to RGB. For `rgb8`, the result is a view of `raw.data`.

    Raises:
        NonCameraImageError: If the encoding is depth or is not supported.
        PhysMambaError: If the size, step and data length are inconsistent.
    """
    encoding = _ENCODING_ALIASES.get(raw.encoding.lower(), raw.encoding.lower())
    if encoding in _DEPTH_ENCODINGS:
        raise NonCameraImageError(f"encoding {raw.encoding} is depth; expected a camera image")
    if _is_jpeg(raw.data):  # Some drivers publish a camera's MJPEG data with a raw encoding.
        return decode_compressed_pixels("jpeg", raw.data)._replace(codec=None)
    if encoding not in _ENCODINGS:
        raise NonCameraImageError(f"encoding {raw.encoding!r:.40} is not supported")
    validate_frame_size(raw.width, raw.height)
    layout = _ENCODINGS[encoding]
    if raw.width % layout.size_alignment[0] or raw.height % layout.size_alignment[1]:
        raise PhysMambaError(f"{encoding} cannot have the odd size {raw.width}x{raw.height}")
    pixel_size = layout.channel_count * layout.sample_size
    step = _resolve_step(raw, encoding, raw.width * pixel_size, layout.size_factor)
    dtype = np.dtype(f"{'>' if raw.is_bigendian else '<'}u{layout.sample_size}")
    shape = raw.height, raw.width, layout.channel_count
    pixels: Pixels = np.ndarray(shape, dtype, raw.data, strides=(step, pixel_size, layout.sample_size))
    if layout.size_factor > 1:
        offset = _find_chroma_offset(raw.data, step, raw.height, layout.size_factor)
        if encoding == "nv24":
            chroma = np.ndarray((raw.height, raw.width, 2), dtype, raw.data, offset, (2 * step, 2, 1))
            pixels = np.dstack([pixels, chroma])
        else:
            chroma = np.ndarray((raw.height // 2, raw.width, 1), dtype, raw.data, offset, (step, 1, 1))
            pixels = np.vstack([pixels, chroma])
    if layout.sample_size > 1:
        pixels = pixels.astype(np.uint16, copy=not pixels.flags.aligned)
    if layout.conversion_code is not None:
        pixels = cv2.cvtColor(pixels, layout.conversion_code)
    return DecodedPixels(pixels, mono=encoding.startswith("mono"))


def _is_jpeg(data: NDArray[np.uint8]) -> bool:
    """Return whether `data` starts with a JPEG segment that is followed by another marker."""
    prefix = data[: _JPEG_FIRST_LENGTH_FIELD.stop].tobytes()
    if not _JPEG_START.match(prefix):
        return False
    marker_offset = _JPEG_FIRST_LENGTH_FIELD.start + int.from_bytes(prefix[_JPEG_FIRST_LENGTH_FIELD], "big")
    return data[marker_offset : marker_offset + 1].tobytes() == _JPEG_MARKER_PREFIX


def _resolve_step(raw: RawImageFields, encoding: str, row_size: int, size_factor: float) -> int:
    """Return the row stride in bytes. Raise PhysMambaError unless it matches the data length."""
    row_count = round(raw.height * size_factor)
    data_size = len(raw.data)
    # Some drivers set step to 0, and some include the chroma planes in it.
    if data_size == row_size * row_count and raw.step in (0, row_size * size_factor):
        return row_size
    if raw.step < row_size:
        raise PhysMambaError(
            f"step is {raw.step} but a {encoding} row of {raw.width} pixels takes {row_size} bytes; "
            "check the publisher's encoding"
        )
    expected_size = raw.step * row_count
    padding_rows, remainder = divmod(data_size - expected_size, raw.step)
    matches_other_encoding = data_size % (raw.width * raw.height) == 0
    is_valid_padding = 0 < padding_rows < _MAX_PADDING_ROWS * size_factor and not (remainder or matches_other_encoding)
    if padding_rows and not is_valid_padding:
        raise PhysMambaError(
            f"data has {data_size} bytes but {encoding} at {raw.width}x{raw.height}, step {raw.step}, "
            f"takes {expected_size}"
        )
    return raw.step


def _find_chroma_offset(data: NDArray[np.uint8], step: int, height: int, size_factor: float) -> int:
    """Return the chroma plane's byte offset. Each plane is taken to be padded, unless the excess data is constant."""
    excess_data = data[round(step * height * size_factor) :]
    padded_height, remainder = divmod(len(data) / step, size_factor)
    if remainder or not excess_data.size or excess_data.min() == excess_data.max():
        return step * height
    return step * int(padded_height)


def decode_compressed_pixels(label: str, data: NDArray[np.uint8]) -> DecodedPixels:
    """Decode a CompressedImage's `data`. The codec is detected from it, since `label`, its `format`, is often wrong.

    Raises:
        NonCameraImageError: If the content is depth or has an unsupported format.
        PhysMambaError: If the data is corrupt.
    """
    lowercase_label = label.lower()
    if "depth" in lowercase_label or lowercase_label.startswith(_DEPTH_ENCODINGS):
        raise NonCameraImageError(f"format {label!r:.40} is depth; expected a camera image")
    if lowercase_label == "zstd":
        return decode_raw_pixels(_unpack_zstd_transport(data.tobytes()))._replace(codec="zstd")
    try:
        file_format = image_io.read_image_header(data.tobytes(), MAX_VIDEO_SIZE).format
    except PhysMambaError as error:
        if label and not re.search("jpe?g|png|tif|webp|bmp", lowercase_label):
            raise NonCameraImageError(f"format {label!r:.40} is not supported") from error
        raise
    codec = {"PNG": "png", "TIFF": "tiff"}.get(file_format or "", "jpeg")
    pixels = cv2.imdecode(data, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise PhysMambaError(f"the {codec.upper()} data is damaged")
    if pixels.dtype not in (np.uint8, np.uint16):
        raise NonCameraImageError(f"its {pixels.dtype} samples are measurements; expected uint8 or uint16")
    if pixels.ndim == 3:
        # These labels mean that the encoder received RGB and treated it as BGR.
        is_rgb = re.search(r"compressed rgb|^rgba?\d+; tiff compressed *$", lowercase_label)
        return DecodedPixels(pixels if is_rgb else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels), False, codec)
    # image_transport converts a mosaic to greyscale before JPEG compression, but keeps the Bayer label.
    bayer_match = re.match(f"bayer_({'|'.join(_BAYER_CONVERSIONS)})(?!.*compressed mono)", lowercase_label)
    conversion_code = _BAYER_CONVERSIONS[bayer_match[1]] if bayer_match else cv2.COLOR_GRAY2RGB
    return DecodedPixels(cv2.cvtColor(pixels, conversion_code), not bayer_match, codec)


def _unpack_zstd_transport(data: bytes) -> RawImageFields:
    """Parse a zstd_image_transport payload: an Image's fields, then its data, which is gzip despite the name."""
    try:
        height, width, is_bigendian, step, encoding_length = _ZSTD_HEADER.unpack_from(data)
        validate_frame_size(width, height)
        data_offset = _ZSTD_HEADER.size + encoding_length
        max_size = _MAX_PIXEL_SIZE * (width + _MAX_PADDING_COLUMNS) * (height + _MAX_PADDING_ROWS)
        decompressor = zlib.decompressobj(zlib.MAX_WBITS | _AUTO_DETECT_GZIP_HEADER)
        pixels = np.frombuffer(decompressor.decompress(data[data_offset:], max_size), np.uint8)
        if not decompressor.eof:
            raise zlib.error(f"the data is truncated, or exceeds {max_size} bytes")
        return RawImageFields(height, width, data[_ZSTD_HEADER.size : data_offset].decode(), is_bigendian, step, pixels)
    except (struct.error, zlib.error, UnicodeDecodeError) as error:
        raise PhysMambaError("the zstd data is damaged") from error


def encode_raw_pixels(rgb: Pixels, mono: bool) -> RawImageFields:
    """Return the fields of an Image in `rgb8`, or in `mono8` if `mono` is true."""
    pixels = np.ascontiguousarray(image_io.to_8_bit(cv2.extractChannel(rgb, 1) if mono else rgb))
    height, width = pixels.shape[:2]
    return RawImageFields(height, width, "mono8" if mono else "rgb8", 0, pixels.size // height, pixels.ravel())


def encode_compressed_pixels(
    rgb: Pixels, mono: bool, codec: str, quality: int, threads: int = 1
) -> tuple[str, NDArray[np.uint8]]:
    """Return a CompressedImage's `format` and `data`, as image_transport would. `codec` is jpeg, png, tiff or zstd."""
    if codec == "zstd":
        raw = encode_raw_pixels(rgb, mono)
        header = _ZSTD_HEADER.pack(raw.height, raw.width, raw.is_bigendian, raw.step, len(raw.encoding))
        compressed_data = gzip.compress(raw.data.data, compresslevel=1, mtime=0)
        return codec, np.frombuffer(header + raw.encoding.encode() + compressed_data, np.uint8)
    rgb = image_io.to_8_bit(rgb)
    pixels = cv2.extractChannel(rgb, 1) if mono else rgb
    if codec == "jpeg":
        payload = np.frombuffer(jpeg.encode_jpeg(pixels, quality, threads), np.uint8)
    else:
        payload = cv2.imencode(f".{codec}", pixels if mono else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1]
    label = f"mono8; {codec} compressed mono8" if mono else f"rgb8; {codec} compressed bgr8"
    return label, payload.ravel()
