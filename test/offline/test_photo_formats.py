"""Camera RAW, ICC profiles, TIFF overviews and transparency."""

import io
import os
import struct

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers.common import compute_mean_abs_error
from helpers.raw_files import decode_srgb, write_dng
from PIL import Image, ImageCms
from PIL.ExifTags import GPS, IFD, Base

from phys_mamba_ros.io.image import icc, image_io
from phys_mamba_ros.io.image.raw_metadata import extract_raw_metadata

CAPTURE_TAGS = {Base.DateTimeOriginal: "2024:05:06 07:08:09", Base.FocalLength: 4.5}
GPS_TAGS = {GPS.GPSLatitudeRef: "S", GPS.GPSLatitude: (16.0, 30.0, 1.5)}
D65 = (0.3127, 0.3290, 1.0)
PRIMARIES = {
    "srgb": [(0.64, 0.33), (0.30, 0.60), (0.15, 0.06)],
    "adobe": [(0.64, 0.33), (0.21, 0.71), (0.15, 0.06)],
    "bt2020": [(0.708, 0.292), (0.170, 0.797), (0.131, 0.046)],
}


@pytest.fixture
def scene(underwater_frame):
    return cv2.blur(underwater_frame[60:156, :128], (7, 7))


def build_exif(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def build_camera_exif(orientation=1):
    exif_tags = CAPTURE_TAGS | {Base.MakerNote: bytes(100)}
    return build_exif(
        {Base.Model: "Abyss 3", Base.Orientation: orientation, IFD.Exif: exif_tags, IFD.GPSInfo: GPS_TAGS}
    )


def assert_developed_exif(exif):
    assert exif[Base.Model] == "Abyss 3"
    assert not {Base.Orientation, Base.DNGVersion, Base.ColorMatrix1} & set(exif)
    assert exif.get_ifd(IFD.Exif) == CAPTURE_TAGS | {Base.ColorSpace: 1}
    assert exif.get_ifd(IFD.GPSInfo) == GPS_TAGS


@pytest.mark.parametrize("suffix", [".tif", ".jpg"])
def test_dng_is_restored_upright_with_metadata(cli, tmp_path, restorer, scene, suffix):
    write_dng(tmp_path / "a.DNG", decode_srgb(scene / 255), build_camera_exif(orientation=6))
    assert cli("restore", tmp_path / "a.DNG", tmp_path / f"b{suffix}").returncode == 0
    expected = restorer.restore(np.rot90(scene, -1).copy())
    assert compute_mean_abs_error(image_io.read_rgb(tmp_path / f"b{suffix}"), expected) < 4
    assert_developed_exif(Image.open(tmp_path / f"b{suffix}").getexif())


def test_dng_keeps_weak_red_and_does_not_adapt_exposure(tmp_path):
    linear = np.full((64, 256, 3), 0.1)
    linear[..., 0] = np.linspace(0.001, 0.003, 256)  # Seven 8-bit levels.
    write_dng(tmp_path / "a.dng", linear)
    rgb = image_io.read_photo(tmp_path / "a.dng").rgb[8:-8, 8:-8]
    assert len(np.unique(rgb[..., 0])) > 25
    assert np.allclose(decode_srgb(rgb / 65535), linear[8:-8, 8:-8], rtol=0.02, atol=1e-4)


def test_raw_files_in_a_directory_get_distinct_names(cli, tmp_path, scene):
    for name in ("pair.dng", "single.dng"):
        write_dng(tmp_path / "in" / name, decode_srgb(scene / 255))
    image_io.write_photo(tmp_path / "in/pair.JPG", image_io.Photo(scene))
    assert cli("restore", tmp_path / "in", tmp_path / "tif").returncode == 0
    assert [path.name for path in image_io.find_images(tmp_path / "tif")] == ["pair.JPG", "pair.tif", "single.tif"]
    assert tifffile.imread(tmp_path / "tif/single.tif").dtype == np.uint16
    assert cli("restore", tmp_path / "in", tmp_path / "jpg", "--raw-format", "jpg").returncode == 0
    assert [path.name for path in image_io.find_images(tmp_path / "jpg")] == ["pair.JPG", "pair.dng.jpg", "single.jpg"]
    assert cli("restore", tmp_path / "in/single.dng", tmp_path).returncode == 0
    assert (tmp_path / "single.tif").read_bytes() == (tmp_path / "tif/single.tif").read_bytes()
    assert "--raw-format is 'dng'" in cli("restore", tmp_path / "in", tmp_path / "x", "--raw-format", "dng").stderr


@pytest.mark.parametrize(
    ("name", "advice"), [("a.GPR", "gpr_tools"), ("a.nef", "this NEF file"), ("a.dng", "DNG file")]
)
def test_unreadable_raw_is_rejected_with_advice(cli, tmp_path, scene, name, advice):
    write_dng(tmp_path / name, scene / 255)
    os.truncate(tmp_path / name, 10_000 if name == "a.dng" else 16)
    result = cli("restore", tmp_path / name, tmp_path / "b.tif")
    assert result.returncode == 1
    assert advice in result.stderr
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("container", ["orf", "raf", "rw2", "cr3"])
def test_metadata_is_extracted_from_maker_containers(container):
    tiff = build_camera_exif().removeprefix(b"Exif\0\0")
    boxes = {b"CMT1": {Base.Model: "Abyss 3"}, b"CMT2": CAPTURE_TAGS, b"CMT4": GPS_TAGS}
    data = {
        "orf": tiff[:2] + b"OR" + tiff[4:],
        "raf": b"FUJIFILMCCD-RAW " + bytes(144) + tiff,
        "rw2": b"IIU\0" + bytes(1500) + tiff,
        "cr3": b"\0\0\0\x18ftypcrx " + b"".join(name + build_exif(tags)[6:] for name, tags in boxes.items()),
    }[container]
    metadata = extract_raw_metadata(data + b'<x:xmpmeta tiff:Orientation="6"></x:xmpmeta>')
    exif = Image.Exif()
    exif.load(metadata["exif"])
    assert_developed_exif(exif)
    assert metadata["xmp"] == b'<x:xmpmeta tiff:Orientation="1"></x:xmpmeta>'


def test_raw_iptc_is_kept_when_declared_as_integers():
    records = b"\x1c\x02\x78\x00\x07Reef 12"
    stream = io.BytesIO()
    tifffile.imwrite(stream, np.zeros((2, 2), np.uint8), extratags=[(33723, "I", 3, np.frombuffer(records, "<u4"))])
    assert extract_raw_metadata(stream.getvalue())["iptc"] == records


def compute_rgb_to_xyz(name):
    x, y = np.transpose(PRIMARIES[name])
    primaries = np.array([x, y, 1 - x - y])
    return primaries * np.linalg.solve(primaries, np.array([D65[0], D65[1], 1 - D65[0] - D65[1]]) / D65[1])


def encode_in_color_space(rgb, name, gamma):
    """Return uint8 sRGB as values from 0 to 1 in another colour space, and that space's ICC profile."""
    linear = decode_srgb(rgb / 255) @ np.linalg.solve(compute_rgb_to_xyz(name), compute_rgb_to_xyz("srgb")).T
    primaries = [value for x, y in PRIMARIES[name] for value in (x, y, 1.0)]
    profile = imagecodecs.cms_profile("rgb", whitepoint=D65, primaries=primaries, gamma=gamma)
    return linear.clip(0, 1) ** (1 / gamma), profile


@pytest.mark.parametrize(
    ("name", "gamma", "dtype"), [("bt2020", 1.8, np.uint16), ("srgb", 1.0, np.uint16), ("adobe", 2.2, np.uint8)]
)
def test_icc_profile_is_applied_once(cli, tmp_path, scene, name, gamma, dtype):
    encoded, profile = encode_in_color_space(scene, name, gamma)
    tifffile.imwrite(tmp_path / "a.tif", np.rint(encoded * np.iinfo(dtype).max).astype(dtype), iccprofile=profile)
    assert cli("restore", tmp_path / "a.tif", tmp_path / "b.png", "--strength", 0).returncode == 0
    output = Image.open(tmp_path / "b.png")
    assert "sRGB" in ImageCms.getProfileDescription(io.BytesIO(output.info["icc_profile"]))
    for actual in (output, image_io.read_rgb(tmp_path / "b.png")):
        assert compute_mean_abs_error(actual, scene) < (0.1 if dtype == np.uint16 else 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_matrix_transform_matches_littlecms(scene, dtype):
    _, profile = encode_in_color_space(scene, "bt2020", 1.8)
    white = np.iinfo(dtype).max
    pixels = np.random.default_rng(0).integers(0, white + 1, (37, 50, 3), dtype)
    expected = imagecodecs.cms_transform(
        pixels, profile, icc.create_profile("srgb"), intent=1, flags=imagecodecs.CMS.FLAGS.NOOPTIMIZE
    )
    actual = icc._fit_matrix_transform(profile).convert_pixels(pixels)
    assert np.abs(actual.astype(int) - expected).max() <= (1 if dtype == np.uint8 else 50)


def test_adobe_rgb_is_recognized_from_exif(tmp_path, scene):
    encoded, _ = encode_in_color_space(scene, "adobe", 2.2)
    exif = build_exif({IFD.Exif: {Base.ColorSpace: 0xFFFF, IFD.Interop: {Base.InteropIndex: "R03"}}})
    Image.fromarray(np.rint(encoded * 255).astype(np.uint8)).save(tmp_path / "a.png", exif=exif)
    photo = image_io.read_photo(tmp_path / "a.png")
    assert compute_mean_abs_error(photo.rgb, scene) < 1
    image_io.write_photo(tmp_path / "b.png", photo)
    assert np.array_equal(image_io.read_rgb(tmp_path / "b.png"), photo.rgb)


def test_gray_profile_is_applied(tmp_path, scene):
    linear = np.rint(decode_srgb(scene[..., 1] / 255) * 65535).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", linear, iccprofile=imagecodecs.cms_profile("gray", whitepoint=D65, gamma=1.0))
    assert compute_mean_abs_error(image_io.read_rgb(tmp_path / "a.tif"), scene[..., 1:2]) < 0.1


@pytest.mark.parametrize("profile", [b"not a profile", struct.pack("16x4s200x", b"RGB ")], ids=["text", "header"])
def test_damaged_profile_is_reported_and_ignored(tmp_path, scene, caplog, profile):
    Image.fromarray(scene).save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(image_io.read_rgb(tmp_path / "a.png"), scene)
    assert "a.png: ignoring the ICC profile" in caplog.text


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("strides", [(1, 2, 4), (4, 1)])
@pytest.mark.parametrize("options", [{"bigtiff": True}, {"byteorder": ">"}])
def test_tiff_overviews_are_ignored(tmp_path, scene, scale, strides, options):
    with tifffile.TiffWriter(tmp_path / "a.tif", **options) as tiff:
        for stride in strides:
            tiff.write(scene[::stride, ::stride] * scale, subfiletype=0 if stride == 1 else 1, metadata=None)
    assert np.array_equal(image_io.read_photo(tmp_path / "a.tif").rgb, scene * scale)


def test_tiff_mask_becomes_alpha(tmp_path, scene):
    is_opaque = np.tri(*scene.shape[:2], dtype=bool)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(scene, metadata=None)
        tiff.write(is_opaque, subfiletype=4, photometric="mask", tile=(32, 32), compression="zlib", metadata=None)
        tiff.write(scene[::2, ::2], subfiletype=1, metadata=None)
    assert np.array_equal(image_io.read_photo(tmp_path / "a.tif").alpha, is_opaque * 255)


@pytest.mark.parametrize("options", [[], ["--lock"]])
def test_transparent_pixels_do_not_affect_the_result(cli, tmp_path, underwater_frame, options):
    alpha = np.full(underwater_frame.shape[:2], 255, np.uint8)
    alpha[:, 200:] = 0
    alpha[::9, ::7] = 0
    results = []
    for index, color in enumerate([(0, 0, 0), (255, 0, 255)]):
        rgb = np.where(alpha[..., None] > 0, underwater_frame, np.uint8(color))
        image_io.write_photo(tmp_path / f"{index}.png", image_io.Photo(rgb, alpha))
        assert cli("restore", tmp_path / f"{index}.png", tmp_path / f"out{index}.png", *options).returncode == 0
        photo = image_io.read_photo(tmp_path / f"out{index}.png")
        assert np.array_equal(photo.alpha, alpha)
        assert (photo.rgb[alpha == 0] == color).all()
        results.append(photo.rgb[alpha > 0])
    assert np.array_equal(*results)
    assert compute_mean_abs_error(results[0], underwater_frame[alpha > 0]) > 10
