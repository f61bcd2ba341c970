import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.networks import OPTICS_OVERRIDES, TINY_CONFIG, make_perturbed_network

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.kernels import backends
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.runtime import graphs
from phys_mamba_ros.runtime.cpu import CpuRuntime
from phys_mamba_ros.runtime.pytorch import TorchRuntime
from phys_mamba_training.recipes.schema import ABLATIONS


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "phys_mamba_ros"


def save_and_read_checkpoint(network, directory):
    checkpoint.save_checkpoint(network, directory / "w.safetensors")
    return checkpoint.read_checkpoint(directory / "w.safetensors")


def assert_agrees_with_pytorch(weights):
    side = weights.config.view
    look = len(weights.config.looks) - 1
    view = torch.rand(3, side, side, generator=torch.Generator().manual_seed(0))
    torch_outputs = TorchRuntime(weights.build_network(), backends.select_backend("cpu", "plain")).run_network(
        view, look
    )
    for actual, expected in zip(CpuRuntime(weights).run_network(view.numpy(), look), torch_outputs, strict=True):
        assert actual is expected is None or np.allclose(actual, expected, atol=1e-4, rtol=1e-3)


def test_bundled_graphs_are_current():
    expected = {
        graphs.get_graph_file_name(checkpoint.read_checkpoint(path).config)
        for path in checkpoint.list_packaged_checkpoints()
    }
    assert {path.name for path in graphs.BUNDLED_GRAPH_DIRECTORY.glob("*.zip")} == expected, "run tools/graphs.py"


@pytest.mark.parametrize("look", ["clear", "vivid"])
def test_bundled_graph_serves_fine_tuned_weights(look, tmp_path, cache):
    network = checkpoint.load_network(checkpoint.get_bundled_checkpoint_path(look))
    for parameter in network.parameters():
        parameter.data *= 0.97
    assert_agrees_with_pytorch(save_and_read_checkpoint(network, tmp_path))
    assert not cache.exists()


@pytest.mark.parametrize(
    "changes", [{}, ABLATIONS["no_physics"], {"blocks": (0, 0), "masking": False}, OPTICS_OVERRIDES]
)
def test_other_config_is_traced_once(changes, tmp_path, monkeypatch):
    weights = save_and_read_checkpoint(make_perturbed_network(replace(TINY_CONFIG, **changes)), tmp_path)
    assert_agrees_with_pytorch(weights)
    monkeypatch.delattr("phys_mamba_ros.runtime.tracing.trace_stages")
    assert_agrees_with_pytorch(weights)


def test_cache_is_pruned_and_corrupt_file_is_replaced(tmp_path, cache):
    weights = save_and_read_checkpoint(make_perturbed_network(TINY_CONFIG), tmp_path)
    CpuRuntime(weights)
    (cached_path,) = cache.iterdir()
    cached_path.write_bytes(cached_path.read_bytes()[:-40])
    for index in range(20):
        (cache / f"{index}.zip").touch()
    assert_agrees_with_pytorch(weights)
    assert cached_path.exists() and len(list(cache.iterdir())) == 8


def test_graph_file_name_depends_on_config_source_and_versions(tmp_path, monkeypatch):
    names = [
        graphs.get_graph_file_name(TINY_CONFIG),
        graphs.get_graph_file_name(replace(TINY_CONFIG, csfm=False)),
        graphs.get_graph_file_name(TINY_CONFIG, "2.5"),
    ]
    package = shutil.copytree(
        graphs._PACKAGE_DIRECTORY, tmp_path / "copy", ignore=shutil.ignore_patterns("weights", "*.nb?")
    )
    monkeypatch.setattr(graphs, "_PACKAGE_DIRECTORY", package)
    for source in ("model/block.py", "kernels/correction.py", "runtime/tracing.py"):
        (package / source).write_text("changed")
        names.append(graphs.get_graph_file_name(TINY_CONFIG))
    assert len(set(names)) == len(names)


def test_mismatched_tensors_raise_named_error(tmp_path):
    network = checkpoint.load_network(checkpoint.get_bundled_checkpoint_path())
    network.context.bias = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(PhysMambaError, match="tensors and configuration disagree"):
        Restorer(save_and_read_checkpoint(network, tmp_path).path, "cpu")
