"""A training recipe: its fields, and how it is read from YAML and command-line overrides."""

import logging
import reprlib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from ruamel.yaml import YAML

from phys_mamba_ros.model.config import PRESETS, NetworkConfig
from phys_mamba_ros.utils.errors import PhysMambaError
from phys_mamba_ros.utils.files import write_atomically
from phys_mamba_ros.utils.text import parse_yaml

log = logging.getLogger(__name__)

RECIPE_DIRECTORY = Path(__file__).parent

_NO_PHYSICS: dict[str, Any] = {"physics": False, "gates": ()}
ABLATIONS: dict[str, dict[str, Any]] = {
    "no_physics": _NO_PHYSICS | {"csfm": False},
    "embedding_only": {"gates": (), "csfm": False},
    "csfm_only": _NO_PHYSICS,
    "full_modulation": {"csfm": False},
    "all": {},
    "delta_only": {"gates": ("delta",)},
    "b_only": {"gates": ("B",)},
    "c_only": {"gates": ("C",)},
    "physical_loss_only": {"embed": False, "gates": ()},
    "plain_skips": {"csfm": False},
    "no_lpips": {},
}

Probability = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(gt=0)]
UserPath = Annotated[Path, BeforeValidator(lambda v: Path(str(v)).expanduser() if isinstance(v, str | int) else v)]


class Section(BaseModel):
    """A part of a recipe. It refuses a field that it does not know."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class DatasetConfig(Section):
    """One entry of a recipe's `data`."""

    path: UserPath
    reference: UserPath | None = None  # With this, `path` is the directory of inputs.
    use: Literal["pairs", "photos", "seabed", "rgbd"] = "pairs"  # All but `pairs` feed the simulator.
    look: str | None = None  # By default, the network's first.
    repeat: Count = 1  # Times that each pair is drawn in an epoch.
    splits: UserPath | None = None  # Prefix of lists: <splits>train.txt, <splits>val.txt.


class DetectionConfig(Section):
    """A labelled data set and a frozen detector, in place of pairs."""

    path: UserPath
    splits: str | None = None  # Prefix of lists: <splits>train.txt, <splits>val.txt.
    model: str = "shipped"
    start: str | None = None  # The look that `detect` starts from; by default, the network's first.
    whole: bool = False  # Train the whole network, and keep no other look.
    water: Probability = (
        0.0  # The probability that a frame is put under simulated water, and also that it is recoloured.
    )
    scale: Count = 2  # Frames are restored at no more than this many times the detector's size.
    keep_last: bool = False  # Keep the last step's weights, whatever validation says.


class AugmentationConfig(Section):
    """The probability or the size of each random change to a pair. docs/training.md describes them."""

    resized: Probability = 0.0  # Probability of using the pair at 256x256 in place of its own size.
    crop: Probability = 1.0
    crop_min: Annotated[float, Field(gt=0, le=1)] = 0.7
    flip: Probability = 0.5
    upside_down: Probability = 0.0
    transposed: Probability = 0.0
    recoloured: Probability = 0.0
    jitter: Probability = 1.0
    brightness: Probability = 0.1
    colour: Probability = 0.0
    clear: Probability = 0.0
    synthetic: Probability = 0.0
    partial: Probability = 0.0
    featureless: Probability = 0.0
    starved: Probability = 0.0
    equipment: Probability = 0.0
    grey_bodies: Probability = 0.0
    overlaid: Probability = 0.0
    stretched: Probability = 0.0

    @model_validator(mode="after")
    def _validate_probabilities(self) -> "AugmentationConfig":
        if self.clear + self.synthetic + self.partial + self.featureless > 1:
            raise ValueError("clear, synthetic, partial and featureless add up to more than 1")
        return self


class ConsistencyConfig(Section):
    """Second views of real frames, for `loss.steady`."""

    share: Probability = 0.0  # Of the batch.
    cropped: Probability = 0.0  # The rest lie under an overlay.


class SimulationConfig(Section):
    """How simulated samples are rendered."""

    scale: Annotated[int, Field(ge=1, le=8)] = 1  # The side of a rendered frame, in network inputs.
    textures: Annotated[int, Field(ge=0)] = 0  # The number of procedural seabed textures.
    wide: Probability = 0.0  # The probability of a wide field of view.


class LossWeights(Section):
    """The weight of each term of the loss."""

    charbonnier: Weight = 1.0
    lpips: Weight = 0.0
    physical: Weight = 0.1
    log_mse: Weight = 0.0
    structure: Weight = 0.0
    roughness: Weight = 0.0
    contrast: Weight = 0.0
    hue: Weight = 0.0
    red: Weight = 0.0
    water: Weight = 0.0
    mask: Weight = 0.2
    steady: Weight = 0.0
    chroma: Weight = 0.0
    clipping: Weight = 0.0
    violet: Weight = 0.0
    anchor: Weight = 0.0
    blotch: Weight = 0.0
    probe: Weight = 0.0
    shadow: Weight = 0.0
    brown: Weight = 0.0


