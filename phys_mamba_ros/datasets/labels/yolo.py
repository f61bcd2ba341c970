"""YOLO: one text file for each image, with the classes' names in data.yaml or classes.txt."""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ...io.image import image_io
from ...utils.errors import PhysMambaError
from ...utils.text import parse_yaml, read_lines
from ..split_names import infer_label_split, parse_split_name
from .annotations import LabeledBox, LabeledDataset, LabeledImage, SplitReaders, normalize_corners
from .file_index import FileIndex

_IMAGE_DIRECTORY_NAMES = ("images", "imgs", "jpegimages")
_MAX_NORMALIZED_COORDINATE = 1.5  # Boxes may exceed the image, but a larger coordinate is in pixels.


class _LabelSchema(NamedTuple):
    classes: dict[int, str]
    has_keypoints: bool = False  # Values after the first five are keypoints, not a polygon.


def find_yolo_splits(index: FileIndex, yaml_path: Path | None) -> SplitReaders:
    """Return a reader for each split of `yaml_path` or, without it, of the topmost data.yaml in `index`."""
    candidates = (
        path for path in index.filter_by_extension(".yaml", ".yml") if b"names" in path.read_bytes().replace(b"\0", b"")
    )
    path = yaml_path or min(candidates, key=lambda path: len(path.parts), default=None)
    if not path:
        return {}
    fields = parse_yaml(path.read_bytes(), path, resolve_types=False)
    if not isinstance(fields, dict) or "names" not in fields:
        raise PhysMambaError(f"{path}: `names` is missing; it lists the classes")
    schema = _LabelSchema(_parse_class_names(fields["names"], path), "kpt_shape" in fields)
    entries = {}
    for key, value in fields.items():
        split = parse_split_name(str(key))
        if split and value and value not in ("null", "~"):
            entries[split] = value
    base = _parse_path(fields.get("path") or ".", path)
    readers: SplitReaders = {
        split: partial(_read_yaml_split, index, path, base, entry, split, schema) for split, entry in entries.items()
    }
    return readers or _find_splits_by_layout(index, lambda _: schema)


def find_splits_by_class_file(index: FileIndex, yaml_path: Path | None) -> SplitReaders:
    """Return split readers for a set with classes.txt or obj.names. LabelImg saves a different one per directory."""
    files = [path for path in index.files if path.name.lower() == "classes.txt" or path.suffix == ".names"]

    @cache
    def read_nearest_schema(directory: Path) -> _LabelSchema:
        path = max(files, key=lambda path: (len(os.path.commonprefix([path.parts, directory.parts])), -len(path.parts)))
        return _LabelSchema(dict(enumerate(filter(None, read_lines(path)))))

    return _find_splits_by_layout(index, read_nearest_schema) if files else {}


def _find_splits_by_layout(index: FileIndex, get_schema: Callable[[Path], _LabelSchema]) -> SplitReaders:
    def read_listed_split(list_path: Path, split: str | None) -> LabeledDataset:
        return _read_labels(index.read_image_list(list_path, split), get_schema)

    if list_paths := index.find_split_lists():
        return {split: partial(read_listed_split, list_path, split) for split, list_path in list_paths.items()}
    images_by_split: dict[str | None, list[Path]] = {}
    for image in index.image_paths:
        images_by_split.setdefault(infer_label_split(image, index.root), []).append(image)
    return {split: partial(_read_labels, images, get_schema) for split, images in images_by_split.items()}


def _parse_class_names(names: Any, path: Path) -> dict[int, str]:
    if isinstance(names, list):
        names = dict(enumerate(names))
    entries = names.items() if isinstance(names, dict) else ()
    classes = {int(key): name.strip() for key, name in entries if str(key).isdecimal() and isinstance(name, str)}
    if not classes or len(classes) != len(names) or not all(classes.values()):
        raise PhysMambaError(f"{path}: `names` must be a list of names, or lines such as `0: scallop`")
    return classes


def _parse_path(written: Any, path: Path) -> Path:
    if not isinstance(written, str) or "\0" in written:
        raise PhysMambaError(f"{path}: {written!r} is not a path")
    return Path(os.path.expanduser(written.strip().replace("\\", "/")))


