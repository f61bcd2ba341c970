"""The Numba denoising kernels against their PyTorch reference, and motion estimation against known motion."""

import numpy as np
import pytest
import torch
from helpers.noisy_clips import add_noise, add_snow, build_gain_grid, render_panning_clip

from phys_mamba_ros.kernels.denoising import numba_kernels, reference, stage
from phys_mamba_ros.utils import threads

# One block, partial blocks on both axes, and a frame whose motion is estimated at a quarter of its resolution.
SIZES = [(1, 1), (3, 70), (101, 157), (803, 830)]


def run_stage(kernels, frames, convert=np.asarray):
    grid = convert(build_gain_grid(np.linspace(1, 5, 16).reshape(4, 4)))
    state = None
    for frame in frames:
        denoised, state = stage.denoise_frame(kernels, convert(frame), grid, 1.0, state)
        yield np.asarray(denoised)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_numba_stage_matches_reference(size, dtype):
    frames = add_noise(render_panning_clip(3, size, velocity=(-5.3, 2.6)), 3, dtype)
    pairs = zip(run_stage(numba_kernels, frames), run_stage(reference, frames, torch.from_numpy), strict=True)
    for actual, expected in pairs:
        assert actual.shape == (*size, 3) and actual.dtype == np.uint16
        # Rounding can change the choice between two motion candidates of nearly equal cost.
        assert np.percentile(np.abs(actual / 257 - expected / 257), 99.5) < 0.1


@pytest.mark.parametrize("max_displacement", [1, 20, 1000])
def test_numba_filters_match_reference_for_any_flow(max_displacement):
    rng = np.random.default_rng(0)
    frames = np.uint8(rng.integers(-6, 7, (3, 45, 70, 3)) + rng.choice([6, 128, 249], (45, 1, 3), p=[0.02, 0.96, 0.02]))
    flow = rng.uniform(-max_displacement, max_displacement, (2, 3, 6)).astype(np.float32)
    temporal_parameters = np.float32(rng.random((3, 3, 6)) * np.reshape([8, 30, 1], (3, 1, 1)))
    spatial_parameters = np.float32(rng.random((6, 3, 6)) * np.reshape([8, 8, 30, 8, 1, 8], (6, 1, 1)))
    results = []
    for kernels, convert in (numba_kernels, np.asarray), (reference, torch.from_numpy):
        average, _ = kernels.analyze_frame(convert(frames[0]))
        for frame in map(convert, frames[1:]):
            planes, _ = kernels.analyze_frame(frame)
            average = kernels.filter_temporal(planes, average, convert(flow), convert(temporal_parameters), (45, 70))
        results.append(np.asarray(kernels.filter_spatial(frame, average, convert(spatial_parameters))) / 257)
    np.testing.assert_allclose(*results, atol=1 / 8)  # Chroma is rounded to 1/64 of a level in each operation.


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_fixed_point_does_not_overflow_at_saturated_edges(dtype):
    cells = np.random.default_rng(0).integers(0, 2, (16, 24, 3)) * np.iinfo(dtype).max
    frame = cells.repeat(3, 0).repeat(3, 1).astype(dtype)
    flow = np.full((2, 3, 6), 0.2, np.float32)
    temporal_parameters = np.float32([20, 90, 0.9])[:, None, None] * np.ones((3, 6), np.float32)
    spatial_parameters = np.float32([48, 28, 96, 16, 0.9, 24])[:, None, None] * np.ones((3, 6), np.float32)
    results = []
    for kernels, convert in (numba_kernels, np.asarray), (reference, torch.from_numpy):
        planes, average = (kernels.analyze_frame(convert(frame))[0] for _ in range(2))
        average = kernels.filter_temporal(planes, average, convert(flow), convert(temporal_parameters), (48, 72))
        results.append(np.asarray(kernels.filter_spatial(convert(frame), average, convert(spatial_parameters))) / 257)
    np.testing.assert_allclose(*results, atol=2)


@pytest.mark.parametrize("velocity", [(9, 0), (-9, 0), (0, 9), (0, -9)])
def test_entering_content_is_not_averaged_with_frame_edge(velocity):
    frames = add_noise(render_panning_clip(4, (101, 157), velocity), 1)
    state = None
    for frame in map(torch.from_numpy, frames):
        _, state = stage.denoise_frame(reference, frame, torch.from_numpy(build_gain_grid([[3]])), 1.0, state)
    weight = state.average[1][3, :51, :79].numpy()
    rotation_count = {(0, -9): 0, (9, 0): 1, (0, 9): 2, (-9, 0): 3}[velocity]
    weight = np.rot90(weight, rotation_count)  # Content enters at the top.
    assert weight[:3].mean() < 0.05
    assert weight[10:].mean() > 0.6


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_numba_snow_removal_matches_reference(size, dtype):
    (frame,) = add_noise(add_snow(render_panning_clip(1, size), 40), 1, dtype)
    actual = stage.remove_marine_snow(numba_kernels, frame)
    expected = stage.remove_marine_snow(reference, torch.from_numpy(frame)).numpy()
    np.testing.assert_allclose(np.float32(actual), np.float32(expected), atol=1)


def test_result_is_independent_of_thread_count():
    frames = add_noise(render_panning_clip(3, (101, 157)), 3)
    results = []
    for thread_count in 1, 2:
        with threads.limit_threads(thread_count):
            results.append(list(run_stage(numba_kernels, frames)))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("velocity", [(0, 0), (0.4, -0.7), (-11.5, 6.2)])
def test_estimate_motion_finds_translation(velocity):
    frames = add_noise(render_panning_clip(2, (240, 320), velocity), 1)
    previous, current = (numba_kernels.analyze_frame(frame)[0][1][0] for frame in frames)
    flows, _, _ = numba_kernels.estimate_motion(current, previous, ())
    errors = np.linalg.norm(2 * flows[-1].transpose(1, 2, 0) - velocity, axis=2)
    assert np.percentile(errors[2:-2, 2:-2], 90) < 0.3
