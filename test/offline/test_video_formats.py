"""HDR, 10 bits, sizes that change, and the tags and tracks that cameras write."""

import io
import struct
from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from helpers import message_builders
from helpers.common import compute_mean_abs_error
from helpers.heic_files import write_heic
from helpers.message_builders import PANNING_FRAMES
from helpers.video_files import read_video_contents, write_test_video

from phys_mamba_ros.io.image import hdr, image_io
from phys_mamba_ros.io.video.color_conversion import ColorConverter

TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
PQ = 16
HLG = 18


def encode_hdr(rgb, transfer):
    """16-bit codes for an SDR image whose white is at 203 nits, by BT.2100's forward formulas."""
    nits = 203 * (rgb / 255) ** 2.4 @ TO_BT2020.T
    if transfer == PQ:
        power = (nits / 10000) ** 0.1593017578125
        code = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-0.2 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        code = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return (code * 65535).round().astype(np.uint16)


@pytest.mark.parametrize(("transfer", "pixels"), [(PQ, "yuv420p10le"), (HLG, "yuv420p10le"), (HLG, "yuv420p")])
def test_hdr_output_matches_sdr_scene(cli, tmp_path, underwater_frame, transfer, pixels):
    underwater_frame = cv2.blur(underwater_frame, (5, 5)).clip(40, 220)
    with av.open(str(tmp_path / "hdr.mov"), "w") as output:
        tags = {"pix_fmt": pixels, "colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
        stream = output.add_stream("libx264", 30, {"crf": "4"}, width=320, height=180)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        frame = av.VideoFrame.from_ndarray(encode_hdr(underwater_frame, transfer), "rgb48le")
        frame.colorspace = 9
        frame = frame.reformat(format=pixels, dst_colorspace=9, src_color_range=2, dst_color_range=1)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    result = cli("restore", tmp_path / "hdr.mov", tmp_path / "b.mp4", "--strength", 0)
    assert result.returncode == 0 and "HDR is written as SDR" in result.stderr
    frame = next(av.open(str(tmp_path / "b.mp4")).decode(video=0))
    assert (frame.color_trc, frame.color_primaries, frame.colorspace) == (1, 1, 1)
    assert compute_mean_abs_error(read_video_contents(tmp_path / "b.mp4")[0][0], underwater_frame) < 3


def test_bt2020_that_is_not_hdr_keeps_its_matrix():
    codec_context = SimpleNamespace(pix_fmt="yuv420p10le", width=16, height=16, colorspace=9, color_range=1)
    frame = ColorConverter().from_rgb(np.full((16, 16, 3), (65535, 0, 0), np.uint16), codec_context)
    assert np.frombuffer(frame.planes[0], np.uint16)[0] == pytest.approx(64 + 876 * 0.2627, abs=1.5)


def test_an_hdr_heic_becomes_sdr(tmp_path):
    tags = {"transfer_characteristics": PQ, "color_primaries": 9, "matrix_coefficients": 9, "full_range_flag": 1}
    write_heic(tmp_path / "a.heic", encode_hdr(PANNING_FRAMES[0], PQ), **tags)
    assert compute_mean_abs_error(image_io.read_rgb(tmp_path / "a.heic"), PANNING_FRAMES[0]) < 2


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_highlights_are_compressed_without_clipping(transfer):
    greys = np.linspace(0, 0.75 if transfer == PQ else 1, 40)  # Up to about 1000 nits.
    sdr = hdr.to_sdr((greys * 65535).astype(np.uint16)[None, :, None].repeat(3, 2), transfer, 9)[0, :, 1].astype(int)
    assert sdr[0] == 0 and np.diff(sdr).min() > 0 and 64000 < sdr[-1] < 65535


@pytest.mark.parametrize(
    ("name", "codec", "profile"), [("b.mp4", "hevc", "Main 10"), ("b.ts", "hevc", "Main 10"), ("b.avi", "h264", "High")]
)
def test_10_bit_output_uses_compatible_profile(cli, tmp_path, name, codec, profile):
    write_test_video(tmp_path / "a.mkv", PANNING_FRAMES[:3], "yuv420p10le")
    assert cli("restore", tmp_path / "a.mkv", tmp_path / name, "--strength", 0).returncode == 0
    codec_context = av.open(str(tmp_path / name)).streams.video[0].codec_context
    assert (codec_context.name, codec_context.profile) == (codec, profile) and (
        name != "b.mp4" or codec_context.codec_tag == "hvc1"
    )
    assert compute_mean_abs_error(read_video_contents(tmp_path / name)[0][0], PANNING_FRAMES[0]) < 3


def write_lossless(path, rgb, pixels):
    with av.open(str(path), "w") as output:
        stream = output.add_stream("ffv1", 10, height=rgb.shape[0], width=rgb.shape[1], pix_fmt=pixels)
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(rgb.copy(), "rgb24")), *stream.encode(None)])


