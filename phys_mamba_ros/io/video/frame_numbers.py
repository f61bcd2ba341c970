"""Detects missing H.264 reference frames from gaps in `frame_num` (ITU-T H.264, section 7.4.3).

libavcodec fills such a gap with copies of an older frame and reports no error, so its output shows a stale scene.
"""

import re
from contextlib import suppress
from typing import NamedTuple

NAL_TYPE_MASK = 0x1F
NAL_SLICE = 1
NAL_IDR_SLICE = 5
NAL_SPS = 7
_NAL_REF_IDC_MASK = 0x60
_START_CODE = re.compile(b"\0\0\1(?=.)", re.DOTALL)
_MAX_SPS_BYTES = 1024
_SLICE_HEADER_BYTES = 16  # Enough to include frame_num.
_PROFILES_WITH_CHROMA_FORMAT = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_CHROMA_FORMAT_444 = 3


class _BitReader:
    """Reads the fields of a NAL unit's payload. Raises ValueError past its end."""

    def __init__(self, payload: bytes) -> None:
        payload = payload.replace(b"\0\0\3", b"\0\0")  # Emulation prevention.
        self._value = int.from_bytes(payload, "big")
        self._remaining_bits = 8 * len(payload)

    def read_bits(self, bit_count: int) -> int:
        self._remaining_bits -= bit_count
        return self._value >> self._remaining_bits & (1 << bit_count) - 1

    def read_unsigned(self) -> int:
        """Read an Exp-Golomb code, ue(v)."""
        zero_count = 0
        while not self.read_bits(1):
            zero_count += 1
        return self.read_bits(zero_count) + (1 << zero_count) - 1

    def read_signed(self) -> int:
        """Read a signed Exp-Golomb code, se(v)."""
        code = self.read_unsigned()
        return (code + 1) // 2 if code % 2 else -code // 2


class _SequenceParameters(NamedTuple):
    frame_num_bits: int
    has_separate_colour_planes: bool
    allows_gaps: bool
    allows_fields: bool


def _skip_scaling_list(reader: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        scale = (scale + reader.read_signed()) % 256
        if scale == 0:
            return


def _parse_sps(reader: _BitReader) -> _SequenceParameters:
    """Parse a sequence parameter set (section 7.3.2.1.1) up to `frame_mbs_only_flag`."""
    profile_idc = reader.read_bits(8)
    reader.read_bits(16)  # Constraint flags and level_idc.
    reader.read_unsigned()  # seq_parameter_set_id
    has_separate_colour_planes = False
    if profile_idc in _PROFILES_WITH_CHROMA_FORMAT:
        is_444 = reader.read_unsigned() == _CHROMA_FORMAT_444
        has_separate_colour_planes = is_444 and bool(reader.read_bits(1))
        reader.read_unsigned()  # bit_depth_luma_minus8
        reader.read_unsigned()  # bit_depth_chroma_minus8
        reader.read_bits(1)  # qpprime_y_zero_transform_bypass_flag
        if reader.read_bits(1):  # seq_scaling_matrix_present_flag
            for list_index in range(12 if is_444 else 8):
                if reader.read_bits(1):
                    _skip_scaling_list(reader, 16 if list_index < 6 else 64)
    frame_num_bits = reader.read_unsigned() + 4
    pic_order_cnt_type = reader.read_unsigned()
    if pic_order_cnt_type == 0:
        reader.read_unsigned()  # log2_max_pic_order_cnt_lsb_minus4
    elif pic_order_cnt_type == 1:
        reader.read_bits(1)  # delta_pic_order_always_zero_flag
        reader.read_signed()  # offset_for_non_ref_pic
        reader.read_signed()  # offset_for_top_to_bottom_field
        for _ in range(reader.read_unsigned()):
            reader.read_signed()  # offset_for_ref_frame
    reader.read_unsigned()  # max_num_ref_frames
    allows_gaps = bool(reader.read_bits(1))
    reader.read_unsigned()  # pic_width_in_mbs_minus1
    reader.read_unsigned()  # pic_height_in_map_units_minus1
    allows_fields = not reader.read_bits(1)
    return _SequenceParameters(frame_num_bits, has_separate_colour_planes, allows_gaps, allows_fields)


class FrameNumberTracker:
    """Follows `frame_num` through one H.264 stream. Pass every packet to `detect_gap`, in decoding order.

    `frame_num` wraps, often at 16, so the loss of an exact multiple of that many frames is not detected.
    """

    def __init__(self) -> None:
        self._sps: _SequenceParameters | None = None
        self._previous_reference: int | None = None  # PrevRefFrameNum in the standard.

    def detect_gap(self, data: bytes) -> bool:
        """Return whether a reference frame is missing between the previous packet and the Annex B packet `data`."""
        has_gap = False
        for start_code in _START_CODE.finditer(data):
            header = data[start_code.end()]
            offset = start_code.end() + 1
            with suppress(ValueError):  # The decoder reports a truncated NAL unit.
                if header & NAL_TYPE_MASK == NAL_SPS:
                    self._sps = _parse_sps(_BitReader(data[offset : offset + _MAX_SPS_BYTES]))
                elif header & NAL_TYPE_MASK in (NAL_SLICE, NAL_IDR_SLICE):
                    has_gap |= self._check_slice(header, _BitReader(data[offset : offset + _SLICE_HEADER_BYTES]))
        return has_gap

    def _check_slice(self, header: int, reader: _BitReader) -> bool:
        first_mb_in_slice = reader.read_unsigned()
        if first_mb_in_slice or self._sps is None or self._sps.allows_gaps:
            return False
        reader.read_unsigned()  # slice_type
        reader.read_unsigned()  # pic_parameter_set_id
        if self._sps.has_separate_colour_planes and reader.read_bits(2):  # colour_plane_id
            return False
        frame_num = reader.read_bits(self._sps.frame_num_bits)
        previous = self._previous_reference
        self._previous_reference = frame_num if header & _NAL_REF_IDC_MASK else frame_num - 1
        if previous is None or header & NAL_TYPE_MASK == NAL_IDR_SLICE:
            return False
        increment = (frame_num - previous) % (1 << self._sps.frame_num_bits)
        is_second_field = increment == 0 and self._sps.allows_fields
        return increment != 1 and not is_second_field
