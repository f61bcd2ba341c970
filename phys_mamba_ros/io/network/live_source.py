"""Parses a live source's URL, and decodes its frames across reconnections."""

import ipaddress
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from fractions import Fraction
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from ...utils.defaults import validate_frame_size
from ...utils.errors import PhysMambaError
from ...utils.queues import DecoderQueue, EncodedFrame, LatestValueQueue
from ...utils.throttling import WarningThrottle
from ..image.image_io import to_8_bit
from ..ros_messages.image_messages import FrameHeader, ImageFrame
from ..sources import DEFAULT_FRAME_ID
from ..video.color_conversion import ColorConverter
from ..video.display import Orientation, deinterlace_frames
from . import connections
from .live_decoder import LiveDecoder, LossStatistics

log = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 0.5
_CLOSE_TIMEOUT_S = 0.5  # The thread needs longer only while it waits for a read timeout.
_LOSS_LOG_INTERVAL_S = 5.0
_WARNING_DURATION_S = 2.0  # Longer than the period of the diagnostics.
_ENVIRONMENT_PREFIX = "env:"
_SHOW_DAMAGED_SUFFIX = "#show-damaged"
_SLOW_DECODING = "decoding is too slow; skipping to the next key frame"
_NANOSECOND = Fraction(1, 10**9)
# For each query parameter of a device: FFmpeg's option, the pattern of its values, and an example.
_DEVICE_OPTIONS = {
    "size": ("video_size", r"[1-9]\d{0,4}x[1-9]\d{0,4}", "1280x720"),
    "rate": ("framerate", r"[1-9]\d*([./]\d+)?", "30"),
    "format": ("input_format", r"\w+", "mjpeg, h264 or yuyv422"),
}
_FORMAT_NAMES = {
    "mjpg": "mjpeg",
    "jpeg": "mjpeg",
    "yuyv": "yuyv422",
    "yuy2": "yuyv422",
    "uyvy": "uyvy422",
    "grey": "gray",
}


def is_live_source(source: str) -> bool:
    return bool(re.match(r"\w+://|/dev/(video|v4l/)", source))


def resolve_source(source: str) -> str:
    """Return the URL in the environment variable NAME if `source` is `env:NAME`, and otherwise `source` itself."""
    if not source.startswith(_ENVIRONMENT_PREFIX):
        return source
    name = source.removeprefix(_ENVIRONMENT_PREFIX)
    # No error quotes the value, or a name that may be an expanded value: either can contain a password.
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise PhysMambaError("source env:NAME expects the name of an environment variable, without $: env:CAMERA_URL")
    if not (url := os.environ.get(name, "").strip()):
        raise PhysMambaError(f"source {source}: the environment variable is not set; export {name}=rtsp://HOST/PATH")
    if not is_live_source(url):
        raise PhysMambaError(f"source {source}: the value of {name} is not a URL; expected rtsp://HOST/PATH")
    return url


def sanitize_url(source: str) -> str:
    """Return `source` without its user, password, path and query, any of which may hold a secret."""
    # An @ after a slash may end a password that holds a slash, or lie in a secret: then even the host is unsure.
    if re.search(r"(?s)://.*[/?#].*@", source):
        return source.partition("://")[0] + "://..."
    return re.sub(r"(?s)://(?:.*@)?([^/?#]*).*", r"://\1", source)


def parse_host_and_port(url: str) -> tuple[str, int] | None:
    """Return (host, port) if `url` is exactly SCHEME://HOST:PORT, and otherwise None. The host may be empty."""
    match = re.fullmatch(r"\w+://@?([\w.-]*|\[[\da-fA-F:]+\]):(\d{1,5})/?", url, re.ASCII)
    return (match[1].strip("[]"), int(match[2])) if match and 0 < int(match[2]) < 1 << 16 else None


def parse_rtp_address(source: str) -> tuple[str, int] | None:
    """Return the (address, port) on which a `udp://` source listens, or None for another source."""
    source = source.removesuffix(_SHOW_DAMAGED_SUFFIX)
    address = parse_host_and_port(source) if source.lower().startswith(("udp:", "rtp:")) else None
    return address and (address[0] or "0.0.0.0", address[1])


def parse_device_options(source: str) -> tuple[str, dict[str, str]]:
    """Return the device and FFmpeg's options for a source such as `/dev/video0?size=1280x720&format=mjpeg`."""
    device, _, query = source.partition("?")
    options = {}
    for name, value in parse_qsl(query.lower(), keep_blank_values=True):
        if name not in _DEVICE_OPTIONS:
            raise PhysMambaError(f"source {device}: option {name!r} is not one of {', '.join(_DEVICE_OPTIONS)}")
        option, pattern, example = _DEVICE_OPTIONS[name]
        if not re.fullmatch(pattern, value, re.ASCII):
            raise PhysMambaError(f"source {device}: {name} {value!r} is not valid; for example, use {example}")
        options[option] = _FORMAT_NAMES.get(value, value)
    return device, options


