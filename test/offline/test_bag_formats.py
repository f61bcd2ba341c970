"""Bags as vehicles and other tools write them. At strength 0 a restored frame equals its input."""

import json
import os

import av
import cv2
import numpy as np
import pytest
from helpers import mcap_files, message_builders
from helpers.bag_files import generate_dive_messages, read_messages_by_topic, write_bag, write_single_file_bag
from helpers.common import compute_mean_abs_error
from helpers.mcap_files import (
    FRAME_PERIOD_NS,
    START_TIME_NS,
    FoxgloveCodec,
    McapTopic,
    make_camera_topic,
    make_ros2_topic,
)
from helpers.message_builders import PANNING_FRAMES
from mcap.reader import make_reader
from rosbags.convert.converter import LATCH
from rosbags.rosbag2.metadata import dump_qos_v8
from rosbags.typesys import Stores, get_typestore
from ruamel.yaml import YAML

from phys_mamba_ros.io import sources
from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.ros_messages import image_messages, video_packets
from phys_mamba_ros.io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, COMPRESSED_IMAGE_MSGTYPE, IMAGE_MSGTYPE

JSON_TOPIC = McapTopic(("Depth", "jsonschema", b'{"type": "object"}'), "json", [b'{"metres": 3}'] * 3, {"unit": "m"})


def make_video_topic(msgtype, units, label="h264"):
    """Return a topic without a definition, as in a bag from before Iron."""
    return McapTopic(
        (msgtype, "", b""),
        "cdr",
        [message_builders.make_video_message(msgtype, data, label, stamp) for stamp, data in units],
    )


def decode_video(data, codec="h264"):
    decoder = av.CodecContext.create(codec, "r")
    return [frame.to_ndarray(format="rgb24") for unit in data for frame in decoder.decode(av.Packet(unit))]


def assert_frames_close(images, frames):
    assert len(images) == len(frames)
    assert max(map(compute_mean_abs_error, images, frames)) < 4


@pytest.fixture
def restore(cli, tmp_path):
    """A function that writes and restores topics, and returns the log and the output's topics."""

    def run_restore(topics, *options, status=0, **writer_options):
        source = mcap_files.write_mcap(tmp_path / "in.mcap", topics, **writer_options)
        result = cli("restore", source, tmp_path / "out.mcap", "--strength", 0, "--force", *options)
        assert result.returncode == status, result.stderr
        return result.stderr, mcap_files.read_mcap(tmp_path / "out.mcap")

    return run_restore


@pytest.mark.parametrize(
    ("msgtype", "codec"),
    [
        (COMPRESSED_IMAGE_MSGTYPE, "h264"),
        (video_packets.FFMPEG_MSGTYPE, "hevc"),
        (video_packets.DEPTHAI_MSGTYPE, "h264"),
    ],
)
def test_reordered_video_starting_between_keyframes_is_restored_as_video(restore, msgtype, codec):
    topic = make_video_topic(
        msgtype,
        message_builders.encode_access_units(PANNING_FRAMES, {"h264": "libx264", "hevc": "libx265"}[codec], bf="2")[2:],
        codec,
    )
    log, output_topics = restore({"/cam/image/ffmpeg": topic})
    assert "warning" not in log
    assert output_topics["/cam/image/ffmpeg"].payloads == topic.payloads
    restored = [
        video_packets.parse_packet(data, msgtype) for data in output_topics["/cam/restored/image/ffmpeg"].payloads
    ]
    assert [(packet.header.stamp_s, packet.format) for packet in restored] == [(i, codec) for i in range(6, 14)]
    assert_frames_close(decode_video([packet.data for packet in restored], codec), PANNING_FRAMES[6:])


@pytest.mark.parametrize(("codec", "encoder"), [("h264", "libx264"), ("hevc", "libx265")])
def test_frames_after_a_missing_packet_are_omitted_and_reported(restore, codec, encoder):
    units = message_builders.encode_access_units(PANNING_FRAMES[:9], encoder)
    topic = make_video_topic(COMPRESSED_IMAGE_MSGTYPE, units[:2] + units[3:], codec)
    log, output_topics = restore({"/cam": topic}, status=1)
    assert "missing or damaged video packet" in log
    assert output_topics["/cam"].payloads == topic.payloads
    restored = [
        video_packets.parse_packet(d, COMPRESSED_IMAGE_MSGTYPE) for d in output_topics["/restored/cam"].payloads
    ]
    assert [packet.header.stamp_s for packet in restored] == [0, 1, 6, 7, 8]


