import json
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from helpers import message_builders
from helpers.bag_files import generate_dive_messages, read_messages_by_topic, write_bag, write_single_file_bag
from helpers.common import compute_mean_abs_error
from mcap.reader import make_reader
from mcap.writer import IndexType
from mcap.writer import Writer as McapWriter
from mcap_ros2.decoder import DecoderFactory
from rosbags import rosbag1
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.evaluation.metrics.image_quality import compute_uciqe
from phys_mamba_ros.io.bags import topic_selection
from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.ros_messages.image_messages import CAMERA_INFO_MSGTYPE, COMPRESSED_IMAGE_MSGTYPE, IMAGE_MSGTYPE


@pytest.mark.parametrize(
    ("storage", "compression", "output"),
    [
        ("MCAP", "NONE", "out"),
        ("MCAP", "STORAGE", "out.db3"),
        ("SQLITE3", "FILE", "out.mcap"),
        ("SQLITE3", "MESSAGE", "out"),
    ],
)
def test_restore_copies_original_topics_and_adds_restored_topics(
    cli, tmp_path, clip, restorer, storage, compression, output
):
    source = write_bag(tmp_path / "in", generate_dive_messages(clip), storage, compression)
    assert cli("restore", source, tmp_path / output).returncode == 0
    input_topics = read_messages_by_topic(source)
    output_topics = read_messages_by_topic(tmp_path / output)
    assert {topic: output_topics[topic] for topic in input_topics} == input_topics
    assert output_topics.keys() - input_topics.keys() == {
        "/cam/restored/image_raw",
        "/cam/restored/camera_info",
        "/aft/restored/image_raw/compressed",
    }
    assert output_topics["/cam/restored/camera_info"] == input_topics["/cam/camera_info"]
    stream = restorer.stream()
    pairs = zip(
        output_topics["/cam/restored/image_raw"], output_topics["/aft/restored/image_raw/compressed"], strict=True
    )
    for index, ((time, data, _), (_, jpeg, _)) in enumerate(pairs):
        image = image_messages.decode_image(data, IMAGE_MSGTYPE)
        assert time == input_topics["/cam/image_raw"][index][0]
        assert np.array_equal(image.rgb, stream.restore(clip[index][0], 10 + index / 30))
        assert compute_mean_abs_error(image_messages.decode_image(jpeg, COMPRESSED_IMAGE_MSGTYPE).rgb, image.rgb) < 8
    if output == "out":
        with BagReader(tmp_path / output) as bag:
            assert bag.format.storage == storage.lower()
            assert bag.metadata["custom_data"] == {"vehicle": "eel"}


def test_mcap_package_decodes_output(cli, tmp_path, clip, restorer):
    source = write_bag(tmp_path / "in", generate_dive_messages(clip), "SQLITE3")
    assert cli("restore", source, tmp_path / "out.mcap", "--topic", "cam/image_raw", "--replace").returncode == 0
    with (tmp_path / "out.mcap").open("rb") as file:
        messages_by_topic = {}
        for _, channel, _, decoded in make_reader(file, True, [DecoderFactory()]).iter_decoded_messages():
            messages_by_topic.setdefault(channel.topic, []).append(decoded)
    assert len(messages_by_topic) == 5
    assert [message.metres for message in messages_by_topic["/altitude"]] == list(range(6))
    assert bytes(messages_by_topic["/cam/image_raw"][0].data) == restorer.restore(clip[0][0]).tobytes()
    assert bytes(messages_by_topic["/aft/image_raw/compressed"][0].data) == message_builders.encode_image_file(
        clip[0][0]
    )


def test_ros1_round_trip_preserves_messages(cli, tmp_path, clip):
    source = write_bag(tmp_path / "in", generate_dive_messages(clip))
    assert cli("restore", source, tmp_path / "one.bag").returncode == 0
    with AnyReader([tmp_path / "one.bag"]) as reader:
        noetic = get_typestore(Stores.ROS1_NOETIC)
        assert all(
            c.digest == noetic.generate_msgdef(c.msgtype)[1] for c in reader.connections if "rov" not in c.msgtype
        )
        assert len([reader.deserialize(data, c.msgtype) for c, _, data in reader.messages()]) == 48
    assert (
        cli("restore", tmp_path / "one.bag", tmp_path / "two.mcap", "--replace", "--topic", "/cam/image_raw").returncode
        == 0
    )
    input_topics = read_messages_by_topic(source)
    output_topics = read_messages_by_topic(tmp_path / "two.mcap")
    for topic in ("/altitude", "/cam/camera_info", "/cam/depth"):
        assert [entry[:2] for entry in output_topics[topic]] == [entry[:2] for entry in input_topics[topic]]
    assert output_topics["/cam/camera_info"][0][2] == input_topics["/cam/camera_info"][0][2]


