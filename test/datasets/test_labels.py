import json
import shutil

import numpy as np
import pytest
from helpers import labeled_datasets
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.datasets import labels
from phys_mamba_ros.detection.class_names import normalize_class_name
from phys_mamba_ros.io.image import image_io

LABEL_FILES = {
    labeled_datasets.write_coco_dataset: ["annotations/instances_test.json"],
    labeled_datasets.write_yolo_dataset: ["data.yaml", "test/labels/0.txt"],
    labeled_datasets.write_voc_dataset: ["Annotations/test0.xml", "ImageSets/Main/test.txt"],
}
WRITERS_AND_FILES = [(write, name) for write, names in LABEL_FILES.items() for name in names]


def assert_split_matches(source, scenes, split=None):
    dataset, _ = labels.read_labeled_split(source, split)
    assert len(dataset.images) == len(scenes)
    for image, (pixels, boxes) in zip(dataset.images, scenes, strict=True):
        actual = image.get_pixel_boxes(labeled_datasets.WIDTH, labeled_datasets.HEIGHT)
        assert np.array_equal(image_io.read_rgb(image.path), pixels)
        assert [normalize_class_name(box.name) for box in actual] == ["seaurchin"] * len(boxes)
        assert np.allclose([box.corners for box in actual], [box[1:] for box in boxes])


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("write", LABEL_FILES)
def test_formats_give_same_boxes_and_include_empty_images(write, labeled_scenes, tmp_path):
    root = write(tmp_path / "test" / "unpacked [1]" / "set", labeled_scenes)
    assert_split_matches(root, labeled_scenes["test"])
    assert_split_matches(root.parent, labeled_scenes["train"], "train")
    with pytest.raises(PhysMambaError, match="no val split; choose one of test, train"):
        labels.read_labeled_split(root, "val")


def test_source_may_be_label_file_or_single_split(labeled_scenes, tmp_path):
    root = labeled_datasets.write_coco_dataset(tmp_path / "coco", labeled_scenes)
    assert_split_matches(root / "annotations/instances_train.json", labeled_scenes["train"])
    assert_split_matches(
        labeled_datasets.write_yolo_dataset(tmp_path / "yolo", labeled_scenes) / "data.yaml", labeled_scenes["test"]
    )
    assert_split_matches(
        labeled_datasets.write_coco_dataset(tmp_path / "one", {"valid": labeled_scenes["test"]}), labeled_scenes["test"]
    )
    shutil.copy(root / "annotations/instances_test.json", root / "test_old.json")
    with pytest.raises(PhysMambaError, match="could be the labels"):
        labels.read_labeled_split(root)


@pytest.mark.parametrize(("write", "name"), WRITERS_AND_FILES)
def test_label_files_with_bom_crlf_or_utf16(write, name, labeled_scenes, tmp_path):
    path = write(tmp_path, labeled_scenes) / name
    text = path.read_text()
    path.write_bytes((text + "\n\n").replace("\n", " \r\n").encode("utf-8-sig"))
    assert_split_matches(tmp_path, labeled_scenes["test"])
    path.write_bytes(text.encode("utf-16"))
    if path.suffix == ".txt":
        with pytest.raises(PhysMambaError, match="save it as UTF-8"):
            labels.read_labeled_split(tmp_path)
    else:
        assert_split_matches(tmp_path, labeled_scenes["test"])


@pytest.mark.parametrize(
    "text",
    [
        "path: C:\\Users\\me\\urchins\ntest: test\\images\nnames:\n  0: urchin\n  1: no\n  2: 7",
        "path: ../datasets/urchins  # moved\nval:\ntest: [test/images]\nnames: [海胆]",
        "test: /home/someone/set/test/images\nnames:\n- 1B",
        "test: list.txt\nnames: {'0': Echinus}",
        "names: [sea-urchins]",
        "names: [\uff45chinus]",
    ],
)
def test_data_yaml_variants(text, labeled_scenes, tmp_path):
    root = labeled_datasets.write_yolo_dataset(tmp_path, labeled_scenes)
    (root / "list.txt").write_text("".join(f".\\test\\images\\{number}.png\n" for number in range(10)))
    (root / "data.yaml").write_text(text, "utf-8")
    assert_split_matches(root, labeled_scenes["test"])


@pytest.mark.parametrize(
    "line",
    [
        "0 0.5 0.5 0.25 0.5", "0.0\t.5\t5e-1\t0.25\t0.50", "0,0.5,0.5,0.25,0.5", "0, 0.5, 0.5, 0.25, 0.5",
        "0 0,5 0,5 0,25 0,5", "0;0,5;0,5;0,25;0,5", "0 0.375 0.25 0.625 0.5 0.5 0.75  # a polygon",
    ],
)  # fmt: skip
def test_yolo_line_variants(line, labeled_scenes, tmp_path):
    (labeled_datasets.write_yolo_dataset(tmp_path, labeled_scenes) / "test/labels/0.txt").write_text(line)
    assert [box.corners for box in labels.read_labeled_split(tmp_path)[0].images[0].get_pixel_boxes(400, 300)] == [
        (150, 75, 250, 225)
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 200 150 40 40", "not pixels"), ("3 .5 .5 .1 .1", "class 3 is not among"), ("0 .5 .5 .1", "has 4 numbers"),
        ("0 .5 .5 .1 .1 .9", "has 6 numbers"), ("urchin .5 .5 .1 .1", "not a class number"),
        ("0 nan .5 .1 .1", "finite"),
    ],
)  # fmt: skip
def test_invalid_yolo_line_reports_file_and_line(line, cause, labeled_scenes, tmp_path):
    (labeled_datasets.write_yolo_dataset(tmp_path, labeled_scenes) / "test/labels/3.txt").write_text(f"\n{line}")
    with pytest.raises(PhysMambaError, match=f"3.txt, line 2: .*{cause}"):
        labels.read_labeled_split(tmp_path)


