"""Reads a detection data set in COCO, YOLO or VOC format, in the layout of its download."""

import logging
from os.path import abspath
from pathlib import Path

from ...utils.errors import PhysMambaError
from ...utils.files import require_path
from ..split_names import find_split_in_path
from . import coco, voc, yolo
from .annotations import LabeledDataset, SplitReaders
from .file_index import FileIndex

log = logging.getLogger(__name__)

_SPLIT_FINDERS = (coco.find_coco_splits, yolo.find_yolo_splits, voc.find_voc_splits, yolo.find_splits_by_class_file)
_SPLIT_FINDERS_BY_SUFFIX = {
    ".json": coco.find_coco_splits,
    ".yaml": yolo.find_yolo_splits,
    ".yml": yolo.find_yolo_splits,
}
_LABEL_DIRECTORY_NAMES = ("annotations", "annotation", "coco", "labels")


def find_split_readers(source: Path) -> SplitReaders:
    """Return a reader for each split of `source`: a directory, a COCO file or a data.yaml."""
    source = Path(abspath(require_path(source)))
    if source.is_dir():
        index = FileIndex(source)
        for find_splits in _SPLIT_FINDERS:
            if readers := find_splits(index, None):
                return readers
        hint = "YOLO labels need a data.yaml or classes.txt that names the classes"
        raise PhysMambaError(f"{source}: no COCO, YOLO or VOC labels found; {hint}")
    if source.suffix.lower() not in _SPLIT_FINDERS_BY_SUFFIX:
        raise PhysMambaError(f"{source}: give a data set's directory, its COCO .json file or its data.yaml")
    root = source.parent
    while root.name.lower() in _LABEL_DIRECTORY_NAMES:
        root = root.parent
    return _SPLIT_FINDERS_BY_SUFFIX[source.suffix.lower()](FileIndex(root), source)


def read_labeled_split(source: Path, split: str | None = None) -> tuple[LabeledDataset, str]:
    """Read one split of a detection data set.

    Args:
        source: A COCO, YOLO or VOC directory, a COCO file or a data.yaml.
        split: train, val or test. The default is test or, if there is only one split, that one.

    Returns:
        The split's images and classes, and its name.

    Raises:
        PhysMambaError: If the split is missing or empty, or a label file is invalid.

    Example:
        >>> dataset, split = read_labeled_split(Path("UODD"), "val")
        >>> boxes = dataset.images[0].get_pixel_boxes(width=640, height=480)
    """
    readers = find_split_readers(source)
    split_name = "test"
    if split:
        split_name = find_split_in_path(Path(Path(split).name)) or split
    if split_name not in readers and len(readers) == 1 and (split is None or None in readers):
        (only_split,) = readers
        dataset = readers[only_split]()
        split_name = only_split or "all"
        if split:
            log.warning("%s: has no splits, so all its images are used", source)
    elif split_name in readers:
        dataset = readers[split_name]()
    else:
        names = ", ".join(sorted(filter(None, readers)))
        raise PhysMambaError(f"{source}: has no {split_name} split; choose one of {names} with --split")
    if not dataset.images:
        raise PhysMambaError(f"{source}: the {split_name} split has no images")
    return dataset, split_name
