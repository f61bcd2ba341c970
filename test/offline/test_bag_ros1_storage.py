"""The ROS 1 reader and writer, which keep no message index in memory."""

import tracemalloc

import numpy as np
import pytest
from rosbags import rosbag1

from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.bags.ros1_storage import Ros1Writer

TOPICS = "/even", "/odd"


def write_ros1_bag(path, times_ns, chunk_size):
    with Ros1Writer(path) as writer:
        writer.chunk_threshold = chunk_size
        connections = [
            writer.add_connection(t, "std_msgs/msg/UInt32", msgdef="uint32 data", md5sum="*") for t in TOPICS
        ]
        for time_ns in times_ns:
            writer.write(connections[time_ns % 2], time_ns, time_ns.to_bytes(4, "little"))
    return path


@pytest.mark.parametrize(("topics", "start_ns", "stop_ns"), [(TOPICS, None, None), (["/odd"], 51, 151)])
def test_overlapping_chunks_are_read_in_time_order(tmp_path, topics, start_ns, stop_ns):
    times_ns = np.argsort(np.arange(200) + np.random.default_rng(0).normal(0, 30, 200)).tolist()
    path = write_ros1_bag(tmp_path / "in.bag", times_ns, chunk_size=500)
    with rosbag1.Reader(path) as reader:
        connections = [connection for connection in reader.connections if connection.topic in topics]
        expected = [(c.topic, time_ns, data) for c, time_ns, data in reader.messages(connections, start_ns, stop_ns)]
    with BagReader(path) as bag:
        assert [
            (m.connection.topic, m.log_time_ns, m.data) for m in bag.iter_messages(topics, start_ns, stop_ns)
        ] == expected
        assert bag.message_count == 200
        assert not bag.read_errors


def test_peak_memory_is_independent_of_message_count(tmp_path):
    def measure_peak_bytes(message_count):
        tracemalloc.start()
        try:
            path = write_ros1_bag(tmp_path / f"{message_count}.bag", range(message_count), chunk_size=10_000)
            with BagReader(path) as bag:
                assert sum(1 for _ in bag.iter_messages()) == message_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short_peak_bytes = measure_peak_bytes(1500)
    # An index in memory takes over 100 bytes for each message.
    assert measure_peak_bytes(6500) - short_peak_bytes < 20 * 5000
