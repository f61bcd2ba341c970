"""Reads a ROS 2 sqlite3 bag file of any distribution, in time order or, if it is corrupt, row by row."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from rosbags.interfaces import Connection

from .records import QOS_METADATA_KEY, TRUNCATED_MESSAGE, BagMessage, ReadErrorCallback, create_ros2_connection

SQLITE_MAGIC = b"SQLite format 3\0"
_MAX_CONSECUTIVE_BAD_ROWS = 20_000  # The rest of a database is skipped after this many.


def _open_database(path: Path) -> sqlite3.Connection:
    # A generator of messages may be resumed or closed by another thread than the one that started it.
    database = sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True, check_same_thread=False)
    database.row_factory = sqlite3.Row
    return database


def _read_connections(database: sqlite3.Connection) -> dict[int, Connection]:
    """Return the connections by topic id. A definition that the recorder did not find has an empty encoding."""
    definitions = {}
    with suppress(sqlite3.OperationalError):  # The table exists from Iron on.
        query = "SELECT topic_type, encoding, encoded_message_definition FROM message_definitions"
        definitions = {msgtype: (encoding, text) for msgtype, encoding, text in database.execute(query)}
    connections = {}
    for row in map(dict, database.execute("SELECT * FROM topics ORDER BY id")):
        qos_yaml = row.get(QOS_METADATA_KEY, "")
        connection = create_ros2_connection(
            row["name"], row["type"], row["serialization_format"], qos_yaml, *definitions.get(row["type"], ())
        )
        connections[row["id"]] = connection._replace(id=row["id"], digest=row.get("type_description_hash", ""))
    return connections


def _to_bag_message(row: sqlite3.Row, connections: dict[int, Connection]) -> BagMessage:
    if not isinstance(row["data"], bytes) or not isinstance(row["timestamp"], int):
        raise sqlite3.DataError("the row's data or timestamp has a wrong type")
    return BagMessage(connections[row["topic_id"]], row["timestamp"], row["data"])


def read_distribution(path: Path) -> str:
    """Return the `ros_distro` of a sqlite3 bag file, or "" if it has none, as before Humble."""
    with suppress(sqlite3.DatabaseError), closing(_open_database(path)) as database:
        for (distribution,) in database.execute("SELECT ros_distro FROM schema"):
            return str(distribution)
    return ""


class IndexedSqliteReader:
    """Reads messages in time order, with the interface of rosbags' readers, which reject empty definitions."""

    def __init__(self, path: Path) -> None:
        self._database = _open_database(path)
        self.connections: list[Connection] = []

    def open(self) -> None:
        query = "SELECT topic_id, count(*) FROM messages GROUP BY topic_id"
        message_counts = dict(map(tuple, self._database.execute(query)))
        connections = _read_connections(self._database)
        if not message_counts.keys() <= connections.keys():
            raise sqlite3.IntegrityError("a message has an unknown topic_id")
        self.connections = [c._replace(msgcount=message_counts.get(c.id, 0)) for c in connections.values()]

    def messages(
        self, connections: Collection[Connection], start_ns: int | None, stop_ns: int | None, sort_by_time: bool
    ) -> Iterator[BagMessage]:
        connections_by_id = {connection.id: connection for connection in connections}
        conditions = [f"topic_id IN ({', '.join(f'{topic_id:d}' for topic_id in connections_by_id)})"]
        if start_ns is not None:
            conditions.append(f"timestamp >= {start_ns:d}")
        if stop_ns is not None:
            conditions.append(f"timestamp < {stop_ns:d}")
        order = "timestamp" if sort_by_time else "id"
        query = f"SELECT topic_id, timestamp, data FROM messages WHERE {' AND '.join(conditions)} ORDER BY {order}"
        for row in self._database.execute(query):
            yield _to_bag_message(row, connections_by_id)

    def iter_log_times(self, connection: Connection) -> Iterator[int]:
        """Yield the log times of `connection` in storage order."""
        query = "SELECT timestamp FROM messages WHERE topic_id = ? ORDER BY id"
        return (time_ns for (time_ns,) in self._database.execute(query, [connection.id]))

    def close(self) -> None:
        self._database.close()


def scan_messages(path: Path, on_error: ReadErrorCallback) -> Iterator[BagMessage]:
    """Yield the complete messages in row order, without the index. Unreadable rows are reported to `on_error`."""
    error_description = f"{TRUNCATED_MESSAGE}, or corrupt"
    with closing(_open_database(path)) as database:
        try:
            database.execute("PRAGMA writable_schema=ON")  # Allows a file that is shorter than its header states.
            connections = _read_connections(database)
        except (sqlite3.DatabaseError, ValueError, LookupError, TypeError):
            on_error(error_description)
            return
        last_row_id = 0
        failure_count = 0
        while failure_count < _MAX_CONSECUTIVE_BAD_ROWS:
            try:  # One query for each row, so that a corrupt row affects no other.
                query = "SELECT * FROM messages WHERE id > ? ORDER BY id LIMIT 1"
                rows = database.execute(query, [last_row_id]).fetchall()
                if not rows:
                    return
                row_id = rows[0]["id"]
                if row_id <= last_row_id:
                    raise sqlite3.DataError(f"row {row_id} is out of order")
                message = _to_bag_message(rows[0], connections)
            except (sqlite3.DatabaseError, LookupError):
                on_error(error_description)
                last_row_id += 1
                failure_count += 1
            else:
                last_row_id = row_id
                failure_count = 0
                yield message
