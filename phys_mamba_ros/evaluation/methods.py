"""The methods that an evaluation compares: raw, restored, the baselines, and other methods' saved outputs."""

from collections.abc import Callable
from pathlib import Path

from ..datasets import pairs
from ..datasets.pairs import find_pair_entry
from ..io.image import image_io
from ..io.image.image_io import Pixels
from ..restoration.restorer import Restorer
from ..utils.errors import PhysMambaError
from .baselines import BASELINES


def _find_method_outputs(directory: Path, image_pairs: list[pairs.ImagePair]) -> dict[str, Path]:
    """Map each pair's name to its image in `directory`, matched by the pair's name or else by its file name."""
    paths_by_key = pairs.index_images_by_key(directory)
    output_paths = {}
    for pair in image_pairs:
        path = find_pair_entry(pair, paths_by_key)
        if path is None:
            raise PhysMambaError(f"{directory}: has no output for {pair.name}")
        output_paths[pair.name] = path
    if len(set(output_paths.values())) < len(output_paths):
        raise PhysMambaError(
            f"{directory}: file names repeat in the data set, so outputs must be in the same subdirectories"
        )
    return output_paths


def build_method_functions(restorer: Restorer, baselines: bool) -> dict[str, Callable[[Pixels], Pixels]]:
    """Return each method by name, as a function of an (H, W, 3) uint8 RGB image."""
    return {"raw": lambda rgb: rgb, "restored": restorer.restore, **(BASELINES if baselines else {})}


class MethodSet:
    """The methods to score on `image_pairs`. Each entry of `compare` is DIRECTORY or NAME=DIRECTORY."""

    def __init__(
        self, restorer: Restorer, image_pairs: list[pairs.ImagePair], compare: list[str], baselines: bool
    ) -> None:
        self.pairs = image_pairs
        self.functions = build_method_functions(restorer, baselines)
        self.files: dict[str, dict[str, Path]] = {}
        for entry in compare:
            has_name = "=" in entry and not Path(entry).is_dir()
            name, directory = entry.split("=", 1) if has_name else (Path(entry).name, entry)
            if name in self.names:
                raise PhysMambaError(f"--compare: the name {name!r} is taken; give another as NAME={directory}")
            self.files[name] = _find_method_outputs(Path(directory).expanduser(), image_pairs)

    @property
    def names(self) -> list[str]:
        return [*self.functions, *self.files]

    def apply_methods(self, pair: pairs.ImagePair, raw: Pixels) -> dict[str, Pixels]:
        """Return each method's output for `raw`. Saved outputs have the size that they were saved at."""
        computed = {name: function(raw) for name, function in self.functions.items()}
        return computed | {name: image_io.read_rgb(files[pair.name]) for name, files in self.files.items()}
