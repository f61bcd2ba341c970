"""Reads text and YAML files that users edit. Errors give the line number."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from .errors import PhysMambaError

_NOT_UTF_8 = "not UTF-8 text; save it as UTF-8"


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 file, stripped of surrounding whitespace."""
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise PhysMambaError(f"{path}: {_NOT_UTF_8}") from error


def parse_yaml(
    text: str | bytes, origin: object, *, resolve_types: bool = True, allow_duplicate_keys: bool = False
) -> Any:
    """Parse a YAML document.

    Args:
        text: The document.
        origin: The file or option that it came from, for error messages.
        resolve_types: If false, every scalar is returned as a string.
        allow_duplicate_keys: If false, a repeated key is an error.

    Raises:
        PhysMambaError: The document is invalid.
    """
    yaml = YAML(typ="safe" if resolve_types else "base", pure=True)
    yaml.allow_duplicate_keys = allow_duplicate_keys
    try:
        return yaml.load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or _NOT_UTF_8
        if mark and ":\N{NO-BREAK SPACE}".encode() in (text.encode() if isinstance(text, str) else text):
            problem += "; a no-break space follows a colon, so retype it"
        location = f"{origin}, line {mark.line + 1}" if mark else origin
        raise PhysMambaError(f"{location}: {problem}") from error
