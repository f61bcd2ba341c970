import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from helpers.common import compute_mean_abs_error

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.model.physics import WaterParameters
from phys_mamba_training.data import batches
from phys_mamba_training.data.simulated_dataset import SimulatedDataset
from phys_mamba_training.recipes import schema
from phys_mamba_training.restoration import losses
from phys_mamba_training.simulation import overlays, scene_generation
from phys_mamba_training.simulation.camera_model import CameraModel, to_linear, to_uint8_image
from phys_mamba_training.simulation.simulator import render_sample, simulate_underwater_image
from phys_mamba_training.simulation.water_optics import OPEN_WATER_RANGE, WATER_TYPES, Lamp, WaterModel, propagate_light

BLUE = WaterModel(
    optical_depth=0.5, absorption=(0.8, 0.1, 0.0), daylight=(0.4, 0.9, 1.0), ambient_light=(0.05, 0.2, 0.3)
)
AIR = WaterModel(optical_depth=0, absorption=(0, 0, 0), daylight=(1, 1, 1), ambient_light=(0, 0, 0))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_propagate_light_matches_image_formation_model(rng):
    light = propagate_light(np.full((3, 1, 3), 0.5, np.float32), np.float32([[0, 2, OPEN_WATER_RANGE]]), BLUE, rng)
    daylight = np.array(BLUE.daylight)
    ambient_light = np.multiply(BLUE.ambient_light, BLUE.daylight)
    assert np.allclose(light.transmission[:, 0, 1], np.exp([-2.6, -1.2, -1.0]))
    assert np.allclose(light.radiance[:, 0, 0], 0.5 * daylight) and np.allclose(light.radiance[:, 0, 2], ambient_light)
    assert light.radiance[2, 0, 1] == pytest.approx(0.5 * np.exp(-1) + 0.3 * (1 - np.exp(-1)))


def test_lamp_falls_off_with_angle_and_range(rng):
    lit = WaterModel(**vars(AIR) | {"lamp": Lamp(light_fraction=1)})
    near, far = (
        propagate_light(np.ones((3, 9, 9), "f4"), np.full((9, 9), r, "f4"), lit, rng).radiance[1] for r in (1, 2)
    )
    assert near[4, 4] > 5 * near[0, 0] and np.allclose(near, 4 * far)


@pytest.mark.parametrize(("water_type", "clearest"), [("blue", 2), ("green", 1)])
def test_water_type_sets_least_absorbed_channel(rng, water_type, clearest):
    assert {np.argmin(WaterModel.sample_random(rng, water_type).absorption) for _ in range(50)} == {clearest}


def test_ideal_camera_in_air_is_identity(clip, rng):
    clear = clip[0][1]
    camera = CameraModel(exposure=np.maximum(clear[..., 1], clear.max(2) * 0.5 ** (1 / 2.2)).mean() / 255)
    assert (
        compute_mean_abs_error(
            simulate_underwater_image(clear, np.ones(clear.shape[:2], "f4"), AIR, camera, rng), clear
        )
        < 1
    )


def test_spectral_overlap_clips_weak_red(rng):
    deep = WaterModel(**vars(BLUE) | {"daylight": (0.05, 1, 1)})
    grey = np.full((8, 8, 3), 128, np.uint8)
    ranges = np.ones((8, 8), "f4")
    assert simulate_underwater_image(grey, ranges, deep, CameraModel(), rng)[..., 0].min() > 10
    assert not simulate_underwater_image(grey, ranges, deep, CameraModel(spectral_overlap=0.25), rng)[..., 0].any()


def test_port_rim_darkens_image_and_target_alike(clip, rng):
    reflectance = to_linear(clip[0][1])
    ranges = np.ones((180, 320), "f4")
    sample = render_sample(reflectance, ranges, BLUE, CameraModel(port=(1.1, 0.2, 1, 0, 0)), rng)
    for planes in (sample.image, sample.target):
        assert planes[:, :8, :8].max() < 0.05 and planes[:, 80:100, 150:170].mean() > 0.3
    assert render_sample(reflectance, ranges, BLUE, CameraModel(), rng).target[:, :8, :8].mean() > 0.2


def test_silt_cloud_lowers_transmission_and_keeps_image_formation_model():
    reflectance = np.full((3, 32, 32), 0.5, "f4")
    ranges = np.ones((32, 32), "f4")
    clear = propagate_light(reflectance, ranges, BLUE, np.random.default_rng(0))
    silty = propagate_light(reflectance, ranges, replace(BLUE, silt=1), np.random.default_rng(0))
    cloud_transmission = silty.transmission / clear.transmission
    assert cloud_transmission.max() < 1 and cloud_transmission.std() > 0.05
    expected_signal = cloud_transmission * (clear.radiance - clear.ambient_light)
    assert np.allclose(silty.radiance - silty.ambient_light, expected_signal, atol=1e-6)


def test_target_matches_near_scene_and_has_blue_open_water(clip, rng):
    clear = clip[0][1]
    ranges = np.where(np.arange(180)[:, None] < 60, OPEN_WATER_RANGE, np.full((180, 320), 0.2)).astype("f4")
    target = to_uint8_image(render_sample(to_linear(clear), ranges, BLUE, CameraModel(), rng).target).astype(float)
    assert compute_mean_abs_error(target[60:] * clear[60:].mean() / target[60:].mean(), clear[60:]) < 2
    red, green, blue = target[:60].mean((0, 1))
    assert red < green < blue and target[:60].std((0, 1)).max() < 1


