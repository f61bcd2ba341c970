"""Denoising through `Restorer` and `Stream`. The correction is a fixed gain, so the weights have no effect here."""

import pickle
import tracemalloc
from copy import copy
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from helpers.noisy_clips import WATER_COLOR, add_noise, add_snow, build_gain_grid, render_panning_clip

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.kernels.correction import Correction
from phys_mamba_ros.restoration.mask import UserMask
from phys_mamba_ros.restoration.stereo import StereoRig

GAIN = 3
FRAME_COUNT = 12
# Colour differences from the water in 8-bit levels, before the gain. The noise in these tests is up to 4 levels.
OBJECT_COLORS = {
    "bright rope": (12, 12, 12),
    "dark rope": (-12, -12, -12),
    "net": (12, 12, 12),
    "bright fish": (12, 12, 12),
    "dark fish": (-12, -12, -12),
    "red laser": (60, 5, 5),
    "green laser": (5, 40, 10),
}


class ConstantLock(NamedTuple):
    """A lock that gives every frame the same correction."""

    grid: np.ndarray
    regression_sums: None = None

    def predict_correction(self, cells):
        return Correction(self.grid)


@pytest.fixture
def create_restorer(restorer):
    def create(gain=GAIN, **settings):
        locked = copy(restorer)
        locked.lock = ConstantLock(build_gain_grid(np.full((32, 32), gain)))
        for name, value in settings.items():
            setattr(locked, name, value)
        return locked

    return create


def restore_clip(stream, frames):
    return np.float32([stream.restore(frame, index / 30) for index, frame in enumerate(frames)])


def compute_error(restored, clean):
    """Return the RMS difference from the ideal result, in levels before the gain."""
    return np.sqrt(np.mean(np.square((restored - WATER_COLOR) / GAIN - (clean - WATER_COLOR))))


def draw_object(name, x):
    """Return a mask of a rope or net one pixel thick, a 15x5 pixel fish, or a laser dot 3 pixels wide."""
    mask = np.zeros((128, 192), np.uint8)
    if "rope" in name:
        cv2.line(mask, (x, 0), (x + 30, 127), 1)
    elif "net" in name:
        mask[30:91:20, x : x + 61] = 1
        mask[30:91, x : x + 61 : 20] = 1
    elif "fish" in name:
        cv2.ellipse(mask, (x, 64), (7, 2), 0, 0, 360, 1, -1)
    else:
        cv2.circle(mask, (x, 64), 1, 1, -1)
    return mask.astype(bool)


@pytest.mark.parametrize("remove_snow", [False, True])
@pytest.mark.parametrize("sigma", [1, 4])
@pytest.mark.parametrize("speed", [0, 7])
@pytest.mark.parametrize("name", OBJECT_COLORS)
def test_small_object_stays_visible_without_trail(create_restorer, name, speed, sigma, remove_snow):
    restorer = create_restorer(remove_snow=remove_snow)
    background = render_panning_clip(FRAME_COUNT)
    masks = np.array([draw_object(name, 30 + speed * index) for index in range(FRAME_COUNT)])
    color = np.float32(OBJECT_COLORS[name])
    with_object = restore_clip(restorer.stream(), add_noise(background + masks[..., None] * color, sigma))
    without_object = restore_clip(restorer.stream(), add_noise(background, sigma))
    contrast = (with_object - without_object) @ color / (GAIN * color @ color)
    assert contrast[4:][masks[4:]].mean() > 0.8
    if speed:
        assert contrast[4:][masks[3:-1] & ~masks[4:]].mean() < 0.12


@pytest.mark.parametrize("velocity", [(0, 0), (3.4, -1.7)])
def test_stream_reduces_noise_more_than_single_frame(create_restorer, velocity):
    clean = render_panning_clip(FRAME_COUNT, velocity=velocity)

    def measure_noise(stream):
        """Return the RMS noise in the last frame, from the results for opposite noise."""
        first, second = (restore_clip(stream, add_noise(clean, sigma))[-1] for sigma in (4, -4))
        return np.sqrt(np.mean(np.square(first - second))) / (2 * GAIN)

    spatial = measure_noise(create_restorer().stream(smoothing=0))
    assert measure_noise(create_restorer(denoise=0).stream()) == pytest.approx(4, abs=0.1)
    assert spatial < 2
    assert measure_noise(create_restorer().stream()) < 0.8 * spatial


def test_average_keeps_more_than_8_bits(create_restorer):
    ramp = np.linspace(-3, 3, 192, dtype=np.float32)[:, None] + WATER_COLOR
    frames = add_noise(np.broadcast_to(ramp, (FRAME_COUNT, 64, 192, 3)), 1)
    restored = restore_clip(create_restorer(gain=8).stream(), frames)[-1, ..., 1]
    assert set(range(90, 131)) <= set(restored.ravel())  # 8-bit input to the gain would give every eighth level.


