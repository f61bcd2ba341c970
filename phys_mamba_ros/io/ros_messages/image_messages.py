"""Converts between serialised ROS image messages and RGB, for both live and recorded frames."""

import ctypes
import re
import struct
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rosbags.typesys import Stores, get_typestore

from ...utils.errors import PhysMambaError
from ..image import image_io
from ..image.bit_depth import BitDepthScaler
from . import encodings

IMAGE_MSGTYPE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE_MSGTYPE = "sensor_msgs/msg/CompressedImage"
CAMERA_INFO_MSGTYPE = "sensor_msgs/msg/CameraInfo"

BytesLike = bytes | memoryview

_SEQUENCE_LENGTH = struct.Struct("<I")
_MAX_STAMP_SECONDS = 2**31 - 1  # builtin_interfaces/Time.sec is an int32.
# With a null source pointer, this returns an uninitialised `bytes` for the caller to fill.
_allocate_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class FrameHeader(NamedTuple):
    stamp_ns: int
    frame_id: str

    @property
    def stamp_s(self) -> float:
        return self.stamp_ns / 1e9


class ImageFrame(NamedTuple):
    header: FrameHeader
    rgb: image_io.Pixels  # HxWx3, uint8 or uint16.
    mono: bool = False  # Whether the source has one channel, which `rgb` repeats.
    codec: str | None = None  # The source's compression, such as jpeg or h264.

    def to_8_bit(self) -> "ImageFrame":
        return self._replace(rgb=image_io.to_8_bit(self.rgb))


@cache
def get_standard_typestore() -> Any:
    """Return Jazzy's standard message types. The image types are the same in every ROS 2 distribution."""
    return get_typestore(Stores.ROS2_JAZZY)


def to_frame_header(stamp: Any, frame_id: str) -> FrameHeader:
    """Create a header from `stamp`, a builtin_interfaces/Time."""
    return FrameHeader(stamp.sec * 10**9 + stamp.nanosec, frame_id)


def deserialize_message(data: BytesLike, msgtype: str, typestore: Any = None) -> tuple[FrameHeader, Any]:
    """Return the header of a CDR message, and the message. `typestore` is needed if `msgtype` is not standard."""
    typestore = typestore or get_standard_typestore()
    try:
        message = typestore.deserialize_cdr(memoryview(data), msgtype)  # Slicing `bytes` would copy the pixels.
    except Exception as error:  # The generated code raises several types for a wrong length.
        raise PhysMambaError(f"not a valid {msgtype} message") from error
    return to_frame_header(message.header.stamp, message.header.frame_id), message


def parse_header(data: BytesLike, msgtype: str) -> FrameHeader:
    return deserialize_message(data, msgtype)[0]


def decode_image(data: BytesLike, msgtype: str) -> ImageFrame:
    """Decode a serialised image message to 8-bit RGB.

    Args:
        data: The message in CDR.
        msgtype: `IMAGE_MSGTYPE` or `COMPRESSED_IMAGE_MSGTYPE`.

    Returns:
        A frame whose `rgb` is HxWx3 uint8. For an `rgb8` message, it is a view of `data`.

    Raises:
        PhysMambaError: If the message is malformed, or is not a supported camera image.

    Example:
        >>> image = decode_image(data, IMAGE_MSGTYPE)
        >>> restored_data = encode_raw_image(image._replace(rgb=restorer.restore(image.rgb)))
    """
    return decode_image_unscaled(data, msgtype).to_8_bit()


def decode_image_unscaled(data: BytesLike, msgtype: str) -> ImageFrame:
    """Decode as `decode_image` does, but leave 16-bit samples unchanged."""
    header, message = deserialize_message(data, msgtype)
    if msgtype == IMAGE_MSGTYPE:
        raw = encodings.RawImageFields(*(getattr(message, name) for name in encodings.RawImageFields._fields))
        return ImageFrame(header, *encodings.decode_raw_pixels(raw))
    return ImageFrame(header, *encodings.decode_compressed_pixels(message.format, message.data))


class ImageDecoder:
    """Decodes one camera's messages. 16-bit frames stay uint16, with their significant `bits` scaled to full range."""

    def __init__(self, topic: str, bits: int) -> None:
        self._topic = topic
        self._bits = bits
        self._scaler = BitDepthScaler(topic, bits)
        self._camera_mode: tuple[Any, ...] = ()

    def __call__(self, data: BytesLike, msgtype: str) -> ImageFrame:
        image = decode_image_unscaled(data, msgtype)
        camera_mode = image.rgb.shape, image.rgb.dtype, image.mono
        if camera_mode != self._camera_mode:  # Another mode may have another bit depth.
            self._camera_mode = camera_mode
            self._scaler = BitDepthScaler(self._topic, self._bits)
        return image._replace(rgb=self._scaler.to_full_range(image.rgb))


