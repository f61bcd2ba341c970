import pickle
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from helpers import labeled_datasets

from phys_mamba_ros import Detector, PhysMambaError, Restorer
from phys_mamba_ros.detection.detector import DEFAULT_DETECTOR_PATH, load_yolo_model, resize_for_detector
from phys_mamba_ros.evaluation.baselines import BASELINES
from phys_mamba_ros.model import checkpoint

FAST_RESTORER_ARGUMENTS = "--images", "raw:restorer", "--restorer-steps", 2


@pytest.fixture(scope="module")
def coco(labeled_scenes, tmp_path_factory):
    return labeled_datasets.write_coco_dataset(tmp_path_factory.mktemp("coco"), labeled_scenes)


def write_model_with_restorer(path, data):
    torch.save(load_yolo_model(None).ckpt | {"restorer": torch.frombuffer(bytearray(data), dtype=torch.uint8)}, path)
    return path


def test_frame_is_resized_then_restored_by_embedded_restorer(tmp_path, labeled_scenes):
    detector = Detector(
        write_model_with_restorer(tmp_path / "mine.pt", checkpoint.get_bundled_checkpoint_path("natural").read_bytes()),
        "cpu",
    )
    large = cv2.resize(labeled_scenes["test"][0][0], (1152, 864))
    actual = detector.detect(large)
    default_detector = Detector(device="cpu")
    expected = default_detector.detect(
        Restorer(device="cpu", look="natural").restore(resize_for_detector(large, 1 / 3))
    )
    assert detector.prefers_raw and expected.names and actual.names == expected.names
    assert np.allclose(actual.scores, expected.scores) and np.allclose(actual.corners, 3 * expected.corners)
    assert detector.detect(np.zeros((1, 900, 3), np.uint8)).corners.shape[1] == 4
    detector.restorer = None
    assert np.allclose(detector.detect(large).scores, default_detector.detect(large).scores)


def test_pickle_preserves_detector_settings_and_restorer(tmp_path, labeled_scenes):
    model_path = write_model_with_restorer(
        tmp_path / "mine.pt", checkpoint.get_bundled_checkpoint_path("natural").read_bytes()
    )
    detector = Detector(model_path, "cpu", threshold=0.05, iou=0.5, image_size=256)
    detector.restorer.strength = 0.5
    rgb = labeled_scenes["test"][0][0]
    expected = detector.detect(rgb)
    actual = pickle.loads(pickle.dumps(detector)).detect(rgb)
    assert expected.names and actual.names == expected.names
    assert np.allclose(actual.scores, expected.scores)


def test_detector_prefers_raw_frames_unless_trained_on_restored_frames():
    from phys_mamba_training.detection.mixture import AUGMENTATIONS

    detector = Detector(device="cpu")
    assert not detector.prefers_raw
    for trained_on in (None, "raw", "raw,recoloured", "simulated+clahe", *BASELINES, *AUGMENTATIONS):
        detector.trained_on = trained_on
        assert detector.prefers_raw, trained_on
    for trained_on in ("restored", "raw,vivid", "raw,simulated+clear", "custom_look"):
        detector.trained_on = trained_on
        assert not detector.prefers_raw, trained_on


def test_damaged_embedded_restorer_reports_model_path(tmp_path):
    with pytest.raises(PhysMambaError, match="restorer in .*mine.pt: not a whole safetensors file"):
        Detector(
            write_model_with_restorer(tmp_path / "mine.pt", checkpoint.get_bundled_checkpoint_path().read_bytes()[:-9])
        )


def test_zero_epochs_trains_only_restorer(cli, coco, tmp_path):
    assert (
        cli(
            "train-detector", coco, "epochs=0", *FAST_RESTORER_ARGUMENTS, "--model", "shipped", "--output", tmp_path
        ).returncode
        == 0
    )
    before, after = (
        load_yolo_model(path).model.state_dict() for path in (DEFAULT_DETECTOR_PATH, tmp_path / "detector.pt")
    )
    assert all(torch.equal(value, after[name]) for name, value in before.items())
    detector = Detector(tmp_path / "detector.pt")
    assert (detector.image_size, detector.restorer.looks) == (384, ("detect",))
    assert Detector(tmp_path / "without_restorer.pt").restorer is None
    trained_weights, initial_weights = (
        checkpoint.read_checkpoint(path).weights
        for path in (tmp_path / "restorer/best.safetensors", checkpoint.get_bundled_checkpoint_path())
    )
    assert 0 < np.abs(trained_weights["downs.0.weight"] - initial_weights["downs.0.weight"]).max() < 0.01
    assert str(tmp_path).encode() not in (tmp_path / "detector.pt").read_bytes()
    look = cli("train", "detect", f"detection.model={tmp_path}/detector.pt", "--data", coco, "--output", tmp_path / "l")
    assert look.returncode == 1 and "has its own restorer" in look.stderr


def test_run_resumes_in_restorer_stage(cli, coco, tmp_path, monkeypatch):
    from phys_mamba_training.detection.detect_look import DetectLookModule

    command = "train-detector", coco, "epochs=1", "imgsz=64", *FAST_RESTORER_ARGUMENTS, "--output", tmp_path
    with monkeypatch.context() as patch:
        patch.setattr(DetectLookModule, "training_step", lambda self, batch: sys.exit(9))
        assert cli(*command).returncode == 9 and not (tmp_path / "detector.pt").exists()
    assert "other settings" in cli(*command, "--restorer-steps", 3).stderr
    result = cli(*command)
    assert result.returncode == 0 and "epoch 1" not in result.stderr and "step 2" in result.stderr
    assert Detector(tmp_path / "detector.pt").restorer


def test_restorer_inputs_are_augmented(labeled_scenes):
    from phys_mamba_training.detection.detect_look import _preprocess_frame

    rgb = labeled_scenes["test"][0][0]
    rng = np.random.default_rng(0)
    assert np.array_equal(_preprocess_frame(4096, 0, rgb, rng), rgb)
    met = np.array([_preprocess_frame(64, 0.6, rgb, rng) for _ in range(40)])
    unchanged = (met == _preprocess_frame(64, 0, rgb, rng)).all((1, 2, 3))
    assert max(met.shape[1:]) == 64 and 0 < unchanged.sum() < 15 and met.mean((1, 2)).std(0).min() > 15


def test_missing_train_extra_rejects_only_restorer_training(coco, tmp_path):
    script = "import sys; sys.modules['lightning'] = None; from phys_mamba_ros.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "train-detector",
        coco,
        "epochs=1",
        "imgsz=64",
        "--output",
        tmp_path / "run",
    ]
    result = subprocess.run([*command, "--images", "raw:restorer"], capture_output=True, text=True)
    assert result.returncode == 1 and "pip install '.[train]'" in result.stderr and not (tmp_path / "run").exists()
    assert subprocess.run(command).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("epochs=0", "--images", "raw", "--model", "shipped"), "must end in :restorer"),
        (("epochs=0", *FAST_RESTORER_ARGUMENTS), "must be a .pt file"),
        (("epochs=-1",), "0 or more"),
        (("--images", "raw:clear"), "only the word restorer"),
    ],
)
def test_invalid_training_arguments_are_rejected_before_training(cli, coco, tmp_path, arguments, cause):
    result = cli("train-detector", coco, *arguments, "--output", tmp_path / "run")
    assert result.returncode == 1 and cause in result.stderr and not (tmp_path / "run").exists()
