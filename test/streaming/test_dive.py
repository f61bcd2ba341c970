"""A whole dive on loopback: each fault reaches the pilot's screens, and the original recording is complete."""

import itertools
import os
import re
import resource
import signal
import socket
import struct
import threading
from contextlib import contextmanager
from pathlib import Path

import av
import cv2
import pytest
from helpers import network_streams
from helpers.common import REPOSITORY_ROOT

from phys_mamba_ros.io.network import rtp
from phys_mamba_ros.io.video.video_reader import VideoReader

FRAME_RATE = 10
KEYFRAME_INTERVAL = 5
FRAME_COUNT = 2 * KEYFRAME_INTERVAL
FULL_DISK_BYTES = 20_000  # The log fits, and a second of video does not.


@pytest.fixture
def footage(request):
    """Real footage if it is installed, and otherwise the rendered seabed."""
    path = Path(os.environ.get("PHYS_MAMBA_DATA", REPOSITORY_ROOT.parent / "shared/data")) / "video/benthic.mp4"
    if not path.exists():
        return [rgb for rgb, _ in request.getfixturevalue("clip")[:FRAME_COUNT]]
    with VideoReader(path) as video:
        frames = itertools.islice(video.decode_frames(), FRAME_COUNT)
        return [cv2.resize(video.to_rgb(frame), (320, 180), interpolation=cv2.INTER_AREA) for frame in frames]


class Camera:
    """Sends a clip over RTP in a loop. `delivered` holds the datagrams of each frame that the link did not drop."""

    def __init__(self, frames, port):
        self.delivered = []
        self.is_lossy = False
        self.is_connected = threading.Event()
        self._groups = network_streams.packetize_frames(frames)
        self._address = "127.0.0.1", port

    def send_frames(self, stop):
        sequence_numbers = itertools.count()
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for index, group in enumerate(itertools.cycle(self._groups)):
                gop_index = index % KEYFRAME_INTERVAL
                # An outage ends at a key frame: any frame before that would lack its references.
                while not stop.wait(1 / FRAME_RATE) and gop_index == 0 and not self.is_connected.is_set():
                    pass
                if stop.is_set():
                    return
                fields = (struct.pack(">HI", next(sequence_numbers) & 0xFFFF, index * 9000) for _ in group)
                datagrams = [data[:2] + field + data[8:] for data, field in zip(group, fields, strict=True)]
                # No other frame depends on the last one before a key frame.
                if not (self.is_lossy and gop_index == KEYFRAME_INTERVAL - 1):
                    self.delivered.append(datagrams)
                    for data in datagrams:
                        sender.sendto(data, self._address)

    def decode_delivered(self):
        arrivals = ((index * 10**8, data) for index, group in enumerate(self.delivered) for data in group)
        context = av.CodecContext.create("h264", "r")
        frames = rtp.depacketize_frames(itertools.starmap(rtp.parse_rtp_packet, arrivals))
        return [image.to_ndarray().tobytes() for frame in frames for image in context.decode(av.Packet(frame.data))]


def find_last_original(directory):
    return max(directory.glob("dive-original-*.ts"), key=lambda path: path.stat().st_mtime_ns)


def decode_file(path):
    with av.open(path) as container:
        return [frame.to_ndarray().tobytes() for frame in container.decode(video=0)]


@contextmanager
def run_command(directory, source, *destinations):
    """Yield the process that records, and a function that returns its log."""
    with network_streams.run_stream_command(directory, source, *destinations, expected_status=-signal.SIGKILL) as run:
        yield run


@contextmanager
def run_launch_file(directory, source, *destinations):
    """As `run_command`."""
    from helpers.ros_graph import RosGraph  # This skips the test without ROS.

    with RosGraph(directory, f"source:={source}", f"video_out:={','.join(map(str, destinations))}") as graph:
        graph.spin_until(lambda: "page is at" in graph.log)
        yield graph.find_child_process("restore_node"), lambda: graph.log
        assert graph.send_sigint() == 0 and "Traceback" not in graph.log


