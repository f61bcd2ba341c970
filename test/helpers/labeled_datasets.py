"""Renders a small labelled data set, and writes it in the layout of each label format."""

import json

import cv2
import numpy as np

from phys_mamba_ros.io.image import image_io

WIDTH = 400
HEIGHT = 300
NAMES = ["holothurian", "echinus", "scallop"]


def render_labeled_scene(background, seed):
    """Sea urchins on the seabed: the image, and (class, left, top, right, bottom) for each. Every fifth has none."""
    rng = np.random.default_rng(seed)
    image = cv2.resize(np.roll(background[60:], 37 * seed, 1), (WIDTH, HEIGHT))
    boxes = []
    for column in range(0 if seed % 5 == 4 else 4):
        x = 50 + 100 * column + int(rng.integers(-15, 15))
        y = int(rng.integers(40, 260))
        radius = int(rng.integers(16, 26))
        dark = tuple(int(0.35 * level) for level in image[y, x])
        cv2.circle(image, (x, y), int(0.7 * radius), dark, cv2.FILLED, cv2.LINE_AA)
        for angle in rng.uniform(0, 2 * np.pi, 70):
            cv2.line(image, (x, y), (round(x + radius * np.cos(angle)), round(y + radius * np.sin(angle))), dark)
        boxes.append((1, x - radius, y - radius, x + radius, y + radius))
    return cv2.GaussianBlur(image, (0, 0), 1.2), boxes


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        image_io.write_photo(path, image_io.Photo(content))
    else:
        path.write_text(content, "utf-8")


def write_coco_dataset(root, splits):
    """As DUO: ids from 1, and the same file names in each split."""
    for split, scenes in splits.items():
        fields = {"categories": [{"id": i + 1, "name": name} for i, name in enumerate(NAMES)], "images": []}
        fields["annotations"] = []
        for index, (image, boxes) in enumerate(scenes):
            write_file(root / "images" / split / f"{index}.png", image)
            fields["images"].append({"id": index + 1, "file_name": f"{index}.png", "width": WIDTH, "height": HEIGHT})
            fields["annotations"] += [
                {"image_id": index + 1, "category_id": class_id + 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
                for class_id, x0, y0, x1, y1 in boxes
            ]
        write_file(root / "annotations" / f"instances_{split}.json", json.dumps(fields))
    return root


def write_yolo_dataset(root, splits):
    """As Roboflow exports it, with the classes in another order under other names."""
    lines = ["nc: 3", "names: ['Sea Urchin', 'scallops', 'sea_cucumber']"]
    for split, scenes in splits.items():
        lines.append(f"{split}: ../{split}/images")
        for index, (image, boxes) in enumerate(scenes):
            write_file(root / split / "images" / f"{index}.png", image)
            rows = [
                (
                    (class_id - 1) % 3,
                    (x0 + x1) / 2 / WIDTH,
                    (y0 + y1) / 2 / HEIGHT,
                    (x1 - x0) / WIDTH,
                    (y1 - y0) / HEIGHT,
                )
                for class_id, x0, y0, x1, y1 in boxes
            ]
            if rows:
                write_file(
                    root / split / "labels" / f"{index}.txt", "".join(" ".join(map(str, r)) + "\n" for r in rows)
                )
    write_file(root / "data.yaml", "\n".join(lines) + "\n")
    return root


def write_voc_dataset(root, splits):
    for split, scenes in splits.items():
        for index, (image, boxes) in enumerate(scenes):
            write_file(root / "JPEGImages" / f"{split}{index}.png", image)
            objects = "".join(
                f"<object><name>{class_id}B</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
                f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
                for class_id, x0, y0, x1, y1 in boxes
            )
            size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
            if boxes:
                write_file(root / "Annotations" / f"{split}{index}.xml", f"<annotation>{size}\n{objects}</annotation>")
        write_file(root / "ImageSets/Main" / f"{split}.txt", "".join(f"{split}{n}\n" for n in range(len(scenes))))
    return root
