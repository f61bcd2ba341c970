"""Decodes the packets of theora_image_transport. PyAV has no Theora encoder."""

import struct
from typing import Any

import av
from av.video.reformatter import ColorRange

from ...utils.defaults import MAX_VIDEO_SIZE
from ...utils.errors import PhysMambaError
from ..video.color_conversion import BT601_CODE

THEORA_MSGTYPE = "theora_image_transport/msg/Packet"
THEORA_DEFINITION = "std_msgs/Header header\nuint8[] data\nint32 b_o_s\nint32 e_o_s\nint64 granulepos\nint64 packetno"
_HEADER_PREFIXES = b"\x80theora", b"\x81theora", b"\x82theora"  # Identification, comment and setup.
_NON_KEYFRAME_FLAGS = 0xC0  # In the first byte: a header packet, and an inter frame.
_MAX_HEADER_SIZE = 0xFFFF  # FFmpeg takes each header with a 16-bit length.


def is_header_packet(data: bytes) -> bool:
    return data.startswith(_HEADER_PREFIXES)


def is_keyframe_packet(data: bytes) -> bool:
    return bool(data) and not data[0] & _NON_KEYFRAME_FLAGS


class TheoraDecoder:
    """Decodes one topic. Packets before the headers and the first key frame give neither a frame nor an error."""

    def __init__(self) -> None:
        self._headers: dict[int, bytes] = {}  # By their first byte.
        self._context: Any = None
        self._reference_frame: Any = None
        self._packet_number: int | None = None  # None until the first key frame.

    @property
    def has_headers(self) -> bool:
        return len(self._headers) == len(_HEADER_PREFIXES)

    def decode_packet(self, data: bytes, packet_number: int) -> Any:
        """Return the packet's PyAV frame, or None if it has none.

        Raises:
            PhysMambaError: The packet is corrupt, or it depends on one that is missing or corrupt.
        """
        if is_header_packet(data):
            if self._headers.get(data[0]) != data and len(data) <= _MAX_HEADER_SIZE:
                self._headers[data[0]] = data
                self._context = None
                self._reference_frame = None
            return None
        is_keyframe = is_keyframe_packet(data)
        if not self.has_headers or (self._packet_number is None and not is_keyframe):
            return None
        has_gap = self._packet_number is not None and packet_number > self._packet_number + 1
        self._packet_number = packet_number
        if not is_keyframe and (has_gap or self._reference_frame is None):
            self._reference_frame = None
            raise PhysMambaError("the frame depends on a missing or damaged Theora packet, and is omitted")
        if data:  # An empty packet repeats the previous frame.
            self._reference_frame = None
            self._reference_frame = self._decode_frame(data)
        return self._reference_frame

    def _decode_frame(self, data: bytes) -> Any:
        if self._context is None:
            headers = [self._headers[key] for key in sorted(self._headers)]
            self._context = av.CodecContext.create("theora", "r")
            self._context.options = {"max_pixels": str(MAX_VIDEO_SIZE[0])}
            self._context.thread_count = 1  # Frame threads would delay the frames.
            self._context.extradata = b"".join(struct.pack(">H", len(header)) + header for header in headers)
        try:
            (frame,) = self._context.decode(av.Packet(data))
        except (av.FFmpegError, ValueError) as error:
            raise PhysMambaError("the Theora packet is damaged") from error
        # The publisher converts with OpenCV's full-range YCrCb, although Theora specifies limited range.
        frame.colorspace = BT601_CODE
        frame.color_range = ColorRange.JPEG
        return frame
