"""Writes a bag in the storage format that its file name selects."""

import logging
import re
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mcap.records import Metadata
from rosbags import rosbag2
from rosbags.interfaces import Connection, ConnectionExtRosbag2, MessageDefinition, MessageDefinitionFormat

from ...utils.errors import PhysMambaError
from ...utils.files import write_atomically
from . import type_conversion
from .bag_paths import SIDECAR_SUFFIX, get_sidecar_path, list_bag_files
from .bag_reader import BagFormat
from .mcap_reader import AuxiliaryRecord
from .mcap_writer import METADATA_VERSION, ROSBAG2_METADATA_NAME, McapWriter
from .records import (
    NO_DEFINITION,
    BagMessage,
    get_connection_key,
    get_mcap_channel,
    get_serialization_format,
    is_ros_connection,
)
from .ros1_storage import Ros1Writer
from .sidecar_writer import SidecarWriter, open_sidecar_writer
from .topic_names import TopicNameAllocator

log = logging.getLogger(__name__)

_STORAGE_BY_SUFFIX = {".mcap": "mcap", ".db3": "sqlite3", ".bag": "ros1"}
_ROS2_PROFILE = "ros2"
_UNKNOWN_TYPE_HASH = "RIHS01_" + "0" * 64


class _OutputChannel(NamedTuple):
    """The destination of one input connection."""

    topic: str
    writer: "McapWriter | _RosbagsWriter"
    handle: Any  # From `writer.add_connection`.
    convert_message: type_conversion.MessageConverter | None
    source_connection: Connection  # Referenced here, so that its id() is not reused.


