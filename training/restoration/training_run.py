"""A training run and its directory: start, resume, progress, and what is saved."""

import logging
import math
import time
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.network import PhysMamba
from phys_mamba_ros.runtime.devices import resolve_device
from phys_mamba_ros.utils.errors import PhysMambaError
from phys_mamba_ros.utils.files import write_atomically
from phys_mamba_ros.utils.memory import configure_allocator
from phys_mamba_ros.utils.progress import create_progress_bar

from ..data import paired_dataset
from ..recipes import schema as recipes
from ..run_directory import validate_run_directory, warn_run_finished
from .training_module import BaseTrainingModule, RestorationModule

log = logging.getLogger(__name__)

# Fields that may change when a run resumes, since they do not change what it learns.
_MUTABLE_ON_RESUME = {
    "minutes",
    "cache_gb",
    "workers",
    "accelerator",
    "precision",
    "checkpoint_every",
    "skip_bad_files",
}


class _AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with write_atomically(Path(path)) as temporary_path:
            torch.save(checkpoint, temporary_path)


class CheckpointCallback(Checkpoint):
    """Keeps the best weights and the state to resume from, stops early, and shows progress."""

    def __init__(self, directory: Path, module: BaseTrainingModule) -> None:
        self.directory = directory
        self.module = module
        self.progress_bar = create_progress_bar()
        self.keep_last = bool(module.recipe.detection and module.recipe.detection.keep_last)
        self.state = {"best": -math.inf, "stale": 0, "finished": False}
        self.deadline = time.monotonic() + 60 * (module.recipe.minutes or math.inf)

    @property
    def state_key(self) -> str:
        """The key of this callback's state in every stored `resume.ckpt`. It must not follow the class name."""
        return "_Keeper"

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict

    def on_train_start(self, trainer: lightning.Trainer, *_: Any) -> None:
        if not trainer.strategy.reduce_boolean_decision(
            trainer.strategy.broadcast(trainer.global_step) == trainer.global_step
        ):
            raise PhysMambaError("the machines would resume from different steps; put --output on a shared disk")
        self.task = self.progress_bar.add_task("training", total=self.module.total_steps, completed=trainer.global_step)
        if trainer.is_global_zero:
            self.progress_bar.start()
        if trainer.global_step == 0:
            trainer.save_checkpoint(self.directory / "resume.ckpt", weights_only=False)
            # Fine-tuning must beat the weights that it starts from.
            if self.module.recipe.weights and not self.keep_last:
                self.run_validation(trainer)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        recipe = self.module.recipe
        self.progress_bar.update(self.task, completed=step)
        is_validation_step = (
            step % (recipe.validate_every or self.module.epoch_steps) == 0 or step == self.module.total_steps
        )
        is_overdue = bool(recipe.minutes) and trainer.strategy.broadcast(time.monotonic() > self.deadline)
        if is_validation_step or is_overdue:
            self.run_validation(trainer)
        if is_overdue and not self.state["finished"]:
            log.info("stopping at step %d after %g minutes; the same command resumes", step, recipe.minutes)
            trainer.should_stop = True
        if is_validation_step or is_overdue or step % recipe.checkpoint_every == 0:
            trainer.save_checkpoint(self.directory / "resume.ckpt", weights_only=False)

    def run_validation(self, trainer: lightning.Trainer) -> None:
        step = trainer.global_step
        patience = self.module.recipe.patience
        state = self.state
        self.module.network.eval()
        scores, preview = self.module.run_validation()
        self.module.network.train()
        score = scores[self.module.monitored_metric]
        improved = score > state["best"]
        state.update(best=max(state["best"], score), stale=0 if improved else state["stale"] + 1)
        trainer.should_stop = state["finished"] = step == self.module.total_steps or state["stale"] == patience
        if trainer.is_global_zero and isinstance(trainer.logger, TensorBoardLogger):
            if improved or self.keep_last:
                checkpoint.save_checkpoint(self.module.network, self.directory / "best.safetensors")
            image_io.write_photo(self.directory / "samples.png", image_io.Photo(preview))
            trainer.logger.log_metrics(scores, step)
            trainer.logger.experiment.add_image("samples", preview[::2, ::2], step, dataformats="HWC")
            log.info(
                "step %d: validation %s", step, ", ".join(f"{k} {v:.{2 if v > 1 else 3}f}" for k, v in scores.items())
            )


