"""A command imports only what its input needs, which is most of its start-up time."""

import os
import subprocess
import sys

import pytest
from helpers.bag_files import generate_dive_messages, write_bag
from helpers.video_files import write_test_video

RUN_AND_LIST_IMPORTS = """
import shlex, sys
from phys_mamba_ros.cli import app
for command in sys.argv[1:]:
    app([*shlex.split(command), "--device", "cpu"], standalone_mode=False)
print(*sys.modules)
"""


@pytest.fixture
def workspace(tmp_path, pair_directory, clip):
    (tmp_path / "pairs").symlink_to(pair_directory)
    write_test_video(tmp_path / "a.mp4", [raw for raw, _ in clip[:3]])
    write_bag(tmp_path / "bag", generate_dive_messages(clip, 0, 2))
    return tmp_path


def list_imported_modules(workspace, *commands, preamble=""):
    script = [sys.executable, "-c", preamble + RUN_AND_LIST_IMPORTS, *commands]
    result = subprocess.run(script, cwd=workspace, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split()), result.stderr


def test_restore_photo_imports_no_video_or_bag_library(workspace):
    imported, _ = list_imported_modules(workspace, "restore pairs/input/0.png b.jpg")
    assert (workspace / "b.jpg").exists() and not imported & {"torch", "av", "mcap", "rosbags.rosbag2", "rich.progress"}


def test_garbage_collector_is_enabled_after_startup():
    script = """
import gc, threading
from phys_mamba_ros.utils.memory import configure_garbage_collector
configure_garbage_collector()
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
print(gc.isenabled())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_restore_and_evaluate_without_lpips_do_not_import_torch(workspace):
    imported, _ = list_imported_modules(
        workspace,
        "restore pairs/input photos",
        "restore a.mp4 b.mp4",
        "restore a.mp4 stills --every 1",
        "restore bag b.mcap",
        "evaluate pairs --no-lpips --report pairs.html --json pairs.json",
        "evaluate pairs/input",
        "evaluate a.mp4",
        "evaluate bag",
    )
    assert {"photos", "b.mp4", "stills", "b.mcap", "pairs.html"} <= set(os.listdir(workspace))
    assert "onnxruntime" in imported and "torch" not in imported


def test_evaluate_skips_lpips_without_torch(workspace):
    _, log = list_imported_modules(
        workspace, "evaluate pairs --json pairs.json --force", preamble="import sys; sys.modules['torch'] = None"
    )
    assert "leaving LPIPS out: this needs PyTorch" in log and '"psnr"' in (workspace / "pairs.json").read_text()
