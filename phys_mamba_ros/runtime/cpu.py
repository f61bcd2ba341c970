"""The CPU runtime, which needs no PyTorch: ONNX Runtime for the network, and Numba for the kernels."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels import frame_numba, scan_numba
from ..kernels.arrays import Array, is_tensor
from ..kernels.denoising import numba_kernels
from ..kernels.denoising import stage as denoising
from ..kernels.denoising.stage import DenoisingState
from ..model.checkpoint import Checkpoint
from . import graph_cache, graphs
from .base_runtime import NetworkOutputs, Runtime


class _ThreadBuffers(threading.local):
    """One thread's arrays for every input and output of the stages. A stage reads what earlier ones wrote."""

    def __init__(self, sessions: list[Any]) -> None:
        self.values: dict[str, NDArray[Any]] = {}
        self.bindings = [session.io_binding() for session in sessions]
        for session, binding in zip(sessions, self.bindings, strict=True):
            for tensor in session.get_inputs():
                self._bind_tensor(tensor, binding.bind_input)
            for tensor in session.get_outputs():
                self._bind_tensor(tensor, binding.bind_output)
        self.scan_arguments = [
            [self.values[f"{name}{index}"] for name in (*graphs.SCAN_INPUT_NAMES, "y")]
            for index in range(len(sessions) - 1)
        ]

    def _bind_tensor(self, tensor: Any, bind: Any) -> None:
        dtype = np.int64 if "int64" in tensor.type else np.float32
        buffer = self.values.setdefault(tensor.name, np.zeros(tensor.shape, dtype))
        bind(tensor.name, "cpu", 0, dtype, buffer.shape, buffer.ctypes.data)


class CpuRuntime(Runtime):
    """The network is several hundred tiny operations, which PyTorch takes longer to dispatch than to compute."""

    name = "numba+onnxruntime"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = checkpoint.config
        self._sessions = [
            graphs.create_onnx_session(stage.model, {name: checkpoint.weights[name] for name in stage.weights})
            for stage in graph_cache.load_stages(checkpoint)
        ]
        self._refinement_session = self._sessions.pop() if self.config.refinement else None
        self._buffers = _ThreadBuffers(self._sessions)

    def to_device(self, array: Array) -> NDArray[Any]:
        return np.ascontiguousarray(array.cpu().numpy() if is_tensor(array) else array)

    def to_host(self, *arrays: Array) -> list[NDArray[Any]]:
        return list(arrays)

    def downsample_frame(self, frame: Array) -> NDArray[Any]:
        return frame_numba.downsample_frame(frame, self.config.view)

    def run_network(self, view: Array, look: int) -> NetworkOutputs:
        values = self._buffers.values
        values["view"][0] = view
        values["look"][0] = look
        for index, (session, binding) in enumerate(zip(self._sessions, self._buffers.bindings, strict=True)):
            if index > 0:
                scan_numba.scan_single_threaded(*self._buffers.scan_arguments[index - 1])
            session.run_with_iobinding(binding)
        return NetworkOutputs._make(values[name].copy() if name in values else None for name in NetworkOutputs._fields)

    def run_refinement(self, raw: Array, corrected: Array) -> NDArray[Any]:
        assert self._refinement_session is not None
        return self._refinement_session.run(None, {"raw": raw[None], "corrected": corrected[None]})[0][0]

    def apply_correction(
        self, frame: Array, grid: Array, out: NDArray[Any] | None = None, dtype: Any = None
    ) -> NDArray[Any]:
        return frame_numba.apply_correction(frame, grid, out, dtype)

    def denoise_frame(
        self, frame: Array, grid: Array, amount: float, state: DenoisingState | None, valid_mask: Array | None = None
    ) -> tuple[Array, DenoisingState]:
        return denoising.denoise_frame(numba_kernels, frame, grid, amount, state, valid_mask)

    def remove_marine_snow(self, frame: Array) -> Array:
        return denoising.remove_marine_snow(numba_kernels, frame)
