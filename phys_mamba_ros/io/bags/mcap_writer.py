"""Writes an MCAP file and its rosbag2 metadata. A channel that was read from MCAP is declared unchanged."""

import io
import re
from collections import Counter
from pathlib import Path
from typing import IO, Any, Final

from mcap import records
from mcap.writer import CompressionType, Writer
from rosbags.interfaces import Connection, MessageDefinitionFormat
from rosbags.rosbag2.metadata import dump_qos_v8, dump_qos_v9
from ruamel.yaml import YAML

from .bag_paths import METADATA_FILE_NAME
from .mcap_reader import AuxiliaryRecord
from .records import QOS_METADATA_KEY, BagMessage, McapChannel, McapSchema, get_mcap_channel, get_serialization_format

METADATA_VERSION: Final = 8  # The last version with numeric QoS policies, which Humble requires.
_NAMED_QOS_METADATA_VERSION = 9  # From Jazzy on, QoS policies are names. rosbag2 selects its parser by the version.
ROSBAG2_METADATA_NAME = "rosbag2"  # The name of the metadata record in which rosbag2 embeds metadata.yaml.
_NO_SCHEMA_ID = 0
_MAX_TIME_NS = 2**63 - 1


def _dump_yaml(value: Any) -> str:
    yaml = YAML(typ="safe")
    yaml.default_flow_style = False
    stream = io.StringIO()
    yaml.dump(value, stream)
    return stream.getvalue()


def _get_qos_profiles(connection: Connection) -> list[Any]:
    return getattr(connection.ext, QOS_METADATA_KEY, [])


def _build_channel(connection: Connection) -> McapChannel:
    schema_encoding = "ros2idl" if connection.msgdef.format == MessageDefinitionFormat.IDL else "ros2msg"
    schema = McapSchema(connection.msgtype, schema_encoding, connection.msgdef.data.encode())
    metadata = ((QOS_METADATA_KEY, dump_qos_v8(_get_qos_profiles(connection))),)
    return McapChannel(schema, get_serialization_format(connection), metadata)


class McapWriter:
    """Writes one MCAP file.

    Args:
        stream: The output file.
        profile: The MCAP profile, such as "ros2".
        compression: "lz4", "" for none, or any other value for zstd.
    """

    def __init__(self, stream: IO[bytes], profile: str, compression: str) -> None:
        compression_type = {"": CompressionType.NONE, "lz4": CompressionType.LZ4}.get(compression, CompressionType.ZSTD)
        self._writer = Writer(stream, compression=compression_type)
        self._writer.start(profile)
        self._schema_ids: dict[McapSchema | None, int] = {None: _NO_SCHEMA_ID}
        self._connections: dict[int, Connection] = {}
        self._message_counts = Counter[int]()
        self._start_time_ns = _MAX_TIME_NS
        self._end_time_ns = 0
        self._embedded_metadata_version: int = METADATA_VERSION
        self._has_stale_metadata = False  # Whether a copied rosbag2 record describes the input bag.

    def add_connection(self, connection: Connection) -> int:
        """Add a channel, and return its id for `write_message`."""
        schema, encoding, metadata_items = get_mcap_channel(connection) or _build_channel(connection)
        metadata = dict(metadata_items)
        if schema and schema not in self._schema_ids:
            self._schema_ids[schema] = self._writer.register_schema(*schema)
        if re.search("history: *[a-z]", metadata.get(QOS_METADATA_KEY, "")):
            self._embedded_metadata_version = _NAMED_QOS_METADATA_VERSION
        channel_id = self._writer.register_channel(connection.topic, encoding, self._schema_ids[schema], metadata)
        self._connections[channel_id] = connection
        return channel_id

    def write_message(self, channel_id: int, message: BagMessage) -> None:
        log_time_ns = message.log_time_ns
        publish_time_ns = log_time_ns if message.publish_time_ns is None else message.publish_time_ns
        self._writer.add_message(channel_id, log_time_ns, message.data, publish_time_ns, message.sequence)
        self._message_counts[channel_id] += 1
        self._start_time_ns = min(self._start_time_ns, log_time_ns)
        self._end_time_ns = max(self._end_time_ns, log_time_ns)

    def write_attachment(self, record: AuxiliaryRecord) -> None:
        if isinstance(record, records.Metadata):
            self._writer.add_metadata(record.name, record.metadata)
            self._has_stale_metadata |= record.name == ROSBAG2_METADATA_NAME
        else:
            self._writer.add_attachment(
                record.create_time, record.log_time, record.name, record.media_type, record.data
            )

    def finish_file(self, file_name: str, custom_data: dict[str, str], embed_metadata: bool) -> None:
        """Write the summary. `embed_metadata` adds the record that rosbag2 reads when there is no metadata.yaml."""
        if embed_metadata or self._has_stale_metadata:
            metadata = self._build_metadata(file_name, custom_data, self._embedded_metadata_version)
            self._writer.add_metadata(ROSBAG2_METADATA_NAME, {"serialized_metadata": _dump_yaml(metadata)})
        self._writer.finish()

    def write_metadata_yaml(self, file_path: Path, custom_data: dict[str, str]) -> None:
        """Write metadata.yaml in the directory of the finished MCAP file at `file_path`."""
        metadata = self._build_metadata(file_path.name, custom_data, METADATA_VERSION)
        text = _dump_yaml({"rosbag2_bagfile_information": metadata})
        file_path.with_name(METADATA_FILE_NAME).write_text(text, "utf-8")

    def _build_statistics(self) -> dict[str, Any]:
        """Return new dictionaries on each call, because YAML would write shared ones as aliases."""
        return {
            "starting_time": {"nanoseconds_since_epoch": min(self._start_time_ns, self._end_time_ns)},
            "duration": {"nanoseconds": max(0, self._end_time_ns - self._start_time_ns)},
            "message_count": self._message_counts.total(),
        }

    def _build_metadata(self, file_name: str, custom_data: dict[str, str], version: int) -> dict[str, Any]:
        dump_qos = dump_qos_v8 if version < _NAMED_QOS_METADATA_VERSION else dump_qos_v9
        topics = [
            {
                "message_count": self._message_counts[channel_id],
                "topic_metadata": {
                    "name": connection.topic,
                    "type": connection.msgtype,
                    "serialization_format": get_serialization_format(connection),
                    QOS_METADATA_KEY: dump_qos(_get_qos_profiles(connection)),
                    "type_description_hash": connection.digest,
                },
            }
            for channel_id, connection in self._connections.items()
        ]
        return self._build_statistics() | {
            "version": version,
            "storage_identifier": "mcap",
            "relative_file_paths": [file_name],
            "files": [self._build_statistics() | {"path": file_name}],
            "topics_with_message_count": topics,
            "compression_format": "",
            "compression_mode": "",
            "custom_data": custom_data or None,
            "ros_distro": "rosbags",
        }
