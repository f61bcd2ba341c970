"""Falls back to raw frames when the model fails on a live feed."""

import logging
from contextlib import nullcontext

from ..kernels.jit import run_single_threaded
from ..restoration.range_compensation import RangeInput
from ..restoration.restorer import Frame
from ..restoration.stream import Stream
from ..runtime.devices import release_gpu_memory
from ..utils.errors import format_error
from . import warm_up
from .stream_output import LiveFrame

log = logging.getLogger(__name__)


class FailsafeRestorer:
    """Restores one camera's frames, and logs once when that fails and once when it recovers."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_failing = False

    def restore_frame(
        self, stream: Stream, frame: LiveFrame, stamp: float, out: Frame | None = None, ranges: RangeInput = None
    ) -> LiveFrame:
        """Return `frame` with `output` and `estimate` set or, if the model fails, with `failure` set."""
        stream.skips_denoising = warm_up.is_compiling()
        try:
            with run_single_threaded() if stream.skips_denoising else nullcontext():
                restored = stream.restore(frame.raw, stamp, out, ranges=ranges)
        except Exception as error:  # Out of memory, a device error, or output that is not finite.
            if not self._is_failing:
                log.error("%s: the model failed, so raw frames are sent: %s", self.name, format_error(error))
                release_gpu_memory()
            self._is_failing = True
            return frame._replace(failure=format_error(error))
        if self._is_failing:
            log.info("%s: the model works again", self.name)
        self._is_failing = False
        return frame._replace(output=restored, estimate=stream.estimate)