@pytest.mark.parametrize("run_server", [run_command, run_launch_file])
def test_dive_reports_every_fault_and_keeps_the_original(tmp_path, open_tab, footage, cli, run_server):
    def wait_for_text(text):
        for tab in tabs:
            tab.get_by_text(text).first.wait_for()

    def wait_for_frames(frame_count):
        expected_count = len(camera.delivered) + frame_count
        network_streams.wait_until(lambda: len(camera.delivered) >= expected_count)

    desktop = open_tab(1366, 768)
    phone = open_tab(390, 800, has_touch=True, is_mobile=True)
    tabs = desktop, phone
    port = network_streams.find_free_port()
    camera = Camera(footage, port)
    arguments = f"udp://127.0.0.1:{port}", f"http://127.0.0.1:{network_streams.find_free_port()}", tmp_path / "dive.mkv"
    with (
        rtp.open_socket("127.0.0.1", port, 1) as ground_station,
        run_server(tmp_path, *arguments) as (process, log),
        network_streams.run_in_background(camera.send_frames),
    ):
        for tab in tabs:
            tab.goto(network_streams.wait_until(lambda: re.search(r"page is at (\S+)\n", log()))[1])
        wait_for_text("the port is in use")
        ground_station.close()
        network_streams.wait_until(lambda: "no data for 3 s" in log())
        camera.is_connected.set()
        desktop.fill("#wipe", "0.4")
        desktop.fill("#strength", "0.5")
        wait_for_text("● REC 00:")
        assert re.fullmatch(r"\d+\.\d GB", phone.text_content("#disk"))

        camera.is_lossy = True
        wait_for_text("RTP packets lost")
        camera.is_lossy = False

        camera.is_connected.clear()
        wait_for_text("no data for 3 s")
        wait_for_text("Feed lost: no picture for")
        with desktop.expect_download() as download:
            desktop.click("#snapshot")
        assert re.fullmatch(r"dive-\d{8}-\d{6}-\d+s-old\.png", download.value.suggested_filename)
        desktop.get_by_text("the snapshot is").wait_for()
        camera.is_connected.set()
        wait_for_text("● REC 00:")

        camera.is_connected.clear()  # The pause makes the first recording's last frame known.
        wait_for_text("REC: no video")
        phone.tap("#record")
        wait_for_text("Not recording")
        first_frame_count = len(camera.delivered)
        camera.is_connected.set()
        desktop.click("#record")
        wait_for_text("● REC 00:")

        _, hard_limit = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (FULL_DISK_BYTES, hard_limit))
        wait_for_text("dive-original: File too large")
        phone.get_by_text("Recording failed", exact=True).wait_for()
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
        wait_for_text("● REC 00:")

        wait_for_frames(2 * FRAME_RATE)
        camera.is_connected.clear()
        wait_for_text("REC: no video")
        killed_frame_count = len(camera.delivered)
        killed_path = find_last_original(tmp_path)
        process.kill()
        wait_for_text("Feed lost: no connection")

        if run_server is run_launch_file:  # The node respawns, and the open pages reconnect.
            wait_for_text("Waiting for the camera")
            assert phone.input_value("#strength") == "0.5"
            camera.is_connected.set()
            wait_for_text("● REC 00:")
            wait_for_frames(FRAME_RATE)
            camera.is_connected.clear()
            wait_for_text("REC: no video")

    expected = camera.decode_delivered()
    assert decode_file(tmp_path / "dive-original.ts") == expected[:first_frame_count]
    last_frames = decode_file(killed_path)
    assert len(last_frames) >= 2 * FRAME_RATE and last_frames == expected[:killed_frame_count][-len(last_frames) :]
    if run_server is run_launch_file:
        assert decode_file(find_last_original(tmp_path)) == expected[killed_frame_count:]
    cli("restore", tmp_path / "dive-original.ts", tmp_path / "restored.mp4")
    assert len(decode_file(tmp_path / "restored.mp4")) == first_frame_count
