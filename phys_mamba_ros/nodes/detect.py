"""The detect node: subscribes to images and publishes bounding boxes."""

import logging
import os
from typing import Any

from sensor_msgs.msg import CompressedImage, Image

from ..detection import boxes
from ..detection.detector import Detector
from ..detection.tracking import Tracker
from ..io.ros_messages import image_messages
from ..io.ros_messages.message_decoder import ReceivedFrame
from ..utils import threads
from ..utils.errors import PhysMambaError
from .base_node import BaseNode
from .diagnostics import publish_diagnostics
from .parameters import DETECT_PARAMETERS
from .publisher import FramePublisher
from .subscriber import ImageSubscriber, import_message_class
from .topics import check_no_feedback_loop, resolve_detection_topics

log = logging.getLogger(__name__)

_NICENESS = 4  # Gives the restore node priority when cores are scarce.
_MAX_THREADS = 8


class DetectionChannel:
    """One image topic and its detections."""

    def __init__(self, node: "DetectNode", image_topic: str, detections_topic: str) -> None:
        self.node = node
        detections_class = import_message_class(boxes.DETECTIONS_MSGTYPE, "detection")
        self.detections_publisher = FramePublisher(node, detections_topic, detections_class)
        self.image_publisher = FramePublisher(node, f"{detections_topic}/image", Image)
        self.compressed_publisher = FramePublisher(node, f"{detections_topic}/image/compressed", CompressedImage)
        self.tracker = Tracker()
        self.subscriber = ImageSubscriber(node, image_topic, self.on_frame)

    def on_frame(self, frame: ReceivedFrame) -> None:
        """Decode, detect, draw and publish one frame. Only outputs that have a subscriber are computed."""
        publishers = self.detections_publisher, self.image_publisher, self.compressed_publisher
        subscribed = {publisher for publisher in publishers if publisher.get_subscription_count()}
        if not subscribed:
            return
        image = frame.decode_image().to_8_bit()
        detections = self.node.detector.detect(image.rgb)
        if self.detections_publisher in subscribed:
            track_ids = self.tracker.assign_ids(detections, image.rgb.shape, image.header.stamp_s)
            self.detections_publisher.publish(boxes.serialize_detections(image.header, detections, track_ids))
        if subscribed - {self.detections_publisher}:
            rgb = boxes.draw_detections(image.rgb, detections.corners, detections.names, detections.scores)
            annotated = image_messages.ImageFrame(image.header, rgb)
            if self.image_publisher in subscribed:
                self.image_publisher.publish(image_messages.encode_raw_image(annotated))
            if self.compressed_publisher in subscribed:
                quality = self.node.settings["jpeg_quality"]
                self.compressed_publisher.publish(image_messages.encode_compressed_image(annotated, quality))
        self.subscriber.statistics.record_publication()


class DetectNode(BaseNode):
    """Runs one `Detector` for every image topic."""

    def __init__(self) -> None:
        os.nice(_NICENESS)
        super().__init__("detect", DETECT_PARAMETERS)
        self.detector: Detector
        self._image_topics: list[str] = []
        self._detections_topics: list[str] = []

    def load_resources(self) -> None:
        threads.set_thread_count(self.settings["threads"] or min(threads.get_thread_count() // 2, _MAX_THREADS))
        detections_topics = [topic for _, topic in resolve_detection_topics(self)]
        self.detector = Detector(self.settings["model"], self.settings["device"])
        self.apply_settings(self.settings)
        parameter, reason = self._select_source_parameter()
        image_topics = self.resolve_topics(parameter)
        if len(image_topics) != len(detections_topics):
            raise PhysMambaError(
                f"{parameter} names {len(image_topics)} topics; expected {len(detections_topics)}, as in output_topic"
            )
        check_no_feedback_loop(image_topics, [f"{topic}/image" for topic in detections_topics])
        log.info("detecting on %s (%s), because %s", parameter, ", ".join(image_topics), reason)
        self._image_topics = image_topics
        self._detections_topics = detections_topics

    def release_resources(self) -> None:
        del self.detector

    def start_processing(self) -> None:
        topic_pairs = zip(self._image_topics, self._detections_topics, strict=True)
        channels = [DetectionChannel(self, *topics) for topics in topic_pairs]
        log.info("publishing detections on %s", ", ".join(self._detections_topics))
        device = str(self.detector.device)
        publish_diagnostics(
            self, lambda: [channel.subscriber.statistics.get_status("detecting", device=device) for channel in channels]
        )

    def _select_source_parameter(self) -> tuple[str, str]:
        """Select the parameter that names the topics to detect on. Returns it, and the reason for the log."""
        if self.settings["image_topic"]:
            return "image_topic", "it is set"
        if self.detector.restorer:
            return "input_topic", "the model has its own restorer"
        if self.detector.prefers_raw:
            return "input_topic", "the model records no training on restored frames; image_topic overrides this"
        return "output_topic", f"the model was trained on restored frames ({self.detector.trained_on})"

    def apply_settings(self, settings: dict[str, Any]) -> None:
        for name in ("image_size", "threshold", "iou"):
            setattr(self.detector, name, settings[name])
