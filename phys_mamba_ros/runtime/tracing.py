"""Traces the PyTorch network to ONNX graphs, so that the network is defined only once."""

import io
import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from ..model.network import PhysMamba
from .graphs import SCAN_INPUT_NAMES, GraphStage, create_onnx_session
from .pytorch import run_torch_network

_OPSET = 17
_IR_VERSION = 8


def trace_to_onnx(
    module: nn.Module, inputs: dict[str, Tensor], outputs: list[str], weights: bool = True, **export_options: Any
) -> bytes:
    """Trace `module` to a serialised ONNX model. Unless `weights` is set, each parameter becomes an input.

    `export_options` are passed to `torch.onnx.export`.
    """
    traced = io.BytesIO()
    options: dict[str, Any] = {"input_names": list(inputs), "output_names": outputs, "opset_version": _OPSET}
    options |= {"export_params": weights, "do_constant_folding": weights} | export_options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The TorchScript exporter takes a second where the newer one takes ten.
        torch.onnx.export(module.eval(), tuple(inputs.values()), traced, dynamo=False, **options)  # type: ignore[arg-type]
    return traced.getvalue()


class _VectorizedSoftplus(torch.overrides.TorchFunctionMode):
    """ONNX Runtime's own Softplus is a scalar loop, which takes a sixth of the whole time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.softplus:
            return torch.maximum(args[0], (1 + args[0].clamp(max=20).exp()).log())
        return function(*args, **(kwargs or {}))


class _SplitNetwork(nn.Module):
    """The network with each scan's inputs as further outputs, and each scan's result as a further input."""

    def __init__(self, network: PhysMamba) -> None:
        super().__init__()
        self.network = network

    def compute_named_outputs(self, view: Tensor, look: Tensor, *scan_results: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}

        def record_scan(*inputs: Tensor) -> Tensor:
            index = len(outputs) // len(SCAN_INPUT_NAMES)
            outputs.update(zip((f"{name}{index}" for name in SCAN_INPUT_NAMES), inputs, strict=True))
            return scan_results[index] if scan_results else inputs[0]

        with _VectorizedSoftplus():
            network_outputs = run_torch_network(self.network, view, look, record_scan)
        return outputs | {name: value for name, value in network_outputs._asdict().items() if value is not None}

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return list(self.compute_named_outputs(*inputs).values())


def _infer_shapes(traced: bytes) -> Any:
    """Fold the constants of a serialised model, and infer the shape of every value."""
    with tempfile.TemporaryDirectory() as directory:
        folded = Path(directory, "folded.onnx")
        create_onnx_session(traced, optimized_model_path=folded)
        model = onnx.shape_inference.infer_shapes(onnx.load(folded))
    # The oldest ONNX Runtime that we support must be able to read it.
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", _OPSET))
    model.ir_version = _IR_VERSION
    return model


def _mark_weights_external(graph: Any, weights: dict[str, Tensor]) -> None:
    """Turn the inputs that are parameters into constants whose data comes with the session, under checkpoint names."""
    for node in graph.node:
        node.input[:] = [name.removeprefix("network.") for name in node.input]
    for name, value in weights.items():
        constant = graph.initializer.add(name=name, dims=value.shape, data_type=onnx.TensorProto.FLOAT)
        constant.data_location = onnx.TensorProto.EXTERNAL
        constant.external_data.add(key="location", value="checkpoint")


def _trace_refinement(head: nn.Module) -> GraphStage:
    """Trace the refinement head for any frame size."""
    inputs = {"raw": torch.zeros(1, 3, 8, 8), "corrected": torch.zeros(1, 3, 8, 8)}
    dynamic_axes = {name: {2: "height", 3: "width"} for name in inputs}
    model = onnx.load_from_string(trace_to_onnx(head, inputs, ["residual"], weights=False, dynamic_axes=dynamic_axes))
    model.ir_version = _IR_VERSION
    del model.graph.input[len(inputs) :]
    weights = head.state_dict(prefix="refinement.")
    for node in model.graph.node:
        node.input[:] = [f"refinement.{name}" if f"refinement.{name}" in weights else name for name in node.input]
    _mark_weights_external(model.graph, weights)
    return GraphStage(model.SerializeToString(), {name: list(value.shape) for name, value in weights.items()})


@torch.inference_mode(False)
def trace_stages(network: PhysMamba) -> list[GraphStage]:
    """Trace `network`, split at each selective scan so that the scans can run as Numba kernels."""
    module = _SplitNetwork(network)
    side = network.config.view
    scan_count = sum(network.config.blocks)
    weights = network.state_dict()
    inputs = {"view": torch.zeros(1, 3, side, side), "look": torch.zeros(1, dtype=torch.long)}
    outputs = module.compute_named_outputs(*inputs.values())
    scan_results = {f"y{index}": outputs[f"u{index}"].detach().clone() for index in range(scan_count)}
    model = _infer_shapes(trace_to_onnx(module, inputs | scan_results, list(outputs), weights=False))
    _mark_weights_external(model.graph, weights)

    # A value belongs to the first stage that can compute it; values that depend on no input are constants.
    stage_by_name = dict.fromkeys(inputs, 0) | {name: index + 1 for index, name in enumerate(scan_results)}
    stage_inputs = [{name for name in stage_by_name if stage_by_name[name] == stage} for stage in range(scan_count + 1)]
    external_inputs = set(stage_by_name)
    for node in model.graph.node:
        sources = {name: stage_by_name[name] for name in node.input if name in stage_by_name}
        if sources:
            stage = max(sources.values())
            stage_by_name |= dict.fromkeys(node.output, stage)
            stage_inputs[stage] |= {name for name in sources if sources[name] < stage}
    computed_names = set(outputs).union(*stage_inputs) - external_inputs
    extractor = onnx.utils.Extractor(model)
    stages = []
    for stage, input_names in enumerate(stage_inputs):
        output_names = [name for name in computed_names if stage_by_name.get(name, 0) == stage]
        part = extractor.extract_model(sorted(input_names), sorted(output_names))
        shapes = {constant.name: list(constant.dims) for constant in part.graph.initializer if constant.name in weights}
        stages.append(GraphStage(part.SerializeToString(), shapes))
    if network.refinement is not None:
        stages.append(_trace_refinement(network.refinement))
    return stages
