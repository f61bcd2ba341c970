"""Real video over RTP and RTSP, on loopback."""

import base64
import io
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import av
import pytest

from .common import compile_kernels

_LOW_LATENCY_OPTIONS = {"tune": "zerolatency", "preset": "ultrafast"}
RTP_CHANNEL = 0
RTCP_CHANNEL = 1
RTCP_PACKET_TYPES = range(200, 205)
ENCODERS = {
    "h264": ("libx264", "yuv420p", _LOW_LATENCY_OPTIONS | {"g": "5", "crf": "12"}),
    "h265": ("libx265", "yuv420p", _LOW_LATENCY_OPTIONS | {"x265-params": "log-level=none:keyint=5:crf=12:open-gop=0"}),
    "jpeg": ("mjpeg", "yuvj420p", {"huffman": "default", "qmax": "2", "threads": "2"}),
}


def find_free_port():
    """Return a loopback port that is free for UDP and TCP."""
    while True:
        with suppress(OSError), socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
            tcp.bind(("127.0.0.1", 0))
            udp.bind(tcp.getsockname())
            return tcp.getsockname()[1]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def run_stream_command(log_directory, *arguments, environment=None, expected_status=0):
    """Run `phys-mamba stream` with rclpy blocked. Yields the process and a function that returns its log."""
    compile_kernels()
    script = (
        "import signal, sys; sys.modules['rclpy'] = None;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"  # A background job ignores it.
        "from phys_mamba_ros.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "stream", *map(str, arguments)]
    path = log_directory / "stream.log"
    with path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        try:
            yield process, path.read_text
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == expected_status and "Traceback" not in path.read_text()
        finally:
            process.kill()
            print(path.read_text())


@contextmanager
def run_gstreamer(pipeline):
    """Runs a pipeline, or skips the test if GStreamer lacks any of its elements."""
    for element in (part.split()[0] for part in pipeline.split(" ! ") if "/" not in part.split()[0]):
        if not shutil.which("gst-inspect-1.0") or subprocess.run(["gst-inspect-1.0", "--exists", element]).returncode:
            pytest.skip(f"GStreamer's {element} is not installed; .ci/run names the packages")
    with subprocess.Popen(["gst-launch-1.0", "-q", *pipeline.split()]) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_in_background(function):
    stop = threading.Event()
    thread = threading.Thread(target=function, args=[stop])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def mux_rtp(target, frames, codec="h264", size=1400, **options):
    """Write to a URL, or to anything with `write`, yielding after each frame."""
    with av.open(target, "w", "rtp", buffer_size=size, container_options={"packetsize": str(size)} | options) as output:
        name, pixels, settings = ENCODERS[codec]
        stream = output.add_stream(name, 15, settings)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = pixels
        for index, rgb in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame.pts = index
            output.mux(stream.encode(frame))
            yield


def packetize_frames(frames, codec="h264", **options):
    """For each frame, the RTP packets that FFmpeg sends."""
    written = []
    groups = []
    for _ in mux_rtp(SimpleNamespace(write=written.append), frames, codec, 400, rtpflags="skip_rtcp", **options):
        groups.append(written[sum(map(len, groups)) :])
    return groups


def send_rtp(target, rgb, stop, codec="h264"):
    for _ in mux_rtp(target, [rgb] * 15 * 180, codec):
        if stop.wait(1 / 15):
            return


def encode_mpegts(frames, codec="h264"):
    """Return `frames` as an MPEG-TS stream."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mpegts") as output:
        name, pixel_format, settings = ENCODERS[codec]
        stream = output.add_stream(name, 15, settings)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pixel_format
        for rgb in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
    return buffer.getvalue()


def serve_mjpeg(port, jpeg, stop):
    """Serve `jpeg` 15 times per second at /video, and status 404 at any other path."""
    with socket.create_server(("127.0.0.1", port)) as server:
        server.settimeout(0.1)
        while not stop.is_set():
            with suppress(OSError), server.accept()[0] as connection:
                if not connection.recv(4096).startswith(b"GET /video "):
                    connection.sendall(b"HTTP/1.0 404 Not Found\r\n\r\n")
                    continue
                connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=b\r\n\r\n")
                while not stop.wait(1 / 15):
                    header = f"--b\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    connection.sendall(header.encode() + jpeg + b"\r\n")


class Interleaved:
    def __init__(self, connection):
        self.connection = connection

    def write(self, packet):
        channel = RTCP_CHANNEL if packet[1] in RTCP_PACKET_TYPES else RTP_CHANNEL
        self.connection.sendall(struct.pack(">cBH", b"$", channel, len(packet)) + packet)


def serve_rtsp(port, credentials, rgb, stop):
    """A camera that asks for a password and sends RTP over the RTSP connection."""
    sdp = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"
    with socket.create_server(("127.0.0.1", port)) as server:
        server.settimeout(0.1)
        while not stop.is_set():
            with suppress(OSError, av.FFmpegError), server.accept()[0] as connection:
                while request := connection.recv(4096).decode():
                    sequence_number = request.partition("CSeq: ")[2].split()[0]
                    is_authorized = base64.b64encode(credentials.encode()).decode() in request
                    body = sdp if is_authorized and request.startswith("DESCRIBE") else ""
                    connection.sendall(
                        f"RTSP/1.0 {'200 OK' if is_authorized else '401 Unauthorized'}\r\n"
                        f"CSeq: {sequence_number}\r\nSession: 1\r\n"
                        'WWW-Authenticate: Basic realm="camera"\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n'
                        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
                    )
                    if is_authorized and request.startswith("PLAY"):
                        send_rtp(Interleaved(connection), rgb, stop)
                        break
