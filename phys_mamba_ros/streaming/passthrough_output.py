"""Records a camera's encoded frames without re-encoding them."""

import io
import queue
import time
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image

from ..io.network import rtp
from . import h264
from .recording_file import RecordingFile
from .recording_output import RETRY_DELAY_S
from .stream_output import POLL_TIMEOUT_S, ThreadedOutput

# MPEG-TS takes these streams as cameras send them, including a change of frame size, but it cannot hold JPEG.
SUFFIX_BY_CODEC = {"h264": ".ts", "hevc": ".ts", "mpeg2video": ".ts", "mjpeg": ".mkv"}
_MAX_QUEUED_FRAMES = 900  # 30 s at 30 Hz.
_MAX_PREROLL_BYTES = 64 << 20
_OVERFLOW_WARNING_DURATION_S = 5.0


class CameraPacket(NamedTuple):
    """One encoded frame, as the camera sent it."""

    data: bytes  # Annex B, or a JPEG file.
    codec: str  # A key of `SUFFIX_BY_CODEC`.
    is_keyframe: bool
    arrival_time: float  # On the monotonic clock.
    extradata: bytes = b""  # Parameter sets that were sent outside the stream, as RTSP does.
    was_enabled: bool = False  # The output's `is_enabled` when it queued this packet.


class PassthroughOutput(ThreadedOutput[CameraPacket]):
    """Writes every packet, timed by arrival, to `path` with the suffix that suits the codec.

    Each file starts at the latest key frame, so starting late or retrying loses no frame that is still buffered. An
    error or a change of codec starts a new file.
    """

    retry_delay_s = RETRY_DELAY_S

    def __init__(self, path: Path, is_enabled: bool = True) -> None:
        self._path = path.absolute()
        self._packets = queue.Queue[CameraPacket](_MAX_QUEUED_FRAMES)
        self._last_overflow_time = float("-inf")
        self._preroll: list[CameraPacket] = []  # The packets from the latest key frame on.
        self._preroll_bytes = 0
        self._parameter_sets: dict[str, bytes] = {}  # The latest, by codec. Some cameras send them only once.
        self._file: RecordingFile | None = None
        self._file_codec = ""
        self._timeline = h264.MonotonicTimeline()
        super().__init__(str(path.with_suffix("")), is_enabled)

    def send_frame(self, frame: CameraPacket) -> None:
        try:
            self._packets.put_nowait(frame._replace(was_enabled=self.is_enabled))
        except queue.Full:
            self._last_overflow_time = time.monotonic()
            self._warn_throttled(self.get_error() or "")

    def is_frame_enabled(self, frame: CameraPacket) -> bool:
        """On a slow disk, the queue can hold seconds of video when the recording is stopped."""
        return frame.was_enabled

    def get_error(self) -> str | None:
        if time.monotonic() - self._last_overflow_time < _OVERFLOW_WARNING_DURATION_S:
            return f"{self.name}: frames are lost, because the disk is slower than the camera; use a faster disk"
        return super().get_error()

    def dequeue_frame(self) -> CameraPacket | None:
        try:
            packet = self._packets.get(timeout=POLL_TIMEOUT_S)
        except queue.Empty:
            return None
        if packet.is_keyframe and (sets := rtp.extract_parameter_sets(packet.extradata + packet.data, packet.codec)):
            self._parameter_sets[packet.codec] = sets
        has_new_codec = bool(self._preroll) and self._preroll[0].codec != packet.codec
        if packet.is_keyframe or has_new_codec or self._preroll_bytes > _MAX_PREROLL_BYTES:
            self._preroll = []
            self._preroll_bytes = 0
        if packet.is_keyframe or self._preroll:
            self._preroll.append(packet)
            self._preroll_bytes += len(packet.data)
        return packet

    def write_frame(self, frame: CameraPacket) -> None:
        if self._file and self._file_codec == frame.codec:
            self._file.mux_packets([self._convert_packet(frame, frame.extradata)])
            return
        self.release_resources()
        # Without a key frame, the file starts here anyway: a stream with intra refresh may never flag one.
        first, *others = self._preroll or [frame]
        width, height = Image.open(io.BytesIO(first.data)).size if first.codec == "mjpeg" else (0, 0)
        self._file = RecordingFile(self._path.with_suffix(SUFFIX_BY_CODEC[first.codec]))
        self._file_codec = first.codec
        self._file.muxer.add_mux_stream(first.codec, width=width, height=height, time_base=h264.RTP_TIME_BASE)
        self._timeline = h264.MonotonicTimeline()
        self._file.mux_packets([self._convert_packet(first, self._parameter_sets.get(first.codec, b""))])
        self._file.mux_packets(self._convert_packet(packet, packet.extradata) for packet in others)

    def release_resources(self) -> None:
        file = self._file
        self._file = None
        if file:
            file.close()

    def _convert_packet(self, source: CameraPacket, parameter_sets: bytes) -> av.Packet:
        """Return `source` as a PyAV packet. A key frame without parameter sets gets those in `parameter_sets`."""
        data = source.data
        if source.is_keyframe:
            data = rtp.prepend_parameter_sets(data, parameter_sets, source.codec)
        packet = av.Packet(data)
        packet.time_base = h264.RTP_TIME_BASE
        packet.pts = packet.dts = round(self._timeline.get_timestamp(source.arrival_time) / h264.RTP_TIME_BASE)
        packet.is_keyframe = source.is_keyframe
        return packet
