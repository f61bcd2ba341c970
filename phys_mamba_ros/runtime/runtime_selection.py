"""Runtime selection for a checkpoint, a device and a back end."""

import logging
from functools import partial

from ..model.checkpoint import Checkpoint
from ..utils.errors import PhysMambaError, format_error, is_torch_missing
from .base_runtime import Runtime

log = logging.getLogger(__name__)

_MAX_ONNX_PARAMETER_COUNT = 3_000_000  # A larger network is compute-bound, and PyTorch parallelises it.


def create_runtime(checkpoint: Checkpoint, device: str, backend: str) -> Runtime:
    """Create a runtime for `checkpoint`.

    Args:
        checkpoint: The configuration and weights.
        device: The result of `resolve_device`.
        backend: `auto` for the fastest runtime that works, or a kernel back end to run with eager FP32 PyTorch.

    Raises:
        PhysMambaError: `backend` cannot run on `device`, or the checkpoint's tensors do not match its configuration.
    """
    runtime = _create_runtime(checkpoint, device, backend)
    runtime.factory = partial(create_runtime, checkpoint, device, backend)
    return runtime


def _create_runtime(checkpoint: Checkpoint, device: str, backend: str) -> Runtime:
    is_small = sum(value.size for value in checkpoint.weights.values()) <= _MAX_ONNX_PARAMETER_COUNT
    if device == "cpu" and backend == "auto" and is_small:
        try:
            from .cpu import CpuRuntime

            return CpuRuntime(checkpoint)
        except Exception as error:  # The fallback is slower, but gives the same result.
            if isinstance(error, PhysMambaError) or is_torch_missing(error):
                raise
            log.warning("not using onnxruntime: %s", format_error(error))

    from ..kernels import backends
    from . import cuda, pytorch

    kernels = backends.select_backend(device, backend)
    network = checkpoint.build_network().to(device).requires_grad_(False)
    if device == "cpu":
        return pytorch.TorchRuntime(network, kernels)
    if backend == "auto":
        return cuda.select_cuda_runtime(network, kernels)
    return cuda.CudaRuntime(network, kernels, half=False, graph=False)
