"""Measures the restore node over real DDS. This process is both the camera and the subscriber.

usage: bench_node.py soak [SECONDS] | relay [WxH [DENOISE]] |
                     overload | inputs [NAME...] | start [cold] | viewer | restart
"""

import os
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle

import cv2
import numpy as np
import psutil
import rclpy
from rclpy.executors import SingleThreadedExecutor

from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.nodes import dds_profile
from phys_mamba_ros.nodes.subscriber import import_message_class
from phys_mamba_ros.utils.memory import configure_allocator
from phys_mamba_training.simulation import seabed

# Bytes for each pixel, and in each row for each pixel.
ENCODINGS = {
    "bgr8": (3, 3), "rgba8": (4, 4), "mono8": (1, 1), "bayer_rggb8": (1, 1), "bayer_rggb16": (2, 2),
    "yuyv": (2, 2), "nv12": (1.5, 1),
}  # fmt: skip
MAX_IN_FLIGHT = 2
DROP_TIMEOUT_NS = 250_000_000
CDR_HEADER_BYTES = 4  # The header's stamp follows.
RELAY_SCRIPT = """
import rclpy, sensor_msgs.msg as m, phys_mamba_ros.utils.memory
phys_mamba_ros.utils.memory.configure_allocator()  # As the restore node does.
rclpy.init()
node = rclpy.create_node("relay")
publisher = node.create_publisher(m.Image, "/bench/c0/out", 3)
node.create_subscription(m.Image, "/bench/c0/in", publisher.publish, 1, raw=True)
rclpy.spin(node)
"""
RELAY_COMMAND = [sys.executable, "-c", RELAY_SCRIPT]
NODE_SCRIPT_TEMPLATE = """
import rclpy, sensor_msgs.msg as m
rclpy.init()
node = rclpy.create_node("other")
{}
rclpy.spin(node)
"""
VIEWER_CODE = 'node.create_subscription(m.Image, "/bench/c0/out", lambda _: None, 10, raw=True)'
CAMERA_CODE = """
camera = node.create_publisher(m.Image, "/bench/c0/in", 3)
node.create_timer(1 / 30, lambda: camera.publish(m.Image(width=8, height=8, step=8, encoding="mono8", data=bytes(64))))
"""


def build_launch_command(camera_count: int = 1) -> list[str]:
    input_topics = ",".join(f"/bench/c{index}/in" for index in range(camera_count))
    output_topics = ",".join(f"/bench/c{index}/out" for index in range(camera_count))
    arguments = f"input_topic:={input_topics}", f"output_topic:={output_topics}"
    return ["ros2", "launch", "phys_mamba_ros", "restore.launch.py", *arguments]


def encode_message(rgb: np.ndarray, encoding: str) -> bytes:
    image = image_messages.ImageFrame(image_messages.FrameHeader(0, ""), rgb)
    if encoding == "jpeg":
        return image_messages.encode_compressed_image(image, 85)
    data = image_messages.encode_raw_image(image)
    if encoding not in ENCODINGS:
        return data
    typestore = image_messages.get_standard_typestore()
    message = typestore.deserialize_cdr(data, image_messages.IMAGE_MSGTYPE)
    bytes_per_pixel, step_per_pixel = ENCODINGS[encoding]
    message.encoding = encoding
    message.step = step_per_pixel * message.width
    message.data = np.resize(rgb, int(bytes_per_pixel * rgb.size / 3))  # The content does not affect the timing.
    return bytes(typestore.serialize_cdr(message, image_messages.IMAGE_MSGTYPE))


@cache
def render_scenes() -> list[np.ndarray]:
    """A camera that moves forth and back, so that the network runs as often as it does on a moving vehicle."""
    frames = [rgb for rgb, _ in seabed.render_clip(640, 360, 6)]
    return frames + frames[-2:0:-1]


