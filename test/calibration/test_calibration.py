import shutil

import cv2
import numpy as np
import pytest
import torch
from helpers.common import REPOSITORY_ROOT, compute_mean_abs_error
from helpers.survey_images import CHART_CORNERS, draw_chart, simulate_photo
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from phys_mamba_ros import Calibration, PhysMambaError, Restorer, calibrate
from phys_mamba_ros.calibration.chart_detection import iter_patch_layouts
from phys_mamba_ros.calibration.color_chart import REFERENCE_PATCH_COLORS, compute_chart_error
from phys_mamba_ros.calibration.color_matrix import fit_color_matrix
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.kernels import reference
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.restoration.color_calibration import hash_checkpoints
from phys_mamba_ros.runtime.graphs import create_onnx_session

STORED = REPOSITORY_ROOT / "test/stored/calibration_1_shipped.yaml"
RELEASED = checkpoint.RELEASED_CHECKPOINTS["0.6.0"]
BOXES = next(iter_patch_layouts(np.float32(CHART_CORNERS).reshape(4, 2)))
needs_detector = pytest.mark.skipif(not hasattr(cv2, "mcc"), reason="this OpenCV has no chart detector")


@pytest.fixture(scope="module")
def chart(clip):
    return simulate_photo(draw_chart(clip[0][1]))


@pytest.fixture
def photo_directory(tmp_path, chart, underwater_frame):
    for name, rgb in (("1.png", underwater_frame), ("2.png", chart)):
        image_io.write_photo(tmp_path / "dive" / name, image_io.Photo(rgb))
    return tmp_path / "dive"


@pytest.fixture
def updated_weights(tmp_path, monkeypatch):
    """Replace the shipped checkpoints with others of the same architecture."""
    for path in set(checkpoint.BUNDLED_CHECKPOINTS.values()):
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
        tensors = {name: (0.9 * value).astype(value.dtype) for name, value in load_file(path).items()}
        save_file(tensors, tmp_path / path.name, metadata)
    for look, path in list(checkpoint.BUNDLED_CHECKPOINTS.items()):
        monkeypatch.setitem(checkpoint.BUNDLED_CHECKPOINTS, look, tmp_path / path.name)


def test_chart_calibration_generalizes_to_another_frame(restorer, clip, chart):
    result = calibrate(restorer, chart, CHART_CORNERS)
    other = simulate_photo(draw_chart(clip[0][1][::-1]), 0.9)
    calibrated = Restorer(device="cpu", calibration=result.calibration)
    assert result.after < 5 < result.before
    assert (
        compute_chart_error(calibrated.restore(other), BOXES) < 5 < compute_chart_error(restorer.restore(other), BOXES)
    )
    assert compute_chart_error(calibrated.locked([chart]).restore(chart), BOXES) < 5
    assert np.ptp(calibrated.restore(chart[..., [1, 1, 1]]), axis=2).max() == 0


def test_calibrate_accepts_any_corner_order_and_uint16(restorer, chart):
    reordered_corners = np.roll(np.reshape(CHART_CORNERS, (4, 2))[::-1], 1, 0).ravel()
    expected = calibrate(restorer, chart, CHART_CORNERS).after
    assert calibrate(restorer, chart * np.uint16(257), reordered_corners).after == pytest.approx(expected, abs=0.2)


def test_grey_card_calibration_neutralizes_card(restorer, chart):
    calibration = calibrate(restorer, chart, grey_card=BOXES[21]).calibration
    for look in restorer.looks:
        card = Restorer(device="cpu", look=look, calibration=calibration).restore(chart)[160:170, 170:180]
        assert np.ptp(np.median(card, (0, 1))) <= 2


@needs_detector
def test_calibrate_command_writes_file_for_restore(cli, photo_directory, tmp_path, chart):
    file = tmp_path / "dive.yaml"
    process = cli("calibrate", photo_directory, file)
    assert process.returncode == 0 and "chart error" in process.stdout
    process = cli("restore", photo_directory, tmp_path / "out", "--calibration", file)
    assert "warning" not in process.stderr and compute_chart_error(image_io.read_rgb(tmp_path / "out/2.png"), BOXES) < 5
    assert "exists" in cli("calibrate", photo_directory, file).stderr
    assert "no colour chart was found" in cli("calibrate", photo_directory / "1.png", tmp_path / "none.yaml").stderr


@needs_detector
@pytest.mark.parametrize("shape", [(1, 1, 3), (8, 64, 3)])
def test_tiny_or_narrow_frame_has_no_chart(restorer, shape):
    with pytest.raises(PhysMambaError, match="no colour chart"):
        calibrate(restorer, np.zeros(shape, np.uint8))


