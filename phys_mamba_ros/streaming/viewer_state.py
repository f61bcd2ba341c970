"""The state that all clients of a web viewer share: the latest frame, its JPEGs, the settings and the faults."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any, Protocol

import cv2

from ..io.image.image_io import Pixels, to_8_bit
from ..restoration.restorer import Restorer
from ..utils import defaults
from ..utils.errors import PhysMambaError
from .recorder import Recorder
from .stream_output import LiveFrame

FEED_TIMEOUT_S = 1.5  # A frame that is older counts as a lost feed.
_MAX_PIXEL_ASPECT_RATIO = Fraction(4)  # Limits the size of the resampled image, whatever a stream declares.


class ViewerControls(Protocol):
    """The settings that the web viewer shows and changes."""

    restorer: Restorer
    enabled: bool

    @property
    def jpeg_quality(self) -> int: ...

    def set_control(self, name: str, value: Any) -> None:
        """Set the control `name` to a validated `value`. Called from the server's thread."""


def encode_image(
    rgb: Pixels, suffix: str, pixel_aspect_ratio: Fraction = Fraction(1), downscale: int = 1, jpeg_quality: int = 0
) -> bytes:
    """Return HxWx3 `rgb` as a ".jpg" or ".png" file with square pixels, and each side divided by `downscale`."""
    height, width = rgb.shape[:2]
    ratio = min(max(pixel_aspect_ratio, 1 / _MAX_PIXEL_ASPECT_RATIO), _MAX_PIXEL_ASPECT_RATIO)
    size = max(1, round(width * max(ratio, 1) / downscale)), max(1, round(height / min(ratio, 1) / downscale))
    if size != (width, height):
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA if downscale > 1 else cv2.INTER_LINEAR)
    options = [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality] if jpeg_quality else []
    return cv2.imencode(suffix, cv2.cvtColor(to_8_bit(rgb), cv2.COLOR_RGB2BGR), options)[1].tobytes()


class JpegCache:
    """Encodes each version of a frame once, when the first client requests it."""

    def __init__(self, frame: LiveFrame, quality: int) -> None:
        self.frame = frame
        self._quality = quality
        self._jpegs: dict[tuple[int, int], asyncio.Future[bytes]] = {}

    def get_age(self) -> float:
        """Return the seconds since the frame arrived."""
        return time.monotonic() - self.frame.arrival_time

    def get_jpeg(self, is_raw: bool = False, downscale: int = 1) -> "asyncio.Future[bytes]":
        rgb = self.frame.raw if is_raw else self.frame.output
        key = id(rgb), downscale
        if key not in self._jpegs:
            arguments = rgb, ".jpg", self.frame.pixel_aspect_ratio, downscale, self._quality
            self._jpegs[key] = asyncio.get_running_loop().run_in_executor(None, encode_image, *arguments)
        return asyncio.shield(self._jpegs[key])  # A client that disconnects must not cancel it for the others.


class ViewerState:
    """Reports the status to clients, and applies their controls. `get_warnings` returns the current faults."""

    def __init__(self, controls: ViewerControls, recorder: Recorder, get_warnings: Callable[[], list[str]]) -> None:
        self.latest: JpegCache | None = None
        self._controls = controls
        self._recorder = recorder
        self._get_warnings = get_warnings

    def set_frame(self, frame: LiveFrame) -> None:
        self.latest = JpegCache(frame, self._controls.jpeg_quality)

    def get_status(self) -> dict[str, Any]:
        restorer = self._controls.restorer
        frame = self.latest.frame if self.latest else None
        return {
            "looks": restorer.looks,
            "look": restorer.look,
            "strength": restorer.strength,
            "max_strength": defaults.MAX_STRENGTH,
            "denoise": restorer.denoise,
            "max_denoise": defaults.MAX_DENOISE,
            "remove_snow": restorer.remove_snow,
            "enabled": self._controls.enabled,
            "age": self.latest.get_age() if self.latest else None,
            "clarity": frame.estimate.clarity if frame and frame.estimate else None,
            "failure": frame.failure if frame else None,
            "recording": self._recorder.get_status(),
            "warnings": self._get_warnings(),
        }

    def apply_control(self, name: str, value: Any) -> None:
        """Apply a client's setting. An invalid one is ignored, because the page sends none."""
        with suppress(PhysMambaError):
            if name == "strength":
                self._controls.set_control(name, defaults.validate_range(name, value, defaults.MAX_STRENGTH))
            elif name == "denoise":
                self._controls.set_control(name, defaults.validate_range(name, value, defaults.MAX_DENOISE))
            elif name == "look" and value in self._controls.restorer.looks:  # noqa: SIM114
                self._controls.set_control(name, value)
            elif name in ("enabled", "remove_snow") and isinstance(value, bool):
                self._controls.set_control(name, value)
            elif name == "record" and isinstance(value, bool):
                self._recorder.set_recording(value)
