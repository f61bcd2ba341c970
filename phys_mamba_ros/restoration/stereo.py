"""Stereo rigs: side-by-side cameras that share a correction, so that a point has one colour in all of them."""

from copy import copy

import numpy as np
from numpy.typing import NDArray

from ..kernels import arrays
from ..kernels.arrays import Array
from ..utils import defaults
from .range_compensation import RangeInput
from .stream import Stream, StreamSettings

_SYNC_TOLERANCE_S = 0.005  # The maximum stamp difference within a stereo pair.
_MAX_FRAME_AGE_S = 1.0  # An older frame is not compared with the other cameras' frames.
# Two cameras agree if their mean colours differ by less than the first, plus the second times the brighter colour.
_ABSOLUTE_COLOR_TOLERANCE = 0.02
_RELATIVE_COLOR_TOLERANCE = 0.15
_REJOIN_FRAME_COUNT = 60  # Frames in agreement before a camera rejoins; a strobing camera agrees intermittently.


def _is_similar_color(first: NDArray[np.float32], second: NDArray[np.float32]) -> bool:
    tolerance = _ABSOLUTE_COLOR_TOLERANCE + _RELATIVE_COLOR_TOLERANCE * np.maximum(first, second)
    return bool((abs(first - second) < tolerance).all())


class StereoRig:
    """Cameras that share one correction. Each is a `Stream`, and all must be called from one thread.

    The correction is averaged along each row, so a point on the same row of two rectified images gets one colour,
    whatever its disparity. A camera that is much darker or brighter than the others is restored independently.

    Args:
        restorer: The `Restorer` that all cameras use.
        count: The number of cameras.
        smoothing: The smoothing time constant in seconds.

    Example:
        >>> left, right = StereoRig(restorer, 2).cameras
        >>> pair = left.restore(rgb, 0.0), right.restore(rgb, 0.0)
    """

    def __init__(self, restorer: StreamSettings, count: int, smoothing: float = defaults.SMOOTHING) -> None:
        self.shared = Stream(restorer, smoothing)
        self.cameras = [StereoCamera(self, smoothing) for _ in range(count)]
        self.served_cameras: set[StereoCamera] = set()  # The cameras that have used the current shared estimate.
        self._last_frames: dict[StereoCamera, tuple[float, NDArray[np.float32]]] = {}  # Stamps and mean colours.
        self._outliers: set[StereoCamera] = set()

    def compare_cameras(self, camera: "StereoCamera", rgb: Array, stamp: float) -> bool:
        """Update each camera's `is_independent`. Return whether this frame can reuse the shared estimate."""
        stride = max(1, min(rgb.shape[:2]) // 32)
        subsample = arrays.normalize_frame(arrays.expand_mono_frame(rgb[::stride, ::stride]))
        self._last_frames[camera] = stamp, np.array(subsample.mean((1, 2)).tolist())
        colors = {
            other: color
            for other, (other_stamp, color) in self._last_frames.items()
            if abs(stamp - other_stamp) < _MAX_FRAME_AGE_S
        }
        matches = {
            first: {second for second in colors if _is_similar_color(colors[first], colors[second])} for first in colors
        }
        outliers = {other for other in colors if len(matches[other]) == 1 < len(colors)}
        is_synchronized = (
            camera not in self.served_cameras and -_MAX_FRAME_AGE_S < stamp - self.shared.stamp < _SYNC_TOLERANCE_S
        )
        # When the lamps come on, the first camera to show it differs from the others' older frames, but only once.
        for outlier in outliers if is_synchronized else outliers & self._outliers:
            if not outlier.is_independent:
                outlier.estimate = None
            outlier.frames_to_rejoin = _REJOIN_FRAME_COUNT
        self._outliers = outliers
        if camera.is_independent and camera not in outliers:
            camera.frames_to_rejoin -= 1
        return is_synchronized and bool(matches.get(camera, set()) & self.served_cameras)


class StereoCamera(Stream):
    """One camera of a `StereoRig`."""

    def __init__(self, rig: StereoRig, smoothing: float) -> None:
        super().__init__(rig.shared.restorer, smoothing)
        self.rig = rig
        self.frames_to_rejoin = 0

    def _set_locked(self, locked: bool) -> None:
        """Lock or release this camera and the rig's shared correction."""
        super()._set_locked(locked)
        self.rig.shared.locked = locked

    @property
    def is_independent(self) -> bool:
        """Whether the camera is currently restored without the shared estimate."""
        return self.frames_to_rejoin > 0

    def restore(self, rgb: Array, stamp: float, out: Array | None = None, *, ranges: RangeInput = None) -> Array:
        """Restore this camera's next frame. See `Stream.restore`."""
        pipeline = self.restorer.pipeline
        shared = self.rig.shared
        frame = pipeline.upload_frame(rgb, self.restorer.mask, ranges)
        estimate = shared.estimate if self.rig.compare_cameras(self, rgb, stamp) else None
        if self.is_independent:
            return self._restore_uploaded(pipeline, frame, stamp, out)
        shared.smoothing = self.smoothing
        estimate = estimate or shared.estimate_next(pipeline, frame, stamp)
        row_estimate = copy(estimate)
        row_estimate.correction = estimate.correction.average_rows()
        restored = self._denoise_and_correct(pipeline, frame, row_estimate, stamp, out)
        if estimate is not shared.estimate:
            shared.commit_state(pipeline, estimate, stamp)
            self.rig.served_cameras.clear()
        self.rig.served_cameras.add(self)
        self.estimate = estimate
        return restored