@pytest.mark.parametrize(
    "options, cause",
    [
        ([], "has no chart detector"),
        (["--corners", "1,2,3"], "four pairs"),
        (["--corners", "100,60,280,180,280,60,100,180"], "in order around"),
        (["--corners", "0,0,90,0,90,60,0,60"], "not those of a ColorChecker"),
        (["--corners", "0,0,900,0,900,600,0,600"], "not those of a ColorChecker"),
        (["--grey-card", "left"], "must be numbers"),
        (["--grey-card", "0,0,900,9"], "inside the 400x240 frame"),
        (["--grey-card", "0,0,9,9", "--corners", "1"], "not both"),
    ],
)
def test_invalid_chart_options_fail_without_output(cli, photo_directory, tmp_path, monkeypatch, options, cause):
    monkeypatch.delattr(cv2, "mcc", raising=False)
    process = cli("calibrate", photo_directory / "2.png", tmp_path / "a.yaml", *options)
    assert process.returncode == 1 and cause in process.stderr.splitlines()[-1] and not (tmp_path / "a.yaml").exists()


def test_stored_calibration_is_applied_and_exported(cli, underwater_frame, tmp_path, caplog, updated_weights):
    restorer = Restorer(RELEASED["clear"], "cpu", denoise=0)  # The export has no denoising stage.
    matrix = Calibration.read(STORED).matrices["clear"]
    frame = torch.from_numpy(cv2.resize(underwater_frame, (320, 192)))
    calibrated = Restorer(device="cpu", calibration=STORED, denoise=0).restore(frame.numpy())
    assert (
        compute_mean_abs_error(calibrated, cv2.transform(restorer.restore(frame.numpy()), matrix * (1, 1, 1, 255)))
        < 0.6
    )
    assert "using clear-0.6.0.safetensors" in caplog.text and "run `phys-mamba calibrate` again" in caplog.text
    assert "no matrix for the natural look" in caplog.text
    path = tmp_path / "a.onnx"
    assert cli("export", path, "--calibration", STORED).returncode == 0
    (grid,) = create_onnx_session(path.read_bytes()).run(
        ["correction"], {"view": reference.downsample_frame(frame, 64)[None].numpy()}
    )
    assert (
        compute_mean_abs_error(reference.apply_correction(frame, torch.from_numpy(grid[0])).numpy(), calibrated) < 0.05
    )


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("calibration: 1", "calibration: 2", "newer release"),
        ("phys_mamba_calibration", "camera_name", "not a colour calibration"),
        ("1.2000", ".nan", "red must be four numbers"),
        ("1.2000", "1,2", "red must be four numbers"),
        ("green:", "grey:", "green must be four numbers"),
        ("looks", "views", "at least one look"),
    ],
)
def test_corrupt_calibration_is_rejected(tmp_path, old, new, cause):
    path = tmp_path / "a.yaml"
    path.write_text(STORED.read_text().replace(old, new))
    with pytest.raises(PhysMambaError, match=cause):
        Calibration.read(path)


def test_released_checkpoints_have_fingerprint_of_stored_calibration():
    assert hash_checkpoints(RELEASED) == Calibration.read(STORED).weights


@pytest.mark.parametrize("look", ["clear", "vivid"])
@pytest.mark.parametrize("names_file", [False, True])
def test_released_calibration_keeps_colors_after_weights_update(underwater_frame, updated_weights, look, names_file):
    matrices = {look: Calibration.read(STORED).matrices["clear"]}
    expected = Restorer(RELEASED[look], "cpu", look, calibration=Calibration(matrices, "")).restore(underwater_frame)
    fingerprint = hash_checkpoints({look: RELEASED[look]} if names_file else RELEASED)
    weights = checkpoint.get_bundled_checkpoint_path(look) if names_file else None
    actual, with_updated_weights = (
        Restorer(weights, "cpu", look, calibration=Calibration(matrices, value)).restore(underwater_frame)
        for value in (fingerprint, "")
    )
    assert np.array_equal(actual, expected)
    assert not np.array_equal(with_updated_weights, expected)


def test_current_calibration_uses_current_weights_silently(restorer, chart, caplog):
    calibration = calibrate(restorer, chart, grey_card=BOXES[21]).calibration
    assert Restorer(device="cpu", calibration=calibration).weights == checkpoint.BUNDLED_CHECKPOINTS
    assert "calibration" not in caplog.text


def test_calibration_for_other_weights_opens_but_is_not_applied(tmp_path, updated_weights):
    unknown = Calibration.read(STORED.with_name("calibration_1.yaml"))
    assert np.array_equal(unknown.matrices["clear"], Calibration.read(STORED).matrices["clear"])
    user_weights = shutil.copy(checkpoint.get_bundled_checkpoint_path(), tmp_path / "user.safetensors")
    for weights, calibration in ((None, unknown), (user_weights, unknown), (user_weights, STORED)):
        with pytest.raises(PhysMambaError, match="made with other weights"):
            Restorer(weights, "cpu", calibration=calibration)


def test_color_matrix_offset_stays_near_zero():
    reference_colors = REFERENCE_PATCH_COLORS / 255
    assert np.abs(fit_color_matrix((1.25 * reference_colors - 0.2).clip(0, 1), reference_colors)[:, 3]).max() < 0.06
