"""Finds the range map file of each image in a data set."""

import logging
from pathlib import Path

from ..utils.errors import PhysMambaError
from . import pairs
from .pairs import find_pair_entry

log = logging.getLogger(__name__)

_SUFFIXES = ("_depth", "_range")


def find_range_maps(directory: Path, image_pairs: list[pairs.ImagePair]) -> dict[str, Path]:
    """Map each pair's name to the range map in `directory` that is named after its image, if there is one."""
    paths_by_key = pairs.index_images_by_key(directory)
    paths_by_stem = {key.removesuffix(suffix): path for key, path in paths_by_key.items() for suffix in _SUFFIXES}
    paths_by_stem |= paths_by_key
    map_paths = {}
    for pair in image_pairs:
        if path := find_pair_entry(pair, paths_by_stem):
            map_paths[pair.name] = path
    if not map_paths:
        raise PhysMambaError(f"{directory}: has no range map named after an image, such as {image_pairs[0].name}")
    if missing := [pair.name for pair in image_pairs if pair.name not in map_paths]:
        log.warning("%s: has no range map for %d of the images, such as %s", directory, len(missing), missing[0])
    return map_paths