class BenchmarkClient:
    """A publisher for each camera, and a subscription to each camera's output."""

    def __init__(self, width: int, height: int, encoding: str = "rgb8", camera_count: int = 1) -> None:
        self.msgtype = image_messages.COMPRESSED_IMAGE_MSGTYPE if encoding == "jpeg" else image_messages.IMAGE_MSGTYPE
        self.node = rclpy.create_node("bench")
        self.executor = SingleThreadedExecutor()
        self.executor.add_node(self.node)
        self.publishers = [
            self.node.create_publisher(import_message_class(self.msgtype), f"/bench/c{index}/in", 3)
            for index in range(camera_count)
        ]
        for index in range(camera_count):
            topic = f"/bench/c{index}/out/compressed" if encoding == "jpeg" else f"/bench/c{index}/out"
            self.node.create_subscription(
                import_message_class(self.msgtype), topic, partial(self._on_message, index), 10, raw=True
            )
        self.latencies: list[float] = []
        self.in_flight: list[deque[int]] = [deque(maxlen=MAX_IN_FLIGHT) for _ in range(camera_count)]  # Their stamps.
        self.first_result_time = 0.0  # By `time.monotonic`.
        self.frames = cycle([encode_message(cv2.resize(rgb, (width, height)), encoding) for rgb in render_scenes()])

    def _on_message(self, camera_index: int, data: bytes) -> None:
        self.first_result_time = self.first_result_time or time.monotonic()
        stamp = image_messages.parse_header(data, self.msgtype).stamp_ns
        self.latencies.append(time.monotonic() - stamp / 1e9)
        while self.in_flight[camera_index] and self.in_flight[camera_index][0] <= stamp:  # Any before it were dropped.
            self.in_flight[camera_index].popleft()

    def _publish_frame(self, camera_index: int = 0) -> None:
        frame = memoryview(next(self.frames))
        stamp = time.monotonic_ns()
        self.in_flight[camera_index].append(stamp)
        packed_stamp = struct.pack("<iI", *divmod(stamp, 10**9))
        parts = frame[:CDR_HEADER_BYTES], packed_stamp, frame[CDR_HEADER_BYTES + len(packed_stamp) :]
        self.publishers[camera_index].publish(b"".join(parts))

    def send_and_spin(self, seconds: float) -> None:
        for index in range(len(self.publishers)):
            self._publish_frame(index)
        end = time.monotonic() + seconds
        while (remaining_s := end - time.monotonic()) > 0:
            self.executor.spin_once(remaining_s)

    def publish_at_rate(self, rate: float, seconds: float, on_second: Callable[[], None] = lambda: None) -> int:
        """Publish at a fixed rate, and return how many frames were published."""
        self.latencies = []
        start = time.monotonic()
        sent_count = 0
        due_s = 0.0
        while (now := time.monotonic() - start) < seconds:
            if now >= due_s:
                self._publish_frame()
                sent_count += 1
                due_s = max(due_s + 1 / rate, now + 0.5 / rate)  # A camera never catches up in a burst.
                if sent_count % round(rate) == 0:
                    on_second()
            self.executor.spin_once(max(0, due_s - (time.monotonic() - start)))
        while time.monotonic() - start < seconds + 0.5:
            self.executor.spin_once(0.1)
        return sent_count

    def measure_throughput(self, seconds: float) -> float:
        """Measure frames per second, with `MAX_IN_FLIGHT` frames of each camera in flight."""
        self.latencies = []
        start = time.monotonic()
        while time.monotonic() < start + seconds:
            for camera_index, stamps in enumerate(self.in_flight):
                if len(stamps) < MAX_IN_FLIGHT or time.monotonic_ns() - stamps[-1] > DROP_TIMEOUT_NS:
                    self._publish_frame(camera_index)
            self.executor.spin_once(0.002)
        rate = len(self.latencies) / seconds
        self.publish_at_rate(1, 0)
        return rate

    def format_latency(self) -> str:
        return "latency p50 {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(self.latencies, [50, 99]) * 1e3)


@contextmanager
def run_node(command: list[str], client: BenchmarkClient) -> Iterator[psutil.Process]:
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        deadline = time.monotonic() + 60
        while len(client.latencies) < 5:
            if time.monotonic() > deadline:
                sys.exit("no frames came back")
            client.send_and_spin(1 / 30)
        yield (process.children() or [process])[0]
    finally:
        os.killpg(process.pid, signal.SIGINT)
        process.wait()
        client.node.destroy_node()


