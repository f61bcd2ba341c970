"""Finds the image pairs of a data set, in the layout of its download."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar

from ..io.image import image_io
from ..utils.errors import PhysMambaError
from ..utils.files import require_path, walk_directory
from ..utils.text import read_lines
from .split_names import infer_pair_split

log = logging.getLogger(__name__)

# Names of sibling directories of inputs and references: LSUI, UIEB, EUVP, and common names. Case is ignored.
_INPUT_DIRECTORY_NAMES = ("input", "raw-890", "traina", "inp", "raw")
_REFERENCE_DIRECTORY_NAMES = ("gt", "reference-890", "trainb", "gtr", "reference", "target")


@dataclass(frozen=True)
class ImagePair:
    """The files of one input image and of its reference, if it has one."""

    name: str  # The input's path in the data set, without its input directory.
    raw: Path
    reference: Path | None
    split: str | None = None  # train, val or test, where a directory's name says so.


def get_pair_key(name: str) -> str:
    """Remove the image extension from `name`, since it may differ between an input and its reference."""
    path = PurePosixPath(name)
    return str(path.with_suffix("") if path.suffix.lower() in image_io.IMAGE_FORMATS else path)


def _unwrap_nested_directory(directory: Path) -> Path:
    """Return `directory` or, if it only holds a directory of the same name, as after unzipping, that one."""
    is_nested = (directory / directory.name).is_dir() and len(list(directory.glob("[!._]*"))) == 1
    return directory / directory.name if is_nested else directory


def index_images_by_key(directory: Path) -> dict[str, Path]:
    """Return the images below `directory`, by `get_pair_key` of their relative path."""
    if not directory.is_dir():
        raise PhysMambaError(f"{directory}: no such directory")
    directory = _unwrap_nested_directory(directory)
    paths_by_key: dict[str, Path] = {}
    for path in image_io.find_images(directory):
        key = get_pair_key(path.relative_to(directory).as_posix())
        if key in paths_by_key:
            raise PhysMambaError(
                f"{paths_by_key[key]} and {path.name} differ only in extension, so they cannot be paired; "
                "rename or remove one"
            )
        paths_by_key[key] = path
    return paths_by_key


def _list_image_stems(directory: Path) -> set[str]:
    return {path.stem for path in image_io.find_images(directory)}


def _find_directory_pairs(root: Path) -> list[tuple[Path, Path]]:
    """Find the sibling (input, reference) directories below `root`, by their names."""
    directory_pairs = []
    candidate_pairs = []  # A reference directory with a sibling of unknown name.
    for parent, child_names, _ in walk_directory(root):
        child_names[:] = [name for name in child_names if name.lower() != "unpaired"]
        children = {name.lower(): Path(parent, name) for name in child_names}
        inputs = [children[name] for name in _INPUT_DIRECTORY_NAMES if name in children]
        references = [children[name] for name in _REFERENCE_DIRECTORY_NAMES if name in children]
        if inputs and references:
            if len(inputs + references) > 2:
                raise PhysMambaError(
                    f"{parent}: several directories could be the pair; name the inputs and references yourself"
                )
            directory_pairs.append((inputs[0], references[0]))
            child_names[:] = [name for name in child_names if Path(parent, name) not in directory_pairs[-1]]
        elif references:
            candidate_pairs += [(sibling, references[0]) for sibling in children.values() if sibling != references[0]]
    if not directory_pairs:
        for sibling, reference_directory in candidate_pairs:
            if _list_image_stems(sibling) & _list_image_stems(reference_directory):
                raise PhysMambaError(
                    f"{reference_directory} looks like references for {sibling.name}; name both directories"
                )
    return directory_pairs


def find_pairs(root: Path, reference: Path | None = None) -> tuple[list[ImagePair], list[Path]]:
    """Find the image pairs below `root`.

    Args:
        root: A data set. If no directories pair up by name, every image is an input without a reference.
        reference: A directory of references. With it, `root` is the directory of inputs.

    Returns:
        The pairs, and the files that have no counterpart.

    Raises:
        PhysMambaError: If there are no images or no pairs, or the pairing is ambiguous.

    Example:
        >>> pairs, unmatched = find_pairs(Path("LSUI"))
        >>> raw, reference = read_pair(pairs[0])
    """
    if not require_path(root).is_dir():
        raise PhysMambaError(f"{root}: not a directory")
    directory_pairs = [(root, reference)] if reference else _find_directory_pairs(root)
    if not directory_pairs:
        image_directory = _unwrap_nested_directory(root)
        pairs = [
            ImagePair(path.relative_to(image_directory).as_posix(), path, None)
            for path in image_io.find_images(image_directory)
        ]
        if not pairs:
            raise PhysMambaError(f"{root}: no images found")
        return pairs, []
    pairs = []
    unmatched = []
    for inputs, references in directory_pairs:
        input_paths = index_images_by_key(inputs)
        reference_paths = index_images_by_key(references)
        prefix = Path() if reference else inputs.parent.relative_to(root)
        for name, raw in input_paths.items():
            if name in reference_paths:
                path = prefix / name
                pairs.append(
                    ImagePair(path.as_posix() + raw.suffix, raw, reference_paths[name], infer_pair_split(path))
                )
        unmatched += [
            path
            for name, path in (input_paths | reference_paths).items()
            if (name in input_paths) != (name in reference_paths)
        ]
    if not pairs:
        raise PhysMambaError(
            f"{root}: no input has a reference of the same name; the two files of a pair may differ only in extension"
        )
    return pairs, unmatched


def select_listed_pairs(pairs: list[ImagePair], list_path: Path) -> list[ImagePair]:
    """Return the pairs that the text file `list_path` names, one on each line, in its order.

    A line is a pair's name, or the path of its input from the working directory, as `ls` and `find` print it.
    """
    if require_path(list_path).is_dir():
        raise PhysMambaError(f"{list_path}: a directory, not a text file with one image's name on each line")
    pairs_by_key = {get_pair_key(pair.name): pair for pair in pairs}
    pairs_by_path = {get_pair_key(os.path.abspath(pair.raw)): pair for pair in pairs}
    listed_pairs: dict[str, ImagePair | None] = {}
    for line in filter(None, read_lines(list_path)):
        key = get_pair_key(line.replace("\\", "/"))
        if key in pairs_by_key:
            listed_pairs[key] = pairs_by_key[key]
        elif not line.startswith("#"):
            listed_pairs[key] = pairs_by_path.get(os.path.abspath(key))
    missing_keys = [key for key, pair in listed_pairs.items() if pair is None]
    if missing_keys:
        raise PhysMambaError(
            f"{list_path}: {len(missing_keys)} of its names are not in the data set, such as {missing_keys[0]!r}"
        )
    return list(dict.fromkeys(filter(None, listed_pairs.values())))


def find_listed_pairs(root: Path, reference: Path | None, list_path: Path | None) -> list[ImagePair]:
    """Return the pairs that `list_path` names or, without it, all pairs, with a warning for each unmatched file."""
    pairs, unmatched = find_pairs(root, reference)
    if list_path:
        pairs = select_listed_pairs(pairs, list_path)
        if not pairs:
            raise PhysMambaError(f"{list_path}: the list is empty")
    else:
        for path in unmatched:
            log.warning("%s: has no partner, and is left out", path)
    return pairs


def read_pair(pair: ImagePair, raw: image_io.Pixels | None = None) -> tuple[image_io.Pixels, image_io.Pixels]:
    """Read the input and the reference, as (H, W, 3) uint8 RGB. `raw` is the input, if it is already decoded."""
    if pair.reference is None:
        raise PhysMambaError(f"{pair.raw}: has no reference")
    raw = image_io.read_rgb(pair.raw) if raw is None else raw
    reference = image_io.read_rgb(pair.reference)
    if raw.shape != reference.shape:
        sizes = (f"{image.shape[1]}x{image.shape[0]}" for image in (raw, reference))
        raise PhysMambaError("{}: is {} but its reference is {}".format(pair.raw, *sizes))
    return raw, reference


Entry = TypeVar("Entry")


def find_pair_entry(pair: ImagePair, entries: dict[str, Entry]) -> Entry | None:
    """Return the entry whose key is the pair's name, or else the last components of its input's path."""
    names = pair.name, *("/".join(pair.raw.absolute().parts[-depth:]) for depth in (1, 2, 3))
    return next((entries[key] for key in map(get_pair_key, names) if key in entries), None)
