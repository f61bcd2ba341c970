"""Cameras that were recorded with theora_image_transport. PyAV has no encoder, so the tests build the bitstream."""

import struct

import numpy as np
import pytest
from helpers import mcap_files, message_builders
from helpers.bag_files import read_messages_by_topic

from phys_mamba_ros.io import sources
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.ros_messages.theora import THEORA_DEFINITION, THEORA_MSGTYPE

FRAME_SIZE = 64
TOPIC = "/cam/image_raw/theora"
REPEAT_PACKET = b""


def pack_bits(fields: list[tuple[int, int]]) -> bytes:
    """Pack (value, bit_count) pairs, most significant bit first, and pad with zeros."""
    bits = "".join(f"{value:0{bit_count}b}" for value, bit_count in fields)
    return np.packbits([int(bit) for bit in bits]).tobytes()


def create_huffman_tree(depth: int = 0, token: int = 0) -> list[tuple[int, int]]:
    """Return a tree in which each token's code is its own 5-bit value."""
    if depth == 5:
        return [(1, 1), (token, 5)]
    return [(0, 1), *create_huffman_tree(depth + 1, 2 * token), *create_huffman_tree(depth + 1, 2 * token + 1)]


def create_theora_headers() -> list[bytes]:
    """Return the identification, comment and setup headers of a 4:2:0 stream. PyAV has no Theora encoder."""
    version, geometry = [(3, 8), (2, 8), (1, 8)], [(FRAME_SIZE // 16, 16)] * 2 + [(FRAME_SIZE, 24)] * 2 + [(0, 16)]
    frame_rate, pixel_aspect, key_frame_shift = [(10, 32), (1, 32)], [(1, 24)] * 2, [(0, 38), (6, 5), (0, 5)]
    loop_filter, scale_table, base_matrices = [(0, 3)], [(6, 4)] + [(100, 7)] * 64, [(1, 9)] + [(8, 8)] * 128
    quantiser_ranges = [(0, 1), (62, 6), (0, 1), (0, 8)]  # One range of 63 indices, reused by the other five tables.
    setup = loop_filter + scale_table * 2 + base_matrices + quantiser_ranges + create_huffman_tree() * 80
    return [
        b"\x80theora" + pack_bits(version + geometry + frame_rate + pixel_aspect + key_frame_shift),
        b"\x81theora" + bytes(8),
        b"\x82theora" + pack_bits(setup),
    ]


def create_keyframe(luma_level: int) -> bytes:
    """Return a uniform grey key frame, whose only coefficient is the first DC: 37 plus `luma_level`, up to 31."""
    block_count = (FRAME_SIZE // 8) ** 2 * 3 // 2
    frame_header = [(0, 12), (0, 8)]
    first_block = [(21, 5), (0, 1), (luma_level, 5)]
    end_of_block_tokens = [(0, 5)] * (block_count - 1)
    return pack_bits(frame_header + first_block + end_of_block_tokens + [(0, 8), (0, 5)])


def make_theora_topic(frames, missing_index=None):
    payloads = []
    for index, data in enumerate(create_theora_headers() + frames):
        body = struct.pack("<iII4sI", index, 0, 4, b"cam\0", len(data)) + data
        body += bytes(-len(body) % 4) + struct.pack("<ii", index == 0, 0)
        if index != missing_index:
            payloads.append(b"\0\1\0\0" + body + bytes(-len(body) % 8) + struct.pack("<qq", 0, index))
    return mcap_files.McapTopic((THEORA_MSGTYPE, "", b""), "cdr", payloads)


def read_frames(path, topics=None):
    with sources.open_source(path, topics) as source:
        return {frame.header.stamp_s: image.rgb for frame, image in source.iter_images()}


@pytest.mark.parametrize("output_name", ["out.mcap", "out.bag"])
def test_theora_is_restored_as_jpeg(cli, tmp_path, output_name):
    topic = make_theora_topic([create_keyframe(0), REPEAT_PACKET, create_keyframe(31)])
    header_definition = image_messages.get_standard_typestore().generate_msgdef("std_msgs/msg/Header", ros_version=2)[0]
    definition = f"{THEORA_DEFINITION}\n{'=' * 80}\nMSG: std_msgs/Header\n{header_definition}"
    topic = topic._replace(schema=(THEORA_MSGTYPE, "ros2msg", definition.encode()))
    source = mcap_files.write_mcap(tmp_path / "in.mcap", {TOPIC: topic})
    assert cli("restore", source, tmp_path / output_name, "--strength", 0).returncode == 0
    for topic_name in (TOPIC, "/cam/restored/image_raw/compressed"):
        frames = read_frames(tmp_path / output_name, [topic_name])
        # The level is 128 + DC * 32 / 32 at this quantiser, and is full-range.
        assert {stamp: rgb.mean() for stamp, rgb in frames.items()} == pytest.approx({3: 165, 4: 165, 5: 196}, abs=1)


def test_time_range_decodes_headers_and_earlier_keyframe(cli, tmp_path):
    source = mcap_files.write_mcap(
        tmp_path / "in.mcap", {TOPIC: make_theora_topic([create_keyframe(0), REPEAT_PACKET])}
    )
    assert cli("restore", source, tmp_path / "out.db3", "--start", 0.35, "--replace").returncode == 0
    assert list(read_messages_by_topic(tmp_path / "out.db3")) == ["/cam/image_raw/compressed"]
    assert list(read_frames(tmp_path / "out.db3")) == [4]


def test_frames_after_a_missing_packet_are_reported(tmp_path):
    frames = [create_keyframe(0), REPEAT_PACKET, REPEAT_PACKET, create_keyframe(9)]
    path = mcap_files.write_mcap(tmp_path / "in.mcap", {TOPIC: make_theora_topic(frames, missing_index=4)})
    with sources.open_source(path) as source:
        assert [frame.header.stamp_s for frame, _ in source.iter_images()] == [3, 6]
        assert source.error_count == 1


def test_theora_copy_of_a_camera_is_read_only_on_request(tmp_path):
    camera = mcap_files.make_camera_topic(message_builders.PANNING_FRAMES[:1])
    topics = {TOPIC: make_theora_topic([create_keyframe(0)]), "/cam/image_raw": camera}
    path = mcap_files.write_mcap(tmp_path / "in.mcap", topics)
    with sources.open_source(path) as source:
        assert source.cameras == ["/cam/image_raw"]
    assert np.shape(read_frames(path, [TOPIC])[3]) == (FRAME_SIZE, FRAME_SIZE, 3)
