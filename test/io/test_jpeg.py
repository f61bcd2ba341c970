import io

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from phys_mamba_ros.io.image import jpeg


def decode_with_ffmpeg(data):
    return av.CodecContext.create("mjpeg", "r").decode(av.Packet(data))[0].to_ndarray(format="rgb24")


@pytest.mark.parametrize(
    ("shape", "threads"),
    [
        ((720, 1280, 3), 2),
        ((1081, 1919, 3), 4),
        ((1081, 1919), 3),
        ((2160, 1600, 3), 12),  # The restart markers' numbers wrap around.
        ((2200, 4000), 2),  # Half of it has more blocks than a restart interval can count.
        ((40, 16000, 3), 4),
    ],
)
def test_multi_threaded_encoding_decodes_to_identical_pixels(shape, threads):
    small = np.random.default_rng(0).integers(0, 256, (4, 160, *shape[2:]), np.uint8)
    pixels = cv2.resize(small, shape[1::-1])
    single_threaded = jpeg.encode_jpeg(pixels, 85)
    multi_threaded = jpeg.encode_jpeg(pixels, 85, threads)
    assert b"\xff\xd0" in multi_threaded and b"\xff\xd0" not in single_threaded
    decoded = np.asarray(Image.open(io.BytesIO(multi_threaded)))
    assert np.array_equal(decoded, Image.open(io.BytesIO(single_threaded))) and cv2.PSNR(decoded, pixels) > 25
    assert np.array_equal(decode_with_ffmpeg(multi_threaded), decode_with_ffmpeg(single_threaded))


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}]
)
def test_decode_jpeg_matches_pillow(options):
    stream = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (37, 51, 3), np.uint8)).save(stream, "JPEG", **options)
    assert np.array_equal(jpeg.decode_jpeg(stream.getvalue()), Image.open(stream))
