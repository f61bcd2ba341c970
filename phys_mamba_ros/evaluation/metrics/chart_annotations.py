"""Reads the JSON file that locates a ColorChecker Classic's patches in each image."""

import json
import logging
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from ...calibration.color_chart import REFERENCE_PATCH_COLORS, PatchBoxes
from ...datasets import pairs
from ...datasets.pairs import find_pair_entry
from ...io.image.image_io import Pixels
from ...utils.errors import PhysMambaError
from ...utils.files import require_path
from ...utils.text import read_lines

log = logging.getLogger(__name__)

WILDCARD_KEY = "*"


def _reject_duplicate_keys(path: Path, entries: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. By default the last duplicate wins, so a copied line would score the wrong patch."""
    for name, count in Counter(name for name, _ in entries).items():
        if count > 1:
            raise PhysMambaError(f"{path}: {name!r} is given twice")
    return dict(entries)


def _parse_patch_boxes(patches: Any, location: str) -> PatchBoxes:
    if not isinstance(patches, dict) or not patches:
        raise PhysMambaError(f'{location}: must give patches their boxes, as in {{"1": [left, top, right, bottom]}}')
    for number, box in patches.items():
        if number not in map(str, range(1, len(REFERENCE_PATCH_COLORS) + 1)):
            raise PhysMambaError(
                f"{location}: patch {number!r} is not a number from 1 to {len(REFERENCE_PATCH_COLORS)}"
            )
        is_four_numbers = isinstance(box, list) and len(box) == 4 and all(type(edge) in (int, float) for edge in box)
        if not is_four_numbers or not (0 <= box[0] < box[2] and 0 <= box[1] < box[3]):
            raise PhysMambaError(
                f"{location}: patch {number} must be [left, top, right, bottom] in pixels, not {box!r:.60}"
            )
    return {int(number): tuple(box) for number, box in patches.items()}


class ChartAnnotations:
    """The patch boxes of each image in `image_pairs`, read from the JSON file at `path`."""

    def __init__(self, path: Path, image_pairs: list[pairs.ImagePair]) -> None:
        if not require_path(path).is_file():
            raise PhysMambaError(f"{path}: not a JSON file")
        try:
            document = json.loads("\n".join(read_lines(path)), object_pairs_hook=partial(_reject_duplicate_keys, path))
        except json.JSONDecodeError as error:
            fix = "; a file from `phys-mamba calibrate` goes to --calibration" if path.suffix == ".yaml" else ""
            raise PhysMambaError(f"{path}, line {error.lineno}: not JSON: {error.msg}{fix}") from error
        if not isinstance(document, dict):
            raise PhysMambaError(f"{path}: must be a JSON object whose keys are the names of images")
        boxes_by_key = {
            pairs.get_pair_key(name): _parse_patch_boxes(patches, f"{path}: {name}")
            for name, patches in document.items()
        }
        self.path = path
        self._boxes: dict[str, PatchBoxes] = {}
        for pair in image_pairs:
            boxes = find_pair_entry(pair, boxes_by_key) or boxes_by_key.get(WILDCARD_KEY)
            if boxes:
                self._boxes[pair.name] = boxes
        if not self._boxes:
            raise PhysMambaError(f"{path}: names none of the images, such as {image_pairs[0].name}")
        if missing_names := [pair.name for pair in image_pairs if pair.name not in self._boxes]:
            log.warning("%s: has no boxes for %d of the images, such as %s", path, len(missing_names), missing_names[0])

    def get_patch_boxes(self, pair: pairs.ImagePair, native: Pixels, scored: Pixels) -> PatchBoxes:
        """Return the pair's boxes, if any, scaled from the `native` image to the resized `scored` one."""
        height, width = native.shape[:2]
        rows, columns = scored.shape[:2]
        boxes = {}
        for number, (left, top, right, bottom) in self._boxes.get(pair.name, {}).items():
            if right > width or bottom > height:
                raise PhysMambaError(f"{self.path}: patch {number} lies outside {pair.name}, which is {width}x{height}")
            boxes[number] = left * columns / width, top * rows / height, right * columns / width, bottom * rows / height
        return boxes
