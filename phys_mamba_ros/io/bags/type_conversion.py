"""Message definitions, and their conversion between ROS 1 and ROS 2."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rosbags.convert.converter import LATCH, STATIC_MSGTYPE_RENAMES, is_same_wireformat, migrate_bytes
from rosbags.interfaces import (
    Connection,
    ConnectionExtRosbag1,
    ConnectionExtRosbag2,
    MessageDefinition,
    MessageDefinitionFormat,
    Nodetype,
)
from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore

from ...utils.errors import PhysMambaError, format_error
from ..ros_messages.image_messages import get_standard_typestore
from .records import get_serialization_format, is_latched

# A connection's type store has the ROS 2 form of these, since rosbags converts them itself.
_BUILTIN_MSGTYPES = "std_msgs/msg/Header", "builtin_interfaces/msg/Time", "builtin_interfaces/msg/Duration"
_IDL_SEPARATOR = "=" * 80 + "\n"
_WILDCARD_MD5SUM = "*"
_EMPTY_MESSAGE_PLACEHOLDER = "structure_needs_at_least_one_member"

MessageConverter = Callable[[Any], Any]  # From one serialised message to another.


class Conversion(NamedTuple):
    """A connection in the other ROS version."""

    connection: Connection
    convert_message: MessageConverter | None = None
    dropped_fields: tuple[str, ...] = ()  # Paths such as "markers.texture", except for a ROS 1 header's `seq`.


def _create_typestore(definitions: dict[str, Any]) -> Any:
    typestore = get_typestore(Stores.EMPTY)
    typestore.register(definitions)
    return typestore


def _parse_definition(definition: MessageDefinition, msgtype: str) -> dict[str, Any]:
    if definition.format == MessageDefinitionFormat.MSG:
        return get_types_from_msg(definition.data, msgtype)
    types: dict[str, Any] = {}
    for section in definition.data.split(_IDL_SEPARATOR)[1:]:
        types |= get_types_from_idl(section.partition("\n")[2])  # The first line is "IDL: " and the type's name.
    return types


def get_connection_typestore(connection: Connection) -> Any:
    """Return a type store with the definition of `connection`, or the standard store if it has none.

    Raises:
        PhysMambaError: If the definition is malformed, or is missing for a type that is not standard.
    """
    standard_typestore = get_standard_typestore()
    if connection.msgdef.format == MessageDefinitionFormat.NONE or not connection.msgdef.data:
        if connection.msgtype not in standard_typestore.fielddefs:
            raise PhysMambaError(
                f"{connection.topic}: the bag has no definition of {connection.msgtype}, so it must stay a ROS 2 bag"
            )
        return standard_typestore
    builtin_types = {name: standard_typestore.fielddefs[name] for name in _BUILTIN_MSGTYPES}
    try:
        typestore = _create_typestore(_parse_definition(connection.msgdef, connection.msgtype) | builtin_types)
        typestore.hash_rihs01(connection.msgtype)  # Raises KeyError if a nested type is undefined.
    except (TypesysError, KeyError) as error:
        raise PhysMambaError(
            f"{connection.topic}: the definition of {connection.msgtype} cannot be parsed ({format_error(error):.100})"
        ) from error
    return typestore


def compute_md5sum(connection: Connection) -> str:
    """Return the md5sum of a ROS 1 type, which an MCAP channel may omit, or "*" if its definition is malformed."""
    try:
        typestore = _create_typestore(get_types_from_msg(connection.msgdef.data, connection.msgtype))
        return typestore.generate_msgdef(connection.msgtype)[1]
    except (TypesysError, KeyError):
        return _WILDCARD_MD5SUM


def _compose_converters(msgtype: str, *converters: MessageConverter | None) -> MessageConverter:
    """Return a function that applies `converters` in order, and raises PhysMambaError for a malformed message."""

    def convert_message(data: Any) -> Any:
        try:
            for converter in filter(None, converters):
                data = converter(data)
        except Exception as error:  # The generated code raises several types for a wrong length.
            raise PhysMambaError(f"the message does not match its type, {msgtype}, and is omitted") from error
        return data

    return convert_message


def _get_compatible_types(source_typestore: Any, target_typestore: Any) -> dict[str, Any]:
    """Return the target's definitions of the types that have the same wire format in both stores."""
    return {
        name: target_typestore.fielddefs[name]
        for name in source_typestore.fielddefs
        if name in target_typestore.fielddefs and is_same_wireformat(source_typestore, target_typestore, name, name)
    }


