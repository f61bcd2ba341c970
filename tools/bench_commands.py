"""Times commands and their inner steps beside a lower bound: the same work without this package's part.

usage: bench_commands.py PHOTO_DIRECTORY LABELLED_DATASET
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from phys_mamba_ros import Detector, Restorer
from phys_mamba_ros.datasets import labels
from phys_mamba_ros.detection.detector import load_yolo_model
from phys_mamba_ros.evaluation.benchmark import time_methods
from phys_mamba_ros.evaluation.metrics import image_quality
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.kernels import backends
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.utils.memory import configure_allocator
from phys_mamba_training.data import batches
from phys_mamba_training.data.paired_dataset import TrainingPair
from phys_mamba_training.recipes import schema
from phys_mamba_training.restoration.training_module import RestorationModule

TRANSCODE_SCRIPT = """
import sys, pathlib, PIL.Image
source, target = map(pathlib.Path, sys.argv[1:])
for path in source.iterdir() if source.is_dir() else [source]:
    PIL.Image.open(path).save(target / path.name, quality=95, subsampling=0)
"""
DETECT_TWICE_SCRIPT = """
import sys, cv2, phys_mamba_ros.detection.detector as d
model = d.load_yolo_model(None)
for image in map(cv2.imread, sys.argv[1:]):
    model.predict(image), model.predict(image)
"""


def time_command(*command: object) -> float:
    """Return the shorter wall time of two runs, in seconds."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        subprocess.run([str(part) for part in command], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return min(times)


def print_comparison(name: str, measured: float, lower_bound: float, unit: str = "s") -> None:
    print(f"{name:32}{measured:9.2f} {unit:3} bound {lower_bound:9.2f}  x{measured / lower_bound:.2f}", flush=True)


def compare_functions(name: str, measured: Callable[[], object], lower_bound: Callable[[], object]) -> None:
    times = time_methods({"ours": measured, "floor": lower_bound}, 0.5)
    print_comparison(name, times["ours"]["median_ms"], times["floor"]["median_ms"], "ms")


def benchmark_commands(photo_directory: Path, dataset: Path, output_directory: Path) -> None:
    time_script = partial(time_command, sys.executable, "-c")
    files = image_io.find_images(photo_directory)
    print_comparison("--help", time_command("phys-mamba", "--help"), time_script("import typer"))
    for name, source in (("one photo", files[0]), (f"{len(files)} photos", photo_directory)):
        print_comparison(
            name,
            time_command("phys-mamba", "restore", source, output_directory, "--force"),
            time_script(TRANSCODE_SCRIPT, source, output_directory),
        )
    images = [image.path for image in labels.read_labeled_split(dataset, "val")[0].images]
    measured = time_command("phys-mamba", "evaluate-detection", dataset, "--split", "val")
    print_comparison(f"evaluate-detection, {len(images)}", measured, time_script(DETECT_TWICE_SCRIPT, *images))


def benchmark_metrics(rgb: image_io.Pixels) -> None:
    detector = Detector()
    model = load_yolo_model(None)
    for size in ((320, 240), (1920, 1080)):
        raw = cv2.resize(rgb, size)
        restored = Restorer().restore(raw)
        blur = partial(cv2.GaussianBlur, raw.astype(np.float32), (11, 11), 1.5)
        comparisons: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
            "psnr": (partial(image_quality.compute_psnr, raw, restored), partial(cv2.PSNR, raw, restored)),
            "ssim": (partial(image_quality.compute_ssim, raw, restored), lambda blur=blur: [blur() for _ in range(4)]),  # type: ignore[misc]
            "uiqm": (partial(image_quality.compute_uiqm, raw), partial(cv2.Sobel, raw, cv2.CV_32F, 1, 0)),
            "uciqe": (partial(image_quality.compute_uciqe, raw), partial(cv2.cvtColor, raw, cv2.COLOR_RGB2Lab)),
            "detect": (partial(detector.detect, raw), partial(model.predict, raw)),
        }
        for name, (measured, lower_bound) in comparisons.items():
            compare_functions("{}, {}x{}".format(name, *size), measured, lower_bound)


def benchmark_training_step(rgb: image_io.Pixels) -> None:
    recipe = schema.load_recipe("lite", [], [Path(), Path()])
    pair = (cv2.resize(rgb, (400, 300)),) * 2
    items = [TrainingPair(None, 0, "train", pair, pair)]  # type: ignore[arg-type]
    training = RestorationModule(
        checkpoint.load_network(checkpoint.get_bundled_checkpoint_path("natural")).train(), recipe, items
    )
    optimizer = training.configure_optimizers()["optimizer"]
    scan = backends.select_backend(torch.device("cpu")).selective_scan

    def sample_batch() -> batches.TrainingExample:
        return batches.collate_examples([training.dataset[index] for index in range(recipe.batch)])

    def run_step() -> None:
        torch.stack([*training.compute_losses(sample_batch()).values()]).sum().backward()
        optimizer.step()

    sample = sample_batch().sample
    compare_functions(
        "training step", run_step, lambda: training.network(sample.view, sample.look, scan)[0].sum().backward()
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    configure_allocator()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_commands(Path(sys.argv[1]), Path(sys.argv[2]), Path(temporary_directory))
    first_image = image_io.read_rgb(image_io.find_images(Path(sys.argv[1]))[0])
    benchmark_metrics(first_image)
    benchmark_training_step(first_image)
