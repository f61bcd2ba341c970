"""A frame that depends on lost data is never returned, and the loss is counted and named."""

import itertools
import logging
import os
import random
import socket
import struct
import time
from contextlib import closing
from functools import cache, partial

import av
import numpy as np
import pytest
from helpers import message_builders, network_streams

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.network import live_source, rtp
from phys_mamba_ros.io.network.live_decoder import LiveDecoder, LossStatistics
from phys_mamba_ros.io.ros_messages.image_messages import COMPRESSED_IMAGE_MSGTYPE
from phys_mamba_ros.io.ros_messages.message_decoder import MessageDecoder
from phys_mamba_ros.io.video.frame_numbers import FrameNumberTracker
from phys_mamba_ros.utils.queues import DecoderQueue, EncodedFrame

FRAME_INTERVAL_NS = 33_000_000
KEY_INTERVAL = 20
FRAME_COUNT = 80
H264_OPTIONS = f"keyint={KEY_INTERVAL}:scenecut=0:threads=1"
H265_OPTIONS = f"keyint={KEY_INTERVAL}:scenecut=0:log-level=none:pools=1:frame-threads=1:info=0"
STREAM_TYPES = {
    "h264": H264_OPTIONS,
    "h264-slices": H264_OPTIONS + ":slices=3",
    "h264-intra-refresh": H264_OPTIONS + ":intra-refresh=1",
    "h264-open-gop": H264_OPTIONS + ":bframes=2:b-adapt=0:open-gop=1",
    "h265": H265_OPTIONS + ":open-gop=0",
    "h265-open-gop": H265_OPTIONS + ":bframes=2:b-adapt=0:rc-lookahead=3:open-gop=1",
}


@pytest.fixture(scope="module")
def images():
    """A moving texture with noise, so that each frame differs and needs several packets."""
    generator = np.random.default_rng(0)
    texture = generator.integers(30, 200, (12, 16, 3)).repeat(8, 0).repeat(8, 1)
    noise = generator.integers(0, 12, (FRAME_COUNT, 96, 128, 1))
    return [(np.roll(texture, index, 0) + noise[index]).astype(np.uint8) for index in range(FRAME_COUNT)]


@pytest.fixture(scope="module")
def encode_cached(images):
    @cache
    def encode_packets(stream_type, **rtp_options):
        codec = stream_type[:4]
        name, pixel_format, _ = network_streams.ENCODERS[codec]
        options = {"tune": "zerolatency", "preset": "ultrafast", f"{name[3:]}-params": STREAM_TYPES[stream_type]}
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setitem(network_streams.ENCODERS, codec, (name, pixel_format, options | {"crf": "16"}))
            return network_streams.packetize_frames(images, codec, **rtp_options)

    return encode_packets


@pytest.fixture
def encode_stream(encode_cached):
    """Returns each frame's datagrams, as lists that a test may modify."""
    return lambda stream_type, **rtp_options: list(map(list, encode_cached(stream_type, **rtp_options)))


def depacketize_groups(groups, statistics):
    packets = (
        rtp.parse_rtp_packet(index * FRAME_INTERVAL_NS, data) for index, group in enumerate(groups) for data in group
    )
    return rtp.depacketize_frames(packets, statistics.add_lost_packets)


