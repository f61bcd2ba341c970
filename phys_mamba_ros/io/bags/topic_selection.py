"""Distinguishes a bag's camera topics from other image topics, such as depth, sonar and segmentation masks."""

import logging
import re
from collections.abc import Collection
from itertools import islice

import cv2
import numpy as np

from ...utils.errors import PhysMambaError
from ..ros_messages.encodings import NonCameraImageError
from ..ros_messages.image_messages import CAMERA_INFO_MSGTYPE, ImageFrame, get_base_topic, get_camera_info_topic
from . import sonar
from .bag_reader import BagReader
from .camera_reader import BagCameraReader
from .message_adapters import is_image_connection
from .theora_reader import TheoraCameraReader, is_theora_connection

log = logging.getLogger(__name__)

_SAMPLE_MESSAGE_COUNT = 30  # Messages that are inspected to classify a topic, not counting blank frames.
_MASK_WORD = re.compile(r"seg|segs|segmentation|segmented|semseg|masks?|labels?|semantics?|instances?|panoptic")
_DEPTH_WORD = re.compile("depth|disparity|confidence")
_SENSOR_WORD = re.compile(
    r"\w*sonars?|sonar\w+|sidescan|multibeam|echosounder|echogram|acoustics?|fls|sss|mbes|msis|ping"
    r"|oculus|blueview|tritech|aris|didson|imagenex|norbit|sonoptix"
    r"|lidar|ouster|radar|thermal|lwir|heatmap|costmap"
)
_SONAR_FRAME_COUNT = 5  # Frames that are checked for a sonar display.
_SONAR_MESSAGE_COUNT = 300  # Messages in which to find those frames. Video may start long before a key frame.
_CAMERA_NAME = re.compile(r"(^|/)image_(raw|rect|color|mono)")
_MAX_MASK_COLOR_COUNT = 64
_MIN_MASK_FLAT_FRACTION = 0.8  # The fraction of pixels that equal their left neighbour.
_MASK_SAMPLE_ROW_COUNT = 256
_VIDEO_MSGTYPE = re.compile("theora|image_transport|h26[45]|hevc|vp[89]|av1|video(frame|packet)", re.IGNORECASE)
_OVERRIDE_HINT = "select it with --topic to restore it"


def select_cameras(
    bag: BagReader, requested_topics: Collection[str] | None = None, bits: int = 16
) -> list[BagCameraReader]:
    """Return a reader for each camera topic of `bag`, and log why other image topics are excluded.

    Args:
        bag: An open bag.
        requested_topics: Topics to use regardless of their names and content. The leading slash is optional.
        bits: The significant bits of 16-bit samples, as for `BitDepthScaler`.

    Raises:
        PhysMambaError: If a requested topic is missing or undecodable, or if the bag has no camera topic.
    """
    image_topics = list(dict.fromkeys(c.topic for c in bag.connections if is_image_connection(c)))
    theora_cameras = _open_theora_cameras(bag, image_topics, requested_topics)
    unsupported_reasons = _describe_unsupported_topics(bag, theora_cameras)
    decodable_cameras = {topic: camera for topic, camera in theora_cameras.items() if camera}
    image_topics += decodable_cameras
    topics_by_relative_name = {topic.lstrip("/"): topic for topic in image_topics}
    candidate_topics = [] if requested_topics else image_topics
    for topic in requested_topics or ():
        if topic.lstrip("/") in unsupported_reasons:
            raise PhysMambaError(f"{bag.path}: {unsupported_reasons[topic.lstrip('/')]}")
        if topic.lstrip("/") not in topics_by_relative_name:
            names = ", ".join(image_topics) or "none"
            raise PhysMambaError(f"{bag.path}: {topic} is not among its image topics: {names}")
        candidate_topics.append(topics_by_relative_name[topic.lstrip("/")])
    cameras = []
    for topic in dict.fromkeys(candidate_topics):
        try:
            camera = decodable_cameras.get(topic) or BagCameraReader(bag, topic, bits)
            _check_image_content(camera, reject_masks_and_depth=not requested_topics)
            if not requested_topics:
                _check_sensor_type(camera)
            cameras.append(camera)
        except NonCameraImageError as error:
            if requested_topics:
                raise PhysMambaError(f"{topic}: {error}") from error
            log.info("not restoring %s: %s", topic, error)
    if not cameras:
        reason = next(iter(unsupported_reasons.values()), "the bag has no camera topic")
        raise PhysMambaError(f"{bag.path}: {reason}")
    if not requested_topics:
        for reason in unsupported_reasons.values():
            log.warning("%s", reason)
    return cameras


def _open_theora_cameras(
    bag: BagReader, image_topics: Collection[str], requested_topics: Collection[str] | None
) -> dict[str, TheoraCameraReader | None]:
    """Return a reader for each decodable Theora topic, and None for each that is not needed."""
    cameras: dict[str, TheoraCameraReader | None] = {}
    for topic in dict.fromkeys(c.topic for c in bag.connections if is_theora_connection(c)):
        siblings = [other for other in image_topics if get_base_topic(other) == get_base_topic(topic)]
        if requested_topics and topic.lstrip("/") not in [name.lstrip("/") for name in requested_topics]:
            cameras[topic] = None
        elif not requested_topics and (sibling_message := next(bag.iter_messages(siblings), None)):
            log.info("not restoring %s: it is a Theora copy of %s", topic, sibling_message.connection.topic)
            cameras[topic] = None
        elif (camera := TheoraCameraReader(bag, topic)).has_decodable_frame():
            cameras[topic] = camera
    return cameras


