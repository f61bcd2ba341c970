"""Converts image messages of any supported type and serialisation to standard ROS 2 messages, and back.

The standard messages are Image and CompressedImage in CDR. A video packet becomes a CompressedImage.
"""

import base64
import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import flatbuffers
import numpy as np
from flatbuffers.number_types import Uint32Flags
from google.protobuf import descriptor_pb2, message_factory
from rosbags.interfaces import Connection
from rosbags.typesys import get_types_from_msg

from ...utils.errors import PhysMambaError
from ..ros_messages import encodings, image_messages, video_packets
from ..ros_messages.image_messages import (
    CAMERA_INFO_MSGTYPE,
    COMPRESSED_IMAGE_MSGTYPE,
    IMAGE_MSGTYPE,
    BytesLike,
    FrameHeader,
    ImageFrame,
)
from ..ros_messages.packet_labels import build_label
from . import type_conversion
from .records import get_mcap_channel, get_serialization_format

_STANDARD_MSGTYPES = IMAGE_MSGTYPE, COMPRESSED_IMAGE_MSGTYPE, CAMERA_INFO_MSGTYPE
_FOXGLOVE_RAW_MSGTYPE = "foxglove_msgs/msg/RawImage"
_RAW_FIELDS = {"width": "uint32", "height": "uint32", "encoding": "string", "step": "uint32", "data": "uint8[]"}
_COMPRESSED_FIELDS = {"data": "uint8[]", "format": "string"}
# The names and types of the fields after `timestamp` and `frame_id`, in schema order.
_FOXGLOVE_FIELDS = {
    _FOXGLOVE_RAW_MSGTYPE: _RAW_FIELDS,
    "foxglove_msgs/msg/CompressedImage": _COMPRESSED_FIELDS,
    video_packets.FOXGLOVE_MSGTYPE: _COMPRESSED_FIELDS,
}
_UINT32_SIZE = 4
_FLATBUFFER_TIMESTAMP_SLOT = 0
_FLATBUFFER_VTABLE_HEADER_SIZE = 4
_FLATBUFFER_VTABLE_ENTRY_SIZE = 2
_FLATBUFFER_EXTRA_CAPACITY = 1024  # Bytes for the fields other than `data`.

MessageFields = dict[str, Any]


def is_image_connection(connection: Connection) -> bool:
    """Return whether the messages of `connection` are images or video packets."""
    msgtype = connection.msgtype
    return msgtype in (IMAGE_MSGTYPE, COMPRESSED_IMAGE_MSGTYPE, *_FOXGLOVE_FIELDS) or msgtype.endswith("/FFMPEGPacket")


class _MessageCodec(Protocol):
    def deserialize_fields(self, data: bytes) -> tuple[FrameHeader, MessageFields]: ...

    def serialize_fields(self, original: bytes, header: FrameHeader, fields: MessageFields) -> bytes:
        """Return the `original` message with `header`, and with those of `fields` that its type has."""


class _RosCodec:
    """ROS 1 and CDR. Non-standard types use the bag's definition, because they differ between releases."""

    def __init__(self, connection: Connection) -> None:
        self._msgtype = connection.msgtype
        self._is_ros1 = get_serialization_format(connection) == "ros1"
        if self._msgtype in _STANDARD_MSGTYPES:
            self._typestore = image_messages.get_standard_typestore()
        elif connection.msgdef.data:
            self._typestore = type_conversion.get_connection_typestore(connection)
        else:
            self._typestore = video_packets.get_packet_typestore()
            if self._msgtype in _FOXGLOVE_FIELDS and self._msgtype not in self._typestore.fielddefs:
                lines = [f"{field_type} {name}" for name, field_type in _FOXGLOVE_FIELDS[self._msgtype].items()]
                definition = "\n".join(["std_msgs/Header header", *lines])
                self._typestore.register(get_types_from_msg(definition, self._msgtype))

    def to_cdr(self, data: bytes) -> BytesLike:
        return self._typestore.ros1_to_cdr(data, self._msgtype) if self._is_ros1 else data

    def from_cdr(self, data: BytesLike, original: bytes) -> bytes:
        if not self._is_ros1:
            return bytes(data)
        # A ROS 1 header starts with `seq`, which ROS 2 lacks, so it is copied from the original message.
        _, field_definitions = self._typestore.fielddefs[self._msgtype]
        first_field_name = field_definitions[0][0]
        seq_size = _UINT32_SIZE if first_field_name == "header" else 0
        return b"".join([original[:seq_size], self._typestore.cdr_to_ros1(data, self._msgtype)[seq_size:]])

    def deserialize_fields(self, data: bytes) -> tuple[FrameHeader, MessageFields]:
        message = self._typestore.deserialize_cdr(self.to_cdr(data), self._msgtype)
        if hasattr(message, "header"):
            return image_messages.to_frame_header(message.header.stamp, message.header.frame_id), vars(message)
        return image_messages.to_frame_header(message.timestamp, message.frame_id), vars(message)

    def serialize_fields(self, original: bytes, header: FrameHeader, fields: MessageFields) -> bytes:
        message = self._typestore.deserialize_cdr(self.to_cdr(original), self._msgtype)
        header_message = image_messages.build_header_message(header)
        fields = fields | {"header": header_message, "timestamp": header_message.stamp}
        message = dataclasses.replace(message, **{name: fields[name] for name in vars(message) if name in fields})
        return self.from_cdr(self._typestore.serialize_cdr(message, self._msgtype), original)


