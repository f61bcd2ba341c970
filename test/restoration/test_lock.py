import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from helpers.common import REPOSITORY_ROOT, compute_mean_abs_error
from helpers.survey_images import SURVEY_WATER, compute_color_difference, make_survey_tiles, simulate_photo
from safetensors.numpy import load_file, save_file

from phys_mamba_ros import Calibration, PhysMambaError, Restorer
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.restoration.stereo import StereoRig
from phys_mamba_ros.utils.sampling import sample_uniformly
from phys_mamba_training.simulation.water_optics import Lamp

STORED_LOCK = REPOSITORY_ROOT / "test/stored/lock_1.lock"


@pytest.mark.parametrize("look", ["clear", "vivid"])
def test_lock_reduces_overlap_difference_and_matches_unlocked_result(underwater_frame, look):
    restorer = Restorer(device="cpu", look=look)
    crops = underwater_frame[:, :228], underwater_frame[:, 92:]
    left, right = map(restorer.locked(crops).restore, crops)
    unlocked_left, unlocked_right = map(restorer.restore, crops)
    difference = compute_color_difference(left[:, 92:], right[:, :136])
    assert difference < min(1.5, compute_color_difference(unlocked_left[:, 92:], unlocked_right[:, :136]))
    assert compute_mean_abs_error(left, unlocked_left) < compute_mean_abs_error(crops[0], unlocked_left) / 3
    assert restorer.lock is None


def test_locked_color_is_independent_of_distant_content(underwater_frame):
    changed = underwater_frame.copy()
    changed[:, :60] = 200, 60, 40
    locked = Restorer(device="cpu", denoise=0).locked([underwater_frame])  # The noise estimate is global.
    assert compute_mean_abs_error(locked.restore(changed)[:, 220:], locked.restore(underwater_frame)[:, 220:]) < 0.01


def test_lock_removes_more_haze_at_higher_altitude(restorer, clip):
    near, far = (simulate_photo(clip[0][1], altitude) for altitude in (0.5, 2.0))
    locked = restorer.locked([near, far])
    near_gain, far_gain = (
        np.diff(locked.restore(photo)[..., 1].astype(float)[::6, ::6]).std()
        / np.diff(photo[..., 1].astype(float)[::6, ::6]).std()
        for photo in (near, far)
    )
    assert far_gain > 1.15 * near_gain


def test_lock_flattens_lamp_beam(restorer, clip):
    water = replace(SURVEY_WATER, lamp=Lamp(0.95))
    photos = [simulate_photo(tile, water=water) for tile in make_survey_tiles(clip[0][1])]

    def measure_overlap_difference(restore):
        out = list(map(restore, photos))
        return np.mean([compute_color_difference(out[i][:, 32:], out[i + 1][:, :32]) for i in range(26) if i % 9 < 8])

    locked_difference = measure_overlap_difference(restorer.locked(photos).restore)
    assert locked_difference < 0.8 * measure_overlap_difference(restorer.restore)


def test_static_camera_leaves_no_scene_pattern_in_lock(restorer, underwater_frame):
    uniform = np.full_like(underwater_frame, underwater_frame.mean((0, 1)))
    assert np.ptp(restorer.locked([underwater_frame] * 9).restore(uniform), axis=(0, 1)).max() <= 1


def test_lock_respects_mask_mono_frames_and_strength(underwater_frame):
    locked = Restorer(device="cpu", mask=np.array([[0, 1]])).locked([underwater_frame, underwater_frame * 0])
    assert np.array_equal(locked.restore(underwater_frame)[:, :160], underwater_frame[:, :160])
    assert np.ptp(locked.restore(underwater_frame[..., [1, 1, 1]]), axis=2).max() <= 1
    locked.strength = 0
    assert np.array_equal(locked.restore(underwater_frame), underwater_frame)


def test_lock_rejects_empty_survey_and_look_change(restorer, underwater_frame, tmp_path):
    with pytest.raises(PhysMambaError, match="at least one frame"):
        restorer.locked([])
    with pytest.raises(PhysMambaError, match="locked to the clear look"):
        restorer.locked([underwater_frame]).look = "vivid"
    with pytest.raises(PhysMambaError, match="no lock to write"):
        restorer.write_lock(tmp_path / "a.lock")


@pytest.mark.parametrize("count", [None, 10_000])
def test_sample_is_uniform_and_uses_constant_memory(count):
    tracemalloc.start()
    samples = sample_uniformly(range(10_000), 16, lambda index: np.full(10_000, index), count)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    steps = np.diff([sample[0] for sample in samples])
    assert 8 < len(samples) <= 16
    assert np.ptp(steps) == 0
    assert samples[-1][0] + steps[0] >= 10_000
    assert peak_bytes < 20 * 80_000


@pytest.mark.parametrize("stereo", [False, True])
def test_stream_keeps_lock_until_look_changes_or_release(underwater_frame, stereo):
    restorer = Restorer(device="cpu", denoise=0)
    stream = StereoRig(restorer, 1).cameras[0] if stereo else restorer.stream()
    unlocked = stream.restore(underwater_frame, 0)
    changed = underwater_frame.copy()
    changed[-30:] //= 2
    stream.locked = True
    locked = stream.restore(underwater_frame, 1)
    assert compute_mean_abs_error(locked, unlocked) < compute_mean_abs_error(underwater_frame, unlocked) / 3
    assert compute_mean_abs_error(stream.restore(changed, 2)[:60], locked[:60]) < 0.01
    assert 0 < stream.estimate.clarity < 1
    restorer.look = "vivid"
    assert compute_mean_abs_error(stream.restore(underwater_frame, 3), locked) > 3
    restorer.look = "clear"
    stream.locked = False
    assert np.array_equal(stream.restore(underwater_frame, 4), unlocked)


