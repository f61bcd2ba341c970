"""Learns the `detect` look, by following a frozen detector's loss."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

from phys_mamba_ros.datasets.labels.annotations import LabeledDataset, LabeledImage, scale_box
from phys_mamba_ros.detection import boxes
from phys_mamba_ros.detection.class_names import normalize_class_name
from phys_mamba_ros.detection.detector import (
    Detector,
    load_ultralytics,
    load_yolo_model,
    resize_for_detector,
    round_up_to_stride,
)
from phys_mamba_ros.evaluation.detection.average_precision import AveragePrecisionAccumulator
from phys_mamba_ros.evaluation.detection.detection_evaluation import match_classes
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.kernels import backends, reference
from phys_mamba_ros.model.network import PhysMamba
from phys_mamba_ros.utils.errors import PhysMambaError

from ..data.paired_dataset import get_epoch_permutation
from ..recipes.schema import DetectionConfig, Recipe
from ..restoration.training_module import BaseTrainingModule
from .bfloat16 import has_bfloat16, wrap_bfloat16_autocast
from .detection_data import read_detection_splits, to_yolo_boxes
from .mixture import Augmentation, apply_color_jitter, apply_simulated_water

DETECT_LOOK = "detect"
_PADDING = 114 / 255  # The grey that ultralytics pads with.
_PREVIEW_COUNT = 4


def _preprocess_frame(
    side: int, augment_probability: float, rgb: image_io.Pixels, rng: np.random.Generator
) -> image_io.Pixels:
    """A frame with no side longer than `side`. Each augmentation has `augment_probability`."""
    rgb = resize_for_detector(rgb, min(1, side / max(rgb.shape)))
    for augment in (apply_simulated_water, apply_color_jitter):
        if rng.random() < augment_probability:
            rgb = augment(rgb, rng)
    return rgb


class _DetectionDataset(Dataset[tuple[Tensor, Tensor]]):
    """A frame, and a row of class, centre and size for each of its boxes."""

    def __init__(
        self, images: list[LabeledImage], classes: list[str], preprocess_frame: Augmentation, seed: int
    ) -> None:
        self.images = images
        self.preprocess_frame = preprocess_frame
        self.seed = seed
        self.index = {normalize_class_name(name): number for number, name in enumerate(classes)}

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        count = len(self.images)
        rng = np.random.default_rng([self.seed, index])
        image = self.images[get_epoch_permutation(count, self.seed, index // count)[index % count]]
        rgb = image_io.read_rgb(image.path)
        rows = torch.tensor(to_yolo_boxes(image, rgb.shape[1], rgb.shape[0], self.index)).reshape(-1, 5)
        frame = torch.from_numpy(self.preprocess_frame(rgb, rng))
        if rng.random() < 0.5:
            frame = frame.flip(1)
            rows[:, 1] = 1 - rows[:, 1]
        return frame, rows


def _add_detect_look(network: PhysMamba, detection: DetectionConfig) -> PhysMamba:
    """Unless the `whole` network is to change, the other looks stay and only the new one's embedding learns."""
    looks = network.config.looks
    start = DETECT_LOOK if looks == (DETECT_LOOK,) else detection.start or looks[0]
    if start not in looks:
        raise PhysMambaError(f"detection.start {detection.start!r} is not one of {', '.join(looks)}")
    kept_looks = [] if detection.whole else [look for look in looks if look != DETECT_LOOK]
    rows = network.looks.weight.detach()[[looks.index(look) for look in (*kept_looks, start)]]
    network.requires_grad_(detection.whole)
    network.config = replace(network.config, looks=(*kept_looks, DETECT_LOOK))
    network.looks = nn.Embedding.from_pretrained(rows, False)
    return network


