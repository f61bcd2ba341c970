"""Reads and writes the label of a video packet: its `encoding` or `format` field.

ffmpeg_image_transport 3 writes `codec;av_format;cv_bridge_format;original_format`, as in
`h264;yuv420p;bayer_rggb8;bayer_rggb8`. Other senders write only the name of a codec or an encoder.
"""

import re
from typing import NamedTuple

_FIELD_COUNT = 4
_SINGLE_CHANNEL = re.compile(r"mono\d+|bayer_\w+")
_LUMA_COPY_FORMATS = ("yuv420p", "nv12")  # The sender copies a single channel into Y, and sets U and V to zero.
_CODEC_NAMES = {"h264": re.compile("264|avc", re.IGNORECASE), "hevc": re.compile("265|hevc", re.IGNORECASE)}


class PixelLayout(NamedTuple):
    """How to interpret the planes of a decoded frame."""

    luma_encoding: str | None = None  # The ROS encoding of the Y plane, if that holds the camera's samples unconverted.
    is_mono: bool = False


def parse_pixel_layout(label: str) -> PixelLayout:
    """Return the layout that `label` states. A label that only names a codec gives the default: YUV colour."""
    fields = [field.strip() for field in label.lower().split(";")]
    if len(fields) != _FIELD_COUNT:
        return PixelLayout()
    _, av_format, cv_bridge_format, original_format = fields
    if av_format in _LUMA_COPY_FORMATS and _SINGLE_CHANNEL.fullmatch(cv_bridge_format):
        # The copy bypasses cv_bridge, so a mosaic remains one even if `cv_bridge_format` is mono8.
        return PixelLayout(original_format if original_format.startswith("bayer_") else cv_bridge_format)
    if av_format == "gray" and cv_bridge_format == "mono8":  # Full range, although the stream has no such tag.
        return PixelLayout("mono8")
    return PixelLayout(None, any(name.startswith(("mono", "gray")) for name in fields[1:]))


def build_label(source_label: str, codec: str, av_format: str, is_mono: bool, is_ffmpeg_packet: bool) -> str:
    """Return the label of a re-encoded packet, in the convention of `source_label`. `codec` is h264 or hevc."""
    if len(source_label.split(";")) == _FIELD_COUNT:
        ros_encoding = "mono8" if is_mono else "rgb8"
        return f"{codec};{av_format};{ros_encoding};{ros_encoding}"
    if _CODEC_NAMES[codec].search(source_label):  # Older subscribers select their decoder by the encoder's name.
        return source_label
    return "h265" if codec == "hevc" and not is_ffmpeg_packet else codec
