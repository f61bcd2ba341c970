import cv2
import numpy as np
import onnx
import pytest
import torch

from phys_mamba_ros import Restorer
from phys_mamba_ros.kernels import reference
from phys_mamba_ros.restoration.postprocessing import subsample_pixels
from phys_mamba_ros.runtime.graphs import create_onnx_session


@pytest.mark.parametrize("look", ["clear", "vivid"])
def test_exported_onnx_is_standard_and_matches_restorer(cli, underwater_frame, tmp_path, look):
    path = tmp_path / "lite.onnx"
    assert cli("export", path, "--look", look).returncode == 0
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert not {"If", "Loop", "Scan"} & {node.op_type for node in model.graph.node}
    color_frame = cv2.resize(underwater_frame, (320, 192))
    restorer = Restorer(look=look, device="cpu", denoise=0)  # The export does not include the denoiser.
    for rgb in (color_frame, color_frame[..., [1, 1, 1]]):
        frame = torch.from_numpy(rgb)
        inputs = {"view": reference.downsample_frame(frame, 64)[None].numpy()}
        inputs |= {"pixels": subsample_pixels(rgb)[None]} if look == "vivid" else {}
        (correction,) = create_onnx_session(path.read_bytes()).run(["correction"], inputs)
        corrected = reference.apply_correction(frame, torch.from_numpy(correction[0])).numpy()
        assert np.abs(corrected - restorer.restore(rgb).astype(int)).max() <= 1


def test_export_does_not_overwrite_or_write_on_error(cli, tmp_path):
    weights = tmp_path / "mine.safetensors"
    weights.write_text("original")
    assert cli("export", weights).returncode == 1 and weights.read_text() == "original"
    assert "look 'x'" in cli("export", tmp_path / "a.onnx", "--look", "x").stderr and not (tmp_path / "a.onnx").exists()
