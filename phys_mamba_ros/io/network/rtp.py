"""Receives H.264, H.265 or JPEG over RTP (RFC 6184, 7798 and 2435), and detects the codec.

FFmpeg's receiver needs an SDP file, delays each frame until the next begins, and reports no arrival time.
"""

import re
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from ...utils.queues import EncodedFrame
from ..video.frame_numbers import NAL_IDR_SLICE, NAL_SLICE, NAL_SPS, NAL_TYPE_MASK

_SO_TIMESTAMP = 29  # Linux's socket option.
_TIMEVAL = struct.Struct("ll")
_MAX_DATAGRAM_BYTES = 1 << 16
_RECEIVE_BUFFER_BYTES = 4 << 20

# The fixed header: RFC 3550, section 5.1.
_HEADER = struct.Struct(">BBHII")
_VERSION = 2
_VERSION_SHIFT = 6
_PADDING_BIT = 0x20
_EXTENSION_BIT = 0x10
_CSRC_COUNT_MASK = 0x0F
_MARKER_BIT = 0x80
_WORD_BYTES = 4
_RTCP_PACKET_TYPES = range(200, 208)
# RFC 3550, appendix A.1: after a larger jump in sequence numbers, two packets in sequence show a restart.
_SEQUENCE_MODULUS = 1 << 16
_MAX_MISORDER = 100
_MAX_DROPOUT = 3000
_REORDER_TIMEOUT_NS = 50_000_000  # A missing packet then counts as lost.
_SOURCE_TIMEOUT_NS = 500_000_000  # Another synchronization source may then replace the silent one.
_MAX_BUFFERED_PACKETS = 1 << 14

# NAL units: RFC 6184 for H.264, and RFC 7798 for H.265.
_START_CODE = b"\0\0\0\1"
_SHORT_START_CODE = b"\0\0\1"
_NAL_HEADER_BYTES = {"h264": 1, "hevc": 2}
_FORBIDDEN_BIT = 0x80
_FRAGMENT_START_BIT = 0x80
_FIRST_SLICE_BIT = 0x80  # first_mb_in_slice is 0, or first_slice_segment_in_pic_flag is set.
_HEVC_TYPE_MASK = 0x3F
_HEVC_PARAMETER_SET_HEADERS = (b"\x40\x01", b"\x42\x01")  # The base layer's VPS and SPS.
_AGGREGATION_TYPE = {"h264": 24, "hevc": 48}
_FRAGMENT_TYPE = {"h264": 28, "hevc": 49}
_SLICE_TYPES: dict[str, Container[int]] = {"h264": (NAL_SLICE, NAL_IDR_SLICE), "hevc": range(32)}
_PARAMETER_SET_TYPES: dict[str, Container[int]] = {"h264": (7, 8), "hevc": (32, 33, 34)}
_KEY_SLICE_TYPES: dict[str, Container[int]] = {"h264": (NAL_IDR_SLICE,), "hevc": range(16, 22)}

# JPEG: RFC 2435, section 3.1.
_JPEG_HEADER_BYTES = 8
_JPEG_RESTART_HEADER_BYTES = 4
_JPEG_RESTART_TYPE_BIT = 0x40
_JPEG_SUBSAMPLING_MASK = 0x3F
_JPEG_MIN_IN_BAND_QUALITY = 128  # From this Q on, the quantisation tables are in the stream.
_JPEG_TABLE_HEADER_BYTES = 4
_JPEG_TABLE_ENTRIES = 64
_JPEG_BLOCK_SIZE = 8
# JPEG markers: ITU-T T.81, table B.1.
_JPEG_SOI = b"\xff\xd8"
_JPEG_EOI = b"\xff\xd9"
_JPEG_RST0 = b"\xff\xd0"
_JPEG_SOF0 = 0xC0
_JPEG_SOS = 0xDA
_JPEG_DQT = 0xDB
_JPEG_DRI = 0xDD
_JPEG_SAMPLING_420 = 0x22
_JPEG_SAMPLING_422 = 0x21
# Three components with their Huffman table indices, and the full spectral range.
_JPEG_SCAN_HEADER = bytes([3, 1, 0, 2, 0x11, 3, 0x11, 0, 63, 0])


class RtpPacket(NamedTuple):
    arrival_ns: int  # Nanoseconds since the epoch.
    ssrc: int
    sequence_number: int
    timestamp: int
    marker: bool
    payload: bytes
    # Set by `reorder_packets`:
    release_time: int = 0  # The arrival time of the packet that released this one from the reorder buffer.
    lost_count: int = 0  # Packets that were lost directly before this one.
    starts_stream: bool = False  # It is the first packet of a sender that has started or restarted.


