"""Bags whose log times are not in storage order."""

import pytest
from helpers import message_builders
from helpers.bag_files import write_bag
from helpers.common import compute_mean_abs_error
from helpers.message_builders import PANNING_FRAMES
from helpers.survey_images import make_range_message
from helpers.video_files import read_video_contents
from rosbags import rosbag1
from rosbags.typesys import Stores, get_typestore

from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.bags.clock_jumps import has_backward_clock_jump
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE, get_standard_typestore
from phys_mamba_ros.io.ros_messages.range_messages import RANGE_MSGTYPE
from phys_mamba_ros.io.sources import open_source
from phys_mamba_ros.offline.range_lookup import open_range_lookup


@pytest.mark.parametrize(
    ("log_times", "expected"),
    [
        ([10, 11, 12, 1, 2, 3], True),
        ([10, 11, 12, 13, 14, 10, 11, 12, 13], True),
        ([1, 2, 2, 3, 900, 901], False),
        ([1, 2, 3, 5, 4, 6, 7], False),
        ([1, 2, 9, 3, 4, 5], False),
        ([3, 4, 5, 1, 6, 7], False),
        (sorted(range(1000), key=str), False),
    ],
    ids=["large jump", "overlap", "forward jump", "swap", "early message", "late message", "alphabetical order"],
)
def test_has_backward_clock_jump(log_times, expected):
    assert has_backward_clock_jump(log_times) == expected


def write_camera_bag(directory, storage, stamps):
    messages = [message_builders.make_raw_image(PANNING_FRAMES[i], stamp=stamp) for i, stamp in enumerate(stamps)]
    entries = [("/cam", IMAGE_MSGTYPE, stamp, data) for stamp, data in zip(stamps, messages, strict=True)]
    if storage != "ROS1":
        return write_bag(directory / "in", entries, storage)
    with rosbag1.Writer(directory / "in.bag") as writer:
        connection = writer.add_connection("/cam", IMAGE_MSGTYPE, typestore=get_typestore(Stores.ROS1_NOETIC))
        for _, _, stamp, data in entries:
            writer.write(connection, round(stamp * 1e9), get_standard_typestore().cdr_to_ros1(data, IMAGE_MSGTYPE))
    return directory / "in.bag"


@pytest.mark.parametrize("storage", ["MCAP", "SQLITE3", "ROS1"])
@pytest.mark.parametrize("jump_s", [0.45, 3600])
def test_backward_jump_keeps_frame_order_and_video_length(cli, tmp_path, storage, jump_s):
    stamps = [5000 + index / 10 - (jump_s if index >= 5 else 0) for index in range(10)]
    source = write_camera_bag(tmp_path, storage, stamps)
    result = cli("restore", source, tmp_path / "out.mp4", "--strength", 0)
    assert result.returncode == 0 and result.stderr.count("clock jumps back") == 1
    frames, milliseconds, *_ = read_video_contents(tmp_path / "out.mp4")
    assert milliseconds == list(range(0, 1000, 100))
    assert max(map(compute_mean_abs_error, frames, PANNING_FRAMES)) < 4
    with BagReader(source) as bag:
        selected = [
            message.log_time_ns / 1e9 for message in bag.iter_messages(None, 5000_090_000_000, 5000_220_000_000)
        ]
    assert selected == pytest.approx([stamp for stamp in stamps if 5000.09 <= stamp < 5000.22], abs=1e-6)


@pytest.mark.parametrize("jump_s", [4, 3600])
def test_range_follows_a_backward_jump_in_every_pass(tmp_path, jump_s):
    entries = []
    for index in range(10):
        stamp = 5000 + index - (jump_s if index >= 5 else 0)
        entries.append(("/altitude", RANGE_MSGTYPE, stamp, make_range_message(1 + index, stamp - 0.1)))
        entries.append(("/cam", IMAGE_MSGTYPE, stamp, message_builders.make_raw_image(PANNING_FRAMES[0], stamp=stamp)))
    with open_source(write_bag(tmp_path / "in", entries)) as source:
        lookup = open_range_lookup(source, "/altitude", stereo=False)
        for _ in range(2):
            lookup.reset_reader()
            assert [lookup.get_range(frame.header)[0] for frame in source.iter_frames()] == list(range(1, 11))
