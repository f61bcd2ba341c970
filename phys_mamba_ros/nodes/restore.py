"""The restore node: subscribes to camera topics and publishes restored images.

`RestorationChannel.on_frame` is the whole path of a frame.
"""

from collections.abc import Sequence
from copy import copy
from itertools import cycle
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.parameter import Parameter
from sensor_msgs.msg import CompressedImage, Image
from std_srvs.srv import SetBool

from ..io.ros_messages import image_messages
from ..io.ros_messages.image_messages import ImageFrame, ImageMessageBuffer
from ..io.ros_messages.message_decoder import ReceivedFrame
from ..kernels import yuv_numba
from ..model import checkpoint
from ..restoration.estimate import Estimate
from ..restoration.mask import UserMask
from ..restoration.restorer import Restorer
from ..restoration.stereo import StereoCamera, StereoRig
from ..restoration.stream import Stream
from ..streaming.failsafe import FailsafeRestorer
from ..streaming.stream_output import LiveFrame
from ..streaming.warm_up import is_compiling, warm_up_pipeline
from ..utils import threads
from ..utils.errors import PhysMambaError
from . import camera_parameters
from .base_node import BaseNode
from .camera_info import CameraInfoRelay
from .camera_parameters import get_camera_setting
from .diagnostics import publish_diagnostics
from .parameters import RESTORE_PARAMETERS
from .publisher import FramePublisher
from .range_subscriber import RangeSubscriber
from .saved_locks import SavedLocks
from .subscriber import ImageSubscriber
from .topics import check_no_feedback_loop

if TYPE_CHECKING:
    from .video_out import VideoOut

_MAX_THREADS = 4  # The network is too small to gain from more.
_STEREO_WARNING = "restored on its own, since the stereo cameras disagree; is one of them dark, dazzled or strobing?"


