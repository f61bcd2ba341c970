import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from helpers import labeled_datasets
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from phys_mamba_ros import Detector, PhysMambaError, Restorer
from phys_mamba_ros.datasets.labels.annotations import LabeledBox
from phys_mamba_ros.detection.detector import DEFAULT_DETECTOR_PATH, Detections, load_yolo_model
from phys_mamba_ros.evaluation.detection.average_precision import AveragePrecisionAccumulator
from phys_mamba_ros.model import checkpoint

CLASSES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def detector():
    return Detector(device="cpu")


@pytest.fixture(scope="module")
def coco(labeled_scenes, tmp_path_factory):
    return labeled_datasets.write_coco_dataset(tmp_path_factory.mktemp("coco"), labeled_scenes)


def generate_random_images(seed):
    """Crowded, with tied scores, ignored regions, empty images, and a class that has no objects."""
    rng = np.random.default_rng(seed)
    images = []
    for _ in range(25):
        starts = rng.integers(0, 60, (rng.integers(0, 7), 2))
        corners = np.hstack([starts, starts + rng.integers(10, 40, starts.shape)]).astype(float)
        labels = [LabeledBox(CLASSES[rng.integers(2)], tuple(box), rng.random() < 0.15) for box in corners]
        predictions = [box for box in labels for _ in range(rng.choice([0, 1, 2, 70], p=[0.2, 0.5, 0.27, 0.03]))]
        predictions += [LabeledBox(CLASSES[rng.integers(3)], (5, 5, 30, 30)) for _ in range(rng.integers(2))]
        moved = np.reshape([box.corners for box in predictions], (-1, 4)) + rng.integers(-3, 4, (len(predictions), 4))
        images.append(
            (labels, Detections(moved, rng.random(len(predictions)).round(1), [box.name for box in predictions]))
        )
    return images


def compute_pycocotools_map(images):
    def build_annotation(number, name, corners):
        left, top, right, bottom = map(float, corners)
        box = [left, top, right - left, bottom - top]
        return {"image_id": number, "category_id": CLASSES.index(name), "bbox": box, "area": box[2] * box[3]}

    labels = [
        build_annotation(n, b.name, b.corners) | {"iscrowd": int(b.ignored)}
        for n, (t, _) in enumerate(images)
        for b in t
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": number} for number in range(len(images))],
        "categories": [{"id": number} for number in range(3)],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(labels, 1)],
    }
    ground_truth.createIndex()
    detections = [
        build_annotation(n, c, b) | {"score": s} for n, (_, f) in enumerate(images) for b, s, c in zip(*f, strict=True)
    ]
    scorer = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[[1, 0]]


def build_accumulator(images):
    accumulator = AveragePrecisionAccumulator(CLASSES)
    for labels, detections in images:
        accumulator.add_image(labels, detections)
    return accumulator


@pytest.mark.parametrize("seed", range(6))
def test_map_matches_pycocotools(seed):
    images = generate_random_images(seed)
    assert build_accumulator(images).compute_map()[0] == pytest.approx(compute_pycocotools_map(images), abs=1e-9)


def test_bootstrap_weight_equals_repeating_image():
    rng = np.random.default_rng(0)
    images = [
        (labels, detections._replace(scores=rng.random(len(detections.scores))))
        for labels, detections in generate_random_images(9)
    ]
    counts = rng.integers(0, 4, len(images))
    repeated = [image for image, count in zip(images, counts, strict=True) for _ in range(count)]
    assert build_accumulator(images).compute_map(counts[None].astype(float))[0] == pytest.approx(
        compute_pycocotools_map(repeated)
    )


def test_boxes_are_in_frame_pixels_and_match_ultralytics(detector, labeled_scenes, restorer):
    rgb = restorer.restore(labeled_scenes["test"][0][0])
    for frame in (rgb, cv2.resize(rgb, (1920, 1080))):
        detections = detector.detect(frame)
        (expected,) = load_yolo_model(None)(frame[..., ::-1].copy(), conf=0.25, verbose=False)
        assert "seaurchin" in detections.names and np.allclose(detections.corners, expected.boxes.xyxy, atol=0.5)
    assert detector.detect(np.zeros((1, 900, 3), np.uint8)).corners.shape[1] == 4


