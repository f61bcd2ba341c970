"""Path validation, directory traversal and atomic writes."""

import errno
import os
import re
import shutil
import tempfile
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import PhysMambaError

_IGNORED_NAMES = {
    "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "Thumbs.db", "desktop.ini",
}  # fmt: skip


def require_path(path: Path) -> Path:
    """Return `path`, or raise PhysMambaError if it does not exist."""
    if not path.exists():
        raise PhysMambaError(f"{path}: no such file or directory")
    return path


def check_overwrite(path: Path, force: bool) -> None:
    """The overwrite rule of every command: raise PhysMambaError if the output `path` exists, unless `force` is set."""
    if is_special_file(path):
        raise PhysMambaError(f"{path} is a device, pipe or socket; expected the name of a regular file")
    if path.exists() and not force:
        raise PhysMambaError(f"{path} exists; --force replaces it")


def is_special_file(path: Path) -> bool:
    """Return whether `path` exists and is neither a regular file nor a directory."""
    return not path.is_file() and not path.is_dir() and path.exists()


def get_natural_sort_key(path: Path) -> str:
    """Return a sort key that orders frame9 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def _filter_visible_names(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(".") and name not in _IGNORED_NAMES]


def _raise_error(error: OSError) -> None:
    raise error


def walk_directory(directory: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like `os.walk`, but follows symbolic links, visits each directory once, and skips hidden and system files.

    Links are followed last, so a directory in the tree is always visited under its real name. Pipes, sockets and
    devices are skipped, because reading one can block indefinitely.
    """
    visited = set()
    roots = deque([directory])
    while roots:
        for parent, subdirectories, files in os.walk(roots.popleft(), onerror=_raise_error):
            real_path = os.path.realpath(parent)
            if real_path in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(_filter_visible_names(subdirectories))
            regular_files = [name for name in _filter_visible_names(files) if not is_special_file(Path(parent, name))]
            yield Path(parent), subdirectories, regular_files
            roots.extend(Path(parent, name) for name in subdirectories if Path(parent, name).is_symlink())


def list_visible_files(directory: Path) -> list[Path]:
    """Return the files that `walk_directory` finds, in natural order."""
    paths = (parent / name for parent, _, names in walk_directory(directory) for name in names)
    return sorted(paths, key=get_natural_sort_key)


def _get_staging_prefix(path: Path) -> str:
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}-"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path for a file or a directory, and rename it to `path` if the block succeeds.

    `path` therefore never holds a partial output, even if the process is killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(prefix=_get_staging_prefix(path), dir=path.parent))
    try:
        temporary_path = staging_directory / path.name
        yield temporary_path
        for file in [temporary_path] if temporary_path.is_file() else temporary_path.iterdir():
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        if temporary_path.is_dir() and path.exists():  # rename(2) cannot replace a non-empty directory.
            path.rename(staging_directory / f"{path.name}.old")
        temporary_path.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"{path}: cannot be written ({error.strerror})") from error
        raise
    finally:
        shutil.rmtree(staging_directory)


def write_bytes_atomically(path: Path, data: bytes) -> None:
    """Write a file with `write_atomically`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def remove_partial_outputs(paths: Iterable[Path]) -> None:
    """Delete the temporary files of `write_atomically` that a killed process left for `paths`, and no others."""
    prefixes_by_directory = defaultdict(list)
    for path in paths:
        prefixes_by_directory[path.parent].append(_get_staging_prefix(path))
    for directory, prefixes in prefixes_by_directory.items():
        for staging_directory in directory.glob(".partial-*"):
            if staging_directory.name.startswith(tuple(prefixes)):
                shutil.rmtree(staging_directory)
