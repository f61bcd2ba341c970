"""The player node: publishes a file, a directory, a bag or a live stream as a camera would."""

import heapq
import logging
import os
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.serialization import serialize_message

from ..io import sources
from ..io.network import live_source
from ..io.ros_messages import image_messages, video_packets
from ..io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, IMAGE_MSGTYPE
from ..io.sources import TimedMessage, playback
from ..utils.errors import PhysMambaError
from . import bag_playback, calibration
from .base_node import BaseNode, SpinFunction
from .camera_info import create_camera_info_publisher
from .diagnostics import FrameStatistics, publish_diagnostics
from .parameters import PLAY_PARAMETERS, SOURCE_ENV_VAR, ParameterSpec
from .publisher import FramePublisher
from .source_link import SourceLinkPublisher
from .subscriber import import_message_class

log = logging.getLogger(__name__)

_POLL_PERIOD_S = 0.1


class PlayNode(BaseNode):
    """Relays a live source, or loops a recording at its recorded rate once its topics have subscribers."""

    def __init__(self, name: str = "play", specs: dict[str, ParameterSpec] = PLAY_PARAMETERS) -> None:
        super().__init__(name, specs)
        self.source = live_source.resolve_source(os.environ.get(SOURCE_ENV_VAR, ""))
        if not self.source:
            raise PhysMambaError(f"no source: set {SOURCE_ENV_VAR}, or launch with source:=")
        self.camera_topics = self.resolve_topics("input_topic")
        self._check_camera_count()
        self.range_topics: list[str] = []  # Those that are played.
        self._message_sources: dict[str, Callable[[], Iterator[TimedMessage]]] = {}  # By the topic to publish on.
        self.next_message: TimedMessage | None = None
        self._camera_info: Any = None
        self._live_source: live_source.LiveSource | None = None

    def _check_camera_count(self) -> None:
        camera_count = len(self.camera_topics)
        if camera_count > 1 and live_source.is_live_source(self.source):
            raise PhysMambaError(f"a live source is one camera, but input_topic names {camera_count} topics")
        for name in ("frame_id", "camera_info_url"):
            if camera_count > 1 and self.settings[name]:
                raise PhysMambaError(f"{name} is for one camera, but input_topic names {camera_count} topics")

    def load_resources(self) -> None:
        url = self.settings["camera_info_url"]
        self._camera_info = calibration.read(url, self.settings["camera_name"]) if url else None
        if not live_source.is_live_source(self.source):
            self._select_recorded_topics(Path(self.source).expanduser())

    def _select_recorded_topics(self, path: Path) -> None:
        self._message_sources = {}
        if self.settings["range_topic"]:  # These come first, so that a range precedes a frame with the same log time.
            names = self.settings["range_topic"].split(",")
            for name, topic in zip(names, self.resolve_topics("range_topic"), strict=True):
                try:
                    bag_topic = bag_playback.select_range_topic(path, name.strip(), topic)
                except PhysMambaError as error:
                    self.handle_missing_range(error)
                else:
                    self._message_sources[topic] = partial(bag_playback.iter_range_messages, path, bag_topic)
        self.range_topics = list(self._message_sources)
        bag_topics = bag_playback.select_camera_topics(path, self.settings["bag_topic"], self.camera_topics)
        rate = self.settings["rate"]
        for topic, bag_topic in zip(self.camera_topics, bag_topics, strict=True):
            self._message_sources[topic] = partial(sources.iter_recorded_messages, path, rate, bag_topic)

    def handle_missing_range(self, error: PhysMambaError) -> None:
        log.warning("%s; another node must publish it", error)

    def start_processing(self) -> None:
        """Open the source. A recording plays from its start."""
        self._publishers_by_key: dict[tuple[str, str], Any] = {}
        self._schedule = playback.PlaybackSchedule()
        self._statistics = FrameStatistics(self, self.camera_topics[0])
        if live_source.is_live_source(self.source):
            self._live_source = live_source.LiveSource(self.source)
            self.exit_stack.callback(self._live_source.close)
            self._source_link = SourceLinkPublisher(self, self.camera_topics[0], self._live_source)
            self.get_publisher(self.camera_topics[0], IMAGE_MSGTYPE)
            publish_diagnostics(self, partial(self._get_statuses, self._live_source))
        else:
            if len(self._message_sources) > 1:
                self._create_publishers()
            self._messages = self._apply_camera_settings(self.iter_messages())
            self.exit_stack.callback(self._messages.close)
            self.next_message = next(self._messages)

    def _get_statuses(self, source: live_source.LiveSource) -> list[DiagnosticStatus]:
        self._statistics.warning = source.get_loss_warning()
        totals = {"lost_packets": str(source.loss.lost_packets), "damaged_frames": str(source.loss.damaged_frames)}
        return [self._statistics.get_status("playing", **totals)]

    def get_publisher(self, topic: str, msgtype: str) -> Any:
        """Get the publisher of `topic`, or of its camera_info if that is the `msgtype`. It is created on first use."""
        if (topic, msgtype) not in self._publishers_by_key:
            if msgtype == CAMERA_INFO_MSGTYPE:
                publisher = create_camera_info_publisher(self, image_messages.get_camera_info_topic(topic))
            else:
                publisher = FramePublisher(self, topic, import_message_class(msgtype))
            self._publishers_by_key[topic, msgtype] = publisher
        return self._publishers_by_key[topic, msgtype]

    def has_all_subscribers(self, message: TimedMessage) -> bool:
        """Whether the topic of `message`, and every other image and range topic, has a subscriber."""
        self.get_publisher(message.topic, message.msgtype)
        publishers = self._publishers_by_key.values()
        return all(each.get_subscription_count() for each in publishers if isinstance(each, FramePublisher))

    def _create_publishers(self) -> None:
        """Create each topic's publisher in advance, since one that is not yet discovered would lose its messages."""
        for topic, iter_source in self._message_sources.items():
            msgtypes = (message.msgtype for message in iter_source() if message.msgtype != CAMERA_INFO_MSGTYPE)
            if msgtype := next(msgtypes, None):
                self.get_publisher(topic, msgtype)

    def iter_single_pass(self) -> Iterator[TimedMessage]:
        """Yield the messages of all the topics, in the order in which they were recorded."""

        def iter_topic(topic: str) -> Iterator[TimedMessage]:
            return (message._replace(topic=topic) for message in self._message_sources[topic]())

        return heapq.merge(*map(iter_topic, self._message_sources), key=attrgetter("timestamp_s"))

    def iter_messages(self) -> Iterator[TimedMessage]:
        return playback.loop_messages(self.iter_single_pass, 1 / self.settings["rate"], self.source)

    def _apply_camera_settings(self, messages: Iterator[TimedMessage]) -> Generator[TimedMessage, None, None]:
        """Set `frame_id` in each header, and replace a bag's CameraInfo with that of `camera_info_url`."""
        typestore = video_packets.get_packet_typestore()
        for message in messages:
            if message.topic in self.range_topics or not (self._camera_info or self.settings["frame_id"]):
                yield message
                continue
            if self._camera_info and message.msgtype == CAMERA_INFO_MSGTYPE:
                continue
            try:
                header, fields = image_messages.deserialize_message(message.data, message.msgtype, typestore)
            except PhysMambaError as error:
                self.warn_throttled(f"{self.source}: {error}")
                continue
            frame_id = self.settings["frame_id"] or header.frame_id
            if frame_id != header.frame_id:
                fields.header.frame_id = frame_id
                message = message._replace(data=bytes(typestore.serialize_cdr(fields, message.msgtype)))
            if self._camera_info:
                frame_size = (fields.width, fields.height) if message.msgtype == IMAGE_MSGTYPE else None
                data = self._serialize_camera_info(header._replace(frame_id=frame_id), frame_size)
                yield message._replace(msgtype=CAMERA_INFO_MSGTYPE, data=data)
            yield message

    def _serialize_camera_info(self, header: image_messages.FrameHeader, frame_size: tuple[int, int] | None) -> bytes:
        info = self._camera_info
        width, height = calibration.get_frame_size(info)
        if frame_size and frame_size != (width, height):
            actual = f"{frame_size[0]}x{frame_size[1]}"
            self.warn_throttled(f"the calibration is for {width}x{height}, but frames are {actual}")
        info.header.stamp.sec, info.header.stamp.nanosec = divmod(header.stamp_ns, 10**9)
        info.header.frame_id = header.frame_id
        return serialize_message(info)

    def get_delay(self, message: TimedMessage) -> float:
        """Get the time in seconds until `message` is due."""
        if not self._schedule.is_started:
            if message.msgtype == CAMERA_INFO_MSGTYPE:
                return 0
            if not self.has_all_subscribers(message):
                return _POLL_PERIOD_S
        return self._schedule.get_delay(message)

    def publish_message(self, message: TimedMessage) -> None:
        self.get_publisher(message.topic, message.msgtype).publish(message.data)

    def _publish_live_frame(self, source: live_source.LiveSource) -> None:
        image = source.dequeue_frame(_POLL_PERIOD_S)
        if not image:
            return
        header = image.header._replace(frame_id=self.settings["frame_id"] or image.header.frame_id)
        dropped_count = source.dropped_count - self._statistics.totals["dropped"]
        self._statistics.record_arrival(dropped_count, age_s=time.time() - header.stamp_s)
        topic = self.camera_topics[0]
        self._source_link.update_pixel_aspect_ratio()
        if self._camera_info:
            height, width = image.rgb.shape[:2]
            self.get_publisher(topic, CAMERA_INFO_MSGTYPE).publish(self._serialize_camera_info(header, (width, height)))
        self.get_publisher(topic, IMAGE_MSGTYPE).publish(image_messages.encode_raw_image(image._replace(header=header)))
        self._statistics.record_publication()

    def run_iteration(self, spin_once: SpinFunction) -> None:
        if self._live_source:
            self._publish_live_frame(self._live_source)
            spin_once(0)
        elif self.next_message is None:
            spin_once(_POLL_PERIOD_S)
        elif (delay_s := self.get_delay(self.next_message)) > 0:
            spin_once(min(delay_s, _POLL_PERIOD_S))  # The limit lets the main loop see a stop signal.
        else:
            self.publish_message(self.next_message)
            self.next_message = next(self._messages, None)
            spin_once(0)
