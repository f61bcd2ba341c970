"""The CUDA path. The parts of it that a CPU can run are tested there too."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from helpers.networks import TINY_CONFIG, make_perturbed_network
from helpers.noisy_clips import add_noise, add_snow, build_gain_grid, render_panning_clip
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.cli import installation_checks as doctor
from phys_mamba_ros.evaluation.metrics.image_quality import compute_psnr
from phys_mamba_ros.kernels import backends
from phys_mamba_ros.kernels.denoising import numba_kernels, stage
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.restoration.pipeline import Pipeline
from phys_mamba_ros.runtime import cuda, devices
from phys_mamba_ros.runtime.pytorch import TorchRuntime

DEVICE = devices.resolve_device("auto")
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="no CUDA device")


def create_cuda_runtime(look, device="cpu", half=False, runtime_class=cuda.CudaRuntime):
    network = checkpoint.load_network(checkpoint.get_bundled_checkpoint_path(look)).to(device)
    return runtime_class(network, backends.select_backend(device, "plain"), half, graph=False)


@pytest.mark.parametrize("look", ["clear", "natural", "vivid"])
def test_half_precision_is_within_50_db(clip, look):
    half = create_cuda_runtime(look, half=True)
    reference_runtime = create_cuda_runtime(look)
    cuda.validate_runtime(half, reference_runtime)
    for rgb in (*clip[0], clip[0][0] // 4):
        assert (
            compute_psnr(Pipeline(half, look).restore_frame(rgb), Pipeline(reference_runtime, look).restore_frame(rgb))
            > 50
        )


@pytest.mark.parametrize("error", [0.1, np.nan])
def test_validate_runtime_rejects_mismatched_output(error):
    mismatched = create_cuda_runtime("natural")
    mismatched.network.global_head.bias.data += error
    with pytest.raises(RuntimeError, match="disagrees"):
        cuda.validate_runtime(mismatched, create_cuda_runtime("natural"))


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 2_000_000, 3), (2161, 3839, 3)])
def test_chunked_upload_round_trip_preserves_frame(shape):
    frame = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    runtime = create_cuda_runtime("clear", DEVICE)
    assert np.array_equal(*runtime.to_host(runtime.to_device(frame)), frame)


@pytest.mark.parametrize("look", ["clear", "vivid"])
@pytest.mark.parametrize("mask", [None, np.eye(4)])
def test_frame_takes_one_upload_two_graphs_one_download_and_one_sync(underwater_frame, look, mask, monkeypatch):
    """PyTorch's meta device holds no values, so anything else that made the host wait for one would raise."""
    counts = Counter()
    operations = []
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It does not know that device.

    class CountingRuntime(cuda.CudaRuntime):
        def to_host(self, *arrays):
            counts.update(waits=1, downloads=sum(array.numel() > 1 for array in arrays))
            return [np.ones(array.shape, np.uint8) for array in arrays]

        def compile_function(self, function):
            def replay_graph(*arguments):
                before = len(operations)
                result = function(*arguments)
                del operations[before:]
                counts.update(graphs=1)
                assert all(isinstance(x, torch.Tensor | float | None) for x in tree_flatten((arguments, result))[0])
                return result

            return replay_graph

        def apply_correction(self, frame, grid, out=None, dtype=None):  # These two are one Triton kernel each.
            return torch.empty_like(frame, dtype=dtype)

        def downsample_frame(self, frame):
            return torch.empty(3, 64, 64, device="meta")

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            device_types = {
                x.device.type for x in tree_flatten((args, result))[0] if isinstance(x, torch.Tensor) and x.ndim
            }
            counts.update(uploads=int(len(device_types) > 1))
            operations.extend([operation] * ("meta" in device_types and not operation.is_view))
            return result

    restorer = Restorer(device="cpu", mask=mask)
    restorer.pipeline = Pipeline(create_cuda_runtime(look, "meta", runtime_class=CountingRuntime), look)
    stream = restorer.stream()
    stream.restore(underwater_frame, 0)
    counts.clear()
    with OperationRecorder():
        stream.restore(underwater_frame, 0.03)
    assert counts == {"uploads": 1, "graphs": 2, "downloads": 1, "waits": 1} and len(operations) < 12


@pytest.fixture
def unusable_gpu(monkeypatch):
    """PyTorch claims a GPU where there is none, so that the first real call to CUDA fails."""
    if torch.cuda.is_available():
        pytest.skip("there is a GPU here")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_auto_device_falls_back_to_cpu_with_warning(restorer, underwater_frame, unusable_gpu, caplog):
    assert np.array_equal(Restorer(device="auto").restore(underwater_frame), restorer.restore(underwater_frame))
    assert "using the CPU, since CUDA cannot run a kernel" in caplog.text
    with pytest.raises(PhysMambaError, match="'cuda:0' cannot run a kernel"):
        Restorer(device="cuda:0")