def test_replace_restores_video_like_individual_frames(cli, tmp_path, clip, restorer):
    units = message_builders.encode_access_units([degraded for degraded, _ in clip[:4]])
    mcap_files.write_mcap(tmp_path / "in.mcap", {"/cam": make_video_topic(video_packets.FFMPEG_MSGTYPE, units)})
    assert cli("restore", tmp_path / "in.mcap", tmp_path / "out.mcap", "--replace", "--smoothing", 0).returncode == 0
    with (
        sources.open_source(tmp_path / "in.mcap") as raw_source,
        sources.open_source(tmp_path / "out.mcap") as restored_source,
    ):
        pairs = list(zip(raw_source.iter_images(), restored_source.iter_images(), strict=True))
    assert len(pairs) == 4
    assert all(
        np.abs((new.rgb - restorer.restore(old.rgb).astype(int)).mean((0, 1))).max() < 2 for (_, old), (_, new) in pairs
    )


def test_video_without_keyframe_logs_one_error(restore):
    log, output_topics = restore(
        {"/cam": make_video_topic(COMPRESSED_IMAGE_MSGTYPE, message_builders.encode_access_units(PANNING_FRAMES)[1:5])},
        status=1,
    )
    assert log.count("/cam") == 1
    assert "no key frame" in log
    assert list(output_topics) == ["/cam"]


@pytest.mark.parametrize("encoding", ["cdr", "omgidl", "ros1", "protobuf", "json", "flatbuffer"])
def test_foxglove_images_keep_schema_and_encoding(restore, encoding):
    frames = PANNING_FRAMES[:3]
    schemas = {name: FoxgloveCodec(name, encoding) for name in mcap_files.FOXGLOVE_FIELDS}
    size = {"width": 96, "height": 64, "step": 288}
    contents = {
        "RawImage": [size | {"encoding": "bgr8", "data": rgb[..., ::-1].tobytes()} for rgb in frames],
        "CompressedImage": [
            {"format": "png", "data": message_builders.encode_image_file(rgb, ".png")} for rgb in frames
        ],
        "CompressedVideo": [
            {"format": "h264", "data": data} for _, data in message_builders.encode_access_units(frames)
        ],
    }
    stamps = [{"timestamp": (9, index), "frame_id": "bow"} for index in range(3)]
    topics = {name: schemas[name].make_topic(map(dict.__or__, contents[name], stamps)) for name in schemas}
    output_topics = restore(topics, profile="")[1]
    messages = {
        name: [schemas[name].deserialize_message(data) for data in output_topics[f"restored/{name}"].payloads]
        for name in schemas
    }
    data = {name: [message.pop("data") for message in messages[name]] for name in schemas}
    for name, other_fields in zip(
        schemas, (size | {"encoding": "rgb8"}, {"format": "png"}, {"format": "h264"}), strict=True
    ):
        assert output_topics[name][:3] == topics[name][:3]
        assert output_topics[f"restored/{name}"][:2] == topics[name][:2]
        assert messages[name] == [stamp | other_fields for stamp in stamps]
    assert data["RawImage"] == [rgb.tobytes() for rgb in frames]
    assert_frames_close(
        [cv2.imdecode(np.frombuffer(png, np.uint8), 1)[..., ::-1] for png in data["CompressedImage"]], frames
    )
    assert_frames_close(decode_video(data["CompressedVideo"]), frames)


def make_ros1_topics():
    noetic = get_typestore(Stores.ROS1_NOETIC)

    def convert_to_ros1(msgtype, payloads):
        schema = msgtype.replace("/msg", ""), "ros1msg", noetic.generate_msgdef(msgtype)[0].encode()
        return McapTopic(
            schema,
            "ros1",
            [b"\5" + image_messages.get_standard_typestore().cdr_to_ros1(d, msgtype)[1:] for d in payloads],
        )

    return {
        "/cam/image": convert_to_ros1(IMAGE_MSGTYPE, make_camera_topic().payloads),
        "/cam/camera_info": convert_to_ros1(CAMERA_INFO_MSGTYPE, [message_builders.make_camera_info()]),
    }


