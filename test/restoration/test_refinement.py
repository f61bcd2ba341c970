"""The refinement head, in each CPU runtime and in training."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.networks import TINY_CONFIG, make_perturbed_network

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.refinement import RefinementHead
from phys_mamba_ros.restoration import refinement
from phys_mamba_ros.restoration.export import to_onnx
from phys_mamba_training.data import samples
from phys_mamba_training.restoration.window_refinement import build_window_refiner

CONFIG = replace(TINY_CONFIG, refinement=(8, 8, 4))


def make_random_frame(shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("refinement") / "weights.safetensors"
    checkpoint.save_checkpoint(make_perturbed_network(CONFIG), path)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(path.parent))
        yield path


@pytest.fixture(scope="module")
def onnx_restorer(weights_path):
    restorer = Restorer(weights_path, "cpu", denoise=0)
    assert restorer.backend == "numba+onnxruntime"
    return restorer


def test_untrained_head_adds_nothing():
    assert not RefinementHead((8, 8))(*torch.rand(2, 1, 3, 5, 6)).any()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 7, 3), (37, 50, 3), (20, 21)])
def test_onnx_runtime_matches_pytorch(onnx_restorer, weights_path, shape, dtype):
    frame = make_random_frame(shape, dtype)
    actual = onnx_restorer.restore(frame, np.empty_like(frame))
    expected = Restorer(weights_path, "cpu", backend="plain", denoise=0).restore(frame)
    assert (actual.shape, actual.dtype) == (shape, dtype)
    assert np.abs(actual.astype(int) - expected).max() <= 2 * np.iinfo(dtype).max / 255


@pytest.mark.parametrize("band_height", [1, 6, 15])
def test_bands_leave_no_seams(onnx_restorer, monkeypatch, band_height):
    frame = make_random_frame((45, 20, 3), np.uint16)
    expected = onnx_restorer.restore(frame)
    monkeypatch.setattr(refinement, "_BAND_PIXEL_COUNT", 20 * band_height)
    assert np.abs(onnx_restorer.restore(frame).astype(int) - expected).max() <= 1


def test_strength_scales_residual(onnx_restorer):
    raw = make_random_frame((16, 16, 3), np.uint16)
    corrected = np.full_like(raw, 30000)
    half, full = (
        refinement.refine_frame(onnx_restorer.pipeline.runtime, raw, corrected, strength) - 30000.0
        for strength in (0.5, 1)
    )
    assert np.abs(full).mean() > 500 and np.abs(2 * half - full).max() <= 2


def test_grey_frame_stays_grey(onnx_restorer):
    restored = onnx_restorer.restore(make_random_frame((20, 20, 1)).repeat(3, 2))
    assert np.ptp(restored, axis=2).max() == 0


def test_masked_pixels_are_unchanged(weights_path):
    frame = make_random_frame((32, 32, 3))
    mask = np.full((32, 32), 255, np.uint8)
    mask[:8] = 0
    assert np.array_equal(Restorer(weights_path, "cpu", mask=mask).restore(frame)[:8], frame[:8])


def test_cached_graphs_need_no_pytorch(onnx_restorer, weights_path):
    code = (
        "import sys, numpy, phys_mamba_ros\n"
        "phys_mamba_ros.Restorer(sys.argv[1], 'cpu', denoise=0).restore(numpy.zeros((9, 9, 3), 'uint8'))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, weights_path], check=True)


def test_training_pixels_match_restored_frame(onnx_restorer, weights_path):
    network = checkpoint.load_network(weights_path)
    frame = make_random_frame((32, 32, 3)) // 4 + 96
    batch = torch.utils.data.default_collate(
        [samples.make_sample(frame, frame, 0, 32, 1, 32, np.random.default_rng(0))]
    )
    grid = torch.from_numpy(onnx_restorer.estimate(frame).correction.grid)[None]
    corrected = samples.correct_sample_pixels(grid, batch).clamp(0, 1)
    refined = build_window_refiner(network.refinement, 32)(corrected, batch).detach().clamp(0, 1)
    assert (refined - corrected).abs().mean() > 2 / 255
    assert np.abs(255 * refined[0].permute(1, 2, 0).numpy() - onnx_restorer.restore(frame)).max() < 1.5


def test_training_refines_each_window_separately():
    head = make_perturbed_network(CONFIG).refinement
    frame = make_random_frame((64, 64, 3))
    rng = np.random.default_rng(0)
    batch = torch.utils.data.default_collate([samples.make_sample(frame, frame, 0, 32, 2, 16, rng) for _ in range(2)])
    corrected = torch.rand(2, 3, 32, 32)
    window = np.s_[1:, :, :16, 16:]
    expected = corrected[window] + head(batch.pixels[window], corrected[window])
    torch.testing.assert_close(build_window_refiner(head, 16)(corrected, batch)[window], expected)
    with pytest.raises(PhysMambaError, match="tile is 4; expected at least 16"):
        build_window_refiner(head, 4)


def test_export_rejects_refinement_head():
    with pytest.raises(PhysMambaError, match=r"refinement=\[8, 8, 4\]"):
        to_onnx(make_perturbed_network(CONFIG), "natural")
