import itertools
import logging
import resource
import shutil
import threading
import time
from contextlib import closing
from functools import partial

import cv2
import numpy as np
import pytest
from helpers import network_streams
from helpers.common import compute_mean_abs_error

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.network import live_source, rtp
from phys_mamba_ros.io.video.video_reader import VideoReader
from phys_mamba_ros.streaming import h264, recording_file, recording_output
from phys_mamba_ros.streaming.stream_output import LiveFrame, ThreadedOutput
from phys_mamba_ros.streaming.udp_output import UdpOutput


def compute_blurred_error(first, second):
    """Return the mean absolute error after a blur, which removes the grain that an encoder discards."""
    return compute_mean_abs_error(cv2.blur(first, (7, 7)), cv2.blur(second, (7, 7)))


def get_file_size(path):
    return path.stat().st_size if path.exists() else 0


def make_live_frame(seconds, rgb):
    return LiveFrame(rgb, rgb, seconds)


def read_video(path):
    with VideoReader(path) as video:
        return [(frame.time, video.to_rgb(frame)) for frame in video.decode_frames()]


def send_over_udp(frames, bitrate=1_000_000):
    """Each frame's datagrams. Frames are written in this thread, so that none is dropped."""
    with (
        rtp.open_socket("127.0.0.1", 0, 60) as receiver,
        closing(UdpOutput(*receiver.getsockname(), bitrate, "auto")) as output,
    ):
        groups = []
        for frame in frames:
            output.write_frame(frame)
            groups.append([receiver.recv(2000)])
            while not groups[-1][-1][1] & 0x80:
                groups[-1].append(receiver.recv(2000))
        return groups


def make_looping_frames(clip, rate, seconds):
    order = itertools.cycle([*range(len(clip)), *reversed(range(len(clip)))])
    return [make_live_frame(index / rate, clip[next(order)][0]) for index in range(rate * seconds)]


@pytest.mark.parametrize("rate", [8, 30, 60])
def test_udp_output_holds_bitrate_and_sends_key_frame_every_second(clip, rate):
    groups = send_over_udp(make_looping_frames(clip, rate, 6), 500_000)
    assert sum(len(data) for group in groups[2 * rate :] for data in group) * 8 / 4 == pytest.approx(500_000, rel=0.2)
    packets = [rtp.parse_rtp_packet(0, data) for group in groups for data in group]
    assert {(data[1] & 127, len(data) <= 1400) for group in groups for data in group} == {(96, True)}
    assert {(b.sequence_number - a.sequence_number) & 0xFFFF for a, b in itertools.pairwise(packets)} == {1}
    stamps = [rtp.parse_rtp_packet(0, group[0]).timestamp for group in groups]
    assert np.allclose(np.diff(stamps) % 2**32, 90000 / rate, atol=1)  # In order, so there are no B-frames.
    keys = [
        index
        for index, coded in enumerate(rtp.depacketize_frames(packets))
        if b"\0\0\1\x67" in coded.data and coded.is_keyframe
    ]
    assert keys[0] == 0 and set(np.diff([*keys, len(groups)])) == {rate}


def test_gstreamer_joins_udp_stream_late_and_follows_size_change(tmp_path, underwater_frame):
    port = network_streams.find_free_port()
    current = [underwater_frame[:179, :319]]
    caps = "application/x-rtp,media=video,clock-rate=90000,encoding-name=H264,payload=96"
    pipeline = f"udpsrc address=127.0.0.1 port={port} caps={caps} ! rtpjitterbuffer ! rtph264depay ! h264parse"
    pipeline += f" ! avdec_h264 ! videoconvert ! pngenc ! multifilesink location={tmp_path}/%05d.png"

    def send_frames(stop):
        while not stop.wait(0.1):
            output.send_frame(make_live_frame(time.monotonic(), current[0]))

    def read_latest_image(shape):
        files = sorted(tmp_path.glob("*.png"))[:-1]  # The last may be half written.
        return files and (rgb := image_io.read_rgb(files[-1])).shape == shape and [rgb]

    with (
        closing(UdpOutput("127.0.0.1", port, 2_000_000, "auto")) as output,
        network_streams.run_in_background(send_frames),
    ):
        time.sleep(0.3)
        with network_streams.run_gstreamer(pipeline):
            assert (
                compute_blurred_error(
                    network_streams.wait_until(lambda: read_latest_image((178, 318, 3)))[0],
                    underwater_frame[:178, :318],
                )
                < 4
            )
            current[0] = cv2.resize(underwater_frame, (1280, 720))
            assert (
                compute_blurred_error(
                    network_streams.wait_until(lambda: read_latest_image((720, 1280, 3)))[0], current[0]
                )
                < 4
            )


def test_select_encoder_rejects_unusable_hardware(caplog):
    assert h264._is_encoder_usable(h264.SOFTWARE_ENCODER, (320, 180)) and h264._is_encoder_usable(
        h264.select_encoder("auto", (320, 180)), (320, 180)
    )
    assert (
        h264.select_encoder("h264_nvenc", (2, 2)) == h264.SOFTWARE_ENCODER and "h264_nvenc does not work" in caplog.text
    )


