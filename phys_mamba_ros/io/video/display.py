"""Display processing of decoded video frames: deinterlacing, rotation and mirroring."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import av
import av.filter
import cv2
import numpy as np

from ..image.image_io import Pixels

_FIXED_POINT_ONE = 1 << 16


class Orientation(NamedTuple):
    """FFmpeg's display matrix, which shows a stored point (p, q) at (a p + c q, b p + d q)."""

    a: int = _FIXED_POINT_ONE
    b: int = 0
    c: int = 0
    d: int = _FIXED_POINT_ONE

    @classmethod
    def from_frame(cls, frame: Any) -> "Orientation":
        """The orientation of a frame that PyAV decoded."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        return cls() if matrix is None else cls(*np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].tolist())

    @property
    def is_transposed(self) -> bool:
        """Whether stored rows are displayed as columns."""
        return abs(self.b) > abs(self.a)

    @property
    def matrix(self) -> list[int]:
        return [self.a, self.b, 0, self.c, self.d, 0, 0, 0, 1 << 30]

    def apply_orientation(self, pixels: Pixels) -> Pixels:
        """Rotate and mirror stored (height, width, channels) pixels as a player does."""
        pixels = cv2.transpose(pixels) if self.is_transposed else pixels
        for axis, direction in enumerate((self.b, self.c) if self.is_transposed else (self.d, self.a)):
            pixels = cv2.flip(pixels, axis) if direction < 0 else pixels
        return pixels

    def invert_orientation(self, pixels: Pixels) -> Pixels:
        """Undo `apply_orientation`."""
        return self._replace(b=self.c, c=self.b).apply_orientation(pixels)


def deinterlace_frames(frames: Iterator[Any]) -> Iterator[Any]:
    """One progressive frame for each of `frames`."""
    for (interlaced, width, height, pixel_format), segment in groupby(
        frames, lambda frame: (frame.interlaced_frame, frame.width, frame.height, frame.format.name)
    ):
        if not interlaced or min(width, height) < 8:
            yield from segment
            continue
        graph: Any = None
        for frame in segment:
            if graph is None:
                graph = av.filter.Graph()
                source = graph.add(
                    "buffer", video_size=f"{width}x{height}", pix_fmt=pixel_format, time_base=str(frame.time_base),
                    colorspace=str(frame.colorspace), range=str(frame.color_range),
                )  # fmt: skip
                filters = graph.add("bwdif", "send_frame"), graph.add("settb", str(frame.time_base))
                graph.link_nodes(source, *filters, graph.add("buffersink")).configure()
            yield from _filter_frame(graph, frame)
        yield from _filter_frame(graph, None)


def _filter_frame(graph: Any, frame: Any) -> Iterator[Any]:
    graph.push(frame)
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            yield graph.pull()
