import numpy as np
import pytest
import torch

from phys_mamba_ros.kernels.correction import Correction, limit_highlights


@pytest.fixture(params=[np.asarray, torch.from_numpy])
def make_random_array(request):
    rng = np.random.default_rng(0)
    return lambda *shape: request.param(rng.random(shape, np.float32))


def test_apply_to_pixels_matches_documented_formula(make_random_array):
    grid = make_random_array(16, 1, 1)
    pixel = make_random_array(3, 1, 1)
    detail = make_random_array(3, 1, 1)
    coefficients = np.ravel(grid.tolist())
    x = np.ravel(pixel.tolist()) + coefficients[15] * np.ravel(detail.tolist())
    expected = x + coefficients[:9].reshape(3, 3) @ x + coefficients[9:12] + coefficients[12:15] * x * (1 - x)
    assert np.allclose(Correction(grid).apply_to_pixels(pixel, detail).ravel(), expected)
    assert np.array_equal(Correction.from_parts(*Correction(grid).parts).grid, grid)


def test_correction_operations_match_pixel_arithmetic(make_random_array):
    first = Correction(make_random_array(16, 2, 3))
    second = Correction(make_random_array(16, 2, 3))
    pixels = make_random_array(3, 2, 3)
    first_result = first.apply_to_pixels(pixels)
    second_result = second.apply_to_pixels(pixels)
    scale = make_random_array(3, 1, 1)
    shift = make_random_array(3, 1, 1)
    assert np.allclose(first.scale_strength(0.5).apply_to_pixels(pixels), (first_result + pixels) / 2)
    assert np.allclose(
        first.blend_with(second, 0.25).apply_to_pixels(pixels), 0.75 * first_result + 0.25 * second_result
    )
    assert np.allclose(first.add_offset(shift).apply_to_pixels(pixels), first_result + shift)
    assert np.allclose(first.compose_affine(scale, shift).apply_to_pixels(pixels), scale * first_result + shift)
    grey = pixels[[1, 1, 1]]
    assert np.allclose(first.to_grayscale().apply_to_pixels(grey), first.apply_to_pixels(grey).mean(0))


@pytest.mark.parametrize("to_array", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("pixel", "corrected", "expected"),
    [
        pytest.param((0, 1, 0), (1.5, 2.5, 1.25), (0.6, 1, 0.5), id="laser dot"),
        pytest.param((0.4, 1, 1), (2, 1.2, 1.1), (2, 1.2, 1.1), id="clipped glint in blue water"),
        pytest.param((0.2, 0.5, 0.3), (-0.1, 1, 0.4), (-0.1, 1, 0.4), id="no overshoot"),
    ],
)
def test_limit_highlights_keeps_hue_that_camera_recorded(to_array, pixel, corrected, expected):
    arrays = (to_array(np.float32(rgb).reshape(3, 1, 1)) for rgb in (corrected, pixel))
    assert np.allclose(limit_highlights(*arrays).ravel(), expected)