def test_splits_without_metadata_or_definitions(cli, tmp_path, clip):
    (tmp_path / "in").mkdir()
    for number, start in ((9, 0), (10, 3)):
        file = tmp_path / f"in/dive #{number}.db3"
        next(write_bag(tmp_path / str(number), generate_dive_messages(clip, start, 3), "SQLITE3").glob("*.db3")).rename(
            file
        )
        with closing(sqlite3.connect(file)) as database:
            database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3")
    assert cli("restore", tmp_path / "in", tmp_path / "out.mcap").returncode == 0
    output_topics = read_messages_by_topic(tmp_path / "out.mcap")
    assert [entry[1] for entry in output_topics["/altitude"]] == [
        data for topic, _, _, data in generate_dive_messages(clip) if topic == "/altitude"
    ]
    assert len(output_topics["/cam/restored/image_raw"]) == 6
    assert "uint32 height" in output_topics["/cam/image_raw"][0][2][1]


@pytest.mark.parametrize("storage_format", ["MCAP", "ZSTD", "SQLITE3", "ROS1", "LZ4", "BZ2"])
def test_truncated_bag_yields_messages_before_truncation(cli, tmp_path, clip, storage_format):
    file = write_single_file_bag(tmp_path, clip, storage_format)
    original = [entry[:2] for entry in read_messages_by_topic(file)["/cam/image_raw"]]
    os.truncate(file, int(file.stat().st_size * 0.65))
    out = tmp_path / f"out{file.suffix}"
    result = cli("restore", file, out)
    assert result.returncode == 1
    assert "truncated" in result.stderr
    output_topics = read_messages_by_topic(out)
    recovered = [entry[:2] for entry in output_topics["/cam/image_raw"]]
    assert recovered == original[: len(recovered)]
    assert len(recovered) == len(output_topics["/cam/restored/image_raw"]) >= (12 if storage_format == "BZ2" else 15)


def test_corrupt_chunk_loses_only_its_own_messages(tmp_path, clip):
    file = next(write_bag(tmp_path / "in", generate_dive_messages(clip, 0, 24), "MCAP", "STORAGE").glob("*.mcap"))
    with file.open("r+b") as stream:
        stream.seek(make_reader(stream).get_summary().chunk_indexes[1].chunk_start_offset + 53)
        stream.write(bytes(8))
    with BagReader(file) as bag:
        altitudes = [int(np.frombuffer(data[4:], np.float32)[0]) for _, _, data, *_ in bag.iter_messages(["/altitude"])]
    assert len(bag.read_errors) == 1
    assert 17 <= len(altitudes) < 24
    assert altitudes == sorted(set(altitudes))
    assert altitudes[-1] == 23


def test_sqlite_write_ahead_log_is_read(tmp_path, clip):
    file = write_single_file_bag(tmp_path, clip, "SQLITE3")
    with closing(sqlite3.connect(file)) as database:
        database.executescript(
            "PRAGMA journal_mode=WAL; INSERT INTO messages VALUES (999, 5, 99e9, x'000100000000803f')"
        )
        shutil.copytree(file.parent, tmp_path / "power cut")
    original_files = {path: path.read_bytes() for path in (tmp_path / "power cut").iterdir()}
    with BagReader(tmp_path / "power cut") as bag:
        assert len(list(bag.iter_messages())) == 121
    assert {path: path.read_bytes() for path in (tmp_path / "power cut").iterdir()} == original_files


@pytest.mark.parametrize("storage_format", ["MCAP", "ZSTD", "SQLITE3", "ROS1"])
def test_random_corruption_raises_only_phys_mamba_error(tmp_path, clip, storage_format):
    file = write_single_file_bag(tmp_path, [(degraded[:8, :8], None) for degraded, _ in clip], storage_format)
    original = file.read_bytes()
    rng = np.random.default_rng(0)
    opened_count = 0
    for _ in range(40):
        data = np.frombuffer(original, np.uint8)[: rng.choice([len(original), rng.integers(len(original))])].copy()
        data[rng.integers(len(data), size=5)] = rng.integers(256, size=5)
        file.write_bytes(data.tobytes())
        try:
            with BagReader(file) as bag:
                if len(list(bag.iter_messages())) <= 120:
                    opened_count += 1
        except PhysMambaError:
            pass
    assert opened_count > 3


