"""Reads and edits the parts of a Matroska or WebM file's structure that PyAV does not expose."""

import os
from pathlib import Path
from typing import BinaryIO

_MAX_OFFSET = 2**40 - 1  # A damaged size must not make `seek` fail.
_SEGMENT_ID = 0x18538067
_TRACKS_ID = 0x1654AE6B
_TRACK_ENTRY_ID = 0xAE
_NAME_ID = 0x536E
_VIDEO_ID = 0xE0
_VOID_ID = 0xEC
# EBML header, SeekHead, Info, Tracks, Cues, Attachments, Chapters, Tags, Void and CRC-32.
_METADATA_IDS = {
    0x1A45DFA3, 0x114D9B74, 0x1549A966, _TRACKS_ID, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367, _VOID_ID, 0xBF,
}  # fmt: skip
_SIZE_BYTES = 4  # Of the size fields that `build_element` writes.

# Appended to a video track's title, this reserves the space that `add_video_elements` needs.
TITLE_PADDING = "_" * 160


def _read_vint(file: BinaryIO) -> bytes:
    """A variable-size integer with its length marker, or no bytes if it is invalid."""
    first = file.read(1)
    return first + file.read(8 - first[0].bit_length()) if first.strip(b"\0") else b""


def _read_element_header(file: BinaryIO) -> tuple[int, int]:
    """Return an element's ID, and the size of its payload in bytes."""
    element_id = int.from_bytes(_read_vint(file), "big")
    size = _read_vint(file)
    return element_id, int.from_bytes(size, "big") & (2 ** (7 * len(size)) - 1) & _MAX_OFFSET


def find_first_cluster(path: Path) -> int:
    """The byte offset of the first cluster, or of the damage that hides it."""
    with path.open("rb") as file:
        while True:
            offset = file.tell()
            element_id, size = _read_element_header(file)
            if element_id in _METADATA_IDS:
                file.seek(size, os.SEEK_CUR)
            elif element_id != _SEGMENT_ID:
                return offset


def build_element(element_id: int, payload: bytes) -> bytes:
    id_bytes = element_id.to_bytes((element_id.bit_length() + 7) // 8, "big")
    length_marker = 1 << 7 * _SIZE_BYTES
    return id_bytes + (length_marker | len(payload)).to_bytes(_SIZE_BYTES, "big") + payload


def add_video_elements(path: Path, elements: bytes) -> None:
    """Append `elements` to the first track's Video element, in place of the `TITLE_PADDING` in its name.

    The track keeps its size, so no offset in the file changes. The file must be written with `write_crc32=0`.
    """
    with path.open("r+b") as file:
        element_id, entry_size = _read_element_header(file)
        while element_id != _TRACK_ENTRY_ID:
            if element_id not in (_SEGMENT_ID, _TRACKS_ID):
                file.seek(entry_size, os.SEEK_CUR)
            element_id, entry_size = _read_element_header(file)
        start = file.tell()
        entry = b""
        while file.tell() < start + entry_size:
            offset = file.tell()
            element_id, size = _read_element_header(file)
            end = file.tell() + size
            payload = file.read(size)
            if element_id == _VIDEO_ID:
                entry += build_element(_VIDEO_ID, payload + elements)
            elif element_id == _NAME_ID:
                title = payload.removesuffix(TITLE_PADDING.encode())
                entry += build_element(_NAME_ID, title) if title else b""
            else:
                file.seek(offset)
                entry += file.read(end - offset)
        void_size = entry_size - len(entry) - len(build_element(_VOID_ID, b""))
        file.seek(start)
        file.write(entry + build_element(_VOID_ID, bytes(void_size)))
