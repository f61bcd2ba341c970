"""Measures `phys-mamba stream` from UDP to UDP. This process is both the vehicle and the ground station.

usage: bench_stream.py [WIDTHxHEIGHT ...]

Each frame carries its number, drawn as black and white blocks. The delay runs from the sending of a frame's first
packet to the decoding of the restored frame with that number. The vehicle's frames are encoded beforehand.
The baseline for CPU time receives, decodes, encodes and sends the frames as the command does, without converting them.
"""

import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from typing import Any

import av
import cv2
import numpy as np
import psutil

from phys_mamba_ros.io.network import rtp
from phys_mamba_ros.io.ros_messages.image_messages import FrameHeader
from phys_mamba_ros.io.ros_messages.video_packets import PacketDecoder, VideoPacket
from phys_mamba_ros.utils.defaults import DENOISE
from phys_mamba_training.simulation import seabed

FRAME_RATE = 30
LOOP_FRAME_COUNT = 60  # Frames, so a delay of up to 2 s can be measured.
DURATION_S = 10
BIT_COUNT = 6
BLOCK_SIZE = 64
BITS_PER_PIXEL = 0.16  # 10 Mbit/s at 1080p, as a BlueROV2 sends.
COMMAND = [sys.executable, "-c", "from phys_mamba_ros.cli import main; main()", "stream"]
BITRATE = 3_000_000
BASELINE_SCRIPT = f"""
import itertools, sys, av
from phys_mamba_ros.io.network import live_decoder, live_source, rtp
from phys_mamba_ros.streaming import h264
receiver = rtp.open_socket(*live_source.parse_rtp_address(sys.argv[1]), 60)
packets = iter(lambda: rtp.parse_rtp_packet(*rtp.receive_datagram(receiver)), None)
decoder = live_decoder.LiveDecoder(live_decoder.LossStatistics())
frames = itertools.chain.from_iterable(map(decoder.decode_frame, rtp.depacketize_frames(packets)))
first = next(frames)
context = av.CodecContext.create(h264.SOFTWARE_ENCODER, "w")
h264.H264Encoder(context, (first.width, first.height), {FRAME_RATE}, {BITRATE})  # It configures the context.
muxer = av.open(sys.argv[2] + "?pkt_size=1400", "w", "rtp", container_options=dict(rtpflags="skip_rtcp"))
stream = muxer.add_mux_stream("h264", width=first.width, height=first.height, time_base=h264.RTP_TIME_BASE)
for index, frame in enumerate(frames):
    frame.pts = round(index / {FRAME_RATE} / h264.RTP_TIME_BASE)
    frame.time_base = h264.RTP_TIME_BASE
    for packet in context.encode(frame):
        packet.stream = stream
        muxer.mux(packet)
"""


def draw_frame_number(rgb: np.ndarray, number: int) -> np.ndarray:
    for digit in range(BIT_COUNT):
        rgb[:BLOCK_SIZE, digit * BLOCK_SIZE : (digit + 1) * BLOCK_SIZE] = 255 * (number >> digit & 1)
    return rgb


