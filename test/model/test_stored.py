"""What users stored must open in every later release. The files in stored/ come from releases: never edit them."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.common import REPOSITORY_ROOT

from phys_mamba_ros import Restorer
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.config import NetworkConfig
from phys_mamba_training.recipes import schema

STORED_DIRECTORY = REPOSITORY_ROOT / "test/stored"


@pytest.mark.parametrize("version", range(1, checkpoint.CHECKPOINT_FORMAT_VERSION + 1))
def test_stored_checkpoint_reproduces_stored_output(version):
    rgb = (np.arange(24 * 32 * 3).reshape(24, 32, 3) * 7 % 97 + 60).astype(np.uint8)
    restored = Restorer(
        STORED_DIRECTORY / f"format_{version}.safetensors", "cpu", None if version == 4 else "vivid", backend="plain"
    ).restore(rgb)
    assert np.abs(restored.astype(int) - np.load(STORED_DIRECTORY / f"format_{version}.npy")).max() <= 1


def test_checkpoint_without_clear_defaults_to_first_look():
    assert Restorer(STORED_DIRECTORY / "format_3.safetensors", backend="plain").look == "natural"


def test_format_2_recipe_preserves_network_and_looks(tmp_path):
    recipe = schema.load_recipe(str(STORED_DIRECTORY / "format_2.yaml"), ["model.keep_grey=false"])
    assert (
        recipe.build_network_config() == NetworkConfig(masking=False)
        and recipe.get_small_augmentation().crop == 0.9
        and recipe.steps == 15000
    )
    schema.save_recipe(recipe, tmp_path / "again.yaml")
    assert schema.load_recipe(str(tmp_path / "again.yaml"), []) == recipe
    (tmp_path / "tune.yaml").write_text("format: 2\nweights: shipped\ndata: [{path: x}]")
    assert schema.load_recipe(str(tmp_path / "tune.yaml"), []).data[0].look == "natural"


def test_recipe_without_format_uses_current_format(tmp_path):
    (tmp_path / "mine.yaml").write_text("data: [{path: x}]")
    assert schema.load_recipe(str(tmp_path / "mine.yaml"), []).build_network_config() == NetworkConfig(
        looks=("natural",)
    )


def test_format_1_recipe_preserves_network(tmp_path):
    recipe = schema.load_recipe(str(STORED_DIRECTORY / "format_1.yaml"), [])
    assert (recipe.build_network_config().widths, recipe.build_network_config().levels, recipe.steps) == (
        (24, 48, 96, 160),
        False,
        14000,
    )
    schema.save_recipe(recipe, tmp_path / "again.yaml")
    assert schema.load_recipe(str(tmp_path / "again.yaml"), []) == recipe
    assert (
        schema.load_recipe(str(STORED_DIRECTORY / "format_1.yaml"), ["model.widths=[8,8,8,8]"])
        .build_network_config()
        .widths
        == (8,) * 4
    )
    assert schema.load_recipe(str(STORED_DIRECTORY / "format_1.yaml"), ["weights=shipped"]).model == {}


def test_format_3_paper_recipe_builds_no_refinement_head(tmp_path):
    recipe = schema.load_recipe(str(STORED_DIRECTORY / "format_3_paper.yaml"), [])
    current = schema.load_recipe("paper", [], ["x"]).build_network_config()
    assert current.refinement and recipe.build_network_config() == replace(current, refinement=())
    schema.save_recipe(recipe, tmp_path / "again.yaml")
    assert schema.load_recipe(str(tmp_path / "again.yaml"), []) == recipe