def test_live_lock_uses_range(restorer, clip):
    photos = {altitude: simulate_photo(clip[0][1], altitude) for altitude in (0.6, 1.6)}

    def measure_drift(use_range):
        stream = restorer.stream(0)
        stream.locked = True
        results = [
            stream.restore(photos[altitude], stamp, ranges=altitude if use_range else None)
            for stamp, altitude in enumerate([0.6, 1.6] * 3)
        ]
        return compute_color_difference(*results[-2:])

    assert measure_drift(use_range=True) < 0.7 * measure_drift(use_range=False)


@pytest.mark.parametrize("look", ["clear", "natural"])
def test_lock_ignores_blank_frames(underwater_frame, look):
    restorer = Restorer(device="cpu", look=look)
    blank_frames = [underwater_frame * 0, underwater_frame // 16, np.full_like(underwater_frame, 128)]
    results = []
    for frames in ([underwater_frame], [*blank_frames, underwater_frame]):
        stream = restorer.stream(0)
        stream.locked = True
        live_result = [stream.restore(frame, stamp) for stamp, frame in enumerate(frames)][-1]
        results.append([live_result, restorer.locked(frames).restore(underwater_frame)])
    assert np.array_equal(*results)


@pytest.mark.parametrize("stereo", [False, True])
def test_relocking_without_frame_fits_new_lock(restorer, underwater_frame, stereo):
    streams = [StereoRig(restorer, 1, 0).cameras[0] if stereo else restorer.stream(0) for _ in range(2)]
    streams[0].locked = True
    streams[0].restore(underwater_frame[..., ::-1], 0)
    for stream in streams:
        stream.locked = False
        stream.locked = True
    assert np.array_equal(*(stream.restore(underwater_frame, 1) for stream in streams))


def test_lock_file_is_deterministic_and_preserves_look_calibration_and_range(clip, underwater_frame, tmp_path):
    calibration = Calibration({"vivid": 0.8 * np.eye(3, 4, dtype=np.float32)}, "")
    restorer = Restorer(device="cpu", look="vivid", calibration=calibration)
    survey = [(frame, 1.0 + index) for index, (frame, _) in enumerate(clip[:6])]
    locked = restorer.locked(survey)
    path = tmp_path / "a.lock"
    locked.write_lock(path)
    loaded = Restorer(device="cpu", lock_file=path)
    assert loaded.look == "vivid"
    assert np.array_equal(loaded.restore(underwater_frame, ranges=2.0), locked.restore(underwater_frame, ranges=2.0))
    for other in (restorer.locked(survey), loaded, Restorer(device="cpu", lock_file=path, calibration=calibration)):
        other.write_lock(tmp_path / "b.lock")
        assert (tmp_path / "b.lock").read_bytes() == path.read_bytes()


def test_lock_command_matches_restore_with_lock(cli, underwater_frame, tmp_path):
    for name, rgb in (("a.png", underwater_frame[:, :228]), ("b.png", underwater_frame[:, 92:])):
        image_io.write_photo(tmp_path / "in" / name, image_io.Photo(rgb))
    path = tmp_path / "dive.lock"
    assert cli("lock", tmp_path / "in", path).returncode == 0
    assert "exists" in cli("lock", tmp_path / "in", path).stderr
    assert cli("restore", tmp_path / "in", tmp_path / "out", "--lock").returncode == 0
    assert cli("restore", tmp_path / "in/b.png", tmp_path / "b.png", "--lock", "--lock-file", path).returncode == 0
    assert (tmp_path / "b.png").read_bytes() == (tmp_path / "out/b.png").read_bytes()


def test_stored_lock_reproduces_stored_correction():
    rgb = (np.arange(24 * 32 * 3).reshape(24, 32, 3) * 7 % 97 + 60).astype(np.uint8)
    restorer = Restorer(device="cpu", lock_file=STORED_LOCK)
    stream = restorer.stream()
    stream.restore(rgb, 0, ranges=1.5)
    expected = np.load(STORED_LOCK.with_suffix(".npy"))
    np.testing.assert_allclose(stream.estimate.correction.grid[:, ::8, ::8], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"look": "vivid"}, "has the look 'clear'"),
        ({"calibration": Calibration({"clear": np.eye(3, 4, dtype=np.float32)}, "")}, "not fitted with this calibr"),
        ({"lock_file": REPOSITORY_ROOT / "test/stored/calibration_1.yaml"}, "not a valid lock file"),
        ({"lock_file": REPOSITORY_ROOT / "test/stored/format_4.safetensors"}, "not a valid lock file"),
        ({"lock_file": REPOSITORY_ROOT / "test/stored"}, "not a valid lock file"),
        ({"lock_file": "missing.lock"}, "no such file"),
    ],
)
def test_lock_file_rejects_conflicting_settings_and_other_files(arguments, cause):
    with pytest.raises(PhysMambaError, match=cause):
        Restorer(device="cpu", **{"lock_file": STORED_LOCK} | arguments)


@pytest.mark.parametrize(
    ("version", "changes", "cause"),
    [
        (2, {}, "needs a newer release"),
        (1, {"coefficients": np.zeros((16, 4), np.float32)}, r"coefficients has shape \(16, 4\)"),
        (1, {"coefficients": np.full((16, 5), np.nan, np.float32)}, "finite"),
    ],
)
def test_corrupt_lock_file_is_rejected(tmp_path, version, changes, cause):
    header = json.dumps({"format": version, "look": "clear", "calibration": None})
    save_file(load_file(STORED_LOCK) | changes, tmp_path / "a.lock", {"phys_mamba_lock": header})
    with pytest.raises(PhysMambaError, match=cause):
        Restorer(device="cpu", lock_file=tmp_path / "a.lock")
