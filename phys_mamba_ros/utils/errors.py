"""The user-facing exception, and classification and formatting of other exceptions."""

import re

# C0 and C1 controls, line and paragraph separators, and bidirectional overrides.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class PhysMambaError(ValueError):
    """Bad input or configuration. The message is one line that names the cause."""


def is_torch_missing(error: BaseException) -> bool:
    """Return whether `error` reports that PyTorch or ONNX is missing. A CPU-only installation omits both."""
    return isinstance(error, ModuleNotFoundError) and error.name in ("torch", "onnx")


def format_error(error: BaseException) -> str:
    """Return the message of `error` as a single line."""
    if is_torch_missing(error):
        return "this needs PyTorch: in the package's directory, run `make setup` or `pip install .`"
    return escape_control_characters(" ".join(str(error).split())) or type(error).__name__


def escape_control_characters(text: str) -> str:
    """Replace control characters with backslash escapes, so that a file name cannot alter a terminal or a log."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is an allocation failure in Python, OpenCV or PyTorch."""
    phrases = ("Insufficient memory", "can't allocate memory", "out of memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)