class Recipe(Section):
    """docs/training.md describes each field."""

    format: Literal[4] = 4
    data: list[DatasetConfig] = []
    detection: DetectionConfig | None = None
    preset: Literal["lite", "clear", "paper"] = "lite"
    model: dict[str, Any] = {}
    ablation: str = "all"
    weights: str | None = None
    warm_start: UserPath | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: Count = 200
    steps: Count | None = None
    minutes: Annotated[float, Field(gt=0)] | None = None
    batch: Count = 16
    reuse: Count = 1
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: Annotated[float, Field(gt=0)] = 2e-4
    weight_decay: Weight = 0.01
    schedule: Literal["cosine", "linear"] = "cosine"
    warmup: Annotated[int, Field(ge=0)] = 100
    patience: Count | None = 10
    validate_every: Count | None = None
    checkpoint_every: Count = 200
    tiles: Count = 1
    tile: Annotated[int, Field(gt=0, multiple_of=4)] = 256
    loss: LossWeights = LossWeights()
    twins: ConsistencyConfig = ConsistencyConfig()
    simulation: SimulationConfig = SimulationConfig()
    augment: AugmentationConfig = AugmentationConfig()
    augment_small: dict[str, Any] = {}
    skip_bad_files: bool = False
    cache_gb: Weight = 6.0
    workers: Annotated[int, Field(ge=0)] | None = None
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: Count = 1
    nodes: Count = 1
    precision: Literal["auto", "32-true", "16-mixed", "bf16-mixed"] = "auto"

    @model_validator(mode="after")
    def _validate_fields(self) -> "Recipe":
        if not self.data and not self.detection:
            raise ValueError("data: missing; give each data set's directory with --data")
        if self.detection and (self.data or not self.weights):
            raise ValueError("detection fine-tunes `weights`, and takes no `data`")
        uses = {source.use for source in self.data}
        if self.is_simulated and ("pairs" in uses or "photos" not in uses):
            raise ValueError("simulated water needs a data set with `use: photos`, and takes no pairs")
        if self.weights and self.warm_start:
            raise ValueError("give weights or warm_start, not both")
        if self.loss.anchor and not self.warm_start:
            raise ValueError(f"loss.anchor is {self.loss.anchor}, which needs the weights of warm_start")
        if self.batch % self.reuse:
            raise ValueError(f"batch is {self.batch}; expected a multiple of reuse ({self.reuse})")
        if self.reuse > 1 and self.detection:
            raise ValueError(f"reuse is {self.reuse}; expected 1 in a recipe with `detection`")
        pair_count = self.twins.share * self.batch / self.reuse
        if self.reuse > 1 and pair_count % 1:
            raise ValueError(f"twins.share x batch / reuse is {pair_count:g}; expected a whole number")
        if self.ablation not in ABLATIONS:
            raise ValueError(f"ablation must be one of {', '.join(ABLATIONS)}, not {self.ablation!r}")
        if self.ablation == "no_lpips":
            self.loss = self.loss.model_copy(update={"lpips": 0.0})
        if self.loss.lpips and (self.tiles > 1 or self.tile < 32):
            raise ValueError("loss.lpips needs one whole window: tiles: 1, and a tile of 32 or more")
        if not any(weight for name, weight in self.loss if name != "mask"):
            raise ValueError("every loss weight is 0")
        if self.weights and (self.model or ABLATIONS[self.ablation] or self.preset != "lite"):
            raise ValueError("weights fix the network, so preset, model and ablation cannot change it")
        if unknown := self.model.keys() - asdict(NetworkConfig()).keys():
            raise ValueError(f"model has no field {min(unknown)!r}")
        if unknown := self.augment_small.keys() - AugmentationConfig.model_fields.keys():
            raise ValueError(f"augment_small has no field {min(unknown)!r}")
        self.build_network_config()
        self.get_small_augmentation()
        return self

    @property
    def is_simulated(self) -> bool:
        """Whether it trains on simulated water, and not on pairs."""
        return any(source.use != "pairs" for source in self.data)

    def get_small_augmentation(self) -> AugmentationConfig:
        """The augmentation for small pairs: `augment`, with the changes in `augment_small`."""
        return AugmentationConfig.model_validate(self.augment.model_dump() | self.augment_small)

    def build_network_config(self) -> NetworkConfig:
        """The network to train from scratch, with the looks that the data name."""
        preset = PRESETS[self.preset]
        looks = tuple(dict.fromkeys(source.look or preset.looks[0] for source in self.data)) or preset.looks
        fields = asdict(preset) | {"looks": looks} | ABLATIONS[self.ablation] | self.model
        return TypeAdapter(NetworkConfig).validate_python(fields)


