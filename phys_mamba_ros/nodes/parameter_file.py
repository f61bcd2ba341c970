"""Builds a launched node's parameter overrides: types launch arguments, validates `params_file`, and shares topics."""

import logging
import re
from collections.abc import Iterator
from itertools import pairwise, product
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..utils.errors import PhysMambaError
from ..utils.text import parse_yaml
from .parameters import ALL_PARAMETERS, NODE_NAMES, get_base_name

log = logging.getLogger(__name__)

# Topic parameters that several nodes read, and the node whose section of `params_file` sets each.
_TOPIC_OWNERS = {
    "input_topic": "restore",
    "output_topic": "restore",
    "range_topic": "restore",
    "image_topic": "detect",
    "detections_topic": "detect",
}
_BOOLEANS = {"true": True, "false": False}
_WILDCARD_PATTERNS = {"*": "/[^/]+", "**": "(/[^/]+)*"}


class _Section(NamedTuple):
    """One `ros__parameters` mapping of a parameter file."""

    node_pattern: str  # A fully qualified node name, which may contain wildcards.
    values: dict[str, Any]

    def is_for_node(self, node: PurePosixPath) -> bool:
        """As in ROS, `*` matches one token of a name and `**` any number."""
        tokens = filter(None, self.node_pattern.split("/"))
        pattern = "".join(_WILDCARD_PATTERNS.get(token) or f"/{re.escape(token)}" for token in tokens)
        return bool(re.fullmatch(pattern, str(node)))


def build_parameter_overrides(argv: list[str]) -> dict[str, Any]:
    """Build the parameter file to pass last to a node that our launch file started with the command line `argv`."""
    paths = [path for flag, path in pairwise(argv) if flag == "--params-file"]
    ((node_name, arguments),) = _read_sections(paths[-1])  # Launch writes its arguments to a file, and passes it last.
    node = PurePosixPath(node_name)
    overrides = {}
    if path := arguments.get("params_file"):
        sections = _read_sections(path)
        if node.name == "restore":  # Only one node reports the file's errors.
            _validate_sections(path, sections, node.parent, is_detect_enabled=arguments["detect"].lower() == "true")
        overrides = {
            name: ",".join(map(str, value)) if isinstance(value, list) else value
            for section in sections
            for name, value in section.values.items()
            if name in _TOPIC_OWNERS and section.is_for_node(node.parent / _TOPIC_OWNERS[name])
        }
    for name, text in arguments.items():
        spec = ALL_PARAMETERS.get(get_base_name(name))
        is_string = spec is not None and isinstance(spec.default, str)
        overrides[name] = text if is_string else _BOOLEANS.get(text.lower(), text)
    # The wildcard makes this a separate section. Within one section, ROS lets an earlier 0 override a later 0.5 or "1".
    return {f"{node_name}/**": {"ros__parameters": overrides}}


def _validate_sections(path: str, sections: list[_Section], namespace: PurePosixPath, is_detect_enabled: bool) -> None:
    """ROS silently ignores a section for another node, which would leave every parameter at its default."""
    for name, section in product(NODE_NAMES, sections):
        if section.is_for_node(namespace / f"{name}_node") and not section.is_for_node(namespace / name):
            raise PhysMambaError(f"params_file {path}: the node's name is {name}, not {name}_node")
    matching = [section for section in sections if any(section.is_for_node(namespace / name) for name in NODE_NAMES)]
    if not matching:
        raise PhysMambaError(f"params_file {path}: has no ros__parameters for {namespace / 'restore'} or /**")
    if not is_detect_enabled and any(str(section.values.get("detect")).lower() == "true" for section in matching):
        log.warning("params_file %s: only the launch argument detect:=true starts the detect node", path)


def _read_sections(path: str) -> list[_Section]:
    data = Path(path).read_bytes()
    untabbed = data.replace(b"\t", b" ")  # ROS accepts tabs after a colon or a value.
    try:
        document = parse_yaml(untabbed, f"params_file {path}", resolve_types=False, allow_duplicate_keys=True)
    except PhysMambaError as error:
        for line_number, line in enumerate(data.splitlines(), 1):
            if re.match(rb" *\t\s*[^\s#]", line):
                raise PhysMambaError(f"{error}; line {line_number} is indented with a tab, so use spaces") from error
        raise
    return list(_iter_sections(document, ""))


def _iter_sections(mapping: Any, prefix: str) -> Iterator[_Section]:
    if not isinstance(mapping, dict):
        return
    for key, value in mapping.items():
        if key == "ros__parameters":
            yield _Section(prefix, value if isinstance(value, dict) else {})
        else:
            yield from _iter_sections(value, f"{prefix}/{str(key).strip('/')}")