class _RosbagsWriter:
    """Adapts rosbags' ROS 1 and sqlite3 writers to the interface of `McapWriter`."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def add_connection(self, connection: Connection) -> Any:
        digest_name = "md5sum" if get_serialization_format(connection) == "ros1" else "rihs01"
        options = {digest_name: connection.digest} | connection.ext._asdict()
        return self._writer.add_connection(
            connection.topic, connection.msgtype, msgdef=connection.msgdef.data, **options
        )

    def write_message(self, handle: Any, message: BagMessage) -> None:
        self._writer.write(handle, message.log_time_ns, message.data)


class BagWriter:
    """Writes ROS 1 and ROS 2 messages, and converts them to the bag's ROS version. `create_bag` creates one.

    Args:
        writer: The storage writer.
        sidecar: Receives the channels and records that `writer` must not or cannot store.
        serialization_format: "ros1" or "cdr"; or None for an MCAP file that is not a ROS 2 bag, and copies any channel.
        reserved_topics: The input bag's topics, whose names a renamed topic must not take.
    """

    def __init__(
        self,
        writer: McapWriter | _RosbagsWriter,
        sidecar: SidecarWriter,
        serialization_format: str | None,
        reserved_topics: Collection[str],
    ) -> None:
        self._writer = writer
        self._sidecar = sidecar
        self._serialization_format = serialization_format
        self._topic_names = TopicNameAllocator(reserved_topics)
        self._reported_losses: set[str] = set()
        self._handles: dict[tuple[object, ...], Any] = {}
        self._channels: dict[int, _OutputChannel] = {}

    def add_connection(self, connection: Connection) -> _OutputChannel:
        """Declare `connection`, so that the bag has its topic even if no message follows."""
        if id(connection) not in self._channels:
            self._channels[id(connection)] = self._create_channel(connection)
        return self._channels[id(connection)]

    def _create_channel(self, connection: Connection) -> _OutputChannel:
        writer = self._writer
        output_connection = connection
        convert_message = None
        # rosbag2 rejects a bag that has a non-ROS or schemaless channel.
        if self._serialization_format and not is_ros_connection(connection):
            writer = self._sidecar.mcap_writer
            cause = f"is {get_serialization_format(connection) or 'not ROS'}" if connection.msgtype else "has no schema"
            log.info("%s, which %s, is written to the bag's %s file", connection.topic, cause, SIDECAR_SUFFIX)
        else:
            output_connection, convert_message, _ = self._convert_connection(connection)
            if self._serialization_format == "cdr":
                topic = self._topic_names.assign_name(connection.topic, output_connection.msgtype)
                output_connection = _normalize_schema_name(output_connection)._replace(topic=topic)
        key = get_connection_key(output_connection)
        if key not in self._handles:
            self._handles[key] = writer.add_connection(_add_definition_and_digest(output_connection))
        return _OutputChannel(output_connection.topic, writer, self._handles[key], convert_message, connection)

    def write_message(
        self, connection: Connection, log_time_ns: int, data: Any, publish_time_ns: int | None = None, sequence: int = 0
    ) -> None:
        """Write one serialised message. The arguments are the fields of a `BagMessage`."""
        channel = self.add_connection(connection)
        if channel.convert_message:
            data = channel.convert_message(data)
        message = BagMessage(connection, log_time_ns, data, publish_time_ns, sequence)
        channel.writer.write_message(channel.handle, message)

    def write_attachment(self, record: AuxiliaryRecord) -> None:
        """Write an MCAP attachment or metadata record. For other storage formats, it goes to the sidecar."""
        if isinstance(self._writer, McapWriter):
            self._writer.write_attachment(record)
        elif not isinstance(record, Metadata) or record.name != ROSBAG2_METADATA_NAME:
            self._sidecar.mcap_writer.write_attachment(record)
            record_type = type(record).__name__.lower()
            log.info("the %s %r is written to the bag's %s file", record_type, record.name, SIDECAR_SUFFIX)

    def _convert_connection(self, connection: Connection) -> type_conversion.Conversion:
        formats = get_serialization_format(connection), self._serialization_format
        if formats == ("cdr", "ros1"):
            conversion = type_conversion.convert_connection_to_ros1(connection._replace(owner=None))
        elif formats == ("ros1", "cdr"):
            conversion = type_conversion.convert_connection_to_ros2(connection._replace(owner=None))
            if re.search(r"^\s*(std_msgs/)?Header\b", connection.msgdef.data, re.MULTILINE):
                self._report_loss("ROS 2 headers have no field seq, so it is dropped", logging.INFO)
        elif isinstance(self._writer, McapWriter):
            conversion = type_conversion.Conversion(connection)
        else:
            conversion = type_conversion.Conversion(connection._replace(owner=None))
        if conversion.dropped_fields:
            version = "ROS 1" if self._serialization_format == "ros1" else "ROS 2"
            fields = ", ".join(conversion.dropped_fields)
            self._report_loss(
                f"{connection.topic}: dropping the fields that {version}'s {connection.msgtype} lacks: {fields}"
            )
        return conversion

    def _report_loss(self, description: str, level: int = logging.WARNING) -> None:
        if description not in self._reported_losses:
            self._reported_losses.add(description)
            log.log(level, "%s", description)


def _normalize_schema_name(connection: Connection) -> Connection:
    """Name the MCAP schema of `connection` as package/msg/Type, from which rosbag2 finds the type support."""
    channel = get_mcap_channel(connection)
    if not channel or not channel.schema or channel.schema.encoding == "omgidl":  # There, the name is an IDL path.
        return connection
    return connection._replace(owner=channel._replace(schema=channel.schema._replace(name=connection.msgtype)))


def _add_definition_and_digest(connection: Connection) -> Connection:
    """Fill in the definition and type hash that older bags lack. A custom type without a definition gets none."""
    serialization_format = get_serialization_format(connection)
    if serialization_format == "ros1":
        return connection._replace(digest=connection.digest or type_conversion.compute_md5sum(connection))
    definition = connection.msgdef
    digest = connection.digest
    if serialization_format == "cdr" and not (digest and definition.data):
        with suppress(PhysMambaError):
            typestore = type_conversion.get_connection_typestore(connection)
            digest = digest or typestore.hash_rihs01(connection.msgtype)
            if not definition.data:
                text = typestore.generate_msgdef(connection.msgtype, ros_version=2)[0]
                definition = MessageDefinition(MessageDefinitionFormat.MSG, text)
    return connection._replace(msgdef=definition, digest=digest or _UNKNOWN_TYPE_HASH)


def create_standard_connection(topic: str, msgtype: str) -> Connection:
    """Create a ROS 2 connection of a standard `msgtype`, with the default QoS."""
    return Connection(0, topic, msgtype, NO_DEFINITION, "", 0, ConnectionExtRosbag2("cdr", []), None)


@contextmanager
def create_bag(
    path: Path, source_format: BagFormat | None = None, source_connections: Collection[Connection] = ()
) -> Iterator[BagWriter]:
    """Write a bag in a `with` block. It appears at `path` only if the block raises no exception.

    What the bag's format cannot store is written to `bag_paths.get_sidecar_path` of its storage file.

    Args:
        path: A name that ends in .mcap, .db3 or .bag creates one such file. Any other creates a ROS 2 bag directory.
        source_format: The compression and custom data to use, and the storage format of a directory.
        source_connections: The connections of the bag that is copied, if any.

    Raises:
        PhysMambaError: If `path` does not suit the storage format, or cannot be written.

    Example:
        >>> with create_bag(Path("dive.mcap")) as writer:
        ...     writer.write_message(create_standard_connection("/image", IMAGE_MSGTYPE), log_time_ns, data)
    """
    source_format = source_format or BagFormat()
    is_single_file = path.suffix.lower() in _STORAGE_BY_SUFFIX
    storage = _STORAGE_BY_SUFFIX.get(path.suffix.lower(), source_format.storage)
    if storage == "ros1" and not is_single_file:
        raise PhysMambaError(f"{path}: end the name in .bag for ROS 1, or in .mcap or .db3 for ROS 2")
    if is_single_file and path.is_dir():
        raise PhysMambaError(f"{path} is a directory, but a {path.suffix} bag is one file; choose another name")
    open_writer: Any = {"mcap": _open_mcap_writer, "sqlite3": _open_sqlite_writer, "ros1": _open_ros1_writer}[storage]
    serialization_format: str | None = "ros1" if storage == "ros1" else "cdr"
    if storage == "mcap" and is_single_file:
        source_format = replace(source_format, profile=_select_mcap_profile(path, source_format, source_connections))
        if source_format.profile not in (None, _ROS2_PROFILE):
            serialization_format = None
    reserved_topics = [connection.topic for connection in source_connections]
    with write_atomically(path) as temporary_path:
        temporary_sidecar_path = get_sidecar_path(temporary_path)
        try:
            with (
                open_writer(temporary_path, source_format, is_single_file) as writer,
                open_sidecar_writer(temporary_sidecar_path) as sidecar,
            ):
                yield BagWriter(writer, sidecar, serialization_format, reserved_topics)
        except sqlite3.OperationalError as error:
            raise PhysMambaError(f"{path}: cannot be written ({error})") from error
        sidecar_path = get_sidecar_path(path if is_single_file else list_bag_files(temporary_path)[0])
        if temporary_sidecar_path.exists():
            temporary_sidecar_path.replace(sidecar_path)
        else:
            sidecar_path.unlink(missing_ok=True)  # It belongs to the bag that is being replaced.


def _select_mcap_profile(path: Path, source_format: BagFormat, connections: Collection[Connection]) -> str | None:
    """Return the input's MCAP profile, or "" instead of "ros2" if rosbag2 would reject one of `connections`."""
    for connection in connections if source_format.profile == _ROS2_PROFILE else ():
        if get_serialization_format(connection) != "cdr" or not connection.msgtype:
            log.warning(
                "%s is not a ROS 2 topic, so rosbag2 cannot play %s; for a ROS 2 bag, write to a directory",
                connection.topic,
                path.name,
            )
            return ""
    return source_format.profile


