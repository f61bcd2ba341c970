"""The projection of a 360-degree video, written as the Spherical Video V2 specification describes."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

from . import matroska, quicktime
from .quicktime import build_box

# FFmpeg's AVSphericalProjection and AVStereo3DType.
_EQUIRECTANGULAR = 0
_CUBEMAP = 1
_EQUIRECTANGULAR_TILE = 2
_RECTILINEAR = 4
_STEREO_MODES = {1: "left_right", 2: "top_bottom"}

_ST3D_CODES = {"top_bottom": 1, "left_right": 2}
_VERSION_AND_FLAGS = bytes(4)
_PROJECTION_ID = 0x7670
_PROJECTION_TYPE_ID = 0x7671
_PROJECTION_PRIVATE_ID = 0x7672
_POSE_IDS = 0x7673, 0x7674, 0x7675  # Yaw, pitch and roll.
_MATROSKA_EQUIRECTANGULAR = b"\1"
_MATROSKA_CUBEMAP = b"\2"


class SphericalMetadata(NamedTuple):
    """The fields of FFmpeg's AVSphericalMapping, and the stereo layout by its Matroska name."""

    projection: int
    pose: tuple[int, ...]  # Yaw, pitch and roll, in degrees as 16.16 fixed point.
    bounds: tuple[int, ...]  # The top, bottom, left and right crop of an equirectangular tile, as 0.32 fixed point.
    cubemap_padding: int
    stereo_mode: str | None

    @property
    def is_writable(self) -> bool:
        return self.projection in (_EQUIRECTANGULAR, _CUBEMAP, _EQUIRECTANGULAR_TILE)

    def _build_projection_payload(self) -> bytes:
        if self.projection == _CUBEMAP:
            return _VERSION_AND_FLAGS + struct.pack(">II", 0, self.cubemap_padding)  # 0 is the only layout.
        return _VERSION_AND_FLAGS + struct.pack(">4I", *self.bounds)

    def write_quicktime(self, path: Path, codec_tag: str) -> None:
        """Add `st3d` and `sv3d` boxes to a finished file, whose first track has the sample entry `codec_tag`."""
        boxes = b""
        if self.stereo_mode:
            boxes += build_box(b"st3d", _VERSION_AND_FLAGS, bytes([_ST3D_CODES[self.stereo_mode]]))
        projection = build_box(
            b"proj",
            build_box(b"prhd", _VERSION_AND_FLAGS, struct.pack(">3i", *self.pose)),
            build_box(b"cbmp" if self.projection == _CUBEMAP else b"equi", self._build_projection_payload()),
        )
        boxes += build_box(b"sv3d", build_box(b"svhd", _VERSION_AND_FLAGS, b"phys_mamba_ros\0"), projection)
        quicktime.append_boxes(path, boxes, (b"trak", b"mdia", b"minf", b"stbl", b"stsd", codec_tag.encode()))

    def write_matroska(self, path: Path) -> None:
        """Add a Projection element to a finished file that was prepared for `matroska.add_video_elements`."""
        projection_type = _MATROSKA_CUBEMAP if self.projection == _CUBEMAP else _MATROSKA_EQUIRECTANGULAR
        children = matroska.build_element(_PROJECTION_TYPE_ID, projection_type)
        children += matroska.build_element(_PROJECTION_PRIVATE_ID, self._build_projection_payload())
        for element_id, angle in zip(_POSE_IDS, self.pose, strict=True):
            children += matroska.build_element(element_id, struct.pack(">d", angle / 2**16))
        matroska.add_video_elements(path, matroska.build_element(_PROJECTION_ID, children))


def read_spherical_metadata(frame: Any) -> SphericalMetadata | None:
    """Return the projection of a frame that PyAV decoded, or None if it is flat."""
    mapping = frame.side_data.get("SPHERICAL")
    if mapping is None:
        return None
    projection, yaw, pitch, roll, left, top, right, bottom, padding = struct.unpack_from("=4i5I", bytes(mapping))
    if projection == _RECTILINEAR:
        return None
    stereo = frame.side_data.get("STEREO3D")
    stereo_mode = None if stereo is None else _STEREO_MODES.get(struct.unpack_from("=i", bytes(stereo))[0])
    return SphericalMetadata(projection, (yaw, pitch, roll), (top, bottom, left, right), padding, stereo_mode)