@pytest.mark.parametrize(
    ("pixels", "name", "profile", "size"),
    [
        ("yuv444p", "b.mp4", "High", (64, 96)),
        ("yuv444p10le", "b.mp4", "Main 10", (64, 96)),
        ("yuv444p", "b.webm", "Profile 0", (63, 95)),
        ("yuv444p10le", "b.webm", "Profile 0", (63, 95)),
    ],
)
def test_odd_size_output_uses_compatible_profile(cli, tmp_path, pixels, name, profile, size):
    odd = PANNING_FRAMES[0][:63, :95]
    write_lossless(tmp_path / "a.mkv", odd, pixels)
    assert cli("restore", tmp_path / "a.mkv", tmp_path / name, "--strength", 0).returncode == 0
    (rgb,) = read_video_contents(tmp_path / name)[0]
    assert av.open(str(tmp_path / name)).streams.video[0].codec_context.profile == profile
    assert (
        rgb.shape[:2] == size
        and compute_mean_abs_error(rgb[:63, :95], odd) < 3
        and compute_mean_abs_error(rgb[-1, :95], odd[-1]) < 4
    )


def test_avi_output_keeps_audio_sync_with_nonzero_start_time(cli, tmp_path):
    late = {"output_ts_offset": "5"}
    write_test_video(
        tmp_path / "a.ts", PANNING_FRAMES, options=late, timestamps_ms=range(0, 600, 100), audio_codec="ac3"
    )
    assert cli("restore", tmp_path / "a.ts", tmp_path / "b.avi").returncode == 0
    frames, milliseconds, audio_packets, *_ = read_video_contents(tmp_path / "b.avi")
    assert len(frames) == 6 and milliseconds[-1] < 700 and len(audio_packets) >= 18
    with av.open(str(tmp_path / "b.avi")) as video:
        assert video.duration < av.time_base


def test_resolution_increase_keeps_detail(cli, tmp_path):
    stripes = np.zeros((128, 192, 3), np.uint8)
    stripes[:, ::2] = 200
    parts = [cv2.resize(PANNING_FRAMES[0], (48, 32))] * 2, [stripes] * 2, PANNING_FRAMES[:2]
    (tmp_path / "a.h264").write_bytes(
        b"".join(data for frames in parts for _, data in message_builders.encode_access_units(frames))
    )
    assert cli("restore", tmp_path / "a.h264", tmp_path / "b.mp4", "--strength", 0).returncode == 0
    frames = read_video_contents(tmp_path / "b.mp4")[0]
    assert (
        len(frames) == 6
        and compute_mean_abs_error(frames[2], stripes) < 5
        and compute_mean_abs_error(frames[4], cv2.resize(PANNING_FRAMES[0], (192, 128))) < 4
    )


PHONE_TAGS = {
    "com.apple.quicktime.location.ISO6709": "-16.5000+145.2500+000.000/",
    "com.apple.quicktime.creationdate": "2024-05-06T07:08:09+1000",
    "creation_time": "2024-05-05T21:08:09.000000Z",
    "title": "North wall",
}
CAMERA_TAGS = {"location": "-16.5000+145.2500/", "creation_time": PHONE_TAGS["creation_time"]}


@pytest.mark.parametrize("suffix", [".mov", ".mp4", ".mkv"])
@pytest.mark.parametrize("tags", [PHONE_TAGS, CAMERA_TAGS])
def test_location_and_creation_time_are_kept(cli, tmp_path, suffix, tags):
    write_test_video(
        tmp_path / "a.mov",
        PANNING_FRAMES[:2],
        tags=tags,
        options={"movflags": "use_metadata_tags"} if tags is PHONE_TAGS else {},
    )
    assert cli("restore", tmp_path / "a.mov", tmp_path / f"b{suffix}").returncode == 0
    after = {key.lower(): value for key, value in av.open(str(tmp_path / f"b{suffix}")).metadata.items()}
    assert {key: after.get(key.lower()) for key in tags} == tags


