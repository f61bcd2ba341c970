"""`Stream`: restoration of consecutive video frames."""

import math
from typing import NamedTuple, Protocol

from ..kernels.arrays import Array
from ..kernels.denoising.stage import DenoisingState
from ..utils import defaults
from ..utils.errors import PhysMambaError
from .estimate import Estimate
from .lock import fit_lock_to_frame
from .locked_correction import LockedCorrection
from .mask import UserMask
from .pipeline import DeviceFrame, Pipeline
from .range_compensation import REGRESSION_TIME_CONSTANT_S, RangeInput

_DEFAULT_FRAME_INTERVAL_S = 1 / 30  # Assumed when a driver gives every frame the same stamp.
_MAX_NORMALIZED_DT = 1e3
_MAX_DENOISING_GAP_S = 1.0  # A frame that follows a longer gap is denoised independently.


class _DenoisingHistory(NamedTuple):
    """A denoising state, and the frame that it came from."""

    state: DenoisingState | None
    pipeline: Pipeline
    shape: tuple[int, ...]
    stamp: float


class StreamSettings(Protocol):
    """The attributes of a `Restorer` that a stream reads for each frame."""

    pipeline: Pipeline
    mask: UserMask | None
    lock: LockedCorrection | None
    remove_snow: bool

    @property
    def denoise(self) -> float:
        """See `Restorer`."""

    @property
    def strength(self) -> float:
        """See `Restorer.strength`."""

    def restore(self, rgb: Array, out: Array | None = None, *, ranges: RangeInput = None) -> Array:
        """See `Restorer.restore`."""


class Stream:
    """Restores one camera's video, with temporal smoothing to suppress flicker, and temporal denoising.

    Args:
        restorer: The `Restorer` whose current settings apply to each frame.
        smoothing: The time constant in seconds, which may be set later; 0 restores each frame independently.

    Attributes:
        estimate: The `Estimate` of the last frame, or None before the first.
        stamp: The stamp of the last frame, in seconds.
        skips_denoising: Overrides `denoise` and `remove_snow`. A live feed sets it while their kernels compile.

    Example:
        >>> stream = restorer.stream(smoothing=0.5)
        >>> restored = [stream.restore(rgb, index / 30) for index in range(3)]
    """

    smoothing = defaults.BoundedNumber(defaults.MAX_SMOOTHING)

    def __init__(self, restorer: StreamSettings, smoothing: float = defaults.SMOOTHING) -> None:
        self.restorer = restorer
        self.smoothing = smoothing
        self.estimate: Estimate | None = None
        self.stamp = 0.0
        self.skips_denoising = False
        self._locked = False
        self._live_lock: LockedCorrection | None = None
        self._pipeline: Pipeline | None = None
        self._denoising_history: _DenoisingHistory | None = None

    @property
    def locked(self) -> bool:
        """While true, the stream keeps a lock that it fits to the next frame that is not blank."""
        return self._locked

    @locked.setter
    def locked(self, locked: bool) -> None:
        self._set_locked(locked)

    @property
    def live_lock(self) -> LockedCorrection | None:
        """The lock that `locked` has fitted, or None. Set it to resume with a lock of the restorer's current look."""
        return self._live_lock

    @live_lock.setter
    def live_lock(self, lock: LockedCorrection | None) -> None:
        self._live_lock = lock
        self._pipeline = self.restorer.pipeline
        self.estimate = None

    def _set_locked(self, locked: bool) -> None:
        self._locked = locked
        if not locked:
            self._live_lock = None

    def restore(self, rgb: Array, stamp: float, out: Array | None = None, *, ranges: RangeInput = None) -> Array:
        """Restore the next frame.

        Args:
            rgb: An HxWx3 RGB or HxW mono frame, as for `Restorer.restore`.
            stamp: The frame's time in seconds.
            out: An output array, as for `Restorer.restore`.
            ranges: A depth image or an altitude, as for `Restorer.restore`.

        Returns:
            The restored frame, with the shape and dtype of `rgb`.

        Raises:
            PhysMambaError: `stamp` is not finite, or another argument has the wrong shape or type.
            FloatingPointError: The network's output is not finite. The stream's state is unchanged.
        """
        pipeline = self.restorer.pipeline
        return self._restore_uploaded(pipeline, pipeline.upload_frame(rgb, self.restorer.mask, ranges), stamp, out)

    def _restore_uploaded(self, pipeline: Pipeline, frame: DeviceFrame, stamp: float, out: Array | None) -> Array:
        estimate = self.estimate_next(pipeline, frame, stamp)
        restored = self._denoise_and_correct(pipeline, frame, estimate, stamp, out)
        self.commit_state(pipeline, estimate, stamp)
        return restored

    def _denoise_and_correct(
        self, pipeline: Pipeline, frame: DeviceFrame, estimate: Estimate, stamp: float, out: Array | None
    ) -> Array:
        settings = self.restorer
        strength = settings.strength  # Another thread may change it.
        if self.skips_denoising:
            return pipeline.apply_correction(frame, estimate, strength, out)
        state = self._get_denoising_state(pipeline, frame, stamp)
        frame, state = pipeline.denoise_frame(frame, estimate, strength, settings.denoise, settings.remove_snow, state)
        restored = pipeline.apply_correction(frame, estimate, strength, out)
        self._denoising_history = _DenoisingHistory(state, pipeline, frame.pixels.shape, stamp)
        return restored

    def _get_denoising_state(self, pipeline: Pipeline, frame: DeviceFrame, stamp: float) -> DenoisingState | None:
        """Return the previous frame's state, or None if `frame` does not continue that video."""
        history = self._denoising_history
        if not self.smoothing or not history or history.pipeline is not pipeline or history.shape != frame.pixels.shape:
            return None
        return history.state if 0 <= stamp - history.stamp < _MAX_DENOISING_GAP_S else None

    def estimate_next(self, pipeline: Pipeline, frame: DeviceFrame, stamp: float) -> Estimate:
        """Return the frame's smoothed estimate. Smoothing resets when the look changes or `stamp` decreases."""
        if not math.isfinite(stamp):
            raise PhysMambaError(f"stamp must be a finite time in seconds, not {stamp}")
        locked = self.locked  # Another thread may change it.
        if not locked or pipeline is not self._pipeline:
            self._live_lock = None
        elapsed = float(stamp - self.stamp) or _DEFAULT_FRAME_INTERVAL_S
        previous = self.estimate if pipeline is self._pipeline and elapsed > 0 else None
        state = previous.smoothing_state if previous else None
        regression_sums = previous.regression_sums if previous else None
        if regression_sums is not None:
            regression_sums = regression_sums * math.exp(-elapsed / REGRESSION_TIME_CONSTANT_S)
        if lock := self.restorer.lock or self._live_lock:
            return pipeline.estimate_correction(frame, regression_sums=regression_sums, lock=lock)
        if time_constant := self.smoothing:
            normalized_dt = min(elapsed / time_constant, _MAX_NORMALIZED_DT)
            estimate = pipeline.estimate_correction(frame, state, normalized_dt, regression_sums)
        else:
            estimate = pipeline.estimate_correction(frame, regression_sums=regression_sums)
        lock = fit_lock_to_frame(pipeline, frame, estimate) if locked else None
        self._live_lock = lock
        return pipeline.estimate_correction(frame, regression_sums=regression_sums, lock=lock) if lock else estimate

    def commit_state(self, pipeline: Pipeline, estimate: Estimate, stamp: float) -> None:
        """Record `estimate` as the last frame's. Call it only after the frame has been restored."""
        self._pipeline = pipeline
        self.estimate = estimate
        self.stamp = stamp
