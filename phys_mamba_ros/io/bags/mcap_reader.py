"""Reads MCAP files of any profile and encoding, from the index or, if that is incomplete, by a linear scan."""

import io
import struct
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from rosbags.interfaces import Connection

from .records import (
    CORRUPT_RECORD_MESSAGE,
    QOS_METADATA_KEY,
    TRUNCATED_MESSAGE,
    BagMessage,
    McapChannel,
    McapSchema,
    ReadErrorCallback,
    create_ros1_connection,
    create_ros2_connection,
)
from .recovery import decompress_partial

MCAP_MAGIC = b"\x89MCAP0\r\n"
_RECORD_PREFIX = struct.Struct("<BQ")  # The opcode and the content length.
_CHUNK_PREFIX = struct.Struct("<24xII")  # Two times and a size (skipped), the CRC, and the compression name's length.
_CHUNK_LENGTH_FIELD_SIZE = 8
_MESSAGE_INDEX_HEADER_SIZE = 15
_MESSAGE_INDEX_ENTRY_SIZE = 16
_CHUNK_CONTENT_OPCODES = Opcode.SCHEMA, Opcode.CHANNEL, Opcode.MESSAGE
_COMPRESSION_PROBE_RECORD_COUNT = 4

AuxiliaryRecord = records.Attachment | records.Metadata


class _RawRecord(NamedTuple):
    opcode: int
    content: bytes
    is_complete: bool  # False if the data ends within the record.


class _Chunk(NamedTuple):
    crc: int  # Of the uncompressed records; 0 if it was not computed.
    compression: str
    compressed_records: bytes


def _create_connection(channel: records.Channel, schemas: dict[int, records.Schema]) -> Connection:
    schema = McapSchema("", "", b"")
    if channel.schema_id:
        record = schemas[channel.schema_id]
        schema = McapSchema(record.name, record.encoding, bytes(record.data))
    definition_text = schema.data.decode(errors="replace")
    encoding = channel.message_encoding
    if encoding == "ros1":
        connection = create_ros1_connection(channel.topic, schema.name, definition_text, channel.metadata)
    else:
        qos_yaml = channel.metadata.get(QOS_METADATA_KEY, "")
        connection = create_ros2_connection(
            channel.topic, schema.name, encoding, qos_yaml, schema.encoding, definition_text
        )
    owner = McapChannel(schema if channel.schema_id else None, encoding, tuple(channel.metadata.items()))
    return connection._replace(id=channel.id, owner=owner)


