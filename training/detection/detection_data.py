"""A detection data set as training reads it."""

from pathlib import Path
from typing import NamedTuple

from phys_mamba_ros.datasets import labels
from phys_mamba_ros.datasets.labels.annotations import LabeledDataset, LabeledImage, scale_box
from phys_mamba_ros.detection.class_names import get_canonical_class_name, normalize_class_name
from phys_mamba_ros.evaluation.detection.detection_evaluation import select_listed_images
from phys_mamba_ros.utils.errors import PhysMambaError

_VALIDATION_DIVISOR = 20  # Without a val split, the last of this many parts of train is used.


def _get_canonical_names(classes: list[str]) -> list[str]:
    return list({normalize_class_name(name): get_canonical_class_name(name) for name in classes}.values())


def _read_train_and_val(source: Path) -> tuple[list[LabeledImage], list[LabeledImage], list[str]]:
    readers = labels.find_split_readers(source)
    read = readers.get("train") or readers.get("trainval") or readers.get(None)
    if not read:
        raise PhysMambaError(f"{source}: has no train split")
    train, classes = read()
    if "val" in readers and "train" in readers:
        val, val_classes = readers["val"]()
        classes = classes + val_classes
    else:
        train_count = len(train) - max(1, len(train) // _VALIDATION_DIVISOR)
        train, val = train[:train_count], train[train_count:]
    if not val or not any(image.boxes for image in train):
        raise PhysMambaError(f"{source}: too few labelled images to train and validate on")
    return train, val, _get_canonical_names(classes)


class DetectionSplits(NamedTuple):
    """What a detector is trained and validated on, and what `read_detection_splits` read it from."""

    source: Path
    list_prefix: str | None
    train: list[LabeledImage]
    val: list[LabeledImage]
    classes: list[str]

    @property
    def name(self) -> str:
        """Tells one run's data from another's."""
        return f"{self.source} {Path(self.list_prefix).resolve()}" if self.list_prefix else str(self.source)


def read_detection_splits(source: Path, list_prefix: str | None = None) -> DetectionSplits:
    """The data set's own splits, or the images named by the two files whose paths begin with `list_prefix`."""
    if not list_prefix:
        return DetectionSplits(source.resolve(), None, *_read_train_and_val(source))
    dataset = read_all_splits(source)
    train, val = (select_listed_images(dataset, Path(f"{list_prefix}{split}.txt")).images for split in ("train", "val"))
    return DetectionSplits(source.resolve(), list_prefix, train, val, _get_canonical_names(dataset.classes))


def read_all_splits(source: Path) -> LabeledDataset:
    """All the splits of a data set as one."""
    parts = [read() for read in labels.find_split_readers(source).values()]
    images = {image.path: image for part in parts for image in part.images}
    if not images:
        raise PhysMambaError(f"{source}: has no images")
    return LabeledDataset(list(images.values()), list(dict.fromkeys(name for part in parts for name in part.classes)))


def to_yolo_boxes(image: LabeledImage, width: int, height: int, index: dict[str, int]) -> list[tuple[float, ...]]:
    """Class number, centre and size of each box to learn from, as fractions of the image."""
    rows: list[tuple[float, ...]] = []
    for box in image.get_pixel_boxes(width, height):
        x0, y0, x1, y1 = (min(max(edge, 0.0), 1.0) for edge in scale_box(box, 1 / width, 1 / height).corners)
        if not box.ignored and x1 > x0 and y1 > y0 and (key := normalize_class_name(box.name)) in index:
            rows.append((index[key], (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0))
    return rows