@pytest.mark.parametrize("options", [[], ["--replace"]])
def test_corrupt_frame_is_logged_and_copied(cli, tmp_path, underwater_frame, options):
    frames = [
        message_builders.make_raw_image(underwater_frame, stamp=1, step=5),
        message_builders.make_raw_image(underwater_frame, stamp=2),
    ]
    source = write_bag(tmp_path / "in", [("/image", IMAGE_MSGTYPE, 1 + i, data) for i, data in enumerate(frames)])
    result = cli("restore", source, tmp_path / "out", *options)
    assert result.returncode == 1
    assert "/image at 1.000 s: step is 5" in result.stderr
    output_topics = read_messages_by_topic(tmp_path / "out")
    assert output_topics["/image"][0][1] == frames[0]
    assert sum(map(len, output_topics.values())) == (2 if options else 3)


def test_rejected_arguments_write_no_output(cli, tmp_path, clip):
    source = write_bag(tmp_path / "in", generate_dive_messages(clip, 0, 1))
    assert cli("restore", source, tmp_path / "out").returncode == 0
    assert cli("restore", source, tmp_path / "out", "--force").returncode == 0
    (tmp_path / "out/notes.txt").write_text("mine")
    for arguments, expected_error in [
        ((source, tmp_path / "x", "--topic", "/nope"), "/nope is not among its image topics: /cam/image_raw"),
        ((source, tmp_path / "x", "--topic", "/cam/depth"), "is depth"),
        ((tmp_path / "out", tmp_path / "x"), "already has"),
        ((source, tmp_path / "out", "--force"), "holds more than a bag"),
        ((source / "in.mcap", source, "--force"), "apart from the input"),
        ((source, tmp_path / "x#1.db3"), "cannot contain"),
    ]:
        result = cli("restore", *arguments)
        assert result.returncode == 1
        assert expected_error in result.stderr
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


@pytest.mark.parametrize("name", ["ctu-vras/raw.bag", "ctu-vras/compressed.bag", "ros2bag_tools/images.bag"])
@pytest.mark.parametrize("output", ["out.mcap", "out.bag"])
def test_real_bags_keep_all_messages(cli, tmp_path, data_directory, name, output):
    source = data_directory / "bags" / name
    assert cli("restore", source, tmp_path / output).returncode == 0
    input_topics = read_messages_by_topic(source)
    output_topics = read_messages_by_topic(tmp_path / output)
    assert all(len(output_topics[topic]) == len(input_topics[topic]) for topic in input_topics)
    added = output_topics.keys() - input_topics.keys()
    assert added
    assert not any("depth" in topic for topic in added)
    if source.is_file() and output == "out.bag":
        assert {topic: output_topics[topic] for topic in input_topics} == input_topics


def test_real_depth_only_bag_is_rejected(cli, tmp_path, data_directory):
    assert (
        "no camera topic"
        in cli("restore", data_directory / "bags/ctu-vras/compressedDepth.bag", tmp_path / "out.bag").stderr
    )


@pytest.mark.parametrize(
    "options", [{"index_types": IndexType.CHUNK}, {"repeat_schemas": False}, {"use_chunking": False}]
)
def test_mcap_with_incomplete_index_yields_all_messages(tmp_path, options):
    with (tmp_path / "a.mcap").open("wb") as file:
        writer = McapWriter(file, **options)
        writer.start("ros2")
        channel = writer.register_channel("/info", "cdr", writer.register_schema(CAMERA_INFO_MSGTYPE, "", b""))
        for index in range(10):
            writer.add_message(channel, index, message_builders.make_camera_info(), 0)
        writer.finish()
    with BagReader(tmp_path / "a.mcap") as bag:
        assert [(c.msgtype, time) for c, time, _, *_ in bag.iter_messages()] == [
            (CAMERA_INFO_MSGTYPE, i) for i in range(10)
        ]
        assert not bag.read_errors


def test_sqlite_rows_after_corrupt_page_are_read(tmp_path, clip):
    file = write_single_file_bag(tmp_path, clip, "SQLITE3")
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 4)
        stream.write(bytes(8192))
    with BagReader(file) as bag:
        assert 110 < len(list(bag.iter_messages())) < 120
        assert len(bag.read_errors) == 1