@contextmanager
def _open_mcap_writer(path: Path, source_format: BagFormat, is_single_file: bool) -> Iterator[McapWriter]:
    file_path = path if is_single_file else path / f"{path.name}.mcap"
    file_path.parent.mkdir(exist_ok=True)
    is_mcap_copy = is_single_file and source_format.profile is not None
    profile = (source_format.profile or "") if is_mcap_copy else _ROS2_PROFILE
    custom_data = source_format.custom_data
    with file_path.open("wb") as stream:
        writer = McapWriter(stream, profile, source_format.compression)
        yield writer
        writer.finish_file(file_path.name, custom_data, embed_metadata=not is_mcap_copy or bool(custom_data))
    if not is_single_file:
        writer.write_metadata_yaml(file_path, custom_data)


@contextmanager
def _open_sqlite_writer(path: Path, source_format: BagFormat, is_single_file: bool) -> Iterator[_RosbagsWriter]:
    if re.search("[?#]|%[0-9a-fA-F]{2}", str(path)):  # rosbags opens the path as a URI.
        raise PhysMambaError(f"{path.name}: a sqlite3 bag's path cannot contain ?, # or %; choose another, or .mcap")
    directory = path.with_name(f"{path.stem}.directory") if is_single_file else path
    writer = rosbag2.Writer(directory, version=METADATA_VERSION, storage_plugin=rosbag2.StoragePlugin.SQLITE3)
    if source_format.compression and not is_single_file:  # Only metadata.yaml can declare the compression.
        mode = rosbag2.CompressionMode[source_format.compression.upper()]
        writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    for name, value in source_format.custom_data.items():
        writer.set_custom_data(name, value)
    with writer:
        yield _RosbagsWriter(writer)
    if is_single_file:
        next(directory.glob("*.db3")).rename(path)


@contextmanager
def _open_ros1_writer(path: Path, source_format: BagFormat, _is_single_file: bool) -> Iterator[_RosbagsWriter]:
    writer = Ros1Writer(path)
    if source_format.compression:
        writer.set_compression(writer.CompressionFormat["BZ2" if source_format.compression == "bz2" else "LZ4"])
    with writer:
        yield _RosbagsWriter(writer)
