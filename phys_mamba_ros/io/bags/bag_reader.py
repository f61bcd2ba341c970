"""Reads a ROS 1 or ROS 2 bag: a directory or a single file, which may be split, compressed or corrupt."""

import heapq
import logging
import math
import re
import shutil
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from rosbags.interfaces import Connection

from ...utils.errors import PhysMambaError
from ...utils.files import require_path
from ...utils.text import parse_yaml
from ...utils.time_range import TimeRange
from ..decode_errors import DecodeErrorLog
from ..ros_messages.theora import THEORA_MSGTYPE
from . import distributions, mcap_reader, recovery, sqlite_reader
from .bag_paths import (
    BAG_SUFFIXES,
    METADATA_FILE_NAME,
    find_conflicting_splits,
    get_sidecar_path,
    is_bag,
    list_bag_files,
    parse_split_name,
)
from .clock_jumps import has_backward_clock_jump
from .message_adapters import is_image_connection
from .records import BagMessage, ReadErrorCallback, get_connection_key, get_mcap_channel, get_serialization_format
from .ros1_storage import Ros1Reader

log = logging.getLogger(__name__)

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_MAGIC_SIZE = 16
_ROS1_FIRST_CHUNK_HEADER_END = 8192  # The first chunk follows a bag header of about 4096 bytes.


class _StoragePlugin(NamedTuple):
    magic: bytes
    create_indexed_reader: Callable[[Path], Any]  # Returns an object with the interface of rosbags' readers.
    scan_messages: Callable[[Path, ReadErrorCallback], Iterator[BagMessage]]  # Needs no index.


_STORAGE_PLUGINS = {
    "mcap": _StoragePlugin(mcap_reader.MCAP_MAGIC, mcap_reader.IndexedMcapReader, mcap_reader.scan_messages),
    "sqlite3": _StoragePlugin(
        sqlite_reader.SQLITE_MAGIC, sqlite_reader.IndexedSqliteReader, sqlite_reader.scan_messages
    ),
    "ros1": _StoragePlugin(recovery.ROS1_MAGIC, Ros1Reader, recovery.recover_ros1_messages),
}


class _Split(NamedTuple):
    path: Path
    storage: str  # A key of _STORAGE_PLUGINS.


@dataclass
class BagFormat:
    """The storage settings of a bag, which its restored copy inherits."""

    storage: str = "mcap"
    compression: str = ""  # Chunk compression (zstd, lz4 or bz2), or rosbag2's compression mode (file or message).
    profile: str | None = None  # The MCAP profile; None for other storage.
    custom_data: dict[str, str] = field(default_factory=dict)  # From metadata.yaml.


@contextmanager
def _open_indexed_reader(split: _Split) -> Iterator[Any]:
    with closing(_STORAGE_PLUGINS[split.storage].create_indexed_reader(split.path)) as reader:
        reader.open()
        yield reader


def _count_indexed_messages(reader: Any) -> int:
    """Return the number of messages, or 0 if the index is incomplete."""
    if not getattr(reader, "is_complete", True):
        return 0
    return sum(connection.msgcount for connection in reader.connections)


def _is_zstd_message(message: BagMessage) -> bool:
    """Return whether rosbag2 compressed `message` individually. CDR never starts with the zstd magic number."""
    return message.data[: len(_ZSTD_MAGIC)] == _ZSTD_MAGIC and get_serialization_format(message.connection) == "cdr"


class _ReadPosition:
    """The messages that an indexed read has yielded, so that a scan can continue after them."""

    def __init__(self, is_sorted_by_time: bool) -> None:
        self._is_sorted_by_time = is_sorted_by_time  # Otherwise the position is only a count of messages.
        self._last_times_ns: dict[str, int] = {}
        self._counts_at_last_time = Counter[str]()

    def advance_to(self, topic: str, time_ns: int) -> None:
        time_ns = time_ns if self._is_sorted_by_time else 0
        if self._last_times_ns.get(topic) != time_ns:
            self._last_times_ns[topic] = time_ns
            self._counts_at_last_time[topic] = 0
        self._counts_at_last_time[topic] += 1

    def should_skip(self, topic: str, time_ns: int) -> bool:
        """Return whether a scanned message was already yielded. Call this once for each message."""
        time_ns = time_ns if self._is_sorted_by_time else 0
        last_time_ns = self._last_times_ns.get(topic, -1)
        if time_ns != last_time_ns:
            return time_ns < last_time_ns
        self._counts_at_last_time[topic] -= 1
        return self._counts_at_last_time[topic] >= 0