class DetectLookModule(BaseTrainingModule):
    """The other looks' embeddings get no gradient, and an embedding is never decayed, so they stay as they are."""

    monitored_metric = "map50"
    collate_fn = staticmethod(list)

    def __init__(self, network: PhysMamba, recipe: Recipe, detection: DetectionConfig) -> None:
        data = read_detection_splits(detection.path, detection.splits)
        detector = Detector(detection.model, "cpu")
        if detector.restorer:
            raise PhysMambaError("detection.model has its own restorer, so it needs no look")
        preprocess_frame = partial(_preprocess_frame, detection.scale * detector.image_size, detection.water)
        dataset = _DetectionDataset(data.train, detector.classes, preprocess_frame, recipe.seed)
        super().__init__(_add_detect_look(network, detection), recipe, dataset, len(data.train))
        self.model = detection.model
        self.side = detector.image_size
        self.validation_items = data.val
        self.preprocess_frame = preprocess_frame
        self.classes = list(match_classes(LabeledDataset(data.train + data.val, data.classes), detector.classes)[0])

    def on_fit_start(self) -> None:
        yolo = load_yolo_model(self.model)
        if yolo.task != "detect" or not isinstance(yolo.model, nn.Module):
            raise PhysMambaError("detection.model must be a .pt file of a plain detector")
        frozen: Any = yolo.model
        frozen = frozen.float().fuse(verbose=False).requires_grad_(False).eval()
        frozen.args = load_ultralytics().cfg.get_cfg()
        if has_bfloat16(self.device):
            frozen.predict = wrap_bfloat16_autocast(frozen.predict)
        # In a tuple, so that it is neither saved nor put in training mode with this module.
        self.frozen_detectors = (
            frozen.to(self.device, memory_format=torch.channels_last),
            Detector(self.model, str(self.device)),
        )

    def _predict_corrections(self, frames: list[Tensor]) -> Tensor:
        backend = backends.select_backend(self.device)
        config = self.network.config
        views = torch.stack([backend.downsample_frame(frame, config.view) for frame in frames])
        look = torch.full((len(frames),), len(config.looks) - 1, device=self.device)
        return self.network(views, look, backend.selective_scan)[0]

    def _render_detector_input(self, frame: Tensor, correction: Tensor) -> Tensor:
        restored = reference.correct_images(frame.permute(2, 0, 1)[None] / 255, correction[None]).clamp(0, 1)
        scale = self.side / max(frame.shape)
        if scale == 1:
            return restored
        return F.interpolate(restored, [max(1, round(n * scale)) for n in frame.shape[:2]], mode="bilinear")

    def training_step(self, batch: list[tuple[Tensor, Tensor]]) -> Tensor:
        frames = [frame for frame, _ in batch]
        detector_inputs = list(map(self._render_detector_input, frames, self._predict_corrections(frames)))
        height, width = (round_up_to_stride(max(image.shape[axis] for image in detector_inputs)) for axis in (2, 3))
        padded = []
        targets = []
        for index, (image, (_, rows)) in enumerate(zip(detector_inputs, batch, strict=True)):
            padded.append(F.pad(image, (0, width - image.shape[3], 0, height - image.shape[2]), value=_PADDING))
            scale = rows.new_tensor([1, *[image.shape[3] / width, image.shape[2] / height] * 2])
            targets.append(F.pad(rows * scale, (1, 0), value=index))
        images = torch.cat(padded).contiguous(memory_format=torch.channels_last)
        table = torch.cat(targets)
        labels: dict[str, Any] = {"img": images, "batch_idx": table[:, 0], "cls": table[:, 1:2], "bboxes": table[:, 2:]}
        loss = self.frozen_detectors[0].loss(labels)[0].sum() / len(batch)
        self.log("loss/detector", loss, batch_size=len(batch))
        return loss

    @torch.no_grad()
    def run_validation(self) -> tuple[dict[str, float], np.ndarray]:
        """mAP@0.5, in the same waters each time; and some frames above their detections."""
        accumulator = AveragePrecisionAccumulator(self.classes)
        previews = []
        for index, image in enumerate(self.validation_items):
            full_frame = image_io.read_rgb(image.path)
            raw = self.preprocess_frame(full_frame, np.random.default_rng(index))
            restored = self.restore_frame(raw, look=-1)
            detections = self.frozen_detectors[1].detect(restored)
            x_scale, y_scale = np.divide(raw.shape, full_frame.shape)[1::-1]
            accumulator.add_image(
                [scale_box(box, x_scale, y_scale) for box in image.get_pixel_boxes(*full_frame.shape[1::-1])],
                detections,
            )
            if index % math.ceil(len(self.validation_items) / _PREVIEW_COUNT) == 0:
                preview_pair = (
                    raw,
                    boxes.draw_detections(restored, detections.corners, detections.names, detections.scores),
                )
                previews.append(np.vstack([image_io.resize_square(preview, 384) for preview in preview_pair]))
        return {self.monitored_metric: float(accumulator.compute_map()[0, 0])}, np.hstack(previews)
