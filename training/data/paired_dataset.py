"""A recipe's data: checked, split, held in memory, and drawn from in a repeatable order."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import Dataset

from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.datasets.split_names import SPLIT_NAMES
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.utils.errors import PhysMambaError
from phys_mamba_ros.utils.files import write_atomically

from ..recipes.schema import DatasetConfig, Recipe
from . import augmentation, batches, split_assignment
from .augmentation import PairImages
from .samples import make_sample

log = logging.getLogger(__name__)

VALIDATION_SIZE = 256  # Validation is at this size, as published figures are.
_MAX_SMALL_PIXELS = 320 * 240  # Pixels, in EUVP's largest pairs.


@dataclass
class TrainingPair:
    """A pair of the recipe's data set `dataset_index`, with its images if they fit in memory.

    `is_small` marks one of at most 320x240 pixels, which takes the recipe's `augment_small`.
    """

    pair: pairs.ImagePair
    dataset_index: int
    split: str | None
    native_images: PairImages | None = None
    resized_images: PairImages | None = None
    is_small: bool = False

    def load_images(self, resized: bool) -> PairImages:
        """The pair at its own size or at 256x256, from memory if it is there."""
        if resized:
            return self.resized_images or _resize_for_validation(self.load_images(False))
        return self.native_images or pairs.read_pair(self.pair)


def _resize_for_validation(pair: PairImages) -> PairImages:
    return image_io.resize_square(pair[0], VALIDATION_SIZE), image_io.resize_square(pair[1], VALIDATION_SIZE)


def _list_pairs(source: DatasetConfig, index: int, problems: list[str]) -> list[TrainingPair]:
    found, unmatched = pairs.find_pairs(source.path, source.reference)
    if found[0].reference is None:
        raise PhysMambaError(
            f"{source.path}: no directories such as input/ and reference/ side by side; set `reference`"
        )
    if source.splits:
        return [
            TrainingPair(pair, index, split)
            for split in SPLIT_NAMES
            if split != "test" or Path(f"{source.splits}{split}.txt").exists()
            for pair in pairs.select_listed_pairs(found, Path(f"{source.splits}{split}.txt"))
        ]
    problems += [f"{path}: has no partner" for path in unmatched]
    if not any(pair.split == "val" for pair in found):  # Then validation pairs must come out of train/.
        found = [replace(pair, split=None) if pair.split == "train" else pair for pair in found]
    return [TrainingPair(pair, index, pair.split) for pair in found]


def load_training_pairs(recipe: Recipe, splits_directory: Path | None = None) -> list[TrainingPair]:
    """Read every pair once, name those that are unusable, and split the rest, or use the stored splits."""
    if splits_directory:
        sources = [
            source.model_copy(update={"splits": splits_directory / f"{i}_"}) for i, source in enumerate(recipe.data)
        ]
        recipe = recipe.model_copy(update={"data": sources})
    problems: list[str] = []
    items = [item for index, source in enumerate(recipe.data) for item in _list_pairs(source, index, problems)]
    cache_bytes_left = recipe.cache_gb * 1e9

    def load_and_fingerprint(item: TrainingPair) -> np.ndarray | None:
        nonlocal cache_bytes_left
        if item.split == "test" and all(source.splits for source in recipe.data):
            return np.zeros(256, np.float32)  # No split is left to choose, so it need not be opened.
        try:
            native = item.load_images(False)
        except PhysMambaError as error:
            problems.append(str(error))
            return None
        resized = _resize_for_validation(native)
        item.is_small = native[0].size <= 3 * _MAX_SMALL_PIXELS
        cache_bytes_left -= 2 * (native[0].nbytes + resized[0].nbytes)
        if cache_bytes_left > 0 and item.split != "test":
            item.native_images = native
            item.resized_images = resized
        return split_assignment.compute_fingerprint(resized[1])  # One clear image may lie behind several murky ones.

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        fingerprints = list(pool.map(load_and_fingerprint, items))
    for problem in problems:
        log.warning("%s", problem)
    if problems and not recipe.skip_bad_files:
        raise PhysMambaError(f"{len(problems)} files cannot be used (named above); fix them or set skip_bad_files=true")

    items = [item for item, fingerprint in zip(items, fingerprints, strict=True) if fingerprint is not None]
    if not all(item.split for item in items):
        euvp_indices = {item.dataset_index for item in items if item.pair.raw.parent.name.lower() == "traina"}
        indices_with_test_split = {item.dataset_index for item in items if item.split == "test"}
        ratios = [[7, 1, 2] if index in euvp_indices else [8, 1, 1] for index in range(len(recipe.data))]
        ratios = [[*ratio[:2], 0] if index in indices_with_test_split else ratio for index, ratio in enumerate(ratios)]
        valid_fingerprints = np.stack([fingerprint for fingerprint in fingerprints if fingerprint is not None])
        splits = split_assignment.assign_splits(
            valid_fingerprints, [i.split for i in items], [i.dataset_index for i in items], ratios, recipe.seed
        )
        if excluded_count := splits.count(None):
            log.info("leaving out %d pairs that are too like one in another split", excluded_count)
        items = [replace(item, split=split) for item, split in zip(items, splits, strict=True) if split]
    for split in ("train", "val"):
        if not any(item.split == split for item in items):
            raise PhysMambaError(f"no pairs are left for the {split} split; give more pairs, of different scenes")
    return items


def save_splits(items: list[TrainingPair], directory: Path) -> None:
    """Write the lists that a recipe's `splits` and `evaluate --list` read."""
    for source in {item.dataset_index for item in items}:
        for split in SPLIT_NAMES:
            names = [item.pair.name for item in items if (item.dataset_index, item.split) == (source, split)]
            with write_atomically(directory / f"{source}_{split}.txt") as temporary_path:
                temporary_path.write_text("".join(f"{name}\n" for name in names), "utf-8")