class BagReader:
    """A context manager that reads a bag.

    Args:
        path: A bag file, or a ROS 2 bag directory.

    Attributes:
        connections: The connections of all splits. Each `id` is an index into this list.
        read_errors: A description of each part of a file that could not be read.
        decode_errors: The messages that callers could not decode. They are logged on exit.

    Raises:
        PhysMambaError: If `path` is not a bag, or has no readable message.

    Example:
        >>> with BagReader(Path("dive.mcap")) as bag:
        ...     times_ns = [message.log_time_ns for message in bag.iter_messages(["/camera/image_raw"])]
    """

    def __init__(self, path: Path) -> None:
        if not is_bag(require_path(path)):
            raise PhysMambaError(f"{path}: not a bag; expected a ROS 2 bag directory or {', '.join(BAG_SUFFIXES)}")
        self.path = path
        self.format = BagFormat()
        self.metadata: dict[str, Any] = {}
        self.connections: list[Connection] = []
        self.message_count = 0
        self.read_errors: list[str] = []
        self.decode_errors = DecodeErrorLog()
        self._splits: list[_Split] = []
        self._sidecars: list[_Split] = []
        self._clock_jump_splits: set[_Split] = set()  # These are read in storage order.
        self._connection_ids: dict[tuple[object, ...], int] = {}
        self._type_hashes: dict[str, str] = {}

    def __enter__(self) -> "BagReader":
        with ExitStack() as stack:
            temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            files = self._select_split_files()
            for file in files:
                self._add_split(_prepare_split_file(file, temporary_directory), self._splits)
            for file in filter(Path.is_file, map(get_sidecar_path, files)):
                self._add_split(file, self._sidecars)
            if not self.message_count or not self._splits:
                raise PhysMambaError(f"{self.path}: the bag has no readable message")
            self._detect_format(has_compressed_files=any(file.suffix == ".zstd" for file in files))
            self._resolve_definitions()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.decode_errors.log_errors()
        self._exit_stack.close()

    @property
    def error_count(self) -> int:
        """The number of file parts and messages that could not be read so far."""
        return len(self.read_errors) + len(self.decode_errors)

    @cached_property
    def start_time_ns(self) -> int:
        """The log time of the first message."""
        return next((message.log_time_ns for message in self.iter_messages()), 0)

    def get_time_bounds(self, time_range: TimeRange) -> tuple[int | None, int | None]:
        """Return the `start_ns` and `stop_ns` arguments of `iter_messages` that select `time_range`."""
        start_ns, stop_ns = (
            self.start_time_ns + round(offset_s * 1e9) if 0 < offset_s < math.inf else None
            for offset_s in (time_range.start, time_range.end)
        )
        return start_ns, stop_ns

    def iter_messages(
        self, topics: Collection[str] | None = None, start_ns: int | None = None, stop_ns: int | None = None
    ) -> Iterator[BagMessage]:
        """Yield the messages of `topics`, or of all topics, with `start_ns <= log_time_ns < stop_ns`."""

        def iter_split_messages(split: _Split) -> Iterator[BagMessage]:
            for message in self._read_split(split, topics, start_ns, stop_ns):
                if _is_zstd_message(message):
                    try:
                        message = message._replace(data=recovery.decompress_partial(message.data, "zstd"))
                    except zstandard.ZstdError:
                        description = f"a corrupt message on {message.connection.topic} was skipped"
                        self._report_read_error(split.path.name, description)
                        continue
                yield message

        bag_messages = chain.from_iterable(map(iter_split_messages, self._splits))
        sidecar_messages = map(iter_split_messages, self._sidecars)
        yield from heapq.merge(bag_messages, *sidecar_messages, key=lambda message: message.log_time_ns)

    def iter_attachments(self) -> Iterator[mcap_reader.AuxiliaryRecord]:
        """Yield the attachment and metadata records of the MCAP splits and sidecars."""
        for split in self._splits + self._sidecars:
            if split.storage == "mcap":
                yield from mcap_reader.iter_attachments(split.path, partial(self._report_read_error, split.path.name))

    def _report_read_error(self, file_name: str, description: str) -> None:
        error = f"{file_name}: {description}"
        if error not in self.read_errors:
            self.read_errors.append(error)
            log.warning("%s", error)

    def _select_split_files(self) -> list[Path]:
        """Return the files that metadata.yaml lists, and any further splits of the same recording.

        Without metadata.yaml, all files must be of one recording.
        """
        listed_names = self._read_metadata()
        listed_recordings = {parse_split_name(name).recording for name in listed_names}
        files = list_bag_files(self.path)
        split_files = [file for file in files if parse_split_name(file.name).recording in listed_recordings] or files
        if conflict := find_conflicting_splits(split_files):
            split_files = [file for file in files if file.name.removesuffix(".zstd") in listed_names]
            if not split_files:
                raise PhysMambaError(
                    f"{self.path}: {conflict[0].name} and {conflict[1].name} are not named as splits of one recording; "
                    "rename them as NAME_0 and NAME_1, or move one to another directory"
                )
        for file in sorted(set(files) - set(split_files)):
            log.warning("%s: is not one of this bag's splits, and is ignored", file)
        return split_files

    def _read_metadata(self) -> set[str]:
        """Load metadata.yaml, and report missing splits. Return the file names that it lists, without .zstd."""
        path = self.path / METADATA_FILE_NAME
        listed_names: set[str] = set()
        if not path.is_file():
            return listed_names
        with suppress(OSError, ValueError, KeyError, TypeError):
            self.metadata = dict(parse_yaml(path.read_bytes(), path)["rosbag2_bagfile_information"])
            for relative_path in self.metadata["relative_file_paths"]:
                name = Path(relative_path).name
                listed_names.add(name.removesuffix(".zstd"))
                if not (self.path / name).exists() and not (self.path / name.removesuffix(".zstd")).exists():
                    self._report_read_error(name, "this split is missing")
            for entry in self.metadata["topics_with_message_count"]:
                topic_metadata = entry["topic_metadata"]
                self._type_hashes[topic_metadata["type"]] = topic_metadata["type_description_hash"]
        return listed_names

    def _add_split(self, path: Path, splits: list[_Split]) -> None:
        """Append the file at `path` to `splits`, register its connections, and count its messages."""
        with path.open("rb") as stream:
            magic = stream.read(_MAX_MAGIC_SIZE)
        storage = next((name for name, plugin in _STORAGE_PLUGINS.items() if magic.startswith(plugin.magic)), None)
        if storage is None:
            self._report_read_error(path.name, "not a bag file" if magic else "the file is empty")
            return
        split = _Split(path, storage)
        splits.append(split)
        with suppress(Exception), _open_indexed_reader(split) as reader:  # A corrupt file raises many types.
            for connection in reader.connections:
                self._register_connection(connection)
            if indexed_count := _count_indexed_messages(reader):
                cameras = [c for c in reader.connections if is_image_connection(c) or c.msgtype == THEORA_MSGTYPE]
                if any(has_backward_clock_jump(reader.iter_log_times(camera)) for camera in cameras):
                    log.warning("%s: its clock jumps back, so it is read in the order of recording", path.name)
                    self._clock_jump_splits.add(split)
                self.message_count += indexed_count
                return
        for message in self._scan_split(split):
            self._register_connection(message.connection)
            self.message_count += 1

    def _register_connection(self, connection: Connection) -> Connection:
        """Return the entry of `self.connections` for one split's `connection`, and add it if it is new."""
        key = get_connection_key(connection)
        if key not in self._connection_ids:
            digest = connection.digest or self._type_hashes.get(connection.msgtype, "")
            connection = connection._replace(
                id=len(self.connections), digest=digest, owner=get_mcap_channel(connection)
            )
            self._connection_ids[key] = connection.id
            self.connections.append(connection)
        return self.connections[self._connection_ids[key]]

    def _detect_format(self, has_compressed_files: bool) -> None:
        split = self._splits[0]
        self.format.storage = split.storage
        custom_data = self.metadata.get("custom_data")
        if isinstance(custom_data, dict):
            self.format.custom_data = {str(key): str(value) for key, value in custom_data.items()}
        if split.storage == "mcap":
            self.format.profile, self.format.compression = mcap_reader.read_profile_and_compression(split.path)
        elif split.storage == "ros1":
            with split.path.open("rb") as stream:
                match = re.search(b"compression=(bz2|lz4)", stream.read(_ROS1_FIRST_CHUNK_HEADER_END))
            self.format.compression = match[1].decode() if match else ""
        if self.format.compression:
            return
        first_message = next(self._read_split(split, None, None, None), None)
        if has_compressed_files:
            self.format.compression = "file"
        elif first_message and _is_zstd_message(first_message):
            self.format.compression = "message"

    def _resolve_definitions(self) -> None:
        """Give each ROS 2 connection of a standard type the definition that decodes its messages, if it lacks that."""
        distribution = str(self.metadata.get("ros_distro") or "")
        if not distribution and self.format.storage == "sqlite3":
            distribution = sqlite_reader.read_distribution(self._splits[0].path)
        groups = defaultdict[tuple[str, str], list[Connection]](list)
        for connection in self.connections:
            if get_serialization_format(connection) == "cdr":
                groups[connection.msgtype, connection.msgdef.data].append(connection)
        for (msgtype, declared_text), connections in groups.items():
            if declared_text and not distributions.should_verify_definition(connections[0]):
                continue
            connection_ids = {connection.id for connection in connections}
            messages = self.iter_messages({connection.topic for connection in connections})
            payloads = (message.data for message in messages if message.connection.id in connection_ids)
            definition = distributions.select_definition(msgtype, "jazzy" if declared_text else distribution, payloads)
            if not definition or (
                declared_text and definition == distributions.select_definition(msgtype, "jazzy", ())
            ):
                continue
            for connection in connections:
                self.connections[connection.id] = distributions.replace_definition(connection, definition)

    def _scan_split(self, split: _Split) -> Iterator[BagMessage]:
        on_error = partial(self._report_read_error, split.path.name)
        return _STORAGE_PLUGINS[split.storage].scan_messages(split.path, on_error)

    def _read_split(
        self, split: _Split, topics: Collection[str] | None, start_ns: int | None, stop_ns: int | None
    ) -> Iterator[BagMessage]:
        """Yield messages from the index. If that fails, yield the remaining ones in file order."""
        sort_by_time = split not in self._clock_jump_splits
        position = _ReadPosition(sort_by_time)
        with suppress(Exception), _open_indexed_reader(split) as reader:
            if _count_indexed_messages(reader):
                requested = [c for c in reader.connections if topics is None or c.topic in topics]
                if not requested:
                    return
                registered = {connection.id: self._register_connection(connection) for connection in requested}
                for connection, time_ns, *other_fields in reader.messages(requested, start_ns, stop_ns, sort_by_time):
                    position.advance_to(connection.topic, time_ns)
                    yield BagMessage(registered[connection.id], time_ns, *other_fields)
                return
        for message in self._scan_split(split):
            topic = message.connection.topic
            is_in_range = (start_ns or 0) <= message.log_time_ns < (stop_ns or math.inf)
            is_requested = is_in_range and (topics is None or topic in topics)
            if is_requested and not position.should_skip(topic, message.log_time_ns):
                yield message._replace(connection=self._register_connection(message.connection))


def _prepare_split_file(path: Path, temporary_directory: Path) -> Path:
    """Return `path`, or a copy in `temporary_directory` that is decompressed or has its SQLite journal applied."""
    copy_path = temporary_directory / path.name.removesuffix(".zstd")
    if path.suffix == ".zstd":
        # Reading the copy reports any truncation.
        with path.open("rb") as source, copy_path.open("wb") as target, suppress(zstandard.ZstdError):
            zstandard.ZstdDecompressor().copy_stream(source, target)
        return copy_path
    journal_paths = [Path(f"{path}{suffix}") for suffix in ("-wal", "-journal")]
    journal_paths = [journal for journal in journal_paths if journal.exists() and journal.stat().st_size]
    if not journal_paths:
        return path
    for source_path in (path, *journal_paths):
        shutil.copyfile(source_path, temporary_directory / source_path.name)
    with closing(sqlite3.connect(copy_path)) as database, suppress(sqlite3.DatabaseError):
        database.execute("PRAGMA journal_mode=DELETE")
    return copy_path