def _apply_override(fields: dict[str, Any], setting: str) -> None:
    """Apply `a.b=value`. A number in the dotted name picks from a list."""
    name, equals, text = setting.partition("=")
    if not equals:
        raise PhysMambaError(f"{setting!r}: an override looks like name=value")
    *parents, last = name.split(".")
    # Paths are taken as typed: '#' and ': ' mean something in YAML.
    is_path = last in ("path", "reference", "splits", "weights", "warm_start") or name == "detection.model"
    is_path &= text not in ("", "null")
    node: Any = fields
    try:
        for part in parents:
            node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
        node[int(last) if isinstance(node, list) else last] = text if is_path else parse_yaml(text, setting)
    except PhysMambaError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise PhysMambaError(f"{setting!r}: the recipe has no {name}") from error


def _migrate_recipe(fields: dict[str, Any]) -> None:
    """Bring a recipe to the current format. It still builds the network that it did, and trains the same looks."""
    version = str(fields.get("format", 4))
    if version in ("1", "2", "3", "4"):
        fields["format"] = 4
    if version in ("1", "2", "3") and fields.get("preset") == "paper" and isinstance(fields.get("model", {}), dict):
        fields["model"] = {"refinement": []} | fields.get("model", {})
    if version not in ("1", "2"):
        return

    def get_section(name: str) -> dict[str, Any]:
        return fields[name] if isinstance(fields.get(name), dict) else {}

    for name, removed_key in (("augment", "animals"), ("augment_small", "animals"), ("model", "keep_grey")):
        get_section(name).pop(removed_key, None)
    get_section("detection").setdefault("start", "natural")
    for source in fields["data"] if isinstance(fields.get("data"), list) else ():
        if isinstance(source, dict):
            source.setdefault("look", "natural")
    if (
        fields.get("preset", "lite") == "lite"
        and not fields.get("weights")
        and isinstance(fields.get("model", {}), dict)
    ):
        first = {"widths": [24, 48, 96, 160], "levels": False, "stretched": []} if version == "1" else {}
        fields["model"] = first | {"masking": False} | get_section("model")


def load_recipe(recipe: str, overrides: list[str], data: list[Path] | None = None) -> Recipe:
    """Read a recipe, apply overrides, and migrate it to the current format.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file.
        overrides: Settings of the form `name=value`, such as `loss.lpips=0`.
        data: The paths of the recipe's data sets, in order.

    Raises:
        PhysMambaError: The recipe is missing or invalid. The message names the field.
    """
    built_in = {path.stem: path for path in RECIPE_DIRECTORY.glob("*.yaml")}
    path = built_in.get(recipe, Path(recipe))
    if not path.is_file():
        raise PhysMambaError(f"recipe {recipe!r} is neither a file nor one of {', '.join(sorted(built_in))}")
    fields = parse_yaml(path.read_bytes(), recipe)
    if not isinstance(fields, dict):
        raise PhysMambaError(f"{recipe}: a recipe is a list of `name: value` lines")
    if data and fields.get("detection"):
        overrides = [f"detection.path={directory}" for directory in data] + overrides
    elif data and isinstance(sources := fields.setdefault("data", []), list):
        sources += [{} for _ in data[len(sources) :]]
        overrides = [f"data.{i}.path={directory}" for i, directory in enumerate(data)] + overrides
    if any(setting.startswith("epochs=") for setting in overrides):
        overrides = ["steps=null", *overrides]
    for setting in overrides:
        if setting.startswith("augment.") and isinstance(small := fields.get("augment_small"), dict):
            small.pop(setting.partition("=")[0].removeprefix("augment."), None)  # It is meant for every pair.
        _apply_override(fields, setting)
    if data and recipe in built_in and isinstance(sources := fields.get("data"), list):
        while len(sources) > len(data) and isinstance(sources[-1], dict) and "path" not in sources[-1]:
            omitted = sources.pop()
            description = f"the {omitted['look']} look" if "look" in omitted else f"`use: {omitted.get('use')}`"
            log.warning("no --data is given for %s, so it is left out", description)
    _migrate_recipe(fields)
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            problem = "no such field"
        elif first["type"] == "missing":
            problem = "missing; give each data set's directory with --data"
        elif name and not isinstance(first["input"], dict):
            problem += f", not {reprlib.repr(first['input'])}"
        raise PhysMambaError(f"{recipe}: {name + ': ' if name else ''}{problem}") from error


def save_recipe(recipe: Recipe, path: Path) -> None:
    """Write a recipe with every field, so that later defaults do not change it."""
    yaml = YAML(pure=True)
    with write_atomically(path) as temporary_path:
        yaml.dump(recipe.model_dump(mode="json"), temporary_path)