@pytest.mark.parametrize("shape", [(300, 400), (500, 130), (32, 32)])
def test_onnx_runtime_agrees_with_pytorch_at_any_size(labeled_scenes, shape, monkeypatch):
    rgb = cv2.resize(labeled_scenes["test"][0][0], shape[::-1])
    (expected,) = load_yolo_model(None)(rgb[..., ::-1].copy(), conf=0.002, imgsz=512, verbose=False)
    detector = Detector(device="cpu", threshold=0.002, image_size=512)
    monkeypatch.delattr(torch.nn.Conv2d, "forward")
    detections = detector.detect(rgb)
    assert len(expected) and np.allclose(detections.scores[:5], expected.boxes.conf[:5], atol=1e-4)
    assert np.allclose(detections.corners[:5], expected.boxes.xyxy[:5], atol=0.1)
    assert detections.names == [expected.names[int(index)] for index in expected.boxes.cls]


def test_included_weights_are_small_and_hold_no_paths():
    data = DEFAULT_DETECTOR_PATH.read_bytes()
    assert len(data) < 7e6 and b"/tmp/" not in data and b"/home/" not in data


def test_invalid_model_files_are_rejected(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Hostile()}, tmp_path / "code.pt")
    (tmp_path / "cut.pt").write_bytes(DEFAULT_DETECTOR_PATH.read_bytes()[:9999])
    for name, cause in (("code.pt", "cannot load"), ("cut.pt", "cannot load"), ("yolov8n.pt", "no such file")):
        with pytest.raises(PhysMambaError, match=cause):
            Detector(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["bob's/best.pt", "yolov5s.pt"])
def test_model_path_is_loaded_verbatim(name, tmp_path, detector):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(DEFAULT_DETECTOR_PATH.read_bytes())
    assert Detector(path).classes == detector.classes


def test_exported_model_uses_its_fixed_size(tmp_path, labeled_scenes, restorer):
    path = tmp_path / "copy.pt"
    path.write_bytes(DEFAULT_DETECTOR_PATH.read_bytes())
    exported = Detector(load_yolo_model(path).export(format="onnx", imgsz=352, simplify=False))
    rgb = labeled_scenes["test"][0][0]
    assert exported.image_size == 352 and "seaurchin" in exported.detect(restorer.restore(rgb)).names
    with pytest.raises(PhysMambaError, match="352 pixels only"):
        exported.image_size = 640


def test_json_never_overwrites_labels(cli, coco):
    path = coco / "annotations/instances_test.json"
    before = path.read_bytes()
    assert (
        "other than results" in cli("evaluate-detection", coco, "--json", path, "--force").stderr
        and path.read_bytes() == before
    )


def test_missing_ultralytics_reports_install_command(cli, coco, monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    result = cli("evaluate-detection", coco)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "pip install '.[detect]'" in result.stderr


def test_detection_and_training_stay_offline_and_keep_thread_counts(coco, tmp_path):
    script = f"""
import sys, cv2, numpy, torch
tried = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and tried.append(event))
torch.set_num_threads(3), cv2.setNumThreads(3)
from pathlib import Path
from phys_mamba_ros import Detector
from phys_mamba_training.detection.detector_training import train_detector
from phys_mamba_training.detection.detection_data import read_detection_splits
from phys_mamba_training.detection.mixture import ImageMixture
data, raw = read_detection_splits(Path({str(coco)!r})), ImageMixture("raw", None, "cpu", None)
best = train_detector(data, Path("run"), raw, "yolov8n.yaml", ["epochs=1", "imgsz=64"], "cpu")
Detector(best).detect(numpy.zeros((48, 64, 3), "u1"))
print(tried, torch.get_num_threads(), cv2.getNumThreads())
"""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "YOLO"))}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=clean, text=True)
    assert output.splitlines()[-1] == "[] 3 3" and [path.name for path in tmp_path.iterdir()] == ["run"]


def test_label_formats_give_same_scores(cli, labeled_scenes, coco, tmp_path):
    results = []
    for root in (
        coco,
        labeled_datasets.write_yolo_dataset(tmp_path / "yolo", labeled_scenes),
        labeled_datasets.write_voc_dataset(tmp_path / "voc", labeled_scenes),
    ):
        assert cli("evaluate-detection", root, "--json", tmp_path / "out.json", "--force").returncode == 0
        results.append(json.loads((tmp_path / "out.json").read_text()))
    first = results[0]
    assert first["images"] == 10 and list(first["classes"]) == ["seaurchin"] and 0.3 < first["map50"]["restored"] <= 1
    assert all(other["map50"] == pytest.approx(first["map50"]) for other in results)
    assert set(first["detector_trained_on"].split(",")) >= {"raw", "clear", "natural", "vivid"}
    assert f"trained on {first['detector_trained_on']} images" in first["note"]
    change = first["difference"]["restored"]["map50"]
    assert change["value"] == pytest.approx(first["map50"]["restored"] - first["map50"]["raw"])
    assert change["interval"][0] <= change["value"] <= change["interval"][1]


