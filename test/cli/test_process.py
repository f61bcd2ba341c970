"""Process-level failures: a full disk, a FIFO as input, and SIGHUP."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from helpers import mcap_files
from helpers.bag_files import generate_dive_messages, write_bag
from helpers.mcap_files import make_camera_topic
from helpers.video_files import write_test_video

from phys_mamba_ros.io.image import image_io

PHOTOS = ["b.jpg", "b.png", "b.tif", "b.webp", "b.bmp", "b.heic"]
VIDEOS = ["b.mp4", "b.mov", "b.mkv", "b.avi", "b.ts"]
SILENT_VIDEOS = ["b.webm", "b.gif"]
BAGS = ["b.mcap", "b.db3", "b.bag", "b"]


@contextmanager
def limit_file_size(size):
    """Truncate a write past `size` bytes and fail the next one, as a full disk does."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.parametrize("name", PHOTOS + VIDEOS + SILENT_VIDEOS + BAGS)
def test_full_disk_reports_error_and_leaves_no_file(cli, tmp_path, clip, name):
    if name in PHOTOS:
        source = tmp_path / "a.png"
        image_io.write_photo(source, image_io.Photo(clip[0][0]))
    elif name in VIDEOS:
        source = tmp_path / "a.mp4"
        write_test_video(source, [raw for raw, _ in clip[:3]])
    elif name in SILENT_VIDEOS:
        source = mcap_files.write_mcap(tmp_path / "a.mcap", {"/cam": make_camera_topic([raw for raw, _ in clip[:3]])})
    else:
        source = write_bag(tmp_path / "a", generate_dive_messages(clip, 0, 1))
    assert cli("restore", source, tmp_path / "complete" / name).returncode == 0
    size = max(path.stat().st_size for path in (tmp_path / "complete").rglob("*") if path.is_file())
    # A video's size varies a little from run to run.
    for size_limit in (size // 2, size - (1500 if name in VIDEOS + SILENT_VIDEOS else 1)):
        with limit_file_size(size_limit):
            result = cli("restore", source, tmp_path / "full" / name)
        assert result.returncode == 1 and f"error: {tmp_path}/full/{name}: cannot be written" in result.stderr
        assert not os.listdir(tmp_path / "full")


def test_fifo_is_rejected_as_input_and_skipped_in_directory(cli, tmp_path, underwater_frame):
    image_io.write_photo(tmp_path / "in/a.png", image_io.Photo(underwater_frame))
    for name in ("b.jpg", "c.mp4", "d.mcap", "metadata.yaml"):
        os.mkfifo(tmp_path / "in" / name)
        assert "not a regular file" in cli("restore", tmp_path / "in" / name, tmp_path / name).stderr
    assert cli("restore", tmp_path / "in", tmp_path / "out").returncode == 0
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["a.png"]


SIGNALLED_WHILE_WRITING = """
import os, signal, sys
from phys_mamba_ros.cli import main
signal.signal(signal.SIGHUP, getattr(signal, sys.argv.pop()))
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGHUP)
main()
"""


@pytest.mark.parametrize(
    ("inherited_handler", "status", "expected_files"), [("SIG_DFL", 128 + signal.SIGHUP, []), ("SIG_IGN", 0, ["b.png"])]
)
def test_sighup_removes_partial_output_unless_ignored(
    tmp_path, underwater_frame, inherited_handler, status, expected_files
):
    image_io.write_photo(tmp_path / "a.png", image_io.Photo(underwater_frame))
    arguments = ["restore", tmp_path / "a.png", tmp_path / "out/b.png", inherited_handler]
    assert subprocess.run([sys.executable, "-c", SIGNALLED_WHILE_WRITING, *arguments]).returncode == status
    assert os.listdir(tmp_path / "out") == expected_files
