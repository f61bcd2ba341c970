"""Video packets whose label states a pixel format, as ffmpeg_image_transport's does."""

import av
import numpy as np
import pytest
from helpers import mcap_files, message_builders
from helpers.common import compute_mean_abs_error

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.ros_messages import image_messages, video_packets
from phys_mamba_ros.io.ros_messages.packet_labels import PixelLayout, build_label, parse_pixel_layout

SCENE = message_builders.SCENE_IMAGE[:, :90]  # The decoder pads rows of this width.
PIXELS = message_builders.make_pixels_by_encoding(SCENE)


def create_messages(encoding, label, encoder="libx264", **options):
    units = message_builders.encode_access_units([PIXELS[encoding]] * 4, encoder, **options)
    return [
        message_builders.make_video_message(video_packets.FFMPEG_MSGTYPE, data, label, index) for index, data in units
    ]


def decode_images(payloads):
    decoder = video_packets.PacketDecoder()
    frames = [frame for payload in payloads for frame in decoder.decode_message(payload, video_packets.FFMPEG_MSGTYPE)]
    return [frame.to_image() for frame in frames + decoder.flush_frames()]


def assert_matches_raw_image(images, encoding):
    expected = image_messages.decode_image(
        message_builders.make_raw_image(PIXELS[encoding], encoding), image_messages.IMAGE_MSGTYPE
    )
    assert len(images) == 4
    assert all(image.mono == expected.mono and compute_mean_abs_error(image.rgb, expected.rgb) < 3 for image in images)


@pytest.mark.parametrize(("encoder", "prefix"), [("libx264", "h264;yuv420p"), ("libx265", "hevc;nv12")])
@pytest.mark.parametrize("encoding", ["mono8", "bayer_rggb8", "bayer_bggr8", "bayer_gbrg8", "bayer_grbg8"])
def test_single_channel_packets_match_the_raw_image(encoding, encoder, prefix):
    payloads = create_messages(encoding, f"{prefix};{encoding};{encoding}", encoder)
    assert_matches_raw_image(decode_images(payloads), encoding)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("libx264", PixelLayout()),
        ("h264;yuv420p;bgr8;bayer_rggb8", PixelLayout()),
        ("h264;yuv444p;bayer_rggb8;bayer_rggb8", PixelLayout()),
        ("h264;yuv420p;bgr8;mono8", PixelLayout(None, True)),
        ("h264;yuv444p;mono8;mono8", PixelLayout(None, True)),
        ("hevc;gray;mono8;mono8", PixelLayout("mono8")),
        ("h264;nv12;mono8;bayer_grbg8", PixelLayout("bayer_grbg8")),
    ],
)
def test_parse_pixel_layout(label, expected):
    assert parse_pixel_layout(label) == expected


def test_label_change_does_not_affect_buffered_frames():
    bayer_payloads = create_messages("bayer_rggb8", "h264;yuv420p;bayer_rggb8;bayer_rggb8", bf="2")
    images = decode_images(bayer_payloads + create_messages("rgb8", "h264;yuv420p;rgb8;rgb8"))
    assert_matches_raw_image(images[:4], "bayer_rggb8")
    assert_matches_raw_image(images[4:], "rgb8")


def test_16_bit_samples_in_an_8_bit_luma_plane_are_rejected():
    with pytest.raises(PhysMambaError, match="'mono16' samples in the Y plane of yuv420p"):
        decode_images(create_messages("mono8", "h264;yuv420p;mono16;mono16"))


@pytest.mark.parametrize(
    ("source_label", "codec", "is_ffmpeg_packet", "expected"),
    [
        ("h264_nvenc", "h264", True, "h264_nvenc"),
        ("libx264", "hevc", True, "hevc"),
        ("jpeg", "hevc", False, "h265"),
        ("vp9", "h264", False, "h264"),
        ("av1;nv12;bgr8;bayer_rggb8", "h264", True, "h264;yuv420p;rgb8;rgb8"),
    ],
)
def test_build_label(source_label, codec, is_ffmpeg_packet, expected):
    assert build_label(source_label, codec, "yuv420p", False, is_ffmpeg_packet) == expected


@pytest.mark.parametrize(("encoding", "output_encoding"), [("bayer_rggb8", "rgb8"), ("mono8", "mono8")])
@pytest.mark.parametrize(("encoder", "codec"), [("libx264", "h264"), ("libx265", "hevc")])
def test_restored_bag_has_matching_label(cli, tmp_path, encoding, output_encoding, encoder, codec):
    payloads = create_messages(encoding, f"{codec};nv12;{encoding};{encoding}", encoder)
    source = mcap_files.write_mcap(
        tmp_path / "in.mcap", {"/cam": mcap_files.McapTopic((video_packets.FFMPEG_MSGTYPE, "", b""), "cdr", payloads)}
    )
    assert cli("restore", source, tmp_path / "out.mcap", "--replace", "--strength", 0).returncode == 0
    restored = mcap_files.read_mcap(tmp_path / "out.mcap")["/cam"].payloads
    assert_matches_raw_image(decode_images(restored), output_encoding)
    packet = video_packets.parse_packet(restored[0], video_packets.FFMPEG_MSGTYPE)
    assert packet.format == f"{codec};yuv420p;{output_encoding};{output_encoding}"
    if encoding == "mono8":  # A viewer that ignores the label must also show grey.
        (frame,) = av.CodecContext.create(codec, "r").decode(av.Packet(packet.data))
        assert compute_mean_abs_error(frame.to_ndarray(format="rgb24"), np.dstack([PIXELS["mono8"]] * 3)) < 3
