import cv2
import numpy as np
import pytest
from helpers.common import compute_mean_abs_error

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.video.video_reader import VideoReader
from phys_mamba_ros.kernels.correction import Correction
from phys_mamba_ros.restoration import network_reuse
from phys_mamba_ros.restoration.postprocessing import LowResInput
from phys_mamba_ros.restoration.smoothing import smooth_correction


@pytest.fixture(scope="module")
def color_restorer():
    """A restorer without denoising, for tests that compare colour smoothing with independent frames."""
    return Restorer(device="cpu", denoise=0)


def restore_sequence(restorer, frames, rate=30, **options):
    stream = restorer.stream(**options)
    return [stream.restore(frame, index / rate) for index, frame in enumerate(frames)]


def measure_flicker(raw, restored):
    added = [np.subtract(cv2.mean(after), cv2.mean(before))[:3] for before, after in zip(raw, restored, strict=True)]
    return np.abs(np.diff(added, 2, axis=0)).mean()


def test_first_frame_and_zero_smoothing_match_restore(restorer, clip):
    frames = [murky for murky, _ in clip[:4]]
    assert np.array_equal(restore_sequence(restorer, frames)[0], restorer.restore(frames[0]))
    assert np.array_equal(
        restore_sequence(restorer, frames, smoothing=0), [restorer.restore(frame) for frame in frames]
    )


@pytest.mark.parametrize("name", ["synthetic", "dolphin", "seabed.gif", "benthic.mp4"])
def test_smoothing_reduces_flicker_threefold(color_restorer, clip, request, name):
    rate = 30
    frames = [murky for murky, _ in clip]
    if name == "dolphin":
        frames = [
            image_io.read_rgb(path)
            for path in image_io.find_images(request.getfixturevalue("data_directory") / "video/dolphin")
        ]
    elif name != "synthetic":
        with VideoReader(request.getfixturevalue("data_directory") / "video" / name) as video:
            rate = float(video.frame_rate)
            frames = [video.to_rgb(frame) for frame in video.decode_frames()]
    smoothed = measure_flicker(frames, restore_sequence(color_restorer, frames, rate))
    unsmoothed = measure_flicker(frames, map(color_restorer.restore, frames))
    print(f"{name} at {rate:.0f} Hz: {smoothed:.3f} against {unsmoothed:.3f}")
    assert smoothed <= unsmoothed / 3


def test_smoothing_is_independent_of_frame_rate(color_restorer, underwater_frame):
    def restore_drifting_sequence(rate):
        return restore_sequence(
            color_restorer,
            [(underwater_frame * [1, 1 - 0.1 * i / rate, 1]).astype(np.uint8) for i in range(rate + 1)],
            rate,
        )[-1]

    assert compute_mean_abs_error(restore_drifting_sequence(5), restore_drifting_sequence(60)) < 1


def test_constant_stamps_do_not_freeze_smoothing(color_restorer, underwater_frame):
    stream = color_restorer.stream()
    for step in range(300):
        frame = (underwater_frame * [1, 1 - 0.01 * min(step, 20), 1]).astype(np.uint8)
        out = stream.restore(frame, 0.0)
    assert compute_mean_abs_error(out, color_restorer.restore(frame)) < 0.5


@pytest.mark.parametrize("event", ["cut", "lamps", "time"])
def test_smoothing_resets_within_three_frames(restorer, underwater_frame, clip, event):
    before = {
        "cut": clip[-1][0][::-1, ::-1, ::-1],
        "lamps": underwater_frame // 2,
        "time": (underwater_frame * 0.96).astype(np.uint8),
    }[event]
    stream = restorer.stream()
    for index in range(10):
        stream.restore(before, 100 + index / 30)
    for index in range(10, 13):
        out = stream.restore(underwater_frame, (0 if event == "time" else 100) + index / 30)
    assert compute_mean_abs_error(out, restorer.restore(underwater_frame)) < 0.5


def test_moving_object_leaves_no_trail(restorer, underwater_frame):
    frames = [underwater_frame] * 5 + [
        cv2.ellipse(underwater_frame.copy(), (x, 50), (25, 12), 0, 0, 360, (20, 40, 30), -1) for x in range(30, 300, 20)
    ]
    smoothed = restore_sequence(restorer, frames)
    unsmoothed = [restorer.restore(frame) for frame in frames]
    trail_region = np.s_[40:60, 170:240]
    static_region = np.s_[120:]
    assert compute_mean_abs_error(smoothed[-1][trail_region], smoothed[0][trail_region]) < max(
        2, compute_mean_abs_error(unsmoothed[-1][trail_region], unsmoothed[0][trail_region])
    )
    assert max(compute_mean_abs_error(frame[static_region], smoothed[0][static_region]) for frame in smoothed) < 2.5


def test_moving_cell_keeps_its_own_gain():
    view = np.full((3, 16, 16), 0.4, np.float32)
    hazier = Correction(np.zeros((16, 8, 8), np.float32))
    _, state = smooth_correction(Correction(hazier.grid.copy()), LowResInput(view), None, 0.07)
    view[:, :2, :2] = 0.9
    hazier.parts.matrix[range(3), range(3), 1:] = 5
    hazier.parts.offset[:, 1:] = -2
    assert np.abs(smooth_correction(hazier, LowResInput(view), state, 0.07)[0].parts.matrix[..., 0, 0]).max() < 1e-6


