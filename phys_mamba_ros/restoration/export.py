"""ONNX export of one look's network and post-processing."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..kernels import backends
from ..model.network import PhysMamba
from ..runtime.pytorch import TorchRuntime
from ..runtime.tracing import trace_to_onnx
from ..utils.errors import PhysMambaError
from .pipeline import Pipeline
from .postprocessing import MIN_SUBSAMPLE_SIZE, LowResInput


class _ExportModule(nn.Module):
    def __init__(self, network: PhysMamba, look: str, calibration: NDArray[np.float32] | None) -> None:
        super().__init__()
        runtime = TorchRuntime(network, backends.select_backend("cpu", "plain"))
        self.network = network
        self.pipeline = Pipeline(runtime, look, calibration=calibration)

    def forward(self, view: Tensor, pixels: Tensor | None = None) -> Tensor:
        low_res = LowResInput(view[0], None if pixels is None else pixels[0])
        return self.pipeline.compute_correction(low_res).correction.grid[None]


def to_onnx(network: PhysMamba, look: str, calibration: NDArray[np.float32] | None = None) -> bytes:
    """Export one look as a serialised ONNX model, with the selective scan unrolled.

    The input `view` is (1, 3, side, side), and the output `correction` is (1, 16, side / 2, side / 2). A look with a
    contrast stretch has a second input, `pixels`: a (1, 3, 64, 64) subsample of the frame.

    Args:
        network: The network, on the CPU.
        look: One of `network.config.looks`.
        calibration: The result of `Calibration.get_residual_matrix`, or None.

    Raises:
        PhysMambaError: `network` has a refinement head, without which its correction is incomplete.
    """
    if network.config.refinement:
        raise PhysMambaError(
            f"these weights have refinement={list(network.config.refinement)}, but the export holds only the "
            "correction grid; expected weights trained with model.refinement=[]"
        )
    module = _ExportModule(network, look, calibration)
    side = network.config.view
    inputs = {"view": torch.zeros(1, 3, side, side)}
    if module.pipeline.look in module.pipeline.runtime.config.stretched:
        inputs["pixels"] = torch.zeros(1, 3, MIN_SUBSAMPLE_SIZE, MIN_SUBSAMPLE_SIZE)
    return trace_to_onnx(module, inputs, ["correction"])
