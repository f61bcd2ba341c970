from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorRange

from phys_mamba_ros.io.video.color_conversion import BT601_CODE, ColorConverter

# ITU-T T.871's full-range conversion, without the chroma offset.
RGB_TO_YUV = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
CHROMA_OFFSET = 0, 128, 128
MAX_ROUNDING_ERROR = 0.501

pytestmark = [
    pytest.mark.parametrize(("width", "height"), [(1, 1), (2, 3), (15, 2), (16, 5), (33, 4), (64, 7), (131, 38)]),
    pytest.mark.parametrize(
        ("pixel_format", "x_step", "y_step"),
        [("yuv420p", 2, 2), ("yuv422p", 2, 1), ("yuv440p", 1, 2), ("yuv444p", 1, 1)],
    ),
]


def get_planes(frame):
    return [np.ndarray((p.height, p.width), np.uint8, p, strides=(p.line_size, 1)) for p in frame.planes]


def test_to_rgb_matches_float64(width, height, pixel_format, x_step, y_step):
    frame = av.VideoFrame(width, height, pixel_format)
    frame.color_range = ColorRange.JPEG
    rng = np.random.default_rng(0)
    for plane in get_planes(frame):
        plane[:] = rng.integers(0, 256, plane.shape)
    luma, *chroma = (plane.astype(np.float64) for plane in get_planes(frame))
    upsampled = [cv2.resize(plane, None, fx=x_step, fy=y_step)[:height, :width] for plane in chroma]
    expected = (np.dstack([luma, *upsampled]) - CHROMA_OFFSET) @ np.linalg.inv(RGB_TO_YUV).T
    assert np.abs(ColorConverter().to_rgb(frame) - expected.clip(0, 255)).max() < MAX_ROUNDING_ERROR


@pytest.mark.parametrize("content", ["noise", "saturated blue"])
def test_from_rgb_matches_float64(width, height, pixel_format, x_step, y_step, content):
    rgb = np.random.default_rng(0).integers(0, 256, (height, width + 1, 3), np.uint8)[:, :width]
    if content == "saturated blue":
        rgb[:] = 0, 0, 255
    encoder = SimpleNamespace(
        width=width, height=height, pix_fmt=pixel_format, colorspace=BT601_CODE, color_range=ColorRange.JPEG
    )
    yuv = rgb @ RGB_TO_YUV.T + CHROMA_OFFSET
    padded = np.pad(yuv, [(0, -height % y_step), (0, -width % x_step), (0, 0)], "edge")
    means = padded.reshape(len(padded) // y_step, y_step, -1, x_step, 3).mean((1, 3)).clip(0, 255)
    planes = get_planes(ColorConverter().from_rgb(rgb, encoder))
    for actual, expected in zip(planes, [yuv[..., 0], means[..., 1], means[..., 2]], strict=True):
        assert np.abs(actual - expected).max() < MAX_ROUNDING_ERROR