@pytest.mark.parametrize("suffix", recording_file.CONTAINER_OPTIONS)
def test_unclosed_recording_is_playable(tmp_path, clip, suffix):
    frames = make_looping_frames(clip, 20, 3)
    with closing(recording_output.RecordingOutput(tmp_path / f"a: dive{suffix}", "auto")) as output:
        for frame in frames:
            output.write_frame(frame._replace(arrival_time=1000 + frame.arrival_time))
        shutil.copy(tmp_path / f"a: dive{suffix}", tmp_path / f"cut{suffix}")
    truncated_frames = read_video(tmp_path / f"cut{suffix}")
    complete_frames = read_video(tmp_path / f"a: dive{suffix}")
    assert (
        len(truncated_frames) >= 50
        and len(complete_frames) == 60
        and np.allclose(np.diff([timestamp for timestamp, _ in complete_frames]), 0.05, atol=0.002)
    )
    assert (
        max(compute_blurred_error(rgb, frame.output) for (_, rgb), frame in zip(truncated_frames, frames, strict=False))
        < 2
    )


def test_recording_keeps_existing_file_and_splits_on_size_change(tmp_path, underwater_frame, caplog):
    caplog.set_level(logging.INFO, recording_file.log.name)
    (tmp_path / "dive.mkv").write_text("yesterday")
    recording_file.check_writable(tmp_path / "dive.mkv")
    with closing(recording_output.RecordingOutput(tmp_path / "dive.mkv", "auto")) as output:
        output.write_frame(make_live_frame(0, underwater_frame))
        output.write_frame(make_live_frame(1, underwater_frame[:100].astype(np.uint16) * 257))
    assert (tmp_path / "dive.mkv").read_text() == "yesterday" and len(list(tmp_path.iterdir())) == 3
    assert "dive-2.mkv, because dive.mkv already exists" in caplog.text
    assert compute_blurred_error(read_video(tmp_path / "dive-2.mkv")[0][1], underwater_frame) < 2
    assert compute_blurred_error(read_video(tmp_path / "dive-3.mkv")[0][1], underwater_frame[:100]) < 2


def test_blocked_output_does_not_block_sender(underwater_frame):
    entered = threading.Event()
    released = threading.Event()
    written = []

    class BlockedOutput(ThreadedOutput):
        def write_frame(self, frame):
            entered.set()
            released.wait()
            written.append(frame.arrival_time)

        def release_resources(self):
            written.append("finished")

    with closing(BlockedOutput("stuck")) as output:
        for index in range(100):
            output.send_frame(make_live_frame(index, underwater_frame))
            entered.wait()
        released.set()
    assert network_streams.wait_until(lambda: "finished" in written) and written == [0, 99, "finished"]


def test_stream_command_survives_camera_restart_and_full_disk(tmp_path, restorer, underwater_frame):
    def has_restored_frame():
        image = viewer.dequeue_frame(1)
        return (
            image and compute_blurred_error(image.rgb, restored) < compute_blurred_error(underwater_frame, restored) / 3
        )

    restored = restorer.restore(underwater_frame)
    source, target = (f"udp://127.0.0.1:{network_streams.find_free_port()}" for _ in range(2))
    arguments = source, target, tmp_path / "dive.mkv", "--bitrate", "2M"
    with (
        closing(live_source.LiveSource(target)) as viewer,
        network_streams.run_stream_command(tmp_path, *arguments) as (process, log),
    ):
        with network_streams.run_in_background(partial(network_streams.send_rtp, source, underwater_frame)):
            network_streams.wait_until(lambda: has_restored_frame() and get_file_size(tmp_path / "dive.mkv") > 20_000)
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
            network_streams.wait_until(lambda: "dive.mkv: File too large (retrying)" in log())
        smaller = np.ascontiguousarray(underwater_frame[:128, :160])
        with network_streams.run_in_background(partial(network_streams.send_rtp, source, smaller, codec="h265")):
            network_streams.wait_until(lambda: (image := viewer.dequeue_frame(1)) and image.rgb.shape == smaller.shape)
    assert (
        compute_blurred_error(read_video(tmp_path / "dive.mkv")[-1][1], restored)
        < compute_blurred_error(underwater_frame, restored) / 3
    )
    assert f"{source}: waiting for video" in log() and "frames sent" in log()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("udp://127.0.0.1:5600 udp://localhost:5600", "is also the source; use another port"),
        ("udp://0.0.0.0:5600 udp://127.0.0.1:5600", "is also the source"),
        ("udp://localhost:5600 udp://127.0.0.1:5600", "is also the source"),
        ("udp://127.0.0.1:5600 udp://0.0.0.0:5600", "is also the source"),
        ("a.png rtmp://me:secret@127.0.0.1/x", "destination 'rtmp://127.0.0.1' must be udp://HOST:PORT"),
        ("a.png udp://127.0.0.1:5601?x=1", "must be udp://HOST:PORT"),
        ("a.png out.avi", "a file that ends in .mkv"),
        ("a.png out.mkv out.mkv", "given twice"),
        ("a.png out.mkv --bitrate 3", "bitrate must be from 100k to 200M"),
        ("a.png out.mkv --encoder x", "encoder 'x' is not one of auto"),
        ("a.png out.mkv --rate 0", "rate must be from"),
        ("a.png out.mkv --look grim", "look 'grim' is not one of"),
        ("b.png out.mkv", "b.png: no such file"),
        ("5600 out.mkv", "for a UDP stream, write udp://0.0.0.0:5600"),
        ("udp:127.0.0.1:5602 out.mkv", "for a UDP stream, write udp://0.0.0.0:5602"),
        ("a.png out.mkv a.png/out.mkv", "a.png/out.mkv: cannot be written"),
    ],
)
def test_invalid_argument_gives_error_and_no_output(cli, tmp_path, monkeypatch, underwater_frame, arguments, cause):
    monkeypatch.chdir(tmp_path)
    image_io.write_photo(tmp_path / "a.png", image_io.Photo(underwater_frame))
    result = cli("stream", *arguments.split())
    assert result.returncode == 1 and cause in result.stderr.splitlines()[-1] and len(list(tmp_path.iterdir())) == 1
