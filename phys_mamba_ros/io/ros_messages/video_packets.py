"""Decodes and encodes video topics, which have one packet in each message: H.264, H.265, VP9, AV1 and Motion JPEG.

A frame depends on earlier packets, so one `PacketDecoder` must receive every message of a topic, in order. The
conversion to RGB is a separate step, which can be skipped for dropped frames:

    if is_video_packet(data, msgtype):
        for frame in decoder.decode_message(data, msgtype):
            image = frame.to_image()
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from ...utils.defaults import MAX_VIDEO_SIZE, validate_frame_size
from ...utils.errors import PhysMambaError
from ..image.image_io import to_8_bit
from ..video.color_conversion import BT601_CODE, ENCODER_OPTIONS, ColorConverter
from . import encodings, image_messages
from .image_messages import BytesLike, FrameHeader, ImageFrame
from .packet_labels import PixelLayout, parse_pixel_layout

FFMPEG_MSGTYPE = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
DEPTHAI_MSGTYPE = "depthai_ros_msgs/msg/FFMPEGPacket"
FOXGLOVE_MSGTYPE = "foxglove_msgs/msg/CompressedVideo"
PACKET_MSGTYPES = FFMPEG_MSGTYPE, DEPTHAI_MSGTYPE, FOXGLOVE_MSGTYPE  # A CompressedImage may also contain a packet.
ANNEX_B_CODECS = "h264", "hevc"

_FFMPEG_FIELDS = "int32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\nbool is_bigendian\nuint8[] data"
_FIELDS_AFTER_HEADER = {
    FFMPEG_MSGTYPE: _FFMPEG_FIELDS,
    DEPTHAI_MSGTYPE: _FFMPEG_FIELDS,
    FOXGLOVE_MSGTYPE: "uint8[] data\nstring format",
}
_JPEG_MAGIC = b"\xff\xd8"
_START_CODES = b"\0\0\1", b"\0\0\0\1"
_NAL_HEADER = re.compile(b"\0\0\1(..)", re.DOTALL)
_H264_FORBIDDEN_BIT = 0x80
_H264_TYPE_MASK = 0x1F
_H264_SPS_TYPE = 7
_H264_SLICE_TYPES = range(1, 6)
_HEVC_SLICE_TYPES = range(32)
_HEVC_VPS_AND_SPS_HEADERS = b"\x40\x01", b"\x42\x01"
# Codecs without parameter sets are identified by the label. Each has a decoder name and a key frame's first bytes.
_LABELED_CODECS = {
    "vp9": ("vp9", re.compile(b"[\x80-\x83\x90-\x93\xa0-\xa3]I")),
    "av1": ("libdav1d", re.compile(b"(\x12\0)?\x0a")),
}
_MAX_REORDERED_FRAMES = 16  # The limit in both H.264 and H.265.
_MAX_PARAMETER_SET_BYTES = 1 << 16
_KEYFRAME_INTERVAL = 30
_NOMINAL_FRAME_RATE = Fraction(30)


class VideoPacket(NamedTuple):
    header: FrameHeader
    format: str
    data: bytes


@cache
def get_packet_typestore() -> Any:
    """Return a store with `PACKET_MSGTYPES`. Foxglove's `timestamp` and `frame_id` are read as a header."""
    typestore = get_typestore(Stores.ROS2_JAZZY)
    for msgtype, fields in _FIELDS_AFTER_HEADER.items():
        typestore.register(get_types_from_msg(f"std_msgs/Header header\n{fields}", msgtype))
    return typestore


def parse_packet(data: BytesLike, msgtype: str) -> VideoPacket:
    """Deserialise a CompressedImage, or a message of one of `PACKET_MSGTYPES`."""
    typestore = get_packet_typestore() if msgtype in PACKET_MSGTYPES else None
    header, message = image_messages.deserialize_message(data, msgtype, typestore)
    label = message.encoding if msgtype in (FFMPEG_MSGTYPE, DEPTHAI_MSGTYPE) else message.format
    return VideoPacket(header, label, message.data.tobytes())


def is_video_packet(data: BytesLike, msgtype: str) -> bool:
    """Return whether a serialised message needs a `PacketDecoder`. Raise PhysMambaError if it is malformed."""
    if msgtype != image_messages.COMPRESSED_IMAGE_MSGTYPE:
        return msgtype in PACKET_MSGTYPES
    _, message = image_messages.deserialize_message(data, msgtype)
    label = message.format.lower()
    prefix = message.data[:4].tobytes()
    if label == "zstd" or "depth" in label or prefix.startswith(_JPEG_MAGIC):
        return False
    return prefix.startswith(_START_CODES) or bool(re.search(r"[hx]\.?26[45]|hevc|vp9|av1", label))


def _iter_nal_headers(packet: VideoPacket) -> Iterator[bytes]:
    """Yield the first two bytes of each NAL unit of an H.264 or H.265 packet."""
    return (match[1] for match in _NAL_HEADER.finditer(packet.data))