def open_socket(host: str, port: int, timeout_s: float) -> socket.socket:
    """Return a bound UDP socket, on which `receive_datagram` raises TimeoutError after `timeout_s`."""
    family, socket_type, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    udp_socket = socket.socket(family, socket_type)
    try:
        udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
        if sys.platform == "linux":
            udp_socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        udp_socket.settimeout(timeout_s)
        udp_socket.bind(address)
    except OSError:
        udp_socket.close()
        raise
    return udp_socket


def receive_datagram(udp_socket: socket.socket) -> tuple[int, bytes]:
    """Return (arrival_ns, data). On Linux, the kernel sets `arrival_ns`, so scheduling delays do not affect it."""
    if sys.platform != "linux":
        data = udp_socket.recv(_MAX_DATAGRAM_BYTES)
        return time.time_ns(), data
    data, ancillary_data, _, _ = udp_socket.recvmsg(_MAX_DATAGRAM_BYTES, socket.CMSG_SPACE(_TIMEVAL.size))
    seconds, microseconds = _TIMEVAL.unpack(ancillary_data[0][2])
    return seconds * 10**9 + microseconds * 1000, data


def parse_rtp_packet(arrival_ns: int, data: bytes) -> RtpPacket | None:
    """Return None unless `data` is an RTP packet. A packet of only padding is returned: it has a sequence number."""
    if len(data) < _HEADER.size or data[0] >> _VERSION_SHIFT != _VERSION or data[1] in _RTCP_PACKET_TYPES:
        return None
    flags, marker_and_payload_type, sequence_number, timestamp, ssrc = _HEADER.unpack_from(data)
    start = _HEADER.size + _WORD_BYTES * (flags & _CSRC_COUNT_MASK)
    if flags & _EXTENSION_BIT:
        extension_words = int.from_bytes(data[start + 2 : start + _WORD_BYTES], "big")
        start += _WORD_BYTES * (1 + extension_words)
    end = max(0, len(data) - data[-1]) if flags & _PADDING_BIT else len(data)
    marker = bool(marker_and_payload_type & _MARKER_BIT)
    return RtpPacket(arrival_ns, ssrc, sequence_number, timestamp, marker, data[start:end])


def _is_consecutive(previous: RtpPacket, packet: RtpPacket) -> bool:
    return packet.sequence_number == (previous.sequence_number + 1) % _SEQUENCE_MODULUS


class _ReorderBuffer:
    """Sorts the packets of one synchronization source, from `first_packet` on."""

    def __init__(self, first_packet: RtpPacket) -> None:
        self.ssrc = first_packet.ssrc
        self.last_arrival = first_packet.arrival_ns
        self._expected = first_packet.sequence_number
        self._pending: dict[int, RtpPacket] = {}
        self._starts_stream = True

    def get_offset(self, packet: RtpPacket) -> int:
        """Return the signed distance from the expected sequence number to that of `packet`."""
        half_range = _SEQUENCE_MODULUS // 2
        return (packet.sequence_number - self._expected + half_range) % _SEQUENCE_MODULUS - half_range

    def push_packet(self, packet: RtpPacket, now: int, timeout_ns: int = _REORDER_TIMEOUT_NS) -> Iterator[RtpPacket]:
        """Add `packet`, and yield the packets that are in sequence or have waited for `timeout_ns`."""
        if self.get_offset(packet) < 0:  # It is a duplicate, or too late.
            return
        self.last_arrival = packet.arrival_ns
        self._pending[packet.sequence_number] = packet
        yield from self.release_packets(now, timeout_ns)

    def release_packets(self, now: int, timeout_ns: int) -> Iterator[RtpPacket]:
        while self._pending:
            if not (released := self._pending.get(self._expected)):
                if abs(self.last_arrival - next(iter(self._pending.values())).arrival_ns) < timeout_ns:
                    return
                released = min(self._pending.values(), key=self.get_offset)
            lost_count = self.get_offset(released)
            del self._pending[released.sequence_number]
            self._expected = (released.sequence_number + 1) % _SEQUENCE_MODULUS
            yield released._replace(release_time=now, lost_count=lost_count, starts_stream=self._starts_stream)
            self._starts_stream = False


