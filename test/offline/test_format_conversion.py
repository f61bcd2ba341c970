"""A bag as a video, either as stills, and a part of a recording."""

import json
import os

import av
import cv2
import numpy as np
import pytest
from helpers import mcap_files, message_builders
from helpers.common import compute_mean_abs_error
from helpers.mcap_files import START_TIME_NS, make_ros2_topic
from helpers.message_builders import PANNING_FRAMES
from helpers.video_files import read_video_contents, write_test_video
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE

TIMES = [0, 0.1, 0.2, 0.7, 0.75, 1.5]


def make_camera_topic(stamps=None, received=TIMES, frames=PANNING_FRAMES):
    stamps = [START_TIME_NS / 1e9 + time for time in TIMES] if stamps is None else stamps
    payloads = [message_builders.make_raw_image(rgb, stamp=stamp) for rgb, stamp in zip(frames, stamps, strict=False)]
    return make_ros2_topic(IMAGE_MSGTYPE, payloads, times=[START_TIME_NS + round(time * 1e9) for time in received])


@pytest.mark.parametrize(
    "topic",
    [
        make_camera_topic(received=[0, 0.19, 0.2, 0.9, 0.91, 1.5]),
        make_camera_topic([0] * 6),
        make_camera_topic([5, 5.1, 5.2, 9000, 9000.05, 2]),
        make_camera_topic([1 + count / 1e6 for count in range(6)]),
    ],
    ids=["received unevenly", "not stamped", "a clock that jumps", "stamps that only count"],
)
def test_bag_to_video_keeps_frame_timing(cli, tmp_path, topic):
    source = mcap_files.write_mcap(tmp_path / "dive.mcap", {"/cam": topic})
    assert cli("restore", source, tmp_path / "dive.mp4", "--strength", 0).returncode == 0
    frames, milliseconds, *_ = read_video_contents(tmp_path / "dive.mp4")
    assert (
        milliseconds == [1000 * time for time in TIMES] and max(map(compute_mean_abs_error, frames, PANNING_FRAMES)) < 4
    )
    assert av.open(str(tmp_path / "dive.mp4")).metadata["creation_time"].startswith("2023-11-14T22:13:20")


@pytest.mark.parametrize(
    ("times", "other_times", "expected_times"),
    [
        ([0, 0.1, 3600.2, 3600.3], [0.15, 3600.15], [0, 0.1, 0.2, 0.3]),
        ([0, 0.1, 0.2, 3e7], [0], [0, 0.1, 0.2, 0.3]),
        ([0, 0.1, 30, 30.1], [0], [0, 0.1, 30, 30.1]),
        ([0, 0.1, 300, 300.1], [150], [0, 0.1, 300, 300.1]),
        ([0, 120, 240, 360], [0], [0, 120, 240, 360]),
    ],
    ids=["jump of an hour", "jump of a year", "short pause", "camera dropout", "time-lapse"],
)
def test_bag_to_video_removes_only_clock_jumps(cli, tmp_path, times, other_times, expected_times):
    camera = make_camera_topic([START_TIME_NS / 1e9 + time for time in times], times)
    other = make_camera_topic([0] * len(other_times), other_times)
    source = mcap_files.write_mcap(tmp_path / "dive.mcap", {"/cam": camera, "/other": other})
    result = cli("restore", source, tmp_path / "dive.mp4", "--topic", "/cam")
    assert result.returncode == 0 and ("the clock jumps" in result.stderr) == (times != expected_times)
    assert read_video_contents(tmp_path / "dive.mp4")[1] == [round(1000 * time) for time in expected_times]