def benchmark_soak(seconds: str = "600") -> None:
    client = BenchmarkClient(1920, 1080)
    memory = list[float]()
    with run_node(build_launch_command(), client) as node:
        sent_count = client.publish_at_rate(30, float(seconds), lambda: memory.append(node.memory_info().rss / 1e6))
        received_count = len(client.latencies)
        delivery = f"{received_count} of {sent_count} frames ({received_count / sent_count:.2%})"
        print(f"1080p at 30 Hz: {delivery}; {client.format_latency()}")
        steady_memory = memory[min(60, len(memory) // 2) :]
        growth = max(steady_memory) - steady_memory[0]
        print(f"memory {steady_memory[0]:.0f} MB after the first minute, then {growth:+.1f} MB at most")
        node.cpu_percent()
        print(f"idle: {node.cpu_percent(5):.1f}% of a core")


def benchmark_relay(size: str = "3840x2160", denoise: str = "0") -> None:
    """The node's rate and memory beside those of a relay. Runs alternate, so that both see the same system load."""
    width, height = map(int, size.split("x"))
    rates: dict[str, list[float]] = {"relay": [], "restore": []}
    for name, command in (("relay", RELAY_COMMAND), ("restore", [*build_launch_command(), f"denoise:={denoise}"])) * 3:
        client = BenchmarkClient(width, height)
        with run_node(command, client) as node:
            rates[name].append(client.measure_throughput(3))
            print(f"{size}, {name}: {rates[name][-1]:.1f} frames/s, {node.memory_info().rss / 1e6:.0f} MB", flush=True)
    print(f"restore sustains {np.median(rates['restore']) / np.median(rates['relay']):.0%} of the relay's rate")


def benchmark_overload() -> None:
    client = BenchmarkClient(320, 240)
    with run_node(build_launch_command(), client):
        capacity = client.measure_throughput(5)
        sent_count = client.publish_at_rate(10 * capacity, 10)
        print(f"320x240: handles {capacity:.0f} frames/s ({1e3 / capacity:.1f} ms each)")
        delivered_rate = len(client.latencies) / 10
        print(f"offered {sent_count / 10:.0f} frames/s, delivered {delivered_rate:.0f}; {client.format_latency()}")


def benchmark_inputs(*names: str) -> None:
    """The highest rate at 1080p for each encoding, for `transmission` with the natural look, and for `4_cameras`."""
    for name in names or ("rgb8", *ENCODINGS, "jpeg", "transmission", "4_cameras"):
        client = BenchmarkClient(1920, 1080, name, 4 if name == "4_cameras" else 1)
        command = build_launch_command(len(client.publishers))
        if name == "transmission":
            command.append("look:=natural")
            topic = "/bench/c0/out/transmission"
            client.node.create_subscription(
                import_message_class(image_messages.IMAGE_MSGTYPE), topic, lambda _: None, 10, raw=True
            )
        with run_node(command, client):
            print(f"1080p, {name}: {client.measure_throughput(2):.0f} frames/s", flush=True)


def benchmark_start(numba_cache: str = "warm") -> None:
    """From the command to the first frame, with a camera that is already running. `cold` empties Numba's cache."""
    for name, command in (("relay", RELAY_COMMAND), ("restore", build_launch_command())) * (
        1 if numba_cache == "cold" else 3
    ):
        with tempfile.TemporaryDirectory() as empty:
            if numba_cache == "cold":
                os.environ["NUMBA_CACHE_DIR"] = empty
            client = BenchmarkClient(640, 480)
            start_time = time.monotonic()
            with run_node(command, client):
                print(f"{name}: first frame after {client.first_result_time - start_time:.2f} s", flush=True)


def benchmark_viewer(size: str = "1920x1080") -> None:
    """What a healthy viewer gets in each second after another is frozen or killed."""
    width, height = map(int, size.split("x"))
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        client = BenchmarkClient(width, height)
        counts = list[tuple[float, int]]()
        with (
            run_node(build_launch_command(), client),
            subprocess.Popen([sys.executable, "-c", NODE_SCRIPT_TEMPLATE.format(VIEWER_CODE)]) as other,
        ):
            client.publish_at_rate(30, 3)
            client.publish_at_rate(30, 3)
            initial_rate = len(client.latencies) / 3
            other.send_signal(signal_number)
            client.publish_at_rate(30, 25, lambda r=client, c=counts: c.append((time.monotonic(), len(r.latencies))))  # type: ignore[misc]
            other.kill()
        rates = " ".join(f"{frames / seconds:.0f}" for seconds, frames in np.diff(counts, axis=0))
        print(f"{size} at 30 Hz, {signal_number.name}: {initial_rate:.0f} frames/s before, then {rates}")


def benchmark_restart() -> None:
    """From killing an Image camera, with a CompressedImage one in its place, to the next restored frame."""
    node = psutil.Popen(build_launch_command(), stdout=subprocess.DEVNULL, start_new_session=True)
    with subprocess.Popen([sys.executable, "-c", NODE_SCRIPT_TEMPLATE.format(CAMERA_CODE)]) as first:
        time.sleep(15)
        first.kill()
    kill_time = time.monotonic()
    client = BenchmarkClient(640, 480, "jpeg")
    start_time = time.monotonic()
    client.publish_at_rate(30, 6)
    delay_s = client.first_result_time - start_time
    print(f"the new camera started after {start_time - kill_time:.2f} s, and a frame came {delay_s:.2f} s later")
    os.killpg(node.pid, signal.SIGINT)
    node.wait()


if __name__ == "__main__":
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ |= dds_profile.build_profile_environment(os.environ)
    configure_allocator()
    rclpy.init()
    commands: dict[str, Callable[..., None]] = {
        "soak": benchmark_soak,
        "relay": benchmark_relay,
        "overload": benchmark_overload,
        "inputs": benchmark_inputs,
        "start": benchmark_start,
        "viewer": benchmark_viewer,
        "restart": benchmark_restart,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
