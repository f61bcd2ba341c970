"""Scores the raw and the restored frames of a video or a bag: tracking, noise, flicker and image quality."""

import logging
from collections import defaultdict, deque
from itertools import islice

import cv2
import numpy as np

from ..io.image import image_io
from ..io.image.image_io import Pixels
from ..io.sources import FrameSource
from ..restoration.restorer import Restorer
from ..utils import defaults
from ..utils.errors import PhysMambaError
from ..utils.progress import create_progress_bar
from .baselines import apply_clahe
from .frame_numbering import iter_numbered_frames
from .metrics import image_quality, keypoints
from .metrics.temporal_noise import TemporalNoiseMeter
from .metrics.track_length import TrackLengthMeter
from .parallel import score_in_parallel
from .results import EvaluationResults, ScoredImage

log = logging.getLogger(__name__)

_FLICKER_WINDOW = 3  # Frames in a second difference.
_MAX_MOTION_SIDE_PX = 960  # Tracking and noise are measured at this size, typical of visual odometry.


class _CameraScorer:
    """Restores and scores the consecutive frames of one camera."""

    def __init__(self, restorer: Restorer, group: str, smoothing: float, baselines: bool) -> None:
        self._group = group
        self._stream = restorer.stream(smoothing)
        self._baselines = baselines
        self._trackers: dict[str, keypoints.KeypointTracker] = defaultdict(keypoints.KeypointTracker)
        self._track_meters: dict[str, TrackLengthMeter] = defaultdict(TrackLengthMeter)
        self._noise_meter = TemporalNoiseMeter()
        self._mean_colors: deque[np.ndarray] = deque(maxlen=_FLICKER_WINDOW)  # Each is (methods, 3).
        self._is_first_frame = True

    def _score_image(self, method: str, image: Pixels) -> dict[str, float]:
        scores = image_quality.compute_no_reference_metrics(image)
        match_count = self._trackers[method].count_inlier_matches(image)
        if match_count is not None:
            scores["matches"] = match_count
        return scores

    def _score_tracking(self, method: str, image: Pixels) -> dict[str, float]:
        meter = self._track_meters[method]
        meter.add_frame(image_quality.compute_luma(image))
        return {} if self._is_first_frame else {"track_length": meter.mean_length}

    def score_frame(self, raw: Pixels, number: int, seconds: float) -> tuple[ScoredImage, dict[str, Pixels]]:
        """Return the next frame's scores and each method's output. `number` and `seconds` are the recording's."""
        images = {"raw": raw, "restored": self._stream.restore(raw, seconds)}
        if self._baselines:
            images["clahe"] = apply_clahe(raw)
        scores = score_in_parallel(images, self._score_image)
        resized = {method: image_io.resize_longest_side(image, _MAX_MOTION_SIDE_PX) for method, image in images.items()}
        for motion_scores in (score_in_parallel(resized, self._score_tracking), self._noise_meter.add_frames(resized)):
            for method, method_scores in motion_scores.items():
                scores[method] |= method_scores
        estimate = self._stream.estimate
        if estimate and estimate.clarity is not None:
            scores["raw"]["clarity"] = estimate.clarity
        self._mean_colors.append(np.array([cv2.mean(image)[:3] for image in images.values()]))
        if len(self._mean_colors) == _FLICKER_WINDOW:
            differences = dict(zip(images, np.diff(np.array(self._mean_colors), 2, axis=0)[0], strict=True))
            for method, difference in differences.items():
                scores[method]["flicker"] = np.abs(difference).mean()
                scores[method]["added_flicker"] = np.abs(difference - differences["raw"]).mean()
        self._is_first_frame = False
        name = f"frame {number}" if self._group == "all" else f"{self._group} frame {number}"
        return ScoredImage(name, scores, [self._group], seconds), images


