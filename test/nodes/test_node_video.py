"""Video into the nodes as topics and over RTP, and out of the restore node."""

import asyncio
import re
import signal
import socket
import time
from contextlib import closing
from functools import partial

import aiohttp
import numpy as np
import pytest
from helpers import message_builders, network_streams
from helpers.bag_files import write_bag
from helpers.common import compute_mean_abs_error
from helpers.ros_graph import STAMP_COUNTER, RosGraph, get_parameters, wait_for_status

# isort: split
from sensor_msgs.msg import CameraInfo, Image, RegionOfInterest

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.network import live_source
from phys_mamba_ros.io.ros_messages import video_packets
from phys_mamba_ros.io.ros_messages.image_messages import (
    CAMERA_INFO_MSGTYPE,
    COMPRESSED_IMAGE_MSGTYPE,
    IMAGE_MSGTYPE,
    decode_image,
    parse_header,
)
from phys_mamba_ros.io.ros_messages.message_decoder import MessageDecoder
from phys_mamba_ros.io.video.video_reader import VideoReader
from phys_mamba_ros.nodes import calibration
from phys_mamba_ros.nodes.subscriber import import_message_class

CALIBRATION = """image_width: 320
image_height: 180
camera_name: front
camera_matrix: {rows: 3, cols: 3, data: [300, 0, 160, 0, 300., 90, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.1, 1e-2, 0, 0, 0]}
rectification_matrix: {rows: 3, cols: 3, data: [1, 0, 0, 0, 1, 0, 0, 0, 1]}
projection_matrix: {rows: 3, cols: 4, data: [290, 0, 160, 0, 0, 290, 90, 0, 0, 0, 1, 0]}
"""
BINNING_AND_ROI = """binning_x: 2
binning_y: 3
roi: {x_offset: 10, y_offset: 20, height: 96, width: 128, do_rectify: true}
"""


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    with RosGraph(tmp_path_factory.mktemp("video"), "strength:=0") as graph:
        graph.out = graph.collect_messages("restored/image_raw")
        yield graph


@pytest.mark.parametrize(
    ("msgtype", "codec"),
    [
        (COMPRESSED_IMAGE_MSGTYPE, "libx264"),
        (video_packets.FFMPEG_MSGTYPE, "libx265"),
        (video_packets.FOXGLOVE_MSGTYPE, "libx264"),
    ],
)
def test_video_topic_starts_at_keyframe_and_decodes_queued_packets(graph, clip, msgtype, codec):
    try:
        camera = graph.node.create_publisher(import_message_class(msgtype), "camera/image_raw", 50)
    except PhysMambaError as error:
        pytest.skip(str(error))
    units = [
        unit
        for _, unit in message_builders.encode_access_units(
            [clear for _, clear in clip], codec, g="100", tune="zerolatency"
        )
    ]
    label = "h264" if codec == "libx264" else "hevc"
    decoder = video_packets.PacketDecoder()
    *_, last = (
        frame
        for unit in units
        for frame in decoder.decode_message(message_builders.make_video_message(msgtype, unit, label), msgtype)
    )

    def publish_units(access_units):
        for unit in access_units:
            stamp = next(STAMP_COUNTER)
            camera.publish(message_builders.make_video_message(msgtype, unit, label, stamp))
        return stamp

    graph.out.clear()
    status, _ = wait_for_status(
        graph,
        lambda _, values: values["rate_in_hz"] != "0.0" and values["rate_out_hz"] == "0.0",
        partial(publish_units, units[5:6]),
    )
    assert status.message == "waiting for a key frame" and not graph.out
    node = graph.find_child_process("restore_node")
    node.send_signal(signal.SIGSTOP)
    stamp = publish_units(units)
    node.send_signal(signal.SIGCONT)
    graph.spin_until(lambda: graph.out and parse_header(graph.out[-1], IMAGE_MSGTYPE).stamp_s == stamp)
    assert compute_mean_abs_error(decode_image(graph.out[-1], IMAGE_MSGTYPE).rgb, last.to_image().rgb) < 0.1
    graph.node.destroy_publisher(camera)


