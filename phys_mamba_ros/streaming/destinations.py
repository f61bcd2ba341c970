"""Parses destinations, and opens their outputs."""

import re
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ..io.network import live_source
from ..utils.errors import PhysMambaError
from . import h264
from .access_control import is_loopback
from .recorder import Recorder
from .recording_file import CONTAINER_OPTIONS
from .stream_output import LiveFrame, StreamOutput
from .udp_output import UdpOutput
from .viewer_state import ViewerControls, ViewerState
from .web_viewer import WebViewerServer

_MIN_BITRATE = 100e3
_MAX_BITRATE = 200e6


def parse_bitrate(text: str) -> int:
    """Return the bits per second for a text such as "3M" or "800k"."""
    match = re.fullmatch(r"(\d+\.?\d*)([km]?)", text.strip().lower(), re.ASCII)
    bits = float(match[1]) * {"": 1, "k": 1e3, "m": 1e6}[match[2]] if match else 0
    if not _MIN_BITRATE <= bits <= _MAX_BITRATE:
        raise PhysMambaError(f"bitrate must be from 100k to 200M, such as 3M, not {text!r}")
    return round(bits)


def _is_local_host(host: str) -> bool:
    with suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        return True
    return is_loopback(host)


def _is_received_by(host: str, listener: str) -> bool:
    """Return whether data sent to `host` arrives at a socket that is bound to the address `listener`."""
    first, second = ("127.0.0.1" if name in ("localhost", "0.0.0.0") else name for name in (host, listener))
    return (listener in ("0.0.0.0", "::") or first == second) and _is_local_host(host)


class OutputGroup:
    """Sends frames to several destinations. They are validated here, and opened by `open_outputs`.

    Args:
        destinations: Each is `udp://HOST:PORT`, `http://HOST:PORT` or the path of a video file.
        bitrate: For each `udp://` destination, such as "3M".
        encoder: "auto" or an H.264 encoder.
        source: The camera's URL. A destination must not send to it.

    Attributes:
        recorder: Controls the file destinations, once they are open.

    Raises:
        PhysMambaError: If an argument is invalid.
    """

    def __init__(self, destinations: Sequence[str], bitrate: str, encoder: str, source: str = "") -> None:
        if duplicates := [name for name in destinations if destinations.count(name) > 1]:
            raise PhysMambaError(f"destination {live_source.sanitize_url(duplicates[0])!r} is given twice")
        self._source_address = live_source.parse_rtp_address(live_source.resolve_source(source))
        self._bitrate = parse_bitrate(bitrate)
        self._encoder_name = h264.validate_encoder_name(encoder)
        self._paths: list[Path] = []
        self._udp_addresses: list[tuple[str, int]] = []
        self._http_addresses: list[tuple[str, int]] = []
        for destination in destinations:
            self._add_destination(destination)
        self.recorder = Recorder([], encoder)
        self._udp_outputs: list[UdpOutput] = []
        self._outputs: list[StreamOutput] = []
        self._exit_stack = ExitStack()

    def _add_destination(self, destination: str) -> None:
        scheme, separator, _ = destination.lower().partition("://")
        if not separator and Path(destination).suffix.lower() in CONTAINER_OPTIONS:
            self._paths.append(Path(destination).expanduser())
            return
        if not (address := live_source.parse_host_and_port(destination)) or scheme not in ("udp", "http"):
            raise PhysMambaError(
                f"destination {live_source.sanitize_url(destination)!r} must be udp://HOST:PORT, http://HOST:PORT, "
                f"or a file that ends in {', '.join(CONTAINER_OPTIONS)}"
            )
        host = address[0] or "127.0.0.1"
        port = address[1]
        if scheme == "http":
            self._http_addresses.append((host, port))
        elif (source := self._source_address) and source[1] == port and _is_received_by(host, source[0]):
            raise PhysMambaError(f"destination {destination} is also the source; use another port, such as {port + 1}")
        else:
            self._udp_addresses.append((host, port))

    def open_outputs(
        self,
        controls: ViewerControls,
        get_source_warnings: Callable[[], list[str]] = list,
        keep_original: bool = True,
        is_recording: bool = True,
        default_token: str = "",
        check_paths: bool = True,
    ) -> None:
        """Open every destination or, after a PhysMambaError, none.

        Args:
            controls: The settings that the web viewer shows and changes.
            get_source_warnings: Returns the camera's current faults, for the web viewer. Called from its thread.
            keep_original: As for `Recorder`.
            is_recording: As for `Recorder`.
            default_token: As for `AccessPolicy`.
            check_paths: As for `Recorder`.
        """
        outputs: list[StreamOutput] = []
        with ExitStack() as stack:
            self.recorder = Recorder(self._paths, self._encoder_name, keep_original, is_recording, check_paths)
            stack.callback(self.recorder.close)
            self._udp_outputs = [UdpOutput(*a, self._bitrate, self._encoder_name) for a in self._udp_addresses]
            for output in self._udp_outputs:
                stack.callback(output.close)
            for host, port in self._http_addresses:
                state = ViewerState(controls, self.recorder, lambda: get_source_warnings() + self.get_warnings())
                server = WebViewerServer(host, port, state, default_token)
                stack.callback(server.close)
                outputs.append(server)
                print(f"the pilot's page is at {server.url}", flush=True)  # A node's log would publish the token.
            self._outputs = [*self._udp_outputs, *outputs, self.recorder]
            self._exit_stack = stack.pop_all()

    def get_warnings(self) -> list[str]:
        """Return the outputs' current faults."""
        return self.recorder.get_warnings() + [error for output in self._udp_outputs if (error := output.get_error())]

    def send_frame(self, frame: LiveFrame) -> None:
        for output in self._outputs:
            output.send_frame(frame)

    def close(self) -> None:
        self._exit_stack.close()