class IndexedMcapReader:
    """Reads messages in time order, with the interface of rosbags' readers.

    Attributes:
        connections: The channels in the summary, even if the message index is incomplete.
        is_complete: Whether the index has an entry for every message.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self.connections: list[Connection] = []
        self.is_complete = False

    def open(self) -> None:
        self._reader = SeekingReader(self._file, validate_crcs=True)
        summary = self._reader.get_summary()
        if not summary or not summary.statistics:
            return
        message_counts = summary.statistics.channel_message_counts
        self.connections = [
            _create_connection(channel, summary.schemas)._replace(msgcount=message_counts.get(channel_id, 0))
            for channel_id, channel in summary.channels.items()
        ]
        index_size = sum(
            chunk.message_index_length - _MESSAGE_INDEX_HEADER_SIZE * len(chunk.message_index_offsets)
            for chunk in summary.chunk_indexes
        )
        message_count = sum(connection.msgcount for connection in self.connections)
        self.is_complete = index_size == _MESSAGE_INDEX_ENTRY_SIZE * message_count

    def messages(
        self, connections: Collection[Connection], start_ns: int | None, stop_ns: int | None, sort_by_time: bool
    ) -> Iterator[BagMessage]:
        connections_by_id = {connection.id: connection for connection in connections}
        topics = {connection.topic for connection in connections}
        for _, channel, message in self._reader.iter_messages(
            topics, starting_at=start_ns, ending_before=stop_ns, log_time_order=sort_by_time
        ):
            yield _to_bag_message(connections_by_id[channel.id], message)

    def iter_log_times(self, connection: Connection) -> Iterator[int]:
        """Yield the log times of `connection` in storage order, from the index."""
        summary = self._reader.get_summary()
        for chunk in summary.chunk_indexes if summary else ():
            if connection.id in chunk.message_index_offsets:
                self._file.seek(chunk.message_index_offsets[connection.id])
                record = next(_iter_records(self._file, [Opcode.MESSAGE_INDEX]))
                entries = _parse_record(records.MessageIndex, record.content).records
                yield from (time_ns for time_ns, _ in sorted(entries, key=lambda entry: entry[1]))

    def close(self) -> None:
        self._file.close()


def _to_bag_message(connection: Connection, message: records.Message) -> BagMessage:
    return BagMessage(connection, message.log_time, message.data, message.publish_time, message.sequence)


def _iter_records(stream: IO[bytes], opcodes: Collection[int]) -> Iterator[_RawRecord]:
    """Yield the records with one of `opcodes`, from the current position of `stream` to its end."""
    offset = stream.tell()
    end_offset = stream.seek(0, io.SEEK_END)
    while offset + _RECORD_PREFIX.size <= end_offset:
        stream.seek(offset)
        opcode, size = _RECORD_PREFIX.unpack(stream.read(_RECORD_PREFIX.size))
        if not opcode:  # After a power failure, a file may end in zeros.
            return
        offset += _RECORD_PREFIX.size + size
        if opcode in opcodes:
            content = stream.read(min(size, end_offset - stream.tell()))
            yield _RawRecord(opcode, content, is_complete=offset <= end_offset)


def _iter_file_records(path: Path, opcodes: Collection[int]) -> Iterator[_RawRecord]:
    with path.open("rb") as file:
        file.seek(len(MCAP_MAGIC))
        yield from _iter_records(file, opcodes)


def _parse_record(record_class: Any, content: bytes, *read_arguments: int) -> Any:
    return record_class.read(ReadDataStream(io.BytesIO(content)), *read_arguments)


def _parse_chunk(content: bytes) -> _Chunk:
    """Parse a chunk record. Unlike the mcap package, this accepts a truncated one."""
    crc, name_length = _CHUNK_PREFIX.unpack_from(content)
    name_end = _CHUNK_PREFIX.size + name_length
    return _Chunk(crc, content[_CHUNK_PREFIX.size : name_end].decode(), content[name_end + _CHUNK_LENGTH_FIELD_SIZE :])


def scan_messages(path: Path, on_error: ReadErrorCallback) -> Iterator[BagMessage]:
    """Yield the complete messages in file order, without the index. Unreadable parts are reported to `on_error`."""
    schemas: dict[int, records.Schema] = {}
    connections: dict[int, Connection] = {}

    def process_record(record: _RawRecord) -> Iterator[BagMessage]:
        try:
            if record.opcode == Opcode.CHUNK:
                chunk = _parse_chunk(record.content)
                data = decompress_partial(chunk.compressed_records, chunk.compression)
                if record.is_complete and chunk.crc and zlib.crc32(data) != chunk.crc:
                    raise ValueError("CRC mismatch")
                for inner_record in _iter_records(io.BytesIO(data), _CHUNK_CONTENT_OPCODES):
                    yield from process_record(inner_record)
            elif not record.is_complete:
                return
            elif record.opcode == Opcode.SCHEMA:
                schema = _parse_record(records.Schema, record.content)
                schemas[schema.id] = schema
            elif record.opcode == Opcode.CHANNEL:
                channel = _parse_record(records.Channel, record.content)
                connections[channel.id] = _create_connection(channel, schemas)
            else:
                message = _parse_record(records.Message, record.content, len(record.content))
                yield _to_bag_message(connections[message.channel_id], message)
        except Exception:  # Each decompressor and each field parser raises its own type.
            if record.is_complete:
                on_error(CORRUPT_RECORD_MESSAGE)

    for record in _iter_file_records(path, (*_CHUNK_CONTENT_OPCODES, Opcode.CHUNK, Opcode.FOOTER)):
        if record.opcode == Opcode.FOOTER:
            return
        yield from process_record(record)
    on_error(TRUNCATED_MESSAGE)


def iter_attachments(path: Path, on_error: ReadErrorCallback) -> Iterator[AuxiliaryRecord]:
    """Yield the attachment and metadata records. Corrupt ones are reported to `on_error`."""
    record_classes: dict[int, type] = {Opcode.ATTACHMENT: records.Attachment, Opcode.METADATA: records.Metadata}
    for record in _iter_file_records(path, record_classes):
        try:
            if record.is_complete:
                yield _parse_record(record_classes[record.opcode], record.content)
        except Exception:  # A corrupt length or name.
            on_error(CORRUPT_RECORD_MESSAGE)


def read_profile_and_compression(path: Path) -> tuple[str, str]:
    """Return the file's profile, and the first compression that its first few chunks use, or ""."""
    profile = ""
    with suppress(Exception):  # Reading the messages reports any corruption.
        for record in islice(_iter_file_records(path, (Opcode.HEADER, Opcode.CHUNK)), _COMPRESSION_PROBE_RECORD_COUNT):
            if record.opcode == Opcode.HEADER:
                profile = _parse_record(records.Header, record.content).profile
                continue
            compression = _parse_chunk(record.content).compression
            if compression in ("zstd", "lz4"):
                return profile, compression
    return profile, ""