def test_video_topic_with_missing_packets_reports_loss_and_publishes_nothing(graph, clip):
    camera = graph.node.create_publisher(import_message_class(COMPRESSED_IMAGE_MSGTYPE), "camera/image_raw", 50)
    units = [
        unit
        for _, unit in message_builders.encode_access_units([clear for _, clear in clip], g="100", tune="zerolatency")
    ]

    def publish_unit(index):
        camera.publish(
            message_builders.make_video_message(COMPRESSED_IMAGE_MSGTYPE, units[index], "h264", next(STAMP_COUNTER))
        )

    graph.out.clear()
    graph.spin_until(lambda: graph.out, partial(publish_unit, 0))
    first_stale_stamp = next(STAMP_COUNTER)
    graph.spin_until(lambda: "packet loss" in graph.log, partial(publish_unit, 5))
    assert wait_for_status(graph, lambda *_: True, partial(publish_unit, 6))[0].message.startswith("packet loss")
    assert parse_header(graph.out[-1], IMAGE_MSGTYPE).stamp_s < first_stale_stamp
    graph.node.destroy_publisher(camera)


def test_player_reads_url_from_environment_and_reports_packet_loss(tmp_path, underwater_frame):
    port = network_streams.find_free_port()
    groups = network_streams.packetize_frames([np.ascontiguousarray(underwater_frame[:64, :64])] * 600)
    received_groups = (group for index, group in enumerate(groups) if index % 5 != 2)
    environment = {"CAMERA_URL": f"udp://127.0.0.1:{port}"}
    with (
        RosGraph(tmp_path, "source:=env:CAMERA_URL", environment=environment) as graph,
        socket.socket(type=socket.SOCK_DGRAM) as sender,
    ):

        def send_group():
            for data in next(received_groups):
                sender.sendto(data, ("127.0.0.1", port))

        report, values = wait_for_status(graph, lambda _, values: int(values.get("damaged_frames", 0)) > 0, send_group)
        assert report.level == report.WARN and "RTP packets lost" in report.message and int(values["lost_packets"]) > 0
        graph.spin_until(lambda: "packet loss" in graph.log, send_group)


@pytest.mark.parametrize("encoding", ["bayer_rggb8", "mono8"])
def test_single_channel_ffmpeg_packets_are_decoded_by_their_label(graph, encoding):
    try:
        camera = graph.node.create_publisher(import_message_class(video_packets.FFMPEG_MSGTYPE), "camera/image_raw", 50)
    except PhysMambaError as error:
        pytest.skip(str(error))
    pixels = message_builders.make_pixels_by_encoding(message_builders.SCENE_IMAGE)[encoding]
    ((_, key_frame),) = message_builders.encode_access_units([pixels])
    label = f"h264;yuv420p;{encoding};{encoding}"
    stamps = []

    def publish_key_frame():
        stamps.append(next(STAMP_COUNTER))
        camera.publish(message_builders.make_video_message(video_packets.FFMPEG_MSGTYPE, key_frame, label, stamps[-1]))

    graph.spin_until(
        lambda: graph.out and parse_header(graph.out[-1], IMAGE_MSGTYPE).stamp_s in stamps, publish_key_frame
    )
    graph.node.destroy_publisher(camera)
    actual = decode_image(graph.out[-1], IMAGE_MSGTYPE)
    expected = decode_image(message_builders.make_raw_image(pixels, encoding), IMAGE_MSGTYPE)
    assert actual.mono == expected.mono and compute_mean_abs_error(actual.rgb, expected.rgb) < 2


def test_skip_to_keyframe_starts_long_batch_at_last_keyframe(clip):
    units = message_builders.encode_access_units([clear for _, clear in clip], g="10", bf="0", sc_threshold="0")
    batch = [message_builders.make_video_message(COMPRESSED_IMAGE_MSGTYPE, unit) for _, unit in units]
    decoder = MessageDecoder("", 0)
    assert decoder.skip_to_keyframe(batch, COMPRESSED_IMAGE_MSGTYPE) == batch[20:]
    assert decoder.skip_to_keyframe(batch[8:12], COMPRESSED_IMAGE_MSGTYPE) == batch[8:12]


