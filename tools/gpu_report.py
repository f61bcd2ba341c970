"""Prints each CUDA feature's agreement with the CPU, and its time beside a pinned round trip of the same frame.

tools/gpu_check.sh runs it. It exits with status 1 if a feature fails, disagrees or falls back to a slower path.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import lightning
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from phys_mamba_ros import Restorer
from phys_mamba_ros.datasets.pairs import ImagePair
from phys_mamba_ros.evaluation.benchmark import parse_size, time_methods
from phys_mamba_ros.evaluation.metrics.image_quality import compute_psnr
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.config import PRESETS, NetworkConfig
from phys_mamba_ros.model.network import PhysMamba
from phys_mamba_ros.utils.errors import format_error
from phys_mamba_training.data.batches import collate_examples
from phys_mamba_training.data.paired_dataset import TrainingPair
from phys_mamba_training.recipes.schema import load_recipe
from phys_mamba_training.restoration.training_module import RestorationModule
from phys_mamba_training.simulation import seabed

MIN_AGREEMENT_DB = 45
AGREEMENT_SIZE = 640, 360  # Small, since the CPU must restore it too.
TIMING_SECONDS = 0.3


class Measurement(NamedTuple):
    """One row of the table."""

    agreement_db: float
    median_ms: float
    peak_memory_mb: float


def measure_method(method: Callable[[], Any], device: str) -> tuple[float, float]:
    """Return the median time of `method` in ms, and the process's peak GPU memory in MB while it runs."""
    if device == "cpu":
        return time_methods({"": method}, TIMING_SECONDS)[""]["median_ms"], 0
    for _ in range(3):  # A stream captures its graphs on its first frames.
        method()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    median_ms = time_methods({"": method}, TIMING_SECONDS, torch.cuda.synchronize)[""]["median_ms"]
    return median_ms, torch.cuda.max_memory_reserved() / 1e6  # Only reserved memory includes the graphs' pools.


def measure_round_trip(frame: np.ndarray, device: str) -> float:
    """Return the time in ms to upload `frame` from pinned memory and download it again."""
    host = torch.empty(frame.shape, dtype=torch.uint8, pin_memory=device != "cpu")
    remote = torch.empty_like(host, device=device)
    return measure_method(lambda: host.copy_(remote.copy_(host, non_blocking=True), non_blocking=True), device)[0]


def create_perturbed_network(config: NetworkConfig) -> PhysMamba:
    """Return a random network whose output layers are not zero. Speed does not depend on the weights' values."""
    torch.manual_seed(0)
    network = PhysMamba(config)
    for parameter in network.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.002)
    return network


def measure_restoration(
    clip: list[np.ndarray], large_frame: np.ndarray, device: str, is_video: bool, **settings: Any
) -> Measurement:
    """Compare a `Restorer` with `settings` on `device` with one on the CPU, and time it from host to host."""

    def create_method(restorer: Restorer) -> Callable[[np.ndarray], np.ndarray]:
        stream = restorer.stream()
        indices = count()
        return (lambda frame: stream.restore(frame, next(indices) / 30)) if is_video else restorer.restore

    restore = create_method(Restorer(device=device, **settings))
    restore_on_cpu = create_method(Restorer(device="cpu", **settings))
    agreement_db = min(compute_psnr(restore(frame), restore_on_cpu(frame)) for frame in clip)
    return Measurement(agreement_db, *measure_method(partial(restore, large_frame), device))


