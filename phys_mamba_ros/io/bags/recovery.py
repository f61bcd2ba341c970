"""Decompresses truncated chunks, and reads a truncated or corrupt ROS 1 bag without its index."""

import bz2
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import lz4.frame
import zstandard
from rosbags.interfaces import Connection
from rosbags.rosbag1.reader import Header, RecordType

from .records import CORRUPT_RECORD_MESSAGE, TRUNCATED_MESSAGE, BagMessage, ReadErrorCallback, create_ros1_connection

ROS1_MAGIC = b"#ROSBAG V2.0\n"
_LENGTH_FIELD_SIZE = 4

# Streaming decompressors, which return the decodable prefix of a truncated chunk.
_DECOMPRESSORS: dict[str, Any] = {
    "bz2": bz2.BZ2Decompressor,
    "lz4": lz4.frame.LZ4FrameDecompressor,
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(),
}


def decompress_partial(data: bytes, compression: str) -> bytes:
    """Decompress bz2, lz4 or zstd `data`, which may be truncated."""
    return data if compression in ("", "none") else _DECOMPRESSORS[compression]().decompress(data)


def _read_length_prefixed(stream: IO[bytes], end_offset: int) -> tuple[bytes, bool]:
    """Return the next length-prefixed field, truncated at `end_offset`, and whether it is complete."""
    size = int.from_bytes(stream.read(_LENGTH_FIELD_SIZE), "little")
    data = stream.read(min(size, end_offset - stream.tell()))
    return data, len(data) == size


def _parse_ros1_header(data: bytes) -> Header:
    return Header.read(io.BytesIO(len(data).to_bytes(_LENGTH_FIELD_SIZE, "little") + data))


def recover_ros1_messages(path: Path, on_error: ReadErrorCallback) -> Iterator[BagMessage]:
    """Yield the complete messages of a ROS 1 bag in file order. Unreadable parts are reported to `on_error`."""
    connections: dict[int, Connection] = {}

    def scan_records(stream: IO[bytes], end_offset: int, is_in_chunk: bool) -> Iterator[BagMessage]:
        while stream.tell() < end_offset:
            try:
                header = _parse_ros1_header(_read_length_prefixed(stream, end_offset)[0])
                opcode = header.get_uint8("op")
            except Exception:
                return
            if stream.tell() + _LENGTH_FIELD_SIZE > end_offset:
                return
            content, is_complete = _read_length_prefixed(stream, end_offset)
            if opcode == RecordType.CHUNK and not content:  # The length of the last chunk is 0 until it is closed.
                content = stream.read()
            try:
                if opcode == RecordType.CHUNK and not is_in_chunk:
                    data = decompress_partial(content, header.get_string("compression"))
                    yield from scan_records(io.BytesIO(data), len(data), is_in_chunk=True)
                elif opcode == RecordType.CONNECTION and is_complete:
                    fields = {name: value.decode() for name, value in _parse_ros1_header(content).items()}
                    connections[header.get_uint32("conn")] = create_ros1_connection(
                        header.get_string("topic"), fields["type"], fields["message_definition"], fields
                    )
                elif opcode == RecordType.MSGDATA and is_complete:
                    yield BagMessage(connections[header.get_uint32("conn")], header.get_time("time"), content)
            except Exception:
                if is_complete:
                    on_error(CORRUPT_RECORD_MESSAGE)

    with path.open("rb") as file:
        file.seek(len(ROS1_MAGIC))
        yield from scan_records(file, path.stat().st_size, is_in_chunk=False)
    on_error(f"{TRUNCATED_MESSAGE}, or its index is corrupt")
