"""The Numba versions of the kernels in `reference`, under the same names."""

from .analysis_numba import analyze_frame
from .motion_numba import estimate_motion
from .snow_numba import remove_snow
from .spatial_numba import filter_spatial
from .temporal_numba import filter_temporal

__all__ = ["analyze_frame", "estimate_motion", "filter_spatial", "filter_temporal", "remove_snow"]