def _resolve_dataset_path(written: Path, base: Path, yaml_path: Path) -> Path:
    """Resolve `written` as given or else, by its longest existing suffix, relative to `yaml_path`.

    Paths in data.yaml are often from another computer, or from Roboflow, which prefixes them with a spurious `../`.
    """
    components = [part for part in (base / written).parts if part not in ("/", "..")]
    candidates = [
        yaml_path.parent / base / written,
        *(Path(yaml_path.parent, *components[start:]) for start in range(len(components))),
    ]
    if base == Path() and written.parts[:1] == ("..",):
        candidates[:2] = candidates[1::-1]
    for candidate in candidates:
        # A missing test/images must not become images, which holds the other splits.
        if os.path.exists(candidate) and (
            not parse_split_name(written.parent.name) or candidate.parent.name == written.parent.name
        ):
            return candidate
    raise PhysMambaError(f"{yaml_path}: {str(written)!r} is not there")


def _read_yaml_split(
    index: FileIndex, path: Path, base: Path, entry: Any, split: str, schema: _LabelSchema
) -> LabeledDataset:
    images: list[Path] = []
    for written in entry if isinstance(entry, list) else [entry]:
        candidate = _resolve_dataset_path(_parse_path(written, path), base, path)
        if candidate.is_dir():
            images += image_io.find_images(candidate)
        else:
            images += index.read_image_list(candidate, split)
    return _read_labels(list(dict.fromkeys(images)), lambda _: schema)


def _find_label_file(image: Path) -> Path | None:
    parts = image.with_suffix(".txt").parts
    candidates = [
        Path(*parts[:index], labels, *parts[index + 1 :])
        for index in reversed(range(len(parts) - 1))
        if parts[index].lower() in _IMAGE_DIRECTORY_NAMES
        for labels in ("labels", "Labels")
    ]
    return next((candidate for candidate in (*candidates, Path(*parts)) if candidate.is_file()), None)


def _read_labels(images: list[Path], get_schema: Callable[[Path], _LabelSchema]) -> LabeledDataset:
    files = {}
    for image in images:
        if label_file := _find_label_file(image):
            files[image] = label_file
    if images and not files:
        raise PhysMambaError(f"{images[0].parent}: no label files, in labels/ or beside the images")
    boxes = {image: _read_label_file(file, get_schema(file.parent)) for image, file in files.items()}
    names = dict.fromkeys(name for file in files.values() for name in get_schema(file.parent).classes.values())
    return LabeledDataset(
        [LabeledImage(image, boxes.get(image, []), is_normalized=True) for image in images], list(names)
    )


def _read_label_file(path: Path, schema: _LabelSchema) -> list[LabeledBox]:
    boxes = []
    for line_number, line in enumerate(read_lines(path), 1):
        line = line.partition("#")[0].strip()
        if line:
            try:
                boxes.append(_parse_label_line(line, *schema))
            except ValueError as error:
                raise PhysMambaError(f"{path}, line {line_number}: {error}") from error
    return list(dict.fromkeys(boxes))


def _parse_label_line(line: str, classes: dict[int, str], has_keypoints: bool) -> LabeledBox:
    # Commas separate the fields unless something else does; then they are decimal commas.
    fields = re.split(r"\s*;\s*|,?\s+", line) if re.search(r"[\s;]", line) else line.split(",")
    try:
        index, *values = (float(field.replace(",", ".")) for field in fields if field)
    except ValueError:
        raise ValueError(f"{line[:60]!r} is not a class number and its coordinates") from None
    values = values[:4] if has_keypoints else values
    if index not in classes:
        raise ValueError(f"class {index:g} is not among the {len(classes)} names")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"has {len(values) + 1} numbers; a box is class, x, y, width and height")
    if max(map(abs, values)) > _MAX_NORMALIZED_COORDINATE:
        raise ValueError("coordinates must be fractions of the image, not pixels")
    if len(values) == 4:  # Otherwise they are a polygon's vertices.
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return LabeledBox(classes[int(index)], normalize_corners(*values))