class _ProtobufCodec:
    def __init__(self, connection: Connection) -> None:
        channel = get_mcap_channel(connection)
        if channel is None or channel.schema is None:
            raise ValueError("the channel has no schema")
        self._field_names = _FOXGLOVE_FIELDS[connection.msgtype]
        descriptors = descriptor_pb2.FileDescriptorSet.FromString(channel.schema.data)
        self._message_class = message_factory.GetMessages(descriptors.file)[channel.schema.name]

    def deserialize_fields(self, data: bytes) -> tuple[FrameHeader, MessageFields]:
        message: Any = self._message_class.FromString(data)
        stamp_ns = message.timestamp.seconds * 10**9 + message.timestamp.nanos
        header = FrameHeader(stamp_ns, getattr(message, "frame_id", ""))
        return header, {name: getattr(message, name) for name in self._field_names}

    def serialize_fields(self, original: bytes, header: FrameHeader, fields: MessageFields) -> bytes:
        message: Any = self._message_class.FromString(original)
        message.timestamp.seconds, message.timestamp.nanos = divmod(header.stamp_ns, 10**9)
        for name in self._field_names:
            setattr(message, name, fields[name].tobytes() if name == "data" else fields[name])
        return message.SerializeToString()


class _JsonCodec:
    def __init__(self, connection: Connection) -> None:
        self._field_names = _FOXGLOVE_FIELDS[connection.msgtype]

    def deserialize_fields(self, data: bytes) -> tuple[FrameHeader, MessageFields]:
        message = json.loads(data)
        timestamp = message.get("timestamp", {})
        stamp_ns = int(timestamp.get("sec", 0)) * 10**9 + int(timestamp.get("nsec", 0))
        payload = base64.b64decode(message["data"]) if isinstance(message["data"], str) else bytes(message["data"])
        return FrameHeader(stamp_ns, message.get("frame_id", "")), message | {"data": payload}

    def serialize_fields(self, original: bytes, header: FrameHeader, fields: MessageFields) -> bytes:
        seconds, nanoseconds = divmod(header.stamp_ns, 10**9)
        message = json.loads(original) | {name: fields[name] for name in self._field_names}
        message["timestamp"] = {"sec": seconds, "nsec": nanoseconds}
        message["data"] = base64.b64encode(fields["data"]).decode()
        return json.dumps(message).encode()


class _FlatbufferCodec:
    """A field's vtable slot is its index in Foxglove's schema, where `timestamp` is the first field."""

    def __init__(self, connection: Connection) -> None:
        field_types = {"frame_id": "string"} | _FOXGLOVE_FIELDS[connection.msgtype]
        self._slots = list(enumerate(field_types.items(), _FLATBUFFER_TIMESTAMP_SLOT + 1))

    def deserialize_fields(self, data: bytes) -> tuple[FrameHeader, MessageFields]:
        table = flatbuffers.Table(data, int.from_bytes(data[:_UINT32_SIZE], "little"))

        def find_field(slot: int) -> int | None:
            offset = table.Offset(_FLATBUFFER_VTABLE_HEADER_SIZE + _FLATBUFFER_VTABLE_ENTRY_SIZE * slot)
            return table.Pos + offset if offset else None

        fields: MessageFields = {}
        for slot, (name, field_type) in self._slots:
            position = find_field(slot)
            if field_type == "uint32":
                fields[name] = table.Get(Uint32Flags, position) if position else 0
            else:
                value = table.String(position) if position else b""
                fields[name] = value.decode() if field_type == "string" else value
        stamp_ns = 0
        if position := find_field(_FLATBUFFER_TIMESTAMP_SLOT):
            stamp_ns = table.Get(Uint32Flags, position) * 10**9 + table.Get(Uint32Flags, position + _UINT32_SIZE)
        return FrameHeader(stamp_ns, fields["frame_id"]), fields

    def serialize_fields(self, original: bytes, header: FrameHeader, fields: MessageFields) -> bytes:
        builder = flatbuffers.Builder(fields["data"].size + _FLATBUFFER_EXTRA_CAPACITY)
        fields = fields | {"frame_id": header.frame_id}
        factories = {"string": builder.CreateString, "uint8[]": builder.CreateNumpyVector, "uint32": int}
        values = {name: factories[field_type](fields[name]) for _, (name, field_type) in self._slots}
        builder.StartObject(1 + len(values))
        for slot, (name, field_type) in self._slots:
            prepend = builder.PrependUint32Slot if field_type == "uint32" else builder.PrependUOffsetTRelativeSlot
            prepend(slot, values[name], 0)
        seconds, nanoseconds = divmod(header.stamp_ns, 10**9)
        builder.Prep(_UINT32_SIZE, 2 * _UINT32_SIZE)
        builder.PrependUint32(nanoseconds)
        builder.PrependUint32(seconds)
        builder.PrependStructSlot(_FLATBUFFER_TIMESTAMP_SLOT, builder.Offset(), 0)
        builder.Finish(builder.EndObject())
        return bytes(builder.Output())