def measure_training_step(images: tuple[np.ndarray, np.ndarray], device: str) -> Measurement:
    """Compare the gradients of the training step's CUDA graph with the CPU's, as a signal-to-noise ratio."""
    recipe = load_recipe("euvp", ["loss.lpips=0"], [Path()])
    items = [TrainingPair(ImagePair("", Path(), Path()), 0, "train", images)]

    def start_module(accelerator: str) -> RestorationModule:
        module = RestorationModule(create_perturbed_network(recipe.build_network_config()), recipe, items)
        module.trainer = lightning.Trainer(accelerator=accelerator, devices=1, precision="32-true", barebones=True)
        module.to(accelerator).on_train_start()
        return module

    cpu_module = start_module("cpu")
    module = start_module(device)
    step = module._graph or module._compute_gradients
    ratios_db = []
    for start in 0, recipe.batch:  # The second batch checks that the graph rereads its input buffers.
        batch = collate_examples([module.dataset[start + index] for index in range(recipe.batch)])
        device_batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
        actual, expected = (
            torch.cat([gradient.flatten().cpu() for gradient in gradients if gradient is not None])
            for _, gradients in (step(device_batch), cpu_module._compute_gradients(batch))
        )
        ratios_db.append(float(20 * (expected.norm() / (actual - expected).norm()).log10()))
    return Measurement(min(ratios_db), *measure_method(partial(step, device_batch), device))


def print_row(name: str, measure: Callable[[], Measurement], round_trip_ms: float | None) -> bool:
    """Print one feature's row, and return whether it passed. Every fallback logs a warning, which fails the row."""
    warnings = BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logger = logging.getLogger("phys_mamba_ros")
    logger.addHandler(warnings)
    try:
        agreement_db, median_ms, peak_memory_mb = measure()
    except Exception as error:  # The other features must still run.
        logging.exception("%s failed", name)
        print(f"{name:30} FAILED: {format_error(error):.150}", flush=True)
        return False
    finally:
        logger.removeHandler(warnings)
    problems = [record.getMessage() for record in warnings.buffer]
    if not agreement_db >= MIN_AGREEMENT_DB:
        problems.append(f"expected at least {MIN_AGREEMENT_DB} dB")
    ratio = f"{median_ms / round_trip_ms:.1f}" if round_trip_ms else ""
    verdict = f"FAILED: {problems[0]:.150}" if problems else "ok"
    figures = f"{agreement_db:12.1f}{median_ms:9.2f}{1000 / median_ms:8.0f}{ratio:>14}{peak_memory_mb:8.0f}"
    print(f"{name:30}{figures}  {verdict}", flush=True)
    return not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_size, default="3840x2160", help="of the timed frame")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="cpu checks this script itself")
    parser.add_argument("--view", type=int, default=PRESETS["paper"].view, help="the input side of `paper`")
    options = parser.parse_args()
    start = time.monotonic()
    device = options.device
    pairs = list(seabed.render_clip(*AGREEMENT_SIZE, 3))
    clip = [degraded for degraded, _ in pairs]
    large_frame = cv2.resize(clip[0], options.size)
    round_trip_ms = measure_round_trip(large_frame, device)
    device_name = "cpu" if device == "cpu" else torch.cuda.get_device_name()
    print(f"{device_name}, {options.size[0]}x{options.size[1]}: a pinned round trip takes {round_trip_ms:.2f} ms")
    print(f"{'':30}{'vs CPU, dB':>12}{'ms':>9}{'per s':>8}{'x round trip':>14}{'MB':>8}")
    with tempfile.TemporaryDirectory() as directory:
        paper_path = Path(directory, "paper.safetensors")
        paper_config = replace(PRESETS["paper"], view=options.view, physics_view=options.view)
        checkpoint.save_checkpoint(create_perturbed_network(paper_config), paper_path)
        measure_clip = partial(measure_restoration, clip, large_frame, device)
        features = {
            "restore, denoise 0": partial(measure_clip, False, denoise=0),
            "restore": partial(measure_clip, False),
            "Stream": partial(measure_clip, True),
            "Stream, remove_snow": partial(measure_clip, True, remove_snow=True),
            "Stream, vivid, denoise 0": partial(measure_clip, True, look="vivid", denoise=0),
            "paper with its head, denoise 0": partial(
                measure_restoration, clip[:1], large_frame, device, False, weights=paper_path, denoise=0
            ),
        }
        results = [print_row(name, measure, round_trip_ms) for name, measure in features.items()]
    torch.backends.cudnn.allow_tf32 = False  # TF32 alone would exceed the gradients' tolerance.
    results.append(print_row("training step of euvp", partial(measure_training_step, pairs[0], device), None))
    print(f"{sum(results)} of {len(results)} passed in {time.monotonic() - start:.0f} s")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