class _ReferenceReader:
    """Reads a topic's frames by stamp, with its own cursor, since they may be recorded long after the camera's."""

    def __init__(self, source: FrameSource) -> None:
        self._source = source
        self._indices_by_stamp: dict[int, list[int]] = defaultdict(list)
        for index, frame in enumerate(source.iter_frames()):
            self._indices_by_stamp[frame.header.stamp_ns].append(index)
        self._rewind_source()

    def _rewind_source(self) -> None:
        self._frames = self._source.iter_frames()
        self._next_index = 0

    def read_image(self, stamp_ns: int) -> Pixels | None:
        """Return the next unread frame with this stamp, as uint8 RGB, or None if there is none."""
        indices = self._indices_by_stamp.get(stamp_ns)
        if not indices:
            return None
        index = indices.pop(0)
        if index < self._next_index:
            self._rewind_source()
        skip_count = index - self._next_index
        frames = list(islice(self._frames, skip_count, skip_count + 1))
        self._next_index = index + 1
        return next((image.to_8_bit().rgb for _, image in self._source.iter_images(frames)), None)


def _split_reference_topic(source: FrameSource, topic: str, bits: int) -> tuple[FrameSource, _ReferenceReader]:
    """Split a bag into its one camera and a reader of the references on `topic`."""
    from ..io.sources.bag_source import BagSource  # A video needs none of the bag libraries.

    if not isinstance(source, BagSource):
        raise PhysMambaError(f"{source.path}: only a bag has a reference topic")
    camera_source, reference_source = source.split_by_topic(topic, bits)
    if len(camera_source.cameras) != 1:
        raise PhysMambaError(f"{source.path}: name the one camera that {topic} belongs to with --topic")
    return camera_source, _ReferenceReader(reference_source)


def _resize_image(rgb: Pixels, size: int | None) -> Pixels:
    return image_io.resize_square(rgb, size) if size else rgb


def _add_reference_scores(item: ScoredImage, images: dict[str, Pixels], reference: Pixels) -> None:
    if reference.shape != images["raw"].shape:
        raise PhysMambaError(
            f"the reference has shape {reference.shape}; expected {images['raw'].shape}, like the camera's frame; "
            "score with --size"
        )
    for method, image in images.items():
        item.scores[method] |= image_quality.compute_full_reference_metrics(image, reference)


def evaluate_sequence(
    results: EvaluationResults,
    restorer: Restorer,
    source: FrameSource,
    size: int | None,
    smoothing: float,
    reference: str | None = None,
    bits: int = defaults.BITS,
    baselines: bool = True,
) -> None:
    """Restore each camera of `source` as a stream, and add each frame's scores to `results`.

    Args:
        results: Receives one item for each frame.
        restorer: The method named `restored`.
        source: An open video or bag.
        size: Resize each frame to a square of this side first.
        smoothing: The streams' time constant, in seconds.
        reference: A bag's topic of references. Only frames that have one of the same stamp are then scored.
        bits: The significant bits of that topic's 16-bit frames; 0 detects them.
        baselines: Whether to score CLAHE too.

    Raises:
        PhysMambaError: If no frame can be read, or `reference` does not match one camera.
    """
    reference_reader = None
    if reference:
        source, reference_reader = _split_reference_topic(source, reference, bits)
    for camera in source.cameras:
        if "restored" in camera.split("/"):
            log.warning(
                "%s seems to be restored already: `raw` scores it as recorded, `restored` a second pass", camera
            )
    scorers = {camera: _CameraScorer(restorer, camera or "all", smoothing, baselines) for camera in source.cameras}
    unpaired_count = 0
    with create_progress_bar() as progress_bar:
        numbered_frames = iter_numbered_frames(source)
        for number, frame, image in progress_bar.track(numbered_frames, source.frame_count, description="scoring"):
            raw = _resize_image(image.to_8_bit().rgb, size)
            item, images = scorers[frame.camera].score_frame(raw, number, frame.offset_s)
            if reference_reader:
                reference_image = reference_reader.read_image(frame.header.stamp_ns)
                if reference_image is None:
                    unpaired_count += 1
                    continue
                _add_reference_scores(item, images, _resize_image(reference_image, size))
            results.add_image(item, raw, images["restored"])
    if not results.items and not unpaired_count:
        raise source.build_no_frames_error()
    results.error_count += source.error_count
    if unpaired_count:
        log.warning(
            "%d of %d frames have no %s frame of the same stamp, and are left out",
            unpaired_count,
            unpaired_count + len(results.items),
            reference,
        )