def test_ros1_messages_in_mcap_keep_ros1_encoding(restore, tmp_path):
    output_topics = restore(make_ros1_topics(), profile="ros1")[1]
    for name in ("image", "camera_info"):
        assert output_topics[f"/cam/restored/{name}"] == output_topics[f"/cam/{name}"]
        assert output_topics[f"/cam/{name}"][:3] == make_ros1_topics()[f"/cam/{name}"][:3]
    assert make_reader((tmp_path / "out.mcap").open("rb")).get_header().profile == "ros1"


@pytest.mark.parametrize("name", ["out", "out.db3", "out.bag"])
def test_ros1_messages_in_mcap_convert_to_other_storage(cli, tmp_path, name):
    source = mcap_files.write_mcap(tmp_path / "in.mcap", make_ros1_topics(), "ros1")
    assert cli("restore", source, tmp_path / name, "--strength", 0).returncode == 0
    expected = make_ros1_topics()["/cam/image"] if name == "out.bag" else make_camera_topic()
    assert [data for _, data, _ in read_messages_by_topic(tmp_path / name)["/cam/restored/image"]] == expected.payloads


def write_attachments(writer):
    writer.add_attachment(3, 4, "calibration.yaml", "text/yaml", b"fx: 400")
    writer.add_metadata("dive", {"site": "North wall"})


@pytest.mark.parametrize(
    "writer_options",
    [{"compression": name} for name in ("ZSTD", "LZ4", "NONE")] + [{"compression": "NONE", "use_chunking": False}],
)
def test_mcap_to_mcap_preserves_all_records(restore, tmp_path, writer_options):
    topics = {
        "/cam/image": make_camera_topic(),
        "/depth": JSON_TOPIC,
        "/packed": McapTopic(("a.B", "protobuf", b"\xff\x00\xfe"), "protobuf", [b"\x28\xb5\x2f\xfd not zstd"]),
        "/schemaless": McapTopic(None, "json", [b"1"]),
        "/silent": make_ros2_topic(
            CAMERA_INFO_MSGTYPE, [], metadata={"offered_qos_profiles": "- history: keep_last", "hash": "1"}
        ),
    }
    output_topics = restore(topics, profile="", write_attachments=write_attachments, **writer_options)[1]
    input_topics = mcap_files.read_mcap(tmp_path / "in.mcap")
    assert output_topics.pop("/cam/restored/image") == input_topics["/cam/image"]
    assert output_topics == input_topics

    def read_file_properties(name):
        reader = make_reader((tmp_path / name).open("rb"))
        compression = {chunk.compression for chunk in reader.get_summary().chunk_indexes} - {""}
        return reader.get_header().profile, compression, list(reader.iter_attachments()), list(reader.iter_metadata())

    assert read_file_properties("out.mcap") == read_file_properties("in.mcap")
    assert read_file_properties("out.mcap")[2]


def test_rosbag2_metadata_matches_output_and_qos_version(cli, tmp_path, clip):
    assert (
        cli("restore", write_bag(tmp_path / "in", generate_dive_messages(clip, 0, 1)), tmp_path / "out").returncode == 0
    )
    *_, last = make_reader((tmp_path / "out/out.mcap").open("rb")).iter_metadata()
    embedded, external = map(
        YAML(typ="safe").load, (last.metadata["serialized_metadata"], tmp_path / "out/metadata.yaml")
    )
    external = external["rosbag2_bagfile_information"]
    assert (embedded["version"], external["version"], embedded["message_count"], external["message_count"]) == (
        9,
        8,
        8,
        8,
    )


def test_mcap_only_records_are_written_to_sidecar(cli, tmp_path):
    source = mcap_files.write_mcap(
        tmp_path / "in.mcap",
        {"/cam/image": make_camera_topic(), "/depth": JSON_TOPIC},
        write_attachments=write_attachments,
    )
    result = cli("restore", source, tmp_path / "out.db3")
    assert result.returncode == 0
    assert all(name in result.stderr for name in ("/depth", "calibration.yaml", "'dive'"))
    assert list(read_messages_by_topic(tmp_path / "out.db3")) == ["/cam/image", "/cam/restored/image"]
    with BagReader(source) as input_bag, BagReader(tmp_path / "out.db3") as output_bag:
        assert list(output_bag.iter_attachments()) == list(input_bag.iter_attachments())


