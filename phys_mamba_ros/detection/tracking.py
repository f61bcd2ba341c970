"""Assigns track ids to one camera's detections, with ultralytics' ByteTrack."""

import math
from types import SimpleNamespace

import numpy as np

from ..utils.errors import PhysMambaError
from .detector import Detections, load_ultralytics

_MAX_STAMP_GAP_S = 5.0  # After a longer gap, a box in the same position is not the same object.
# The detector has applied its own threshold, so every box may start a track, and matching ignores the scores.
_BYTETRACK_OPTIONS = SimpleNamespace(
    track_high_thresh=0.0,
    track_low_thresh=0.0,
    new_track_thresh=0.0,
    fuse_score=False,
    match_thresh=0.8,  # The maximum of 1 - IoU.
    track_buffer=30,  # Frames for which a lost track is kept.
)
# Columns of ByteTrack's result.
_TRACK_ID_COLUMN = 4
_DETECTION_INDEX_COLUMN = 7


class Tracker:
    """Follows objects from frame to frame by the overlap of their predicted boxes. No id is ever reused."""

    def __init__(self) -> None:
        load_ultralytics()
        try:
            from ultralytics.engine.results import Boxes
            from ultralytics.trackers import BYTETracker
        except ImportError as error:
            raise PhysMambaError(f"tracking needs {error.name}: in the package, pip install '.[detect]'") from error
        self._boxes_class = Boxes
        self._tracker = BYTETracker(_BYTETRACK_OPTIONS)
        self._last_stamp_s = -math.inf
        self._id_offset = 0  # ByteTrack numbers its tracks from 1 again after a reset.
        self._max_id = 0

    def assign_ids(self, detections: Detections, frame_shape: tuple[int, ...], stamp_s: float) -> list[str]:
        """Get the track id of each detection. It is empty until a second frame confirms a new object.

        Args:
            detections: The next frame's detections.
            frame_shape: That frame's height and width.
            stamp_s: Its time. All tracks end if it decreases or jumps.
        """
        if not 0 <= stamp_s - self._last_stamp_s <= _MAX_STAMP_GAP_S:
            self._tracker.reset()
            self._id_offset = self._max_id
        self._last_stamp_s = stamp_s
        class_indices = np.zeros_like(detections.scores)  # ByteTrack matches across classes.
        rows = np.column_stack([detections.corners, detections.scores, class_indices])
        track_ids = [""] * len(rows)
        for track in self._tracker.update(self._boxes_class(rows, frame_shape[:2])):
            track_id = self._id_offset + int(track[_TRACK_ID_COLUMN])
            self._max_id = max(self._max_id, track_id)
            track_ids[int(track[_DETECTION_INDEX_COLUMN])] = str(track_id)
        return track_ids