def reorder_packets(packets: Iterable[RtpPacket]) -> Iterator[RtpPacket]:
    """Yield one source's packets in sequence, without duplicates, and mark each loss and restart.

    Packets of another SSRC are buffered until the current source sends again or times out. A sender that restarts with
    a new SSRC therefore keeps its first key frame, and a second sender is ignored.
    """
    buffer: _ReorderBuffer | None = None
    candidates: deque[RtpPacket] = deque(maxlen=_MAX_BUFFERED_PACKETS)
    for packet in packets:
        timed_out = buffer is None or abs(packet.arrival_ns - buffer.last_arrival) > _SOURCE_TIMEOUT_NS
        offset = buffer.get_offset(packet) if buffer and packet.ssrc == buffer.ssrc else None
        if buffer and offset is not None:
            if offset >= 0 and (timed_out or offset <= _MAX_DROPOUT):
                candidates.clear()
                yield from buffer.push_packet(packet, packet.arrival_ns, 0 if timed_out else _REORDER_TIMEOUT_NS)
                continue
            if -_MAX_MISORDER <= offset < 0 and not timed_out:
                continue
        has_jumped = offset is not None and bool(candidates) and _is_consecutive(candidates[-1], packet)
        candidates.append(packet)
        if timed_out or has_jumped:
            initial_packets = [candidate for candidate in candidates if candidate.ssrc == packet.ssrc]
            candidates.clear()
            buffer = _ReorderBuffer(initial_packets[0])
            for initial_packet in initial_packets:
                yield from buffer.push_packet(initial_packet, packet.arrival_ns)
    if buffer:  # The stream has ended, so no missing packet can arrive.
        yield from buffer.release_packets(time.time_ns(), timeout_ns=0)


class _AccessUnit(NamedTuple):
    packets: list[RtpPacket]
    completion_time: int
    is_truncated: bool  # Its last packets may be missing.


def _group_access_units(packets: Iterable[RtpPacket], unreliable_markers: Container[int]) -> Iterator[_AccessUnit]:
    """An access unit ends at a new timestamp, or at the marker bit unless its SSRC is in `unreliable_markers`."""
    group: list[RtpPacket] = []
    for packet in packets:
        is_new_unit = group and (packet.starts_stream or packet.timestamp != group[0].timestamp)
        if is_new_unit or len(group) == _MAX_BUFFERED_PACKETS:
            yield _AccessUnit(group, packet.release_time, packet.starts_stream or packet.lost_count > 0)
            group = []
        group.append(packet)
        if packet.marker and packet.ssrc not in unreliable_markers:
            yield _AccessUnit(group, packet.release_time, False)
            group = []


def _get_nal_type(unit: bytes, codec: str) -> int:
    """The result includes the forbidden bit, so an invalid header matches no type."""
    return unit[0] >> 1 if codec == "hevc" else unit[0] & (_FORBIDDEN_BIT | NAL_TYPE_MASK)


def _split_aggregation_packet(payload: bytes) -> Iterator[bytes]:
    offset = 0
    while size := int.from_bytes(payload[offset : offset + 2], "big"):
        if unit := payload[offset + 2 : offset + 2 + size]:
            yield unit
        offset += 2 + size


def _build_nal_header(fragment: bytes, codec: str) -> bytes:
    """Rebuild the header of a fragmented NAL unit from the payload header and the FU header."""
    if codec == "hevc":
        return bytes([(fragment[2] & _HEVC_TYPE_MASK) << 1, fragment[1]])
    return bytes([fragment[0] & ~NAL_TYPE_MASK | fragment[1] & NAL_TYPE_MASK])


def _depacketize_nal_units(packets: list[RtpPacket], codec: str) -> list[bytes]:
    """Return the NAL units of an access unit. One that lost a fragment ends at the gap."""
    units: list[list[bytes]] = []
    header_size = _NAL_HEADER_BYTES[codec]
    previous_fragment: RtpPacket | None = None
    for packet in packets:
        payload = packet.payload
        nal_type = _get_nal_type(payload, codec)
        if nal_type == _AGGREGATION_TYPE[codec]:
            units += ([unit] for unit in _split_aggregation_packet(payload[header_size:]))
        elif nal_type != _FRAGMENT_TYPE[codec]:
            units.append([payload])
        elif len(payload) > header_size:
            if payload[header_size] & _FRAGMENT_START_BIT:
                units.append([_build_nal_header(payload, codec)])
            elif not (previous_fragment and _is_consecutive(previous_fragment, packet)):
                continue
            units[-1].append(payload[header_size + 1 :])
            previous_fragment = packet
    return [b"".join(parts) for parts in units]


def _is_parameter_set(unit: bytes, codec: str) -> bool:
    return unit[:2] in _HEVC_PARAMETER_SET_HEADERS if codec == "hevc" else _get_nal_type(unit, codec) == NAL_SPS


