"""Checks that several commands share. Each raises `PhysMambaError`, which `main` prints as one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..utils.errors import PhysMambaError
from ..utils.files import check_overwrite


def check_output_file(path: Path, suffix: str, force: bool) -> None:
    """Refuse an existing `path`, unless `force` is set and it is a file whose extension is `suffix`."""
    if path.is_dir() or (path.exists() and path.suffix.lower() != suffix):
        raise PhysMambaError(f"{path} exists, and is not a {suffix} file; choose another name")
    check_overwrite(path, force)


def raise_on_input_errors(error_count: int) -> None:
    """End a command with status 1 if any part of its input could not be read."""
    if error_count:
        raise PhysMambaError(f"{error_count} of the input's parts could not be read (named above); the rest is done")


@contextmanager
def require_training_extra() -> Iterator[None]:
    """Convert a failed import of a training dependency to an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PhysMambaError(
            f"training needs {error.name}: in the package's directory, pip install '.[train]'"
        ) from error