def _describe_unsupported_topics(bag: BagReader, supported_theora_topics: Collection[str]) -> dict[str, str]:
    """Return why each video topic of an unsupported type is not restored, by its name without the leading slash."""
    reasons = {}
    for connection in bag.connections:
        if connection.topic in supported_theora_topics or is_image_connection(connection):
            continue
        if is_theora_connection(connection):
            reasons[connection.topic.lstrip("/")] = (
                f"{connection.topic} is Theora video without its header packets or a valid key frame, so it cannot be "
                "decoded; start recording before the camera, or record the raw or compressed topic"
            )
        elif _VIDEO_MSGTYPE.search(connection.msgtype):
            content = "Theora video" if "theora" in connection.msgtype.lower() else "video of an unsupported type"
            reasons[connection.topic.lstrip("/")] = (
                f"{connection.topic} is {content} ({connection.msgtype}), which cannot be restored; "
                "play it through image_transport's republish node, and record the raw or compressed topic"
            )
    return reasons


def _check_image_content(camera: BagCameraReader, reject_masks_and_depth: bool) -> None:
    """Raise NonCameraImageError if the first messages have no camera image or, optionally, are masks or depth."""
    errors: list[PhysMambaError] = []
    mask_count = 0
    image_count = 0
    for image in camera.iter_unscaled_images():
        if len(errors) + mask_count == _SAMPLE_MESSAGE_COUNT:
            break
        if isinstance(image, PhysMambaError):
            errors.append(image)
            continue
        if not reject_masks_and_depth:
            return
        _check_topic_name(camera.topic, is_mono=bool(image and image.mono))
        if image is None or image.codec == "jpeg" or _CAMERA_NAME.search(camera.topic):
            return
        image_count += 1
        if not _is_blank(image):  # A blank frame could be a mask or a camera image.
            if not _is_mask(image):
                return
            mask_count += 1
    if mask_count:
        raise NonCameraImageError(f"its images have the few uniform colours of a label image; {_OVERRIDE_HINT}")
    if not image_count and all(isinstance(error, NonCameraImageError) for error in errors):
        raise errors[-1] if errors else NonCameraImageError("it has no messages")


def _check_topic_name(topic: str, is_mono: bool) -> None:
    """Raise NonCameraImageError if `topic` names a mask or depth. A colour /depth_camera/color/image is accepted."""
    if any(_MASK_WORD.fullmatch(word) for word in _split_words(topic)):
        raise NonCameraImageError(f"its name indicates a mask; {_OVERRIDE_HINT}")
    name = topic.lower()
    base_name = name.removesuffix("/compressed").rpartition("/")[2]
    if _DEPTH_WORD.search(name if is_mono else base_name) or "/depth/image" in name:
        raise NonCameraImageError(f"its name indicates depth; {_OVERRIDE_HINT}")


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _check_sensor_type(camera: BagCameraReader) -> None:
    """Raise NonCameraImageError if the topic's name, frame_id or pixels indicate a sonar or another such sensor."""
    _check_sensor_name("name", camera.topic)
    info_connection = get_camera_info_topic(camera.topic), CAMERA_INFO_MSGTYPE
    has_camera_info = any((c.topic, c.msgtype) == info_connection for c in camera.bag.connections)
    if has_camera_info and _CAMERA_NAME.search(camera.topic):
        return
    reasons = []
    for image in islice(camera.iter_first_images(_SONAR_MESSAGE_COUNT), _SAMPLE_MESSAGE_COUNT):
        _check_sensor_name("frame_id", image.header.frame_id)
        if not _is_blank(image):
            reasons.append(_describe_sonar_display(image))
        if len(reasons) == _SONAR_FRAME_COUNT or reasons.count(None) > _SONAR_FRAME_COUNT / 2:
            break
    if reasons.count(None) < len(reasons) / 2:
        raise NonCameraImageError(f"{next(filter(None, reasons))}; {_OVERRIDE_HINT}")


def _check_sensor_name(field: str, name: str) -> None:
    if word := next(filter(_SENSOR_WORD.fullmatch, _split_words(name)), None):
        raise NonCameraImageError(
            f"{word!r:.40} in its {field} indicates a sonar or another sensor that is not a visible-light camera; "
            f"{_OVERRIDE_HINT}"
        )


def _describe_sonar_display(image: ImageFrame) -> str | None:
    """Return the reason why `image` is probably not from a camera, or None."""
    rgb = image.rgb
    if rgb.dtype != np.uint8:
        rgb = cv2.convertScaleAbs(rgb, alpha=255 / int(rgb.max()))
    if sonar.has_fan_shape(rgb):
        return "its images have the fan shape of a sonar display"
    if not image.mono and (colormap := sonar.find_colormap(rgb)):
        return f"its images are drawn in the {colormap} colour map, as sonar and depth displays are"
    return None


def _is_blank(image: ImageFrame) -> bool:
    return not (image.rgb != image.rgb[0, 0]).any()


def _is_mask(image: ImageFrame) -> bool:
    """Return whether `image` has few colours in uniform regions. Sensor noise excludes even a dark or plain scene."""
    row_step = max(1, len(image.rgb) // _MASK_SAMPLE_ROW_COUNT)
    packed_colors = image.rgb[::row_step] @ np.array([1, 1 << 16, 1 << 32])
    equals_neighbor = packed_colors[:, 1:] == packed_colors[:, :-1]
    is_flat = np.count_nonzero(equals_neighbor) >= _MIN_MASK_FLAT_FRACTION * equals_neighbor.size
    return bool(is_flat) and len(np.unique(packed_colors)) <= _MAX_MASK_COLOR_COUNT