def test_directory_of_frames_becomes_video(cli, tmp_path):
    for index, rgb in enumerate(PANNING_FRAMES[:11]):
        image_io.write_photo(tmp_path / f"frames/{index}.png", image_io.Photo(rgb))
    (tmp_path / "frames/notes.txt").touch()
    arguments = "restore", tmp_path / "frames", tmp_path / "a.mp4", "--strength", 0
    result = cli(*arguments, "--rate", 4)
    assert result.returncode == 0 and "notes.txt" in result.stderr
    frames, milliseconds, *_ = read_video_contents(tmp_path / "a.mp4")
    assert milliseconds == list(range(0, 2750, 250)) and max(map(compute_mean_abs_error, frames, PANNING_FRAMES)) < 4
    assert "--rate is 0" in cli(*arguments, "--rate", 0).stderr
    assert "--rate is for" in cli("restore", tmp_path / "a.mp4", tmp_path / "b.mp4", "--rate", 4).stderr
    image_io.write_photo(tmp_path / "frames/right/0.png", image_io.Photo(PANNING_FRAMES[0]))
    assert "has images in 2 directories" in cli(*arguments, "--force").stderr


def test_a_damaged_message_does_not_move_the_frames_after_it(cli, tmp_path):
    topic = make_camera_topic([3 + time for time in TIMES], received=[0, 0.19, 0.2, 0.9, 0.91, 1.5])
    topic.payloads[2] = b"damaged"
    assert (
        cli("restore", mcap_files.write_mcap(tmp_path / "dive.mcap", {"/cam": topic}), tmp_path / "dive.mp4").returncode
        == 1
    )
    assert read_video_contents(tmp_path / "dive.mp4")[1] == [0, 100, 700, 750, 1500]


@pytest.mark.parametrize("suffix", [".mkv", ".avi", ".webm", ".gif", ".ts"])
def test_one_of_several_cameras_is_chosen(cli, tmp_path, suffix):
    source = mcap_files.write_mcap(
        tmp_path / "dive.mcap", {"/bow": make_camera_topic(), "/aft": make_camera_topic(frames=PANNING_FRAMES[8:])}
    )
    assert "choose with --topic: /bow, /aft" in cli("restore", source, tmp_path / f"a{suffix}").stderr
    assert cli("restore", source, tmp_path / f"a{suffix}", "--topic", "aft", "--side-by-side").returncode == 0
    frames = read_video_contents(tmp_path / f"a{suffix}")[0]
    assert (
        len(frames) == 6
        and frames[0].shape == (64, 192, 3)
        and compute_mean_abs_error(frames[0][:, :96], PANNING_FRAMES[8]) < 6
    )


def test_bag_resolution_increase_keeps_detail(cli, tmp_path):
    frames = [cv2.resize(PANNING_FRAMES[0], (48, 32)), PANNING_FRAMES[1], PANNING_FRAMES[2][:, :64]] * 2
    source = mcap_files.write_mcap(tmp_path / "dive.mcap", {"/cam": make_camera_topic(frames=frames)})
    assert cli("restore", source, tmp_path / "dive.mp4", "--strength", 0).returncode == 0
    small, large, narrow, *_ = read_video_contents(tmp_path / "dive.mp4")[0]
    assert compute_mean_abs_error(small, PANNING_FRAMES[0]) < 5 and compute_mean_abs_error(large, PANNING_FRAMES[1]) < 4
    assert compute_mean_abs_error(narrow[:, 16:80], frames[2]) < 5 and narrow[:, :12].mean() < 3


def read_capture_time(path):
    exif = Image.open(path).getexif().get_ifd(IFD.Exif)
    return f"{exif[Base.DateTimeOriginal]}.{exif[Base.SubsecTimeOriginal]}{exif[Base.OffsetTimeOriginal]}"