class RestorationChannel:
    """One input topic and its outputs. Colour and mono frames have separate streams, as their corrections differ."""

    def __init__(
        self, node: "RestoreNode", input_topic: str, output_topic: str, color_stream: Stream, mono_stream: Stream
    ) -> None:
        self.node = node
        self.color_stream = color_stream
        self.mono_stream = mono_stream
        self.image_publisher = FramePublisher(node, output_topic, Image)
        self.compressed_publisher = FramePublisher(node, f"{output_topic}/compressed", CompressedImage)
        self.side_by_side_publisher = FramePublisher(node, f"{output_topic}/side_by_side", Image)
        self.transmission_publisher = FramePublisher(node, f"{output_topic}/transmission", Image)
        self.video_out: VideoOut | None = None
        self.range_subscriber: RangeSubscriber | None = None
        self.subscriber = ImageSubscriber(node, input_topic, self.on_frame)
        self.camera_info_relay: CameraInfoRelay | None = None
        input_info_topic = image_messages.get_camera_info_topic(input_topic)
        output_info_topic = image_messages.get_camera_info_topic(output_topic)
        if input_info_topic != output_info_topic:
            self.camera_info_relay = CameraInfoRelay(node, input_info_topic, output_info_topic)
        self._failsafe = FailsafeRestorer(input_topic)
        self._estimate: Estimate | None = None  # Of the last frame, until the next status reports it.

    def on_frame(self, frame: ReceivedFrame) -> None:
        """Decode, restore, encode and publish one frame. Only outputs that have a subscriber are computed."""
        publishers = (
            self.image_publisher,
            self.compressed_publisher,
            self.side_by_side_publisher,
            self.transmission_publisher,
        )
        subscribed = {publisher for publisher in publishers if publisher.get_subscription_count()}
        if not subscribed and not self.video_out:
            return

        is_raw_image = frame.msgtype == image_messages.IMAGE_MSGTYPE
        bypass_publisher = self.image_publisher if is_raw_image else self.compressed_publisher
        if not self.node.enabled and frame.message and bypass_publisher in subscribed:
            bypass_publisher.publish(frame.message)
            subscribed.remove(bypass_publisher)
            self.subscriber.statistics.failure = None

        if subscribed or self.video_out:
            raw = frame.decode_image()
            buffer = ImageMessageBuffer(raw)
            result = self._restore_image(raw, buffer)
            if self.video_out:
                self.video_out.send_frame(result)
            self._publish_images(subscribed, raw, result, buffer)

        if self.camera_info_relay:
            self.camera_info_relay.publish_for_stamp(frame.header.stamp_ns)
        self.subscriber.statistics.record_publication()

    def _restore_image(self, raw: ImageFrame, buffer: ImageMessageBuffer) -> LiveFrame:
        """Restore directly into the outgoing message. If the node is disabled or the model fails, `output` is raw."""
        statistics = self.subscriber.statistics
        result = LiveFrame(raw.rgb, raw.rgb, statistics.last_arrival_time)
        if self.node.enabled:
            stream = self.mono_stream if raw.mono else self.color_stream
            stamp_s = raw.header.stamp_s
            ranges = self.range_subscriber.find_nearest(stamp_s) if self.range_subscriber else None
            result = self._failsafe.restore_frame(stream, result, stamp_s, buffer.rgb, ranges)
            self.node.saved_locks.save_locks()
            if isinstance(stream, StereoCamera) and stream.is_independent:
                statistics.warning = _STEREO_WARNING
                self.node.warn_throttled(f"{self.subscriber.topic}: {_STEREO_WARNING}")
        self._estimate = result.estimate
        statistics.failure = result.failure
        return result

    def _publish_images(
        self, subscribed: set[FramePublisher], raw: ImageFrame, result: LiveFrame, buffer: ImageMessageBuffer
    ) -> None:
        restored = raw._replace(rgb=result.output)
        if self.image_publisher in subscribed:
            self.image_publisher.publish(buffer.encode_image(restored))
        if self.compressed_publisher in subscribed:
            quality = self.node.jpeg_quality
            data = image_messages.encode_compressed_image(restored, quality, threads=threads.get_thread_count())
            self.compressed_publisher.publish(data)
        if self.side_by_side_publisher in subscribed:
            side_by_side = raw._replace(rgb=np.hstack([raw.rgb, restored.rgb]))
            self.side_by_side_publisher.publish(image_messages.encode_raw_image(side_by_side))
        if self.transmission_publisher in subscribed and result.estimate and result.estimate.transmission is not None:
            self.transmission_publisher.publish(_encode_transmission(result.estimate.transmission, raw))

    def get_status(self) -> DiagnosticStatus:
        """Get the camera's diagnostics. `clarity` is included if a frame has been restored since the last call."""
        restorer = self.node.restorer
        estimate = self._estimate
        self._estimate = None
        values = {"device": restorer.device, "backend": restorer.backend}
        if estimate and estimate.clarity is not None:
            values["clarity"] = f"{estimate.clarity:.3f}"
        activity = "restoring, without denoising until its kernels are compiled" if is_compiling() else "restoring"
        if not self.node.enabled:
            activity = "disabled: passing frames through"
        return self.subscriber.statistics.get_status(activity, **values)