def _create_migration(
    source_typestore: Any, target_typestore: Any, msgtype: str, is_target_ros2: bool
) -> MessageConverter | None:
    """Return a field-by-field converter from CDR if the two stores define `msgtype` differently, as for Range."""
    if msgtype not in target_typestore.fielddefs:
        return None
    stores_and_types = source_typestore, target_typestore, msgtype, msgtype
    if is_same_wireformat(*stores_and_types):
        return None
    return partial(migrate_bytes, *stores_and_types, {}, src_is2=True, dst_is2=is_target_ros2)


def _get_value_category(field_type: Any) -> tuple[bool, str, str | None]:
    """Return whether a rosbags field type is an array, its elements' category, and their message type, if any."""
    node_type, details = field_type
    is_array = node_type in (Nodetype.ARRAY, Nodetype.SEQUENCE)
    if is_array:
        node_type, details = details[0]
    if node_type == Nodetype.NAME:
        return is_array, "message", details
    return is_array, "string" if details[0] == "string" else "number", None


def _iter_dropped_fields(
    source_typestore: Any, target_typestore: Any, source_msgtype: str, target_msgtype: str
) -> Iterator[str]:
    """Yield the path of each source field that has no compatible target field of the same name, ignoring case."""
    target_fields = {name.lower(): field_type for name, field_type in target_typestore.fielddefs[target_msgtype][1]}
    for name, field_type in source_typestore.fielddefs[source_msgtype][1]:
        if name == _EMPTY_MESSAGE_PLACEHOLDER:
            continue
        if name.lower() not in target_fields:
            yield name
            continue
        *source_category, nested_source = _get_value_category(field_type)
        *target_category, nested_target = _get_value_category(target_fields[name.lower()])
        if source_category != target_category:
            yield name
        elif nested_source and nested_target:
            nested_paths = _iter_dropped_fields(source_typestore, target_typestore, nested_source, nested_target)
            yield from (f"{name}.{path}" for path in nested_paths)


def get_cdr_converter(connection: Connection, typestore: Any) -> MessageConverter:
    """Return a converter of the connection's messages to CDR. `typestore` is from `get_connection_typestore`."""
    if get_serialization_format(connection) != "ros1":
        return _compose_converters(connection.msgtype)
    return _compose_converters(connection.msgtype, partial(typestore.ros1_to_cdr, typename=connection.msgtype))


def convert_connection_to_ros2(connection: Connection) -> Conversion:
    """Return the ROS 2 equivalent of a ROS 1 `connection`."""
    msgtype = connection.msgtype
    typestore = get_connection_typestore(connection)
    jazzy_typestore = get_standard_typestore()
    migration = _create_migration(typestore, jazzy_typestore, msgtype, is_target_ros2=True)
    converter = _compose_converters(msgtype, partial(typestore.ros1_to_cdr, typename=msgtype), migration)
    target_typestore = jazzy_typestore if msgtype in jazzy_typestore.fielddefs else typestore
    definition_text = target_typestore.generate_msgdef(msgtype, ros_version=2)[0]
    ros2_connection = connection._replace(
        msgtype=STATIC_MSGTYPE_RENAMES.get(msgtype, msgtype),
        msgdef=MessageDefinition(MessageDefinitionFormat.MSG, definition_text),
        digest="",
        ext=ConnectionExtRosbag2("cdr", LATCH if is_latched(connection) else []),
    )
    dropped_fields = _iter_dropped_fields(typestore, target_typestore, msgtype, msgtype) if migration else ()
    return Conversion(ros2_connection, converter, tuple(dropped_fields))


def convert_connection_to_ros1(connection: Connection) -> Conversion:
    """Return the ROS 1 equivalent of a ROS 2 `connection`."""
    msgtype = connection.msgtype
    typestore = get_connection_typestore(connection)
    noetic_typestore = get_typestore(Stores.ROS1_NOETIC)
    migration = _create_migration(typestore, noetic_typestore, msgtype, is_target_ros2=False)
    converter = _compose_converters(msgtype, migration or partial(typestore.cdr_to_ros1, typename=msgtype))
    target_typestore = noetic_typestore
    if msgtype not in noetic_typestore.fielddefs:
        target_typestore = _create_typestore(typestore.fielddefs | _get_compatible_types(typestore, noetic_typestore))
    definition_text, md5sum = target_typestore.generate_msgdef(msgtype, ros_version=1)
    ros1_connection = connection._replace(
        msgdef=MessageDefinition(MessageDefinitionFormat.MSG, definition_text),
        digest=md5sum,
        ext=ConnectionExtRosbag1(None, int(is_latched(connection))),
    )
    dropped_fields = _iter_dropped_fields(typestore, target_typestore, msgtype, msgtype) if migration else ()
    return Conversion(ros1_connection, converter, tuple(dropped_fields))
