"""Builds and reads MCAP files with only the mcap package, and Foxglove's images in each of their encodings."""

import base64
import json
import struct
from typing import NamedTuple

import flatbuffers
import numpy as np
from google.protobuf import descriptor_pb2, message_factory, timestamp_pb2
from mcap.reader import make_reader
from mcap.writer import CompressionType, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from helpers import message_builders
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE, get_standard_typestore

START_TIME_NS = 1_700_000_000 * 10**9
FRAME_PERIOD_NS = 100_000_000
OPTIONAL_LABEL = 1
PROTOBUF_TYPES = {"uint32": 7, "string": 9, "message": 11, "uint8[]": 12}  # FieldDescriptorProto.Type.


class McapTopic(NamedTuple):
    schema: tuple | None  # Name, encoding and data.
    encoding: str
    payloads: list
    metadata: dict = {}
    times: list | None = None


def make_ros2_topic(msgtype, payloads, **topic_fields):
    text = get_standard_typestore().generate_msgdef(msgtype, ros_version=2)[0]
    return McapTopic((msgtype, "ros2msg", text.encode()), "cdr", list(payloads), **topic_fields)


def write_mcap(path, topics, profile="ros2", compression="ZSTD", write_attachments=lambda writer: None, **options):
    with path.open("wb") as file:
        writer = Writer(file, compression=CompressionType[compression], **options)
        entries = []
        writer.start(profile)
        for name, topic in topics.items():
            schema = writer.register_schema(*topic.schema) if topic.schema else 0
            channel = writer.register_channel(name, topic.encoding, schema, topic.metadata)
            times = topic.times or [START_TIME_NS + index * FRAME_PERIOD_NS for index in range(len(topic.payloads))]
            entries += [
                (time, channel, n, data) for n, (time, data) in enumerate(zip(times, topic.payloads, strict=True))
            ]
        for time, channel, number, data in sorted(entries):
            writer.add_message(channel, time, data, time - 7, 40 + number)
        write_attachments(writer)
        writer.finish()
    return path


def read_mcap(path):
    """Return an McapTopic for each topic, whose `times` are (log time, publish time, sequence) tuples."""
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        topics = {}
        summary = reader.get_summary()
        for channel in summary.channels.values():
            schema = summary.schemas.get(channel.schema_id)
            schema_fields = schema and (schema.name, schema.encoding, schema.data)
            topics[channel.topic] = McapTopic(schema_fields, channel.message_encoding, [], channel.metadata, [])
        for _, channel, message in reader.iter_messages():
            topics[channel.topic].payloads.append(message.data)
            topics[channel.topic].times.append((message.log_time, message.publish_time, message.sequence))
    return topics


_COMPRESSED_FIELDS = [("frame_id", "string"), ("data", "uint8[]"), ("format", "string")]
FOXGLOVE_FIELDS = {
    "RawImage": [
        ("frame_id", "string"), ("width", "uint32"), ("height", "uint32"), ("encoding", "string"), ("step", "uint32"),
        ("data", "uint8[]"),
    ],
    "CompressedImage": _COMPRESSED_FIELDS,
    "CompressedVideo": _COMPRESSED_FIELDS,
}  # fmt: skip