def write_with_track(path, add_track, payloads, options=None, tags=()):
    with av.open(str(path), "w", container_options=options or {}) as output:
        video = output.add_stream("libx264", 10, width=96, height=64)
        track = add_track(output)
        video.metadata.update(tags)
        for index, payload in enumerate(payloads):
            packet = av.Packet(payload)
            packet.stream = track
            packet.time_base = Fraction(1, 10)
            packet.pts = index
            packet.dts = index
            packet.duration = 1
            output.mux([*video.encode(av.VideoFrame.from_ndarray(PANNING_FRAMES[index].copy(), "rgb24")), packet])
        output.mux(video.encode(None))


def read_tracks(path):
    with av.open(str(path)) as video:
        data = b"".join(bytes(packet) for packet in video.demux() if packet.stream.index == 1)
        return [(stream.type, stream.name) for stream in list(video.streams)[1:]], data


def test_pgs_subtitles_are_copied(cli, tmp_path):
    end = b"\x80\0\0"
    screen = b"\x16" + struct.pack(">3HBH4B", 11, 96, 64, 16, 0, 128, 0, 0, 0)
    template = av.open(io.BytesIO(b"PG" + bytes(8) + screen + b"PG" + bytes(8) + end), format="sup").streams[0]
    add_track = lambda output: output.add_stream_from_template(template)  # noqa: E731
    write_with_track(tmp_path / "a.mts", add_track, [screen + end] * 3, {"mpegts_m2ts_mode": "1"})
    assert cli("restore", tmp_path / "a.mts", tmp_path / "b.mts").returncode == 0
    assert (
        read_tracks(tmp_path / "b.mts")
        == read_tracks(tmp_path / "a.mts")
        == ([("subtitle", "pgssub")], (screen + end) * 3)
    )
    assert "cannot hold its subtitle" in cli("restore", tmp_path / "a.mts", tmp_path / "b.avi").stderr


@pytest.mark.parametrize(("codec", "source", "target"), [("bin_data", "a.mp4", "b.mov"), ("klv", "a.ts", "b.ts")])
def test_telemetry_is_kept_where_the_container_can_hold_it(cli, tmp_path, codec, source, target):
    def add_track(output):
        track = output.add_data_stream(codec)
        track.time_base = Fraction(1, 1000)
        return track

    payloads = [b"\x06\x0e\x2b\x34DEVC" + bytes([index] * 16) for index in range(4)]
    write_with_track(tmp_path / source, add_track, payloads, tags={"timecode": "01:02:03:04"})
    result = cli("restore", tmp_path / source, tmp_path / target)
    assert result.returncode == 0 and "warning" not in result.stderr
    assert read_tracks(tmp_path / target) == read_tracks(tmp_path / source) and read_tracks(tmp_path / target)[
        1
    ] == b"".join(payloads)
    result = cli("restore", tmp_path / source, tmp_path / "c.mkv")
    assert result.returncode == 0 and "its data stream 1 is not copied" in result.stderr


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_chapters_are_kept(cli, tmp_path, suffix):
    chapters = [
        {
            "id": n + 1,
            "start": 300 * n,
            "end": 300 * n + 300,
            "time_base": Fraction(1, 1000),
            "metadata": {"title": title},
        }
        for n, title in enumerate(["Descent", "Wreck"])
    ]
    write_test_video(tmp_path / f"a{suffix}", PANNING_FRAMES, chapters=chapters)
    result = cli("restore", tmp_path / f"a{suffix}", tmp_path / f"b{suffix}")
    before, after = (av.open(str(tmp_path / f"{name}{suffix}")) for name in "ab")
    assert "warning" not in result.stderr and len(after.streams) == len(before.streams)
    assert [(c["metadata"]["title"], float(c["start"] * c["time_base"])) for c in after.chapters()] == [
        ("Descent", 0),
        ("Wreck", 0.3),
    ]