def detect_keyframe_codec(packet: VideoPacket) -> str | None:
    """Return the decoder's name if decoding can start at `packet`. Parameter sets take precedence over the label."""
    if packet.data.startswith(_JPEG_MAGIC):
        return "mjpeg"
    for label, (decoder_name, keyframe_start) in _LABELED_CODECS.items():
        if label in packet.format.lower():
            return decoder_name if keyframe_start.match(packet.data) else None
    for nal_header in _iter_nal_headers(packet):
        if nal_header[0] & (_H264_FORBIDDEN_BIT | _H264_TYPE_MASK) == _H264_SPS_TYPE:
            return "h264"
        if nal_header in _HEVC_VPS_AND_SPS_HEADERS:
            return "hevc"
    return None


def _has_frame_data(packet: VideoPacket, codec: str) -> bool:
    """Return False if `packet` has no slice, as when it has only parameter sets."""
    if codec == "h264":
        return any((header[0] & _H264_TYPE_MASK) in _H264_SLICE_TYPES for header in _iter_nal_headers(packet))
    if codec == "hevc":
        return any((header[0] >> 1) in _HEVC_SLICE_TYPES for header in _iter_nal_headers(packet))
    return True


class DecodedVideoFrame(NamedTuple):
    """A decoded frame that is not yet converted to RGB."""

    header: FrameHeader
    tag: Any  # The tag of the earliest packet that had not yet produced a frame.
    codec: str
    av_frame: Any
    converter: ColorConverter
    layout: PixelLayout

    def to_image(self) -> ImageFrame:
        """Convert to RGB, which is full-range uint16 if the stream has more than 8 bits."""
        validate_frame_size(self.av_frame.width, self.av_frame.height)
        if self.layout.luma_encoding:
            rgb, mono, _ = self._decode_luma(self.layout.luma_encoding)
        else:
            rgb = self.converter.to_rgb(self.av_frame)
            mono = self.layout.is_mono or self.av_frame.format.name.startswith("gray")
        return ImageFrame(self.header, rgb, mono, self.codec)

    def _decode_luma(self, encoding: str) -> encodings.DecodedPixels:
        """Decode the Y plane as a raw image with the ROS `encoding`."""
        if not encoding.endswith("8") or self.av_frame.format.components[0].bits != 8:
            raise PhysMambaError(
                f"the packet's label puts {encoding!r:.40} samples in the Y plane of "
                f"{self.av_frame.format.name} video; "
                "expected 8 bits for both, so set the camera to mono8 or an 8-bit Bayer encoding"
            )
        luma = self.av_frame.planes[0]
        samples = np.frombuffer(luma, np.uint8, luma.height * luma.line_size)
        return encodings.decode_raw_pixels(
            encodings.RawImageFields(luma.height, luma.width, encoding, 0, luma.line_size, samples)
        )


class _PendingPacket(NamedTuple):
    """A packet that the decoder has received, and for which it has not yet returned a frame."""

    header: FrameHeader
    tag: Any


