"""Selects message definitions for a ROS 2 bag that stores none, as sqlite3 bags before Iron do, or wrong ones."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from rosbags.convert.converter import is_same_wireformat
from rosbags.interfaces import Connection, MessageDefinition, MessageDefinitionFormat
from rosbags.typesys import Stores, get_typestore

from ...utils.errors import PhysMambaError
from .records import McapSchema, get_mcap_channel
from .type_conversion import get_connection_typestore

_DEFAULT_DISTRIBUTION = "humble"  # The last one that records no definitions.
_get_typestore = cache(get_typestore)


def should_verify_definition(connection: Connection) -> bool:
    """Return whether `connection` declares Jazzy's layout of a type that other distributions lay out differently.

    Release 0.6.0 wrote Jazzy's definitions into every copy of a bag that had none, whatever its distribution.
    """
    msgtype = connection.msgtype
    jazzy_store = _get_typestore(Stores.ROS2_JAZZY)
    if msgtype not in jazzy_store.fielddefs or len(_list_distinct_typestores(msgtype, "jazzy")) == 1:
        return False
    try:
        return is_same_wireformat(get_connection_typestore(connection), jazzy_store, msgtype, msgtype)
    except PhysMambaError:
        return False


def replace_definition(connection: Connection, definition: MessageDefinition) -> Connection:
    """Return `connection` with `definition`, also in its MCAP schema. The hash of a replaced definition is cleared."""
    channel = get_mcap_channel(connection)
    if channel:
        channel = channel._replace(schema=McapSchema(connection.msgtype, "ros2msg", definition.data.encode()))
    digest = "" if connection.msgdef.data else connection.digest
    return connection._replace(msgdef=definition, digest=digest, owner=channel)


def select_definition(msgtype: str, distribution: str, payloads: Iterable[bytes]) -> MessageDefinition | None:
    """Return the standard definition of `msgtype` that decodes `payloads`, or None if the type is not standard.

    The definition from `distribution` is preferred. The payloads override it, because old bags name no distribution,
    and a publisher may run a different one from the recorder. They are read only while several layouts remain.
    """
    candidates = _list_distinct_typestores(msgtype, distribution)
    if not candidates:
        return None
    remaining_payloads = iter(payloads)
    while len(candidates) > 1 and (payload := next(remaining_payloads, None)) is not None:
        # A corrupt payload matches no layout, and eliminates none.
        candidates = [store for store in candidates if _can_deserialize(store, msgtype, payload)] or candidates
    return MessageDefinition(MessageDefinitionFormat.MSG, candidates[0].generate_msgdef(msgtype, ros_version=2)[0])


def _list_distinct_typestores(msgtype: str, distribution: str) -> list[Any]:
    """Return one type store for each wire format of `msgtype`, in order of preference."""
    names = [name for name in reversed(Stores) if name.name.startswith("ROS2_")]
    names.sort(key=lambda name: (name.value != f"ros2_{distribution}", name.value != f"ros2_{_DEFAULT_DISTRIBUTION}"))
    stores: list[Any] = []
    for store in map(_get_typestore, names):
        if msgtype in store.fielddefs and not any(is_same_wireformat(store, s, msgtype, msgtype) for s in stores):
            stores.append(store)
    return stores


def _can_deserialize(store: Any, msgtype: str, payload: bytes) -> bool:
    try:
        store.deserialize_cdr(payload, msgtype)
    except Exception:  # The generated deserialiser raises several types for a wrong length.
        return False
    return True
