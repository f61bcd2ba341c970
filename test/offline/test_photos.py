import errno
import os
import struct

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers.common import compute_mean_abs_error
from helpers.heic_files import write_heic
from PIL import Image, ImageCms, ImageOps, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.utils.files import list_visible_files


def build_camera_exif(orientation):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    exif[Base.Model] = "Abyss 3"
    exif[IFD.Exif] = {Base.DateTimeOriginal: "2024:05:06 07:08:09", Base.FocalLength: 4.5, Base.LensModel: "Dome"}
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "S", GPS.GPSLatitude: (16.0, 30.0, 1.5)}
    return exif.tobytes()


def assert_camera_exif(path):
    exif = Image.open(path).getexif()
    assert exif[Base.Model] == "Abyss 3" and exif.get(Base.Orientation, 1) == 1
    assert exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] == "2024:05:06 07:08:09"
    assert (exif.get_ifd(IFD.Exif)[Base.FocalLength], exif.get_ifd(IFD.Exif)[Base.LensModel]) == (4.5, "Dome")
    assert exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (16, 30, 1.5)


@pytest.mark.parametrize("suffix", [".JPG", ".png", ".tiff", ".webp"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_restore_keeps_exif_and_profile_and_applies_orientation(
    cli, tmp_path, restorer, underwater_frame, suffix, orientation
):
    source = tmp_path / f"海底{suffix}"
    target = tmp_path / f"дно{suffix}"
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(underwater_frame).save(source, exif=build_camera_exif(orientation), icc_profile=profile)
    assert cli("restore", source, target).returncode == 0
    assert_camera_exif(target)
    assert Image.open(target).info["icc_profile"] == profile
    upright = np.array(ImageOps.exif_transpose(Image.open(source.open("rb"))))
    assert upright.shape[0] == (180 if orientation == 1 else 320)
    assert compute_mean_abs_error(Image.open(target), restorer.restore(upright)) <= (3 if suffix == ".JPG" else 0)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("scale", [1, 257])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_photo_applies_orientation(tmp_path, underwater_frame, suffix, scale, orientation):
    Image.fromarray(underwater_frame).save(tmp_path / "expected.png", exif=build_camera_exif(orientation))
    pixels = underwater_frame if scale == 1 else underwater_frame.astype(np.uint16) * scale
    image_io.write_photo(
        tmp_path / f"a{suffix}", image_io.Photo(pixels, metadata={"exif": build_camera_exif(orientation)})
    )
    photo = image_io.read_photo(tmp_path / f"a{suffix}")
    assert np.array_equal(photo.rgb // scale, ImageOps.exif_transpose(Image.open(tmp_path / "expected.png")))
    image_io.write_photo(tmp_path / f"b{suffix}", photo)
    assert_camera_exif(tmp_path / f"b{suffix}")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bits_and_alpha_are_kept(cli, tmp_path, restorer, suffix, channels):
    pixels = np.random.default_rng(0).integers(0, 65536, (40, 50, channels), np.uint16)
    cv2.imwrite(str(tmp_path / f"a{suffix}"), pixels)
    assert cli("restore", tmp_path / f"a{suffix}", tmp_path / f"b{suffix}").returncode == 0
    out = np.atleast_3d(cv2.imread(str(tmp_path / f"b{suffix}"), cv2.IMREAD_UNCHANGED))
    order = [0, 0, 0] if channels == 1 else [2, 1, 0]
    assert out.shape == pixels.shape and np.array_equal(out[..., 3:], pixels[..., 3:])
    assert np.array_equal(out[..., order], restorer.restore(pixels[..., order]))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", ".jpg"), ("LA", ".png"), ("LA", ".tif"), ("P", ".png"), ("P", ".bmp"), ("1", ".png"), ("CMYK", ".jpg"),
     ("CMYK", ".tif"), ("RGBA", ".png"), ("RGBA", ".webp"), ("RGBA", ".tif")],
)  # fmt: skip
def test_restore_accepts_color_mode(cli, tmp_path, restorer, underwater_frame, mode, suffix):
    image = Image.fromarray(underwater_frame).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(underwater_frame[::-1, :, 1]))
    image.save(tmp_path / f"a{suffix}")
    assert cli("restore", tmp_path / f"a{suffix}", tmp_path / f"b{suffix}").returncode == 0
    before, after = (np.array(Image.open(tmp_path / f"{name}{suffix}").convert("RGBA")) for name in "ab")
    assert compute_mean_abs_error(after[..., :3], restorer.restore(before[..., :3])) < 3
    assert np.array_equal(after[..., 3], before[..., 3])


