"""The Numba kernels, for PyTorch tensors on the CPU."""

import torch
from torch import Tensor

from . import frame_numba, scan_numba
from .denoising import numba_kernels, stage


def _to_arrays(*tensors: Tensor) -> list[scan_numba.Floats]:
    return [tensor.detach().float().contiguous().numpy() for tensor in tensors]


def forward(*inputs: Tensor) -> Tensor:
    return torch.from_numpy(scan_numba.forward(*_to_arrays(*inputs))).to(inputs[0].dtype)


def backward(*inputs: Tensor) -> list[Tensor]:
    return [torch.from_numpy(gradient) for gradient in scan_numba.backward(*_to_arrays(*inputs))]


def downsample_frame(frame: Tensor, size: int) -> Tensor:
    return torch.from_numpy(frame_numba.downsample_frame(frame.numpy(), size))


def apply_correction(frame: Tensor, correction: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    out = frame.new_empty(frame.shape, dtype=dtype)
    frame_numba.apply_correction(frame.numpy(), _to_arrays(correction)[0], out.numpy())
    return out


def denoise_frame(
    frame: Tensor, grid: Tensor, amount: float, state: stage.DenoisingState | None, valid_mask: Tensor | None
) -> tuple[Tensor, stage.DenoisingState]:
    mask_array = None if valid_mask is None else valid_mask.numpy()
    denoised, state = stage.denoise_frame(numba_kernels, frame.numpy(), _to_arrays(grid)[0], amount, state, mask_array)
    return torch.from_numpy(denoised), state._replace(sharpening=torch.from_numpy(state.sharpening))


def remove_marine_snow(frame: Tensor) -> Tensor:
    return torch.from_numpy(stage.remove_marine_snow(numba_kernels, frame.numpy()))
