"""A ROS 1 reader and writer that keep no message index in memory, unlike their base classes in rosbags."""

import heapq
import io
import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from rosbags import rosbag1
from rosbags.interfaces import Connection
from rosbags.rosbag1.reader import ChunkInfo, Header, RecordType, read_bytes, read_uint32

_CACHED_CHUNK_COUNT = 4  # For chunks whose time ranges overlap.


class _IndexEntry(NamedTuple):
    """The location of one message. Entries sort by time, and then by position in the file."""

    time_ns: int
    chunk_position: int
    offset: int  # In the decompressed chunk.


class Ros1Reader(rosbag1.Reader):
    """Reads messages in time order, and loads each chunk's index only when its time range is reached."""

    def open(self) -> None:
        super().open()
        message_counts = Counter[int]()
        for chunk_info in self.chunk_infos:
            message_counts.update(chunk_info.connection_counts)
        self.connections = [c._replace(msgcount=message_counts[c.id]) for c in self.connections]

    def read_index_data(self, pos: int, indexes: Any) -> None:
        """Do nothing, so that `open` loads no index."""

    def messages(
        self,
        connections: Collection[Connection] = (),
        start: int | None = None,
        stop: int | None = None,
        sort_by_time: bool = True,
    ) -> Any:
        connections_by_id = {connection.id: connection for connection in connections or self.connections}
        read_chunk_data = lru_cache(_CACHED_CHUNK_COUNT)(self._read_chunk_data)
        start_ns = start or 0
        stop_ns = math.inf if stop is None else stop
        entries: Iterator[_IndexEntry]
        if sort_by_time:
            entries = takewhile(lambda e: e.time_ns < stop_ns, self._iter_index_entries(connections_by_id, start_ns))
        else:
            entries = (e for e in self._iter_stored_entries(connections_by_id) if start_ns <= e.time_ns < stop_ns)
        for entry in entries:
            stream = read_chunk_data(entry.chunk_position)
            stream.seek(entry.offset)
            header = Header.read(stream)
            while header.get_uint8("op") == RecordType.CONNECTION:  # An entry may point to its connection record.
                stream.seek(read_uint32(stream), io.SEEK_CUR)
                header = Header.read(stream)
            if header.get_uint8("op") != RecordType.MSGDATA or header.get_time("time") != entry.time_ns:
                raise rosbag1.ReaderError(f"the index entry at {entry.time_ns} ns does not point to its message")
            yield connections_by_id[header.get_uint32("conn")], entry.time_ns, read_bytes(stream, read_uint32(stream))

    def iter_log_times(self, connection: Connection) -> Iterator[int]:
        """Yield the log times of `connection` in storage order, from the index."""
        return (entry.time_ns for entry in self._iter_stored_entries([connection.id]))

    def _iter_stored_entries(self, connection_ids: Collection[int]) -> Iterator[_IndexEntry]:
        """Yield the index entries in storage order."""
        for info in sorted(self.chunk_infos, key=lambda info: info.pos):
            if not info.connection_counts.keys().isdisjoint(connection_ids):
                yield from sorted(self._read_chunk_index(info, connection_ids), key=lambda entry: entry.offset)

    def _iter_index_entries(self, connection_ids: Collection[int], start_ns: int) -> Iterator[_IndexEntry]:
        """Merge the indexes of all chunks in time order, from `start_ns` on."""
        relevant_chunks = (
            info
            for info in self.chunk_infos
            if info.end_time >= start_ns and not info.connection_counts.keys().isdisjoint(connection_ids)
        )
        unread_chunks = deque(sorted(relevant_chunks, key=lambda info: info.start_time))
        heap: list[_IndexEntry] = []
        while heap or unread_chunks:
            if unread_chunks and (not heap or unread_chunks[0].start_time <= heap[0].time_ns):
                for entry in self._read_chunk_index(unread_chunks.popleft(), connection_ids):
                    if entry.time_ns >= start_ns:
                        heapq.heappush(heap, entry)
            else:
                yield heapq.heappop(heap)

    def _read_chunk_index(self, chunk_info: ChunkInfo, connection_ids: Collection[int]) -> list[_IndexEntry]:
        assert self.bio
        chunk = self.chunks[chunk_info.pos]
        self.bio.seek(chunk.datapos + chunk.datasize)
        indexes = defaultdict[int, list[Any]](list)
        for _ in chunk_info.connection_counts:
            super().read_index_data(chunk_info.pos, indexes)
        if {connection_id: len(index) for connection_id, index in indexes.items()} != chunk_info.connection_counts:
            raise rosbag1.ReaderError(f"the index of the chunk at byte {chunk_info.pos} has a wrong message count")
        return [_IndexEntry(*entry) for connection_id in connection_ids for entry in indexes[connection_id]]

    def _read_chunk_data(self, chunk_position: int) -> io.BytesIO:
        assert self.bio
        chunk = self.chunks[chunk_position]
        self.bio.seek(chunk.datapos)
        return io.BytesIO(chunk.decompressor(read_bytes(self.bio, chunk.datasize)))


class Ros1Writer(rosbag1.Writer):
    """Releases each chunk's index once it is written."""

    def write_chunk(self, chunk: Any) -> None:
        super().write_chunk(chunk)
        # `close` needs only the length of each index.
        chunk.connections = {connection_id: range(len(index)) for connection_id, index in chunk.connections.items()}