def test_directory_job_keeps_names_and_skips_invalid_files(cli, tmp_path, underwater_frame):
    valid_names = ["a.JPEG", "day 2/b [1].png", "day 2/deep/c.bmp"]
    for name in valid_names:
        image_io.write_photo(tmp_path / "in" / name, image_io.Photo(underwater_frame))
    for name in ("._a.jpg", "Thumbs.db", "notes.txt", "dive.mcap"):
        (tmp_path / "in" / name).write_text("not a photo")
    (tmp_path / "in/cut.jpg").write_bytes((tmp_path / "in/a.JPEG").read_bytes()[:3000])
    Image.fromarray(underwater_frame).save(
        tmp_path / "in/pages.tif", save_all=True, append_images=[Image.fromarray(underwater_frame)]
    )
    (tmp_path / "in/zeros.jpg").write_bytes((tmp_path / "in/a.JPEG").read_bytes()[:-3000] + bytes(3000))
    result = cli("restore", tmp_path / "in", tmp_path / "out")
    assert result.returncode == 1 and "cut.jpg" in result.stderr and "pages.tif: it holds several" in result.stderr
    assert "._a" not in result.stderr and "leaving out 2 files that are not photos" in result.stderr
    assert [str(path.relative_to(tmp_path / "out")) for path in list_visible_files(tmp_path / "out")] == valid_names


def test_restore_protects_input_and_existing_output(cli, tmp_path, underwater_frame):
    source = tmp_path / "in/a.png"
    target = tmp_path / "b.png"
    image_io.write_photo(source, image_io.Photo(underwater_frame))
    before = source.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path / "in")
    for arguments in (
        (source, source),
        (source, source.parent),
        (source.parent, tmp_path / "link"),
        (source.parent, source.parent / "x"),
    ):
        assert "apart from the input" in cli("restore", *arguments, "--force").stderr
    target.write_text("mine")
    assert "--force" in cli("restore", source, target).stderr and target.read_text() == "mine"
    assert cli("restore", source, target, "--force", "--side-by-side").returncode == 0
    assert np.array_equal(image_io.read_rgb(target)[:, :320], underwater_frame) and source.read_bytes() == before


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_failed_write_preserves_existing_output(cli, tmp_path, underwater_frame, monkeypatch, failure):
    image_io.write_photo(tmp_path / "a.png", image_io.Photo(underwater_frame))
    (tmp_path / "b.png").write_text("old")

    def raise_failure(_):
        raise failure

    monkeypatch.setattr(os, "fsync", raise_failure)
    assert cli("restore", tmp_path / "a.png", tmp_path / "b.png", "--force").returncode != 0
    assert sorted(os.listdir(tmp_path)) == ["a.png", "b.png"] and (tmp_path / "b.png").read_text() == "old"


def test_exif_thumbnail_is_removed(cli, tmp_path, underwater_frame):
    ifd0 = struct.pack("<IHHHII", 8, 1, Base.Orientation, 3, 1, 1)
    ifd1 = struct.pack("<IHHHII", 26, 1, Base.JpegIFOffset, 4, 1, 44)
    Image.fromarray(underwater_frame).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + ifd0 + ifd1 + bytes(8))
    assert cli("restore", tmp_path / "a.jpg", tmp_path / "b.jpg").returncode == 0
    before, after = (Image.open(tmp_path / name).getexif() for name in ("a.jpg", "b.jpg"))
    assert before.get_ifd(IFD.IFD1) and not after.get_ifd(IFD.IFD1) and after[Base.Orientation] == 1


def test_unsupported_conversions_are_rejected(cli, tmp_path, underwater_frame):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((3, 8, 8), np.uint16), photometric="rgb", planarconfig="separate")
    assert "separate planes" in cli("restore", tmp_path / "a.tif", tmp_path / "b.tif").stderr
    image_io.write_photo(tmp_path / "frames/1.png", image_io.Photo(underwater_frame))
    assert "needs a directory" in cli("restore", tmp_path / "frames", tmp_path / "out.mcap").stderr


