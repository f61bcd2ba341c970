import ast
import os
import re
import subprocess
import sys
import tarfile
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from helpers.common import REPOSITORY_ROOT
from helpers.kernel_inputs import CPU, assert_scans_close, make_random_frame, make_scan_inputs, run_with_gradients
from torch.overrides import TorchFunctionMode

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.kernels import backends, reference, scan_mamba
from phys_mamba_ros.kernels.correction import COEFFICIENT_COUNT


@pytest.fixture(params=list(backends.BACKENDS))
def backend(request):
    cuda = torch.cuda.is_available()
    if request.param in ("triton", "mamba_ssm"):
        pytest.importorskip(request.param)
    if request.param == "mamba_ssm" and not cuda:
        pytest.skip("mamba-ssm's kernel needs a CUDA device")
    device = torch.device("cuda") if cuda and request.param != "numba" else CPU
    return backends.select_backend(device, request.param), device


@pytest.fixture
def empty_backend_cache(monkeypatch):
    """Replace the back end cache with an empty one for this test."""
    monkeypatch.setattr(backends, "_resolve_backend", cache(backends._resolve_backend.__wrapped__))


def test_reference_scan_matches_recurrence():
    u, delta, A, B, C = make_scan_inputs(2, 13, 3, 4)
    h = torch.zeros(2, 3, 4, dtype=torch.float64)
    expected = []
    for t in range(13):
        h = (delta[:, t, :, None] * A).exp() * h + (delta * u)[:, t, :, None] * B[:, t, None]
        expected.append((h * C[:, t, None]).sum(-1))
    torch.testing.assert_close(reference.selective_scan(u, delta, A, B, C), torch.stack(expected, 1))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 37, 3, 3), (1, 67, 5, 2), (1, 9, 70, 8), (3, 257, 97, 16)])
def test_scan_and_gradients_match_float64(backend, shape):
    kernels, device = backend
    if kernels.name == "triton" and device == CPU and shape[2] > 10:
        shape = (1, 3, 5, 16)  # The interpreter is slow; this still spans two programs.
    inputs = make_scan_inputs(*shape)
    actual = run_with_gradients(kernels.selective_scan, [tensor.float().to(device) for tensor in inputs])
    assert_scans_close(actual, run_with_gradients(reference.selective_scan, inputs), 1e-4)


def test_scan_accepts_half_precision(backend):
    kernels, device = backend
    u, delta, A, B, C = make_scan_inputs(1, 9, 3, 2)
    y = kernels.selective_scan(
        *(t.half().to(device) for t in (u, delta)), A.float().to(device), *(t.half().to(device) for t in (B, C))
    )
    assert y.dtype == torch.half
    torch.testing.assert_close(y.cpu().double(), reference.selective_scan(u, delta, A, B, C), atol=0.02, rtol=0.02)


@pytest.fixture(scope="module")
def upstream_reference(request):
    """`selective_scan_ref`, out of mamba-ssm's source release: importing the package needs its CUDA build."""
    cache_directory = request.config.cache.mkdir("mamba-ssm")
    if not list(cache_directory.glob("*.tar.gz")):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "-d", cache_directory]
        flags = {"MAMBA_FORCE_BUILD": "TRUE", "MAMBA_SKIP_CUDA_BUILD": "TRUE"}
        if subprocess.run([*command, "mamba-ssm==2.3.2.post1"], env=os.environ | flags, capture_output=True).returncode:
            pytest.skip("mamba-ssm's source could not be downloaded")
    with tarfile.open(next(cache_directory.glob("*.tar.gz"))) as archive:
        name = next(name for name in archive.getnames() if name.endswith("ops/selective_scan_interface.py"))
        module = ast.parse(archive.extractfile(name).read())
    module.body = [node for node in module.body if getattr(node, "name", "") == "selective_scan_ref"]
    scope = vars(pytest.importorskip("einops")) | {"torch": torch, "F": torch.nn.functional}
    exec(compile(module, name, "exec"), scope)
    return scope["selective_scan_ref"]