class RestoreNode(BaseNode):
    """Restores each camera of `input_topic`. It is also the `ViewerControls` of the web viewer."""

    def __init__(self) -> None:
        super().__init__("restore", RESTORE_PARAMETERS)
        self._input_topics = self.resolve_topics("input_topic")
        self._output_topics = self.resolve_topics("output_topic")
        self._range_topics = self.resolve_topics("range_topic") if self.settings["range_topic"] else []
        _check_topics(self._input_topics, self._output_topics, self._range_topics)
        self._camera_count = len(self._input_topics)
        camera_parameters.check_camera_parameter_names(self._parameter_overrides, self._camera_count)
        self.declare_settings(camera_parameters.build_camera_specs(self._camera_count))
        self.enabled: bool = self.saved_state.values.get("enabled", True)
        self.restorer: Restorer  # The first camera's, which `video_out` shows.
        # One of each for each camera. The streams outlive a deactivation, so that a lock does too.
        self._restorers: list[Restorer] = []
        self._color_streams: Sequence[Stream] = []
        self._mono_streams: Sequence[Stream] = []
        self.saved_locks = SavedLocks(None, [])
        self._video_out: VideoOut | None = None
        self.create_service(SetBool, "~/enable", self._on_enable)
        self.create_service(SetBool, "~/record", self._on_record)

    def load_resources(self) -> None:
        threads.set_thread_count(self.settings["threads"] or min(threads.get_thread_count(), _MAX_THREADS))
        self._restorers = self._create_restorers()
        self.restorer = self._restorers[0]
        self._set_default_looks()
        self._color_streams = self._create_streams()
        self._mono_streams = self._create_streams()
        self.apply_settings(self.settings)
        streams = [*self._color_streams, *self._mono_streams]
        shared_streams = dict.fromkeys(stream.rig.shared for stream in streams if isinstance(stream, StereoCamera))
        self.saved_locks = SavedLocks(self.saved_state.directory, [*streams, *shared_streams])
        self.saved_locks.load_locks()
        lockstep = self._parameter_overrides.get("lockstep")  # The replay node's, whose results must be reproducible.
        is_lockstep = bool(lockstep) and str(lockstep.value).lower() == "true"
        if self.settings["video_out"]:
            yuv_numba.compile_conversions()
        for restorer in self._restorers:
            warm_up_pipeline(restorer, wait=is_lockstep)

    def release_resources(self) -> None:
        self.saved_locks.delete_locks()
        self.saved_locks = SavedLocks(None, [])
        del self.restorer
        self._restorers = []
        self._color_streams = []
        self._mono_streams = []

    def start_processing(self) -> None:
        arguments = zip(self._input_topics, self._output_topics, self._color_streams, self._mono_streams, strict=True)
        channels = [RestorationChannel(self, *channel_arguments) for channel_arguments in arguments]
        self._video_out = channels[0].video_out = self._open_video_out(channels[0].subscriber)
        status_getters = [channel.get_status for channel in channels]
        if self._video_out and self._video_out.recorder.is_available:
            status_getters.append(self._video_out.get_status)
        range_subscribers = {topic: RangeSubscriber(self, topic) for topic in set(self._range_topics)}
        for channel, topic in zip(channels, cycle(self._range_topics)):
            channel.range_subscriber = range_subscribers[topic]
        publish_diagnostics(self, lambda: [get_status() for get_status in status_getters])

    def _create_restorers(self) -> list[Restorer]:
        """Create a `Restorer` for each camera. Cameras with the same calibration and lock file share a model."""
        settings = self.settings
        restorers = []
        restorers_by_files: dict[tuple[str, str], Restorer] = {}
        for index in range(self._camera_count):
            calibration = get_camera_setting(settings, index, "calibration")
            lock_file = get_camera_setting(settings, index, "lock_file")
            look = settings[self._select_look_parameter(index)]
            if (calibration, lock_file) not in restorers_by_files:
                restorers_by_files[calibration, lock_file] = Restorer(
                    settings["weights"],
                    settings["device"],
                    look if lock_file else settings["look"],
                    backend=settings["backend"],
                    calibration=calibration,
                    lock_file=lock_file,
                )
            restorer = copy(restorers_by_files[calibration, lock_file])
            mask = get_camera_setting(settings, index, "mask")
            restorer.mask = UserMask(mask) if mask else None
            restorers.append(restorer)
        return restorers

    def _select_look_parameter(self, index: int) -> str:
        """Select the parameter that names a camera's look. The shared one does not apply to its own lock file."""
        if self.settings[f"camera{index}.lock_file"]:
            return f"camera{index}.look"
        return camera_parameters.select_parameter_name(self.settings, index, "look")

    def _set_default_looks(self) -> None:
        """Give each empty look parameter that a camera follows the weights' default look, or that of the lock file."""
        for index, restorer in enumerate(self._restorers):
            name = self._select_look_parameter(index)
            if not self.settings[name]:
                self.set_derived_setting(name, restorer.look)

    def _create_streams(self) -> Sequence[Stream]:
        if not self.settings["stereo"]:
            return [restorer.stream() for restorer in self._restorers]
        if self._camera_count == 1:
            self.warn_throttled("stereo is on, but there is one camera; list both in input_topic, with a comma")
        streams = StereoRig(self.restorer, self._camera_count).cameras
        for stream, restorer in zip(streams, self._restorers, strict=True):
            stream.restorer = restorer
        return streams

    def _open_video_out(self, subscriber: ImageSubscriber) -> "VideoOut | None":
        destinations = [name.strip() for name in self.settings["video_out"].split(",") if name.strip()]
        if not destinations:
            return None
        from .video_out import VideoOut  # It is slow to import, and most launches do not need it.

        return VideoOut(node=self, controls=self, destinations=destinations, subscriber=subscriber)

    @property
    def jpeg_quality(self) -> int:
        return self.settings["jpeg_quality"]

    def set_control(self, name: str, value: Any) -> None:
        """Apply a setting from the web viewer. It is set as a parameter, so that `ros2 param get` agrees."""
        if self.executor and name == "enabled":
            self.executor.create_task(self._set_enabled, value)
        elif self.executor:
            parameter_name = camera_parameters.select_parameter_name(self.settings, 0, name)
            self.executor.create_task(self.set_parameters, [Parameter(parameter_name, value=value)])

    def apply_settings(self, settings: dict[str, Any]) -> None:
        camera_parameters.check_stereo_overrides(settings, self._camera_count)
        looks = [get_camera_setting(settings, index, "look") for index in range(self._camera_count)]
        for look in (settings["look"], *looks):  # Validates all of them before any camera changes.
            checkpoint.resolve_look(look, self.restorer.looks)
        for index, restorer in enumerate(self._restorers):
            restorer.look = looks[index]
            restorer.strength = get_camera_setting(settings, index, "strength")
            restorer.denoise = settings["denoise"]
            restorer.remove_snow = settings["remove_snow"]
        for stream in (*self._color_streams, *self._mono_streams):
            stream.smoothing = settings["smoothing"]
            stream.locked = settings["lock"]
        self.saved_locks.save_locks()

    def _set_enabled(self, enabled: bool) -> None:
        self.enabled = enabled
        self.saved_state.save_value("enabled", enabled)

    def _on_record(self, request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
        if not self.is_active:
            response.message = "the node is not active; activate it first"
        elif not self._video_out or not self._video_out.recorder.is_available:
            response.message = "video_out names no file; launch with video_out:=dive.mkv"
        else:
            self._video_out.recorder.set_recording(request.data)
            response.success = True
            response.message = self._video_out.get_status().message
        return response

    def _on_enable(self, request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
        self._set_enabled(request.data)
        response.success = True
        response.message = "restoring" if self.enabled else "passing frames through"
        return response


def _encode_transmission(transmission: np.ndarray, frame: ImageFrame) -> bytes:
    """Encode a (3, h, w) map in [0, 1] as an `rgb8` Image with the header and size of `frame`."""
    height, width = frame.rgb.shape[:2]
    levels = (transmission * 255).round().astype(np.uint8).transpose(1, 2, 0)
    return image_messages.encode_raw_image(ImageFrame(frame.header, cv2.resize(levels, (width, height))))


def _check_topics(input_topics: list[str], output_topics: list[str], range_topics: list[str]) -> None:
    if len(range_topics) not in (0, 1, len(input_topics)):
        raise PhysMambaError(f"range_topic must name one topic, or one for each input, not {len(range_topics)}")
    if len(input_topics) != len(output_topics):
        raise PhysMambaError(
            f"input_topic names {len(input_topics)} topics, so output_topic must too, not {len(output_topics)}"
        )
    check_no_feedback_loop(input_topics, output_topics)
    if len(set(map(image_messages.get_camera_info_topic, output_topics))) < len(output_topics):
        raise PhysMambaError(
            "each output_topic needs a namespace of its own, for its camera_info: left/restored/image_raw"
        )
