"""A range measurement: a depth image or an altitude."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MIN_SAMPLES_PER_SIDE = 128


class RangeMeasurement(NamedTuple):
    """The range to the scene of a frame, in any consistent unit.

    Attributes:
        values: A (height, width) depth image of any size, registered with the frame, or one altitude. Zero, NaN and
            infinity mean unknown.
        confidence: Falls from 1 to 0 as the measurement becomes stale.
    """

    values: NDArray[Any] | float
    confidence: float = 1.0


def subsample_depth(depth: NDArray[Any]) -> NDArray[np.float32]:
    """Return a strided copy of a (height, width) depth image, with at least 128 samples per side if it has them."""
    row_step, column_step = (max(1, length // _MIN_SAMPLES_PER_SIDE) for length in depth.shape)
    return depth[row_step // 2 :: row_step, column_step // 2 :: column_step].astype(np.float32)