def decode_groups(groups, show_damaged=False):
    """Return the pixels of each output frame by the index of its group, and the loss statistics."""
    statistics = LossStatistics()
    decoder = LiveDecoder(statistics, show_damaged)
    frames = [frame for coded in depacketize_groups(groups, statistics) for frame in decoder.decode_frame(coded)]
    return {frame.pts // FRAME_INTERVAL_NS: frame.to_ndarray().tobytes() for frame in frames}, statistics


def drop_packets(groups, probability, seed):
    """The first 6 groups stay intact to give a frame, and the last 3 to reveal every gap in the sequence numbers."""
    generator = random.Random(seed)
    middle = [[data for data in group if generator.random() > probability] for group in groups[6:-3]]
    return groups[:6] + middle + groups[-3:]


def count_packets(groups):
    return sum(map(len, groups))


@pytest.mark.parametrize("stream_type", STREAM_TYPES)
@pytest.mark.parametrize("outage", [(15, 25), (10, 30), (9, 25), (20, 21)])
def test_outage_over_key_frame_returns_only_exact_frames(encode_stream, stream_type, outage):
    groups = encode_stream(stream_type, seq="65500")
    expected, statistics = decode_groups(groups)
    assert statistics == LossStatistics()
    start, end = outage
    actual, statistics = decode_groups(groups[:start] + [[]] * (end - start) + groups[end:])
    assert actual.items() <= expected.items()
    assert actual.keys() >= {index for index in expected if index > 3 * KEY_INTERVAL + 3}
    assert statistics.lost_packets == count_packets(groups[start:end]) and statistics.damaged_frames > 0


@pytest.mark.parametrize("stream_type", STREAM_TYPES)
def test_random_loss_is_counted_and_returns_only_exact_frames(encode_stream, stream_type):
    groups = encode_stream(stream_type)
    expected, _ = decode_groups(groups)
    for seed in range(10):
        received = drop_packets(groups, 0.02, seed)
        actual, statistics = decode_groups(received)
        assert actual and actual.items() <= expected.items()
        assert statistics.lost_packets == count_packets(groups) - count_packets(received)


@pytest.mark.parametrize("stream_type", ["h264", "h264-slices", "h265"])
def test_key_frame_directly_after_loss_is_returned_only_if_intact(encode_stream, stream_type):
    groups = encode_stream(stream_type)
    groups[KEY_INTERVAL - 1].pop()
    actual, statistics = decode_groups(groups)
    assert set(range(FRAME_COUNT)) - actual.keys() == {KEY_INTERVAL - 1} and statistics.damaged_frames == 1
    del groups[KEY_INTERVAL][:3]
    assert set(range(FRAME_COUNT)) - decode_groups(groups)[0].keys() == set(range(KEY_INTERVAL - 1, 2 * KEY_INTERVAL))


@pytest.mark.parametrize("stream_type", ["h264", "h265"])
def test_show_damaged_returns_and_counts_damaged_frames(encode_stream, stream_type):
    groups = encode_stream(stream_type)
    groups[10].pop()
    actual, statistics = decode_groups(groups, show_damaged=True)
    assert actual.keys() >= set(range(FRAME_COUNT)) - {10}
    assert (statistics.lost_packets, statistics.damaged_frames) == (1, KEY_INTERVAL - 10)


@pytest.mark.parametrize("stream_type", ["h264", "h265"])
@pytest.mark.parametrize(("ssrc", "sequence_number"), [("8", "2000"), ("7", "40000"), ("7", "0")])
def test_restarted_sender_keeps_its_first_key_frame(encode_stream, stream_type, ssrc, sequence_number):
    groups = encode_stream(stream_type, ssrc="7", seq="2000")[:10]
    groups += encode_stream(stream_type, ssrc=ssrc, seq=sequence_number)[:KEY_INTERVAL]
    actual, statistics = decode_groups(groups)
    assert list(actual) == list(range(len(groups))) and statistics == LossStatistics()
    delays = [coded.completion_time - coded.arrival_ns for coded in depacketize_groups(groups, statistics)]
    assert max(delays) < 600_000_000


def test_frame_that_waits_for_lost_packets_is_released_when_stream_ends(encode_stream):
    groups = encode_stream("h264")
    actual, _ = decode_groups([*groups[: KEY_INTERVAL - 1], [], groups[KEY_INTERVAL]])
    assert KEY_INTERVAL in actual


def test_padding_packets_and_pauses_are_not_loss(encode_stream):
    groups = []
    for group in encode_stream("h264")[:10]:
        padding = b"\xa0\x60" + group[0][2:12] + b"\0\0\0\4"
        groups += [[*group, padding]] + [[]] * 30
    numbers = iter(range(10_000))
    groups = [[data[:2] + struct.pack(">H", next(numbers)) + data[4:] for data in group] for group in groups]
    actual, statistics = decode_groups(groups)
    assert len(actual) == 10 and statistics == LossStatistics()


@pytest.mark.parametrize("stream_type", STREAM_TYPES)
def test_missing_frames_are_detected_without_sequence_numbers(encode_stream, stream_type):
    """FFmpeg's RTSP demuxer and a video topic deliver packets with no sign of a loss."""
    units = [coded.data for coded in depacketize_groups(encode_stream(stream_type), LossStatistics())]

    def decode_as_rtsp(units):
        statistics = LossStatistics()
        context = av.CodecContext.create("h264" if "h264" in stream_type else "hevc", "r")
        decoder = LiveDecoder(statistics, context=context)
        frames = [frame for unit in units for frame in decoder.decode_frame(EncodedFrame(0, av.Packet(unit), False))]
        return [frame.to_ndarray().tobytes() for frame in frames], statistics.damaged_frames > 0

    def decode_as_topic(units):
        decoder = MessageDecoder("", 0)
        frames = [
            decoder.decode_message(
                message_builders.make_video_message(COMPRESSED_IMAGE_MSGTYPE, unit), COMPRESSED_IMAGE_MSGTYPE
            )
            for unit in units
        ]
        return [frame.decode_image().rgb.tobytes() for frame in frames if frame]

    received = units[:15] + units[25:]
    expected, has_loss = decode_as_rtsp(units)
    assert len(expected) >= len(units) - 2 and not has_loss
    actual, has_loss = decode_as_rtsp(received)
    assert set(actual) <= set(expected) and actual[-1] == expected[-1] and has_loss
    expected, actual = decode_as_topic(units), decode_as_topic(received)
    assert set(actual) <= set(expected) and actual[-1] == expected[-1]


@pytest.mark.parametrize(
    "options", ["bframes=3:b-pyramid=normal:ref=4", "interlaced=1", "cqm=jvt:8x8dct=1", "cqm4=" + ",".join("7" * 16)]
)
def test_frame_number_tracker_reports_only_real_gaps(images, options):
    units = [
        unit
        for _, unit in message_builders.encode_access_units(
            images, **{"x264-params": f"keyint=200:scenecut=0:{options}"}
        )
    ]
    assert not any(map(FrameNumberTracker().detect_gap, units))
    assert sum(map(FrameNumberTracker().detect_gap, units[:10] + units[17:])) == 1


def test_decoder_queue_excludes_network_delay_and_marks_skips():
    queue, now = DecoderQueue(), time.time_ns()
    queue.put_item(EncodedFrame(now - 10**10, "delayed", False, completion_time=now + 10**12))
    assert not queue.take_item().follows_skip and queue.dropped_count == 0
    queue.put_item(EncodedFrame(now - 10**10, "late", False))
    queue.put_item(EncodedFrame(now + 10**12, "key", True))
    assert queue.take_item().follows_skip and queue.dropped_count == 1


def test_live_source_logs_packet_loss(encode_stream, caplog):
    caplog.set_level(logging.WARNING)
    groups = iter(encode_stream("h264"))
    address = "127.0.0.1", network_streams.find_free_port()

    def send_group(group):
        for data in group:
            sender.sendto(data, address)
        return source.dequeue_frame(0.3)

    with (
        closing(live_source.LiveSource(f"udp://127.0.0.1:{address[1]}")) as source,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):
        key_frame = next(groups)
        network_streams.wait_until(lambda: send_group(key_frame))
        assert source.get_loss_warning() is None
        lost_count = len(next(groups))
        while "packet loss" not in caplog.text:
            assert send_group(next(groups)) is None
        assert f"packet loss: {lost_count} RTP packets lost" in source.get_loss_warning()
    assert "too slow" not in caplog.text


def test_stream_reads_rtsp_password_from_environment_and_reports_loss(tmp_path, monkeypatch, images):
    write_packet, indices = network_streams.Interleaved.write, itertools.count(1)

    def write_with_loss(self, packet):
        if next(indices) % 23:
            write_packet(self, packet)

    monkeypatch.setattr(network_streams.Interleaved, "write", write_with_loss)
    port = network_streams.find_free_port()
    environment = os.environ | {"CAMERA_URL": f"rtsp://pilot:secret%231@127.0.0.1:{port}/video\r"}
    arguments = "env:CAMERA_URL", tmp_path / "dive.mkv"
    with network_streams.run_stream_command(tmp_path, *arguments, environment=environment) as (_, read_log):
        network_streams.wait_until(lambda: "(retrying)" in read_log())
        with network_streams.run_in_background(partial(network_streams.serve_rtsp, port, "pilot:secret#1", images[0])):
            network_streams.wait_until(lambda: "receiving 128x96" in read_log() and "packet loss" in read_log())
    assert "secret" not in read_log() and read_log().splitlines()[-1].endswith("frames damaged")


@pytest.mark.parametrize(
    ("source", "value", "cause"),
    [
        ("env:CAMERA_URL", "", "is not set; export CAMERA_URL="),
        ("env:CAMERA_URL", "pilot:secret@127.0.0.1/video", "the value of CAMERA_URL is not a URL"),
        ("env:rtsp://pilot:secret@127.0.0.1/video", "", "expects the name of an environment variable"),
    ],
)
def test_resolve_source_errors_omit_the_password(monkeypatch, source, value, cause):
    monkeypatch.setenv("CAMERA_URL", value)
    with pytest.raises(PhysMambaError, match=cause) as error:
        live_source.resolve_source(source)
    assert "secret" not in str(error.value)
