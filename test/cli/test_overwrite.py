"""An existing output needs --force, which replaces only that output."""

import pytest
from helpers import mcap_files, message_builders
from helpers.message_builders import PANNING_FRAMES
from helpers.video_files import write_test_video

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE


def read_tree(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_io.write_photo(tmp_path / "input/reef.png", image_io.Photo(PANNING_FRAMES[0]))
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "restore input/reef.png output.png",
        "lock input output.lock",
        "lock input input/output.lock",
        "evaluate input --json output.json",
        "evaluate input --report output.html",
        "bench --size 64x48 --seconds 0 --json output.json",
        "export output.onnx",
    ],
)
def test_existing_output_needs_force(cli, workspace, command):
    output = workspace / command.split()[-1]
    output.write_bytes(b"previous")
    result = cli(*command.split())
    assert result.returncode == 1 and "exists; --force replaces it" in result.stderr
    assert output.read_bytes() == b"previous"
    assert cli(*command.split(), "--force").returncode == 0
    assert output.read_bytes() != b"previous"


@pytest.mark.parametrize("name", ["input/labels.json", "input/reef.png", "notes.txt"])
def test_force_does_not_write_results_over_an_input_or_another_file_type(cli, workspace, name):
    (workspace / name).write_text("previous")
    assert "other than results" in cli("evaluate", "input", "--json", name, "--force").stderr
    assert (workspace / name).read_text() == "previous"


def test_force_replaces_earlier_results_inside_the_input(cli, workspace):
    command = "evaluate", "input", "--json", "input/scores.json"
    assert [cli(*command, *options).returncode for options in ((), (), ("--force",))] == [0, 1, 0]


@pytest.mark.parametrize(
    ("stem", "first_format"), [("dive", "jpg"), ("dive", "heic"), ("récif [1]", "tif"), ("海", "png"), ("é", "webp")]
)
def test_force_replaces_all_earlier_stills_and_nothing_else(cli, workspace, stem, first_format):
    for extension in ("mp4", "mkv"):
        write_test_video(workspace / f"{stem}.{extension}", PANNING_FRAMES[:4])
    assert cli("restore", f"{stem}.mkv", "stills", "--every", 0, "--start", 0.1, "--end", 1).returncode == 0
    (workspace / f"stills/{stem}_00000.200s.jpg").rename(workspace / f"stills/{stem}_00007.000s.jpg")
    assert cli("restore", f"{stem}.mp4", "stills/vivid", "--every", 9).returncode == 0
    (workspace / f"stills/{stem}_00009.000s.jpg").write_text("not a still")
    (workspace / f"stills/{stem}_00000.000s.txt").write_text("labels")
    unrelated_files = read_tree(workspace / "stills")
    command = "restore", f"{stem}.mp4", "stills", "--every"
    assert cli(*command, 0, "--still-format", first_format, "--force").returncode == 0
    first_run = read_tree(workspace / "stills")
    assert "--force replaces it" in cli(*command, 9, "--still-format", "png").stderr
    assert cli(*command, 9, "--start", 60, "--force").returncode == 1
    assert read_tree(workspace / "stills") == first_run
    assert cli(*command, 9, "--force").returncode == 0
    files = read_tree(workspace / "stills")
    assert files.pop(f"{stem}_00000.000s.jpg") and files == unrelated_files


def test_force_replaces_stills_in_camera_directories(cli, workspace):
    payloads = [message_builders.make_raw_image(PANNING_FRAMES[0])]
    mcap_files.write_mcap(
        workspace / "dive.mcap",
        {topic: mcap_files.make_ros2_topic(IMAGE_MSGTYPE, payloads) for topic in ("/left", "/right")},
    )
    command = "restore", "dive.mcap", "stills", "--every", 1
    assert cli(*command).returncode == 0 and len(read_tree(workspace / "stills")) == 2
    assert cli(*command, "--topic", "/left", "--force").returncode == 0
    assert [path.name for path in (workspace / "stills").iterdir()] == ["dive_00000.000s.jpg"]
