"""Infers the split of a data set from a directory name, a file name or an option. Case is ignored."""

import re
from pathlib import Path

SPLIT_NAMES = ("train", "val", "test")

# Each group is a split's own name. Pascal VOC's `trainval` is train and val together.
_SPLIT_PATTERN = re.compile(r"(?<![a-z])(?:(trainval)|(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)(?![a-z])")
_EUVP_TEST_DIRECTORY = "test_samples"


def parse_split_name(name: str) -> str | None:
    """Parse all of `name` as a split: `Validation` gives val, and `val2017` gives None."""
    match = _SPLIT_PATTERN.fullmatch(name.lower())
    return "".join(match.groups("")) if match else None


def find_split_in_path(path: Path) -> str | None:
    """Find the last split in a relative path: `annotations/instances_val2017.json` gives val."""
    matches = _SPLIT_PATTERN.findall(path.as_posix().lower())
    return "".join(matches[-1]) if matches else None


def infer_label_split(image: Path, root: Path) -> str | None:
    """Infer the split of a labelled image or label file: the last one in its directories below `root`."""
    return find_split_in_path(image.parent.relative_to(root))


def infer_pair_split(image: Path) -> str | None:
    """Infer a pair's split from its relative path: the first directory whose whole name is one of `SPLIT_NAMES`.

    This is stricter than for labels, since pairs with no split are assigned one, and `test_tank/` may be just a site.
    """
    splits = ("test" if name.lower() == _EUVP_TEST_DIRECTORY else parse_split_name(name) for name in image.parent.parts)
    return next((split for split in splits if split in SPLIT_NAMES), None)
