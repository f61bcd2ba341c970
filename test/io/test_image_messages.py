import os
import pickle
import struct
import subprocess
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
from helpers import message_builders
from helpers.common import compute_mean_abs_error
from hypothesis import given, settings
from hypothesis import strategies as st

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.ros_messages.image_messages import COMPRESSED_IMAGE_MSGTYPE, IMAGE_MSGTYPE, decode_image

RGB = cv2.resize(np.random.default_rng(0).integers(30, 220, (2, 3, 3), np.uint8), (96, 64))
ENCODINGS = message_builders.make_pixels_by_encoding(RGB)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decode_handles_row_padding_and_byte_order(encoding):
    mono = encoding.startswith("mono") or encoding == "8UC1"
    reference = decode_image(message_builders.make_raw_image(ENCODINGS[encoding], encoding), IMAGE_MSGTYPE)
    assert reference.mono == mono
    assert reference.header == (10**9, "optical")
    assert compute_mean_abs_error(reference.rgb, ENCODINGS["mono8"][..., None] if mono else RGB) < 2
    for row_padding, is_bigendian in ((5, False), (0, True), (8, True)):
        assert np.array_equal(
            decode_image(
                message_builders.make_raw_image(
                    ENCODINGS[encoding], encoding, row_padding=row_padding, is_bigendian=is_bigendian
                ),
                IMAGE_MSGTYPE,
            ).rgb,
            reference.rgb,
        )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decode_handles_zero_step_padding_rows_and_zstd(encoding):
    pixels = ENCODINGS[encoding]
    reference = decode_image(message_builders.make_raw_image(pixels, encoding), IMAGE_MSGTYPE).rgb
    padding = np.zeros(6 * pixels[0].nbytes, np.uint8)
    for changes in ({"step": 0}, {"data": np.append(np.frombuffer(pixels.tobytes(), np.uint8), padding)}):
        assert np.array_equal(
            decode_image(message_builders.make_raw_image(pixels, encoding, **changes), IMAGE_MSGTYPE).rgb, reference
        )
    if not encoding.startswith("nv"):
        assert np.array_equal(
            decode_image(message_builders.make_zstd_image(pixels, encoding), COMPRESSED_IMAGE_MSGTYPE).rgb, reference
        )


