import numpy as np
import pytest
from helpers.common import compute_mean_abs_error

from phys_mamba_ros import Restorer
from phys_mamba_ros.restoration.stereo import StereoRig


def test_stereo_overlap_matches_in_either_arrival_order(clip):
    restorer = Restorer(device="cpu", denoise=0)  # Each camera is denoised separately.
    cameras = StereoRig(restorer, 2).cameras
    for index, (frame, _) in enumerate(clip[:4]):
        views = {0: frame[:, :-40], 1: frame[:, 40:]}
        out = {camera: cameras[camera].restore(views[camera], index / 30) for camera in (index % 2, 1 - index % 2)}
        assert np.array_equal(out[0][:, 41:-1], out[1][:, 1:-41])
        assert (
            compute_mean_abs_error(out[0], restorer.restore(views[0]))
            < compute_mean_abs_error(views[0], restorer.restore(views[0])) / 3
        )


@pytest.mark.parametrize("fault", ["black", "strobing", "strobing slowly"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1, 0, 2)])
@pytest.mark.parametrize("offset", [0, 0.015])
def test_outlier_camera_does_not_affect_other_cameras(restorer, underwater_frame, fault, order, offset):
    cameras = StereoRig(restorer, 3).cameras
    period = {"black": 1, "strobing": 2, "strobing slowly": 5}[fault]
    expected = StereoRig(restorer, 1).cameras[0].restore(underwater_frame, 0)
    for index in range(12):
        for position, camera in enumerate(order):
            frame = underwater_frame * np.uint8(camera != 1 or index < 2 or index % period > 0)
            out = cameras[camera].restore(frame, index / 30 + position * offset)
            assert (
                camera == 1
                or min(
                    compute_mean_abs_error(out, expected),
                    compute_mean_abs_error(out, restorer.restore(underwater_frame)),
                )
                < 1
            )
    assert [camera.is_independent for camera in cameras] == [len(order) == 2, True, False]


def test_stereo_cameras_share_light_change_and_rejoin_after_fault(restorer, underwater_frame):
    cameras = StereoRig(restorer, 2).cameras
    small = underwater_frame[::4, ::4]
    pairs = [(small // 4, small // 4)] * 2 + [(small, small)] * 2 + [(small, small * 0)] + [(small, small)] * 62
    independent_flags = []
    for index, pair in enumerate(pairs):
        out = [camera.restore(frame, index / 30) for camera, frame in zip(cameras, pair, strict=True)]
        independent_flags.append(any(camera.is_independent for camera in cameras))
    assert independent_flags[:6] == [False] * 4 + [True] * 2 and not independent_flags[-1] and np.array_equal(*out)
