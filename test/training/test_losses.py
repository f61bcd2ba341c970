import pytest
import torch

from phys_mamba_ros.kernels.correction import Correction
from phys_mamba_training.data.samples import TrainingSample
from phys_mamba_training.restoration import losses
from phys_mamba_training.restoration.probe_loss import ProbeLoss


def make_grey_frame(level=0.5):
    return torch.full((1, 3, 32, 32), level)


def make_frame_with_patch(color, size):
    frame = make_grey_frame()
    frame[0, :, :size, :size] = torch.tensor(color)[:, None, None]
    return frame


def test_chroma_loss_penalizes_fading_and_hue_change_even_of_small_targets():
    red = 0.9, 0.2, 0.1
    small_target = make_frame_with_patch(red, 3)
    assert losses.compute_chroma_loss(small_target, small_target) < 1e-4
    assert losses.compute_chroma_loss(make_frame_with_patch((1.0, 0.15, 0.0), 3), small_target) < 0.02
    assert losses.compute_chroma_loss(make_frame_with_patch((0.9, 0.2, 0.9), 3), small_target) > 0.1
    large_loss = losses.compute_chroma_loss(make_grey_frame(), make_frame_with_patch(red, 12))
    assert losses.compute_chroma_loss(make_grey_frame(), small_target) > 0.6 * large_loss > 0.1


def test_clipping_loss_penalizes_only_highlights_that_camera_did_not_clip():
    white_patch = make_frame_with_patch((1.0, 1.0, 1.0), 8)
    assert losses.compute_clipping_loss(white_patch, make_grey_frame()) > 0.03
    assert losses.compute_clipping_loss(white_patch, white_patch) == pytest.approx(0, abs=1e-6)
    assert losses.compute_clipping_loss(make_grey_frame(0.95), make_grey_frame()) == pytest.approx(0, abs=1e-6)


def test_blotch_loss_penalizes_only_contrast_that_target_lacks():
    blotched = make_frame_with_patch((0.7, 0.7, 0.7), 8)
    assert losses.compute_blotch_loss(blotched, make_grey_frame()) > 0.01
    assert losses.compute_blotch_loss(make_grey_frame(), blotched) == 0
    assert losses.compute_blotch_loss(blotched, blotched) == 0
    assert losses.compute_blotch_loss(make_grey_frame(0.7), make_grey_frame()) == 0


def make_sample(pixels, target):
    return TrainingSample(None, pixels, None, target, None, None, None)


def test_shadow_loss_allows_darkening_only_towards_target():
    black = make_grey_frame(0.05)
    assert losses.compute_shadow_loss(black, make_sample(make_grey_frame(), black)) == 0
    assert losses.compute_shadow_loss(black, make_sample(make_grey_frame(), make_grey_frame())) == pytest.approx(0.3)


@pytest.mark.parametrize("transmission", [None, torch.full((1, 3, 8, 8), 0.5)])
def test_probe_loss_penalizes_desaturation_that_grey_frame_cannot_show(transmission):
    def compute_loss(matrix):
        grid = torch.zeros(1, 16, 8, 8)
        Correction(grid).parts.matrix[:] = (matrix - torch.eye(3))[..., None, None]
        return ProbeLoss()(grid, make_sample(make_grey_frame(), None), transmission)

    assert compute_loss(torch.eye(3)) == 0
    assert compute_loss(torch.full((3, 3), 1 / 3)) > 0.2


def test_brown_loss_penalizes_only_warm_tint_on_grey_object():
    def draw_animal(color):
        frame = torch.tensor([0.0, 0.55, 0.6])[None, :, None, None].repeat(1, 1, 32, 32)
        frame[0, :, :8, :8] = torch.tensor(color)[:, None, None]
        return frame

    grey = draw_animal((0.4, 0.4, 0.4))
    sample = make_sample(grey, grey)
    assert losses.compute_brown_loss(draw_animal((0.4, 0.4, 0.5)), sample) == 0
    assert losses.compute_brown_loss(draw_animal((0.45, 0.4, 0.3)), sample) > 0.1
