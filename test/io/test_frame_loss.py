"""Damage in a video file is reported, and a variable frame rate is not."""

import re
from fractions import Fraction

import av
import numpy as np
import pytest

from phys_mamba_ros.io.video.video_reader import VideoReader
from phys_mamba_ros.utils.time_range import FULL_TIME_RANGE, TimeRange

FRAME_COUNT = 60
TEXTURE = np.random.default_rng(0).integers(40, 200, (16, 64, 3), np.uint8).repeat(4, 0).repeat(4, 1)
ENCODER_OPTIONS = {
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:keyint=15:pools=none"},
    "libvpx-vp9": {"cpu-used": "8", "deadline": "realtime"},
}
FORMATS = [
    ("libx265", "mkv"), ("libx264", "mkv"), ("mjpeg", "mkv"), ("libvpx-vp9", "webm"), ("libx265", "mp4"),
    ("libx265", "ts"), ("libx264", "flv"), ("mjpeg", "avi"),
]  # fmt: skip


def write_video(path, codec, timestamps=range(FRAME_COUNT)):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 30, ENCODER_OPTIONS.get(codec, {}))
        encoder = stream.codec_context
        encoder.width = encoder.height = 64
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        encoder.gop_size = 15
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(TEXTURE[:, 3 * index : 3 * index + 64]), "rgb24")
            frame.pts = timestamp
            frame.time_base = Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def overwrite_with_zeros(path, packet_index):
    """Overwrite 512 bytes, starting in the container's header of one packet."""
    with av.open(str(path)) as container:
        offset = [packet.pos for packet in container.demux()][packet_index] - 8
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(512))


def count_frames_and_losses(path, time_range=FULL_TIME_RANGE):
    with VideoReader(path) as video:
        return sum(1 for _ in video.decode_frames(time_range=time_range)), video.error_count


def count_reported_losses(log_text):
    return sum(map(int, re.findall(r"(\d+) frames? (?:are|is) missing", log_text)))


@pytest.mark.parametrize(("codec", "extension"), FORMATS)
def test_damaged_block_is_reported(tmp_path, codec, extension):
    path = write_video(tmp_path / f"dive.{extension}", codec)
    overwrite_with_zeros(path, 20)
    frame_count, loss_count = count_frames_and_losses(path)
    assert frame_count < FRAME_COUNT and loss_count > 0


@pytest.mark.parametrize(("codec", "extension"), FORMATS)
def test_variable_frame_rate_and_late_start_are_not_reported(tmp_path, codec, extension):
    timestamps = [9 + index + 7 * (index // 5) for index in range(FRAME_COUNT)]
    path = write_video(tmp_path / f"dive.{extension}", codec, timestamps)
    assert count_frames_and_losses(path) == (FRAME_COUNT, 0)
    assert count_frames_and_losses(path, TimeRange(2.5, 4))[1] == 0


def test_damaged_first_cluster_is_reported(tmp_path, caplog):
    path = write_video(tmp_path / "dive.mkv", "libx265")
    overwrite_with_zeros(path, 0)
    frame_count, loss_count = count_frames_and_losses(path)
    assert frame_count < FRAME_COUNT and loss_count > 0
    assert "missing at the start" in caplog.text


@pytest.mark.parametrize("packet_index", [13, 14, 17, 21])
def test_missing_reordered_frames_are_counted(tmp_path, caplog, packet_index):
    path = write_video(tmp_path / "dive.mkv", "libx265")
    overwrite_with_zeros(path, packet_index)
    frame_count, _ = count_frames_and_losses(path)
    assert count_reported_losses(caplog.text) == FRAME_COUNT - frame_count > 0


def test_frames_missing_at_the_end_are_estimated(tmp_path, caplog):
    path = write_video(tmp_path / "dive.mkv", "libx265")
    overwrite_with_zeros(path, 29)
    frame_count, _ = count_frames_and_losses(path)
    assert "cut short" in caplog.text
    assert count_reported_losses(caplog.text) == pytest.approx(FRAME_COUNT - frame_count, abs=2)


def test_restore_counts_missing_frames_and_fails(cli, tmp_path):
    path = write_video(tmp_path / "dive.mkv", "libx265")
    overwrite_with_zeros(path, 20)
    result = cli("restore", path, tmp_path / "restored.mkv")
    assert result.returncode == 1
    assert (
        count_reported_losses(result.stderr) == FRAME_COUNT - count_frames_and_losses(tmp_path / "restored.mkv")[0] > 0
    )
    assert cli("restore", path, tmp_path / "start.mkv", "--end", 0.2).returncode == 0