@pytest.mark.parametrize("look", ["clear", "vivid"])
def test_stream_matches_between_numpy_and_torch(clip, look):
    frames = [murky for murky, _ in clip[:6]] + [clip[0][0][::-1, ::-1], clip[0][0] // 2, clip[0][0][..., [1, 1, 1]]]
    arrays, tensors = (
        restore_sequence(Restorer(None, "cpu", look, backend=name), frames) for name in ("auto", "numba")
    )
    assert np.abs(np.subtract(arrays, tensors, dtype=int)).max() <= 1


def test_non_finite_output_leaves_state_unchanged(underwater_frame, monkeypatch):
    restorer = Restorer(device="cpu")
    stream = restorer.stream()
    first = stream.restore(underwater_frame, 0)
    with monkeypatch.context() as patch, pytest.raises(FloatingPointError):
        patch.setattr(restorer.pipeline, "steps", [lambda correction, _: correction.scale_strength(np.nan)])
        stream.restore(underwater_frame, 0.03)
    assert compute_mean_abs_error(stream.restore(underwater_frame, 0.06), first) < 0.01


def test_blinking_light_does_not_affect_other_regions(restorer, underwater_frame):
    lit = cv2.circle(underwater_frame.copy(), (40, 30), 10, (255, 255, 255), -1)
    out = restore_sequence(restorer, [underwater_frame, underwater_frame, underwater_frame, lit, lit, lit] * 5)
    assert max(compute_mean_abs_error(a[90:], b[90:]) for a, b in zip(out, out[1:], strict=False)) < 0.5


def test_invalid_stamp_and_smoothing_are_rejected(restorer, underwater_frame):
    with pytest.raises(PhysMambaError, match="stamp"):
        restorer.stream().restore(underwater_frame, float("nan"))
    with pytest.raises(PhysMambaError, match="smoothing"):
        restorer.stream(-1)


@pytest.mark.parametrize("lamp", ["fading in", "narrow"])
def test_smoothing_follows_gradual_and_partial_light_changes(restorer, underwater_frame, lamp):
    dark = (underwater_frame * 0.15).astype(np.uint8)
    lit = underwater_frame if lamp == "fading in" else np.hstack([underwater_frame[:, :110], dark[:, 110:]])
    ramp = [cv2.addWeighted(lit, step / 20, dark, 1 - step / 20, 0) for step in range(20 * (lamp == "fading in"))]
    assert (
        compute_mean_abs_error(restore_sequence(restorer, [dark] * 5 + ramp + [lit] * 3)[-1], restorer.restore(lit)) < 6
    )


@pytest.fixture
def network_inputs(color_restorer, monkeypatch):
    """The input of each run of `color_restorer`'s network."""
    inputs = []
    runtime = color_restorer.pipeline.runtime
    run_network = runtime.run_network

    def record_and_run(view, look):
        inputs.append(view)
        return run_network(view, look)

    monkeypatch.setattr(runtime, "run_network", record_and_run)
    return inputs


@pytest.mark.parametrize(
    ("rate", "smoothing", "expected_count"), [(30, 0.5, 3), (60, 0.5, 2), (2, 0.5, 15), (30, 0, 15)]
)
def test_static_scene_reuses_network_outputs(
    color_restorer, underwater_frame, network_inputs, rate, smoothing, expected_count
):
    restored = restore_sequence(color_restorer, [underwater_frame] * 15, rate, smoothing=smoothing)
    assert len(network_inputs) == expected_count
    assert max(compute_mean_abs_error(frame, restored[0]) for frame in restored) < 0.01


@pytest.mark.parametrize("change", ["cut", "two levels of light", "small object"])
def test_network_runs_on_first_changed_frame(color_restorer, underwater_frame, network_inputs, change):
    changed_frame = {
        "cut": underwater_frame[::-1],
        "two levels of light": cv2.add(underwater_frame, (2, 2, 2, 0)),
        "small object": cv2.circle(underwater_frame.copy(), (165, 93), 3, (255, 255, 255), -1),
    }[change]
    restore_sequence(color_restorer, [underwater_frame, underwater_frame, changed_frame])
    assert len(network_inputs) == 2 and not np.array_equal(*network_inputs)


def test_reuse_changes_moving_video_less_than_smoothing_does(color_restorer, clip, network_inputs, monkeypatch):
    frames = [murky for murky, _ in clip]
    reused = np.array(restore_sequence(color_restorer, frames))
    assert len(network_inputs) < len(frames)
    monkeypatch.setattr(network_reuse, "_MAX_AGE", 0)
    smoothed = np.array(restore_sequence(color_restorer, frames))
    independent = np.array([color_restorer.restore(frame) for frame in frames])
    assert compute_mean_abs_error(reused, smoothed) < compute_mean_abs_error(smoothed, independent) / 3