def test_import_message_class_names_missing_package():
    with pytest.raises(PhysMambaError, match="/cam needs no_such_msgs: sudo apt install .*-no-such-msgs"):
        import_message_class("no_such_msgs/msg/Packet", "/cam")


def test_video_out_feeds_all_destinations_and_web_viewer_sets_parameters(tmp_path, restorer, underwater_frame):
    udp = f"udp://127.0.0.1:{network_streams.find_free_port()}"
    page = f"http://127.0.0.1:{network_streams.find_free_port()}"
    video_out = f"video_out:={udp}, {page},{tmp_path / 'dive.mp4'}"
    restored = restorer.restore(underwater_frame)

    async def send_settings(*settings):
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{page}/feed") as websocket:
            for setting in settings:
                await websocket.send_json(setting)

    def wait_for_video_frame(rgb):
        def publish_frame():
            camera.publish(message_builders.make_raw_image(underwater_frame, stamp=next(STAMP_COUNTER)))

        graph.spin_until(
            lambda: (
                (received_frame := viewer.dequeue_frame(0))
                and compute_mean_abs_error(received_frame.rgb, rgb)
                < compute_mean_abs_error(underwater_frame, restored) / 2
            ),
            publish_frame,
        )

    with RosGraph(tmp_path, video_out, "bitrate:=2M") as graph, closing(live_source.LiveSource(udp)) as viewer:
        camera = graph.node.create_publisher(Image, "camera/image_raw", 1)
        wait_for_video_frame(restored)
        asyncio.run(send_settings(["strength", 1.5], ["enabled", False]))
        wait_for_video_frame(underwater_frame)
        assert get_parameters(graph, "strength") == [1.5]
        assert graph.send_sigint() == 0 and f"page is at {page}/" in graph.log and "Traceback" not in graph.log
    with VideoReader(tmp_path / "dive.mp4") as video:
        assert (
            compute_mean_abs_error(video.to_rgb(next(video.decode_frames())), restored)
            < compute_mean_abs_error(underwater_frame, restored) / 2
        )


def wait_for_header_and_info(graph):
    frames = graph.collect_messages("restored/image_raw")
    infos = graph.collect_messages("restored/camera_info", CameraInfo, raw=False)

    def find_match():
        if not frames:
            return None
        header = parse_header(frames[-1], IMAGE_MSGTYPE)
        for info in infos:
            if header == (info.header.stamp.sec * 10**9 + info.header.stamp.nanosec, info.header.frame_id):
                return header, info
        return None

    return graph.spin_until(find_match)


def test_suspended_player_drops_stale_frames_and_publishes_camera_info(tmp_path, underwater_frame):
    (tmp_path / "front.yaml").write_text(CALIBRATION)
    url = f"udp://127.0.0.1:{network_streams.find_free_port()}"
    arguments = f"source:={url}", "frame_id:=front_optical", f"camera_info_url:=file://{tmp_path}/front.yaml"
    camera = partial(network_streams.send_rtp, url, np.ascontiguousarray(underwater_frame[:64, :64]), codec="h265")
    with RosGraph(tmp_path, *arguments) as graph, network_streams.run_in_background(camera):
        header, info = wait_for_header_and_info(graph)
        assert (header.frame_id, info.width, info.k[4], info.d[1], info.p[0]) == ("front_optical", 320, 300, 0.01, 290)
        graph.spin_until(lambda: "the calibration is for 320x180, but frames are 64x64" in graph.log)

        played = graph.collect_messages("camera/image_raw")
        player = graph.find_child_process("play_node")
        graph.spin_until(lambda: played)
        player.send_signal(signal.SIGSTOP)
        time.sleep(2)
        resume_time = time.time()
        player.send_signal(signal.SIGCONT)
        graph.spin_until(lambda: parse_header(played[-1], IMAGE_MSGTYPE).stamp_s > resume_time)
        assert not any(
            resume_time - 1.5 < parse_header(data, IMAGE_MSGTYPE).stamp_s < resume_time - 0.5 for data in played
        )
        wait_for_status(graph, lambda _, values: "device" not in values and int(values["dropped"]) > 0)


