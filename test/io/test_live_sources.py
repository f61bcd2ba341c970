import errno
import itertools
import logging
import socket
import struct
import sys
import threading
import time
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import partial

import cv2
import numpy as np
import pytest
from helpers import network_streams
from helpers.common import compute_mean_abs_error
from hypothesis import given, settings
from hypothesis import strategies as st

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.network import connections, live_source, rtp
from phys_mamba_ros.io.network.live_decoder import LiveDecoder, LossStatistics
from phys_mamba_ros.io.video.color_conversion import ColorConverter
from phys_mamba_ros.utils.queues import DecoderQueue, EncodedFrame, LatestValueQueue


@pytest.fixture(scope="module")
def frames(clip):
    return [np.ascontiguousarray(clear[:176]) for _, clear in clip[:12]]


def depacketize_datagrams(datagrams):
    """Return the encoded frames of datagrams that arrive 10 ms apart."""
    return list(
        rtp.depacketize_frames(
            filter(None, (rtp.parse_rtp_packet(at * 10**7, data) for at, data in enumerate(datagrams)))
        )
    )


def decode_datagrams(datagrams):
    decoder = LiveDecoder(LossStatistics())
    return [
        ColorConverter().to_rgb(frame)
        for encoded_frame in depacketize_datagrams(datagrams)
        for frame in decoder.decode_frame(encoded_frame)
    ]


def flatten_groups(groups):
    return list(itertools.chain(*groups))


@pytest.mark.parametrize("codec", network_streams.ENCODERS)
def test_codec_is_detected_and_frames_are_decoded_without_delay(frames, codec):
    groups = network_streams.packetize_frames(frames, codec, payload_type="96", seq="65530")
    decoded_frames = decode_datagrams(flatten_groups(groups))
    assert len(decoded_frames) == len(frames) and max(map(compute_mean_abs_error, decoded_frames, frames)) < 4
    joined_late = decode_datagrams(flatten_groups(groups[2:]))
    assert len(joined_late) == (10 if codec == "jpeg" else 7) and np.array_equal(joined_late[-1], decoded_frames[-1])


