"""Tunes the `clear` look on a team's unlabelled footage, so that overlapping views of their water agree.

A step has three parts. Two crops of one real frame must agree, and keep the contrast and the colours that they had.
Simulated waters that look like the footage are learned with their true answers. In every other simulated water, the
result must stay as it was, so that nothing is forgotten. The simulated scenes are rendered or cut from the footage.
"""

import math
import tempfile
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.evaluation.metrics.image_quality import compute_psnr
from phys_mamba_ros.evaluation.metrics.stability import compute_overlap_shift
from phys_mamba_ros.io.image.image_io import resize_shortest_side, to_8_bit
from phys_mamba_ros.kernels import backends
from phys_mamba_ros.kernels.numba_tensors import downsample_frame
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.network import PhysMamba, Prediction
from phys_mamba_ros.restoration.pipeline import validate_frame
from phys_mamba_ros.utils import defaults
from phys_mamba_ros.utils.cielab import to_lab
from phys_mamba_ros.utils.progress import create_progress_bar
from phys_mamba_ros.utils.text import parse_yaml

from .data import batches
from .data.samples import TrainingSample, correct_sample_pixels
from .data.simulated_dataset import SimulatedDataset
from .recipes.schema import RECIPE_DIRECTORY, Recipe
from .restoration import losses
from .simulation import scene_generation, seabed
from .simulation.camera_model import GAMMA, Uint8Image, to_uint8_image
from .simulation.water_optics import generate_smooth_noise

FRAME_SIZE = 160  # Frames are shrunk to this shorter side.
_MIN_FRAME_COUNT = 12
_MIN_FRAME_SIDE = 32
_VALIDATION_DIVISOR = 4  # The last of this many parts of the footage is scored, and never tuned on.
_RANDOM_BATCH = 10  # Per step: simulated samples of any water.
_SIMILAR_BATCH = 8  # Simulated samples that resemble the footage.
_PAIR_BATCH = 5  # Consistency pairs of real frames.
_IN_AIR_SCENE_COUNT = 200  # Scenes with no water, which stand in for photos.
_IN_AIR_PROBABILITY = 0.2  # The fraction of the simulated samples that have no water.
_DRAWS_PER_STEP = 10  # Of the pool of simulated samples, a tenth of which counts as like the footage.
_LEARNING_RATE = 6e-4
_WARMUP_STEPS = 10
_VALIDATION_SIZE = 200  # Simulated samples.
_MIN_CONTRAST_RATIO = 0.98
_EXAMPLE_COUNT = 4

OVERLAP_METRIC = "Shift between overlapping views, CIE76"
CONTRAST_METRIC = "Local contrast, L*"
SIMULATED_PSNR_METRIC = "Simulated PSNR, dB"


@dataclass
class Adaptation:
    """Tuned weights, with their scores and those of the weights that they started from.

    `examples` holds some held-out frames, each as it was recorded, restored before, and restored after.
    """

    network: PhysMamba
    before: dict[str, float]
    after: dict[str, float]
    examples: list[tuple[Uint8Image, Uint8Image, Uint8Image]]

    @property
    def rejection_reason(self) -> str | None:
        """Why these weights should not be used, or None if they are better."""
        if self.after[SIMULATED_PSNR_METRIC] < self.before[SIMULATED_PSNR_METRIC]:
            return "they are worse on simulated water"
        if self.after[CONTRAST_METRIC] < _MIN_CONTRAST_RATIO * self.before[CONTRAST_METRIC]:
            return "they lose contrast on the held-out footage"
        if self.after[OVERLAP_METRIC] >= self.before[OVERLAP_METRIC]:
            return "overlapping views of the held-out footage agree no better"
        return None

    def save(self, path: str | Path) -> None:
        """Write the weights, unless they have a `rejection_reason`."""
        if self.rejection_reason:
            raise PhysMambaError(
                f"the tuned weights are not written, since {self.rejection_reason}; keep those that you have"
            )
        checkpoint.save_checkpoint(self.network, Path(path))


