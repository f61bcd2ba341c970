"""The result of the pipeline's prediction and post-processing stages."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.arrays import Array
from ..kernels.correction import Correction
from .smoothing import SmoothingState


class Visibility(NamedTuple):
    """See `Estimate` for each field."""

    transmission: NDArray[np.float32] | None
    clarity: float | None


class Estimate:
    """A frame's correction and visibility estimate.

    Attributes:
        correction: The correction at full strength, on the runtime's device.
        smoothing_state: The temporal smoothing state for the next frame, or None.
        regression_sums: The accumulated range regression sums for the next frame, or None.
        is_finite: A boolean scalar on the device, false if the network's output has a NaN or an infinity.

    Example:
        >>> estimate = restorer.estimate(rgb)
        >>> estimate.transmission.shape, 0 <= estimate.clarity <= 1
        ((3, 32, 32), True)
    """

    def __init__(
        self,
        correction: Correction,
        smoothing_state: SmoothingState | None,
        is_finite: Array,
        visibility: Callable[[], Visibility],
        regression_sums: Array | None = None,
    ) -> None:
        self.correction = correction
        self.smoothing_state = smoothing_state
        self.regression_sums = regression_sums
        self.is_finite = is_finite
        self._compute_visibility = visibility

    @cached_property
    def _visibility(self) -> Visibility:
        return self._compute_visibility()  # Lazy, since it may download from a GPU or run a second network.

    @property
    def transmission(self) -> NDArray[np.float32] | None:
        """The (3, h, w) transmission t of each channel, from 0 to 1, or None if the weights estimate no t."""
        return self._visibility.transmission

    @property
    def clarity(self) -> float | None:
        """The green channel's mean transmission outside overlays: 1 in air, and 0 in open water.

        None for weights whose transmission was not supervised.
        """
        return self._visibility.clarity