@pytest.mark.parametrize("codec", network_streams.ENCODERS)
def test_reordered_duplicated_and_lost_packets(frames, codec):
    groups = network_streams.packetize_frames(frames, codec)
    packets = flatten_groups(groups)
    decoded_frames = decode_datagrams(flatten_groups(groups))
    swapped = [
        packets[0],
        *flatten_groups((b, a, a) for a, b in zip(packets[1::2], packets[2::2], strict=False)),
        packets[-1],
    ]
    assert np.array_equal(decode_datagrams(swapped), decoded_frames)
    del groups[0][len(groups[0]) // 2]
    assert np.array_equal(decode_datagrams(flatten_groups(groups))[-5:], decoded_frames[-5:])


def test_sender_restart_changes_codec_and_second_sender_is_ignored(frames):
    first, second = (
        flatten_groups(network_streams.packetize_frames(frames, codec, ssrc="7", seq=seq))
        for codec, seq in (("h264", "900"), ("h265", "1"))
    )
    assert len(decode_datagrams(first + second)) == 2 * len(frames)
    few = flatten_groups(network_streams.packetize_frames(frames[:1]))
    assert len(decode_datagrams(few + [b""] * 60 + few)) == 2  # After a silence, even the same numbers are new.
    other = network_streams.packetize_frames(frames, "jpeg", ssrc="8")
    assert np.array_equal(
        decode_datagrams(flatten_groups(zip(first, itertools.cycle(flatten_groups(other))))), decode_datagrams(first)
    )


@pytest.mark.parametrize("jump", [-500, 20000])
def test_packet_with_distant_sequence_number_is_ignored(frames, jump):
    packets = flatten_groups(network_streams.packetize_frames(frames, seq="1000"))
    stray = packets[0][:2] + struct.pack(">H", 1000 + jump) + packets[0][4:]
    middle = len(packets) // 2
    assert np.array_equal(decode_datagrams([*packets[:middle], stray, *packets[middle:]]), decode_datagrams(packets))


@pytest.fixture
def sliced(monkeypatch):
    """The encoders cut each picture into three slices."""
    h264, h265 = (network_streams.ENCODERS[codec][2] for codec in ("h264", "h265"))
    monkeypatch.setitem(h264, "slices", "3")
    monkeypatch.setitem(h265, "x265-params", h265["x265-params"] + ":slices=3:ctu=32:wpp=1:pools=2")


@pytest.mark.parametrize(("codec", "fragment", "at"), [("h264", 28, 13), ("h265", 49, 14)])
def test_marker_bit_on_every_slice(frames, sliced, codec, fragment, at):
    def set_marker_bit(packet):
        nal_type = packet[12] & 31 if codec == "h264" else packet[12] >> 1
        ends_unit = nal_type != fragment or bool(packet[at] & 0x40)
        return bytes([packet[0], packet[1] | ends_unit << 7]) + packet[2:]

    packets = flatten_groups(network_streams.packetize_frames(frames, codec))
    expected, actual = (
        [encoded_frame.data for encoded_frame in depacketize_datagrams(sent)]
        for sent in (packets, map(set_marker_bit, packets))
    )
    assert actual[-8:] == expected[-9:-1]  # The last frame waits for the next timestamp.


def test_marker_bit_is_kept_after_loss_without_timestamps(frames, sliced):
    groups = [
        [packet[:4] + bytes(4) + packet[8:] for packet in group] for group in network_streams.packetize_frames(frames)
    ]
    del groups[1][0]
    assert len(depacketize_datagrams(flatten_groups(groups))) == len(frames)


@pytest.mark.parametrize("precision", range(4))
def test_jpeg_table_precision(frames, precision):
    file = cv2.imencode(".jpg", frames[0][..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 75])[1]
    pair = np.frombuffer(rtp._get_standard_tables(75), np.uint8).reshape(2, 64)
    tables = b"".join(table.astype(">u2" if precision >> at & 1 else "u1").tobytes() for at, table in enumerate(pair))
    headers = struct.pack(">BBHII I4B BBH", 0x80, 0x80 | 26, 0, 0, 7, 0, 1, 255, 40, 22, 0, precision, len(tables))
    packet = headers + tables + file.tobytes().partition(b"\xff\xda")[2][12:]
    assert compute_mean_abs_error(decode_datagrams([packet])[0], cv2.imdecode(file, cv2.IMREAD_COLOR)[..., ::-1]) < 1


def test_extensions_padding_and_rtcp_are_stripped(frames):
    packets = flatten_groups(network_streams.packetize_frames(frames))
    extras = bytes(4) + b"\xbe\xde\0\1" + bytes(4)  # One contributing source, and one word of extension.
    extended_packets = flatten_groups(
        (bytes([0xB1]) + p[1:12] + extras + p[12:] + b"\0\0\3", b"\x80\xc8" + bytes(26)) for p in packets
    )
    assert np.array_equal(decode_datagrams(extended_packets), decode_datagrams(packets))


def test_jpeg_with_standard_tables_and_restart_markers(frames):
    options = [cv2.IMWRITE_JPEG_QUALITY, 75, cv2.IMWRITE_JPEG_RST_INTERVAL, 4]
    file = cv2.imencode(".jpg", frames[0][..., ::-1], options)[1]
    scan = file.tobytes().partition(b"\xff\xda")[2][12:]
    packet = (
        struct.pack(">BBHII", 0x80, 0x80 | 26, 0, 0, 7) + struct.pack(">I4BHH", 0, 65, 75, 40, 22, 4, 0xFFFF) + scan
    )
    assert compute_mean_abs_error(decode_datagrams([packet])[0], cv2.imdecode(file, cv2.IMREAD_COLOR)[..., ::-1]) < 1


_PAYLOAD_PREFIXES = [
    b"",
    b"\x67",
    b"\x78",
    b"\x7c",
    b"\x40\x01",
    b"\x60\x01",
    b"\x62\x01",
    bytes(4),
    bytes(4) + b"\x41\xff",
]


@settings(deadline=None, derandomize=True, max_examples=300, database=None)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from(_PAYLOAD_PREFIXES), st.binary(max_size=20)), max_size=8))
def test_random_payloads_yield_at_most_one_frame_per_packet(parts):
    packets = [struct.pack(">BBHII", 0x80, 96 | end << 7, n, 0, 1) + a + b for n, (end, a, b) in enumerate(parts)]
    assert len(depacketize_datagrams(packets)) <= len(packets)


def test_decoder_queue_drops_late_frames_up_to_key_frame():
    queue = DecoderQueue()
    now = time.time_ns()

    def put_frames(names, age):
        for name in names:
            queue.put_item(EncodedFrame(now - age * 10**9, name, name.isupper()))

    put_frames("Abc", -1000)
    assert [queue.take_item().data for _ in range(3)] == list("Abc") and queue.dropped_count == 0
    put_frames("dEf", 10)
    put_frames("Gh", -1000)
    assert [queue.take_item().data for _ in range(2)] == list("Gh") and queue.dropped_count == 3
    put_frames("Ij", 10)
    queue.close()
    assert queue.take_item() is None
    put_frames("kLm", -1000)
    assert queue.take_item().data == "L" and queue.dropped_count == 6