def test_reference_scan_matches_mamba_ssm(upstream_reference):
    inputs = make_scan_inputs(2, 33, 6, 4)
    actual = run_with_gradients(
        partial(scan_mamba.selective_scan, upstream_reference), [tensor.float() for tensor in inputs]
    )
    assert_scans_close(actual, run_with_gradients(reference.selective_scan, inputs), 1e-4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
@pytest.mark.parametrize(
    ("size", "grid"), [((1, 1), (4, 4)), ((2, 301), (32, 32)), ((9, 7), (3, 1)), ((721, 1279), (32, 32))]
)
def test_apply_correction_matches_float64(backend, dtype, size, grid):
    kernels, device = backend
    if kernels.name == "triton" and device == CPU and size[0] > 100:
        size = (5, 40)
    frame = make_random_frame(*size, dtype)
    correction = 0.2 * torch.randn(COEFFICIENT_COUNT, *grid, generator=torch.Generator().manual_seed(1))
    actual = kernels.apply_correction(frame.to(device), correction.to(device)).cpu()
    error = (actual.int() - reference.apply_correction(frame, correction.double()).int()).abs()
    assert actual.dtype == dtype
    assert error.max() <= 1 and error.float().mean() < 0.1
    assert kernels.apply_correction(frame.to(device), 0 * correction.to(device)).cpu().int().equal(frame.int())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
@pytest.mark.parametrize("size", [(1, 1), (3, 50), (61, 5), (100, 133), (2, 700)])
def test_downsample_frame_matches_reference(backend, dtype, size):
    kernels, device = backend
    frame = make_random_frame(*size, dtype)
    torch.testing.assert_close(
        kernels.downsample_frame(frame.to(device), 4).cpu(), reference.downsample_frame(frame, 4)
    )


@pytest.mark.parametrize("band", [1, 40, 100, 10_000])
def test_reference_correction_has_no_band_seams(monkeypatch, band):
    monkeypatch.setattr(reference, "_BAND_PIXEL_COUNT", band)
    frame = make_random_frame(23, 20, torch.uint16)
    correction = 0.2 * torch.randn(COEFFICIENT_COUNT, 4, 3, generator=torch.Generator().manual_seed(1)).double()
    expected = reference.correct_images(frame.double().permute(2, 0, 1)[None] / 65535, correction[None])[0].permute(
        1, 2, 0
    )
    assert (reference.apply_correction(frame, correction).double() - 65535 * expected.clamp(0, 1)).abs().max() < 0.501


def test_reference_correction_allocates_no_more_than_frame():
    sizes = []

    class AllocationRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.untyped_storage().nbytes())
            return result

    frame = torch.zeros(2160, 3840, 3, dtype=torch.uint8)
    correction = torch.zeros(COEFFICIENT_COUNT, 32, 32)
    with AllocationRecorder():
        reference.apply_correction(frame, correction)
    assert max(sizes) == frame.nbytes


def test_validate_backend_rejects_mismatched_output():
    mismatched = replace(
        backends.select_backend(CPU, "plain"), selective_scan=lambda *inputs: 1.01 * reference.selective_scan(*inputs)
    )
    with pytest.raises(RuntimeError, match="disagrees"):
        backends.validate_backend(mismatched, CPU)


def test_auto_backend_falls_back_with_warning(monkeypatch, empty_backend_cache, caplog):
    monkeypatch.setitem(backends.BACKENDS, "numba", lambda device: 1 / 0)
    assert backends.select_backend(CPU).name == "plain"
    assert "not using the numba back end: division by zero" in caplog.text


@pytest.mark.parametrize(("name", "cause"), [("fast", "not one of"), ("mamba_ssm", "needs a CUDA device")])
def test_named_backend_does_not_fall_back(name, cause):
    with pytest.raises(PhysMambaError, match=cause):
        backends.select_backend(CPU, name)


