"""Our changes to ultralytics' trainer. Call `load_ultralytics` before importing this."""

import logging
import random
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from ultralytics.data.dataset import YOLODataset
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils.callbacks import get_default_callbacks

from ..restoration.muon import Muon, build_parameter_groups
from .bfloat16 import has_bfloat16, wrap_bfloat16_autocast
from .mixture import Augmentation

log = logging.getLogger(__name__)

VariantSources = list[tuple[Path, Augmentation | None]]  # Each variant's directory and online augmentation.


class _MixtureDataset(YOLODataset):
    """Draws one of `variants` each time that an image is read."""

    variants: VariantSources

    def __getitem__(self, index: int) -> dict[str, Any]:
        self.ims[index] = None  # Recent images are kept in memory, to fill the other parts of a mosaic.
        return super().__getitem__(index)

    def load_image(self, i: int, *args: Any, **kwargs: Any) -> Any:
        if self.ims[i] is not None:
            return super().load_image(i, *args, **kwargs)
        directory, augment = random.choice(self.variants)
        self.im_files[i] = str(directory / Path(self.im_files[i]).name)
        bgr, *sizes = super().load_image(i, *args, **kwargs)
        if augment:
            rgb = augment(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), np.random.default_rng(random.getrandbits(64)))
            cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR, dst=bgr)
        return bgr, *sizes


class MixtureTrainer(DetectionTrainer):
    """Trains on `variants`. `data` is what ultralytics would read from a data.yaml."""

    def __init__(self, settings: dict[str, Any], data: dict[str, Any], variants: VariantSources) -> None:
        self._data = data
        self._variants = variants
        super().__init__(overrides=settings, _callbacks=get_default_callbacks())

    def get_dataset(self) -> dict[str, Any]:
        return self._data  # Its own would download a font.

    def build_dataset(self, img_path: str, mode: str = "train", batch: int | None = None) -> Any:
        dataset: Any = super().build_dataset(img_path, mode, batch)
        if mode == "train":
            dataset.__class__ = _MixtureDataset
            dataset.variants = self._variants
        return dataset

    def run_callbacks(self, event: str) -> None:
        """Its callbacks report to whichever tracking services are installed, so these run in their place."""
        trainer: Any = self
        if event == "on_train_start":
            # Its own average of the weights takes thousands of steps to begin.
            trainer.ema.decay = lambda steps: min(steps / (steps + 9), 0.9999)
            if has_bfloat16(self.device):
                trainer.model.predict = wrap_bfloat16_autocast(trainer.model.predict)
                trainer.optimizer.step = wrap_bfloat16_autocast(trainer.optimizer.step)  # For Muon's matrix products.
        if event == "on_model_save":
            score = trainer.metrics["metrics/mAP50(B)"]
            was_validated = self.args.val or self.stop
            log.info("epoch %d%s", self.epoch + 1, f": validation mAP@0.5 {score:.3f}" if was_validated else "")

    def final_eval(self) -> None:
        """The best epoch's score is known already."""

    def get_model(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = super().get_model(*args, **kwargs)
        return model.to(memory_format=torch.channels_last)

    def build_optimizer(self, model: Any, name: str, lr: float, momentum: float, decay: float, **kwargs: Any) -> Any:  # type: ignore[override]
        if name.lower() == "muon":
            return Muon(build_parameter_groups(model, decay), lr)
        return super().build_optimizer(model, name, lr, momentum, decay, **kwargs)
