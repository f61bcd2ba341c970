import re

import numpy as np
import pytest
from helpers import message_builders
from helpers.common import compute_mean_abs_error
from helpers.message_builders import PANNING_FRAMES, SCENE_IMAGE

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.ros_messages import video_packets
from phys_mamba_ros.io.ros_messages.image_messages import (
    COMPRESSED_IMAGE_MSGTYPE,
    IMAGE_MSGTYPE,
    FrameHeader,
    ImageFrame,
)


def decode_packets(units, msgtype=COMPRESSED_IMAGE_MSGTYPE, label="h264"):
    """Return a (stamp in seconds, RGB) tuple for each frame."""
    decoder = video_packets.PacketDecoder()
    frames = []
    for stamp, data in units:
        message = message_builders.make_video_message(msgtype, data, label, stamp)
        assert video_packets.is_video_packet(message, msgtype)
        frames += decoder.decode_message(message, msgtype)
    return [(round(frame.header.stamp_s), frame.to_image().rgb) for frame in frames + decoder.flush_frames()]


def assert_frames(decoded_frames, expected):
    assert [stamp for stamp, _ in decoded_frames] == list(expected)
    assert all(compute_mean_abs_error(rgb, PANNING_FRAMES[stamp]) < 3 for stamp, rgb in decoded_frames)


@pytest.mark.parametrize("msgtype", [COMPRESSED_IMAGE_MSGTYPE, *video_packets.PACKET_MSGTYPES])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_codec_is_detected_regardless_of_label(msgtype, codec):
    assert_frames(
        decode_packets(
            message_builders.encode_access_units(PANNING_FRAMES, codec),
            msgtype,
            "jpeg" if msgtype == COMPRESSED_IMAGE_MSGTYPE else "libx264",
        ),
        range(14),
    )


def test_decode_vp9_and_motion_jpeg():
    assert_frames(
        decode_packets(
            message_builders.encode_access_units(PANNING_FRAMES, "libvpx-vp9"), video_packets.FOXGLOVE_MSGTYPE, "vp9"
        ),
        range(14),
    )
    assert_frames(
        decode_packets(
            enumerate(map(message_builders.encode_image_file, PANNING_FRAMES)), video_packets.DEPTHAI_MSGTYPE, "libx264"
        ),
        range(14),
    )


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("headers_first", [False, True])
def test_decoding_starts_at_next_keyframe(codec, headers_first):
    units = message_builders.encode_access_units(PANNING_FRAMES, codec)
    headers = units[0][1][: re.search(rb"\0\0\x01(\x65|\x28\x01)", units[0][1]).start()]
    assert_frames(decode_packets(([(0, headers)] if headers_first else []) + units[2:]), range(6, 14))


def test_decode_one_nal_unit_per_message():
    access_units = message_builders.encode_access_units(PANNING_FRAMES, tune="zerolatency", threads="1")
    units = [(stamp, b"\0\0\1" + unit) for stamp, data in access_units for unit in data.split(b"\0\0\1")[1:]]
    assert len(units) > 18
    assert_frames(decode_packets(units), range(14))


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("stamp_order", ["as captured", "as sent"])
def test_reordered_frames_get_display_order_stamps(codec, stamp_order):
    units = message_builders.encode_access_units(PANNING_FRAMES, codec, bf="2")
    assert [stamp for stamp, _ in units] != list(range(14))
    assert_frames(
        decode_packets(units if stamp_order == "as captured" else enumerate(data for _, data in units)), range(14)
    )


def test_decode_handles_codec_change():
    assert_frames(
        decode_packets(
            message_builders.encode_access_units(PANNING_FRAMES)[:6]
            + message_builders.encode_access_units(PANNING_FRAMES, "libx265")[6:]
        ),
        range(14),
    )


def test_corrupt_packet_raises_and_next_keyframe_decodes():
    decoder = video_packets.PacketDecoder()
    units = message_builders.encode_access_units(PANNING_FRAMES)
    assert (
        len(
            decoder.decode_message(
                message_builders.make_video_message(COMPRESSED_IMAGE_MSGTYPE, units[0][1]), COMPRESSED_IMAGE_MSGTYPE
            )
        )
        == 1
    )
    for damaged in (b"\0\0\1\x41" + bytes(9), b"nothing"):
        with pytest.raises(PhysMambaError, match="h264 packet is damaged"):
            decoder.decode_message(
                message_builders.make_video_message(COMPRESSED_IMAGE_MSGTYPE, damaged), COMPRESSED_IMAGE_MSGTYPE
            )
    (frame,) = decoder.decode_message(
        message_builders.make_video_message(COMPRESSED_IMAGE_MSGTYPE, units[6][1], stamp=6),
        COMPRESSED_IMAGE_MSGTYPE,
        "tag",
    )
    assert (frame.header.stamp_s, frame.tag) == (6, "tag")
    assert compute_mean_abs_error(frame.to_image().rgb, PANNING_FRAMES[6]) < 3


def test_still_images_are_not_video_packets():
    assert not video_packets.is_video_packet(message_builders.make_raw_image(SCENE_IMAGE), IMAGE_MSGTYPE)
    for message in (
        message_builders.make_compressed_image(message_builders.encode_image_file(SCENE_IMAGE), "h264"),
        message_builders.make_zstd_image(np.zeros((9, 9), np.uint8), "mono8"),
    ):
        assert not video_packets.is_video_packet(message, COMPRESSED_IMAGE_MSGTYPE)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_encoded_stream_supports_late_join_and_size_change(codec):
    encoder = video_packets.PacketEncoder()
    frames = [PANNING_FRAMES[0]] * 32 + [SCENE_IMAGE]
    units = [encoder.encode_frame(ImageFrame(FrameHeader(0, ""), rgb, False, codec)).data for rgb in frames]
    decoded_frames = decode_packets(list(enumerate(units))[1:])
    assert [stamp for stamp, _ in decoded_frames] == [30, 31, 32]
    assert all(compute_mean_abs_error(rgb, frames[i]) < 3 for i, rgb in decoded_frames)
