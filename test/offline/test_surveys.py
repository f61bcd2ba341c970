import cv2
import numpy as np
import pytest
from helpers import message_builders
from helpers.bag_files import read_messages_by_topic, write_bag, write_single_file_bag
from helpers.common import compute_mean_abs_error
from helpers.survey_images import compute_color_difference, make_range_message, make_survey_tiles, simulate_photo

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE
from phys_mamba_ros.io.ros_messages.range_messages import RANGE_MSGTYPE
from phys_mamba_ros.io.sources import open_source
from phys_mamba_ros.restoration.stereo import StereoRig


def read_bag_frames(bag, topic):
    return [image_messages.decode_image(data, IMAGE_MSGTYPE).rgb for _, data, _ in read_messages_by_topic(bag)[topic]]


@pytest.fixture
def photo_directory(tmp_path, underwater_frame):
    for name, rgb in (("a.png", underwater_frame[:, :228]), ("b.png", underwater_frame[:, 92:])):
        image_io.write_photo(tmp_path / "in" / name, image_io.Photo(rgb))
    return tmp_path / "in"


def test_locked_directory_is_consistent_and_reports_damage_once(cli, photo_directory, tmp_path, underwater_frame):
    (photo_directory / "c.png").write_text("lost")
    result = cli("restore", photo_directory, tmp_path / "out", "--lock")
    left, right = (image_io.read_rgb(tmp_path / "out" / name) for name in ("a.png", "b.png"))
    assert result.returncode == 1 and result.stderr.count("c.png") == 1
    assert compute_color_difference(left[:, 92:], right[:, :136]) < 1.5
    assert compute_mean_abs_error(left, underwater_frame[:, :228]) > 15


def test_depth_images_are_matched_to_photos_by_name(cli, restorer, photo_directory, tmp_path):
    depth = np.geomspace(3, 1, 90, dtype=np.float32)[:, None].repeat(114, 1)
    (tmp_path / "depth").mkdir()
    cv2.imwrite(str(tmp_path / "depth/a_depth.tif"), depth)
    result = cli("restore", photo_directory, tmp_path / "out", "--range", tmp_path / "depth")
    assert result.returncode == 0 and "no range map for 1 of the images" in result.stderr
    assert (
        cli(
            "restore", photo_directory / "a.png", tmp_path / "a.png", "--range", tmp_path / "depth/a_depth.tif"
        ).returncode
        == 0
    )
    for name, ranges in (("out/a.png", depth), ("a.png", depth), ("out/b.png", None)):
        expected = restorer.restore(image_io.read_rgb(photo_directory / name[-5:]), ranges=ranges)
        assert np.array_equal(image_io.read_rgb(tmp_path / name), expected)


def test_stereo_rig_excludes_mono_camera(cli, restorer, clip, tmp_path):
    entries = []
    expected = []
    rig = StereoRig(restorer, 2).cameras
    for index, (rgb, _) in enumerate(clip[:4]):
        entries.append(
            (
                "/mono/image_raw",
                IMAGE_MSGTYPE,
                index / 30,
                message_builders.make_raw_image(rgb[..., 1], "mono8", index / 30),
            )
        )
        for side, camera, view in zip(("left", "right"), rig, (rgb[:, :-40], rgb[:, 40:]), strict=True):
            entries.append(
                (
                    f"/{side}/image_raw",
                    IMAGE_MSGTYPE,
                    index / 30,
                    message_builders.make_raw_image(view, stamp=index / 30),
                )
            )
            expected.append(camera.restore(view, round(index / 30, 9)))
    entries = [(topic, msgtype, 1 + index / 100, data) for index, (topic, msgtype, _, data) in enumerate(entries)]
    assert cli("restore", write_bag(tmp_path / "in", entries), tmp_path / "out", "--stereo").returncode == 0
    assert np.array_equal(read_bag_frames(tmp_path / "out", "/left/restored/image_raw"), expected[::2])
    assert np.array_equal(read_bag_frames(tmp_path / "out", "/right/restored/image_raw"), expected[1::2])


@pytest.mark.parametrize("lock", [False, True])
def test_altitude_topic_is_applied_to_each_frame(cli, restorer, clip, tmp_path, lock):
    heights = [0.5, 1.0, 1.5] * 3
    entries = []
    survey = list(zip(map(simulate_photo, make_survey_tiles(clip[0][1]), heights), heights, strict=True))
    for stamp, (rgb, height) in enumerate(survey, 1):
        entries += [("/cam/image_raw", IMAGE_MSGTYPE, stamp, message_builders.make_raw_image(rgb, stamp=stamp))]
        entries += [("/altitude", RANGE_MSGTYPE, stamp + 0.1, make_range_message(height, stamp + 0.1))]
    bag = write_bag(tmp_path / "in", entries, "SQLITE3")
    options = ["--range", "altitude", *(["--lock"] if lock else [])]
    stream = (restorer.locked(survey) if lock else restorer).stream()
    expected = [stream.restore(rgb, stamp, ranges=height) for stamp, (rgb, height) in enumerate(survey, 1)]
    assert cli("restore", bag, tmp_path / "out", *options).returncode == 0
    assert np.array_equal(read_bag_frames(tmp_path / "out", "/cam/restored/image_raw"), expected)
    assert cli("restore", bag, tmp_path / "out.mp4", *options).returncode == 0
    with open_source(tmp_path / "out.mp4") as video:
        assert compute_mean_abs_error([image.rgb for _, image in video.iter_images()], expected) < 4


def test_ros1_depth_topic_requires_single_camera(cli, clip, tmp_path):
    bag = write_single_file_bag(tmp_path, clip, "ROS1")
    options = ["--range", "/cam/depth", "--end", "0.1"]
    assert "fits one camera" in cli("restore", bag, tmp_path / "out.mcap", *options).stderr
    assert "topics: /cam/depth" in cli("restore", bag, tmp_path / "out.mcap", "--range", "/sonar").stderr
    result = cli("restore", bag, tmp_path / "out.mcap", *options, "--topic", "/cam/image_raw")
    assert result.returncode == 0 and "warning" not in result.stderr


@pytest.mark.parametrize("options, cause", [(["--stereo"], "two cameras"), (["--range", "nowhere"], "no such file")])
def test_inapplicable_options_are_rejected(cli, photo_directory, tmp_path, options, cause):
    assert (
        cause in cli("restore", photo_directory, tmp_path / "out", *options).stderr and not (tmp_path / "out").exists()
    )