def test_evaluate_detection_with_compared_methods_and_unknown_classes(cli, labeled_scenes, tmp_path):
    root = labeled_datasets.write_yolo_dataset(tmp_path / "set", labeled_scenes)
    (root / "data.yaml").write_text("test: test/images\nnames: [urchin, <b>crab</b>]")
    for number, (image, _) in enumerate(labeled_scenes["test"]):
        labeled_datasets.write_file(tmp_path / "copy" / f"{number}.bmp", image)
        labeled_datasets.write_file(tmp_path / "large" / f"{number}.png", cv2.resize(image, None, fx=2, fy=2))
    (root / "test/images/9.png").write_bytes(b"damaged")
    outputs = "--json", tmp_path / "out.json", "--report", tmp_path / "out.html"
    others = "--baselines", "--compare", tmp_path / "copy", "--compare", tmp_path / "large"
    result = cli("evaluate-detection", root, *others, *outputs)
    assert result.returncode == 1 and "9.png" in result.stderr and "left out: <b>crab</b>" in result.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    page = (tmp_path / "out.html").read_text()
    assert results["images"] == 9 and list(results["map50"]) == [
        "raw",
        "restored",
        "grey_world",
        "clahe",
        "balanced_clahe",
        "copy",
        "large",
    ]
    assert results["difference"]["copy"]["map50"] == {"value": 0, "interval": [0, 0]}
    assert results["map50"]["large"] == pytest.approx(results["map50"]["raw"], abs=0.15)
    assert "&lt;b&gt;crab" in page and "<b>crab" not in page and page.count("<polyline") == 7
    (root / "data.yaml").write_text("test: test/images\nnames: [crab]")
    assert "no class of the labels (crab)" in cli("evaluate-detection", root).stderr


def test_train_detector_resumes_and_validates_run_directory(cli, coco, tmp_path, monkeypatch):
    from ultralytics.engine.trainer import BaseTrainer

    command = "train-detector", coco, "epochs=2", "imgsz=64", "--model", "shipped", "--output", tmp_path / "run"
    assert "no such file" in cli("train-detector", tmp_path / "typo", *command[2:]).stderr
    assert "error: ultralytics" in cli(*command, "optimizer=typo").stderr
    with monkeypatch.context() as patch:
        save = BaseTrainer.save_model
        patch.setattr(BaseTrainer, "save_model", lambda self: (save(self), sys.exit(9)))
        assert cli(*command).returncode == 9
    result = cli(*command)
    assert result.returncode == 0 and "epoch 2" in result.stderr and "epoch 1" not in result.stderr
    (tmp_path / "run/detector.pt").unlink()
    assert cli(*command).returncode == 0
    trained = Detector(tmp_path / "run/detector.pt")
    assert (trained.classes, trained.image_size) == (["seacucumber", "seaurchin", "scallop"], 64)
    assert trained.trained_on == "raw,recoloured"
    assert "other settings" in cli(*command, "--images", "raw").stderr
    assert "training settings" in cli("train-detector", coco, "epoch=2").stderr


def test_detect_look_training_leaves_other_looks_unchanged(cli, coco, tmp_path, underwater_frame, restorer):
    result = cli("train", "detect", "steps=3", "batch=2", "warmup=0", "--data", coco, "--output", tmp_path)
    assert result.returncode == 0 and "validation mAP@0.5" in result.stdout
    tuned = Restorer(tmp_path / "best.safetensors", backend="numba")
    assert tuned.looks == ("clear", "detect")
    assert np.abs(tuned.restore(underwater_frame).astype(int) - restorer.restore(underwater_frame)).max() <= 1
    last = torch.load(tmp_path / "resume.ckpt", weights_only=True)["state_dict"]["network.looks.weight"]
    assert torch.equal(
        last[:1], checkpoint.load_network(checkpoint.get_bundled_checkpoint_path()).looks.weight
    ) and not torch.allclose(last[1], last[0], atol=0.01)


@pytest.mark.parametrize("record", ['{"name": "someone else\'s"}', '{\n "data": "x",\n "input": "raw"}'])
def test_train_detector_never_deletes_dataset(cli, coco, tmp_path, record):
    shutil.copytree(coco, tmp_path / "data")
    (tmp_path / "run.json").write_text(record)
    assert "choose another --output" in cli("train-detector", tmp_path / "data", "--output", tmp_path).stderr
    assert (tmp_path / "data/annotations").is_dir()


def test_settings_are_validated_on_assignment(detector):
    for name in ("threshold", "iou"):
        with pytest.raises(PhysMambaError, match=f"{name} must be a number from 0 to 1"):
            setattr(detector, name, 25)