@pytest.mark.parametrize("suffix", [".jpg", ".HEIC"])
def test_tiled_heic_keeps_pixels_and_exif(cli, tmp_path, underwater_frame, suffix):
    underwater_frame = cv2.blur(underwater_frame, (5, 5))
    write_heic(tmp_path / "a.heic", underwater_frame, exif=build_camera_exif(6), tile_size=128)
    assert b"grid" in (tmp_path / "a.heic").read_bytes()
    assert cli("restore", tmp_path / "a.heic", tmp_path / f"b{suffix}", "--strength", 0).returncode == 0
    assert compute_mean_abs_error(image_io.read_rgb(tmp_path / f"b{suffix}"), np.rot90(underwater_frame, -1)) < 2
    assert_camera_exif(tmp_path / f"b{suffix}")


@pytest.mark.parametrize("name", ["a.heic", "a.mp4"])
def test_heic_is_not_decoded_as_video(cli, tmp_path, underwater_frame, name):
    write_heic(tmp_path / name, underwater_frame, tile_size=128)
    result = cli("restore", tmp_path / name, tmp_path / "b.mp4")
    assert result.returncode == 1 and os.listdir(tmp_path) == [name]


def test_read_photo_selects_primary_heic_image(tmp_path, underwater_frame):
    heif_file = pillow_heif.from_pillow(Image.fromarray(underwater_frame[:64, :64]))
    heif_file.add_from_pillow(Image.fromarray(underwater_frame))
    heif_file.save(tmp_path / "a.heic", primary_index=1)
    assert image_io.read_photo(tmp_path / "a.heic").rgb.shape == underwater_frame.shape


def test_10_bit_heic_keeps_bit_depth(tmp_path):
    ramp = np.linspace(20000, 24000, 64).astype(np.uint16)[None, :, None].repeat(64, 0).repeat(3, 2)
    write_heic(tmp_path / "a.heic", ramp)
    image_io.write_photo(tmp_path / "b.heic", image_io.read_photo(tmp_path / "a.heic"))
    rgb = image_io.read_photo(tmp_path / "b.heic").rgb
    assert compute_mean_abs_error(rgb, ramp) < 128 and len(np.unique(rgb)) > 40


def test_iptc_round_trips_through_supported_formats(cli, tmp_path, underwater_frame):
    fields = [(120, b"North wall"), (25, b"kelp"), (25, b"urchin")]
    records = b"".join(b"\x1c\x02" + struct.pack(">BH", tag, len(text)) + text for tag, text in fields)
    words = np.frombuffer(records.ljust(36, b"\0"), "<u4")  # As Photoshop types the tag.
    tifffile.imwrite(tmp_path / "0.tif", underwater_frame, extratags=[(33723, "I", len(words), words)])
    names = ["0.tif", "1.jpg", "2.png", "3.tif", "4.jpg"]
    for source, target in zip(names, names[1:], strict=False):
        assert cli("restore", tmp_path / source, tmp_path / target).returncode == 0
    for name in ("1.jpg", "3.tif", "4.jpg"):
        actual = IptcImagePlugin.getiptcinfo(Image.open(tmp_path / name))
        assert actual == {(2, 120): b"North wall", (2, 25): [b"kelp", b"urchin"]}
    assert "cannot store IPTC" in cli("restore", tmp_path / "4.jpg", tmp_path / "5.webp").stderr


def test_comments_and_png_texts_are_kept(tmp_path, underwater_frame):
    texts = PngImagePlugin.PngInfo()
    texts.add_text("Title", "Récif")
    texts.add_text("Comment", "Dive 4")
    Image.fromarray(underwater_frame).save(tmp_path / "a.png", pnginfo=texts)
    for name in ("b.png", "b.jpg"):
        image_io.write_photo(tmp_path / name, image_io.read_photo(tmp_path / "a.png"))
    assert Image.open(tmp_path / "b.png").text == {"Title": "Récif", "Comment": "Dive 4"}
    assert image_io.read_photo(tmp_path / "b.jpg").metadata == {"comment": b"Dive 4"}
