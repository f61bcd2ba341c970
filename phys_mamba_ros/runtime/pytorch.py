"""The portable runtime: eager PyTorch, with one back end's kernels."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.arrays import Array
from ..kernels.backends import KernelBackend, ScanFunction
from ..kernels.denoising.stage import DenoisingState
from ..model.masking import compute_valid_mask
from ..model.network import PhysMamba
from ..utils import threads
from .base_runtime import NetworkOutputs, Runtime

# Message buffers are read-only, and frames are only ever read.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def run_torch_network(network: PhysMamba, view: Tensor, look: Tensor, scan: ScanFunction) -> NetworkOutputs:
    """Run `network` on a batch of one, and return its outputs without the batch axis."""
    correction, water, _, logits = network(view, look, scan)
    transmission = water.transmission[0].float() if water else None
    return NetworkOutputs(correction[0], transmission, None if logits is None else compute_valid_mask(logits[0]))


def as_tensor(array: Array) -> Tensor:
    """Convert `array` to a contiguous tensor, sharing its memory if possible."""
    if isinstance(array, Tensor):
        return array.contiguous()
    # An axis of length one may keep a negative stride, which PyTorch refuses, unless the array is reshaped.
    return torch.from_numpy(np.ascontiguousarray(array).reshape(-1).reshape(array.shape))


class TorchRuntime(Runtime):
    """Runs `network` without copying it, so training can use it for validation."""

    def __init__(self, network: PhysMamba, kernels: KernelBackend) -> None:
        threads.apply_torch_thread_count()
        self.network = network
        self.kernels = kernels
        self.config = network.config
        self.name = kernels.name
        self.device = network.looks.weight.device
        self._look_indices = torch.arange(len(self.config.looks), device=self.device).split(1)

    def to_device(self, array: Array) -> Tensor:
        return as_tensor(array).to(self.device)

    def to_host(self, *arrays: Array) -> list[NDArray[Any]]:
        return [array.cpu().numpy() for array in arrays]

    def downsample_frame(self, frame: Array) -> Tensor:
        return self.kernels.downsample_frame(frame, self.config.view)

    @torch.no_grad()
    def run_network(self, view: Array, look: int) -> NetworkOutputs:
        return run_torch_network(self.network, view[None], self._look_indices[look], self.kernels.selective_scan)

    @torch.no_grad()
    def run_refinement(self, raw: Array, corrected: Array) -> Tensor:
        assert self.network.refinement is not None
        return self.network.refinement(raw[None], corrected[None])[0]

    def apply_correction(self, frame: Array, grid: Array, out: NDArray[Any] | None = None, dtype: Any = None) -> Tensor:
        return self.kernels.apply_correction(frame, grid, dtype)

    def denoise_frame(
        self, frame: Array, grid: Array, amount: float, state: DenoisingState | None, valid_mask: Array | None = None
    ) -> tuple[Array, DenoisingState]:
        return self.kernels.denoise_frame(frame, grid, amount, state, valid_mask)

    def remove_marine_snow(self, frame: Array) -> Array:
        return self.kernels.remove_marine_snow(frame)
