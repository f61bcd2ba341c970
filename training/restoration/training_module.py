"""Lightning modules: the training step, the optimiser, the data loader and validation."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import cv2
import lightning
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from phys_mamba_ros.evaluation.metrics.image_quality import compute_psnr
from phys_mamba_ros.kernels import backends
from phys_mamba_ros.model.checkpoint import load_network
from phys_mamba_ros.model.network import PhysMamba
from phys_mamba_ros.restoration.pipeline import Pipeline
from phys_mamba_ros.runtime.cuda import CudaGraphRunner
from phys_mamba_ros.runtime.pytorch import TorchRuntime
from phys_mamba_ros.utils.errors import PhysMambaError

from ..data.batches import TrainingExample, collate_examples
from ..data.paired_dataset import PairedImageDataset, TrainingPair
from ..data.replay_buffer import ReplayBuffer
from ..data.simulated_dataset import SimulatedDataset
from ..recipes.schema import Recipe
from .losses import CompositeLoss
from .muon import Muon, build_parameter_groups
from .window_refinement import build_window_refiner

_PREVIEW_COUNT = 8
_SIMULATED_EPOCH_SIZE = 10_000  # Draws.
_SIMULATED_VALIDATION_SIZE = 400


class InfiniteSampler(Sampler[int]):
    """Yields the indices `start`, `start + step`, and so on without end."""

    def __init__(self, start: int, step: int) -> None:
        self.start = start
        self.step = step

    def __iter__(self) -> Iterator[int]:
        return count(self.start, self.step)


def _disable_opencv_threads(_: int) -> None:
    cv2.setNumThreads(0)


class BaseTrainingModule(lightning.LightningModule):
    """One long Lightning epoch, cut into the recipe's epochs by validation."""

    monitored_metric: str  # The score that `run_validation` returns and the best weights are chosen by.
    collate_fn: Any = None

    def __init__(self, network: PhysMamba, recipe: Recipe, dataset: Dataset[Any], epoch_size: int) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe
        self.dataset = dataset
        self.epoch_steps = math.ceil(epoch_size / (recipe.batch * recipe.devices * recipe.nodes))
        self.total_steps = recipe.steps or recipe.epochs * self.epoch_steps

    def run_validation(self) -> tuple[dict[str, float], np.ndarray]:
        """Scores, and an image of some results."""
        raise NotImplementedError

    def restore_frame(self, raw: np.ndarray, look: int) -> np.ndarray:
        """Restore a frame with the current weights, through the pipeline that the nodes use."""
        runtime = TorchRuntime(self.network, backends.select_backend(self.device))
        try:
            return Pipeline(runtime, self.network.config.looks[look]).restore_frame(raw)
        except FloatingPointError as error:
            raise PhysMambaError("training diverged; start again with a lower learning_rate") from error

    def configure_optimizers(self) -> Any:
        recipe = self.recipe
        groups = build_parameter_groups(self.network, recipe.weight_decay)
        optimizer = (Muon if recipe.optimizer == "muon" else torch.optim.AdamW)(groups, recipe.learning_rate)

        def get_learning_rate_factor(step: int) -> float:
            remaining_fraction = max(0.0, 1 - step / self.total_steps)
            decay = (
                math.sin(remaining_fraction * math.pi / 2) ** 2 if recipe.schedule == "cosine" else remaining_fraction
            )
            return min(1, (step + 1) / (recipe.warmup + 1)) * decay

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, get_learning_rate_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def train_dataloader(self) -> DataLoader[Any]:
        world_size = self.trainer.world_size
        workers = self.recipe.workers
        if workers is None:
            spare_cores = len(os.sched_getaffinity(0)) // self.recipe.devices - 2
            workers = 0 if self.device.type == "cpu" else max(1, spare_cores)
        batch_size = self.recipe.batch // self.recipe.reuse
        return DataLoader(
            self.dataset,
            batch_size,
            sampler=InfiniteSampler(self.global_step * batch_size * world_size + self.global_rank, world_size),
            collate_fn=self.collate_fn,
            num_workers=workers,
            # Forked workers share the image cache. With forkserver, Python 3.14's default, each would get a copy.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            worker_init_fn=_disable_opencv_threads,
            pin_memory=self.device.type == "cuda",
        )


