"""Real-time underwater image restoration with Phys-Mamba."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .utils.errors import PhysMambaError

if TYPE_CHECKING:
    from .calibration.color_matrix import calibrate
    from .detection.detector import Detector
    from .restoration.color_calibration import Calibration
    from .restoration.restorer import Restorer
    from .restoration.stream import Stream

__all__ = ["Calibration", "Detector", "PhysMambaError", "Restorer", "Stream", "calibrate"]
_LAZY_IMPORTS = {
    "Calibration": ".restoration.color_calibration",
    "calibrate": ".calibration.color_matrix",
    "Detector": ".detection.detector",
    "Restorer": ".restoration.restorer",
    "Stream": ".restoration.stream",
}


def __getattr__(name: str) -> Any:
    """Import each public name lazily, so that `phys-mamba --help` loads no NumPy."""
    if name in _LAZY_IMPORTS:
        return getattr(import_module(_LAZY_IMPORTS[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
