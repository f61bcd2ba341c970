import numpy as np
import pytest
from helpers.common import compute_mean_abs_error
from PIL import Image, ImageDraw

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.io.image import image_io


@pytest.fixture
def mask():
    image = np.full((180, 320), 255, np.uint8)
    image[120:, 40:200] = 0
    return image


@pytest.mark.parametrize("look", ["clear", "natural", "vivid"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_masked_region_is_passed_through_and_ignored(underwater_frame, mask, look, dtype):
    restorer = Restorer(look=look, mask=mask, denoise=0)
    frame = underwater_frame.astype(dtype) * (np.iinfo(dtype).max // 255)
    other = frame.copy()
    other[mask == 0] = np.iinfo(dtype).max, 0, 0
    first = restorer.restore(frame)
    second = restorer.stream().restore(other, 0)
    assert np.array_equal(first[mask == 0], frame[mask == 0]) and np.array_equal(second[mask == 0], other[mask == 0])
    assert np.array_equal(first[:119], second[:119]) and np.array_equal(first[:, 201:], second[:, 201:])
    assert compute_mean_abs_error(first[:119], frame[:119]) > 0.03 * np.iinfo(dtype).max


@pytest.mark.parametrize(
    "file_format", ["1-bit", "palette", "jpeg", "zero and one", "16-bit", "layer", "twice the size"]
)
def test_mask_file_formats_match_array(tmp_path, underwater_frame, mask, file_format):
    layer = Image.new("RGBA", (320, 180))
    ImageDraw.Draw(layer).rectangle((40, 120, 199, 179), "black")
    grayscale = Image.fromarray(mask)
    image = {
        "1-bit": grayscale.convert("1"),
        "palette": grayscale.convert("P"),
        "jpeg": grayscale.convert("RGB"),
        "zero and one": Image.fromarray(mask // 255),
        "16-bit": Image.fromarray(mask.astype(np.uint16) * 257),
        "layer": layer,
        "twice the size": grayscale.resize((640, 360), Image.NEAREST),
    }[file_format]
    path = tmp_path / ("mask.jpg" if file_format == "jpeg" else "mask.png")
    image.save(path)
    assert np.array_equal(Restorer(mask=path).restore(underwater_frame), Restorer(mask=mask).restore(underwater_frame))


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (721, 1279)])
def test_mask_is_resized_to_any_frame(mask, shape):
    assert Restorer(mask=mask).restore(np.full((*shape, 3), 90, np.uint8)).shape == (*shape, 3)


def test_invalid_mask_raises_named_error(tmp_path):
    (tmp_path / "text.png").write_text("x")
    for invalid_mask, cause in (
        (tmp_path / "none.png", "not a readable image"),
        (tmp_path / "text.png", "not a readable image"),
        (np.zeros((4, 4)), "black all over"),
        (np.ones(4), "HxW"),
    ):
        with pytest.raises(PhysMambaError, match=f"mask.*{cause}"):
            Restorer(mask=invalid_mask)


def test_restore_command_applies_mask(cli, tmp_path, underwater_frame, mask):
    image_io.write_photo(tmp_path / "in.png", image_io.Photo(underwater_frame))
    Image.fromarray(mask).save(tmp_path / "mask.png")
    assert cli("restore", tmp_path / "in.png", tmp_path / "out.png", "--mask", tmp_path / "mask.png").returncode == 0
    assert np.array_equal(image_io.read_rgb(tmp_path / "out.png"), Restorer(mask=mask).restore(underwater_frame))
