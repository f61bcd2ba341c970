"""The shipped looks, in simulated water with a known ground truth."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from helpers.common import compute_mean_abs_error
from helpers.video_files import write_test_video

from phys_mamba_ros import Restorer
from phys_mamba_ros.evaluation.metrics.image_quality import compute_psnr
from phys_mamba_ros.kernels import reference
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.masking import compute_valid_mask
from phys_mamba_training.simulation.camera_model import CameraModel
from phys_mamba_training.simulation.simulator import simulate_underwater_image
from phys_mamba_training.simulation.water_optics import WaterModel

LOOKS = "clear", "natural", "vivid"
WATERS = {
    "silty": WaterModel(1.2, (0.1, 0, 0.1), (0.9, 1, 0.9), (0.25, 0.25, 0.25)),
    "blue": WaterModel(0.6, (0.7, 0.1, 0), (0.3, 0.9, 1), (0.08, 0.2, 0.3)),
    "green": WaterModel(0.9, (0.4, 0, 0.4), (0.3, 1, 0.4), (0.17, 0.25, 0.17)),
    "yellow": WaterModel(0.9, (0.05, 0, 0.8), (0.9, 1, 0.2), (0.24, 0.25, 0.12)),
}


def simulate_water(water, clear, ranges=1.0):
    ranges = np.broadcast_to(np.float32(ranges), clear.shape[:2])
    return simulate_underwater_image(
        clear, ranges, water, CameraModel(exposure=clear.mean() / 255), np.random.default_rng(0)
    )


def test_default_look_is_clear(restorer):
    assert (restorer.look, restorer.looks) == ("clear", LOOKS)


@pytest.mark.parametrize("water_type", WATERS)
def test_clear_improves_psnr_in_each_water_type(restorer, clip, water_type):
    clear = clip[0][1]
    murky = simulate_water(WATERS[water_type], clear)
    assert compute_psnr(restorer.restore(murky), clear) > compute_psnr(murky, clear) + 2


def test_transmission_follows_range(restorer, clip):
    ranges = np.linspace(2, 0.4, 180)[:, None]
    green = restorer.estimate(simulate_water(WATERS["green"], clip[0][1], ranges)).transmission[1]
    assert np.abs(green - cv2.resize(np.exp(-0.9 * ranges), (32, 32))).mean() < 0.15
    assert green[:8].mean() < green[-8:].mean() / 2


@pytest.mark.parametrize("look", LOOKS)
def test_clarity_decreases_with_optical_depth(clip, look):
    restorer = Restorer(look=look)
    clarity = [
        restorer.estimate(simulate_water(WATERS["silty"], clip[0][1], r)).clarity for r in (0.05, 0.4, 0.8, 1.4, 2.2)
    ]
    assert clarity == sorted(clarity, reverse=True) and clarity[0] > 0.7 and clarity[-1] < 0.2


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("radius", [4, 40])
def test_red_object_keeps_its_hue(underwater_frame, look, radius):
    frame = cv2.circle(underwater_frame, (160, 70), radius, (170, 90, 70), -1)
    red, green, blue = Restorer(look=look).restore(frame)[70, 160].astype(int)
    assert red - max(green, blue) > 60


@pytest.mark.parametrize("look", LOOKS)
def test_overlay_segmenter_masks_only_letterbox(underwater_frame, look):
    underwater_frame[:20] = underwater_frame[-20:] = 0
    network = checkpoint.load_network(checkpoint.get_bundled_checkpoint_path(look))
    view = reference.downsample_frame(torch.from_numpy(underwater_frame), 64)
    valid_mask = compute_valid_mask(network.masking(view[None]))[0, 0]
    assert not valid_mask[:3].any() and not valid_mask[-3:].any() and valid_mask[5:-5].min() == 1


def test_letterbox_does_not_affect_estimate(restorer, underwater_frame):
    letterboxed = underwater_frame.copy()
    letterboxed[:20] = letterboxed[-20:] = 0
    assert compute_mean_abs_error(restorer.restore(letterboxed)[45:135], restorer.restore(underwater_frame)[45:135]) < 7


def test_clear_preserves_black_borders_and_clipped_highlights(restorer, underwater_frame):
    underwater_frame[:20] = 0
    underwater_frame[80:100, 150:170] = 255
    restored = restorer.restore(underwater_frame)
    assert restored[:19].max() < 8 and restored[82:98, 152:168].min() > 250


def test_open_water_stays_blue_and_smooth(restorer):
    water = np.linspace((20, 150, 200), (5, 90, 150), 240)[:, None] + np.random.default_rng(0).normal(
        0, 1.5, (240, 320, 1)
    )
    restored = restorer.restore(water.clip(0).astype(np.uint8))
    red, green, blue = restored.mean((0, 1))
    assert red + 40 < green < blue and restored.std(1).mean() < 4


def test_evaluation_report_plots_clarity(cli, clip, tmp_path):
    write_test_video(tmp_path / "dive.mp4", [murky for murky, _ in clip[:4]])
    assert "Clarity" in cli("evaluate", tmp_path / "dive.mp4", "--report", tmp_path / "dive.html").stdout
    assert "<figcaption>Clarity" in (tmp_path / "dive.html").read_text()


def test_clarity_decreases_in_silt_cloud(restorer, clip):
    frames = (simulate_water(replace(WATERS["green"], optical_depth=0.3, silt=silt), clip[0][1]) for silt in (0, 1, 4))
    clear_water, thin_cloud, thick_cloud = (restorer.estimate(frame).clarity for frame in frames)
    assert clear_water > thin_cloud > thick_cloud
    assert thick_cloud < clear_water / 2


@pytest.mark.parametrize("water_type", ["green", "yellow", "silty"])
def test_green_laser_dot_stays_green(restorer, clip, water_type):
    frame = simulate_water(WATERS[water_type], clip[0][1])
    frame[98:103, 158:163, 1] = 255
    restored = restorer.restore(frame).astype(int)
    excess = restored[..., 1] - restored[..., ::2].max(-1)
    assert excess[100, 160] - np.median(excess) > 50


@pytest.mark.parametrize("water_type", ["green", "blue"])
def test_small_dark_red_object_stays_red(restorer, clip, water_type):
    frame = cv2.circle(simulate_water(WATERS[water_type], clip[0][1], 0.5), (160, 100), 3, (80, 35, 38), -1)
    red, green, blue = restorer.restore(frame)[100, 160].astype(int)
    assert red - max(green, blue) > 30