class PacketDecoder:
    """Decodes one topic. Packets before the first key frame give neither a frame nor an error."""

    def __init__(self) -> None:
        self.has_keyframe = False
        self._codec = ""
        self._context: Any = None
        self._layout = PixelLayout()
        self._converter = ColorConverter()
        self._parameter_sets = b""
        self._packet_count = 0
        self._pending_packets: dict[int, _PendingPacket] = {}  # By packet number, which is also the pts.

    def decode_message(self, data: BytesLike, msgtype: str, tag: Any = None) -> list[DecodedVideoFrame]:
        """Return the frames that a serialised message completes: its own, unless the stream reorders frames.

        Args:
            data: The message in CDR.
            msgtype: `COMPRESSED_IMAGE_MSGTYPE`, or one of `PACKET_MSGTYPES`.
            tag: Any value. Tags are returned with the frames, in the order in which they were given.

        Raises:
            PhysMambaError: If the packet is corrupt. Decoding can continue afterwards.
        """
        return self.decode_packet(parse_packet(data, msgtype), tag)

    def decode_packet(self, packet: VideoPacket, tag: Any = None) -> list[DecodedVideoFrame]:
        """Decode as `decode_message` does, but from a parsed `packet`."""
        frames = []
        layout = parse_pixel_layout(packet.format)
        codec = detect_keyframe_codec(packet)
        if codec and (codec, layout) != (self._codec, self._layout):
            frames = self.flush_frames()
            self._open_decoder(codec, layout)
        if self._context is None:
            return frames
        if not _has_frame_data(packet, self._codec):  # Some cameras send parameter sets as separate messages.
            if self.has_keyframe and not any(_iter_nal_headers(packet)):
                raise PhysMambaError(f"the {self._codec} packet is damaged")
            self._parameter_sets = (self._parameter_sets + packet.data)[-_MAX_PARAMETER_SET_BYTES:]
            return frames
        self._packet_count += 1
        av_packet = av.Packet(self._parameter_sets + packet.data)
        av_packet.pts = self._packet_count
        self._parameter_sets = b""
        self._pending_packets[self._packet_count] = _PendingPacket(packet.header, tag)
        self._pending_packets.pop(self._packet_count - 2 * _MAX_REORDERED_FRAMES, None)
        try:
            return frames + self._decode_frames(av_packet)
        except av.FFmpegError as error:
            del self._pending_packets[self._packet_count]
            if self.has_keyframe:
                raise PhysMambaError(f"the {self._codec} packet is damaged") from error
            return frames

    def flush_frames(self) -> list[DecodedVideoFrame]:
        """End the stream, and return the frames that were buffered for reordering."""
        try:
            frames = self._decode_frames(None) if self._context else []
        except av.FFmpegError:
            frames = []
        self.has_keyframe = False
        self._codec = ""
        self._context = None
        self._parameter_sets = b""
        self._pending_packets = {}
        return frames

    def discard_references(self) -> None:
        """Call this after missing packets. No frame is returned until the next key frame; parameter sets are kept."""
        if self._context:
            self._context.flush_buffers()
        self._pending_packets = {}
        self.has_keyframe = False

    def _open_decoder(self, codec: str, layout: PixelLayout) -> None:
        self._codec = codec
        self._layout = layout
        self._context = av.CodecContext.create(codec, "r")
        self._context.options = {"max_pixels": str(MAX_VIDEO_SIZE[0])}
        self._context.thread_type = "SLICE"

    def _decode_frames(self, av_packet: Any) -> list[DecodedVideoFrame]:
        frames = []
        for av_frame in self._context.decode(av_packet):
            # FFmpeg withholds H.264 frames until they are fully refreshed, which intra refresh does without key frames.
            if not (self.has_keyframe or av_frame.key_frame or self._codec == "h264"):
                continue
            may_reorder = self.has_keyframe and self._context.has_b_frames
            min_packet_number = (av_frame.pts or 0) - (_MAX_REORDERED_FRAMES if may_reorder else 0)
            self._pending_packets = {
                number: packet for number, packet in self._pending_packets.items() if number >= min_packet_number
            }
            self.has_keyframe = True
            if self._pending_packets:
                header, tag = self._pop_pending_packet()
                frames.append(DecodedVideoFrame(header, tag, self._codec, av_frame, self._converter, self._layout))
        return frames

    def _pop_pending_packet(self) -> _PendingPacket:
        """Remove and return the earliest pending stamp and the first pending tag.

        Frames are returned in display order, so this is right for packets stamped at capture or at transmission.
        """
        pending = self._pending_packets
        first_number = next(iter(pending))
        earliest_number = min(pending, key=lambda number: pending[number].header.stamp_ns)
        result = _PendingPacket(pending[earliest_number].header, pending[first_number].tag)
        pending[earliest_number] = pending[earliest_number]._replace(header=pending[first_number].header)
        del pending[first_number]
        return result


class EncodedPacket(NamedTuple):
    """One frame from a `PacketEncoder`."""

    data: bytes
    pts: int
    is_keyframe: bool
    codec: str  # h264 or hevc.
    av_format: str


def _create_encoder_context(codec: str, height: int, width: int, is_mono: bool) -> Any:
    encoder_name, options = ENCODER_OPTIONS[codec]
    context: Any = av.CodecContext.create(encoder_name, "w")
    context.options = options | {"tune": "zerolatency"}
    # Frame threads would delay packets. x265 has row threads in addition; for x264, 0 selects the count automatically.
    context.thread_type = "SLICE"
    context.thread_count = 1 if codec == "hevc" else 0
    context.height = height
    context.width = width
    context.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
    context.time_base = 1 / _NOMINAL_FRAME_RATE
    context.framerate = _NOMINAL_FRAME_RATE
    context.gop_size = _KEYFRAME_INTERVAL
    context.colorspace = BT601_CODE
    # ffmpeg_image_transport reads a mono8 stream's Y plane unconverted, so that must be full-range.
    context.color_range = ColorRange.JPEG if is_mono else ColorRange.MPEG
    return context


class PacketEncoder:
    """Encodes one topic, with one packet for each frame and parameter sets in each key frame, as viewers require."""

    def __init__(self) -> None:
        self._context: Any = None
        self._settings: tuple[Any, ...] = ()
        self._converter = ColorConverter()
        self._frame_count = 0

    def encode_frame(self, image: ImageFrame) -> EncodedPacket:
        """Encode `image` as H.265 if its `codec` is hevc, and otherwise as H.264."""
        codec = "hevc" if image.codec == "hevc" else "h264"
        height, width = image.rgb.shape[:2]
        settings = codec, height, width, image.mono
        if settings != self._settings:
            self._settings = settings
            self._context = _create_encoder_context(*settings)
        av_frame = self._converter.from_rgb(to_8_bit(image.rgb), self._context)
        av_frame.pts = self._frame_count
        self._frame_count += 1
        try:
            packet = self._context.encode(av_frame)[0]
        except av.FFmpegError as error:
            raise PhysMambaError(f"a {width}x{height} frame cannot be encoded as {codec}") from error
        return EncodedPacket(bytes(packet), packet.pts, packet.is_keyframe, codec, self._context.pix_fmt)
