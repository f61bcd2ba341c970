"""Encodes a live feed to a file."""

import shutil
from contextlib import closing, suppress
from pathlib import Path

from . import h264
from .recording_file import RecordingFile
from .stream_output import LiveFrame, ThreadedOutput

RETRY_DELAY_S = 5.0
_NOMINAL_FRAME_RATE = 30  # The bits per frame are the same at any actual rate.
_BITS_PER_PIXEL = 0.2
_MIN_BITRATE = 1_000_000


class RecordingOutput(ThreadedOutput[LiveFrame]):
    """Records each frame's `output` as H.264. An error, or a new frame size or pixel shape, starts a new file.

    Attributes:
        free_bytes: The free space in the directory of `path`, or None if it is unknown.
    """

    retry_delay_s = RETRY_DELAY_S

    def __init__(self, path: Path, encoder_name: str, is_enabled: bool = True) -> None:
        self.free_bytes: int | None = None
        self._path = path.absolute()
        self._encoder_name = encoder_name
        self._file: RecordingFile | None = None
        self._encoder: h264.H264Encoder | None = None
        self._timeline = h264.MonotonicTimeline()
        super().__init__(str(path), is_enabled)

    def dequeue_frame(self) -> LiveFrame | None:
        with suppress(OSError):  # The query can block on a faulty disk, so it runs in this thread.
            self.free_bytes = shutil.disk_usage(self._path.parent).free
        return super().dequeue_frame()

    def write_frame(self, frame: LiveFrame) -> None:
        size = h264.get_encoded_size(frame.output)
        if not self._file or not self._encoder or not self._encoder.has_format(size, frame.pixel_aspect_ratio):
            self.release_resources()
            self._file = RecordingFile(self._path)
            stream = self._file.muxer.add_stream(h264.select_encoder(self._encoder_name, size), _NOMINAL_FRAME_RATE)
            bitrate = max(round(_BITS_PER_PIXEL * _NOMINAL_FRAME_RATE * size[0] * size[1]), _MIN_BITRATE)
            self._encoder = h264.H264Encoder(
                stream.codec_context, size, _NOMINAL_FRAME_RATE, bitrate, frame.pixel_aspect_ratio, is_file_output=True
            )
            self._timeline = h264.MonotonicTimeline()
            self._file.muxer.start_encoding()
        timestamp_s = self._timeline.get_timestamp(frame.arrival_time)
        self._file.mux_packets(self._encoder.encode_frame(frame.output, timestamp_s))

    def release_resources(self) -> None:
        file = self._file
        self._file = None
        if file:
            with closing(file):
                if file.muxer.streams and (packets := file.muxer.streams[0].encode(None)):
                    file.mux_packets(packets)
