"""A real ROS graph for tests: launch files in their own processes, and one node in this one."""

import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from .common import compile_kernels
from .message_builders import make_raw_image

rclpy = pytest.importorskip("rclpy", reason="ROS 2 is not sourced")

from diagnostic_msgs.msg import DiagnosticArray  # noqa: E402
from rcl_interfaces.srv import GetParameters, SetParameters  # noqa: E402
from rclpy.parameter import Parameter, parameter_value_to_python  # noqa: E402
from rclpy.qos import QoSProfile, ReliabilityPolicy  # noqa: E402
from sensor_msgs.msg import Image  # noqa: E402

from phys_mamba_ros.io.ros_messages import image_messages  # noqa: E402

STAMP_COUNTER = itertools.count(100)
BEST_EFFORT_QOS = QoSProfile(depth=10, reliability=ReliabilityPolicy.BEST_EFFORT)
_NAMESPACE_COUNTER = itertools.count()


class RosGraph:
    """One launch, in a unique namespace, and a test node in that namespace."""

    def __init__(self, log_directory, *arguments, file="restore.launch.py", environment=None, command=None):
        compile_kernels()
        if not rclpy.ok():
            rclpy.init(signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
        self.namespace = f"/test_{os.getpid()}_{next(_NAMESPACE_COUNTER)}"
        self.node = rclpy.create_node("tester", namespace=self.namespace)
        self.executor = rclpy.executors.SingleThreadedExecutor()
        self.executor.add_node(self.node)
        launch_target = ["phys_mamba_ros", file] if isinstance(file, str) else [file]
        self._log_path = log_directory / f"{self.namespace[1:]}.log"
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                command or ["ros2", "launch", *launch_target, f"namespace:={self.namespace}", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"ROS_LOG_DIR": str(log_directory), "PYTHONUNBUFFERED": "1"} | (environment or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.send_sigint()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.node.destroy_node()

    @property
    def log(self):
        return self._log_path.read_text()

    def send_sigint(self):
        """Send SIGINT to the process group, as Ctrl-C does, and return the exit status."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(30)

    def find_child_process(self, name):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if name in " ".join(child.cmdline()))

    def spin_until(self, condition, action=None, timeout_s=120):
        """Spin, and repeat `action` five times a second, until `condition` returns a truthy value."""
        deadline = time.monotonic() + timeout_s
        next_action_time = 0
        while not (result := condition()):
            assert time.monotonic() < deadline, self.log
            if action and time.monotonic() > next_action_time:
                action()
                next_action_time = time.monotonic() + 0.2
            self.executor.spin_once(0.02)
        return result

    def wait_for_log(self, text):
        """Launch forwards a node's output later than DDS delivers the node's messages, so a test must wait for it."""
        self.spin_until(lambda: text in self.log)

    def collect_messages(self, topic, message_class=Image, qos=10, raw=True):
        received = []
        self.node.create_subscription(message_class, topic, received.append, qos, raw=raw)
        return received

    def call_service(self, service_class, name, **fields):
        client = self.node.create_client(service_class, name)
        self.spin_until(client.service_is_ready)
        futures = []
        self.spin_until(
            lambda: any(future.done() for future in futures),
            lambda: futures.append(client.call_async(service_class.Request(**fields))),
        )
        return next(future for future in futures if future.done()).result()


def publish_until_received(graph, publisher, received, make_message, msgtype=image_messages.IMAGE_MSGTYPE):
    """Publish `make_message(stamp)` until `received` has a message with that stamp, and return that message."""
    stamp = next(STAMP_COUNTER)
    received.clear()

    def find_response():
        return next((data for data in received if image_messages.parse_header(data, msgtype).stamp_s == stamp), None)

    return graph.spin_until(find_response, lambda: publisher.publish(make_message(stamp)))


def exchange_frame(graph, publisher, received, pixels, encoding="rgb8"):
    """Publish `pixels` as an Image until it is restored, and return the restored RGB pixels."""
    data = publish_until_received(graph, publisher, received, lambda stamp: make_raw_image(pixels, encoding, stamp))
    return image_messages.decode_image(data, image_messages.IMAGE_MSGTYPE).rgb


def restore_through_node(graph, rgb, input_topic="camera/image_raw", output_topic="restored/image_raw"):
    """As `exchange_frame`, with a new publisher and subscription."""
    publisher = graph.node.create_publisher(Image, input_topic, 1)
    return exchange_frame(graph, publisher, graph.collect_messages(output_topic), rgb)


def wait_for_status(graph, condition, action=None):
    """Wait for a new diagnostic status that meets `condition(level, values)`, and return it with its values."""
    arrays = graph.collect_messages("/diagnostics", DiagnosticArray, raw=False)

    def find_status():
        for status in (status for array in arrays for status in array.status):
            values = {pair.key: pair.value for pair in status.values}
            if graph.namespace in status.name and condition(status.level, values):
                return status, values
        return None

    return graph.spin_until(find_status, action)


@pytest.fixture(scope="module", name="graph")
def graph_fixture(tmp_path_factory):
    """A restore node for a whole test file. `graph.out` collects its restored frames."""
    with RosGraph(tmp_path_factory.mktemp("node"), "smoothing:=0") as graph:
        graph.out = graph.collect_messages("restored/image_raw")
        graph.spin_until(lambda: "listening to" in graph.log)
        yield graph


@pytest.fixture(name="camera")
def camera_fixture(graph):
    publisher = graph.node.create_publisher(Image, "camera/image_raw", 10)
    yield publisher
    graph.node.destroy_publisher(publisher)


def set_parameter(graph, name, value, node_name="restore"):
    parameters = [Parameter(name, value=value).to_parameter_msg()]
    return graph.call_service(SetParameters, f"{node_name}/set_parameters", parameters=parameters).results[0]


def get_parameters(graph, *names, node_name="restore"):
    response = graph.call_service(GetParameters, f"{node_name}/get_parameters", names=list(names))
    return list(map(parameter_value_to_python, response.values))


@contextmanager
def spawn_node(graph, code):
    """Start a process that runs `code` with `node` in scope, and then spins. Its stdout is a non-blocking pipe."""
    script = f"""
import rclpy
from sensor_msgs.msg import Image
rclpy.init()
node = rclpy.create_node("other", namespace="{graph.namespace}")
{code}
rclpy.spin(node)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            os.set_blocking(process.stdout.fileno(), False)
            yield process
        finally:
            process.kill()