def test_camera_with_undecodable_first_frame_is_selected(tmp_path, underwater_frame):
    entries = [
        ("/image", IMAGE_MSGTYPE, 1, message_builders.make_raw_image(underwater_frame, "")),
        ("/image", IMAGE_MSGTYPE, 2, message_builders.make_raw_image(underwater_frame)),
    ]
    with BagReader(write_bag(tmp_path / "in", entries)) as bag:
        assert [
            camera.topic
            for requested_topics in (None, ["image"])
            for camera in topic_selection.select_cameras(bag, requested_topics)
        ] == ["/image"] * 2


@pytest.mark.parametrize("metadata", [True, False, "rosbag2_bagfile_information:\n"])
def test_unrelated_files_in_bag_directory_are_ignored(cli, tmp_path, clip, metadata):
    source = write_bag(tmp_path / "in", generate_dive_messages(clip))
    if metadata is not True:
        (source / "in.mcap").rename(source / "in_0.mcap")
        (source / "metadata.yaml").unlink()
        if metadata:
            (source / "metadata.yaml").write_text(metadata)
    shutil.copy(next(source.glob("*.mcap")), source / "copy.mcap")
    (source / "screenshot.jpg").write_bytes(message_builders.encode_image_file(clip[0][0]))
    result = cli("restore", source, tmp_path / "out.mcap")
    if metadata is True:
        assert result.returncode == 0
        assert "copy.mcap: is not one of this bag's splits" in result.stderr
    else:
        assert "copy.mcap and in_0.mcap are not named as splits of one recording" in result.stderr
        (source / "copy.mcap").unlink()
        assert cli("restore", source, tmp_path / "out.mcap").returncode == 0
    assert len(read_messages_by_topic(tmp_path / "out.mcap")["/cam/restored/image_raw"]) == 6


def test_range_migrates_between_ros_versions_and_malformed_message_is_logged(cli, tmp_path, underwater_frame):
    noetic = get_typestore(Stores.ROS1_NOETIC)
    msgtype = "sensor_msgs/msg/Range"
    header = noetic.types["std_msgs/msg/Header"](0, noetic.types["builtin_interfaces/msg/Time"](1, 0), "sonar")
    altitude = noetic.serialize_ros1(noetic.types[msgtype](header, 0, 1.0, 0.0, 9.0, 3.0), msgtype)
    frame = image_messages.get_standard_typestore().cdr_to_ros1(
        message_builders.make_raw_image(underwater_frame), IMAGE_MSGTYPE
    )
    with rosbag1.Writer(tmp_path / "a.bag") as writer:
        for topic, name, data in (("/cam", IMAGE_MSGTYPE, frame), ("/altitude", msgtype, altitude)):
            connection = writer.add_connection(topic, name, typestore=noetic)
            writer.write(connection, 1, data)
            writer.write(connection, 2, data[:-9])
    result = cli("restore", tmp_path / "a.bag", tmp_path / "b.mcap")
    assert result.returncode == 1
    assert result.stderr.count("does not match its type") == 2
    ((_, data, _),) = read_messages_by_topic(tmp_path / "b.mcap")["/altitude"]
    assert image_messages.get_standard_typestore().deserialize_cdr(data, msgtype).range == 3
    assert cli("restore", tmp_path / "b.mcap", tmp_path / "c.bag", "--replace").returncode == 0
    ((_, data, (_, definition, _)),) = read_messages_by_topic(tmp_path / "c.bag")["/altitude"]
    assert (data, definition) == (altitude, noetic.generate_msgdef(msgtype)[0])


def test_12_bit_camera_is_scaled_to_full_range(cli, tmp_path, underwater_frame, restorer):
    source = write_bag(
        tmp_path / "in",
        [("/cam", IMAGE_MSGTYPE, 1, message_builders.make_raw_image(underwater_frame.astype(np.uint16) * 16, "rgb16"))],
    )
    assert "to hold 12 bits" in cli("restore", source, tmp_path / "out.mcap", "--replace").stderr
    assert (
        compute_mean_abs_error(
            image_messages.decode_image(read_messages_by_topic(tmp_path / "out.mcap")["/cam"][0][1], IMAGE_MSGTYPE).rgb,
            restorer.restore(underwater_frame),
        )
        < 1.5
    )
    assert cli("evaluate", source, "--json", tmp_path / "s.json").returncode == 0
    scores = json.loads((tmp_path / "s.json").read_text())["items"][0]["scores"]
    assert scores["raw"]["uciqe"] == pytest.approx(compute_uciqe(underwater_frame), abs=0.01)