def test_random_samples_are_finite_and_in_range(clip, rng):
    library = scene_generation.TextureLibrary(photos=[clip[0][1]])
    for _ in range(200):
        reflectance, ranges = scene_generation.generate_scene(library, 32, rng)
        sample = render_sample(reflectance, ranges, WaterModel.sample_random(rng), CameraModel.sample_random(rng), rng)
        assert ranges.min() > 0 and all(part.dtype == "f4" and 0 <= part.min() <= part.max() <= 1 for part in sample)


def test_valid_mask_excludes_overlays(rng):
    view = np.full((3, 64, 64), 0.5, np.float32)
    for _ in range(50):
        drawn, valid_mask = overlays.draw_random_overlays(view, rng)
        assert valid_mask.any() and (cv2.resize(np.abs(drawn - view).max(0), (32, 32)) * valid_mask).max() < 0.02


def test_consistency_pair_samples_same_pixels(underwater_frame, rng):
    pair = batches.make_consistency_pair(
        underwater_frame, 0, 64, schema.load_recipe("lite", ["twins.cropped=1"], ["x"]), rng
    )
    pixels = underwater_frame[(pair.full_view.rows * 180).long()][:, (pair.full_view.columns * 320).long()]
    assert np.allclose(pair.partial_view.pixels.permute(1, 2, 0) * 255, pixels, atol=1e-3)
    assert not torch.equal(pair.full_view.view, pair.partial_view.view)


def test_water_loss_is_zero_only_for_true_parameters():
    truth = WaterParameters(torch.rand(2, 3, 8, 8), torch.rand(2, 3, 8, 8))
    assert losses.compute_water_loss(truth, truth) == 0
    assert all(
        losses.compute_water_loss(truth._replace(**{name: torch.ones(2, 3, 8, 8)}), truth) > 0.1
        for name in WaterParameters._fields
    )


def test_clear_recipe_trains_on_every_data_use_deterministically(cli, tmp_path, pair_directory):
    shutil.copytree(pair_directory / "reference", tmp_path / "rgbd/RGB")
    for path in image_io.find_images(pair_directory / "input"):
        depth = image_io.Photo(image_io.read_rgb(path), is_grayscale=True)
        image_io.write_photo(tmp_path / "rgbd/Depth" / path.name, depth)
    directories = [pair_directory, pair_directory / "reference", pair_directory / "reference", tmp_path / "rgbd"]
    data = [word for directory in directories for word in ("--data", directory)]
    settings = "steps=30", "validate_every=15", "batch=4", "warmup=0", "model.widths=[8,8,16,16]", "twins.share=0.25"
    uses = [f"data.{index}.use={use}" for index, use in enumerate(("seabed", "photos", "photos", "rgbd"))]
    overrides = [*uses, "reuse=1", "simulation.textures=10"]
    done = cli("train", "clear", *data, *settings, *overrides, "--output", tmp_path / "run")
    assert done.returncode == 0 and done.stderr.count("validation psnr") == 2, done.stderr
    trained = Restorer(tmp_path / "run/best.safetensors", backend="plain")
    assert trained.looks == ("clear",) and trained.pipeline.runtime.network.optics.global_head.weight.any()
    first, second = (
        SimulatedDataset(schema.load_recipe("clear", overrides, directories), "train", 0, 64)[7] for _ in range(2)
    )
    assert torch.equal(first.sample.view, second.sample.view) and torch.equal(first.sample.target, second.sample.target)
    with pytest.raises(PhysMambaError, match="use: photos"):
        schema.load_recipe("clear", uses[:1], directories[:1])


def test_synthesize_is_seeded_and_follows_depth_maps(cli, tmp_path):
    stripes = np.tile(np.uint8([20, 220]).repeat(10)[:, None, None], (2, 60, 3))
    image_io.write_photo(tmp_path / "clear/a.png", image_io.Photo(stripes))
    ramp = np.linspace(500, 9000, 30).astype(np.uint16)[None, :, None].repeat(20, 0).repeat(3, 2)
    image_io.write_photo(tmp_path / "depth/a.png", image_io.Photo(ramp, is_grayscale=True))
    options = "--depth", tmp_path / "depth", "--water", "blue", "--lamp", 0, "--variants", 2
    for name in ("one", "two"):
        assert cli("synthesize", tmp_path / "clear", tmp_path / name, *options).returncode == 0
    one, two = ([pairs.read_pair(pair)[0] for pair in pairs.find_pairs(tmp_path / name)[0]] for name in ("one", "two"))
    assert np.array_equal(one, two) and compute_mean_abs_error(*one) > 1
    assert all(image[:, :5, 1].std() > image[:, -5:, 1].std() for image in one)
    assert "not empty" in cli("synthesize", tmp_path / "clear", tmp_path / "one").stderr
    assert cli("synthesize", tmp_path / "clear", tmp_path / "three").stdout.endswith("1 pairs\n")
    assert ", ".join(WATER_TYPES) in cli("synthesize", tmp_path / "clear", tmp_path / "four", "--water", "x").stderr
