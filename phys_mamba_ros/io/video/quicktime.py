"""Adds boxes that FFmpeg cannot write to a finished MP4 or QuickTime file."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

_HEADER = struct.Struct(">I4s")  # A box's size, including this header, and its type.
_LARGE_SIZE_MARKER = 1  # A 64-bit size follows the header.
_STSD_PREFIX_BYTES = 8  # The version, flags and entry count, which precede the sample entries.
_UTF8_DATA_TYPE = 1


def build_box(box_type: bytes, *payloads: bytes) -> bytes:
    payload = b"".join(payloads)
    return _HEADER.pack(_HEADER.size + len(payload), box_type) + payload


def build_metadata_box(tags: Mapping[str, str]) -> bytes:
    """Return a `meta` box with `tags` as QuickTime keys, in the layout that Apple's programs read."""
    keys = []
    values = []
    for number, (key, value) in enumerate(tags.items(), 1):
        keys.append(build_box(b"mdta", key.encode(errors="surrogateescape")))
        data = build_box(b"data", struct.pack(">II", _UTF8_DATA_TYPE, 0), value.encode(errors="surrogateescape"))
        values.append(build_box(struct.pack(">I", number), data))
    return build_box(
        b"meta",
        build_box(b"hdlr", bytes(8), b"mdta", bytes(14)),
        build_box(b"keys", struct.pack(">II", 0, len(keys)), *keys),
        build_box(b"ilst", *values),
    )


def append_boxes(path: Path, boxes: bytes, parent_types: Sequence[bytes] = ()) -> None:
    """Append `boxes` to `moov`, or to its descendant that is reached through the first box of each of `parent_types`.

    FFmpeg writes `moov` last, so it can grow without moving any media data.
    """
    with path.open("r+b") as file:
        start = 0
        while True:
            file.seek(start)
            size, box_type, large_size = struct.unpack(">I4sQ", file.read(16).ljust(16))
            if box_type == b"moov":
                break
            start += large_size if size == _LARGE_SIZE_MARKER else size
        file.seek(start)
        movie = bytearray(file.read())
        offset = 0
        for parent_type in (b"moov", *parent_types):
            size, box_type = _HEADER.unpack_from(movie, offset)
            while box_type != parent_type:
                offset += size
                size, box_type = _HEADER.unpack_from(movie, offset)
            _HEADER.pack_into(movie, offset, size + len(boxes), box_type)
            end = offset + size
            offset += _HEADER.size + (_STSD_PREFIX_BYTES if box_type == b"stsd" else 0)
        movie[end:end] = boxes
        file.seek(start)
        file.write(movie)
