"""Builds and reads the bag of a short dive in each format, without the package's own bag code."""

import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.convert.converter import LATCH
from rosbags.typesys import Stores, get_typestore

from helpers import message_builders
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, COMPRESSED_IMAGE_MSGTYPE, IMAGE_MSGTYPE

ALTITUDE_DEFINITION = "float32 metres\n"


def generate_dive_messages(clip, start=0, count=6):
    for index in range(start, start + count):
        stamp = 10 + index / 30
        rgb = clip[index][0]
        yield "/cam/camera_info", CAMERA_INFO_MSGTYPE, stamp, message_builders.make_camera_info(stamp)
        yield (
            "/cam/image_raw",
            IMAGE_MSGTYPE,
            stamp,
            message_builders.make_raw_image(rgb[..., ::-1], "bgr8", stamp, row_padding=4),
        )
        yield (
            "/aft/image_raw/compressed",
            COMPRESSED_IMAGE_MSGTYPE,
            stamp,
            message_builders.make_compressed_image(message_builders.encode_image_file(rgb), "jpeg", stamp),
        )
        yield (
            "/cam/depth",
            IMAGE_MSGTYPE,
            stamp,
            message_builders.make_raw_image(rgb[:9, :9, 0].astype(np.uint16), "16UC1", stamp),
        )
        yield "/altitude", "rov/msg/Altitude", stamp, b"\0\1\0\0" + np.float32(index).tobytes()


def write_bag(path, entries, storage="MCAP", compression="NONE"):
    writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    connections = {}
    writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    writer.set_custom_data("vehicle", "eel")
    with writer:
        for index, (topic, msgtype, stamp, data) in enumerate(entries):
            if topic not in connections:
                options = {"typestore": image_messages.get_standard_typestore()}
                if "rov" in msgtype:
                    options = {
                        "msgdef": ALTITUDE_DEFINITION,
                        "rihs01": "RIHS01_" + "a" * 64,
                        "offered_qos_profiles": LATCH,
                    }
                connections[topic] = writer.add_connection(topic, msgtype, **options)
            writer.write(connections[topic], round(stamp * 1e9) + index % 5, data)
    return path


def read_messages_by_topic(path):
    """Return (log time, data, (msgtype, definition, extension)) tuples by topic, read by rosbags."""
    messages_by_topic = {}
    with (rosbag1.Reader if path.suffix == ".bag" and path.is_file() else rosbag2.Reader)(path) as reader:
        for connection, log_time_ns, data in reader.messages():
            connection_details = connection.msgtype, connection.msgdef.data, connection.ext
            messages_by_topic.setdefault(connection.topic, []).append((log_time_ns, bytes(data), connection_details))
    return messages_by_topic


def write_single_file_bag(tmp_path, clip, storage_format):
    """Write a bag file of 24 frames. A ROS 2 bag has 120 messages, and a ROS 1 bag has no /altitude."""
    entries = list(generate_dive_messages(clip, 0, 24))
    if storage_format in ("MCAP", "SQLITE3"):
        return next(write_bag(tmp_path / "in", entries, storage_format).glob("in.*"))
    if storage_format == "ZSTD":
        path = tmp_path / "in.mcap"
        with path.open("wb") as file:
            writer = McapWriter(file, compression=CompressionType.ZSTD, chunk_size=1 << 30)
            writer.start("ros2")
            channels = {
                topic: writer.register_channel(topic, "cdr", writer.register_schema(msgtype, "", b""))
                for topic, msgtype, _, _ in entries[:5]
            }
            for topic, _, stamp, data in entries:
                writer.add_message(channels[topic], round(stamp * 1e9), data, 0)
            writer.finish()
        return path
    path = tmp_path / "in.bag"
    writer = rosbag1.Writer(path)
    typestore = image_messages.get_standard_typestore()
    if storage_format != "ROS1":
        writer.set_compression(writer.CompressionFormat[storage_format])
    with writer:
        connections = {
            topic: writer.add_connection(topic, msgtype, typestore=get_typestore(Stores.ROS1_NOETIC))
            for topic, msgtype, _, _ in entries[:4]
        }
        for topic, msgtype, stamp, data in entries:
            if topic in connections:
                writer.write(connections[topic], round(stamp * 1e9), typestore.cdr_to_ros1(data, msgtype))
    return path
