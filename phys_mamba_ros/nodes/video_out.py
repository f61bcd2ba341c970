"""Connects one camera of the restore node to the destinations in its `video_out` parameter."""

import os
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue

from ..io.network import live_source
from ..io.ros_messages import image_messages, video_packets
from ..io.ros_messages.packet_labels import parse_pixel_layout
from ..streaming.access_control import generate_token
from ..streaming.destinations import OutputGroup
from ..streaming.playback_source import read_pixel_aspect_ratio
from ..streaming.stream_output import LiveFrame
from ..streaming.viewer_state import ViewerControls
from ..utils.errors import PhysMambaError
from ..utils.queues import EncodedFrame
from .base_node import BaseNode
from .parameters import SOURCE_ENV_VAR
from .source_link import EncodedFrameSubscriber, SourceStatusSubscriber
from .subscriber import ImageSubscriber


class VideoOut:
    """Opens `destinations` until `node` is deactivated, and gives them the original and the faults of `subscriber`."""

    def __init__(
        self, node: BaseNode, controls: ViewerControls, destinations: list[str], subscriber: ImageSubscriber
    ) -> None:
        settings = node.settings
        self._node = node
        self._subscriber = subscriber
        self._codec = ""  # Of the input topic's latest key frame.
        self._source_status = SourceStatusSubscriber(node, subscriber.topic)
        source = live_source.resolve_source(os.environ.get(SOURCE_ENV_VAR, ""))
        is_live = live_source.is_live_source(source)
        self._file_aspect_ratio = Fraction(1)
        if source and not is_live:
            with suppress(PhysMambaError):  # The player reports a file that cannot be read.
                self._file_aspect_ratio = read_pixel_aspect_ratio(Path(source).expanduser())
        self._outputs = OutputGroup(destinations, settings["bitrate"], settings["encoder"], source)
        saved_values = node.saved_state.values
        token = saved_values.get("token") or generate_token()  # An open page must be able to reconnect.
        self._outputs.open_outputs(
            controls,
            self._get_source_warnings,
            keep_original=settings["record_original"],
            is_recording=saved_values.get("is_recording", True),
            default_token=token,
            check_paths="token" not in saved_values,  # A disk that fails during a dive must not stop the video.
        )
        node.saved_state.save_value("token", token)
        node.exit_stack.callback(self._outputs.close)
        self.recorder = self._outputs.recorder
        self.recorder.has_encoded_source = is_live  # The player's decoded frames may be discovered first.
        self._frame_subscriber: EncodedFrameSubscriber | None = None
        if self.recorder.is_available:
            node.create_steady_timer(0.25, self._save_recording_state)
            node.exit_stack.callback(self._save_recording_state)
            if settings["record_original"]:
                subscriber.on_batch = self._record_messages
                self._frame_subscriber = EncodedFrameSubscriber(
                    node, subscriber.topic, self.recorder.send_encoded_frame
                )

    def send_frame(self, frame: LiveFrame) -> None:
        if self._frame_subscriber:
            self._frame_subscriber.drain_messages()  # The recorder must get a frame's packet before its pixels.
        self._source_status.drain_messages()
        ratio = self._source_status.pixel_aspect_ratio or self._file_aspect_ratio
        self._outputs.send_frame(frame._replace(pixel_aspect_ratio=ratio))

    def get_status(self) -> DiagnosticStatus:
        recording = self.recorder.get_status()
        warnings = self._outputs.get_warnings()
        level = DiagnosticStatus.WARN if warnings else DiagnosticStatus.OK
        values = [KeyValue(key="recording", value=recording["state"])]
        if recording["free_bytes"] is not None:
            values.append(KeyValue(key="disk_free_gb", value=f"{recording['free_bytes'] / 1e9:.1f}"))
        return DiagnosticStatus(
            level=DiagnosticStatus.ERROR if recording["state"] == "failed" else level,
            name=f"{self._node.get_name()}: recording of {self._subscriber.topic}",
            message="; ".join(warnings) or ("recording" if self.recorder.is_recording else "not recording"),
            values=values,
        )

    def _get_source_warnings(self) -> list[str]:
        return self._source_status.get_warnings() + self._subscriber.statistics.get_warnings()

    def _save_recording_state(self) -> None:
        """The web viewer changes the state from its own thread, so it is polled."""
        if self._node.saved_state.values.get("is_recording", True) != self.recorder.is_recording:
            self._node.saved_state.save_value("is_recording", self.recorder.is_recording)

    def _record_messages(self, batch: list[bytes]) -> None:
        """Give the recorder the payload of each compressed input message, including those that will be dropped."""
        msgtype = self._subscriber.msgtype
        if msgtype == image_messages.IMAGE_MSGTYPE:
            if self._codec:  # An uncompressed camera has replaced a compressed one.
                self._codec = ""
                self.recorder.send_encoded_frame(EncodedFrame(time.time_ns(), b"", False))
            return
        for data in batch:
            with suppress(PhysMambaError):  # The subscriber reports an invalid message.
                packet = video_packets.parse_packet(data, msgtype)
                is_video = video_packets.is_video_packet(data, msgtype)
                keyframe_codec = video_packets.detect_keyframe_codec(packet)
                if not is_video and keyframe_codec != "mjpeg":
                    keyframe_codec = None  # A PNG, TIFF or zstd image can contain the bytes of a parameter set.
                if "bayer" in packet.format.lower() or parse_pixel_layout(packet.format).luma_encoding:
                    self._codec = ""  # A video file cannot hold the label that these samples need.
                elif keyframe_codec or not is_video:
                    self._codec = keyframe_codec or ""
                frame = EncodedFrame(time.time_ns(), packet.data, bool(keyframe_codec), self._codec)
                self.recorder.send_encoded_frame(frame)
