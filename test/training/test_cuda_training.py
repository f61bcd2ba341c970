"""Training on a GPU."""

import pytest
import torch

from phys_mamba_ros import Restorer
from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.evaluation.metrics.image_quality import compute_psnr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def test_training_in_cuda_graph_learns(cli, tmp_path, pair_directory):
    settings = "steps=60", "warmup=5", "reuse=2", "loss.lpips=0", "precision=32-true", "workers=2"
    done = cli("train", "euvp", "--data", pair_directory, "--output", tmp_path, "accelerator=cuda", *settings)
    assert done.returncode == 0 and "not using" not in done.stderr, done.stderr
    raw, reference = pairs.read_pair(pairs.find_pairs(pair_directory)[0][0])
    restored = Restorer(tmp_path / "best.safetensors", "cuda", denoise=0).restore(raw)
    assert compute_psnr(restored, reference) > compute_psnr(raw, reference) + 3


def test_paper_preset_trains_in_mixed_precision_and_resumes(cli, tmp_path, pair_directory):
    settings = "steps=3", "batch=2", "loss.lpips=0", "accelerator=cuda", "workers=0"
    arguments = "train", "paper", "--data", pair_directory, "--output", tmp_path, *settings
    stopped = cli(*arguments, "minutes=1e-9")
    assert "stopping at step 1 after" in stopped.stderr, stopped.stderr
    resumed = cli(*arguments)
    assert resumed.returncode == 0 and "resuming from step 1" in resumed.stderr, resumed.stderr
    assert "step 3: validation" in resumed.stderr and "not using" not in resumed.stderr
