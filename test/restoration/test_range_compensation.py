import numpy as np
import pytest
import torch
from helpers.common import compute_mean_abs_error
from helpers.survey_images import compute_color_difference, make_survey_tiles, simulate_photo

from phys_mamba_ros import PhysMambaError, Restorer, calibrate
from phys_mamba_ros.kernels import backends
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.restoration.lock import convert_lock_arrays
from phys_mamba_ros.restoration.pipeline import Pipeline
from phys_mamba_ros.runtime.base_runtime import NetworkOutputs
from phys_mamba_ros.runtime.pytorch import TorchRuntime
from phys_mamba_ros.utils.cielab import to_lab
from phys_mamba_ros.utils.range_measurement import RangeMeasurement

DEPTH = np.geomspace(0.4, 2.5, 320, dtype=np.float32)[None].repeat(180, 0)


@pytest.fixture(scope="module")
def sloped_frame(clip):
    return simulate_photo(clip[0][1], DEPTH)


def test_depth_image_reduces_hue_drift_in_any_unit(restorer, clip, sloped_frame):
    def measure_drift(restored):
        error = (to_lab(restored) - to_lab(clip[0][1]))[..., 1:]
        return np.linalg.norm(error[:, :100].mean((0, 1)) - error[:, -100:].mean((0, 1)))

    restored = restorer.restore(sloped_frame, ranges=DEPTH)
    assert measure_drift(restored) < measure_drift(restorer.restore(sloped_frame)) / 2
    assert (
        compute_mean_abs_error(restorer.restore(sloped_frame, ranges=np.uint16(1000 * DEPTH[::3, ::2])), restored) < 0.3
    )


@pytest.mark.parametrize("unknown", [0, np.nan, np.inf, -1])
def test_compensation_fades_out_in_depth_holes(restorer, clip, unknown):
    depth = np.ascontiguousarray(DEPTH[:, ::-1])  # The far side drifts most, so it is the one with measurements.
    sloped_frame = simulate_photo(clip[0][1], depth)
    depth_with_hole = np.where(np.arange(320) < 200, depth, unknown)
    uncompensated = restorer.restore(sloped_frame)
    change = (restorer.restore(sloped_frame, ranges=depth_with_hole) - uncompensated.astype(float)).mean(0)
    assert abs(change[:190]).max() > 2 and abs(change[-40:]).max() < 0.1 and abs(np.diff(change, axis=0)).max() < 1
    assert np.array_equal(restorer.restore(sloped_frame, ranges=np.full((4, 4), unknown)), uncompensated)


def test_compensation_scales_with_confidence(restorer, sloped_frame):
    uncompensated = restorer.restore(sloped_frame)
    none, half, full = (
        compute_mean_abs_error(
            restorer.restore(sloped_frame, ranges=RangeMeasurement(DEPTH, confidence)), uncompensated
        )
        for confidence in (0, 0.5, 1)
    )
    assert none == 0 and half == pytest.approx(full / 2, rel=0.2)


@pytest.mark.parametrize("lock", [False, True])
def test_altitude_reduces_color_drift_between_frames(restorer, clip, lock):
    tiles = make_survey_tiles(clip[0][1])
    altitudes = [0.6, 1.0, 1.6] * 9
    survey = list(zip(map(simulate_photo, tiles, altitudes), altitudes, strict=True))

    def measure_drift(use_range):
        stream = (restorer.locked(survey) if lock else restorer).stream(0)
        for stamp, (rgb, altitude) in enumerate(survey):
            stream.restore(rgb, stamp, ranges=use_range and altitude)
        return compute_color_difference(
            *(stream.restore(simulate_photo(tiles[4], z), 30 + z, ranges=use_range and z) for z in (0.6, 1.6))
        )

    assert measure_drift(True) < 0.7 * measure_drift(None)


def test_single_altitude_and_mono_frame_add_no_tint(restorer, sloped_frame):
    assert compute_mean_abs_error(restorer.restore(sloped_frame, ranges=3.0), restorer.restore(sloped_frame)) < 0.05
    assert np.ptp(restorer.restore(sloped_frame[..., [1, 1, 1]], ranges=DEPTH), axis=2).max() <= 1


@pytest.mark.parametrize("ranges", ["far", np.ones(4), np.ones((4, 4, 3)), np.ones((0, 4))])
def test_invalid_ranges_are_rejected(restorer, underwater_frame, ranges):
    with pytest.raises(PhysMambaError, match="ranges must be"):
        restorer.restore(underwater_frame, ranges=ranges)


def test_torch_matches_numpy_for_range_calibration_and_lock(restorer, sloped_frame):
    calibration = calibrate(restorer, sloped_frame, grey_card=(150, 80, 170, 100)).calibration
    results = []
    for backend in ("auto", "plain"):
        backend_restorer = Restorer(device="cpu", backend=backend, calibration=calibration)
        stream = backend_restorer.stream()
        locked = backend_restorer.locked([(sloped_frame, DEPTH), (sloped_frame // 2, 2 * DEPTH)])
        results.append([stream.restore(sloped_frame, stamp, ranges=stamp * DEPTH) for stamp in (1, 2)])
        stream.locked = True
        results[-1] += [stream.restore(sloped_frame, 3), locked.restore(sloped_frame, ranges=DEPTH)]
    assert compute_mean_abs_error(*results) < 0.1


def test_postprocessing_never_synchronizes_device(restorer, sloped_frame):
    """PyTorch's meta device holds no values, so a branch on one, which a CUDA graph could not replay, would raise."""
    runtime = TorchRuntime(
        checkpoint.load_network(checkpoint.get_bundled_checkpoint_path()).to("meta"),
        backends.select_backend("cpu", "plain"),
    )
    runtime.run_network = lambda *_: NetworkOutputs(torch.empty(16, 32, 32, device="meta"))
    pipeline = Pipeline(runtime, "clear", calibration=np.zeros((3, 4), np.float32))
    frame = pipeline.upload_frame(sloped_frame, ranges=DEPTH)
    first = pipeline.estimate_correction(frame, normalized_dt=1.0)
    second = pipeline.estimate_correction(frame, first.smoothing_state, 1.0, first.regression_sums)
    for survey in ([sloped_frame], [(sloped_frame, DEPTH)]):
        lock = convert_lock_arrays(restorer.locked(survey).lock, runtime.to_device)
        estimate = pipeline.estimate_correction(frame, regression_sums=second.regression_sums, lock=lock)
        assert estimate.correction.grid.is_meta
