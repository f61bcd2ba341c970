"""The restore node records the camera's original, under the control of a service."""

import asyncio
from fractions import Fraction
from functools import partial

import aiohttp
import av
import cv2
import numpy as np
import pytest
from helpers import message_builders, network_streams
from helpers.ros_graph import RosGraph, wait_for_status

# isort: split
from sensor_msgs.msg import CompressedImage
from std_srvs.srv import SetBool

from phys_mamba_ros.io.ros_messages.image_messages import COMPRESSED_IMAGE_MSGTYPE


def read_packets(path):
    with av.open(path) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def has_size(path, min_bytes):
    return path.exists() and path.stat().st_size > min_bytes


def fetch_viewer_status(url):
    async def receive_status():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{url}/feed") as websocket:
            async for message in websocket:
                if isinstance(message.data, str) and "warnings" in message.json():
                    return message.json()
        return None

    return asyncio.run(receive_status())


def test_source_stream_and_faults_reach_video_out_and_stop_survives_respawn(tmp_path, underwater_frame):
    source = f"udp://127.0.0.1:{network_streams.find_free_port()}"
    page = f"http://127.0.0.1:{network_streams.find_free_port()}"
    original = tmp_path / "dive-original.ts"
    camera = partial(network_streams.send_rtp, source, np.ascontiguousarray(underwater_frame[:64, :64]), codec="h265")
    with RosGraph(tmp_path, f"source:={source}", f"video_out:={page},{tmp_path / 'dive.mkv'}") as graph:
        graph.spin_until(lambda: "page is at" in graph.log)
        graph.spin_until(lambda: "no data for 3 s" in str(fetch_viewer_status(page)["warnings"]))
        with network_streams.run_in_background(camera):
            graph.spin_until(lambda: has_size(original, 20_000) and has_size(tmp_path / "dive.mkv", 0))
        _, values = wait_for_status(graph, lambda _, values: values.get("recording") == "recording")
        assert float(values["disk_free_gb"]) > 0
        response = graph.call_service(SetBool, "restore/record", data=False)
        assert (response.success, response.message) == (True, "not recording")
        wait_for_status(graph, lambda _, values: values.get("recording") == "stopped")
        graph.find_child_process("restore_node").kill()
        graph.spin_until(lambda: graph.log.count("page is at") == 2)
        assert fetch_viewer_status(page)["recording"]["state"] == "stopped"
        assert graph.send_sigint() == 0 and "Traceback" not in graph.log
    assert not list(tmp_path.glob("dive-original*.mkv"))
    with av.open(original) as container:  # Our encoder writes only H.264.
        assert container.streams.video[0].codec_context.name == "hevc" and len(list(container.decode(video=0))) >= 5


def test_jpeg_topic_is_recorded_without_reencoding(tmp_path, underwater_frame):
    jpeg = cv2.imencode(".jpg", underwater_frame)[1].tobytes()
    original = tmp_path / "dive-original.mkv"
    with RosGraph(tmp_path, f"video_out:={tmp_path / 'dive.mkv'}") as graph:
        camera = graph.node.create_publisher(CompressedImage, "camera/image_raw", 1)
        publish_frame = partial(camera.publish, CompressedImage(format="jpeg", data=jpeg))
        graph.spin_until(lambda: has_size(original, 2 * len(jpeg)), publish_frame)
    assert set(read_packets(original)) == {jpeg}


def decode_file(path):
    with av.open(path) as container:
        return [frame.to_ndarray().tobytes() for frame in container.decode(video=0)]


def test_h264_topic_is_recorded_without_reencoding(tmp_path, clip):
    frames = [rgb for rgb, _ in clip[:12]]
    units = [unit for _, unit in message_builders.encode_access_units(frames, "libx264", g="5", tune="zerolatency")]
    with RosGraph(tmp_path, f"video_out:={tmp_path / 'dive.mkv'}") as graph:
        camera = graph.node.create_publisher(CompressedImage, "camera/image_raw", len(units))
        graph.spin_until(lambda: "CompressedImage, reliable" in graph.log and camera.get_subscription_count())
        for unit in units[3:]:  # One burst, so that the node drops frames. It starts before a key frame.
            camera.publish(message_builders.make_video_message(COMPRESSED_IMAGE_MSGTYPE, unit, "h264"))
        graph.spin_until(lambda: has_size(tmp_path / "dive-original.ts", sum(map(len, units[5:]))))
        wait_for_status(graph, lambda _, values: values.get("rate_in_hz") == "0.0")
    assert sorted(path.name for path in tmp_path.glob("dive*")) == ["dive-original.ts", "dive.mkv"]
    context = av.CodecContext.create("h264", "r")
    expected = [frame.to_ndarray().tobytes() for unit in units for frame in context.decode(av.Packet(unit))]
    assert decode_file(tmp_path / "dive-original.ts") == expected[5:]


def test_tiff_topic_that_contains_h264_start_code_is_recorded_from_pixels(tmp_path):
    gray = np.full((64, 64), 90, np.uint8)
    gray[0, :5] = 0, 0, 1, 0x67, 0
    tiff = cv2.imencode(".tiff", gray, [cv2.IMWRITE_TIFF_COMPRESSION, 1])[1].tobytes()
    assert b"\0\0\1\x67" in tiff
    with RosGraph(tmp_path, f"video_out:={tmp_path / 'dive.mkv'}") as graph:
        camera = graph.node.create_publisher(CompressedImage, "camera/image_raw", 1)
        publish_frame = partial(camera.publish, CompressedImage(format="tiff", data=tiff))
        graph.spin_until(lambda: list(tmp_path.glob("dive-original*")), publish_frame)
    (path,) = tmp_path.glob("dive-original*")
    assert path.suffix == ".mkv" and decode_file(path)[0][64] == pytest.approx(16 + 90 * 219 / 255, abs=3)


@pytest.mark.parametrize("is_live", [False, True])
def test_video_out_keeps_pixel_aspect_ratio_of_source(tmp_path, underwater_frame, monkeypatch, is_live):
    name, pixel_format, options = network_streams.ENCODERS["h264"]
    monkeypatch.setitem(network_streams.ENCODERS, "h264", (name, pixel_format, options | {"aspect": "4/3"}))
    rgb = np.ascontiguousarray(underwater_frame[:64, :64])
    url = f"udp://127.0.0.1:{network_streams.find_free_port()}"
    (tmp_path / "in.ts").write_bytes(network_streams.encode_mpegts([rgb] * 5))
    with RosGraph(
        tmp_path, f"source:={url if is_live else tmp_path / 'in.ts'}", f"video_out:={tmp_path}/dive.mkv"
    ) as graph:
        assert wait_for_status(graph, lambda _, values: "recording" in values)
        with network_streams.run_in_background(partial(network_streams.send_rtp, url, rgb)):
            graph.spin_until(lambda: has_size(tmp_path / "dive.mkv", 0))
    with av.open(tmp_path / "dive.mkv") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
