"""The types that every label format is parsed into."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import PhysMambaError

BoxCorners = tuple[float, float, float, float]  # Left, top, right, bottom.


class LabeledBox(NamedTuple):
    """One labelled object. `name` is its class."""

    name: str
    corners: BoxCorners
    ignored: bool = False  # COCO's crowds and VOC's difficult objects: excluded from scoring.


@dataclass
class LabeledImage:
    """One image and its boxes."""

    path: Path
    boxes: list[LabeledBox] = field(default_factory=list)
    size: tuple[float, float] | None = None  # The width and height that the labels state.
    is_normalized: bool = False  # Corners are fractions of the image, not pixels.

    def get_pixel_boxes(self, width: int, height: int) -> list[LabeledBox]:
        """Return the boxes in the pixels of the decoded image, whose size is `width` x `height`."""
        if self.is_normalized:
            return [scale_box(box, width, height) for box in self.boxes]
        if self.size and all(self.size) and self.size != (width, height):
            labeled_size = "{:g}x{:g}".format(*self.size)
            raise PhysMambaError(f"{self.path}: is {width}x{height} when upright, but was labelled as {labeled_size}")
        return self.boxes


class LabeledDataset(NamedTuple):
    """The images of one split."""

    images: list[LabeledImage]
    classes: list[str]  # As the data set spells them.


# For each split of a data set, the function that reads it. A data set without splits has one, None.
SplitReaders = dict[str | None, Callable[[], LabeledDataset]]


def scale_box(box: LabeledBox, scale_x: float, scale_y: float) -> LabeledBox:
    """Multiply the box's x coordinates by `scale_x`, and its y coordinates by `scale_y`."""
    left, top, right, bottom = box.corners
    return box._replace(corners=(left * scale_x, top * scale_y, right * scale_x, bottom * scale_y))


def normalize_corners(*edges: float) -> BoxCorners:
    """Order two opposite corners, x0, y0, x1, y1, as left, top, right and bottom."""
    if not all(map(isfinite, edges)):
        raise ValueError("a coordinate is not a finite number")
    return min(edges[::2]), min(edges[1::2]), max(edges[::2]), max(edges[1::2])
