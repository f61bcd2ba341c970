"""Records the restored video and the camera's original, and starts and stops them together."""

import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..utils.errors import PhysMambaError
from ..utils.queues import EncodedFrame
from .passthrough_output import SUFFIX_BY_CODEC, CameraPacket, PassthroughOutput
from .recording_file import check_writable
from .recording_output import RecordingOutput
from .stream_output import LiveFrame, ThreadedOutput

log = logging.getLogger(__name__)

_LOW_DISK_BYTES = 10**9


class Recorder:
    """Records to each of `paths`, and keeps the unrestored video beside it, as `STEM-original`.

    The original is a copy of the frames given to `send_encoded_frame`. Until there is one, as with an uncompressed
    camera, it is encoded from each frame's `raw` pixels.

    Args:
        paths: The files for the restored video. Without any, recording cannot be started.
        encoder_name: "auto" or an H.264 encoder.
        keep_original: Whether to record the original too.
        is_recording: Whether to record from the first frame, instead of waiting for `set_recording`.
        check_paths: Whether an unwritable path raises an error. Otherwise it is reported and retried while recording.

    Attributes:
        has_encoded_source: Whether the original is a copy. Set it if pixels may precede the first encoded frame.

    Raises:
        PhysMambaError: If `check_paths` is set, and one of `paths` cannot be written.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        encoder_name: str,
        keep_original: bool = True,
        is_recording: bool = True,
        check_paths: bool = True,
    ) -> None:
        for path in paths if check_paths else []:
            check_writable(path)
        self.is_available = bool(paths)
        self.is_recording = is_recording and self.is_available
        self._start_time = time.monotonic()
        self._lock = threading.Lock()
        self.has_encoded_source = False
        original_paths = {path.with_name(f"{path.stem}-original.mkv") for path in paths if keep_original}
        self._restored_outputs = [RecordingOutput(path, encoder_name, is_recording) for path in paths]
        self._raw_outputs = [RecordingOutput(path, encoder_name, is_recording) for path in original_paths]
        self._passthrough_outputs = [PassthroughOutput(path, is_recording) for path in original_paths]
        self._outputs: list[ThreadedOutput[Any]] = [
            *self._passthrough_outputs,
            *self._raw_outputs,
            *self._restored_outputs,
        ]

    def set_recording(self, is_recording: bool) -> None:
        """Start or stop, from any thread. Each start opens new files. Raises PhysMambaError if there is no path."""
        if not self.is_available:
            raise PhysMambaError("there is no file to record to; add a destination such as dive.mkv")
        with self._lock:
            if is_recording != self.is_recording:
                log.info("recording %s", "started" if is_recording else "stopped")
                self._start_time = time.monotonic()
                self.is_recording = is_recording
                for output in self._outputs:
                    output.is_enabled = is_recording

    def send_frame(self, frame: LiveFrame) -> None:
        for output in self._restored_outputs:
            output.send_frame(frame)
        if not self.has_encoded_source:
            for output in self._raw_outputs:
                output.send_frame(frame._replace(output=frame.raw))

    def send_encoded_frame(self, frame: EncodedFrame, extradata: bytes = b"") -> None:
        """Accept a frame as the camera sent it, without blocking. Call this before `send_frame` gets its pixels."""
        self.has_encoded_source = frame.codec in SUFFIX_BY_CODEC
        if self.has_encoded_source and self._passthrough_outputs:
            arrival_time = time.monotonic() - max(0, time.time() - frame.arrival_ns / 1e9)
            packet = CameraPacket(bytes(frame.data), frame.codec, frame.is_keyframe, arrival_time, extradata)
            for output in self._passthrough_outputs:
                output.send_frame(packet)

    def get_free_bytes(self) -> int | None:
        """Return the smallest free space among the directories, or None if it is unknown."""
        return min((o.free_bytes for o in self._restored_outputs if o.free_bytes is not None), default=None)

    def get_errors(self) -> list[str]:
        return [f"recording failed: {error}" for output in self._outputs if (error := output.get_error())]

    def get_warnings(self) -> list[str]:
        """Return the errors or, if there is none, a warning of low disk space."""
        free_bytes = self.get_free_bytes()
        if (errors := self.get_errors()) or not self.is_recording or free_bytes is None:
            return errors
        return (
            [f"the recording's disk has less than {_LOW_DISK_BYTES / 1e9:g} GB free"]
            if free_bytes < _LOW_DISK_BYTES
            else []
        )

    def get_status(self) -> dict[str, Any]:
        """Return `state` ("unavailable", "stopped", "recording" or "failed"), `duration_s` and `free_bytes`."""
        if not self.is_available:
            state = "unavailable"
        elif not self.is_recording:
            state = "stopped"
        else:
            state = "failed" if self.get_errors() else "recording"
        duration_s = time.monotonic() - self._start_time if self.is_recording else 0
        return {"state": state, "duration_s": duration_s, "free_bytes": self.get_free_bytes()}

    def close(self) -> None:
        for output in self._outputs:
            output.close()
