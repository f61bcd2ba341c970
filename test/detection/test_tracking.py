import numpy as np

from phys_mamba_ros.detection.detector import Detections
from phys_mamba_ros.detection.tracking import Tracker


def assign_ids(tracker, stamp_s, *left_edges):
    """Track low-confidence boxes of 40x40 pixels."""
    corners = np.reshape([(left, 10.0, left + 40, 50.0) for left in left_edges], (-1, 4))
    detections = Detections(corners, np.full(len(corners), 0.1), ["fish"] * len(corners))
    return tracker.assign_ids(detections, (480, 640, 3), stamp_s)


def test_ids_follow_moving_objects_through_reordering_and_missed_frames():
    tracker = Tracker()
    assert assign_ids(tracker, 0.0, 0, 200) == ["1", "2"]
    assert assign_ids(tracker, 0.1, 195, 5) == ["2", "1"]
    assert assign_ids(tracker, 0.2) == []
    assert assign_ids(tracker, 0.3, 15, 400, 185) == ["1", "", "2"]
    assert assign_ids(tracker, 0.4, 20, 400) == ["1", "3"]


def test_ids_are_not_reused_after_stamp_discontinuity():
    tracker = Tracker()
    assert [assign_ids(tracker, stamp_s, 0) for stamp_s in (10, 10, 0, 60)] == [["1"], ["1"], ["2"], ["3"]]
