"""Pixel aspect ratio, timecode, capture times, spherical metadata, range tags and additional video streams."""

from fractions import Fraction

import av
import pytest
from helpers.message_builders import PANNING_FRAMES
from PIL import Image

from phys_mamba_ros.io.sources import open_source
from phys_mamba_ros.io.video.spherical import SphericalMetadata, read_spherical_metadata
from phys_mamba_ros.io.video.timecode import advance_timecode


def write_video(path, tags=(), stream_tags=(), rotation=0, stream_count=1, codec="libx264", **codec_fields):
    """Write one second of 96x64 frames at 5 fps."""
    with av.open(str(path), "w") as output:
        output.metadata.update(tags)
        streams = [output.add_stream(codec, 5, width=96, height=64) for _ in range(stream_count)]
        for stream in streams:
            stream.metadata.update(stream_tags)
            stream.set_display_rotation(rotation)
            for name, value in codec_fields.items():
                setattr(stream.codec_context, name, value)
        for stream in streams:
            for rgb in PANNING_FRAMES[:5]:
                output.mux(stream.encode(av.VideoFrame.from_ndarray(rgb.copy(), "rgb24")))
            output.mux(stream.encode(None))
    return path


def decode_first_frame(path):
    with av.open(str(path)) as container:
        return next(container.decode(video=0))


@pytest.mark.parametrize(
    ("pixel_aspect_ratio", "rotation", "expected_size"),
    [(Fraction(4, 3), 0, (128, 64)), (Fraction(8, 9), 0, (96, 72)), (Fraction(4, 3), 90, (64, 128))],
)
def test_anamorphic_video_keeps_display_aspect_ratio(cli, tmp_path, pixel_aspect_ratio, rotation, expected_size):
    source = write_video(tmp_path / "a.mp4", rotation=rotation, sample_aspect_ratio=pixel_aspect_ratio)
    assert cli("restore", source, tmp_path / "stills", "--every", 9).returncode == 0
    assert Image.open(tmp_path / "stills/a_00000.000s.jpg").size == expected_size
    for name in ("b.mp4", "b.mkv", "b.ts", "b.webm"):
        assert cli("restore", source, tmp_path / name).returncode == 0
        with open_source(tmp_path / name) as restored:
            frame, image = next(restored.iter_images())
        assert frame.pixel_aspect_ratio * image.rgb.shape[1] / image.rgb.shape[0] == Fraction(*expected_size), name


@pytest.mark.parametrize(
    ("timecode", "frame_count", "frame_rate", "expected"),
    [
        ("10:00:59:00", 30, 25, "10:01:00:05"),
        ("23:59:59:24", 2, 25, "00:00:00:01"),
        ("00:00:59:23", 1, 24000 / 1001, "00:01:00:00"),
        ("00:00:59;29", 1, 30000 / 1001, "00:01:00;02"),
        ("00:01:00;02", 1, 30000 / 1001, "00:01:00;03"),
        ("00:09:59;29", 1, 30000 / 1001, "00:10:00;00"),
        ("00:00:00;00", 107892, 30000 / 1001, "01:00:00;00"),
        ("00:01:59;59", 1, 60000 / 1001, "00:02:00;04"),
        ("noon", 1, 25, None),
    ],
)
def test_advance_timecode(timecode, frame_count, frame_rate, expected):
    assert advance_timecode(timecode, frame_count / frame_rate, frame_rate) == expected


@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
def test_timecode_advances_with_start(cli, tmp_path, suffix):
    source = write_video(tmp_path / "a.mov", stream_tags={"timecode": "10:00:59:04"})
    assert cli("restore", source, tmp_path / f"b{suffix}", "--start", 0.3).returncode == 0
    with av.open(str(tmp_path / f"b{suffix}")) as container:
        tags = {key.lower(): value for key, value in container.streams.video[0].metadata.items()}
    assert [int(field) for field in tags["timecode"].split(":")] == [10, 1, 0, 1]