def test_decode_nv12_with_padding_rows_after_each_plane():
    planes = [np.pad(plane, ((0, len(plane) // 8), (0, 0))) for plane in np.split(ENCODINGS["nv12"], [64])]
    assert (
        compute_mean_abs_error(
            decode_image(
                message_builders.make_raw_image(ENCODINGS["nv12"], "nv12", data=np.vstack(planes).ravel()),
                IMAGE_MSGTYPE,
            ).rgb,
            RGB,
        )
        < 2
    )


@pytest.mark.parametrize(("step", "row_padding"), [(96, 0), (288, 0), (0, 0), (100, 4)])
def test_decode_nv24(step, row_padding):
    yuv = np.pad(cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV), ((0, 0), (0, row_padding), (0, 0)))
    data = np.append(yuv[..., 0], yuv[..., 1:])
    assert (
        compute_mean_abs_error(
            decode_image(
                message_builders.make_raw_image(RGB, "nv24", height=64, step=step, data=data), IMAGE_MSGTYPE
            ).rgb,
            RGB,
        )
        < 1
    )


@pytest.mark.parametrize(("label", "size"), [("yuv422", 2 * 96 * 64), ("rgb8", 0), ("mjpeg", 0)])
def test_decode_jpeg_with_raw_encoding(label, size):
    image = decode_image(
        message_builders.make_raw_image(
            RGB, label, data=np.frombuffer(message_builders.encode_image_file(RGB).ljust(size, b"\0"), np.uint8)
        ),
        IMAGE_MSGTYPE,
    )
    assert compute_mean_abs_error(image.rgb, RGB) < 2
    assert image.codec is None


def test_raw_pixels_with_jpeg_magic_are_decoded_as_raw():
    rgb = RGB.copy()
    rgb[0, :2] = (255, 216, 255), (224, 0, 16)
    assert np.array_equal(decode_image(message_builders.make_raw_image(rgb), IMAGE_MSGTYPE).rgb, rgb)


@pytest.mark.parametrize("codec", ["png", "tiff", "zstd"])
def test_lossless_codecs_round_trip(codec):
    image = image_messages.ImageFrame(image_messages.FrameHeader(5, "a"), RGB, False, codec)
    decoded = decode_image(image_messages.encode_compressed_image(image, 90, codec), COMPRESSED_IMAGE_MSGTYPE)
    assert np.array_equal(decoded.rgb, RGB)
    assert decoded._replace(rgb=0) == image._replace(rgb=0)


def test_rgb8_is_decoded_and_encoded_without_copy():
    data = message_builders.make_raw_image(RGB)
    image = decode_image(data, IMAGE_MSGTYPE)
    assert np.shares_memory(image.rgb, np.frombuffer(data, np.uint8))
    buffer = image_messages.ImageMessageBuffer(image)
    buffer.rgb[:] = 255 - RGB
    encoded = buffer.encode_image(image._replace(rgb=buffer.rgb))
    assert type(encoded) is bytes
    assert encoded == image_messages.encode_raw_image(image._replace(rgb=255 - RGB))
    assert np.shares_memory(buffer.rgb, np.frombuffer(encoded, np.uint8))
    assert buffer.encode_image(image) == image_messages.encode_raw_image(image)


def test_buffer_pixels_outlive_buffer():
    image = decode_image(message_builders.make_raw_image(RGB), IMAGE_MSGTYPE)
    pixels = image_messages.ImageMessageBuffer(image).rgb
    pixels[:] = RGB
    for _ in range(10):
        image_messages.ImageMessageBuffer(image).rgb[:] = 0
    assert np.array_equal(pixels, RGB)


def decode_16_bit_frames(frames, bits=0):
    decoder = image_messages.ImageDecoder("/camera", bits)
    return [
        decoder(message_builders.make_raw_image(frame.astype(np.uint16), "rgb16"), IMAGE_MSGTYPE).rgb / 257
        for frame in frames
    ]


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_bit_depth_is_inferred_after_black_frame(bits):
    scene = RGB / 255 * (2**bits - 1)
    black, lit, dim = decode_16_bit_frames([scene * 0, scene, scene / 20])
    assert not black.any()
    assert compute_mean_abs_error(lit, RGB) < 0.5
    assert compute_mean_abs_error(dim, RGB / 20) < 0.5


def test_dark_16_bit_frames_keep_constant_scale():
    frames = [RGB / RGB.max() * peak for peak in (16800, 15600, 900, 16800, 3900)]
    assert all(
        compute_mean_abs_error(decoded, frame / 257) < 0.01
        for decoded, frame in zip(decode_16_bit_frames(frames), frames, strict=True)
    )


def test_camera_mode_change_resets_bit_depth():
    assert compute_mean_abs_error(decode_16_bit_frames([RGB[:32] * 257.0, RGB / 255 * 4095])[1], RGB) < 0.5


def test_bits_overrides_inferred_bit_depth():
    assert compute_mean_abs_error(decode_16_bit_frames([RGB * 16.0], 16)[0], RGB / 16) < 0.1
    assert compute_mean_abs_error(decode_16_bit_frames([RGB * 16.0], 14)[0], RGB / 4) < 0.2
    with pytest.raises(PhysMambaError, match="from 8 to 16"):
        decode_16_bit_frames([RGB], 4)


def test_decode_nv12_with_step_including_chroma():
    assert (
        compute_mean_abs_error(
            decode_image(message_builders.make_raw_image(ENCODINGS["nv12"], "nv12", step=144), IMAGE_MSGTYPE).rgb, RGB
        )
        < 2
    )


@pytest.mark.parametrize(
    ("label", "data"),
    [
        *(
            (label, message_builders.encode_image_file(RGB))
            for label in ("jpg", "jpeg", "", "rgb8; jpeg compressed bgr8", "bgr8; jpeg compressed bgr8")
        ),
        ("png", message_builders.encode_image_file(RGB, ".png")),
        ("rgb16; png compressed bgr16", message_builders.encode_image_file(ENCODINGS["rgb16"], ".png")),
        ("rgb8; jpeg compressed rgb8", message_builders.encode_image_file(RGB[..., ::-1])),
        ("bayer_grbg8; png compressed ", message_builders.encode_image_file(ENCODINGS["bayer_grbg8"], ".png")),
        ("bgr8; tiff compressed ", message_builders.encode_image_file(RGB, ".tiff")),
        (
            "rgb8; tiff compressed ",
            message_builders.encode_image_file(RGB[..., ::-1], ".tiff"),
        ),  # image_transport converts nothing for TIFF.
        ("mjpeg", message_builders.encode_image_file(RGB) + bytes(100)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compressed_images_have_rgb_channel_order(label, data):
    assert (
        compute_mean_abs_error(
            decode_image(message_builders.make_compressed_image(data, label), COMPRESSED_IMAGE_MSGTYPE).rgb, RGB
        )
        < 2
    )


def test_bayer_jpeg_from_image_transport_is_mono():
    image = decode_image(
        message_builders.make_compressed_image(
            message_builders.encode_image_file(RGB[..., 1]), "bayer_rggb8; jpeg compressed mono8"
        ),
        COMPRESSED_IMAGE_MSGTYPE,
    )
    assert image.mono
    assert compute_mean_abs_error(image.rgb, RGB[..., [1, 1, 1]]) < 2


@pytest.mark.parametrize(
    ("data", "msgtype", "expected_error"),
    [
        (
            message_builders.make_raw_image(ENCODINGS["yuyv"], "rgb8"),
            IMAGE_MSGTYPE,
            "step is 192 but a rgb8 row of 96 pixels takes 288",
        ),
        (
            message_builders.make_compressed_image(b"OggS", "theora"),
            COMPRESSED_IMAGE_MSGTYPE,
            "'theora' is not supported",
        ),
        (
            message_builders.make_compressed_image(
                message_builders.encode_image_file(np.ones((8, 8), np.float32), ".tiff"), "tiff"
            ),
            COMPRESSED_IMAGE_MSGTYPE,
            "measurements",
        ),
        (message_builders.make_compressed_image(bytes([8, 0, 0, 0] * 9), "zstd"), COMPRESSED_IMAGE_MSGTYPE, "damaged"),
        (message_builders.make_zstd_image(ENCODINGS["mono16"], "16UC1"), COMPRESSED_IMAGE_MSGTYPE, "is depth"),
        (message_builders.make_raw_image(ENCODINGS["rgba8"], "rgb8", step=0), IMAGE_MSGTYPE, "step is 0"),
        (
            message_builders.make_raw_image(ENCODINGS["rgba8"][:48], "rgb8", step=288),
            IMAGE_MSGTYPE,
            "data has 18432 bytes",
        ),
        (
            message_builders.make_raw_image(
                RGB, "yuv422", data=np.frombuffer(message_builders.encode_image_file(RGB)[:-99], np.uint8)
            ),
            IMAGE_MSGTYPE,
            "cut short",
        ),
        (message_builders.make_raw_image(RGB, data=RGB.ravel()[:-1]), IMAGE_MSGTYPE, "data has 18431 bytes"),
        (message_builders.make_raw_image(ENCODINGS["rgba8"], "rgb8", step=288), IMAGE_MSGTYPE, "data has 24576 bytes"),
        (message_builders.make_raw_image(ENCODINGS["mono16"], "16UC1"), IMAGE_MSGTYPE, "16UC1 is depth"),
        (message_builders.make_raw_image(ENCODINGS["yuyv"][:, :-1], "yuyv"), IMAGE_MSGTYPE, "odd size"),
        (message_builders.make_raw_image(RGB, width=30000, height=30000), IMAGE_MSGTYPE, "8K"),
        (message_builders.make_raw_image(RGB)[:30], IMAGE_MSGTYPE, "not a valid"),
        (
            message_builders.make_compressed_image(b"x", "16UC1; compressedDepth png"),
            COMPRESSED_IMAGE_MSGTYPE,
            "is depth",
        ),
        (
            message_builders.make_compressed_image(message_builders.encode_image_file(RGB)[:-200]),
            COMPRESSED_IMAGE_MSGTYPE,
            "cut short",
        ),
        (
            message_builders.make_compressed_image(message_builders.encode_image_file(RGB, ".png")[:-200]),
            COMPRESSED_IMAGE_MSGTYPE,
            "damaged",
        ),
        (message_builders.make_compressed_image(b""), COMPRESSED_IMAGE_MSGTYPE, "not a readable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_frame_error_names_cause(data, msgtype, expected_error):
    with pytest.raises(PhysMambaError, match=expected_error):
        decode_image(data, msgtype)


@pytest.mark.parametrize("side", [9000, 60000])
def test_oversized_jpeg_is_rejected_from_header(side):
    data = message_builders.encode_image_file(RGB).replace(
        struct.pack(">BHH", 8, 64, 96), struct.pack(">BHH", 8, side, side), 1
    )
    decode_image(
        message_builders.make_compressed_image(message_builders.encode_image_file(RGB)), COMPRESSED_IMAGE_MSGTYPE
    )
    tracemalloc.start()
    with pytest.raises(PhysMambaError, match="8K"):
        decode_image(message_builders.make_compressed_image(data), COMPRESSED_IMAGE_MSGTYPE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    st.sampled_from([*ENCODINGS, ".jpg", ".png"]),
    st.lists(st.tuples(st.integers(0, 250), st.integers(0, 255)), max_size=4),
)
def test_corrupt_message_decodes_or_raises_phys_mamba_error(encoding, edits):
    msgtype = IMAGE_MSGTYPE if encoding in ENCODINGS else COMPRESSED_IMAGE_MSGTYPE
    data = bytearray(
        message_builders.make_raw_image(ENCODINGS[encoding], encoding)
        if msgtype == IMAGE_MSGTYPE
        else message_builders.make_compressed_image(message_builders.encode_image_file(RGB, encoding))
    )
    for position, value in edits:
        data[position % 60 if msgtype == IMAGE_MSGTYPE else position] = value
    try:
        image = decode_image(bytes(data), msgtype)
    except PhysMambaError:
        return
    assert decode_image(image_messages.encode_raw_image(image), IMAGE_MSGTYPE).header == image.header


CV_BRIDGE_SCRIPT = """
import pickle, sys
from cv_bridge import CvBridge
from sensor_msgs.msg import CompressedImage, Image
out = []
for fields in pickle.load(sys.stdin.buffer):
    if "format" in fields:
        out.append(CvBridge().compressed_imgmsg_to_cv2(CompressedImage(**fields), "rgb8").tobytes())
    else:
        wide = "rgb16" if fields["encoding"].endswith("16") else "rgb8"
        rgb = CvBridge().imgmsg_to_cv2(Image(**fields), wide)
        out.append((rgb if wide == "rgb8" else (rgb / 257).round().astype("u1")).tobytes())
pickle.dump(out, sys.stdout.buffer)
"""


def test_decoding_and_encoding_match_cv_bridge():
    system_environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    for python, environment in (("/usr/bin/python3", system_environment), (sys.executable, None)):
        if (
            subprocess.run(
                [python, "-c", "import cv_bridge.boost.cv_bridge_boost"], env=environment, capture_output=True
            ).returncode
            == 0
        ):
            break
    else:
        pytest.skip("cv_bridge is not installed (Debian: python3-cv-bridge)")
    # cv_bridge has no conversion for these.
    unknown = ("nv12", "nv21", "uyvy", "yuyv", "yuv422_yuy2", "8UC1", "8UC3")
    cases = [
        (message_builders.make_raw_image(pixels, name, is_bigendian=name.endswith("16")), IMAGE_MSGTYPE)
        for name, pixels in ENCODINGS.items()
        if name not in unknown
    ]
    for image in (
        decode_image(message_builders.make_raw_image(RGB), IMAGE_MSGTYPE),
        decode_image(message_builders.make_raw_image(ENCODINGS["mono8"], "mono8"), IMAGE_MSGTYPE),
    ):
        cases.append((image_messages.encode_raw_image(image), IMAGE_MSGTYPE))
    cases += [
        (
            image_messages.encode_compressed_image(image._replace(rgb=RGB, mono=False), 90, codec),
            COMPRESSED_IMAGE_MSGTYPE,
        )
        for codec in ("jpeg", "png")
    ]
    message_fields = [
        {
            name: bytes(value) if name == "data" else value
            for name, value in vars(parsed).items()
            if name not in ("header", "__msgtype__")
        }
        for parsed in (image_messages.get_standard_typestore().deserialize_cdr(*case) for case in cases)
    ]
    result = subprocess.run(
        [python, "-c", CV_BRIDGE_SCRIPT], input=pickle.dumps(message_fields), env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    for case, fields, bridge_pixels in zip(cases, message_fields, pickle.loads(result.stdout), strict=True):
        error = decode_image(*case).rgb.ravel().astype(int) - np.frombuffer(bridge_pixels, np.uint8)
        assert np.abs(error).max() <= 1, fields.get("encoding")