def extract_parameter_sets(data: bytes, codec: str) -> bytes:
    """Return the VPS, SPS and PPS of Annex B `data`, or b"" if it has no SPS or `codec` is not "h264" or "hevc"."""
    if codec not in _PARAMETER_SET_TYPES:
        return b""
    units = [unit.rstrip(b"\0") for unit in data.split(_SHORT_START_CODE)[1:]]
    units = [unit for unit in units if unit and _get_nal_type(unit, codec) in _PARAMETER_SET_TYPES[codec]]
    return b"".join(_START_CODE + unit for unit in units) if any(_is_parameter_set(u, codec) for u in units) else b""


def prepend_parameter_sets(data: bytes, extradata: bytes, codec: str) -> bytes:
    """Return Annex B `data`, preceded by the parameter sets in `extradata` if it has none of its own."""
    if not extradata or extract_parameter_sets(data, codec):
        return data
    return extract_parameter_sets(extradata, codec) + data


def _is_keyframe_unit(unit: bytes, codec: str) -> bool:
    return _is_parameter_set(unit, codec) or _get_nal_type(unit, codec) in _KEY_SLICE_TYPES[codec]


def _is_slice(unit: bytes, codec: str) -> bool:
    return _get_nal_type(unit, codec) in _SLICE_TYPES[codec] and len(unit) > _NAL_HEADER_BYTES[codec]


def _is_first_slice(unit: bytes, codec: str) -> bool:
    return _is_slice(unit, codec) and bool(unit[_NAL_HEADER_BYTES[codec]] & _FIRST_SLICE_BIT)


def _is_frame_continuation(packet: RtpPacket, previous: RtpPacket, codec: str) -> bool:
    """Whether a packet holds a later fragment or slice of the picture that was in the packet before it."""
    if packet.timestamp != previous.timestamp or not _is_consecutive(previous, packet):
        return False
    units = _depacketize_nal_units([packet], codec)
    return not units or (_is_slice(units[0], codec) and not _is_first_slice(units[0], codec))


def _has_intact_frame(packets: list[RtpPacket], codec: str) -> bool:
    """Whether the picture's first slice starts after the last gap in `packets`."""
    last_gap_index = max((index for index, packet in enumerate(packets) if packet.lost_count), default=0)
    return any(_is_first_slice(unit, codec) for unit in _depacketize_nal_units(packets[last_gap_index:], codec))


def _detect_codec(packets: list[RtpPacket]) -> str | None:
    """Detect the codec from the payload, because vehicles send all three with payload type 96."""
    if packets[0].payload.startswith(bytes(4)):
        return "mjpeg"
    for codec in _NAL_HEADER_BYTES:
        if any(_is_parameter_set(unit, codec) for unit in _depacketize_nal_units(packets[:8], codec)):
            return codec
    return None


