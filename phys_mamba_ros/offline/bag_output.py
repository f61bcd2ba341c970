"""Copies a bag and adds its restored camera topics."""

import logging
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from threading import Event

from ..io.bags import bag_writer, camera_reader
from ..io.bags.bag_reader import BagReader
from ..io.bags.camera_reader import BagCameraReader, BagFrame
from ..io.bags.records import BagMessage, get_serialization_format, is_latched, is_ros_connection
from ..io.ros_messages import image_messages, video_packets
from ..io.ros_messages.image_messages import ImageFrame
from ..io.sources import FrameSource
from ..io.sources.bag_source import BagSource
from ..utils.errors import PhysMambaError
from ..utils.progress import create_progress_bar
from ..utils.range_measurement import RangeMeasurement
from ..utils.time_range import FULL_TIME_RANGE
from .codec_pool import MAX_QUEUED_FRAMES, create_codec_pool
from .stream_factory import StreamFactory

log = logging.getLogger(__name__)

_MAX_QUEUED_ITEMS = 200
# A restored frame as a serialised message. A video frame is an image instead, because it must be encoded in order.
_RestoredFuture = Future[bytes | ImageFrame]
_OutputItem = BagMessage | tuple[BagFrame, _RestoredFuture]


def write_restored_bag(
    source: FrameSource, path: Path, streams: StreamFactory, smoothing: float, replace_raw: bool, quality: int
) -> None:
    """Copy the messages in a bag's time range to `path`, and add the restored frames of each camera.

    Args:
        source: A `BagSource`.
        path: The output bag, as for `bag_writer.create_bag`.
        streams: Creates the stream that restores each camera.
        smoothing: The temporal smoothing of those streams.
        replace_raw: Write the restored frames to the cameras' own topics, and omit the raw frames.
        quality: The JPEG quality of restored frames, for a camera that was recorded as JPEG.

    Raises:
        PhysMambaError: If the time range has no frame, or the output cannot store a camera's topic.
    """
    assert isinstance(source, BagSource)
    bag = source.bag
    if path.suffix.lower() in (".db3", ".bag"):
        _check_ros_cameras(source, path)
    with bag_writer.create_bag(path, bag.format, bag.connections) as writer:
        output = _RestoredBagWriter(bag, writer, source.readers_by_topic, replace_raw)
        with create_codec_pool() as pool, create_progress_bar() as progress_bar:
            message_count = bag.message_count if source.time_range == FULL_TIME_RANGE else None
            task = progress_bar.add_task("messages", total=message_count)
            for item in _iter_output_items(source, streams, smoothing, quality, pool):
                output.write_item(item)
                if isinstance(item, BagMessage):
                    progress_bar.advance(task)
        if not output.frame_count:
            raise source.build_no_frames_error()
        for topic in source.cameras:
            if topic in output.restored_topics:
                log.info("%s -> %s", topic, output.restored_topics[topic])


def _check_ros_cameras(source: BagSource, path: Path) -> None:
    """Reject an output format that is meant for ROS's tools, if they would find no camera in it."""
    for connection in source.bag.connections:
        if connection.topic in source.cameras and not is_ros_connection(connection):
            raise PhysMambaError(
                f"{path}: only MCAP can store the camera {connection.topic}, which is "
                f"{get_serialization_format(connection)}; end the output's name in .mcap"
            )


def _iter_output_items(
    source: BagSource, streams: StreamFactory, smoothing: float, quality: int, pool: ThreadPoolExecutor
) -> Iterator[_OutputItem]:
    """Yield each message in order, followed by the frames that it completes, each with its restoration's future.

    Frames are decoded and encoded concurrently, but restored in order, because smoothing depends on the previous frame.
    """
    cameras = source.readers_by_topic
    streams_by_topic = streams.create_streams(smoothing)

    def restore_frame(
        frame: BagFrame, ranges: RangeMeasurement | None, previous_restored: Event, restored: Event
    ) -> bytes | ImageFrame:
        connection = frame.message.connection
        try:
            image = frame.decode_image()
            previous_restored.wait()
            rgb = streams_by_topic[connection.topic].restore(image.rgb, image.header.stamp_s, ranges=ranges)
        finally:
            previous_restored.wait()
            restored.set()
        image = image._replace(rgb=rgb)
        if frame.is_video:
            return image
        return cameras[connection.topic].adapters[connection.id].serialize_image(frame.message.data, image, quality)

    queue = deque[_OutputItem]()
    queued_frame_count = 0
    previous_restored = Event()
    previous_restored.set()
    start_ns, stop_ns = source.bag.get_time_bounds(source.time_range)
    latched_messages = _read_latched_messages(source.bag, start_ns, cameras) if start_ns else []
    items = camera_reader.iter_messages_and_frames(source.bag, cameras.values(), None, start_ns, stop_ns)
    for item in chain(latched_messages, items):
        if isinstance(item, BagFrame):
            ranges = None if item.header == camera_reader.EMPTY_HEADER else streams.get_range(item.header)
            restored = Event()
            queue.append((item, pool.submit(restore_frame, item, ranges, previous_restored, restored)))
            previous_restored = restored
            queued_frame_count += 1
        else:
            queue.append(item)
        while queue:
            if not isinstance(queue[0], BagMessage):
                if queued_frame_count <= MAX_QUEUED_FRAMES and len(queue) <= _MAX_QUEUED_ITEMS:
                    break
                queued_frame_count -= 1
            yield queue.popleft()
    yield from queue