_CODEC_CLASSES: dict[str, Any] = {
    "cdr": _RosCodec,
    "ros1": _RosCodec,
    "protobuf": _ProtobufCodec,
    "json": _JsonCodec,
    "flatbuffer": _FlatbufferCodec,
}


class ImageMessageAdapter:
    """Converts the messages of one image or camera_info connection.

    Attributes:
        msgtype: The standard type that `to_standard` returns.

    Raises:
        NonCameraImageError: If the connection's serialisation format or schema is not supported.
    """

    def __init__(self, connection: Connection) -> None:
        self._source_msgtype = connection.msgtype
        if connection.msgtype in _STANDARD_MSGTYPES:
            self.msgtype = connection.msgtype
        else:
            self.msgtype = IMAGE_MSGTYPE if connection.msgtype == _FOXGLOVE_RAW_MSGTYPE else COMPRESSED_IMAGE_MSGTYPE
        serialization_format = get_serialization_format(connection)
        try:
            self._codec: _MessageCodec = _CODEC_CLASSES[serialization_format](connection)
        except Exception as error:  # An unknown format, or a schema error of any library's type.
            raise encodings.NonCameraImageError(
                f"its type {connection.msgtype} cannot be read in the serialisation format {serialization_format!r}"
            ) from error
        # A standard ROS message is converted as bytes, without deserialising its fields.
        self._standard_codec: _RosCodec | None = None
        if isinstance(self._codec, _RosCodec) and self.msgtype == connection.msgtype:
            self._standard_codec = self._codec

    def to_standard(self, data: bytes) -> BytesLike:
        """Convert one of the connection's messages to a CDR message of type `self.msgtype`."""
        with self._translate_errors():
            if self._standard_codec:
                return self._standard_codec.to_cdr(data)
            header, fields = self._codec.deserialize_fields(data)
            fields = fields | {"data": np.frombuffer(fields["data"], np.uint8), "is_bigendian": 0}
            fields.setdefault("format", fields.get("encoding"))
            return self._serialize_standard_message(header, fields)

    def serialize_image(self, original: bytes, image: ImageFrame, quality: int) -> bytes:
        """Return a message of the connection's type with `image`, compressed with `image.codec` if that type is."""
        if self.msgtype == IMAGE_MSGTYPE:
            fields = encodings.encode_raw_pixels(image.rgb, image.mono)._asdict()
        else:
            label, data = encodings.encode_compressed_pixels(image.rgb, image.mono, image.codec or "jpeg", quality)
            fields = {"format": label if self._standard_codec else image.codec, "data": data}
        return self._serialize_message(original, image.header, fields)

    def serialize_packet(self, original: bytes, image: ImageFrame, packet: video_packets.EncodedPacket) -> bytes:
        """Return a message of the connection's type with `packet`, which is the encoded `image`."""
        _, original_fields = self._codec.deserialize_fields(original)
        source_label = original_fields.get("format") or original_fields.get("encoding") or ""
        is_ffmpeg_packet = "encoding" in original_fields
        label = build_label(source_label, packet.codec, packet.av_format, image.mono, is_ffmpeg_packet)
        fields = {
            "data": np.frombuffer(packet.data, np.uint8),
            "pts": packet.pts,
            "flags": int(packet.is_keyframe),
            "format": label,
            "encoding": label,
            "height": image.rgb.shape[0],
            "width": image.rgb.shape[1],
        }
        return self._serialize_message(original, image.header, fields)

    def _serialize_standard_message(self, header: FrameHeader, fields: MessageFields) -> bytes:
        names = encodings.RawImageFields._fields if self.msgtype == IMAGE_MSGTYPE else ("format", "data")
        return image_messages.serialize_image_message(self.msgtype, header, *(fields[name] for name in names))

    def _serialize_message(self, original: bytes, header: FrameHeader, fields: MessageFields) -> bytes:
        if self._standard_codec:
            return self._standard_codec.from_cdr(self._serialize_standard_message(header, fields), original)
        with self._translate_errors():
            return self._codec.serialize_fields(original, header, fields)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each library raises its own types for a wrong length.
            raise PhysMambaError(f"not a valid {self._source_msgtype} message") from error