def build_header_message(header: FrameHeader) -> Any:
    """Convert `header` to a std_msgs/Header of the standard type store."""
    types = get_standard_typestore().types
    seconds = min(header.stamp_ns // 10**9, _MAX_STAMP_SECONDS)
    stamp = types["builtin_interfaces/msg/Time"](seconds, header.stamp_ns - seconds * 10**9)
    return types["std_msgs/msg/Header"](stamp, header.frame_id)


def serialize_image_message(msgtype: str, header: FrameHeader, *fields: Any) -> bytes:
    """Serialise an Image or CompressedImage. `data` is the last of `fields`, and is copied only once."""
    payload: NDArray[np.uint8] = fields[-1]
    prefix = _serialize_prefix(msgtype, header, fields[:-1], payload.size)
    return b"".join([prefix, np.ascontiguousarray(payload).data])


def _serialize_prefix(msgtype: str, header: FrameHeader, fields: tuple[Any, ...], data_size: int) -> bytes:
    """Serialise a message up to the first byte of its `data`, which has `data_size` bytes."""
    typestore = get_standard_typestore()
    empty_message = typestore.types[msgtype](build_header_message(header), *fields, np.empty(0, np.uint8))
    serialized = typestore.serialize_cdr(empty_message, msgtype, little_endian=True)
    return bytes(serialized[: -_SEQUENCE_LENGTH.size]) + _SEQUENCE_LENGTH.pack(data_size)


def encode_raw_image(image: ImageFrame) -> bytes:
    """Serialise `image` as an Image in `rgb8`, or in `mono8` if it is mono."""
    return serialize_image_message(IMAGE_MSGTYPE, image.header, *encodings.encode_raw_pixels(image.rgb, image.mono))


class ImageMessageBuffer:
    """A serialised Image with the header and size of `template`, whose pixels are written in place to save a copy.

    Attributes:
        rgb: The writable HxWx3 uint8 pixels. None if `template` is mono or 16-bit, since those need a conversion.

    Example:
        >>> buffer = ImageMessageBuffer(image)
        >>> data = buffer.encode_image(image._replace(rgb=restorer.restore(image.rgb, out=buffer.rgb)))
    """

    def __init__(self, template: ImageFrame) -> None:
        self.rgb: image_io.Pixels | None = None
        if template.mono or template.rgb.dtype != np.uint8:
            return
        height, width, _ = template.rgb.shape
        fields = height, width, "rgb8", 0, 3 * width
        prefix = _serialize_prefix(IMAGE_MSGTYPE, template.header, fields, template.rgb.size)
        self._data: bytes = _allocate_bytes(None, len(prefix) + template.rgb.size)  # rclpy publishes only `bytes`.
        interface = np.frombuffer(self._data, np.uint8).__array_interface__
        address, _ = interface["data"]
        interface["data"] = address, False  # Clears the read-only flag.
        writable_data = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self._data))
        writable_data.data[: len(prefix)] = prefix
        self.rgb = writable_data[len(prefix) :].reshape(height, width, 3)

    def encode_image(self, image: ImageFrame) -> bytes:
        """Serialise as `encode_raw_image` does, but without a copy if `image.rgb` is `self.rgb`."""
        return self._data if image.rgb is self.rgb else encode_raw_image(image)


def encode_compressed_image(image: ImageFrame, quality: int, codec: str = "jpeg", threads: int = 1) -> bytes:
    """Serialise `image` as a CompressedImage with image_transport's `format`. Only JPEG uses `threads`."""
    fields = encodings.encode_compressed_pixels(image.rgb, image.mono, codec, quality, threads)
    return serialize_image_message(COMPRESSED_IMAGE_MSGTYPE, image.header, *fields)


def get_base_topic(image_topic: str) -> str:
    """Return `image_topic` without its transport suffix."""
    return re.sub("/(compressed|zstd|ffmpeg|foxglove|theora)$", "", image_topic)


def get_sibling_topic(image_topic: str, name: str) -> str:
    """Return the topic `name` in the namespace of `image_topic`, ignoring a transport suffix."""
    namespace, separator, _ = get_base_topic(image_topic).rpartition("/")
    return f"{namespace}{separator}{name}"


def get_camera_info_topic(image_topic: str) -> str:
    """Return the `camera_info` topic of `image_topic`, by image_transport's convention."""
    return get_sibling_topic(image_topic, "camera_info")