def _create_connector(
    source: str, loss: LossStatistics, exit_stack: ExitStack
) -> Callable[[connections.StopCondition], AbstractContextManager[connections.Connection]]:
    """Return a function that connects to `source`. An invalid source is rejected here, not at each reconnection."""
    name = sanitize_url(source)
    scheme = source.partition(":")[0].lower()
    if source.startswith("/dev/"):
        device, options = parse_device_options(source)
        return partial(connections.connect_demuxer, name, device, format="v4l2", options=options)
    connect_url = partial(connections.connect_demuxer, name, source, timeout=connections.READ_TIMEOUT_S)
    if scheme in ("rtsp", "rtsps"):
        return partial(connect_url, options=connections.LOW_LATENCY_OPTIONS | {"rtsp_flags": "prefer_tcp"})
    if scheme == "http":
        return partial(connect_url, format="mpjpeg", options=connections.LOW_LATENCY_OPTIONS | {"probesize": "32"})
    if scheme == "srt":
        raise PhysMambaError(
            f"source {name}: PyAV is built without SRT; relay it with `srt-live-transmit SRT_URL "
            "udp://127.0.0.1:5600`, and use the source udp://127.0.0.1:5600"
        )
    if not (address := parse_rtp_address(source)):
        raise PhysMambaError(f"source {name}: a URL must be rtsp://HOST/PATH, http://HOST/PATH or udp://ADDRESS:PORT")
    if _is_multicast(address[0]):
        raise PhysMambaError(f"source {name}: multicast is not supported; set the camera to send to this computer")
    return connections.UdpListener(name, address, loss, exit_stack).connect_stream