def test_doctor_reports_unusable_gpu(unusable_gpu):
    device = next(result for result in doctor.run_checks() if result.subject == "device")
    assert device.level == "problem" and "cannot run a kernel on it" in device.message and "PyTorch build" in device.fix


@needs_cuda
@pytest.mark.parametrize("size", [(1, 1), (1279, 721), (3840, 2160)])
def test_gpu_matches_cpu(restorer, underwater_frame, size):
    gpu_restorer = Restorer(device="cuda")
    rgb = cv2.resize(underwater_frame, size)
    assert gpu_restorer.backend.endswith("+fp16+graph")
    for look in Restorer().looks:
        gpu_restorer.look = look
        assert compute_psnr(gpu_restorer.restore(rgb), Restorer(device="cpu", look=look).restore(rgb)) > 50
    on_gpu = gpu_restorer.restore(torch.from_numpy(rgb).cuda())
    assert on_gpu.is_cuda and np.array_equal(on_gpu.cpu(), gpu_restorer.restore(rgb))


@needs_cuda
def test_gpu_results_are_not_overwritten_by_other_frames(clip):
    gpu_restorer = Restorer(device="cuda")
    frames = [murky for murky, _ in clip]
    expected = [gpu_restorer.restore(frame).copy() for frame in frames]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(gpu_restorer.restore, frames)), expected)


@needs_cuda
def test_gpu_stream_matches_cpu_stream(restorer, clip):
    streams = Restorer(device="cuda").stream(), restorer.stream()
    for index, (murky, _) in enumerate(clip):
        assert compute_psnr(*(stream.restore(murky, index / 30) for stream in streams)) > 48


@needs_cuda
@pytest.mark.parametrize("size", [(1, 1), (101, 157), (1080, 1920)])
def test_denoising_in_cuda_graph_matches_numba(size, caplog):
    runtime = Restorer(device="cuda").pipeline.runtime
    denoise_in_graph = runtime.compile_function(runtime.denoise_frame)
    grid = build_gain_grid(np.linspace(1, 5, 16).reshape(4, 4))
    for dtype in np.uint8, np.uint16:
        cuda_state = cpu_state = None
        for frame, amount in zip(add_noise(render_panning_clip(4, size), 3, dtype), (1.0, 1.0, 1.0, 0.5), strict=True):
            actual, cuda_state = denoise_in_graph(runtime.to_device(frame), runtime.to_device(grid), amount, cuda_state)
            expected, cpu_state = stage.denoise_frame(numba_kernels, frame, grid, amount, cpu_state)
            assert np.percentile(np.abs(runtime.to_host(actual)[0] / 257 - expected / 257), 99.5) < 0.1
    assert "not using a CUDA graph" not in caplog.text


@needs_cuda
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_cuda_stream_with_snow_removal_matches_cpu(dtype):
    streams = [Restorer(device=device, remove_snow=True).stream() for device in ("cuda", "cpu")]
    for index, frame in enumerate(add_noise(add_snow(render_panning_clip(4), 20), 3, dtype)):
        actual, expected = (stream.restore(frame, index / 30) for stream in streams)
        assert actual.dtype == dtype
        assert np.sqrt(np.mean(np.square(np.float32(actual) - expected))) < np.iinfo(dtype).max * 10 ** (-48 / 20)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_refinement_head_in_half_precision_is_within_48_db(underwater_frame, device):
    network = make_perturbed_network(replace(TINY_CONFIG, refinement=(8, 8)))
    expected_pipeline = Pipeline(TorchRuntime(deepcopy(network), backends.select_backend("cpu", "plain")), "natural")
    kernels = backends.select_backend(device, "auto" if device == "cuda" else "plain")
    pipeline = Pipeline(cuda.CudaRuntime(network.to(device), kernels, half=True, graph=device == "cuda"), "natural")
    for frame in underwater_frame[:45, :63], underwater_frame[:45, :63] * np.uint16(257):
        actual = pipeline.restore_frame(frame)
        assert actual.dtype == frame.dtype
        error = np.float32(actual) - expected_pipeline.restore_frame(frame)
        assert np.sqrt(np.mean(np.square(error))) < np.iinfo(frame.dtype).max * 10 ** (-48 / 20)