class RestorationModule(BaseTrainingModule):
    """Learns to restore, from pairs or from simulated water."""

    monitored_metric = "psnr/all"
    collate_fn = staticmethod(collate_examples)

    def __init__(self, network: PhysMamba, recipe: Recipe, items: list[TrainingPair]) -> None:
        self.looks = [network.config.looks.index(source.look or network.config.looks[0]) for source in recipe.data]
        dataset: PairedImageDataset | SimulatedDataset
        self.validation_items: list[tuple[int, Callable[[], Any]]]  # A data set's number, and what reads a pair of it.
        if recipe.is_simulated:
            dataset = SimulatedDataset(recipe, "train", self.looks[0], network.config.view)
            epoch_size = _SIMULATED_EPOCH_SIZE
            validation_pairs = SimulatedDataset(recipe, "val", self.looks[0], network.config.view).iter_pairs(
                _SIMULATED_VALIDATION_SIZE
            )
            self.validation_items = [(0, partial(tuple, pair)) for pair in validation_pairs]
        else:
            dataset = PairedImageDataset(items, recipe, self.looks, network.config.view)
            epoch_size = len(dataset.items)
            self.validation_items = [
                (item.dataset_index, partial(item.load_images, True)) for item in items if item.split == "val"
            ]
        super().__init__(network, recipe, dataset, epoch_size)
        self.loss = CompositeLoss(recipe.loss, build_window_refiner(network.refinement, recipe.tile))
        # A list keeps the frozen network out of the module's parameters and saved state.
        self._initial_networks = [load_network(recipe.warm_start)] if recipe.warm_start and recipe.loss.anchor else []
        self._replay_buffer = ReplayBuffer(recipe.reuse) if recipe.reuse > 1 else None
        self._graph: CudaGraphRunner | None = None
        self._gradients: list[Tensor | None] = []

    def compute_losses(self, batch: TrainingExample) -> dict[str, Tensor]:
        parts = [batch.sample]
        if batch.consistency_pair:
            parts += [batch.consistency_pair.partial_view, batch.consistency_pair.full_view]
        views = torch.cat([part.view for part in parts])
        looks = torch.cat([part.look for part in parts])
        scan = backends.select_backend(self.device).selective_scan
        initial_correction = None
        if self._initial_networks and batch.consistency_pair:
            full_view = batch.consistency_pair.full_view
            with torch.no_grad():
                initial_correction = self._initial_networks[0](full_view.view, full_view.look, scan).correction
        return self.loss(self.network(views, looks, scan), batch, initial_correction)

    def on_train_start(self) -> None:
        for network in self._initial_networks:
            network.to(self.device)
        # The network is thousands of small kernels, so launching them one by one leaves a GPU mostly idle.
        if self.device.type == "cuda" and self.trainer.world_size == 1 and self.trainer.precision == "32-true":
            self._graph = CudaGraphRunner(self._compute_gradients, self.device)

    @torch.enable_grad()
    def _compute_gradients(self, batch: TrainingExample) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        terms = self.compute_losses(batch)
        parameters = list(self.network.parameters())
        gradients = torch.autograd.grad(torch.stack(list(terms.values())).sum(), parameters, allow_unused=True)
        # The optimiser's batched kernels need each gradient to have its parameter's strides.
        restrided: list[Tensor | None] = [
            None if gradient is None else torch.empty_like(parameter).copy_(gradient)
            for parameter, gradient in zip(parameters, gradients, strict=True)
        ]
        return {name: value.detach() for name, value in terms.items()}, restrided

    def training_step(self, batch: TrainingExample) -> Tensor:
        if self._replay_buffer:
            batch = self._replay_buffer.sample_batch(batch)
        if self._graph:
            terms, self._gradients = self._graph(batch)
        else:
            terms = self.compute_losses(batch)
        if (self.global_step + 1) % self.trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self.log_dict({f"loss/{name}": value for name, value in terms.items()}, batch_size=len(batch.valid_mask))
        return torch.stack(list(terms.values())).sum()

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if not self._graph:
            super().backward(loss, *args, **kwargs)
            return
        for parameter, gradient in zip(self.network.parameters(), self._gradients, strict=True):
            parameter.grad = gradient

    @torch.no_grad()
    def run_validation(self) -> tuple[dict[str, float], np.ndarray]:
        """Mean RGB PSNR, overall and by data set; and some inputs above outputs above references."""
        sums = torch.zeros(len(self.recipe.data), 2, device=self.device)
        rank_items = self.validation_items[self.global_rank :: self.trainer.world_size]
        previews = []
        for index, (source, read_pair) in enumerate(rank_items):
            raw, reference = read_pair()
            restored = self.restore_frame(raw, self.looks[source])
            sums[source] += sums.new_tensor([compute_psnr(restored, reference), 1])
            if index % math.ceil(len(rank_items) / _PREVIEW_COUNT) == 0:
                previews.append(np.vstack([raw, restored, reference]))
        totals, counts = torch.as_tensor(self.trainer.strategy.reduce(sums, reduce_op="sum")).T
        scores = {f"psnr/data_{i}": totals[i] / counts[i] for i in range(len(totals)) if counts[i]}
        scores = {self.monitored_metric: totals.sum() / counts.sum()} | scores
        return {name: float(score) for name, score in scores.items()}, np.hstack(previews or [np.empty(0)])