def _read_latched_messages(bag: BagReader, start_ns: int, camera_topics: Collection[str]) -> list[BagMessage]:
    """Return what a subscriber that joins at `start_ns` receives: the last latched messages, and all of tf_static."""
    topics = {connection.topic for connection in bag.connections if is_latched(connection)} - set(camera_topics)
    if not topics:
        return []
    latest_messages: dict[object, BagMessage] = {}
    for message in bag.iter_messages(topics, None, start_ns):
        key = message.data if message.connection.topic.endswith("tf_static") else message.connection.id
        latest_messages[key] = message
    return [message._replace(log_time_ns=start_ns) for message in latest_messages.values()]


class _RestoredBagWriter:
    """Writes each input message and each restored frame to its topic in the output bag.

    Attributes:
        restored_topics: The output topic of each camera of which a restored frame was written.
    """

    def __init__(
        self, bag: BagReader, writer: bag_writer.BagWriter, cameras: dict[str, BagCameraReader], replace_raw: bool
    ) -> None:
        if replace_raw:
            output_topics = {topic: camera.output_topic for topic, camera in cameras.items()}
        else:
            output_topics = _map_restored_topics(bag, cameras)
        _check_output_topics(bag, output_topics)
        self.restored_topics: dict[str, str] = {}
        self.frame_count = 0
        self._bag = bag
        self._writer = writer
        self._cameras = cameras
        self._replace_raw = replace_raw
        self._encoders = defaultdict[str, video_packets.PacketEncoder](video_packets.PacketEncoder)
        self._restored_connections = {}
        for connection in bag.connections:
            if connection.topic in output_topics:
                camera = cameras.get(connection.topic)
                template = camera.get_output_connection(connection) if camera else connection
                self._restored_connections[connection.id] = template._replace(topic=output_topics[connection.topic])
            writer.add_connection(connection)
        for record in bag.iter_attachments():
            writer.write_attachment(record)

    def write_item(self, item: _OutputItem) -> None:
        """Write a message or a restored frame. A failure is added to the input bag's `decode_errors`."""
        message = item if isinstance(item, BagMessage) else item[0].message
        try:
            if isinstance(item, BagMessage):
                self._copy_message(item)
            else:
                self._write_frame(*item)
        except PhysMambaError as error:
            self._bag.decode_errors.add_error(message.connection.topic, message.log_time_ns, error)

    def _copy_message(self, message: BagMessage) -> None:
        connection = message.connection
        camera = self._cameras.get(connection.topic)
        is_replaced = self._replace_raw and camera is not None and connection.id in camera.adapters
        if not is_replaced:
            self._writer.write_message(*message)
        is_camera_info = camera is None and connection.id in self._restored_connections
        if is_camera_info:
            self._writer.write_message(*message._replace(connection=self._restored_connections[connection.id]))

    def _write_frame(self, frame: BagFrame, future: _RestoredFuture) -> None:
        """Write a restored frame. If it fails, keep its raw message, unless that would corrupt the restored video."""
        message = frame.message
        connection = message.connection
        self.frame_count += 1
        try:
            data = future.result()
            if isinstance(data, ImageFrame):
                packet = self._encoders[connection.topic].encode_frame(data)
                adapter = self._cameras[connection.topic].adapters[connection.id]
                data = adapter.serialize_packet(message.data, data, packet)
        except PhysMambaError:
            if self._replace_raw and not frame.is_video:
                self._writer.write_message(*message)
            raise
        restored_connection = self._restored_connections[connection.id]
        self._writer.write_message(*message._replace(connection=restored_connection, data=data))
        self.restored_topics[connection.topic] = self._writer.add_connection(restored_connection).topic


def _map_restored_topics(bag: BagReader, cameras: dict[str, BagCameraReader]) -> dict[str, str]:
    """Map /left/image_raw to /left/restored/image_raw, and /left/camera_info to /left/restored/camera_info."""
    existing_topics = {connection.topic for connection in bag.connections}
    restored_topics = {}
    for topic, camera in cameras.items():
        info_topic = image_messages.get_camera_info_topic(topic)
        namespace = info_topic.removesuffix("camera_info")
        restored_topics[topic] = f"{namespace}restored/{camera.output_topic.removeprefix(namespace)}"
        if info_topic in existing_topics:
            restored_topics[info_topic] = f"{namespace}restored/camera_info"
    return restored_topics


def _check_output_topics(bag: BagReader, output_topics: dict[str, str]) -> None:
    """Reject a mapping from input to output topics that would mix two topics."""
    existing_topics = {connection.topic for connection in bag.connections}
    input_topics: dict[str, str] = {}
    for topic, output_topic in output_topics.items():
        if output_topic != topic and output_topic in existing_topics:
            raise PhysMambaError(f"{bag.path} already has {output_topic}; restore the original bag, or use --replace")
        if input_topics.setdefault(output_topic, topic) != topic:
            raise PhysMambaError(
                f"{input_topics[output_topic]} and {topic} would both become {output_topic}; choose one with --topic"
            )
