"""`phys-mamba synthesize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def run_synthesize(
    clear_directory: Annotated[Path, Argument(metavar="CLEAR", help="A directory of clear images.")],
    output_directory: Annotated[Path, Argument(metavar="OUTPUT", help="A new directory, for input/ and reference/.")],
    *,
    depth: Annotated[Path | None, Option(help="Depth maps named like the images; brighter is farther.")] = None,
    water: Annotated[str | None, Option(help="The water type: blue, teal, green or yellow. Default: any.")] = None,
    lamp: Annotated[float, Option(min=0, max=1, help="The fraction of pairs that are lamp-lit.")] = 0.7,
    variants: Annotated[int, Option(min=1, help="Pairs to generate from each image.")] = 1,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same pairs.")] = 0,
) -> None:
    """Generate training pairs by simulating water on clear images."""
    from phys_mamba_training.simulation.synthesis import synthesize_dataset

    pair_count = synthesize_dataset(clear_directory, output_directory, depth, water, lamp, variants, seed)
    print(f"{output_directory}: {pair_count} pairs")
