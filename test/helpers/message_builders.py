"""Builds image messages as drivers do, without the package's own encoder."""

import gzip
import struct
from fractions import Fraction

import av
import cv2
import numpy as np

from phys_mamba_ros.io.ros_messages.image_messages import (
    CAMERA_INFO_MSGTYPE,
    COMPRESSED_IMAGE_MSGTYPE,
    IMAGE_MSGTYPE,
    get_standard_typestore,
)

MESSAGE_TYPES = get_standard_typestore().types
SCENE_IMAGE = cv2.resize(np.random.default_rng(0).integers(30, 220, (3, 6, 3), np.uint8), (192, 64))
PANNING_FRAMES = [SCENE_IMAGE[:, 5 * index : 5 * index + 96] for index in range(14)]  # A camera that pans.


def make_header(stamp):
    time = MESSAGE_TYPES["builtin_interfaces/msg/Time"](*divmod(round(stamp * 1e9), 10**9))
    return MESSAGE_TYPES["std_msgs/msg/Header"](time, "optical")


def make_raw_image(pixels, encoding="rgb8", stamp=1.0, row_padding=0, is_bigendian=False, **changes):
    rows = (
        pixels.astype(pixels.dtype.newbyteorder(">" if is_bigendian else "<"), order="C")
        .reshape(len(pixels), -1)
        .view(np.uint8)
    )
    rows = np.pad(rows, ((0, 0), (0, row_padding)), constant_values=99)
    height = len(rows) * 2 // 3 if encoding.startswith("nv") else len(rows)
    fields = {"height": height, "width": pixels.shape[1], "step": rows.shape[1], "data": rows.ravel()} | changes
    return bytes(
        get_standard_typestore().serialize_cdr(
            MESSAGE_TYPES[IMAGE_MSGTYPE](make_header(stamp), encoding=encoding, is_bigendian=is_bigendian, **fields),
            IMAGE_MSGTYPE,
        )
    )


def make_compressed_image(data, label="jpeg", stamp=1.0):
    return bytes(
        get_standard_typestore().serialize_cdr(
            MESSAGE_TYPES[COMPRESSED_IMAGE_MSGTYPE](make_header(stamp), label, np.frombuffer(data, np.uint8)),
            COMPRESSED_IMAGE_MSGTYPE,
        )
    )


def encode_image_file(rgb, extension=".jpg"):
    return cv2.imencode(extension, rgb[..., ::-1] if rgb.ndim == 3 else rgb)[1].tobytes()


def make_camera_info(stamp=1.0):
    region = MESSAGE_TYPES["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    message = MESSAGE_TYPES[CAMERA_INFO_MSGTYPE](
        make_header(stamp), 180, 320, "plumb_bob", np.ones(5), np.arange(9.0), np.ones(9), np.ones(12), 0, 0, region
    )
    return bytes(get_standard_typestore().serialize_cdr(message, CAMERA_INFO_MSGTYPE))