@pytest.mark.parametrize("source", ["photo", "bag"])
def test_player_applies_frame_id_and_calibration_to_recording(tmp_path, underwater_frame, source):
    (tmp_path / "front.yaml").write_text(CALIBRATION)
    if source == "photo":
        path = tmp_path / "a.png"
        image_io.write_photo(path, image_io.Photo(underwater_frame))
    else:
        path = write_bag(
            tmp_path / "in",
            [
                ("/c/camera_info", CAMERA_INFO_MSGTYPE, 1, message_builders.make_camera_info()),
                ("/c/i", IMAGE_MSGTYPE, 1, message_builders.make_raw_image(underwater_frame)),
            ],
        )
    arguments = f"source:={path}", "rate:=5", "frame_id:=f", f"camera_info_url:={tmp_path}/front.yaml"
    with RosGraph(tmp_path, *arguments) as graph:
        header, info = wait_for_header_and_info(graph)
        assert (header.frame_id, info.k[0]) == ("f", 300)


def test_player_expands_camera_name_and_publishes_binning_and_roi(tmp_path, underwater_frame):
    (tmp_path / "front.yaml").write_text(CALIBRATION + BINNING_AND_ROI)
    image_io.write_photo(tmp_path / "a.png", image_io.Photo(np.ascontiguousarray(underwater_frame[:32, :64])))
    url = f"file://{tmp_path}/${{NAME}}.yaml"
    with RosGraph(
        tmp_path, f"source:={tmp_path}/a.png", "rate:=5", "camera_name:=front", f"camera_info_url:={url}"
    ) as graph:
        _, info = wait_for_header_and_info(graph)
        assert (info.width, info.binning_x, info.binning_y) == (320, 2, 3)
        assert info.roi == RegionOfInterest(x_offset=10, y_offset=20, width=128, height=96, do_rectify=True)
        assert "the calibration is for" not in graph.log


@pytest.mark.parametrize(
    ("url", "text", "cause"),
    [
        ("${ROS_HOME}/c.yaml", "", "its image_width is missing"),
        ("file://${ROS_HOME}/${NAME}.yaml", "", "/camera.yaml: no such file"),
        ("package://phys_mamba_ros/config/stereo.yaml", "", "stereo.yaml: not a camera calibration"),
        ("package://no_such/c.yaml", "", "there is no package 'no_such'"),
        ("flash:///1", "", "must be file:///PATH"),
    ],
)
def test_read_calibration_rejects_invalid_url(tmp_path, monkeypatch, url, text, cause):
    monkeypatch.setenv("ROS_HOME", str(tmp_path))
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(PhysMambaError, match=re.escape(cause)):
        calibration.read(url)


@pytest.mark.parametrize(
    ("original", "replacement", "cause"),
    [
        ("160, 0, 300.", "160", "camera_matrix has 7 values; expected 9"),
        ("1e-2", "nan", "distortion_coefficients contains 'nan'"),
        ("-0.1, 1e-2", "-0,1, 0,01", "distortion_coefficients has 7 values; expected 5"),
        ("rows: 1, cols: 5, data: [-0.1", "data: [-0,1", "has 6 values; expected 5 for plumb_bob"),
        ("-0.1, ", "", "distortion_coefficients has 4 values; expected 5"),
        ("binning_x: 2", "binning_x: -2", "binning_x is '-2'; expected an integer"),
        ("binning_x", "Binning-X", "unknown key 'Binning-X'; did you mean 'binning_x'?"),
        ("do_rectify: true", "do_rectify: maybe", "roi.do_rectify is 'maybe'"),
    ],
)
def test_read_calibration_rejects_invalid_field(tmp_path, original, replacement, cause):
    path = tmp_path / "camera.yaml"
    path.write_text((CALIBRATION + BINNING_AND_ROI).replace(original, replacement))
    with pytest.raises(PhysMambaError, match=re.escape(cause)):
        calibration.read(str(path))
