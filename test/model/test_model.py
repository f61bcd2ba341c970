import json
from dataclasses import replace

import pytest
import torch
from helpers.networks import OPTICS_OVERRIDES, TINY_CONFIG, make_perturbed_network
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.kernels import reference
from phys_mamba_ros.kernels.correction import Correction
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.block import Modulation
from phys_mamba_ros.model.config import PRESETS
from phys_mamba_ros.model.fusion import CSFM
from phys_mamba_ros.model.network import PhysMamba
from phys_mamba_training.recipes.schema import ABLATIONS

LOOK = torch.tensor([0])


def test_paper_preset_has_published_parameter_count():
    assert sum(p.numel() for p in PhysMamba(PRESETS["paper"]).parameters()) == pytest.approx(8.6e6, rel=0.05)


def test_untrained_network_predicts_identity():
    correction, water, *_ = PhysMamba(TINY_CONFIG)(torch.rand(1, 3, 32, 32), LOOK, reference.selective_scan)
    assert correction.shape == (1, 16, 16, 16) and not correction.any()
    assert water.transmission.min() > 0 and water.transmission.max() < 1 and water.ambient.shape == (1, 3, 1, 1)


def test_gates_are_bounded_by_alpha():
    _, gates = Modulation(TINY_CONFIG, 8, True)(1000 * torch.randn(64, 8))
    assert list(gates) == ["delta", "B", "C"]
    for gate in gates.values():
        assert (gate.min().item(), gate.max().item()) == pytest.approx((0.8, 1.2))


@pytest.mark.parametrize(("name", "position"), [("delta", 1), ("B", 3), ("C", 4)])
def test_gate_scales_only_its_scan_input(name, position):
    block = make_perturbed_network(TINY_CONFIG).stages[0][0]
    features = torch.randn(1, 8, 4, 4)
    scan_inputs = []
    for gates in ({}, {name: torch.tensor(1.2)}):
        block(features, gates, lambda *inputs: scan_inputs.append(inputs) or inputs[0])
    for index, (before, after) in enumerate(zip(*scan_inputs, strict=True)):
        torch.testing.assert_close(after, before * (1.2 if index == position else 1))


def test_blocks_are_causal_in_scan_direction():
    network = make_perturbed_network(TINY_CONFIG)
    for block, last in zip([*network.stages[0], *network.stages[1]], [(2, 3), (0, 0)] * 2, strict=True):
        features = torch.randn(1, block.norm.normalized_shape[0], 3, 4)
        changed = features.clone()
        changed[0, 0, last[0], last[1]] += 1
        is_changed = (
            block(changed, {}, reference.selective_scan) - block(features, {}, reference.selective_scan)
        ).abs().sum((0, 1)) > 1e-5
        assert is_changed.nonzero().tolist() == [list(last)]


def test_csfm_with_zero_weights_is_mean():
    csfm = CSFM(4)
    (low, high) = torch.randn(2, 1, 4, 3, 3)
    for parameter in csfm.parameters():
        torch.nn.init.zeros_(parameter)
    torch.testing.assert_close(csfm(low, high), (low + high) / 2)


@pytest.mark.parametrize("head", [{}, OPTICS_OVERRIDES])
@pytest.mark.parametrize("ablation", ABLATIONS)
def test_every_parameter_has_gradient_in_each_ablation(ablation, head):
    network = make_perturbed_network(replace(TINY_CONFIG, **ABLATIONS[ablation], **head))
    network.masking.head.bias.data.zero_()  # So that some cells are hidden.
    correction, water, _, scene = network(torch.rand(1, 3, 32, 32), LOOK, reference.selective_scan)
    (correction.square().sum() + scene.sum() + (sum(map(torch.sum, water)) if water else 0)).backward()
    assert [name for name, p in network.named_parameters() if p.grad is None or not p.grad.any()] == []


def test_optics_correction_inverts_reported_water():
    network = PhysMamba(replace(TINY_CONFIG, **OPTICS_OVERRIDES))
    view = 0.4 + 0.1 * torch.rand(1, 1, 32, 32).expand(1, 3, 32, 32)
    # Thick haze; no open water, tone curve, shoulder or white balance.
    network.optics.global_head.bias.data[[0, 1, 14, -2, -1]] = torch.tensor([2.0, -99, -99, -99, -99])
    network.optics.global_head.bias.data[11:14] = 4 * torch.tensor(-1 / 6).atanh()
    correction, (t, A), *_ = network(view, LOOK, reference.selective_scan)
    scene = torch.rand(1, 3, 16, 16)
    assert 0.1 < t.mean() < 0.5
    torch.testing.assert_close(
        Correction(correction).apply_to_pixels(scene * t + A * (1 - t)), scene, atol=0.02, rtol=0
    )


@pytest.mark.parametrize("seed", range(3))
def test_optics_correction_preserves_white(seed):
    view = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed)) * torch.rand(1, 3, 1, 1)
    correction = make_perturbed_network(replace(TINY_CONFIG, **OPTICS_OVERRIDES))(
        view, LOOK, reference.selective_scan
    ).correction
    assert Correction(correction).apply_to_pixels(torch.ones(1, 3, 1, 1)).min() > 0.999


def test_checkpoint_round_trip(tmp_path):
    network = make_perturbed_network(TINY_CONFIG)
    view = torch.rand(1, 3, 32, 32)
    checkpoint.save_checkpoint(network, tmp_path / "w.safetensors")
    loaded = checkpoint.load_network(tmp_path / "w.safetensors")
    assert loaded.config == TINY_CONFIG
    assert loaded.stages[0][0].A_log.equal(network.stages[0][0].A_log)
    torch.testing.assert_close(
        loaded(view, LOOK, reference.selective_scan)[0],
        network(view, LOOK, reference.selective_scan)[0],
        atol=0.01,
        rtol=0.01,
    )


def test_shipped_weights_are_under_5_mb():
    assert sum(path.stat().st_size for path in set(checkpoint.BUNDLED_CHECKPOINTS.values())) < 5e6


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"phys_mamba_format": "99"}, "needs a newer release"),
        ({"config": json.dumps({"state": 3})}, "disagree"),
        ({"config": "{"}, "disagree"),
        (None, "not a Phys-Mamba checkpoint"),
        ({}, "not finite"),
    ],
)
def test_invalid_checkpoint_raises_named_error(tmp_path, metadata, cause):
    with safe_open(checkpoint.get_bundled_checkpoint_path(), "pt") as file:
        metadata = None if metadata is None else file.metadata() | metadata
    tensors = load_file(checkpoint.get_bundled_checkpoint_path())
    tensors["context.bias"][0] = torch.nan if cause == "not finite" else 0
    save_file(tensors, tmp_path / "w.safetensors", metadata)
    with pytest.raises(PhysMambaError, match=cause):
        checkpoint.load_network(tmp_path / "w.safetensors")


def test_missing_and_truncated_checkpoints_raise_named_errors(tmp_path):
    with pytest.raises(PhysMambaError, match="no such file"):
        checkpoint.load_network(tmp_path / "w")
    (tmp_path / "w").write_bytes(checkpoint.get_bundled_checkpoint_path().read_bytes()[:-100])
    with pytest.raises(PhysMambaError, match="not a whole safetensors file"):
        checkpoint.load_network(tmp_path / "w")