def read_frame_number(frame: Any) -> int:
    row = np.frombuffer(frame.planes[0], np.uint8)[BLOCK_SIZE // 2 * frame.planes[0].line_size :]
    return sum(int(row[digit * BLOCK_SIZE + BLOCK_SIZE // 2] > 128) << digit for digit in range(BIT_COUNT))


def encode_rtp_packets(scenes: list[np.ndarray], width: int, height: int) -> list[list[bytes]]:
    """The RTP packets of each frame of the loop."""
    written: list[bytes] = []
    groups: list[list[bytes]] = []
    target: Any = SimpleNamespace(write=written.append)
    options = {"packetsize": "1400", "rtpflags": "skip_rtcp"}
    with av.open(target, "w", "rtp", buffer_size=1400, container_options=options) as output:
        stream: Any = output.add_stream(
            "libx264", FRAME_RATE, {"preset": "superfast", "tune": "zerolatency", "g": str(FRAME_RATE)}
        )
        context = stream.codec_context
        context.width, context.height = width, height
        context.bit_rate = round(BITS_PER_PIXEL * width * height * FRAME_RATE)
        for number in range(LOOP_FRAME_COUNT):
            rgb = draw_frame_number(cv2.resize(scenes[number % len(scenes)], (width, height)), number)
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame.pts = number
            output.mux(stream.encode(frame))
            groups.append(written[sum(map(len, groups)) :])
    return groups


class LoopbackLink:
    def __init__(self, groups: list[list[bytes]]) -> None:
        self.groups = groups
        self.receiver_socket = rtp.open_socket("127.0.0.1", 0, 60)
        with rtp.open_socket("127.0.0.1", 0, 1) as probe:
            self.address = probe.getsockname()
        self.send_times: list[float] = []
        self.delays: dict[int, float] = {}  # By the frame's index in `send_times`.
        self.bits = 0
        self.stopped = False

    def send_frames(self) -> None:
        with socket.socket(type=socket.SOCK_DGRAM) as sender_socket:
            start = time.monotonic()
            count = 0
            while not self.stopped:
                index = len(self.send_times)
                time.sleep(max(0, start + index / FRAME_RATE - time.monotonic()))
                self.send_times.append(time.monotonic())
                for packet in self.groups[index % LOOP_FRAME_COUNT]:
                    count = (count + 1) & 0xFFFF
                    numbers = count.to_bytes(2, "big") + (index * 90000 // FRAME_RATE).to_bytes(4, "big")
                    sender_socket.sendto(packet[:2] + numbers + packet[8:], self.address)

    def receive_frames(self) -> None:
        decoder = PacketDecoder()
        for encoded_frame in rtp.depacketize_frames(
            iter(lambda: rtp.parse_rtp_packet(*rtp.receive_datagram(self.receiver_socket)), None)
        ):
            self.bits += 8 * len(encoded_frame.data)
            for frame in decoder.decode_packet(VideoPacket(FrameHeader(0, ""), "", encoded_frame.data)):
                newest = len(self.send_times) - 1
                index = newest - (newest - read_frame_number(frame.av_frame)) % LOOP_FRAME_COUNT
                self.delays[index] = time.monotonic() - self.send_times[index]

    def stop_threads(self) -> None:
        self.stopped = True
        self.receiver_socket.sendto(b"end", self.receiver_socket.getsockname())


def measure_command(name: str, command: list[str], groups: list[list[bytes]]) -> float:
    """Print the delay of `command`, which takes a source and a destination, and return its CPU time per frame in ms."""
    loopback = LoopbackLink(groups)
    urls = ["udp://{}:{}".format(*address) for address in (loopback.address, loopback.receiver_socket.getsockname())]
    process = psutil.Popen([*command, *urls], stderr=subprocess.DEVNULL)
    threads = [threading.Thread(target=target) for target in (loopback.send_frames, loopback.receive_frames)]
    try:
        for thread in threads:
            thread.start()
        while len(loopback.delays) < FRAME_RATE:
            if process.poll() is not None or not threads[1].is_alive():
                sys.exit("no frames came back; run phys-mamba stream by hand to see why")
            time.sleep(0.1)
        first_index = len(loopback.send_times)
        initial_bits = loopback.bits
        process.cpu_percent()  # Starts the measurement interval.
        time.sleep(DURATION_S)
        frames = range(first_index, len(loopback.send_times))
        bits = loopback.bits - initial_bits
        cpu = process.cpu_percent()
        time.sleep(1)
    finally:
        loopback.stop_threads()
        process.send_signal(signal.SIGTERM)
        process.wait()
    delays = [1e3 * loopback.delays[index] for index in frames if index in loopback.delays]
    print(
        f"{name}: {len(delays)} of {len(frames)} frames;",
        "delay p50 {:.0f} ms, p99 {:.0f}, max {:.0f};".format(*np.percentile(delays or [np.nan], [50, 99, 100])),
        f"{bits / DURATION_S / 1e6:.2f} Mbit/s; {cpu:.0f}% of a core",
        flush=True,
    )
    return 10 * cpu * DURATION_S / max(len(delays), 1)


def compare_with_baseline(size: str, scenes: list[np.ndarray]) -> None:
    groups = encode_rtp_packets(scenes, *map(int, size.split("x")))
    baseline_ms = measure_command(f"{size}, baseline", [sys.executable, "-c", BASELINE_SCRIPT], groups)
    for denoise in (0, DENOISE):
        options = ["--bitrate", str(BITRATE), "--denoise", str(denoise)]
        cpu_ms = measure_command(f"{size}, denoise {denoise:g}", [*COMMAND, *options], groups)
        print(f"  CPU per frame: {cpu_ms:.1f} ms, {cpu_ms / baseline_ms:.2f} times the baseline's", flush=True)


if __name__ == "__main__":
    if any(argument.startswith("-") for argument in sys.argv[1:]):
        sys.exit(__doc__)
    clip = [degraded for degraded, _ in seabed.render_clip(640, 360, LOOP_FRAME_COUNT // 6)]
    for frame_size in sys.argv[1:] or ["1280x720", "1920x1080"]:
        compare_with_baseline(frame_size, clip + clip[::-1])
