"""Serialises detections as a vision_msgs message, and draws them on an image."""

import colorsys
import zlib
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from rosbags.typesys import get_types_from_msg

from ..io.image.image_io import Pixels
from ..io.ros_messages import image_messages
from .class_names import normalize_class_name

if TYPE_CHECKING:
    from .detector import Detections

DETECTIONS_MSGTYPE = "vision_msgs/msg/Detection2DArray"
# vision_msgs 4, which Humble and Jazzy both have. A bag must carry the definitions of what it holds.
_MESSAGE_FIELDS = {
    "Point2D": "float64 x, float64 y",
    "Pose2D": "Point2D position, float64 theta",
    "BoundingBox2D": "Pose2D center, float64 size_x, float64 size_y",
    "ObjectHypothesis": "string class_id, float64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis, geometry_msgs/PoseWithCovariance pose",
    "Detection2D": "std_msgs/Header header, ObjectHypothesisWithPose[] results, BoundingBox2D bbox, string id",
    "Detection2DArray": "std_msgs/Header header, Detection2D[] detections",
}


@cache
def register_vision_msgs() -> Any:
    """Add vision_msgs to the standard types, and return their store."""
    store = image_messages.get_standard_typestore()
    for name, fields in _MESSAGE_FIELDS.items():
        store.register(get_types_from_msg(fields.replace(", ", "\n"), f"vision_msgs/msg/{name}"))
    return store


def serialize_detections(
    frame_header: image_messages.FrameHeader, detections: "Detections", track_ids: list[str]
) -> bytes:
    """Serialise `detections` as a CDR `vision_msgs/Detection2DArray`."""
    store = register_vision_msgs()
    header = image_messages.build_header_message(frame_header)

    def build_message(name: str, *fields: Any, package: str = "vision_msgs") -> Any:
        return store.types[f"{package}/msg/{name}"](*fields)

    def build_geometry_message(name: str, *fields: Any) -> Any:
        return build_message(name, *fields, package="geometry_msgs")

    origin = build_geometry_message(
        "Pose", build_geometry_message("Point", 0.0, 0.0, 0.0), build_geometry_message("Quaternion", 0.0, 0.0, 0.0, 1.0)
    )
    identity_pose = build_geometry_message("PoseWithCovariance", origin, np.zeros(36))
    messages = []
    for (left, top, right, bottom), score, name, track_id in zip(*detections, track_ids, strict=True):
        center = build_message("Pose2D", build_message("Point2D", (left + right) / 2, (top + bottom) / 2), 0.0)
        result = build_message(
            "ObjectHypothesisWithPose", build_message("ObjectHypothesis", name, score), identity_pose
        )
        box = build_message("BoundingBox2D", center, right - left, bottom - top)
        messages.append(build_message("Detection2D", header, [result], box, track_id))
    return bytes(
        store.serialize_cdr(build_message("Detection2DArray", header, messages), DETECTIONS_MSGTYPE, little_endian=True)
    )


def draw_detections(
    rgb: Pixels, corners: Iterable[Any], names: list[str], scores: Iterable[float] | None = None
) -> Pixels:
    """Draw labelled boxes on a copy of `rgb`. A class has the same colour under each of its names."""
    canvas = rgb.copy()
    scale = max(rgb.shape[:2]) / 1600
    font = cv2.FONT_HERSHEY_SIMPLEX, max(0.33, 0.8 * scale)
    captions = names if scores is None else [f"{name} {score:.2f}" for name, score in zip(names, scores, strict=True)]
    for box, name, caption in reversed(list(zip(corners, names, captions, strict=True))):
        hue = zlib.crc32(normalize_class_name(name).encode()) % 360 / 360
        color = [255 * channel for channel in colorsys.hsv_to_rgb(hue, 0.65, 1)]
        left, top, right, bottom = (round(edge) for edge in box)
        cv2.rectangle(canvas, (left, top), (right, bottom), color, max(1, round(4 * scale)))
        (width, height), baseline = cv2.getTextSize(caption, *font, 1)
        top = max(top, height + baseline)
        cv2.rectangle(canvas, (left, top - height - baseline), (left + width, top), color, cv2.FILLED)
        cv2.putText(canvas, caption, (left, top - baseline), *font, (0, 0, 0), max(1, round(scale)), cv2.LINE_AA)
    return canvas