@pytest.mark.parametrize(
    ("storage_format", "name", "compression"),
    [("LZ4", "b.bag", "lz4"), ("BZ2", "b.bag", "bz2"), ("ROS1", "b.bag", ""), ("BZ2", "b.mcap", "zstd"),
     ("FILE", "b", "file"), ("MESSAGE", "b", "message"), ("FILE", "b.mcap", "zstd")],
)  # fmt: skip
def test_compression_is_preserved(cli, tmp_path, clip, storage_format, name, compression):
    small = [(degraded[:16, :16], None) for degraded, _ in clip]
    is_mode = storage_format in ("FILE", "MESSAGE")
    source = (
        write_bag(tmp_path / "a", generate_dive_messages(small), "SQLITE3", storage_format)
        if is_mode
        else write_single_file_bag(tmp_path, small, storage_format)
    )
    assert cli("restore", source, tmp_path / name).returncode == 0
    with BagReader(tmp_path / name) as bag:
        assert bag.format.compression == compression
        assert read_messages_by_topic(tmp_path / name)["/cam/restored/image_raw"]


def test_zstd_transport_and_tiff_keep_their_codec(restore):
    tiff = message_builders.make_compressed_image(
        message_builders.encode_image_file(PANNING_FRAMES[0], ".tiff"), "bgr8; tiff compressed "
    )
    topics = {
        "/cam/image/zstd": make_ros2_topic(
            COMPRESSED_IMAGE_MSGTYPE, [message_builders.make_zstd_image(PANNING_FRAMES[0])]
        ),
        "/cam/image/compressed": make_ros2_topic(COMPRESSED_IMAGE_MSGTYPE, [tiff]),
    }
    output_topics = restore(topics)[1]
    for name, codec in (("zstd", "zstd"), ("compressed", "tiff")):
        image = image_messages.decode_image(
            output_topics[f"/cam/restored/image/{name}"].payloads[0], COMPRESSED_IMAGE_MSGTYPE
        )
        assert image.codec == codec
        assert np.array_equal(image.rgb, PANNING_FRAMES[0])


def test_undecodable_topic_logs_one_line(restore):
    broken = make_ros2_topic(
        IMAGE_MSGTYPE, [message_builders.make_raw_image(PANNING_FRAMES[0], step=step) for step in range(1, 41)]
    )
    unsupported = make_ros2_topic(
        COMPRESSED_IMAGE_MSGTYPE, [message_builders.make_compressed_image(b"OggS", "theora")] * 40
    )
    log, output_topics = restore({"/good": make_camera_topic(), "/broken": broken, "/foreign": unsupported}, status=1)
    assert log.count("/broken") == log.count("/foreign") == 1
    assert "and 39 more" in log
    assert list(output_topics) == ["/good", "/broken", "/foreign", "/restored/good"]


def test_masks_are_logged_and_copied_unless_requested(restore):
    labels = np.zeros((3, 64, 96), np.uint8)
    labels[1:, 10:30, 20:50] = 1
    labels[2, 40:] = 7
    dark = np.random.default_rng(0).integers(0, 3, (3, 64, 96), np.uint8)
    masks = {
        "/net/output": make_camera_topic(labels, "mono8"),
        "/net/painted": make_camera_topic(np.stack([labels * 30, labels * 9, labels], -1)),
        "/cam/segmentation/image_raw": make_camera_topic(dark, "8UC1"),
        "/stereo/depth_colormap": make_camera_topic(),
        "/net/nothing_found_yet": make_camera_topic(labels[[0] * 40 + [1]], "mono8"),
        "/sim/SegmentationCamera/image_raw": make_camera_topic(labels, "mono8"),
    }
    cameras = {
        "/night": make_camera_topic(dark, "mono8"),
        "/capped": make_camera_topic(labels * 0, "mono8"),
        "/depth_camera/color": make_camera_topic(),
    }
    log, output_topics = restore(masks | cameras, "--replace", "--strength", 1)
    assert all(
        f"not restoring {name}:" in log and output_topics[name].payloads == masks[name].payloads for name in masks
    )
    assert all(f"{name} -> {name}" in log for name in cameras)
    assert "/net/restored/output" in restore(masks, "--topic", "/net/output")[1]


