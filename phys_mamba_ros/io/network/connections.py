"""Connections to a live source. Each yields encoded frames until it fails or is stopped."""

import errno
import itertools
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import av

from ...utils.errors import PhysMambaError
from ...utils.queues import EncodedFrame
from ..video.video_reader import VideoReader
from . import rtp
from .live_decoder import LossStatistics

READ_TIMEOUT_S = 3.0  # Seconds without data after which a live source counts as lost.
DECODE_TIMEOUT_S = 12.0  # Seconds of data without a frame after which the data is reported as unusable.
LOW_LATENCY_OPTIONS = {"flags": "low_delay", "analyzeduration": "100000", "fpsprobesize": "0"}
_TS_PACKET_BYTES = 188
_TS_SYNC_BYTE = 0x47
_MAX_PROBE_PACKETS = 64
_UNKNOWN_PROTOCOL = "the data is not RTP or MPEG-TS; set the camera to send H.264, H.265 or JPEG over RTP"
_NO_RTP_FRAMES = (
    "RTP packets arrive, but no frame can be decoded; the camera must send JPEG, or H.264 or H.265 with repeated "
    "SPS and PPS (config-interval=1 in GStreamer)"
)
_NO_TS_FRAMES = "MPEG-TS packets arrive, but no video; the camera must send a video stream and repeat its PAT and PMT"

StopCondition = Callable[[], bool]


class Connection(NamedTuple):
    frames: Iterator[EncodedFrame]
    codec_context: Any = None  # The demuxer's decoder. RTP has none, because its packets determine the codec.


def build_bind_error(name: str, error: OSError | UnicodeError, in_use_advice: str) -> PhysMambaError:
    """Return an error that says why the address `name` could not be bound, and what to do."""
    if not isinstance(error, OSError):
        return PhysMambaError(f"{name}: the host name is not valid")
    if error.errno == errno.EADDRINUSE:
        return PhysMambaError(f"{name}: the port is in use; {in_use_advice}")
    if error.errno == errno.EADDRNOTAVAIL:
        return PhysMambaError(f"{name}: this is not an address of this computer; use 0.0.0.0 to listen on all of them")
    return PhysMambaError(f"{name}: cannot listen on this address ({str(error.strerror).partition(' (while')[0]})")


@contextmanager
def connect_demuxer(name: str, target: Any, is_stopped: StopCondition, **arguments: Any) -> Iterator[Connection]:
    """Open `target` with FFmpeg. `arguments` are those of `av.open`, and errors quote `name` instead of `target`."""
    with VideoReader(target, name, **arguments) as video:
        codec_context = video.stream.codec_context
        yield Connection(_demux_frames(video, codec_context.name, is_stopped), codec_context)


def _demux_frames(video: VideoReader, codec: str, is_stopped: StopCondition) -> Iterator[EncodedFrame]:
    try:
        for packet in video.container.demux(video.stream):
            if is_stopped():
                return
            if packet.size:
                yield EncodedFrame(time.time_ns(), packet, packet.is_keyframe, codec, is_damaged=packet.is_corrupt)
    except av.FFmpegError as error:  # Its own message would quote the URL, including the password.
        timed_out = isinstance(error, av.ExitError)
        problem = f"no data for {READ_TIMEOUT_S:g} s" if timed_out else f"reading failed ({error.strerror})"
        raise PhysMambaError(f"{video.name}: {problem}") from None