def test_video_stills_have_capture_time_and_gps(cli, tmp_path, restorer):
    tags = {"com.apple.quicktime.creationdate": "2024-05-06T07:08:59-0200", "location": "-16.5000+145.2500/"}
    options = {"movflags": "use_metadata_tags"}
    write_test_video(
        tmp_path / "dive.mov", PANNING_FRAMES, timestamps_ms=range(0, 2800, 200), tags=tags, options=options
    )
    arguments = "restore", tmp_path / "dive.mov", tmp_path / "stills", "--every", 0.9, "--still-format", "png"
    assert cli(*arguments).returncode == 0
    names = sorted(os.listdir(tmp_path / "stills"))
    assert names == ["dive_00000.000s.png", "dive_00001.000s.png", "dive_00001.800s.png"]
    last = tmp_path / "stills" / names[-1]
    assert read_capture_time(last) == "2024:05:06 07:09:00.800-02:00"
    gps_tags = Image.open(last).getexif().get_ifd(IFD.GPSInfo)
    assert (gps_tags[GPS.GPSLatitudeRef], gps_tags[GPS.GPSLatitude], gps_tags[GPS.GPSLongitude]) == (
        "S",
        (16, 30, 0),
        (145, 15, 0),
    )
    assert np.array_equal(image_io.read_rgb(last), restorer.restore(read_video_contents(tmp_path / "dive.mov")[0][9]))
    assert "--force" in cli(*arguments).stderr and cli(*arguments, "--force").returncode == 0


def test_stills_of_undated_video_have_no_date(cli, tmp_path):
    write_test_video(tmp_path / "a.mp4", PANNING_FRAMES[:3])
    assert cli("restore", tmp_path / "a.mp4", f"{tmp_path}/stills/").returncode == 0
    stills = sorted((tmp_path / "stills").iterdir())
    assert [path.name for path in stills] == ["a_00000.000s.jpg", "a_00000.033s.jpg", "a_00000.070s.jpg"]
    exif = Image.open(stills[1]).getexif()
    assert dict(exif) == {Base.ImageDescription: "a.mp4 at 0.033 s"} and not exif.get_ifd(IFD.Exif)


def test_stills_use_one_directory_per_camera(cli, tmp_path):
    damaged = make_camera_topic()
    damaged.payloads[3] = message_builders.make_raw_image(
        PANNING_FRAMES[0], step=1, stamp=START_TIME_NS / 1e9 + TIMES[3]
    )
    source = mcap_files.write_mcap(tmp_path / "dive.mcap", {"/bow/image": make_camera_topic(), "/aft": damaged})
    assert cli("restore", source, tmp_path / "stills", "--every", 0.5, "--end", 1).returncode == 1
    names = sorted(str(path.relative_to(tmp_path / "stills")) for path in (tmp_path / "stills").glob("*/*"))
    times = [("aft", "0.000"), ("aft", "0.750"), ("bow_image", "0.000"), ("bow_image", "0.700")]
    assert names == [f"{directory}/dive_0000{time}s.jpg" for directory, time in times]
    assert read_capture_time(tmp_path / "stills" / names[-1]) == "2023:11:14 22:13:20.700+00:00"


def test_colliding_camera_names_get_separate_directories(cli, tmp_path):
    source = mcap_files.write_mcap(
        tmp_path / "dive.mcap",
        {"/cam/left": make_camera_topic(), "/cam_left": make_camera_topic(frames=PANNING_FRAMES[8:])},
    )
    options = "--every", 9, "--still-format", "png", "--strength", 0
    assert cli("restore", source, tmp_path / "stills", *options).returncode == 0
    for directory, rgb in (("cam_left", PANNING_FRAMES[0]), ("cam_left-2", PANNING_FRAMES[8])):
        assert np.array_equal(image_io.read_rgb(tmp_path / "stills" / directory / "dive_00000.000s.png"), rgb)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_trimmed_video_starts_at_zero_with_audio(cli, tmp_path, suffix):
    source = tmp_path / f"a{suffix}"
    write_test_video(
        source,
        PANNING_FRAMES,
        timestamps_ms=range(0, 5600, 400),
        audio_duration_s=5.6,
        tags={"creation_time": "2024-05-06T07:08:09Z"},
    )
    assert cli("restore", source, tmp_path / "b.mkv", "--start", 3.5, "--end", 4.7, "--strength", 0).returncode == 0
    frames, milliseconds, audio_packets, *_ = read_video_contents(tmp_path / "b.mkv")
    assert milliseconds == [0, 400, 800] and max(map(compute_mean_abs_error, frames, PANNING_FRAMES[9:])) < 4
    assert len(audio_packets) == pytest.approx(1.1 * 48000 / 1024, abs=2)
    if suffix != ".ts":
        assert av.open(str(tmp_path / "b.mkv")).metadata["creation_time"].startswith("2024-05-06T07:08:12.6")
    assert cli("evaluate", source, "--start", 3.5, "--json", tmp_path / "s.json").returncode == 0
    assert len(json.loads((tmp_path / "s.json").read_text())["items"]) == 5


