"""Creates the streams that restore a recording's cameras, applying `--lock`, `--stereo` and `--range`."""

from collections.abc import Callable
from contextlib import suppress

from ..io.image.image_io import Pixels, resize_shortest_side
from ..io.ros_messages.image_messages import FrameHeader, ImageFrame
from ..io.sources import FrameSource
from ..restoration.lock import MAX_LOCK_SAMPLES
from ..restoration.restorer import Restorer
from ..restoration.stereo import StereoRig
from ..restoration.stream import Stream
from ..utils.errors import PhysMambaError
from ..utils.range_measurement import RangeMeasurement
from .frame_sampling import sample_frames

_LOCK_SAMPLE_SIDE = 128  # Twice the network's input size.


def _group_stereo_cameras(source: FrameSource) -> list[list[str]]:
    """Return the colour cameras and the mono cameras as separate groups, since they cannot share a correction."""
    is_mono: dict[str, bool] = {}
    first_frames = (frame for frame in source.iter_frames() if frame.camera not in is_mono)
    for frame, image in source.iter_images(first_frames):
        is_mono[frame.camera] = image.mono
        if len(is_mono) == len(source.cameras):
            break
    color_cameras = [camera for camera in source.cameras if not is_mono.get(camera)]
    mono_cameras = [camera for camera in source.cameras if is_mono.get(camera)]
    return [group for group in (color_cameras, mono_cameras) if group]


class StreamFactory:
    """Creates one `Stream` per camera of `source`. With `lock`, the constructor makes a first pass over it.

    Attributes:
        get_range: Returns the range measurement for a frame's header, or None.
    """

    def __init__(self, restorer: Restorer, source: FrameSource, lock: bool, stereo: bool, ranges: str | None) -> None:
        if stereo and len(source.cameras) < 2:
            raise PhysMambaError(f"{source.path}: --stereo needs two cameras of a bag, and there is one")
        self._stereo = stereo
        self.get_range: Callable[[FrameHeader], RangeMeasurement | None] = lambda _: None
        self._reset_range_reader: Callable[[], None] = lambda: None
        if ranges:
            from .range_lookup import open_range_lookup  # Imports the bag libraries.

            self.get_range, self._reset_range_reader = open_range_lookup(source, ranges, stereo)
        groups = _group_stereo_cameras(source) if stereo else [[camera] for camera in source.cameras]
        needs_fit = lock and not restorer.lock  # A lock file takes precedence.
        self._groups = [(self._fit_lock(restorer, source, group) if needs_fit else restorer, group) for group in groups]

    def _fit_lock(self, restorer: Restorer, source: FrameSource, cameras: list[str]) -> Restorer:
        def create_sample(image: ImageFrame) -> tuple[Pixels, RangeMeasurement | None]:
            measurement = None
            with suppress(PhysMambaError):  # The second pass reports a damaged depth image.
                measurement = self.get_range(image.header)
            return resize_shortest_side(image.rgb, _LOCK_SAMPLE_SIDE), measurement

        self._reset_range_reader()
        samples = sample_frames(source, cameras, MAX_LOCK_SAMPLES, create_sample)
        return restorer.locked(samples) if samples else restorer

    def get_restorer(self, camera: str) -> Restorer:
        """Return the restorer of `camera`, with its lock if it has one."""
        return next(restorer for restorer, cameras in self._groups if camera in cameras)

    def create_streams(self, smoothing: float) -> dict[str, Stream]:
        """Return a new stream for each camera, for one pass. `smoothing` is the time constant in seconds."""
        self._reset_range_reader()
        streams: dict[str, Stream] = {}
        for restorer, cameras in self._groups:
            if self._stereo:
                streams.update(zip(cameras, StereoRig(restorer, len(cameras), smoothing).cameras, strict=True))
            else:
                streams[cameras[0]] = restorer.stream(smoothing)
        return streams