def create_bayer_mosaic(rgb, pattern):
    out = np.empty(rgb.shape[:2], rgb.dtype)
    for index, colour in enumerate(pattern):
        out[index // 2 :: 2, index % 2 :: 2] = rgb[index // 2 :: 2, index % 2 :: 2, "rgb".index(colour)]
    return out


def make_pixels_by_encoding(rgb):
    """Return the pixels that a driver would publish for `rgb`, by encoding."""
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    alpha = np.full(rgb.shape[:2], 7, np.uint8)
    pixels_by_layout = {
        "rgb": rgb,
        "bgr": rgb[..., ::-1],
        "rgba": np.dstack([rgb, alpha]),
        "bgra": np.dstack([rgb[..., ::-1], alpha]),
        "mono": grey,
    }
    pixels_by_layout |= {
        f"bayer_{pattern}": create_bayer_mosaic(rgb, pattern) for pattern in ("rggb", "bggr", "gbrg", "grbg")
    }
    pixels_by_encoding = {f"{name}8": pixels for name, pixels in pixels_by_layout.items()}
    pixels_by_encoding |= {
        f"{name}16": pixels.astype(np.uint16) * 256 + 128 for name, pixels in pixels_by_layout.items()
    }
    planar = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    y = planar[: len(rgb)]
    u, v = planar[len(rgb) :].reshape(2, len(rgb) // 2, -1)
    uv, vu = (np.dstack(pair).reshape(len(u), -1) for pair in ((u, v), (v, u)))
    uyvy = np.dstack([uv.repeat(2, 0), y])
    yuyv = np.dstack([y, uv.repeat(2, 0)])
    pixels_by_encoding |= {"yuv422": uyvy, "uyvy": uyvy, "yuv422_yuy2": yuyv, "yuyv": yuyv}
    return pixels_by_encoding | {
        "nv12": np.vstack([y, uv]),
        "nv21": np.vstack([y, vu]),
        "8UC3": pixels_by_encoding["bgr8"],
        "8UC1": grey,
    }


def generate_malformed_images(rgb, count):
    """Yield seeded Image messages, each with one field that is inconsistent with the others."""
    rng = np.random.default_rng(0)
    height, width = rgb.shape[:2]
    for _ in range(count):
        changes = [
            {"step": int(rng.integers(1, 3 * width))},
            {"height": int(rng.integers(height + 1, 2**32))},
            {"width": int(rng.integers(width + 1, 2**32))},
            {"width": 0},
            {"data": rgb.ravel()[: rng.integers(rgb.size)].copy()},
            {"encoding": rng.choice(["", "32FC1", "16UC1", "rgba16", "%s{0}\n", "jpeg"])},
        ]
        yield make_raw_image(rgb, **changes[rng.integers(len(changes))])


def encode_access_units(frames, codec="libx264", **options):
    """Return a (frame index, packet data) tuple for each frame, in decoding order."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = frames[0].shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 30)
    encoder.gop_size = 6
    x265_options = {"x265-params": "log-level=none:repeat-headers=1:open-gop=0"} if codec == "libx265" else {}
    encoder.options = {"crf": "10"} | x265_options | (options or ({"tune": "zerolatency"} if "x26" in codec else {}))
    packets = []
    for index, rgb in enumerate(frames):
        if rgb.ndim == 2:  # ffmpeg_image_transport copies a single channel into Y, and sets U and V to zero.
            frame = av.VideoFrame.from_ndarray(np.vstack([rgb, np.zeros_like(rgb[::2])]), "yuv420p")
        else:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24").reformat(format="yuv420p")
        frame.pts = index
        packets += encoder.encode(frame)
    return [(packet.pts, bytes(packet)) for packet in [*packets, *encoder.encode(None)]]


def make_video_message(msgtype, data, label="h264", stamp=1.0):
    """Serialise a packet as a CompressedImage, an FFMPEGPacket or a CompressedVideo, without a type store."""

    def append_sequence(prefix, value):
        return prefix + bytes(-len(prefix) % 4) + struct.pack("<I", len(value)) + value

    body = append_sequence(struct.pack("<iI", *divmod(round(stamp * 1e9), 10**9)), b"optical\0")
    name = label.encode() + b"\0"
    if msgtype == COMPRESSED_IMAGE_MSGTYPE:
        body = append_sequence(append_sequence(body, name), data)
    elif msgtype.endswith("FFMPEGPacket"):
        body = append_sequence(body + struct.pack("<ii", 0, 0), name)
        body = append_sequence(body + bytes(-len(body) % 8) + struct.pack("<QB?", 0, 0, False), data)
    else:
        body = append_sequence(append_sequence(body, data), name)
    return b"\0\1\0\0" + body


def make_zstd_image(pixels, encoding="rgb8", stamp=1.0):
    """Return a CompressedImage in zstd_image_transport's format."""
    prefix = struct.pack("<IIBII", *pixels.shape[:2], 0, pixels[0].nbytes, len(encoding)) + encoding.encode()
    return make_compressed_image(prefix + gzip.compress(pixels.tobytes()), "zstd", stamp)
