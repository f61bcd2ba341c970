"""Samples of 10, 12 or 14 bits in 16-bit topics, photos and videos."""

import av
import numpy as np
import pytest
from helpers import mcap_files, message_builders
from helpers.common import compute_mean_abs_error, run_evaluate
from PIL import ImageCms

from phys_mamba_ros.io import sources
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.ros_messages import image_messages

SCENE = np.random.default_rng(0).integers(20, 256, (16, 24, 3), np.uint8).repeat(4, 0).repeat(4, 1)


def scale_scene(bits, exposure=1.0):
    return np.rint(SCENE / 255 * (2**bits - 1) * exposure).astype(np.uint16)


def read_frames(path):
    with sources.open_source(path) as source:
        return [image.rgb / 257 for _, image in source.iter_images()]


def decode_live(frames, encoding="rgb16"):
    decoder = image_messages.ImageDecoder("/camera", 0)
    return [
        decoder(message_builders.make_raw_image(frame, encoding), image_messages.IMAGE_MSGTYPE).rgb / 257
        for frame in frames
    ]


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("defect", [np.s_[10, 10], np.s_[0], np.s_[:, 5], np.s_[::16, ::16]])
def test_defective_pixels_do_not_change_the_bit_depth(tmp_path, bits, defect):
    frames = [scale_scene(bits) for _ in range(3)]
    frames[1][defect] = 65535
    expected = np.stack([SCENE] * 3)
    expected[1][defect] = 255
    topic = mcap_files.make_ros2_topic(
        image_messages.IMAGE_MSGTYPE, [message_builders.make_raw_image(frame, "rgb16") for frame in frames]
    )
    mcap_files.write_mcap(tmp_path / "dive.mcap", {"/camera/image_raw": topic})
    assert compute_mean_abs_error(decode_live(frames), expected) < 0.2
    assert compute_mean_abs_error(read_frames(tmp_path / "dive.mcap"), expected) < 0.2


def test_hot_pixel_in_a_bayer_mosaic_is_ignored():
    mosaic = np.full((64, 96), 2048, np.uint16)
    mosaic[10, 10] = 65535
    assert np.median(decode_live([mosaic], "bayer_rggb16")) == pytest.approx(127.5, abs=0.1)


def test_small_highlight_keeps_a_dark_frame_at_16_bits():
    frame = scale_scene(12)
    frame[10:14, 10:14] = 60000
    assert compute_mean_abs_error(decode_live([frame])[0], frame / 257) == 0


@pytest.mark.parametrize(("extension", "bits"), [("tif", 12), ("png", 10), ("png", 14), ("tif", 16)])
def test_photo_is_restored_at_its_bit_depth(cli, tmp_path, restorer, extension, bits):
    image_io.write_photo(path := tmp_path / f"reef.{extension}", image_io.Photo(scale_scene(bits)))
    assert cli("restore", path, tmp_path / "restored.png").returncode == 0
    assert compute_mean_abs_error(image_io.read_photo(tmp_path / "restored.png").rgb / 257, restorer.restore(SCENE)) < 1
    assert compute_mean_abs_error(image_io.read_rgb(path), SCENE) < 0.1
    (message,) = sources.iter_recorded_messages(path, 30)
    assert compute_mean_abs_error(image_messages.decode_image(message.data, message.msgtype).rgb, SCENE) < 0.1


def test_bits_option_overrides_detection_for_photos(cli, tmp_path):
    image_io.write_photo(path := tmp_path / "input/reef.tif", image_io.Photo(scale_scene(12)))
    assert cli("restore", path, tmp_path / "restored.tif", "--bits", 14, "--strength", 0).returncode == 0
    assert compute_mean_abs_error(image_io.read_photo(tmp_path / "restored.tif").rgb / 257, SCENE / 4) < 0.2
    assert "from 8 to 16" in cli("restore", path, tmp_path / "invalid.tif", "--bits", 4).stderr
    image_io.write_photo(tmp_path / "reference/reef.png", image_io.Photo(SCENE))
    for bits, is_equal in ((0, True), (16, False)):
        results, _ = run_evaluate(cli, tmp_path, tmp_path, "--no-lpips", "--no-baselines", "--bits", bits)
        assert (results["items"][0]["scores"]["raw"]["psnr"] > 40) == is_equal


def test_photos_of_one_size_share_a_bit_depth(tmp_path):
    for index, rgb in enumerate([scale_scene(14, 0.05), scale_scene(14), scale_scene(12)[:32]]):
        image_io.write_photo(tmp_path / f"{index}.png", image_io.Photo(rgb))
    for actual, expected in zip(read_frames(tmp_path), [SCENE * 0.05, SCENE, SCENE[:32]], strict=True):
        assert compute_mean_abs_error(actual, expected) < 0.1


def test_dark_photo_with_icc_profile_is_full_range(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    image_io.write_photo(tmp_path / "night.tif", image_io.Photo(scale_scene(12), metadata={"icc_profile": profile}))
    assert compute_mean_abs_error(read_frames(tmp_path / "night.tif")[0], scale_scene(12) / 257) == 0


def test_lossless_video_is_scaled_to_full_range(tmp_path):
    with av.open(str(tmp_path / "dive.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 30, width=96, height=64, pix_fmt="gray16le")
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scale_scene(12)[..., 0]), "gray16le")
        container.mux([*stream.encode(frame), *stream.encode()])
    assert compute_mean_abs_error(read_frames(tmp_path / "dive.mkv")[0], SCENE[..., :1]) < 0.5


def test_transparent_pixels_do_not_affect_bit_depth():
    rgb = scale_scene(12).copy()
    alpha = np.full(rgb.shape[:2], 65535, np.uint16)
    rgb[:, :16] = 65535
    alpha[:, :16] = 0
    assert image_io.detect_bit_depth(image_io.Photo(rgb, alpha)) == 12