@lru_cache(2)
def get_epoch_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    """The order in which an epoch draws `count` pairs."""
    return np.random.default_rng([seed, epoch]).permutation(count)


class PairedImageDataset(Dataset[batches.TrainingExample]):
    """The training examples of a run. Number n depends on the seed and n alone, so a resumed run sees the same."""

    def __init__(self, items: list[TrainingPair], recipe: Recipe, looks: list[int], view_size: int) -> None:
        self.items = [i for i in items if i.split == "train" for _ in range(recipe.data[i.dataset_index].repeat)]
        self.recipe = recipe
        self.looks = looks
        self.view_size = view_size
        self.small_augment = recipe.get_small_augmentation()

    def __getitem__(self, index: int) -> batches.TrainingExample:
        recipe = self.recipe
        count = len(self.items)
        item = self.items[get_epoch_permutation(count, recipe.seed, index // count)[index % count]]
        rng = np.random.default_rng([recipe.seed, index, 1])
        settings = self.small_augment if item.is_small else recipe.augment
        pair = item.load_images(rng.random() < settings.resized)
        look = self.looks[item.dataset_index]
        vivid_index = next((i for i, source in enumerate(recipe.data) if source.look == "vivid"), None)
        if vivid_index is not None and settings.stretched and rng.random() < settings.stretched:
            pair = (pair[0], augmentation.apply_level_stretch(pair[1]))
            look = self.looks[vivid_index]
        pair = augmentation.transform_pair(pair, settings, rng)
        scale = recipe.tile / min(pair[0].shape[:2])
        if scale > 1:
            pair = cv2.resize(pair[0], None, fx=scale, fy=scale), cv2.resize(pair[1], None, fx=scale, fy=scale)
        raw, reference = augmentation.augment_input(pair, settings, rng)
        sample = make_sample(raw, reference, look, self.view_size, recipe.tiles, recipe.tile, rng)
        consistency_pair = (
            batches.make_consistency_pair(raw, look, self.view_size, recipe, rng)
            if batches.has_consistency_pair(index, recipe)
            else None
        )
        return batches.TrainingExample(
            *batches.apply_random_overlay(sample, settings.overlaid, rng), consistency_pair=consistency_pair
        )
