"""Metrics of a method's colour stability under changes that should not affect it: overlays and framing."""

from collections.abc import Callable

import cv2
import numpy as np

from ...io.image.image_io import Pixels
from ...utils.cielab import compute_mean_cie76, to_lab

Method = Callable[[Pixels], Pixels]

# Overlays are drawn on a frame of this size.
_WIDTH = 960
_HEIGHT = 540
_CENTER = np.s_[120:380, 240:720]  # No overlay touches this region.
_OVERLAP_FRACTION = 0.6


def _draw_letterbox(frame: Pixels) -> None:
    frame[:67] = frame[-68:] = 0


def _draw_dome_rim(frame: Pixels) -> None:
    frame *= cv2.circle(np.zeros_like(frame), (_WIDTH // 2, _HEIGHT // 2), 460, (1, 1, 1), cv2.FILLED)


def _draw_telemetry(frame: Pixels) -> None:
    frame[:33] = 0
    text = "DEPTH 23.4m HDG 271 ALT 1.2m"
    cv2.putText(frame, text, (10, 27), cv2.FONT_HERSHEY_SIMPLEX, 16 / 15, (255, 255, 255), 2)


def _draw_gripper(frame: Pixels) -> None:
    frame[442:, 422:537] = 15
    for base_x, tip_x in ((441, 384), (518, 576)):
        cv2.line(frame, (base_x, 459), (tip_x, 399), (225, 225, 215), 27)


OVERLAYS = {
    "letterbox_shift": _draw_letterbox,
    "dome_shift": _draw_dome_rim,
    "telemetry_shift": _draw_telemetry,
    "gripper_shift": _draw_gripper,
}


def compute_overlay_shifts(method: Method, raw: Pixels) -> dict[str, float]:
    """Compute, for each overlay, the mean CIE76 change that it causes in the centre of the output."""
    frame = cv2.resize(raw, (_WIDTH, _HEIGHT), interpolation=cv2.INTER_AREA)
    unobstructed = to_lab(method(frame)[_CENTER])
    shifts = {}
    for name, draw in OVERLAYS.items():
        covered = frame.copy()
        draw(covered)
        shifts[name] = compute_mean_cie76(unobstructed, to_lab(method(covered)[_CENTER]))
    return shifts


def compute_overlap_shift(method: Method, raw: Pixels) -> dict[str, float]:
    """Compute the mean CIE76 between the outputs for a left and a right crop of `raw`, where they overlap."""
    width = int(raw.shape[1] / (2 - _OVERLAP_FRACTION))
    overlap_width = 2 * width - raw.shape[1]
    if overlap_width < 1:
        return {}
    left, right = (method(np.ascontiguousarray(view)) for view in (raw[:, :width], raw[:, -width:]))
    return {"overlap_shift": compute_mean_cie76(to_lab(left[:, -overlap_width:]), to_lab(right[:, :overlap_width]))}