def _is_multicast(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_multicast
    return False


class LiveSource:
    """Provides the latest frame of a live source, stamped with its arrival time.

    The first `dequeue_frame` connects. One thread reads and another decodes, so frames that cannot be decoded in time
    are dropped instead of queued. Both reconnect until `close`.

    Args:
        source: `udp://ADDRESS:PORT`, `rtsp://HOST/PATH`, `http://HOST/PATH` or a V4L2 device. Frames that depend on
            lost data are withheld, unless it ends in `#show-damaged`.

    Attributes:
        loss: Totals of lost packets and damaged frames.
        pixel_aspect_ratio: The width of a pixel of the latest frame, divided by its height.
        on_encoded_frame: Called from the reading thread with each frame as received and the demuxer's extradata,
            before any frame is dropped or withheld. It must not block.

    Raises:
        PhysMambaError: If `source` is invalid. Connection errors are logged, and returned by `get_warnings`.

    Example:
        >>> with closing(LiveSource("udp://127.0.0.1:5600")) as source:
        ...     frame = source.dequeue_frame(1.0)
    """

    def __init__(self, source: str) -> None:
        self.loss = LossStatistics()
        self.pixel_aspect_ratio = Fraction(1)
        self.on_encoded_frame: Callable[[EncodedFrame, bytes], None] | None = None
        self._show_damaged = source.endswith(_SHOW_DAMAGED_SUFFIX)
        source = source.removesuffix(_SHOW_DAMAGED_SUFFIX)
        self.name = sanitize_url(source)
        self._exit_stack = ExitStack()  # Closed when the thread ends.
        self._connect = _create_connector(source, self.loss, self._exit_stack)
        self._error: str | None = None  # The latest error since the last decoded frame.
        self._loss_log_time = float("-inf")
        self._last_skip_time = float("-inf")
        self._latest_frame = LatestValueQueue[tuple[Any, Orientation]]()
        self._converter = ColorConverter()
        self._throttle = WarningThrottle()
        self._log_lock = threading.Lock()
        self._skipped_count = 0
        self._last_stamp_ns = 0
        self._was_interrupted = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_connections, name="decode", daemon=True)

    @property
    def dropped_count(self) -> int:
        """The number of frames that arrived and were not taken."""
        return self._skipped_count + self._latest_frame.dropped_count

    def get_loss_warning(self) -> str | None:
        """Return a description of the packet loss, or None if there was none in the last 2 s."""
        if time.monotonic() - self.loss.last_loss_time > _WARNING_DURATION_S:
            return None
        action = "shown" if self._show_damaged else "withheld until an intact key frame arrives"
        return f"packet loss: {self.loss.format_totals()} since the start; damaged frames are {action}"

    def get_warnings(self) -> list[str]:
        """Return the current faults: a connection error, packet loss and slow decoding."""
        is_slow = time.monotonic() - self._last_skip_time < _WARNING_DURATION_S
        return list(filter(None, [self._error, self.get_loss_warning(), _SLOW_DECODING if is_slow else None]))

    def dequeue_frame(self, timeout_s: float) -> ImageFrame | None:
        """Return the latest frame that has not been taken, as HxWx3 uint8 RGB, or None after `timeout_s`."""
        if not self._thread.ident:
            self._thread.start()
        item = self._latest_frame.take_item(timeout_s)
        self._log_loss()
        if not item:
            return None
        frame, orientation = item
        rgb = orientation.apply_orientation(to_8_bit(self._converter.to_rgb(frame)))
        return ImageFrame(FrameHeader(frame.pts, DEFAULT_FRAME_ID), rgb)

    def close(self) -> None:
        """Stop the threads. One that is blocked in a read may outlive this call, but logs nothing after it."""
        with self._log_lock:
            self._closed.set()
        if self._thread.is_alive():
            self._thread.join(_CLOSE_TIMEOUT_S)

    def _log_unless_closed(self, log_message: Callable[[str], None], message: str) -> None:
        with self._log_lock:
            if not self._closed.is_set():
                log_message(message)

    def _log_loss(self) -> None:
        if time.monotonic() - self._loss_log_time > _LOSS_LOG_INTERVAL_S and (warning := self.get_loss_warning()):
            self._loss_log_time = time.monotonic()
            log.warning("%s: %s; check the link, or lower the camera's bit rate", self.name, warning)

    def _run_connections(self) -> None:
        while not self._closed.is_set():
            start_time = time.monotonic()
            try:
                self._receive_frames()
            except Exception as error:
                self._report_error(error)
            self._was_interrupted = self._last_stamp_ns > 0
            self._closed.wait(start_time + _RETRY_INTERVAL_S - time.monotonic())
        self._exit_stack.close()

    def _report_error(self, error: Exception) -> None:
        # The message of another exception type can contain the URL's password.
        self._error = str(error) if isinstance(error, PhysMambaError) else f"{self.name}: {type(error).__name__}"
        self._log_unless_closed(self._throttle, f"{self._error} (retrying)")

    def _receive_frames(self) -> None:
        """Connect, and decode until the connection ends."""
        decoding_ended = threading.Event()
        with self._connect(lambda: self._closed.is_set() or decoding_ended.is_set()) as connection:
            queue = DecoderQueue()
            extradata = getattr(connection.codec_context, "extradata", None) or b""
            arguments = connection.frames, extradata, queue
            reader = threading.Thread(target=self._read_frames, args=arguments, name="read", daemon=True)
            reader.start()
            orientation = None
            try:
                for frame in deinterlace_frames(self._decode_frames(connection.codec_context, queue)):
                    orientation = orientation or Orientation.from_frame(frame)
                    if self._was_interrupted:
                        self._was_interrupted = False
                        self._log_unless_closed(log.info, f"{self.name}: receiving video again")
                    self._latest_frame.put_item((frame, orientation))
            finally:
                decoding_ended.set()
                reader.join()

    def _read_frames(self, frames: Iterator[EncodedFrame], extradata: bytes, queue: DecoderQueue) -> None:
        try:
            for frame in frames:
                if self.on_encoded_frame:
                    self.on_encoded_frame(frame, extradata)
                queue.put_item(frame)
            raise PhysMambaError(f"{self.name}: the stream ended")
        except Exception as error:
            self._report_error(error)
        finally:
            queue.close()

    def _decode_frames(self, codec_context: Any, queue: DecoderQueue) -> Iterator[Any]:
        initial_skipped_count = self._skipped_count
        decoder = LiveDecoder(self.loss, self._show_damaged, codec_context)
        while not self._closed.is_set() and (encoded_frame := queue.take_item()):
            if initial_skipped_count + queue.dropped_count > self._skipped_count:
                self._skipped_count = initial_skipped_count + queue.dropped_count
                self._last_skip_time = time.monotonic()
                self._log_unless_closed(self._throttle, f"{self.name}: {_SLOW_DECODING}")
            try:
                for frame in decoder.decode_frame(encoded_frame):
                    validate_frame_size(frame.width, frame.height)
                    self._error = None
                    self.pixel_aspect_ratio = decoder.get_pixel_aspect_ratio()
                    frame.pts = self._assign_stamp(frame.pts or encoded_frame.arrival_ns)
                    frame.time_base = _NANOSECOND
                    yield frame
            except PhysMambaError as error:
                self._error = f"{self.name}: {error}"
                self._log_unless_closed(self._throttle, self._error)

    def _assign_stamp(self, arrival_ns: int) -> int:
        """Return a unique, increasing stamp. A reordered frame arrives before the frames that are shown before it."""
        is_reordered = 0 <= self._last_stamp_ns - arrival_ns < 10**9
        self._last_stamp_ns = self._last_stamp_ns + 1 if is_reordered else arrival_ns
        return self._last_stamp_ns
