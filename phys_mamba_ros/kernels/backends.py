"""Back end selection for the kernels that take PyTorch tensors."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import PhysMambaError, format_error
from . import autograd, reference, scan_mamba
from .correction import COEFFICIENT_COUNT
from .denoising import reference as denoising_reference
from .denoising import stage

log = logging.getLogger(__name__)

ScanFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def _denoise_with_reference(*arguments: Any) -> tuple[Tensor, stage.DenoisingState]:
    return stage.denoise_frame(denoising_reference, *arguments)


def _remove_snow_with_reference(frame: Tensor) -> Tensor:
    return stage.remove_marine_snow(denoising_reference, frame)


@dataclass(frozen=True)
class KernelBackend:
    """One back end's kernels. `reference` defines each."""

    name: str
    selective_scan: ScanFunction
    downsample_frame: Callable[[Tensor, int], Tensor]
    apply_correction: Callable[..., Tensor]
    denoise_frame: Callable[..., tuple[Tensor, stage.DenoisingState]] = _denoise_with_reference
    remove_marine_snow: Callable[[Tensor], Tensor] = _remove_snow_with_reference


def _load_reference_backend(device: torch.device) -> KernelBackend:
    return KernelBackend("plain", reference.selective_scan, reference.downsample_frame, reference.apply_correction)


def _load_numba_backend(device: torch.device) -> KernelBackend:
    if device.type != "cpu":
        raise RuntimeError("it runs on the CPU only")
    from . import numba_tensors

    return KernelBackend(
        "numba",
        partial(autograd.run_differentiable_scan, numba_tensors),
        numba_tensors.downsample_frame,
        numba_tensors.apply_correction,
        numba_tensors.denoise_frame,
        numba_tensors.remove_marine_snow,
    )


def _load_triton_backend(device: torch.device) -> KernelBackend:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("it needs a CUDA device")
    from . import frame_triton, scan_triton

    return KernelBackend(
        "triton",
        partial(autograd.run_differentiable_scan, scan_triton),
        frame_triton.downsample_frame,
        frame_triton.apply_correction,
    )


def _load_mamba_ssm_backend(device: torch.device) -> KernelBackend:
    if device.type != "cuda":
        raise RuntimeError("it needs a CUDA device")
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    frame_kernels = _load_first_available(("triton",), device, gradients=False)
    return replace(
        frame_kernels, name="mamba_ssm", selective_scan=partial(scan_mamba.selective_scan, selective_scan_fn)
    )


BACKENDS = {
    "plain": _load_reference_backend,
    "numba": _load_numba_backend,
    "triton": _load_triton_backend,
    "mamba_ssm": _load_mamba_ssm_backend,
}
_PREFERRED_BACKENDS = {"cpu": ("numba",), "cuda": ("triton", "mamba_ssm")}
_VALIDATED_BACKENDS = ("triton", "mamba_ssm")  # Their results depend on the user's driver and compiler.


def validate_backend(kernels: KernelBackend, device: torch.device, gradients: bool = True) -> KernelBackend:
    """Return `kernels` if they match the reference on `device`, with their gradients if `gradients` is set.

    Raises:
        RuntimeError: A result differs from the reference. A compiler or driver may raise any other exception.
    """
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    inputs = rand(1, 35, 3), rand(1, 35, 3), -rand(3, 2), rand(1, 35, 2), rand(1, 35, 2)
    frame = (rand(3, 5, 3) * 255).byte()
    grid = (rand(COEFFICIENT_COUNT, 2, 2) - 0.5) / 4

    def run_kernels(backend: KernelBackend, target: torch.device) -> list[Tensor]:
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            leaves = [tensor.to(target).clone().requires_grad_(gradients) for tensor in inputs]
            y = backend.selective_scan(*leaves)
            input_gradients = torch.autograd.grad(y.square().sum(), leaves) if gradients else ()
        corrected = backend.apply_correction(frame.to(target), grid.to(target)) / 2000  # Tolerates one level.
        downsampled = backend.downsample_frame(frame.to(target), 2)
        return [tensor.cpu() for tensor in (y, *input_gradients, downsampled, corrected)]

    reference_results = run_kernels(_load_reference_backend(device), torch.device("cpu"))
    for actual, expected in zip(run_kernels(kernels, device), reference_results, strict=True):
        if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-3):
            error = (actual - expected).abs().max()
            raise RuntimeError(f"its output disagrees with the reference kernels by {error:.2g}")
    return kernels


def _load_backend(name: str, device: torch.device, gradients: bool) -> KernelBackend:
    kernels = BACKENDS[name](device)
    return validate_backend(kernels, device, gradients) if name in _VALIDATED_BACKENDS else kernels


def _load_first_available(names: tuple[str, ...], device: torch.device, gradients: bool) -> KernelBackend:
    for name in names:
        try:
            return _load_backend(name, device, gradients)
        except Exception as error:  # A compiler or driver can fail in any way.
            level = logging.INFO if isinstance(error, ModuleNotFoundError) else logging.WARNING
            log.log(level, "not using the %s back end: %s", name, format_error(error))
    return _load_reference_backend(device)


@cache
def _resolve_backend(device: torch.device, backend: str, gradients: bool) -> KernelBackend:
    if backend == "auto":
        return _load_first_available(_PREFERRED_BACKENDS.get(device.type, ()), device, gradients)
    if backend not in BACKENDS:
        raise PhysMambaError(f"backend {backend!r} is not one of auto, {', '.join(BACKENDS)}")
    try:
        return _load_backend(backend, device, gradients)
    except Exception as error:
        raise PhysMambaError(f"backend {backend!r} cannot run on {device}: {format_error(error)}") from error


def select_backend(device: torch.device | str, backend: str = "auto") -> KernelBackend:
    """Return the named `backend` or, for `auto`, the first that works on `device`.

    Inference needs no backward kernel, so that is compiled and checked only when the scan first needs gradients.

    Raises:
        PhysMambaError: `backend` is unknown, or cannot run on `device`.
    """
    device = torch.device(device)
    kernels = _resolve_backend(device, backend, False)

    def run_scan(*inputs: Tensor) -> Tensor:
        needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        return (_resolve_backend(device, backend, True) if needs_gradients else kernels).selective_scan(*inputs)

    return replace(kernels, selective_scan=run_scan) if kernels.name in _VALIDATED_BACKENDS else kernels