@pytest.mark.parametrize(
    ("chapters", "expected_time", "expects_warning"),
    [
        ([("GX010042", 0, None), ("GX020042", 0, None), ("GX030042", 0, None)], "10:00:02", False),
        ([("GOPR0042", 0, None), ("GP010042", 0, None)], "10:00:01", False),
        ([("GH010042", 0, None), ("GH020042", 7, None)], "10:00:07", False),
        ([("GH010042", 0, "20:00:00:00"), ("GH030042", 0, "20:17:00:00")], "10:17:00", False),
        ([("GH020042", 0, "10:08:30:00")], "10:08:30", False),
        ([("renamed", 0, "10:08:30:00")], "10:08:30", False),
        ([("GH010042", 0, "10:00:20:00")], "10:00:00", False),
        ([("GH010041", 0, None), ("GH020042", 0, "20:08:30:00")], "10:00:00", True),
    ],
)
def test_gopro_chapter_start_time(tmp_path, caplog, chapters, expected_time, expects_warning):
    for name, creation_second, timecode in chapters:
        stream_tags = {"handler_name": "GoPro AVC"} | ({"timecode": timecode} if timecode else {})
        path = write_video(
            tmp_path / f"{name}.MP4", {"creation_time": f"2026-06-01T10:00:0{creation_second}Z"}, stream_tags
        )
    with open_source(path) as source:
        assert f"{next(source.iter_frames()).capture_time:%T}" == expected_time
    assert ("first chapter" in caplog.text) == expects_warning


def test_unset_camera_clock_gives_no_capture_time(tmp_path):
    with open_source(write_video(tmp_path / "a.mkv", {"creation_time": "1970-01-01T00:00:09Z"})) as source:
        assert next(source.iter_frames()).capture_time is None


@pytest.mark.parametrize(
    "spherical",
    [
        SphericalMetadata(0, (90 << 16, -10 << 16, 1 << 15), (0, 0, 0, 0), 0, "top_bottom"),
        SphericalMetadata(1, (0, 0, 0), (0, 0, 0, 0), 3, None),
        SphericalMetadata(2, (0, 0, 0), (1 << 20, 1 << 21, 1 << 30, 1 << 29), 0, "left_right"),
    ],
    ids=["equirectangular", "cubemap", "tile"],
)
def test_spherical_metadata_survives_each_container(cli, tmp_path, spherical):
    source = write_video(tmp_path / "a.mp4", {"title": "Reef"})
    spherical.write_quicktime(source, "avc1")
    assert read_spherical_metadata(decode_first_frame(source)) == spherical
    for name in ("b.mkv", "c.webm", "d.mov", "e.mp4"):
        assert cli("restore", source, tmp_path / name).returncode == 0
        source = tmp_path / name
        assert read_spherical_metadata(decode_first_frame(source)) == spherical, name
        assert b"____" not in source.read_bytes()
    for name, options in (("f.avi", []), ("g.mp4", ["--side-by-side"])):
        assert "not marked as a 360-degree video" in cli("restore", source, tmp_path / name, *options).stderr
        assert read_spherical_metadata(decode_first_frame(tmp_path / name)) is None


@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_color_range_tag_is_kept_without_other_color_tags(cli, tmp_path, color_range, pixel_format):
    source = write_video(tmp_path / "a.mkv", codec="ffv1", color_range=color_range, pix_fmt=pixel_format)
    assert decode_first_frame(source).color_range == color_range
    for name in ("b.mp4", "b.mkv", "b.ts", "b.webm"):
        assert cli("restore", source, tmp_path / name).returncode == 0
        assert decode_first_frame(tmp_path / name).color_range == color_range, name


@pytest.mark.parametrize("output_name", ["b.mp4", "stills"])
def test_second_video_stream_is_named_once(cli, tmp_path, output_name):
    result = cli("restore", write_video(tmp_path / "a.mp4", stream_count=2), tmp_path / output_name)
    assert result.returncode == 0 and result.stderr.count("stream 1") == 1
