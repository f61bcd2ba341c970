"""The interface between the pipeline and a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from ..kernels.arrays import Array
from ..kernels.denoising.stage import DenoisingState
from ..model.config import NetworkConfig

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class NetworkOutputs(NamedTuple):
    """The network's outputs for one input of side 2n."""

    correction: Array  # (16, n, n)
    transmission: Array | None = None  # (3, h, w)
    valid_mask: Array | None = None  # (1, n, n), from 0 on an overlay to 1 on the scene


class Runtime(ABC):
    """One network and its kernels, on one device. Its arrays are NumPy's or PyTorch's, and stay on that device."""

    name: str
    config: NetworkConfig
    factory: Callable[[], "Runtime"] | None = None  # Opens an equivalent runtime. `create_runtime` sets it.

    def __reduce__(self) -> str | tuple[Any, ...]:
        """ONNX Runtime sessions and CUDA graphs cannot be pickled, so unpickling calls `factory`."""
        return (self.factory, ()) if self.factory else super().__reduce__()

    @abstractmethod
    def to_device(self, array: Array) -> Array:
        """Convert an array or tensor to this runtime's array type and device."""

    @abstractmethod
    def to_host(self, *arrays: Array) -> list[NDArray[Any]]:
        """Download `arrays` to host memory. This is the only call that synchronises the device, which it does once."""

    @abstractmethod
    def downsample_frame(self, frame: Array) -> Array:
        """Downsample a (height, width, 3) integer frame to the network's (3, view, view) input, from 0 to 1."""

    @abstractmethod
    def run_network(self, view: Array, look: int) -> NetworkOutputs:
        """Run the network. `look` is an index into `config.looks`."""

    @abstractmethod
    def run_refinement(self, raw: Array, corrected: Array) -> Array:
        """Run the `RefinementHead` on (3, h, w) float32 images. The configuration must have one."""

    @abstractmethod
    def apply_correction(self, frame: Array, grid: Array, out: NDArray[Any] | None = None, dtype: Any = None) -> Array:
        """Apply a `Correction`'s grid to a frame. The runtime may write into `out`, and then returns it.

        `dtype` is the result's, and defaults to the frame's.
        """

    @abstractmethod
    def denoise_frame(
        self, frame: Array, grid: Array, amount: float, state: DenoisingState | None, valid_mask: Array | None = None
    ) -> tuple[Array, DenoisingState]:
        """See `kernels.denoising.stage.denoise_frame`."""

    @abstractmethod
    def remove_marine_snow(self, frame: Array) -> Array:
        """See `kernels.denoising.stage.remove_marine_snow`."""

    def compile_function(self, function: FunctionT) -> FunctionT:
        """Compile a pure function whose arguments are tuples of this runtime's arrays, floats and None."""
        return function