def _build_network(recipe: recipes.Recipe, directory: Path) -> PhysMamba:
    best_path = directory / "best.safetensors"
    if best_path.exists():  # Resuming: the weights that it started from may have changed.
        network = checkpoint.load_network(best_path).train()
    elif not recipe.weights:
        network = PhysMamba(recipe.build_network_config())
        if recipe.warm_start:
            initial_state = network.state_dict()
            source_state = checkpoint.load_network(recipe.warm_start).state_dict()
            network.load_state_dict(
                {k: v for k, v in source_state.items() if k in initial_state and v.shape == initial_state[k].shape},
                False,
            )
    else:
        look = recipe.detection.start if recipe.detection else recipe.data[0].look
        network = checkpoint.load_network(
            checkpoint.get_bundled_checkpoint_path(look) if recipe.weights == "shipped" else recipe.weights
        ).train()
    for source in recipe.data:
        if source.look and source.look not in network.config.looks:
            raise PhysMambaError(f"look {source.look!r} is not one of {', '.join(network.config.looks)}")
    return network


def _validate_output_directory(directory: Path, recipe: recipes.Recipe) -> None:
    """A directory holds one run: refuse to write over another, or over anything else."""
    validate_run_directory(
        directory / "recipe.yaml", rb"(?s)\Aformat: .*\ncheckpoint_every: .*\nskip_bad_files: .*\nprecision: "
    )
    if (directory / "resume.ckpt").exists():
        stored_fields, requested_fields = (
            r.model_dump(exclude=_MUTABLE_ON_RESUME)
            for r in (recipes.load_recipe(str(directory / "recipe.yaml"), []), recipe)
        )
        advice = f"choose another --output or, to resume it, give {directory / 'recipe.yaml'} as the recipe"
        if changed := [name for name in requested_fields if requested_fields[name] != stored_fields[name]]:
            raise PhysMambaError(f"{directory} holds a run with a different {changed[0]}; {advice}")
    elif (directory / "best.safetensors").exists():
        raise PhysMambaError(f"{directory} holds weights but no resume.ckpt; choose another --output")


def _build_trainer(recipe: recipes.Recipe, directory: Path, callback: CheckpointCallback) -> lightning.Trainer:
    use_cuda = recipe.accelerator != "cpu" and resolve_device("auto") != "cpu"
    if (use_cuda or recipe.accelerator == "cuda") and recipe.devices > torch.cuda.device_count():
        raise PhysMambaError(
            f"the recipe needs {recipe.devices} CUDA devices, and PyTorch sees {torch.cuda.device_count()}"
        )
    precision = recipe.precision
    if precision == "auto":
        precision = "32-true" if not use_cuda else "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    return lightning.Trainer(
        accelerator="cuda" if use_cuda else "cpu",
        devices=recipe.devices,
        num_nodes=recipe.nodes,
        strategy="ddp" if recipe.devices * recipe.nodes > 1 else "auto",
        precision=precision,
        max_steps=callback.module.total_steps,
        gradient_clip_val=1.0,
        use_distributed_sampler=False,
        logger=TensorBoardLogger(directory, name="curves", version="", default_hp_metric=False),
        log_every_n_steps=min(50, callback.module.total_steps),
        callbacks=[callback],
        plugins=[_AtomicCheckpointIO()],
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def run_training(recipe: recipes.Recipe, directory: Path) -> float:
    """Train a network, or resume the run that `directory` holds.

    Args:
        recipe: The settings, from `load_recipe`.
        directory: Receives `best.safetensors`, `resume.ckpt`, `recipe.yaml`, the splits and the TensorBoard curves.

    Returns:
        The best validation score: PSNR in dB, or mAP@0.5 for a recipe with `detection`.

    Raises:
        PhysMambaError: `directory` holds something else, the data are unusable, or training diverged.

    Example:
        >>> run_training(load_recipe("finetune", ["steps=100"], [Path("pairs")]), Path("run"))
    """
    _validate_output_directory(directory, recipe)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    configure_allocator()
    torch.set_flush_denormal(True)
    torch.manual_seed(recipe.seed)
    resume_path = directory / "resume.ckpt"
    network = _build_network(recipe, directory)
    items = []
    if recipe.detection:
        from ..detection.detect_look import DetectLookModule

        callback = CheckpointCallback(directory, DetectLookModule(network, recipe, recipe.detection))
    else:
        if not recipe.is_simulated:
            items = paired_dataset.load_training_pairs(recipe, directory / "splits" if resume_path.exists() else None)
        callback = CheckpointCallback(directory, RestorationModule(network, recipe, items))
    if resume_path.exists():
        saved = torch.load(resume_path, "cpu", weights_only=True)
        callback.load_state_dict(saved["callbacks"][callback.state_key])
        log.info("resuming from step %d", saved["global_step"])
    trainer = _build_trainer(recipe, directory, callback)
    if trainer.is_global_zero:
        recipes.save_recipe(recipe, directory / "recipe.yaml")
        paired_dataset.save_splits(items, directory / "splits")
    if callback.state["finished"]:
        warn_run_finished(directory)
    else:
        try:
            trainer.fit(callback.module, ckpt_path=resume_path if resume_path.exists() else None, weights_only=True)
        finally:
            callback.progress_bar.stop()
    return callback.state["best"]
