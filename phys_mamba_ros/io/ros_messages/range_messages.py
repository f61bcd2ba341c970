"""Decodes Range and depth image messages, and finds the measurement nearest to a frame's stamp."""

import math
import struct
from collections import deque
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ...utils.defaults import MAX_VIDEO_SIZE, validate_frame_size
from ...utils.errors import PhysMambaError
from ...utils.range_measurement import RangeMeasurement, subsample_depth
from ..image import image_io
from .image_messages import COMPRESSED_IMAGE_MSGTYPE, IMAGE_MSGTYPE

RANGE_MSGTYPE = "sensor_msgs/msg/Range"
RANGE_SOURCE_MSGTYPES = IMAGE_MSGTYPE, COMPRESSED_IMAGE_MSGTYPE, RANGE_MSGTYPE
_DEPTH_DTYPES = {"16uc1": "u2", "mono16": "u2", "32fc1": "f4", "64fc1": "f8"}
_COMPRESSED_DEPTH_HEADER = struct.Struct("<4xff")  # The format (skipped), and the inverse depth's scale and offset.
_PNG_MAGIC = b"\x89PNG"
_BUFFER_LENGTH = 64
# The time differences from a frame at which a measurement's weight starts to fall, and at which it reaches 0.
_ALTITUDE_AGE_LIMITS_S = 1.0, 3.0
_DEPTH_IMAGE_AGE_LIMITS_S = 0.2, 1.0  # Shorter, because motion misaligns a depth image with the frame.


def _decode_raw_depth(message: Any) -> NDArray[Any]:
    type_code = _DEPTH_DTYPES.get(message.encoding.lower())
    if type_code is None:
        raise PhysMambaError(f"a depth image must be 16UC1 or 32FC1, not {message.encoding!r:.40}")
    validate_frame_size(message.width, message.height)
    dtype = np.dtype((">" if message.is_bigendian else "<") + type_code)
    row_size = message.width * dtype.itemsize
    if message.step < row_size:
        raise PhysMambaError(f"the depth image's step is {message.step}; expected at least {row_size}")
    expected_size = message.step * message.height
    if len(message.data) < expected_size:
        raise PhysMambaError(f"the depth image's data has {len(message.data)} bytes; expected {expected_size}")
    return np.ndarray((message.height, message.width), dtype, message.data, strides=(message.step, dtype.itemsize))


def _decode_compressed_depth(message: Any) -> NDArray[Any]:
    """Decode image_transport's compressedDepth: a header and a PNG. 32FC1 is stored as scale / range + offset."""
    data = bytes(message.data)
    png_data = data[_COMPRESSED_DEPTH_HEADER.size :]
    if "compressedDepth" not in message.format or not png_data.startswith(_PNG_MAGIC):
        raise PhysMambaError(f"compressed depth must be compressedDepth in PNG, not {message.format!r:.60}")
    image_io.read_image_header(png_data, MAX_VIDEO_SIZE)
    samples = cv2.imdecode(np.frombuffer(png_data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None or samples.ndim != 2:
        raise PhysMambaError("the depth image is not a valid single-channel PNG")
    if not message.format.startswith("32FC1"):
        return samples
    scale, offset = _COMPRESSED_DEPTH_HEADER.unpack_from(data)
    return np.where(samples > 0, scale / np.maximum(samples - offset, 1e-6), 0)


class RangeBuffer:
    """The latest measurements of one range sensor."""

    def __init__(self) -> None:
        self._measurements = deque[tuple[float, NDArray[Any] | float]](maxlen=_BUFFER_LENGTH)

    def add_message(self, message: Any) -> float:
        """Add an rclpy or rosbags message of one of `RANGE_SOURCE_MSGTYPES`, and return its stamp in seconds.

        A range outside the sensor's own limits means a loss of bottom lock, and is ignored.
        """
        stamp_s = message.header.stamp.sec + message.header.stamp.nanosec / 1e9
        if not hasattr(message, "range"):
            depth = _decode_raw_depth(message) if hasattr(message, "step") else _decode_compressed_depth(message)
            self._measurements.append((stamp_s, subsample_depth(depth)))
        elif 0 < message.range < math.inf and message.min_range <= message.range <= (message.max_range or math.inf):
            self._measurements.append((stamp_s, float(message.range)))
        return stamp_s

    def discard_all_but_last(self) -> None:
        """Call this after the first measurement that follows a backward clock jump, since earlier stamps recur."""
        while len(self._measurements) > 1:
            self._measurements.popleft()

    def find_nearest(self, stamp_s: float) -> RangeMeasurement | None:
        """Return the measurement nearest to a frame's `stamp_s`, or None if all are stale."""
        if not self._measurements:
            return None
        nearest_stamp_s, values = min(self._measurements, key=lambda measurement: abs(measurement[0] - stamp_s))
        age_limits_s = _DEPTH_IMAGE_AGE_LIMITS_S if np.ndim(values) else _ALTITUDE_AGE_LIMITS_S
        weight = float(np.interp(abs(nearest_stamp_s - stamp_s), age_limits_s, (1, 0)))
        return RangeMeasurement(values, weight) if weight else None
