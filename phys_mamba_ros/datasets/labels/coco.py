"""COCO: one JSON file for each split."""

import json
import re
from functools import partial
from pathlib import Path

from ...utils.errors import PhysMambaError, format_error
from ..split_names import find_split_in_path
from .annotations import LabeledBox, LabeledDataset, LabeledImage, SplitReaders, normalize_corners
from .file_index import FileIndex

_LABEL_FILE_PATTERN = re.compile(r"instances|annotation|coco|train|val|test", re.IGNORECASE)
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_")


def find_coco_splits(index: FileIndex, label_path: Path | None) -> SplitReaders:
    """Return a reader for `label_path` or, without it, for each split that has a COCO file in `index`."""
    paths_by_split: dict[str | None, list[Path]] = {}
    for path in (
        [label_path] if label_path else filter(partial(_is_coco_file, index), index.filter_by_extension(".json"))
    ):
        paths_by_split.setdefault(find_split_in_path(path.relative_to(index.root)), []).append(path)
    return {
        None if label_path else split: partial(_read_coco_file, index, paths, split)
        for split, paths in paths_by_split.items()
    }


def _is_coco_file(index: FileIndex, path: Path) -> bool:
    """A damaged file with a conventional name counts as COCO, so that its error is reported."""
    if path.name.startswith(_OTHER_TASK_PREFIXES):
        return False
    data = path.read_bytes().replace(b"\0", b"")
    has_label_file_name = _LABEL_FILE_PATTERN.search(path.relative_to(index.root).as_posix())
    return b'"images"' in data and b'"map50"' not in data and bool(has_label_file_name or b'"annotations"' in data)


def _read_coco_file(index: FileIndex, paths: list[Path], split: str | None) -> LabeledDataset:
    path, *other_paths = paths
    if other_paths:
        raise PhysMambaError(f"both {path} and {other_paths[0]} could be the labels; give one as the data set")
    try:
        document = json.loads(path.read_bytes())
        classes = {str(category["id"]): str(category["name"]).strip() for category in document["categories"]}
        images = {
            str(image["id"]): LabeledImage(
                index.resolve_image(image["file_name"], path, split),
                size=(float(image.get("width") or 0), float(image.get("height") or 0)),
            )
            for image in document["images"]
        }
        if len(images) < len(document["images"]) or len(classes) < len(document["categories"]):
            raise ValueError("two images, or two categories, have the same id")
        for annotation in document["annotations"]:
            image = str(annotation["image_id"])
            category = str(annotation["category_id"])
            if image not in images or category not in classes:
                unknown = f"category {category}" if image in images else f"image {image}"
                raise ValueError(f"an annotation refers to {unknown}, which is not listed")
            x, y, width, height = map(float, annotation["bbox"])
            is_crowd = bool(int(annotation.get("iscrowd") or 0))
            images[image].boxes.append(
                LabeledBox(classes[category], normalize_corners(x, y, x + width, y + height), is_crowd)
            )
    except KeyError as error:
        raise PhysMambaError(f"{path}: the COCO field {error} is missing") from error
    except UnicodeDecodeError as error:
        raise PhysMambaError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise PhysMambaError(f"{path}: not valid COCO labels: {format_error(error)}") from error
    return LabeledDataset(list(images.values()), list(classes.values()))