def _build_simulated_dataset(recipe: Recipe, split: str, view: int, restored: list[Uint8Image]) -> SimulatedDataset:
    rng = np.random.default_rng([recipe.seed, split == "train"])
    seabed_image = seabed.render_seabed(rng)
    side = 4 * view
    offsets = rng.integers(len(seabed_image) - side, size=(40, 2))
    photos = [
        resize_shortest_side(seabed_image[top : top + side, left : left + side], 2 * view) for top, left in offsets
    ]
    textures = [scene_generation.extract_seabed_texture(resize_shortest_side(frame, 2 * view)) for frame in restored]
    # Lamp-lit footage can look like a photo in air, so the images that must stay as they are need variety.
    library = scene_generation.TextureLibrary(photos.copy(), textures)
    for _ in range(_IN_AIR_SCENE_COUNT):
        scene, distance = scene_generation.generate_scene(library, 2 * view, rng)
        shading = np.exp(rng.uniform(0, 0.8) * generate_smooth_noise(rng, (4, 4), distance.shape) + rng.normal(0, 0.4))
        photos.append(to_uint8_image((scene * shading) ** (rng.uniform(0.9, 1.5) / GAMMA)))
    return SimulatedDataset(recipe, split, 0, view, scene_generation.TextureLibrary(photos, textures))


def _compute_appearance_features(views: Tensor) -> Tensor:
    """(count, 5): the logarithms of each view's colour, contrast and fine contrast, weighted for comparing waters."""
    contrast = views[:, 1].std((1, 2)) + 0.005
    fine = views[:, 1].diff(dim=1).abs().mean((1, 2)) + 0.001
    return torch.column_stack([2 * (views.mean((2, 3)) + 0.05).log(), 0.7 * contrast.log(), 0.5 * fine.log()])


def _predict_samples(network: PhysMamba, *samples: TrainingSample) -> Prediction:
    views = torch.cat([item.view for item in samples])
    looks = torch.cat([item.look for item in samples])
    return network(views, looks, backends.select_backend("cpu").selective_scan)


def _restore_samples(network: PhysMamba, *samples: TrainingSample) -> list[Tensor]:
    corrections = _predict_samples(network, *samples).correction.split([len(item.view) for item in samples])
    return [losses.clamp_with_gradient(correct_sample_pixels(*pair)) for pair in zip(corrections, samples, strict=True)]


def _compute_unlabeled_loss(
    network: PhysMamba,
    initial_network: PhysMamba,
    random_batch: TrainingSample,
    consistency_pairs: batches.ConsistencyPair,
) -> Tensor:
    simulated, partial, full = _restore_samples(
        network, random_batch, consistency_pairs.partial_view, consistency_pairs.full_view
    )
    with torch.no_grad():
        simulated_before, partial_before, full_before = _restore_samples(
            initial_network, random_batch, consistency_pairs.partial_view, consistency_pairs.full_view
        )
    real = (partial + full) / 2
    real_before = (partial_before + full_before) / 2
    return (
        3 * losses.compute_consistency_loss(partial, full)
        + losses.compute_anchor_loss(real, real_before)
        + 3 * losses.compute_charbonnier_loss(simulated, simulated_before)
    )


def _tune_network(
    initial_network: PhysMamba, frames: list[Uint8Image], simulated: SimulatedDataset, steps: int
) -> PhysMamba:
    recipe = simulated.recipe
    view = simulated.view
    rng = np.random.default_rng(simulated.seed)
    pool = [simulated[index] for index in range(_DRAWS_PER_STEP * min(steps, defaults.ADAPT_STEPS))]
    real = torch.stack([downsample_frame(torch.from_numpy(frame), view) for frame in frames])
    distances = torch.cdist(
        _compute_appearance_features(torch.stack([item.sample.view for item in pool])),
        _compute_appearance_features(real),
    )
    similar_indices = distances.amin(1).argsort()[: len(pool) // _DRAWS_PER_STEP].numpy()

    network = deepcopy(initial_network).train()
    supervised = losses.CompositeLoss(recipe.loss)
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1 - step / steps)
    )
    with create_progress_bar() as bar:
        for _ in bar.track(range(steps), description="steps"):
            random_batch, similar_batch = (
                batches.collate_examples([pool[index] for index in chosen])
                for chosen in (rng.choice(len(pool), _RANDOM_BATCH), rng.choice(similar_indices, _SIMILAR_BATCH))
            )
            consistency_pairs = [
                batches.make_consistency_pair(frames[index], 0, view, recipe, rng)
                for index in rng.choice(len(frames), _PAIR_BATCH)
            ]
            loss = _compute_unlabeled_loss(
                network, initial_network, random_batch.sample, default_collate(consistency_pairs)
            )
            loss = loss + 0.3 * sum(supervised(_predict_samples(network, similar_batch.sample), similar_batch).values())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimizer.step()
            schedule.step()
    return network.eval()


