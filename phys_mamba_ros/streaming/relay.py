"""Restores a source's frames and sends them to an output. This is the loop of the `stream` command."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..io.network import live_source
from ..kernels import yuv_numba
from ..restoration.restorer import Restorer
from ..utils import threads
from ..utils.errors import PhysMambaError
from .failsafe import FailsafeRestorer
from .playback_source import PlaybackSource
from .stream_output import LiveFrame, StreamOutput
from .warm_up import warm_up_pipeline

log = logging.getLogger(__name__)

_POLL_TIMEOUT_S = 0.25
_MAX_THREADS = 4

Source = live_source.LiveSource | PlaybackSource


def open_camera(source: str, rate: float, topic: str, bits: int) -> Source:
    """Open a URL, a device or a recording. `rate`, `topic` and `bits` apply to a recording."""
    source = live_source.resolve_source(source)
    if live_source.is_live_source(source):
        return live_source.LiveSource(source)
    path = Path(source).expanduser()
    if (port := re.fullmatch(r"(?:[\w.:]*:)?(\d{4,5})", source)) and not path.exists():
        raise PhysMambaError(f"{source}: no such file or directory; for a UDP stream, write udp://0.0.0.0:{port[1]}")
    return PlaybackSource(path, rate, topic, bits)


def configure_threads(count: int) -> None:
    """Use `count` threads for restoration. 0 uses half the cores, and leaves the others to the codecs."""
    threads.set_thread_count(count or min(threads.get_thread_count() // 2, _MAX_THREADS))


class StreamRelay:
    """Restores a source's frames, and implements the web viewer's `ViewerControls`."""

    def __init__(self, restorer: Restorer, smoothing: float, jpeg_quality: int) -> None:
        self.restorer = restorer
        self.jpeg_quality = jpeg_quality
        self.enabled = True
        self._stream = restorer.stream(smoothing)
        self._frame_count = 0
        yuv_numba.compile_conversions()
        warm_up_pipeline(restorer)

    def set_control(self, name: str, value: Any) -> None:
        setattr(self if name == "enabled" else self.restorer, name, value)

    def run(self, source: Source, output: StreamOutput) -> None:
        """Send frames from `source` to `output` until KeyboardInterrupt."""
        with suppress(KeyboardInterrupt):
            log.info("%s: waiting for video; press Ctrl-C to stop", source.name)
            self._relay_frames(source, output)

    def log_summary(self, source: Source) -> None:
        """Log the totals. Close `source` and the outputs first, so that they are final and nothing follows them."""
        loss = f", {source.loss.format_totals()}" if source.loss.lost_packets or source.loss.damaged_frames else ""
        log.info("stopped: %d frames sent, %d dropped%s", self._frame_count, source.dropped_count, loss)

    def _relay_frames(self, source: Source, output: StreamOutput) -> None:
        failsafe = FailsafeRestorer(source.name)
        shape = None
        while True:
            if not (image := source.dequeue_frame(_POLL_TIMEOUT_S)):
                continue
            arrival_time = time.monotonic() - max(0, time.time() - image.header.stamp_s)
            if image.rgb.shape != shape:
                shape = image.rgb.shape
                log.info("%s: receiving %dx%d", source.name, shape[1], shape[0])
            frame = LiveFrame(image.rgb, image.rgb, arrival_time, pixel_aspect_ratio=source.pixel_aspect_ratio)
            output.send_frame(failsafe.restore_frame(self._stream, frame, arrival_time) if self.enabled else frame)
            self._frame_count += 1