@pytest.mark.parametrize(("peaks", "scale"), [((0, 900, 4000), 16), ((900, 4000, 4200), 4), ((900, 4000, 40000), 1)])
def test_bit_depth_is_inferred_from_all_frames(restore, peaks, scale):
    frames = [(PANNING_FRAMES[0] / PANNING_FRAMES[0].max() * peak).astype(np.uint16) for peak in peaks]
    output_topics = restore({"/image_raw": make_camera_topic(frames, "rgb16")})[1]["/restored/image_raw"]
    assert all(
        compute_mean_abs_error(image_messages.decode_image(d, IMAGE_MSGTYPE).rgb, f / 257 * scale) < 0.5
        for d, f in zip(output_topics.payloads, frames, strict=True)
    )


def test_time_range_keeps_latched_messages_and_decodes_preroll(restore):
    latched = make_ros2_topic(
        CAMERA_INFO_MSGTYPE,
        [message_builders.make_camera_info(1), message_builders.make_camera_info(2)],
        metadata={"offered_qos_profiles": dump_qos_v8(LATCH)},
    )
    topics = {
        "/cam/image": make_video_topic(COMPRESSED_IMAGE_MSGTYPE, message_builders.encode_access_units(PANNING_FRAMES)),
        "/cam/camera_info": latched,
        "/other": make_camera_topic(PANNING_FRAMES),
    }
    output_topics = restore(topics, "--start", 0.8, "--end", "0:01.1")[1]
    for name in ("/cam/restored/image", "/other", "/restored/other"):
        assert [time for time, _, _ in output_topics[name].times] == [
            START_TIME_NS + index * FRAME_PERIOD_NS for index in (8, 9, 10)
        ]
    assert output_topics["/cam/restored/camera_info"].payloads == [message_builders.make_camera_info(2)]
    assert_frames_close(
        decode_video(
            video_packets.parse_packet(d, COMPRESSED_IMAGE_MSGTYPE).data
            for d in output_topics["/cam/restored/image"].payloads
        ),
        PANNING_FRAMES[8:11],
    )


def test_keyframe_long_before_time_range_is_found(restore):
    topic = make_video_topic(
        COMPRESSED_IMAGE_MSGTYPE, message_builders.encode_access_units(PANNING_FRAMES[:5])
    )._replace(times=[START_TIME_NS + 40 * n * 10**9 for n in range(5)])
    assert len(restore({"/cam": topic}, "--start", 150)[1]["/restored/cam"].payloads) == 1


def test_empty_time_range_writes_no_output(cli, tmp_path):
    source = mcap_files.write_mcap(tmp_path / "in.mcap", {"/cam": make_camera_topic()})
    for arguments in (["out.mcap"], ["out.mp4"], ["out", "--every", 1]):
        result = cli("restore", source, tmp_path / arguments[0], *arguments[1:], "--start", 5)
        assert result.returncode == 1
        assert "from 5 s on" in result.stderr
        assert os.listdir(tmp_path) == ["in.mcap"]


def test_evaluate_and_player_read_foxglove_video(cli, tmp_path):
    stream = [
        {"timestamp": (9, n), "frame_id": "", "format": "h264", "data": data}
        for n, data in message_builders.encode_access_units(PANNING_FRAMES)
    ]
    topics = {
        "video/Front/stream": FoxgloveCodec("CompressedVideo", "protobuf").make_topic(stream),
        "mavlink": JSON_TOPIC,
    }
    source = mcap_files.write_mcap(tmp_path / "in.mcap", topics, "")
    assert cli("evaluate", source, "--end", 0.5, "--json", tmp_path / "s.json").returncode == 0
    assert len(json.loads((tmp_path / "s.json").read_text())["items"]) == 5
    messages = list(sources.iter_recorded_messages(source, 30))
    assert [shot.timestamp_s for shot in messages] == [
        (START_TIME_NS + index * FRAME_PERIOD_NS) / 1e9 for index in range(14)
    ]
    assert_frames_close([image_messages.decode_image(shot.data, shot.msgtype).rgb for shot in messages], PANNING_FRAMES)
