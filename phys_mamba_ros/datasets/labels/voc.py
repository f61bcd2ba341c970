"""Pascal VOC: one XML file for each image, with splits in ImageSets/Main or in directories."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from ...utils.errors import PhysMambaError, format_error
from ...utils.text import read_lines
from ..split_names import infer_label_split
from .annotations import LabeledBox, LabeledDataset, LabeledImage, SplitReaders, normalize_corners
from .file_index import FileIndex


def find_voc_splits(index: FileIndex, label_path: Path | None) -> SplitReaders:
    """Return a reader for each split, from the image lists in `index` or else from its subdirectories."""
    stems = {path.stem for path in index.image_paths}  # A damaged file is recognised by its image's name.
    files = [
        path
        for path in index.filter_by_extension(".xml")
        if path.stem in stems or b"<annotation" in path.read_bytes().replace(b"\0", b"")
    ]
    list_paths = index.find_split_lists()
    if files and list_paths:
        return {split: partial(_read_listed_split, index, files, path, split) for split, path in list_paths.items()}
    return {
        split: partial(_read_directory_split, index, files, split)
        for split in {infer_label_split(path, index.root) for path in files}
    }


def _read_listed_split(index: FileIndex, files: list[Path], list_path: Path, split: str | None) -> LabeledDataset:
    files_by_stem = {
        path.stem: path for path in sorted(files, key=lambda path: infer_label_split(path, index.root) == split)
    }
    images = index.read_image_list(list_path, split)
    return _build_dataset(
        [
            _read_voc_file(index, files_by_stem[image.stem], split)
            if image.stem in files_by_stem
            else LabeledImage(image)
            for image in images
        ]
    )


def _read_directory_split(index: FileIndex, files: list[Path], split: str | None) -> LabeledDataset:
    images = [_read_voc_file(index, path, split) for path in files if infer_label_split(path, index.root) == split]
    labeled_paths = {image.path for image in images}
    # Labelling tools save no file for an image with no boxes.
    directories = {path.parent for path in labeled_paths}
    return _build_dataset(
        images
        + [LabeledImage(path) for path in index.image_paths if path.parent in directories and path not in labeled_paths]
    )


def _build_dataset(images: list[LabeledImage]) -> LabeledDataset:
    return LabeledDataset(images, sorted({box.name for image in images for box in image.boxes}))


def _parse_number(element: ElementTree.Element, field: str, default: str = "") -> float:
    text = (element.findtext(field) or "").strip() or default
    if not text:
        raise ValueError(f"an object has no {field}")
    return float(text.replace(",", "."))


def _read_voc_file(index: FileIndex, path: Path, split: str | None) -> LabeledImage:
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        boxes = []
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>; from CVAT, export as COCO, YOLO or Pascal VOC")
        for element in root.findall("object"):
            name = (element.findtext("name") or "").strip()
            if not name:
                raise ValueError("an object has no name")
            edges = (_parse_number(element, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
            is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
            boxes.append(LabeledBox(name, normalize_corners(*edges), is_difficult))
        size = _parse_number(root, "size/width", "0"), _parse_number(root, "size/height", "0")
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        read_lines(path)  # Raises a more specific error if the encoding is the cause.
        raise PhysMambaError(f"{path}: not valid VOC labels: {format_error(error)}") from error
    # The file's own name is trusted: its <filename> goes stale when images are renamed.
    return LabeledImage(index.resolve_image(f"{path.stem}.jpg", path, split), boxes, size)