def test_splits_are_read_from_list_files(labeled_scenes, tmp_path):
    voc = labeled_datasets.write_voc_dataset(tmp_path / "cvat", labeled_scenes)
    (voc / "ImageSets/Main/test.txt").rename(voc / "ImageSets/Main/Test.txt")
    (voc / "classes.txt").write_text("echinus")
    assert_split_matches(voc, labeled_scenes["test"])
    darknet = labeled_datasets.write_yolo_dataset(
        tmp_path / "darknet", {"all": labeled_scenes["train"] + labeled_scenes["test"]}
    )
    (darknet / "data.yaml").unlink()
    (darknet / "obj.names").write_text("echinus")
    for split, start in (("train", 0), ("valid", 10)):
        (darknet / f"{split}.txt").write_text("".join(f"data/obj/{start + n}.png\n" for n in range(10)))
    assert_split_matches(darknet, labeled_scenes["test"], "val")


def test_nearest_classes_file_and_external_path_are_used(labeled_scenes, tmp_path):
    root = labeled_datasets.write_yolo_dataset(tmp_path / "a", labeled_scenes)
    other = labeled_datasets.write_yolo_dataset(tmp_path / "b", {"test": labeled_scenes["train"]})
    (other / "list.txt").write_text("".join(f"./test/images/{n}.png\n" for n in range(10)))
    for entry in ("test/images", "list.txt"):
        (root / "data.yaml").write_text(f"path: {other}\ntest: {entry}\nnames: [urchin]")
        assert_split_matches(root, labeled_scenes["train"])
    (root / "data.yaml").unlink()
    (root / "classes.txt").write_text("scallop\nechinus")
    (root / "test/labels/classes.txt").write_text("echinus\nscallop")
    assert_split_matches(root, labeled_scenes["test"])


def test_inconsistent_labels_are_rejected(labeled_scenes, tmp_path):
    root = labeled_datasets.write_coco_dataset(tmp_path / "coco", labeled_scenes)
    with pytest.raises(PhysMambaError, match="is 300x400 when upright, but was labelled as 400x300"):
        labels.read_labeled_split(root)[0].images[0].get_pixel_boxes(300, 400)
    (root / "images/test/3.png").unlink()  # The training image of that name must not be used instead.
    with pytest.raises(PhysMambaError, match=r"3\.png"):
        labels.read_labeled_split(root)
    replace_in_file(root / "annotations/instances_train.json", '"category_id": 2', '"category_id": 0')
    with pytest.raises(PhysMambaError, match="category 0, which is not listed"):
        labels.read_labeled_split(root, "train")
    (labeled_datasets.write_voc_dataset(tmp_path / "voc", labeled_scenes) / "Annotations/test0.xml").write_text("")
    with pytest.raises(PhysMambaError, match=r"test0\.xml: not valid"):
        labels.read_labeled_split(tmp_path / "voc")
    shutil.rmtree(labeled_datasets.write_yolo_dataset(tmp_path / "yolo", labeled_scenes) / "test/labels")
    with pytest.raises(PhysMambaError, match="no label files"):
        labels.read_labeled_split(tmp_path / "yolo")


@pytest.mark.parametrize(("write", "name"), WRITERS_AND_FILES)
def test_corrupted_label_file_is_read_or_rejected(write, name, labeled_scenes, tmp_path):
    path = write(tmp_path, {"test": labeled_scenes["test"][:2]}) / name
    original = path.read_bytes()
    pieces = st.sampled_from([b"null", b"[]", b"{}", b"-1", b"1e999", b'"', b"\0", b"\n", b": ", b"- ", b"*a", b"/"])

    @settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, len(original)), st.integers(0, 12), pieces | st.binary(max_size=3))
    def check_corruption(start, length, piece):
        path.write_bytes(original[:start] + piece + original[start + length :])
        try:
            dataset, _ = labels.read_labeled_split(tmp_path)
        except PhysMambaError as error:
            assert str(tmp_path) in str(error)
        else:
            assert all(np.isfinite(box.corners).all() for image in dataset.images for box in image.boxes)

    check_corruption()


def test_real_coco_and_voc_samples(data_directory):
    dataset, split = labels.read_labeled_split(data_directory / "uodd_sample")
    listed = json.loads((data_directory / "uodd_sample/annotations/coco/instances_val.json").read_text())
    assert (split, len(dataset.images)) == ("val", 40)
    assert sum(len(image.boxes) for image in dataset.images) == len(listed["annotations"])
    dataset, _ = labels.read_labeled_split(data_directory / "voc_sample")
    assert (len(dataset.images), sum(len(image.boxes) for image in dataset.images)) == (12, 39)


def test_missing_test_directory_does_not_resolve_to_all_images(underwater_frame, tmp_path):
    image_io.write_photo(tmp_path / "images/train/a.png", image_io.Photo(underwater_frame))
    (tmp_path / "images/train/a.txt").write_text("0 .5 .5 .2 .2")
    (tmp_path / "data.yaml").write_text("train: images/train\ntest: ../test/images\nnames: [scallop]\n")
    with pytest.raises(PhysMambaError, match="'../test/images' is not there"):
        labels.read_labeled_split(tmp_path, "/data/test")
    (tmp_path / "data.yaml").write_text("test: /home/me/urchin_test/images\nnames: [scallop]\n")
    assert len(labels.read_labeled_split(tmp_path)[0].images) == 1