def _compute_scores(
    restorer: Restorer, frames: list[Uint8Image], pairs: list[tuple[Uint8Image, Uint8Image]]
) -> dict[str, float]:
    lightness = (to_lab(restorer.restore(frame))[..., 0] for frame in frames)
    scores = {
        OVERLAP_METRIC: [compute_overlap_shift(restorer.restore, frame)["overlap_shift"] for frame in frames],
        CONTRAST_METRIC: [abs(light - cv2.blur(light, (9, 9))).mean() for light in lightness],
        SIMULATED_PSNR_METRIC: [compute_psnr(restorer.restore(raw), target) for raw, target in pairs],
    }
    return {name: float(np.mean(values)) for name, values in scores.items()}


def adapt(
    frames: Sequence[Uint8Image], weights: str | Path | None = None, steps: int = defaults.ADAPT_STEPS
) -> Adaptation:
    """Tune weights on the CPU. The last quarter of the frames is held out, and the scores are taken on it.

    Args:
        frames: Twelve or more raw HxWx3 frames of one water, in order. A few hundred different views are plenty.
        weights: A checkpoint like the `clear` look's, or None for the shipped one.
        steps: Steps of training.

    Returns:
        The tuned network, with its scores and those of `weights`.

    Raises:
        PhysMambaError: There are too few frames, a frame is invalid, or `weights` cannot be adapted.

    Example:
        >>> result = adapt(frames)
        >>> result.save("adapted.safetensors")
    """
    for frame in frames:
        validate_frame(frame)
    if len(frames) < _MIN_FRAME_COUNT:
        raise PhysMambaError(f"adapting needs {_MIN_FRAME_COUNT} or more frames, but got {len(frames)}")
    shortest_side = min(min(frame.shape[:2]) for frame in frames)
    if shortest_side < _MIN_FRAME_SIDE:
        raise PhysMambaError(f"a frame has a side of {shortest_side} pixels; expected at least {_MIN_FRAME_SIDE}")
    if steps < 1:
        raise PhysMambaError(f"steps is {steps}; expected 1 or more")
    initial_network = checkpoint.load_network(weights or checkpoint.get_bundled_checkpoint_path())
    if not initial_network.config.optics or len(initial_network.config.looks) > 1:
        raise PhysMambaError(f"weights {weights}: only weights like the `clear` look's can be adapted")
    fields = parse_yaml((RECIPE_DIRECTORY / "clear.yaml").read_bytes(), "clear")
    fields |= {"data": [{"path": ".", "use": "photos"}], "twins": {"cropped": 1}}
    # Samples are rendered and scored at a size that suits a CPU, and there is no replay buffer.
    fields |= {"simulation": {}, "tiles": 8, "reuse": 1}
    recipe = Recipe.model_validate(fields)
    recipe.augment.clear = _IN_AIR_PROBABILITY
    frames = [to_8_bit(resize_shortest_side(frame, FRAME_SIZE)) for frame in frames]
    before = Restorer(weights, "cpu")
    train_count = len(frames) - len(frames) // _VALIDATION_DIVISOR
    view = initial_network.config.view
    tuning = frames[:train_count]
    held_out = frames[train_count:]
    restored = list(map(before.restore, frames))

    network = _tune_network(
        initial_network, tuning, _build_simulated_dataset(recipe, "train", view, restored[:train_count]), steps
    )
    with tempfile.TemporaryDirectory() as directory:  # What is scored is the file, whose weights are rounded.
        path = Path(directory, "adapted.safetensors")
        checkpoint.save_checkpoint(network, path)
        after = Restorer(path, "cpu")
    pairs = list(_build_simulated_dataset(recipe, "val", view, restored[train_count:]).iter_pairs(_VALIDATION_SIZE))
    example_frames = held_out[:: math.ceil(len(held_out) / _EXAMPLE_COUNT)]
    examples = [(frame, before.restore(frame), after.restore(frame)) for frame in example_frames]
    return Adaptation(
        network, _compute_scores(before, held_out, pairs), _compute_scores(after, held_out, pairs), examples
    )
