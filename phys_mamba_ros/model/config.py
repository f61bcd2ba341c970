"""The network's configuration and presets."""

from dataclasses import dataclass

from ..utils.errors import PhysMambaError

GATE_NAMES = ("delta", "B", "C")


@dataclass(frozen=True)
class NetworkConfig:
    """Everything needed to rebuild a network. The defaults are the `lite` preset."""

    view: int = 64  # Side of the downsampled frame that the network reads, in pixels.
    widths: tuple[int, ...] = (16, 32, 64, 128)
    blocks: tuple[int, ...] = (0, 1, 1, 2)
    state: int = 8
    expansion: int = 2
    decoder_groups: int = 1
    embedding: int = 64
    physics_view: int = 32
    physics_width: int = 16
    looks: tuple[str, ...] = ("natural", "vivid")
    levels: bool = True  # Use `AutoContrast`.
    optics: bool = False  # The correction inverts t and A; without this it is a free grid.
    statistics: bool = False  # Use `ContrastStatistics`. It needs `optics`.
    smooth_ambient: bool = False  # With `optics`, blur the learned brightness of A, which otherwise draws halos.
    masking: bool = True  # Find borders and overlays, and mask them for the rest of the network.
    stretched: tuple[str, ...] = ("vivid",)  # Looks that get the `apply_contrast_stretch` step.
    shared_stretch: bool = False  # That step treats the three channels alike, so grey stays grey.
    physics: bool = True  # Estimate t and A.
    embed: bool = True  # Put t and A in the embedding; without this they only serve the physical loss.
    gates: tuple[str, ...] = GATE_NAMES
    csfm: bool = True  # Fuse scales with CSFM; without it, skips are added.
    refinement: tuple[int, ...] = ()  # The hidden widths of `RefinementHead`; empty for no such head.

    def __post_init__(self) -> None:
        for name in ("view", "state", "expansion", "decoder_groups", "embedding", "physics_view", "physics_width"):
            if getattr(self, name) < 1:
                raise PhysMambaError(f"{name} must be positive, not {getattr(self, name)}")
        if not self.widths or len(self.widths) != len(self.blocks):
            raise PhysMambaError(
                f"widths and blocks need one entry for each stage, not {self.widths} and {self.blocks}"
            )
        if min(self.widths) < 1:
            raise PhysMambaError(f"widths must be positive, not {self.widths}")
        if min(self.refinement, default=1) < 1:
            raise PhysMambaError(f"refinement must hold positive widths, not {self.refinement}")
        stride = 1 << len(self.widths)
        if self.view % stride or self.view > 1024:
            raise PhysMambaError(f"view must be a multiple of {stride}, up to 1024, not {self.view}")
        if self.physics_view % 16 or self.view % self.physics_view:
            raise PhysMambaError(
                f"physics_view must be a multiple of 16 that divides view ({self.view}), not {self.physics_view}"
            )
        if any(width % self.decoder_groups for width in self.widths):
            raise PhysMambaError(
                f"decoder_groups must divide each width in {self.widths}, but is {self.decoder_groups}"
            )
        if not set(self.gates) <= set(GATE_NAMES):
            raise PhysMambaError(f"gates must be among {', '.join(GATE_NAMES)}, not {self.gates}")
        if self.levels and self.optics:
            raise PhysMambaError("levels and optics cannot both be on; set one of them to false")
        if self.statistics and not (self.optics and len(self.widths) >= 3):
            raise PhysMambaError(
                f"statistics needs optics and at least 3 widths, but they are {self.optics} and {self.widths}"
            )
        if not self.looks:
            raise PhysMambaError("looks is empty; the model needs at least one look")


PRESETS = {
    "lite": NetworkConfig(),
    "clear": NetworkConfig(blocks=(0, 0, 1, 2), looks=("clear",), levels=False, optics=True, stretched=()),
    "paper": NetworkConfig(
        view=256,
        widths=(256, 256, 256, 256),
        blocks=(3, 3, 3, 3),
        state=64,
        decoder_groups=8,
        embedding=256,
        physics_view=256,
        physics_width=32,
        levels=False,
        masking=False,
        stretched=(),
        refinement=(48, 48, 48),
    ),
}
