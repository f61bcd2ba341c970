import av
import cv2
import numpy as np
import pytest
from helpers.common import compute_mean_abs_error
from helpers.video_files import TIMESTAMPS_MS, read_video_contents, write_test_video

pytestmark = pytest.mark.filterwarnings("error:.*is deprecated; use:DeprecationWarning")


@pytest.mark.parametrize(
    ("suffix", "pixel_format", "full_range", "rotation"),
    [
        (".mp4", "yuv420p", False, 0),
        (".MOV", "yuv420p", True, 90),
        (".mkv", "yuv420p10le", False, 0),
        (".mp4", "yuv444p", False, 180),
    ],
)
def test_restore_keeps_timestamps_audio_tags_and_rotation(
    cli, tmp_path, restorer, clip, suffix, pixel_format, full_range, rotation
):
    frames = [degraded[:179, :319] if pixel_format == "yuv444p" else degraded for degraded, _ in clip]
    source = tmp_path / f"a{suffix}"
    target = tmp_path / f"b{suffix}"
    write_test_video(source, frames, pixel_format, full_range, rotation)
    assert cli("restore", source, target).returncode == 0
    (before, *kept_before) = read_video_contents(source)
    (after, *kept_after) = read_video_contents(target)
    assert (
        kept_after == kept_before
        and np.diff(kept_after[0]).tolist() == np.diff(TIMESTAMPS_MS).tolist()
        and kept_after[1]
    )
    assert compute_mean_abs_error(before[0], np.rot90(frames[0], rotation // 90)) < 3
    stream = restorer.stream()
    for raw, restored, timestamp_ms in zip(before, after, TIMESTAMPS_MS, strict=True):
        assert np.abs((restored - stream.restore(raw, timestamp_ms / 1000).astype(int)).mean((0, 1))).max() < 2


@pytest.mark.parametrize("full_range", [False, True])
def test_strength_zero_preserves_levels(cli, tmp_path, clip, full_range):
    write_test_video(tmp_path / "a.mp4", [degraded for degraded, _ in clip], full_range=full_range)
    assert cli("restore", tmp_path / "a.mp4", tmp_path / "b.mp4", "--strength", 0).returncode == 0
    before, after = (next(av.open(str(tmp_path / name)).decode(video=0)).to_ndarray() for name in ("a.mp4", "b.mp4"))
    assert abs(after[:180].mean() - before[:180].mean()) < 0.4 and abs(after[180:].mean() - before[180:].mean()) < 0.4


@pytest.mark.parametrize("name", ["b.mp4", "b.avi", "b.ts"])
def test_side_by_side_is_left_and_right_as_displayed(cli, tmp_path, clip, name):
    write_test_video(tmp_path / "a.mp4", [degraded for degraded, _ in clip], rotation=90)
    assert cli("restore", tmp_path / "a.mp4", tmp_path / name, "--side-by-side").returncode == 0
    frames = read_video_contents(tmp_path / name)[0]
    assert (
        len(frames) == 8
        and frames[0].shape == (320, 360, 3)
        and compute_mean_abs_error(frames[0][:, :180], np.rot90(clip[0][0])) < 5
    )


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_truncated_video_is_restored_up_to_cut(cli, tmp_path, clip, suffix):
    source = tmp_path / f"a{suffix}"
    options = {"movflags": "faststart"} if suffix == ".mp4" else None
    write_test_video(source, [degraded for degraded, _ in clip] * 3, options=options, timestamps_ms=range(0, 2880, 40))
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    result = cli("restore", source, tmp_path / "b.mkv")
    assert result.returncode == 1 and "cut short" in result.stderr
    assert 30 <= len(read_video_contents(tmp_path / "b.mkv")[0]) < 72


def test_invalid_video_error_names_file(cli, tmp_path):
    (tmp_path / "a.mp4").write_text("not a video")
    result = cli("restore", tmp_path / "a.mp4", tmp_path / "b.mp4")
    assert result.returncode == 1 and "a.mp4: cannot be opened" in result.stderr and not (tmp_path / "b.mp4").exists()


@pytest.mark.parametrize(("name", "count"), [("seabed.gif", 119), ("benthic.mp4", 12)])
def test_real_videos(cli, tmp_path, data_directory, name, count):
    assert cli("restore", data_directory / "video" / name, tmp_path / "b.mp4").returncode == 0
    assert len(read_video_contents(tmp_path / "b.mp4")[0]) == count


def test_restarted_timestamps_are_made_continuous(cli, tmp_path, clip):
    write_test_video(tmp_path / "a.ts", [degraded for degraded, _ in clip], timestamps_ms=range(0, 800, 40))
    (tmp_path / "a.ts").write_bytes((tmp_path / "a.ts").read_bytes() * 2)
    cli("restore", tmp_path / "a.ts", tmp_path / "b.mkv")
    steps = np.diff(read_video_contents(tmp_path / "b.mkv")[1])
    assert len(steps) == 39 and steps.min() > 25 and steps.max() < 130


def test_non_utf8_title_is_preserved(cli, tmp_path, clip):
    write_test_video(tmp_path / "a.mkv", [degraded for degraded, _ in clip], tags={"title": "Recif"})
    (tmp_path / "a.mkv").write_bytes((tmp_path / "a.mkv").read_bytes().replace(b"Recif", b"R\xe9cif"))
    assert cli("restore", tmp_path / "a.mkv", tmp_path / "b.mp4").returncode == 0
    assert b"R\xe9cif" in (tmp_path / "b.mp4").read_bytes()


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_mirrored_video_keeps_display_orientation(cli, tmp_path, underwater_frame, degrees, suffix):
    underwater_frame = cv2.blur(underwater_frame, (9, 9))
    with av.open(str(tmp_path / "a.mp4"), "w") as output:
        video = output.add_stream("libx264", 30, {"crf": "8"}, width=320, height=180)
        video.set_display_rotation(degrees, hflip=True)
        output.mux([*video.encode(av.VideoFrame.from_ndarray(underwater_frame, "rgb24")), *video.encode(None)])
    assert cli("restore", tmp_path / "a.mp4", tmp_path / f"b{suffix}", "--strength", 0).returncode == 0
    assert (
        compute_mean_abs_error(
            read_video_contents(tmp_path / f"b{suffix}")[0][0], np.rot90(underwater_frame, degrees // 90)[:, ::-1]
        )
        < 3
    )


def test_interlaced_video_is_deinterlaced(cli, tmp_path):
    with av.open(str(tmp_path / "a.mts"), "w") as output:
        video = output.add_stream("libx264", 25, {"crf": "8", "x264-params": "tff=1"}, width=128, height=64)
        for index in range(6):
            fields = np.zeros((64, 128, 3), np.uint8)
            fields[::2, : 8 + 16 * index] = 200
            fields[1::2, : 16 + 16 * index] = 200
            output.mux(video.encode(av.VideoFrame.from_ndarray(fields, "rgb24")))
        output.mux(video.encode(None))
    assert cli("restore", tmp_path / "a.mts", tmp_path / "b.mp4", "--strength", 0).returncode == 0
    frames = list(av.open(str(tmp_path / "b.mp4")).decode(video=0))
    assert np.allclose(np.diff([frame.time for frame in frames]), [0.04] * 5)
    assert all(
        compute_mean_abs_error(grey[8:-8:2], grey[9:-8:2]) < 2
        for grey in (f.to_ndarray(format="gray") for f in frames[1:-1])
    )


def test_gif_palette_preserves_blue_gradient(cli, tmp_path):
    water = np.linspace((40, 110, 100), (40, 110, 200), 64)[None].repeat(48, 0).astype(np.uint8)
    with av.open(str(tmp_path / "a.mp4"), "w") as output:
        video = output.add_stream("libx264", 25, {"crf": "8"}, width=64, height=48)
        output.mux([*video.encode(av.VideoFrame.from_ndarray(water, "rgb24")), *video.encode(None)])
    assert cli("restore", tmp_path / "a.mp4", tmp_path / "b.gif", "--strength", 0).returncode == 0
    assert compute_mean_abs_error(read_video_contents(tmp_path / "b.gif")[0][0], water) < 2