def test_evaluate_takes_one_photo(cli, tmp_path):
    image_io.write_photo(tmp_path / "a.heic", image_io.Photo(PANNING_FRAMES[0]))
    assert cli("evaluate", tmp_path / "a.heic", "--json", tmp_path / "s.json").returncode == 0
    assert len(json.loads((tmp_path / "s.json").read_text())["items"]) == 1


def test_invalid_options_name_cause_and_write_nothing(cli, tmp_path):
    video = tmp_path / "a.mp4"
    photo = tmp_path / "a.png"
    write_test_video(video, PANNING_FRAMES[:3])
    image_io.write_photo(photo, image_io.Photo(PANNING_FRAMES[0]))
    bag = mcap_files.write_mcap(tmp_path / "a.mcap", {"/cam": make_camera_topic()})
    for source, name, options, cause in [
        (video, "b.mp4", ["--start", "soon"], "such as 90 or 1:30"),
        (video, "b.mp4", ["--start", 2, "--end", 1], "--end must come after"),
        (video, "b.mp4", ["--start", 60], "from 60 s on; the recording is only 0."),
        (bag, "b.mcap", ["--start", 60], "no frame can be read from 60 s on"),
        (bag, "b", ["--still-format", "png"], "add --every SECONDS"),
        (photo, "b.png", ["--still-format", "tif"], "keep their format"),
        (video, "b.mp4", ["--every", 1], "needs a directory"),
        (video, "b", ["--every", "nan"], "--every must be"),
        (video, "b", ["--still-format", "bmp"], "--still-format must be"),
        (bag, "b.jpg", [], "--every SECONDS"),
        (bag, "b.mp4", ["--replace"], "--replace is for"),
        (photo, "b.png", ["--end", 1], "for videos and bags"),
    ]:
        result = cli("restore", source, tmp_path / name, *options)
        assert result.returncode == 1 and cause in result.stderr
    assert sorted(os.listdir(tmp_path)) == ["a.mcap", "a.mp4", "a.png"]


def test_bag_to_directory_logs_stills_hint(cli, tmp_path):
    result = cli("restore", mcap_files.write_mcap(tmp_path / "a.mcap", {"/cam": make_camera_topic()}), tmp_path / "out")
    assert result.returncode == 0 and "add --every SECONDS" in result.stderr
    result = cli("restore", tmp_path / "out/metadata.yaml", tmp_path / "b.mp4")
    assert result.returncode == 1 and "give the directory that it is in" in result.stderr


def test_directory_of_recordings_is_rejected(cli, tmp_path):
    directory = tmp_path / "my dives"
    directory.mkdir()
    (directory / "a log.txt").write_text("calm")
    write_test_video(directory / "b.mp4", PANNING_FRAMES[:1])
    result = cli("restore", directory, tmp_path / "out")
    assert result.returncode == 1 and f"one at a time, such as {directory / 'b.mp4'}" in result.stderr


def test_oversized_video_error_names_file(cli, tmp_path):
    video = tmp_path / "wide.y4m"
    video.write_bytes(b"YUV4MPEG2 W16386 H2 F1:1 Cmono\nFRAME\n" + bytes(2 * 16386))
    result = cli("restore", video, tmp_path / "b.mp4")
    assert result.returncode == 1 and "wide.y4m: 16386x2 is past the limit" in result.stderr
