"""Packs a random subset of a data set's training and validation pairs into a zip archive of limited size.

The archive holds train/ and val/, each with input/ and reference/, so `phys-mamba train --data` reads it once unpacked.
"""

import argparse
import random
import zipfile
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.utils.errors import PhysMambaError
from phys_mamba_ros.utils.files import write_atomically

_ENTRY_HEADER_BYTES = 30 + 46  # A zip entry's local and central headers. Each also holds the entry's name.
_END_RECORD_BYTES = 22 + 56 + 20  # With the Zip64 records.


def list_shuffled_pairs(directory: Path, splits_prefix: str) -> list[tuple[str, pairs.ImagePair]]:
    """Return (split, pair) in a seeded order, of which every prefix has the splits in their proportions."""
    found, _ = pairs.find_pairs(directory)
    if found[0].reference is None:
        raise PhysMambaError(f"{directory}: no directories such as input/ and reference/ side by side")
    ranked = []
    for split in "train", "val":
        listed = pairs.select_listed_pairs(found, Path(f"{splits_prefix}{split}.txt"))
        random.Random(0).shuffle(listed)
        ranked += [(index / len(listed), split, pair) for index, pair in enumerate(listed)]
    return [(split, pair) for _, split, pair in sorted(ranked, key=lambda entry: entry[0])]


def encode_webp(rgb: np.ndarray, quality: int) -> bytes:
    """Encode an (H, W, 3) uint8 RGB image."""
    return cv2.imencode(".webp", rgb[..., ::-1], [cv2.IMWRITE_WEBP_QUALITY, quality])[1].tobytes()


def write_archive(split_pairs: list[tuple[str, pairs.ImagePair]], path: Path, max_bytes: float, quality: int) -> str:
    """Write as many of `split_pairs` as fit in `max_bytes`, and return a summary."""
    pair_counts: Counter[str] = Counter()
    byte_count = _END_RECORD_BYTES
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for split, pair in split_pairs:
            files = {
                f"{split}/{side}/{pairs.get_pair_key(pair.name)}.webp": encode_webp(image, quality)
                for side, image in zip(("input", "reference"), pairs.read_pair(pair), strict=True)
            }
            byte_count += sum(_ENTRY_HEADER_BYTES + 2 * len(name.encode()) + len(data) for name, data in files.items())
            if byte_count > max_bytes:
                break
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data)
            pair_counts[split] += 1
        if not pair_counts["val"]:
            raise PhysMambaError(f"--megabytes is {max_bytes / 1e6:g}; expected room for one pair of each split")
    return f"{path}: {pair_counts['train']} training and {pair_counts['val']} validation pairs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a data set of pairs")
    parser.add_argument("splits", help="the prefix of its lists, such as training/splits/euvp_")
    parser.add_argument("archive", type=Path, help="the zip file to write")
    parser.add_argument("--megabytes", type=float, default=60, help="the maximum size of the archive")
    parser.add_argument("--quality", type=int, default=90, help="WebP's, from 1 to 100; 101 is lossless")
    options = parser.parse_args()
    if options.archive.exists():
        parser.error(f"archive {options.archive} exists; expected a new file")
    if not 1 <= options.quality <= 101:
        parser.error(f"--quality is {options.quality}; expected 1 to 101")
    try:
        split_pairs = list_shuffled_pairs(options.directory, options.splits)
        print(write_archive(split_pairs, options.archive, options.megabytes * 1e6, options.quality))
    except PhysMambaError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
