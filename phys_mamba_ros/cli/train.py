"""`phys-mamba train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .errors import require_training_extra


def run_train(
    recipe: Annotated[
        str, Argument(help="A built-in recipe (clear, lite, finetune, detect, euvp or paper), or a YAML file.")
    ],
    overrides: Annotated[list[str] | None, Argument(help="Fields to change, such as epochs=20 loss.lpips=0.")] = None,
    *,
    data: Annotated[
        list[Path] | None, Option(help="The directory of each of the recipe's data sets, in order.")
    ] = None,
    output: Annotated[Path | None, Option(help="The run's directory. Default: runs/RECIPE.")] = None,
) -> None:
    """Train or fine-tune. The same command resumes a run that was stopped."""
    with require_training_extra():
        from phys_mamba_training.recipes.schema import load_recipe

        loaded_recipe = load_recipe(recipe, overrides or [], data)

        # This import is slow, so it follows the validation of the recipe.
        from phys_mamba_training.restoration.training_run import run_training
    run_directory = output or Path("runs", Path(recipe).stem)
    best_score = run_training(loaded_recipe, run_directory)
    score_text = f"mAP@0.5 {best_score:.3f}" if loaded_recipe.detection else f"PSNR {best_score:.2f} dB"
    print(f"{run_directory / 'best.safetensors'}: validation {score_text}")
