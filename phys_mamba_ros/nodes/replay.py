"""The replay node: plays a recording once through the live nodes, and measures and records the results."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..detection import boxes
from ..io.bags import bag_writer
from ..io.network import live_source
from ..io.ros_messages import image_messages
from ..io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, IMAGE_MSGTYPE
from ..io.sources import TimedMessage
from ..utils.errors import PhysMambaError
from .base_node import SpinFunction
from .parameters import REPLAY_PARAMETERS
from .play import PlayNode
from .subscriber import import_message_class
from .topics import resolve_detection_topics

_RESULT_TIMEOUT_S = 5.0
_FIRST_RESULT_TIMEOUT_S = 30.0  # The first frame may need kernel compilation.
_DISCOVERY_DELAY_S = 1.0  # For the other nodes to discover this one, after it has discovered them.
_POLL_PERIOD_S = 0.05


class _SentFrame(NamedTuple):
    header: image_messages.FrameHeader
    send_time: float  # By `time.monotonic`.
    log_time_ns: int  # In the recording.


class _ResultSubscriber:
    """Matches the results on one topic, by header, to the frames that were sent."""

    def __init__(self, node: "ReplayNode", camera_topic: str, topic: str, msgtype: str) -> None:
        self.node = node
        self.camera_topic = camera_topic
        self.sent_count = 0
        self.connection = bag_writer.create_standard_connection(topic, msgtype)
        self.in_flight: deque[_SentFrame] = deque()
        self.latencies_s: list[float] = []
        self._last_result_time = 0.0
        subscription = node.create_subscription(import_message_class(msgtype), topic, self._on_message, 10, raw=True)
        node.exit_stack.callback(node.destroy_subscription, subscription)

    @property
    def is_waiting(self) -> bool:
        """Whether a frame is in flight and has not timed out."""
        if not self.in_flight:
            return False
        now = time.monotonic()
        if not self.latencies_s and now - self.in_flight[0].send_time < _FIRST_RESULT_TIMEOUT_S:
            return True
        return now - self.in_flight[-1].send_time < _RESULT_TIMEOUT_S

    def _on_message(self, data: bytes) -> None:
        header = image_messages.parse_header(data, self.connection.msgtype)
        if not any(frame.header == header for frame in self.in_flight):
            return
        while self.in_flight[0].header != header:
            self.in_flight.popleft()  # It was dropped.
        frame = self.in_flight.popleft()
        self._last_result_time = time.monotonic()
        self.latencies_s.append(self._last_result_time - frame.send_time)
        if self.node.output_bag:
            self.node.output_bag.write_message(self.connection, frame.log_time_ns, data)

    def format_summary(self, start_time: float) -> str:
        label = "delivered" if self.connection.msgtype == IMAGE_MSGTYPE else "detected on"
        summary = f"{label} {len(self.latencies_s)} of {self.sent_count} frames"
        if self.latencies_s:
            p50_ms, p99_ms = np.percentile(self.latencies_s, [50, 99]) * 1e3
            rate_hz = len(self.latencies_s) / (self._last_result_time - start_time)
            summary += f" at {rate_hz:.1f} frames/s; latency p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms"
        return summary


class ReplayNode(PlayNode):
    """Plays a recording once, and prints a summary of each result topic at the end."""

    def __init__(self) -> None:
        super().__init__("replay", REPLAY_PARAMETERS)
        if live_source.is_live_source(self.source):
            raise PhysMambaError("replay needs a recording; for a live source, launch restore.launch.py with source:=")

    def handle_missing_range(self, error: PhysMambaError) -> None:
        raise error

    def start_processing(self) -> None:
        output_topics = self.resolve_topics("output_topic")
        if len(output_topics) != len(self.camera_topics):
            raise PhysMambaError(f"output_topic names {len(output_topics)} topics; expected {len(self.camera_topics)}")
        super().start_processing()
        self._results: list[_ResultSubscriber] = []
        self._info_connections = {}  # By camera topic.
        for camera_topic, output_topic in zip(self.camera_topics, output_topics, strict=True):
            self._results.append(_ResultSubscriber(self, camera_topic, output_topic, IMAGE_MSGTYPE))
            info_topic = image_messages.get_camera_info_topic(output_topic)
            self._info_connections[camera_topic] = bag_writer.create_standard_connection(
                info_topic, CAMERA_INFO_MSGTYPE
            )
        if self.settings["detect"]:
            self._subscribe_to_detections(output_topics)
        self._start_time = 0.0  # Of the first frame or range message.
        self._last_unmatched_time = time.monotonic()
        self.output_bag = None
        if self.settings["record"]:
            path = Path(self.settings["record"]).expanduser()
            if path.exists():
                raise PhysMambaError(f"record: {path} exists already")
            self.output_bag = self.exit_stack.enter_context(bag_writer.create_bag(path))
        self.exit_stack.callback(self._print_summaries)

    def _subscribe_to_detections(self, output_topics: list[str]) -> None:
        boxes.register_vision_msgs()
        cameras_by_image_topic = dict(zip(self.camera_topics + output_topics, cycle(self.camera_topics)))
        # An image topic that another node derives is assumed to be that of the camera with the same index.
        for (image_topic, topic), camera_topic in zip(resolve_detection_topics(self), cycle(self.camera_topics)):
            camera_topic = cameras_by_image_topic.get(image_topic.removesuffix("/compressed"), camera_topic)
            self._results.append(_ResultSubscriber(self, camera_topic, topic, boxes.DETECTIONS_MSGTYPE))

    def iter_messages(self) -> Iterator[TimedMessage]:
        return self.iter_single_pass()

    def _is_waiting_for_results(self) -> bool:
        return any(result.is_waiting for result in self._results)

    def get_delay(self, message: TimedMessage) -> float:
        if not self._start_time and message.msgtype != CAMERA_INFO_MSGTYPE:
            has_publishers = all(self.count_publishers(result.connection.topic) for result in self._results)
            if not (self.has_all_subscribers(message) and has_publishers):
                self._last_unmatched_time = time.monotonic()
            if time.monotonic() - self._last_unmatched_time < _DISCOVERY_DELAY_S:
                return _POLL_PERIOD_S
        if self.settings["lockstep"]:
            return _POLL_PERIOD_S if self._is_waiting_for_results() else 0
        return super().get_delay(message)

    def publish_message(self, message: TimedMessage) -> None:
        log_time_ns = round(message.timestamp_s * 1e9)
        if message.msgtype != CAMERA_INFO_MSGTYPE:
            self._start_time = self._start_time or time.monotonic()
            if message.topic not in self.range_topics:
                self._register_frame(message, log_time_ns)
        elif self.output_bag:
            self.output_bag.write_message(self._info_connections[message.topic], log_time_ns, message.data)
        super().publish_message(message)

    def _register_frame(self, message: TimedMessage, log_time_ns: int) -> None:
        results = [result for result in self._results if result.camera_topic == message.topic]
        for result in results:
            result.sent_count += 1
        with suppress(PhysMambaError):  # An invalid frame has no result, and the restore node logs the cause.
            if self.settings["lockstep"]:  # Otherwise each invalid frame would cost a timeout.
                image_messages.decode_image(message.data, message.msgtype)
            header = image_messages.parse_header(message.data, message.msgtype)
            for result in results:
                result.in_flight.append(_SentFrame(header, time.monotonic(), log_time_ns))

    def run_iteration(self, spin_once: SpinFunction) -> None:
        super().run_iteration(spin_once)
        if self.is_active and self.next_message is None and not self._is_waiting_for_results():
            self.is_finished = True
            for result in self._results:
                received_count = len(result.latencies_s)
                required_count = result.sent_count if self.settings["lockstep"] else 1
                if received_count < required_count:
                    counts = f"{result.sent_count - received_count} of {result.sent_count}"
                    raise PhysMambaError(f"{counts} frames did not come back on {result.connection.topic}")

    def _print_summaries(self) -> None:
        for result in self._results:
            prefix = f"{result.connection.topic}: " if len(self.camera_topics) > 1 else ""
            print(prefix + result.format_summary(self._start_time), flush=True)