def test_triton_kernels_compile_for_sm87_and_sm90_during_warm_up():
    pytest.importorskip("triton")
    process = subprocess.run(
        [sys.executable, REPOSITORY_ROOT / "tools/compile_triton.py"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert re.findall(r"sm_(\d+): [1-9]", process.stdout) == ["87", "90"]


def test_inference_does_not_need_backward_kernel(monkeypatch, empty_backend_cache, caplog):
    pytest.importorskip("triton")
    monkeypatch.setattr("phys_mamba_ros.kernels.scan_triton.backward", lambda *inputs: 1 / 0)
    device = torch.device("cuda") if torch.cuda.is_available() else CPU
    monkeypatch.setitem(backends._PREFERRED_BACKENDS, device.type, ("triton",))
    inputs = [tensor.float().to(device) for tensor in make_scan_inputs(1, 5, 3, 2)]
    kernels = backends.select_backend(device)
    torch.testing.assert_close(kernels.selective_scan(*inputs), reference.selective_scan(*inputs))
    assert kernels.name == "triton" and not caplog.text
    assert_scans_close(
        run_with_gradients(kernels.selective_scan, inputs), run_with_gradients(reference.selective_scan, inputs), 1e-6
    )
    assert "not using the triton back end: division by zero" in caplog.text
    with pytest.raises(PhysMambaError, match="division by zero"):
        run_with_gradients(backends.select_backend(device, "triton").selective_scan, inputs)


def test_numba_does_not_compile_after_warm_up():
    script = """
import numpy as np, torch
from phys_mamba_ros import Restorer
from phys_mamba_ros.kernels import frame_numba, scan_numba
from phys_mamba_ros.kernels.denoising import motion_numba, planes_numba, snow_numba, spatial_numba, temporal_numba
from phys_mamba_ros.streaming.warm_up import warm_up_pipeline
from phys_mamba_ros.restoration.stereo import StereoRig

def get_signatures(modules=(frame_numba, scan_numba)):
    found = {name: value for module in modules for name, value in vars(module).items()}
    return {name: list(kernel.signatures) for name, kernel in found.items() if hasattr(kernel, "signatures")}

restorer = Restorer(device="cpu")
warm_up_pipeline(restorer, wait=True)  # As the node and the live command do.
warm = get_signatures()
denoising_modules = motion_numba, planes_numba, snow_numba, spatial_numba, temporal_numba
warm_denoising = get_signatures(denoising_modules)
for restorer.remove_snow in (True, False):
    stream = restorer.stream()
    for index in range(3):
        stream.restore(np.random.default_rng(index).integers(100, 104, (180, 320, 3), np.uint8), index / 30)
assert get_signatures(denoising_modules) == warm_denoising
for restorer.look in restorer.looks:
    for dtype in (np.uint8, np.uint16):
        rgb = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (24, 32, 3), dtype)
        unaligned_and_read_only = np.frombuffer(b" " + rgb.tobytes(), dtype, offset=1).reshape(rgb.shape)
        grey = np.broadcast_to(rgb[..., :1], rgb.shape)
        layouts = rgb[..., ::-1], rgb[:, :20], rgb[:1, :1], np.asfortranarray(rgb), torch.from_numpy(rgb)
        for frame in (rgb, unaligned_and_read_only, grey, *layouts):
            restorer.stream().restore(frame, 0)
            StereoRig(restorer, 1).cameras[0].restore(frame, 0)
assert len(warm["_downsample_rows"]) == 2 and get_signatures() == warm, get_signatures()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]


def test_simd_kernel_compiles_for_neon(tmp_path):
    """Only `_correct_row` has explicit SIMD code. Its unoptimised IR goes to LLVM's AArch64 back end."""
    script = """
import re, llvmlite.binding as llvm, numpy as np
from phys_mamba_ros.kernels import frame_numba
for dtype in ("u1", "u2"):
    frame_numba.apply_correction(np.zeros((2, 2, 3), dtype), np.zeros((16, 2, 2), "f"))
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("cortex-a72")
for text in frame_numba._correct_row.inspect_llvm().values():
    print(machine.emit_assembly(llvm.parse_assembly(re.sub("(?m)^target .*", "", text))), "END")
"""
    generic = {
        "NUMBA_OPT": "0",
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    process = subprocess.run([sys.executable, "-c", script], env=os.environ | generic, capture_output=True, text=True)
    if "No available targets" in process.stderr:
        pytest.skip("this llvmlite has no AArch64 back end")
    assert len(listings := process.stdout.split("END")[:-1]) == 2, process.stderr[-3000:]
    assert all(re.search(r"(fmla|fmul)\s+v\d+\.4s", listing) for listing in listings)
