"""Sonar and other measurement images in a bag that also has a camera."""

import cv2
import numpy as np
import pytest
from helpers import mcap_files, message_builders

from phys_mamba_ros.io.bags import sonar, topic_selection
from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.ros_messages.image_messages import (
    COMPRESSED_IMAGE_MSGTYPE,
    IMAGE_MSGTYPE,
    FrameHeader,
    ImageFrame,
    encode_raw_image,
)

HEIGHT = 180
WIDTH = 320


def create_echo_intensity(seed=0):
    """Return Rayleigh speckle with one strong echo."""
    echo = 110 * np.exp(-(((np.arange(HEIGHT)[:, None] - 60) / 15) ** 2))
    return (np.random.default_rng(seed).rayleigh(1, (HEIGHT, WIDTH)) * (30 + echo)).clip(0, 255).astype(np.uint8)


def create_fan(seed=0, field_of_view=80, apex_offset=0, background=0, colormap=None):
    intensity = create_echo_intensity(seed)
    rgb = np.dstack([intensity] * 3) if colormap is None else cv2.applyColorMap(intensity, colormap)[..., ::-1]
    rows, columns = np.mgrid[HEIGHT + apex_offset : apex_offset : -1, -WIDTH // 2 : WIDTH // 2]
    is_in_range = np.hypot(rows, columns) < HEIGHT + apex_offset
    is_in_beam = np.abs(np.degrees(np.arctan2(columns, rows))) < field_of_view / 2
    return np.where((is_in_range & is_in_beam)[..., None], rgb, np.uint8(background))


def select_topics(tmp_path, topics, requested_topics=None):
    with BagReader(mcap_files.write_mcap(tmp_path / "in.mcap", topics)) as bag:
        return [camera.topic for camera in topic_selection.select_cameras(bag, requested_topics)]


@pytest.mark.parametrize("rotation", range(4))
@pytest.mark.parametrize(
    "options",
    [{}, {"field_of_view": 130}, {"field_of_view": 30, "apex_offset": 40}, {"background": 255}],
    ids=str,
)
def test_has_fan_shape_detects_sonar_geometries(options, rotation):
    assert sonar.has_fan_shape(np.rot90(create_fan(**options), rotation))


def test_has_fan_shape_rejects_camera_borders(underwater_frame):
    rows, columns = np.mgrid[-90:90, -160:160]
    masks = [np.hypot(rows, columns) < radius for radius in (60, 90, 120, 170)]
    masks += [np.abs(rows) < 60, np.abs(columns) < 100, np.hypot(rows / 80, columns / 150) < 1]
    assert not any(sonar.has_fan_shape(underwater_frame * mask[..., None]) for mask in masks)


def test_real_photos_are_not_sonar_displays(data_directory):
    images = [image_io.read_photo(path).rgb for path in sorted((data_directory / "u45").glob("*.png"))]
    assert images
    assert not any(sonar.has_fan_shape(rgb) or sonar.find_colormap(rgb) for rgb in images)


def test_replace_leaves_sonar_unchanged_and_logs_it(cli, tmp_path):
    grey_fans = [create_fan(seed) for seed in range(3)]
    colour_fans = [create_fan(seed, colormap=cv2.COLORMAP_INFERNO) for seed in range(3)]
    polar_image = cv2.applyColorMap(create_echo_intensity(), cv2.COLORMAP_JET)[..., ::-1]
    video_packets = [
        message_builders.make_video_message(COMPRESSED_IMAGE_MSGTYPE, unit, stamp=index)
        for index, unit in message_builders.encode_access_units(colour_fans)
    ]
    sonars = {
        "/oculus/drawn_sonar": mcap_files.make_camera_topic(colour_fans),
        "/a/image_raw": mcap_files.make_camera_topic(
            [grey_fans[0][..., 0] * 0] * 6 + [fan[..., 0] for fan in grey_fans], "mono8"
        ),
        "/b/image": mcap_files.make_camera_topic([fan[..., 0].astype(np.uint16) * 4 for fan in grey_fans], "mono16"),
        "/c/image/compressed": mcap_files.make_ros2_topic(
            COMPRESSED_IMAGE_MSGTYPE,
            [message_builders.make_compressed_image(message_builders.encode_image_file(fan)) for fan in colour_fans],
        ),
        "/d/video": mcap_files.make_ros2_topic(COMPRESSED_IMAGE_MSGTYPE, video_packets),
        "/e/polar": mcap_files.make_camera_topic([polar_image]),
        "/f/image": mcap_files.make_ros2_topic(
            IMAGE_MSGTYPE, [encode_raw_image(ImageFrame(FrameHeader(0, "sonar_link"), message_builders.SCENE_IMAGE))]
        ),
    }
    source = mcap_files.write_mcap(tmp_path / "in.mcap", sonars | {"/cam/image_raw": mcap_files.make_camera_topic()})
    result = cli("restore", source, tmp_path / "out.mcap", "--replace")
    output = mcap_files.read_mcap(tmp_path / "out.mcap")
    assert result.returncode == 0
    assert output["/cam/image_raw"].payloads != mcap_files.make_camera_topic().payloads
    for name, topic in sonars.items():
        assert f"not restoring {name}:" in result.stderr
        assert output[name].payloads == topic.payloads


def test_sensor_names_are_excluded_unless_chosen(tmp_path):
    sensors = ["/ping360_node/scan_image", "/ForwardSonar/image_raw", "/sidescan/port", "/thermal/image_raw"]
    cameras = ["/polaris/image_raw", "/mapping/image", "/gemini/color/image_raw"]
    topics = dict.fromkeys(sensors + cameras, mcap_files.make_camera_topic())
    assert select_topics(tmp_path, topics) == cameras
    assert select_topics(tmp_path, topics, sensors) == sensors