class _DatagramReader:
    """Reads a UDP socket. A timeout ends the stream and sets `error`, so that no exception passes through FFmpeg."""

    def __init__(self, udp_socket: socket.socket, is_stopped: StopCondition) -> None:
        self.error: str | None = None
        self.decode_timeout_message = _UNKNOWN_PROTOCOL
        self._socket = udp_socket
        self._is_stopped = is_stopped
        self._last_frame_time = time.monotonic()
        self._unread_data = b""

    def iter_datagrams(self) -> Iterator[tuple[int, bytes]]:
        """Yield (arrival_ns, data)."""
        while not self.error and not self._is_stopped():
            try:
                datagram = rtp.receive_datagram(self._socket)
            except TimeoutError:
                advice = f"check that the camera is on and sends to port {self._socket.getsockname()[1]}"
                self.error = f"no data for {READ_TIMEOUT_S:g} s; {advice} of this computer"
                return
            if time.monotonic() - self._last_frame_time > DECODE_TIMEOUT_S:
                self.error = self.decode_timeout_message
            yield datagram

    def iter_rtp_packets(self) -> Iterator[rtp.RtpPacket]:
        return filter(None, itertools.starmap(rtp.parse_rtp_packet, self.iter_datagrams()))

    def probe_protocol(self) -> list[rtp.RtpPacket] | None:
        """Return the first packets of an RTP stream, or None for MPEG-TS, whose data then starts at `read`."""
        packets: list[rtp.RtpPacket] = []
        for arrival_ns, data in self.iter_datagrams():
            if len(data) >= _TS_PACKET_BYTES and set(data[::_TS_PACKET_BYTES]) == {_TS_SYNC_BYTE}:
                self._unread_data = data
                self.decode_timeout_message = _NO_TS_FRAMES
                return None
            if packet := rtp.parse_rtp_packet(arrival_ns, data):
                # A quarter of arbitrary datagrams parse as RTP, so the SSRC must repeat.
                if any(earlier.ssrc == packet.ssrc for earlier in packets):
                    self.decode_timeout_message = _NO_RTP_FRAMES
                    return [*packets, packet]
                packets = [*packets[-_MAX_PROBE_PACKETS:], packet]
        return []

    def read(self, size: int) -> bytes:
        """Return at most `size` bytes of the stream, as a file does."""
        data = self._unread_data or next((data for _, data in self.iter_datagrams() if data), b"")
        self._unread_data = data[size:]
        return data[:size]

    def track_frames(self, frames: Iterable[EncodedFrame], name: str) -> Iterator[EncodedFrame]:
        """Yield `frames`, restarting the decode timeout at each. Raises PhysMambaError if a timeout ended them."""
        for frame in frames:
            self._last_frame_time = time.monotonic()
            yield frame
        self.raise_on_timeout(name)

    def raise_on_timeout(self, name: str) -> None:
        if self.error:
            raise PhysMambaError(f"{name}: {self.error}")


class UdpListener:
    """Listens on `address` for RTP or MPEG-TS, and adds lost RTP packets to `loss`.

    The socket stays open from the first connection until `exit_stack` closes, so reconnecting loses no datagram.
    """

    def __init__(self, name: str, address: tuple[str, int], loss: LossStatistics, exit_stack: ExitStack) -> None:
        self._name = name
        self._address = address
        self._loss = loss
        self._exit_stack = exit_stack
        self._socket: socket.socket | None = None

    def _bind_socket(self) -> socket.socket:
        try:
            return self._exit_stack.enter_context(rtp.open_socket(*self._address, READ_TIMEOUT_S))
        except (OSError, UnicodeError) as error:
            advice = "close the program that uses it, often the ground station, or change that program's port"
            raise build_bind_error(self._name, error, advice) from None

    @contextmanager
    def connect_stream(self, is_stopped: StopCondition) -> Iterator[Connection]:
        name = self._name
        self._socket = self._socket or self._bind_socket()
        reader = _DatagramReader(self._socket, is_stopped)
        first_packets = reader.probe_protocol()
        if first_packets is not None:
            packets = itertools.chain(first_packets, reader.iter_rtp_packets())
            yield Connection(reader.track_frames(rtp.depacketize_frames(packets, self._loss.add_lost_packets), name))
            return
        try:
            with connect_demuxer(name, reader, is_stopped, format="mpegts", options=LOW_LATENCY_OPTIONS) as connection:
                yield connection._replace(frames=reader.track_frames(connection.frames, name))
        except PhysMambaError:
            reader.raise_on_timeout(name)  # FFmpeg sees a timeout as the end of the file.
            raise