class FoxgloveCodec:
    """One schema in one encoding. A message is a dictionary, whose `timestamp` is seconds and nanoseconds."""

    def __init__(self, name, encoding):
        self.fields = FOXGLOVE_FIELDS[name]
        self.serialization_format = "cdr" if encoding == "omgidl" else encoding
        self.msgtype = f"foxglove_msgs/msg/{name}"
        body = "".join(f"\n{field_type} {field}" for field, field_type in self.fields)
        self.store = get_typestore(Stores.ROS2_JAZZY)
        self.store.register(get_types_from_msg(f"builtin_interfaces/Time timestamp{body}", self.msgtype))
        files = descriptor_pb2.FileDescriptorSet()
        timestamp_pb2.DESCRIPTOR.CopyToProto(files.file.add())
        file = files.file.add(name="a.proto", package="foxglove", syntax="proto3", dependency=[files.file[0].name])
        message = file.message_type.add(name=name)
        message.field.add(
            name="timestamp",
            number=1,
            label=OPTIONAL_LABEL,
            type=PROTOBUF_TYPES["message"],
            type_name=".google.protobuf.Timestamp",
        )
        for number, (field, field_type) in enumerate(reversed(self.fields), 2):
            message.field.add(name=field, number=number, label=OPTIONAL_LABEL, type=PROTOBUF_TYPES[field_type])
        self.proto = message_factory.GetMessages(files.file)[f"foxglove.{name}"]
        self.schema = {
            "cdr": (f"foxglove.{name}", "ros2msg", self.store.generate_msgdef(self.msgtype, ros_version=2)[0].encode()),
            "omgidl": (f"foxglove::{name}", "omgidl", b"module foxglove {};"),
            "ros1": (f"foxglove_msgs/{name}", "ros1msg", f"time timestamp{body}".encode()),
            "protobuf": (f"foxglove.{name}", "protobuf", files.SerializeToString()),
            "json": (f"foxglove.{name}", "jsonschema", b"{}"),
            "flatbuffer": (f"foxglove.{name}", "flatbuffer", b"\xff\0"),
        }[encoding]

    def make_topic(self, messages):
        return McapTopic(
            self.schema, self.serialization_format, [self.serialize_message(**message) for message in messages]
        )

    def serialize_message(self, timestamp, **fields):
        if self.serialization_format == "json":
            fields |= {"timestamp": {"sec": timestamp[0], "nsec": timestamp[1]}}
            return json.dumps(fields | {"data": base64.b64encode(fields["data"]).decode()}).encode()
        if self.serialization_format == "protobuf":
            return self.proto(timestamp={"seconds": timestamp[0], "nanos": timestamp[1]}, **fields).SerializeToString()
        if self.serialization_format == "flatbuffer":
            return self._serialize_flatbuffer(timestamp, fields)
        fields["data"] = np.frombuffer(fields["data"], np.uint8)
        types = self.store.types
        message = types[self.msgtype](types["builtin_interfaces/msg/Time"](*timestamp), **fields)
        return bytes(getattr(self.store, f"serialize_{self.serialization_format}")(message, self.msgtype))

    def _serialize_flatbuffer(self, timestamp, fields):
        builder = flatbuffers.Builder()
        factories = {"string": builder.CreateString, "uint8[]": builder.CreateByteVector, "uint32": int}
        values = [factories[field_type](fields[name]) for name, field_type in self.fields]
        builder.StartObject(1 + len(values))
        builder.PrependUint32(timestamp[1])
        builder.PrependUint32(timestamp[0])
        builder.PrependStructSlot(0, builder.Offset(), 0)
        for slot, ((_, field_type), value) in enumerate(zip(self.fields, values, strict=True), 1):
            prepend = builder.PrependUint32Slot if field_type == "uint32" else builder.PrependUOffsetTRelativeSlot
            prepend(slot, value, 0)
        builder.Finish(builder.EndObject())
        return bytes(builder.Output())

    def deserialize_message(self, data):
        if self.serialization_format == "json":
            fields = json.loads(data)
            return fields | {"timestamp": tuple(fields["timestamp"].values()), "data": base64.b64decode(fields["data"])}
        if self.serialization_format == "flatbuffer":
            table = flatbuffers.Table(data, struct.unpack_from("<I", data)[0])
            time, *offsets = (table.Pos + table.Offset(4 + 2 * slot) for slot in range(1 + len(self.fields)))
            readers = {"uint32": lambda offset: struct.unpack_from("<I", data, offset)[0], "uint8[]": table.String}
            readers["string"] = lambda offset: table.String(offset).decode()
            fields = {
                name: readers[field_type](offset)
                for (name, field_type), offset in zip(self.fields, offsets, strict=True)
            }
            return fields | {"timestamp": struct.unpack_from("<II", data, time)}
        if self.serialization_format == "protobuf":
            message = self.proto.FromString(data)
            time = message.timestamp.seconds, message.timestamp.nanos
        else:
            message = getattr(self.store, f"deserialize_{self.serialization_format}")(data, self.msgtype)
            time = message.timestamp.sec, message.timestamp.nanosec
        return {name: getattr(message, name) for name, _ in self.fields} | {
            "timestamp": time,
            "data": bytes(message.data),
        }


def make_camera_topic(frames=message_builders.PANNING_FRAMES[:3], encoding="rgb8"):
    return make_ros2_topic(
        IMAGE_MSGTYPE, (message_builders.make_raw_image(rgb, encoding, stamp=index) for index, rgb in enumerate(frames))
    )