@cache
def _get_standard_tables(quality: int) -> bytes:
    """RFC 2435 scales its quantisation tables as libjpeg does."""
    sample = cv2.imencode(".jpg", np.zeros((8, 8, 3), np.uint8), [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
    return b"".join(re.findall(b"\xff\xdb\0\x43.(.{64})", sample, re.DOTALL))


def _build_quantization_tables(data: bytes, precision: int) -> bytes:
    """Return the body of a DQT segment, or b"" if `data` is too short. Bit N of `precision` makes table N 16-bit."""
    luma_precision = precision & 1
    chroma_precision = precision >> 1 & 1
    luma_size = _JPEG_TABLE_ENTRIES << luma_precision
    chroma_size = _JPEG_TABLE_ENTRIES << chroma_precision
    luma_table = data[:luma_size]
    chroma_table = data[luma_size : luma_size + chroma_size]
    if len(luma_table) < luma_size:
        return b""
    if len(chroma_table) < chroma_size:  # Some senders use one table for both.
        chroma_table = luma_table
        chroma_precision = luma_precision
    return bytes([luma_precision << 4]) + luma_table + bytes([chroma_precision << 4 | 1]) + chroma_table


def _build_jpeg_segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, 2 + len(body)) + body


def _get_fragment_offset(packet: RtpPacket) -> int:
    return int.from_bytes(packet.payload[1:4], "big")


def _depacketize_jpeg(packets: list[RtpPacket], known_tables: dict[int, bytes]) -> bytes | None:
    """Return the frame as a JPEG file without Huffman tables, or None if a fragment is missing."""
    first_payload = packets[0].payload
    if len(first_payload) < 2 * _JPEG_HEADER_BYTES or not packets[-1].marker or _get_fragment_offset(packets[0]):
        return None
    jpeg_type, quality, width_blocks, height_blocks = first_payload[4:_JPEG_HEADER_BYTES]
    has_restart_header = jpeg_type & _JPEG_RESTART_TYPE_BIT
    header_size = _JPEG_HEADER_BYTES + (_JPEG_RESTART_HEADER_BYTES if has_restart_header else 0)
    fragments = [packet.payload[header_size:] for packet in packets]
    if quality >= _JPEG_MIN_IN_BAND_QUALITY:
        table_header = fragments[0][:_JPEG_TABLE_HEADER_BYTES]
        tables_end = _JPEG_TABLE_HEADER_BYTES + int.from_bytes(table_header[2:], "big")
        if table_data := fragments[0][_JPEG_TABLE_HEADER_BYTES:tables_end]:
            known_tables[quality] = _build_quantization_tables(table_data, precision=table_header[1])
        tables = known_tables.get(quality, b"")
        fragments[0] = fragments[0][tables_end:]
    else:
        tables = _build_quantization_tables(_get_standard_tables(min(max(quality, 1), 99)), precision=0)
    if _get_fragment_offset(packets[-1]) != sum(map(len, fragments[:-1])) or not tables:
        return None
    scan = b"".join(fragments)
    restart_interval = first_payload[_JPEG_HEADER_BYTES:][:2] if has_restart_header else b""
    if not restart_interval and _JPEG_RST0 in scan:  # Multithreaded FFmpeg restarts at each row without a header.
        restart_interval = ((width_blocks + 1) // 2).to_bytes(2, "big")
    luma_sampling = _JPEG_SAMPLING_420 if jpeg_type & _JPEG_SUBSAMPLING_MASK else _JPEG_SAMPLING_422
    components = bytes([3, 1, luma_sampling, 0, 2, 0x11, 1, 3, 0x11, 1])
    frame_header = struct.pack(">BHH", 8, _JPEG_BLOCK_SIZE * height_blocks, _JPEG_BLOCK_SIZE * width_blocks)
    return b"".join(
        [
            _JPEG_SOI,
            _build_jpeg_segment(_JPEG_DQT, tables),
            _build_jpeg_segment(_JPEG_DRI, restart_interval) if restart_interval else b"",
            _build_jpeg_segment(_JPEG_SOF0, frame_header + components),
            _build_jpeg_segment(_JPEG_SOS, _JPEG_SCAN_HEADER),
            scan,
            _JPEG_EOI,
        ]
    )


def depacketize_frames(
    packets: Iterable[RtpPacket], on_loss: Callable[[int], None] = lambda packet_count: None
) -> Iterator[EncodedFrame]:
    """Yield each frame, as Annex B or a JPEG file, as soon as its last packet arrives. It is stamped with its first.

    `on_loss` receives the number of packets in each gap of the sequence numbers.
    """
    codec: str | None = None
    jpeg_tables: dict[int, bytes] = {}
    previous: RtpPacket | None = None
    unreliable_markers: set[int] = set()
    follows_loss = follows_skip = False
    for access_unit in _group_access_units(reorder_packets(packets), unreliable_markers):
        first = access_unit.packets[0]
        if lost_count := sum(packet.lost_count for packet in access_unit.packets):
            on_loss(lost_count)
            follows_loss = True
        if first.starts_stream:
            codec = None
            follows_skip = True
        if not (group := [packet for packet in access_unit.packets if packet.payload]):
            continue
        codec = _detect_codec(group) or codec
        data = None
        is_keyframe = True
        is_damaged = False
        if codec == "mjpeg":
            data = _depacketize_jpeg(group, jpeg_tables)
        elif codec:
            # RFC 6184, section 5.1: a receiver must not rely on the marker bit. A sender may set it on every slice.
            if previous and _is_frame_continuation(group[0], previous, codec):
                unreliable_markers.clear()
                unreliable_markers.add(first.ssrc)
            if units := _depacketize_nal_units(group, codec):
                data = _START_CODE + _START_CODE.join(units)
                is_keyframe = any(_is_keyframe_unit(unit, codec) for unit in units)
                is_damaged = access_unit.is_truncated or (lost_count > 0 and not _has_intact_frame(group, codec))
        previous = group[-1]
        if codec and data:
            yield EncodedFrame(
                first.arrival_ns,
                data,
                is_keyframe,
                codec,
                access_unit.completion_time,
                is_damaged,
                follows_loss,
                follows_skip,
            )
            follows_loss = follows_skip = False
