"""The CUDA runtime. A frame takes one upload, two CUDA graphs, one correction kernel and one download."""

import gc
import logging
import threading
from collections.abc import Callable
from copy import deepcopy
from typing import Any, cast

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ..kernels import reference
from ..kernels.arrays import Array
from ..kernels.backends import KernelBackend
from ..model.network import PhysMamba
from ..utils.errors import format_error
from .base_runtime import FunctionT, NetworkOutputs
from .pytorch import TorchRuntime, as_tensor

log = logging.getLogger(__name__)

_UPLOAD_CHUNK_BYTES = 4 << 20
_MAX_RMS_ERROR = 10 ** (-50 / 20)  # 50 dB PSNR.
_MAX_GRAPH_COUNT = 8  # For each compiled function.
_CAPTURE_LOCK = threading.Lock()  # PyTorch allows one capture at a time in a process.


class CudaRuntime(TorchRuntime):
    """With `half`, convolutions and matrix products are FP16. Statistics, norms and the scan's state stay FP32."""

    def __init__(self, network: PhysMamba, kernels: KernelBackend, half: bool, graph: bool) -> None:
        super().__init__(deepcopy(network) if half else network, kernels)
        self._uses_fp16 = half
        self._uses_graph = graph
        if half:
            self.name += "+fp16"
        if graph:
            self.name += "+graph"
        for layer in self.network.modules():
            if half and isinstance(layer, nn.Conv2d | nn.Linear):
                layer.half()

    def to_device(self, array: Array) -> Tensor:
        """Upload through pinned memory in chunks, so that staging one chunk overlaps the previous transfer."""
        source = as_tensor(array)
        if source.is_cuda:
            return source.to(self.device)
        staging = torch.empty(source.shape, dtype=source.dtype, pin_memory=self.device.type == "cuda")
        target = torch.empty(source.shape, dtype=source.dtype, device=self.device)
        chunk_count = 1 + source.nbytes // _UPLOAD_CHUNK_BYTES
        chunks = (tensor.chunk(chunk_count) for tensor in (source, staging, target))
        for source_chunk, staging_chunk, target_chunk in zip(*chunks, strict=True):
            staging_chunk.copy_(source_chunk)
            target_chunk.copy_(staging_chunk, non_blocking=True)
        return target

    def to_host(self, *arrays: Array) -> list[NDArray[Any]]:
        """Each result is a pinned buffer, which PyTorch reuses once it is dropped."""
        copies = [array.to("cpu", non_blocking=True) for array in arrays]
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return [copy.numpy() for copy in copies]

    def run_network(self, view: Array, look: int) -> NetworkOutputs:
        if not self._uses_fp16:
            return super().run_network(view, look)
        with torch.autocast(self.device.type, torch.float16, cache_enabled=False):
            return super().run_network(view, look)

    def run_refinement(self, raw: Array, corrected: Array) -> Tensor:
        with torch.autocast(self.device.type, torch.float16, enabled=self._uses_fp16, cache_enabled=False):
            return super().run_refinement(raw, corrected)

    def compile_function(self, function: FunctionT) -> FunctionT:
        return cast(FunctionT, CudaGraphRunner(function, self.device)) if self._uses_graph else function


class _CapturedGraph:
    """A CUDA graph of `function` for one argument structure. It reads and writes static buffers."""

    def __init__(self, function: Callable[..., Any], leaves: list[Any], tree_spec: Any, device: torch.device) -> None:
        self.inputs = [torch.full((), x, device=device) if isinstance(x, float) else x for x in leaves]
        self.inputs = tree_map_only(Tensor, torch.clone, self.inputs)
        arguments = tree_unflatten(self.inputs, tree_spec)
        self.graph = torch.cuda.CUDAGraph()
        self.replay_finished = torch.cuda.Event()
        capture_stream = torch.cuda.Stream()
        capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(capture_stream):
            for _ in range(3):  # Compiling and choosing algorithms cannot be captured.
                function(*arguments)
            with torch.cuda.graph(self.graph, stream=capture_stream, capture_error_mode="thread_local"):
                self.outputs = function(*arguments)
        torch.cuda.current_stream().wait_stream(capture_stream)

    def replay_graph(self, leaves: list[Any]) -> Any:
        self.replay_finished.wait()  # The GPU waits, not the host, in case the last caller had another stream.
        for buffer, value in zip(self.inputs, leaves, strict=True):
            if isinstance(value, float):
                buffer.fill_(value)
            elif value is not None:
                buffer.copy_(value)
        self.graph.replay()
        outputs = tree_map_only(Tensor, torch.clone, self.outputs)
        self.replay_finished.record()
        return outputs


class CudaGraphRunner:
    """Replays a pure function as one CUDA graph, in place of several hundred launches. Calls are serialised."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._replay_lock = threading.Lock()
        self._graphs: dict[tuple[Any, ...], _CapturedGraph | None] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, tree_spec = tree_flatten(arguments)
        key = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else type(leaf) for leaf in leaves)
        with self._replay_lock, torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            if key not in self._graphs and len(self._graphs) < _MAX_GRAPH_COUNT:
                self._graphs[key] = self._capture_graph(leaves, tree_spec)
            # Photos of many sizes would each need a graph of their own, which costs more than it saves.
            graph = self._graphs.get(key)
            return graph.replay_graph(leaves) if graph else self._function(*arguments)

    def _capture_graph(self, leaves: list[Any], tree_spec: Any) -> _CapturedGraph | None:
        with _CAPTURE_LOCK:
            gc.collect()  # Destroying an old graph in the middle of a capture would invalidate it.
            try:
                return _CapturedGraph(self._function, leaves, tree_spec, self._device)
            except RuntimeError as error:  # The fallback is slower, but gives the same result.
                log.warning("not using a CUDA graph: %s", format_error(error))
                return None


def validate_runtime(runtime: TorchRuntime, reference_runtime: TorchRuntime) -> TorchRuntime:
    """Return `runtime` if its output on green water matches `reference_runtime`; raise RuntimeError otherwise."""
    patterns = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    water_color = torch.tensor([[[0.05]], [[0.4]], [[0.3]]])
    views = 0.3 * F.interpolate(patterns, reference_runtime.config.view, mode="bilinear") + water_color
    run_compiled = runtime.compile_function(lambda view: runtime.run_network(view, 0))
    for view in views.to(reference_runtime.device):  # The second input checks that a graph rereads its input buffer.
        actual, expected = (
            reference.correct_images(view[None], outputs.correction[None])
            for outputs in (run_compiled(view), reference_runtime.run_network(view, 0))
        )
        rms_error = (actual - expected).square().mean().sqrt()
        if not rms_error < _MAX_RMS_ERROR:
            raise RuntimeError(
                f"its output disagrees with eager FP32 by {rms_error:.2g} RMS; expected below {_MAX_RMS_ERROR:.2g}"
            )
    return runtime


def select_cuda_runtime(network: PhysMamba, kernels: KernelBackend) -> TorchRuntime:
    """Return the first runtime that validates on this GPU: an FP16 graph, an FP32 graph, or eager FP32."""
    reference_runtime = CudaRuntime(network, kernels, half=False, graph=False)
    for half in (True, False):
        try:
            return validate_runtime(CudaRuntime(network, kernels, half, graph=True), reference_runtime)
        except Exception as error:  # The fallback is slower, but gives the same result.
            log.warning("not using a CUDA graph in %s: %s", "FP16" if half else "FP32", format_error(error))
    return reference_runtime