def test_latest_value_queue_keeps_newest_item():
    queue = LatestValueQueue()
    for item in range(5):
        queue.put_item(item)
    assert (queue.take_item(0), queue.take_item(0), queue.dropped_count) == (4, None, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps datagrams")
def test_receive_datagram_returns_kernel_timestamp():
    with rtp.open_socket("127.0.0.1", 0, 60) as udp_socket:

        def is_stamped_before_read():  # Linux takes a moment to turn stamping on.
            udp_socket.sendto(b"x", udp_socket.getsockname())
            time.sleep(0.05)
            return time.time_ns() > rtp.receive_datagram(udp_socket)[0] + 40_000_000

        assert network_streams.wait_until(is_stamped_before_read)


@contextmanager
def open_udp_source():
    port = network_streams.find_free_port()
    with closing(live_source.LiveSource(f"udp://127.0.0.1:{port}")) as source:
        yield source, port


def test_slow_reader_gets_newest_frame_and_drops_are_counted(frames):
    with open_udp_source() as (source, port), socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        source.dequeue_frame(0)

        def send_burst():
            for packet in flatten_groups(
                network_streams.packetize_frames(frames[:10], ssrc="7", seq=str(next(numbers) % 60000))[5:]
            ):
                udp_socket.sendto(packet, ("127.0.0.1", port))
            time.sleep(0.2)
            return (
                source.dropped_count >= 4
                and (image := source.dequeue_frame(0))
                and compute_mean_abs_error(image.rgb, frames[9]) < 4
                and image
            )

        numbers = itertools.count(50000, -1000)
        start_ns = time.time_ns()
        assert start_ns < network_streams.wait_until(send_burst).header.stamp_ns < time.time_ns() - 100_000_000


@pytest.mark.parametrize(
    "payloader",
    [
        "x264enc tune=zerolatency key-int-max=10 ! rtph264pay config-interval=1 pt=96",
        "x265enc tune=zerolatency key-int-max=10 option-string=log-level=none ! rtph265pay config-interval=1 pt=96",
        "jpegenc ! rtpjpegpay pt=96",
    ],
)
def test_gstreamer_payloaders(payloader):
    test_card = "videotestsrc is-live=true pattern=solid-color foreground-color=0xff2080a0"
    caps = "video/x-raw,format=I420,width=320,height=240,framerate=15/1"
    with open_udp_source() as (source, port):
        sink = f"udpsink host=127.0.0.1 bind-address=127.0.0.1 port={port}"
        with network_streams.run_gstreamer(f"{test_card} ! {caps} ! {payloader} ! {sink}"):
            image = network_streams.wait_until(lambda: source.dequeue_frame(1))
    assert image.rgb.shape == (240, 320, 3) and compute_mean_abs_error(image.rgb, (0x20, 0x80, 0xA0)) < 10


def test_port_in_use_is_reported_and_retried(caplog, frames):
    with open_udp_source() as (source, port):
        with rtp.open_socket("127.0.0.1", port, 1):
            network_streams.wait_until(
                lambda: source.dequeue_frame(0.1) or "the port is in use; close the program" in caplog.text
            )
        with network_streams.run_in_background(
            lambda stop: network_streams.send_rtp(f"udp://127.0.0.1:{port}", frames[0], stop)
        ):
            assert (
                compute_mean_abs_error(network_streams.wait_until(lambda: source.dequeue_frame(1)).rgb, frames[0]) < 4
            )


def test_remote_address_as_source_is_reported(caplog, monkeypatch):
    def raise_address_error(*_):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    monkeypatch.setattr(rtp, "open_socket", raise_address_error)
    with open_udp_source() as (source, _):
        network_streams.wait_until(lambda: source.dequeue_frame(0.1) or caplog.text)
    assert "not an address of this computer; use 0.0.0.0" in caplog.text


@pytest.mark.parametrize("cause", ["repeated SPS and PPS", "is not RTP or MPEG-TS", "MPEG-TS packets arrive, but no"])
def test_undecodable_data_is_reported_with_its_protocol(caplog, monkeypatch, frames, cause):
    monkeypatch.setattr(connections, "DECODE_TIMEOUT_S", 0.5)
    data = {
        "repeated SPS and PPS": network_streams.packetize_frames(frames[:2])[1][0],
        "is not RTP or MPEG-TS": b"$GPGGA,123519",
        "MPEG-TS packets arrive, but no": b"\x47\x1f\xff" + bytes(185),
    }[cause]
    with open_udp_source() as (source, port), socket.socket(type=socket.SOCK_DGRAM) as udp_socket:

        def has_warning():
            udp_socket.sendto(data, ("127.0.0.1", port))
            return source.dequeue_frame(0.02) or cause in caplog.text

        network_streams.wait_until(has_warning, timeout_s=30)
        assert cause in source.get_warnings()[0]


@pytest.mark.parametrize(("codec", "datagram_size"), [("h264", 7 * 188), ("h265", 1472)])
def test_mpeg_ts_over_udp_is_joined_late(frames, codec, datagram_size):
    data = network_streams.encode_mpegts([frames[0]] * 15, codec)
    offsets = itertools.islice(itertools.cycle(range(0, len(data), datagram_size)), 3, None)
    with open_udp_source() as (source, port), socket.socket(type=socket.SOCK_DGRAM) as udp_socket:

        def send_datagrams():
            for offset in itertools.islice(offsets, 10):
                udp_socket.sendto(data[offset : offset + datagram_size], ("127.0.0.1", port))
            return source.dequeue_frame(0)

        assert compute_mean_abs_error(network_streams.wait_until(send_datagrams, timeout_s=30).rgb, frames[0]) < 4


def test_mjpeg_over_http_is_decoded_and_wrong_path_is_reported(frames):
    jpeg = cv2.imencode(".jpg", frames[0][..., ::-1])[1].tobytes()
    port = network_streams.find_free_port()
    received = []
    with network_streams.run_in_background(partial(network_streams.serve_mjpeg, port, jpeg)):
        with closing(live_source.LiveSource(f"http://pilot:secret@127.0.0.1:{port}/other")) as source:
            network_streams.wait_until(lambda: source.dequeue_frame(0.1) or "404" in str(source.get_warnings()))
            assert "secret" not in str(source.get_warnings())
        with closing(live_source.LiveSource(f"http://127.0.0.1:{port}/video")) as source:
            source.on_encoded_frame = lambda frame, _: received.append((frame.codec, bytes(frame.data)))
            assert (
                compute_mean_abs_error(network_streams.wait_until(lambda: source.dequeue_frame(1)).rgb, frames[0]) < 4
            )
    assert set(received) == {("mjpeg", jpeg)}


def test_pixel_aspect_ratio_is_read_from_stream(frames, monkeypatch):
    monkeypatch.setitem(network_streams.ENCODERS["h264"][2], "x264-params", "sar=4/3")
    with open_udp_source() as (source, port):
        with network_streams.run_in_background(partial(network_streams.send_rtp, f"udp://127.0.0.1:{port}", frames[0])):
            network_streams.wait_until(lambda: source.dequeue_frame(1))
        assert source.pixel_aspect_ratio == Fraction(4, 3)


def test_outage_and_recovery_are_logged(caplog, monkeypatch, frames):
    monkeypatch.setattr(connections, "READ_TIMEOUT_S", 0.3)
    monkeypatch.setattr(live_source, "WarningThrottle", lambda: live_source.log.warning)
    caplog.set_level(logging.INFO, live_source.log.name)
    with open_udp_source() as (source, port):

        def send_camera_stream(stop):
            network_streams.send_rtp(f"udp://127.0.0.1:{port}", frames[0], stop)

        with network_streams.run_in_background(send_camera_stream):
            network_streams.wait_until(lambda: source.dequeue_frame(1))
        caplog.clear()
        network_streams.wait_until(lambda: f"check that the camera is on and sends to port {port}" in caplog.text)
        with network_streams.run_in_background(send_camera_stream):
            assert network_streams.wait_until(lambda: "receiving video again" in caplog.text)


def test_closed_source_logs_no_retry(caplog, monkeypatch):
    monkeypatch.setattr(live_source, "_CLOSE_TIMEOUT_S", 0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = live_source.LiveSource(f"http://127.0.0.1:{server.getsockname()[1]}/video")
        earlier_threads = set(threading.enumerate())
        source.dequeue_frame(0)
        (thread,) = set(threading.enumerate()) - earlier_threads
        with server.accept()[0]:
            caplog.clear()
            source.close()
    thread.join()
    assert source.get_warnings() and not caplog.text


def test_device_options_are_parsed(caplog):
    source = "/dev/video987?size=1280x720&rate=29.97&format=MJPG"
    options = {"video_size": "1280x720", "framerate": "29.97", "input_format": "mjpeg"}
    assert live_source.is_live_source(source) and live_source.parse_device_options(source) == ("/dev/video987", options)
    with closing(live_source.LiveSource(source)) as device:
        network_streams.wait_until(
            lambda: device.dequeue_frame(0.1) or "No such file or directory) (retrying)" in caplog.text
        )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("/dev/video0?fps=30", "option 'fps' is not one of size, rate, format"),
        ("/dev/video0?size=big", "size 'big' is not valid; for example, use 1280x720"),
        ("udp://127.0.0.1:99999", "a URL must be"),
        ("ftp://user:secret@127.0.0.1/x", "source ftp://127.0.0.1: a URL must be"),
        ("srt://127.0.0.1:9000", "PyAV is built without SRT; relay it"),
        ("udp://239.0.0.1:5600", "multicast is not supported"),
    ],
)
def test_invalid_source_is_rejected(source, cause):
    with pytest.raises(PhysMambaError, match=cause):
        live_source.LiveSource(source)