@pytest.mark.parametrize(
    ("gain", "frame_count", "sigma", "is_sharpened"),
    [(GAIN, 10, 0, False), (GAIN, 1, 0, True), (1, 10, 0, True), (GAIN, 10, 3, True)],
)
def test_only_amplified_video_without_white_noise_loses_sharpening(
    create_restorer, gain, frame_count, sigma, is_sharpened
):
    frames = render_panning_clip(frame_count)
    block_errors = np.random.default_rng(0).normal(0, 0.7, (frame_count, 32, 48, 1)).repeat(4, 1).repeat(4, 2)
    frames = add_noise(frames + block_errors, sigma)
    plain, sharpening = create_restorer(gain), create_restorer(gain)
    Correction(sharpening.lock.grid).parts.gain[:] = 1
    results = [restore_clip(restorer.stream(), frames)[-1] for restorer in (plain, sharpening)]
    assert np.array_equal(*results) != is_sharpened


def test_clean_video_without_gain_is_unchanged(create_restorer):
    frames = add_noise(8 * (render_panning_clip(4) - WATER_COLOR) + WATER_COLOR, 0)
    np.testing.assert_array_equal(restore_clip(create_restorer(gain=1).stream(), frames), frames)


@pytest.mark.parametrize("settings", [{"denoise": 0}, {"strength": 0, "remove_snow": True}])
def test_zero_setting_applies_only_the_correction(create_restorer, settings):
    frames = add_noise(add_snow(render_panning_clip(3), 20), 4)
    restorer = create_restorer(**settings)
    expected = frames + restorer.strength * (GAIN - 1) * (frames - WATER_COLOR)
    is_in_range = expected.max(-1) < 255  # The correction limits brighter pixels to keep their hue.
    actual = restore_clip(restorer.stream(), frames)
    np.testing.assert_allclose(actual[is_in_range], expected[is_in_range].clip(0), atol=0.51)


@pytest.mark.parametrize("event", ["cut", "earlier stamp", "gap", "new size", "no smoothing", "still image"])
def test_average_restarts(create_restorer, event):
    restorer = create_restorer()
    stream = restorer.stream(0 if event == "no smoothing" else 0.5)
    *frames, frame = add_noise(render_panning_clip(6), 2)
    restore_clip(stream, [frame] * 5 if event == "still image" else frames)
    if event == "cut":
        (frame,) = add_noise(3 * (render_panning_clip(1, seed=5) - WATER_COLOR) + WATER_COLOR, 2)
    if event == "new size":
        frame = frame[:100]
    stamp = {"earlier stamp": 0, "gap": 5}.get(event, 5 / 30)
    np.testing.assert_array_equal(stream.restore(frame, stamp), restorer.restore(frame))


def test_stereo_cameras_keep_separate_averages(create_restorer):
    clips = [add_noise(render_panning_clip(4, seed=seed), 3) for seed in range(2)]
    cameras = StereoRig(create_restorer(), 2).cameras
    for index in range(4):
        pair = [camera.restore(clip[index], index / 30) for camera, clip in zip(cameras, clips, strict=True)]
    for actual, clip in zip(pair, clips, strict=True):
        np.testing.assert_allclose(actual, restore_clip(create_restorer().stream(), clip)[-1], atol=1)


@pytest.mark.parametrize("denoise", [0, 1])
def test_remove_snow_removes_particles(create_restorer, denoise):
    clean = render_panning_clip(3)
    frames = add_noise(add_snow(clean, 20), 1)
    kept, removed = (
        restore_clip(create_restorer(denoise=denoise, remove_snow=flag).stream(), frames) for flag in (False, True)
    )
    assert compute_error(removed, clean) < 0.55 * compute_error(kept, clean)


def test_masked_region_does_not_affect_noise_estimate(create_restorer):
    restorer = create_restorer(mask=UserMask(np.array([[0, 0, 1]])))
    (frame,) = add_noise(render_panning_clip(1, (128, 384)), 4)
    with_overlay = frame.copy()
    with_overlay[:, :256] = 255
    np.testing.assert_array_equal(restorer.restore(with_overlay)[:, 272:], restorer.restore(frame)[:, 272:])


def test_memory_does_not_grow_with_clip_length(create_restorer):
    stream = create_restorer().stream()
    frames = add_noise(render_panning_clip(40), 3)
    stream.restore(frames[0], -2 / 30)
    stream.restore(frames[0], -1 / 30)
    tracemalloc.start()
    sizes = []
    for index, frame in enumerate(frames):
        stream.restore(frame, index / 30)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[3] < frames[0].nbytes


def test_pickled_stream_continues_its_average(create_restorer):
    stream = create_restorer().stream()
    *frames, frame = add_noise(render_panning_clip(4), 3)
    restore_clip(stream, frames)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(stream)).restore(frame, 0.1), stream.restore(frame, 0.1))


@pytest.mark.parametrize("denoise", [-1, 2.5, float("nan"), "high"])
def test_invalid_denoise_is_rejected(denoise):
    with pytest.raises(PhysMambaError, match=r"denoise.* 0 to 2"):
        Restorer(denoise=denoise)
