"""Writes a video's or a bag's frames as photos, each with its time in its name and its EXIF."""

import glob
import logging
import math
import re
import shutil
import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from PIL.ExifTags import Base

from ..io.image import image_io, image_metadata
from ..io.sources import FrameSource, RenderFunction, SourceFrame
from ..io.video.aspect_ratio import resize_to_square_pixels
from ..utils.defaults import MAX_PHOTO_SIZE
from ..utils.errors import PhysMambaError
from ..utils.files import check_overwrite
from ..utils.progress import create_progress_bar
from .codec_pool import MAX_QUEUED_FRAMES, create_codec_pool
from .output_target import OutputTarget

log = logging.getLogger(__name__)

_TIMESTAMP_TOLERANCE_S = 0.001  # A frame may be this early, since containers round timestamps.


def _get_directory_name(camera: str) -> str:
    return re.sub(r"\W", "_", camera.strip("/"))


def _assign_directories(root: Path, cameras: list[str]) -> dict[str, Path]:
    """Several cameras get a directory each, named for the topic. Names that differ only in case are numbered."""
    directories = {}
    name_counts = Counter[str]()
    for camera in cameras:
        name = _get_directory_name(camera)
        name_counts[name.lower()] += 1
        directories[camera] = root / (name if name_counts[name.lower()] == 1 else f"{name}-{name_counts[name.lower()]}")
    return directories if len(cameras) > 1 else dict.fromkeys(cameras, root)


class StillWriter:
    """Writes a still of each camera every `interval_s`, or of every frame with 0. `still_format` is an extension."""

    def __init__(self, source: FrameSource, target: OutputTarget, interval_s: float, still_format: str) -> None:
        self._source = source
        self._interval_s = interval_s
        self._suffix = f".{still_format.lower().lstrip('.')}"
        if image_io.IMAGE_FORMATS.get(self._suffix, "BMP") == "BMP":  # It has no EXIF.
            raise PhysMambaError(f"--still-format must be jpg, png, tif, webp or heic, not {still_format!r}")
        self._name = source.path.resolve().name
        self._stem = self._name if source.path.is_dir() else source.path.stem
        self._output_directory = target.resolve_directory("a set of stills")
        self._camera_directories = _assign_directories(Path(), source.cameras)  # Relative to the output directory.
        self._next_offset_s = dict.fromkeys(source.cameras, source.time_range.start)
        self._last_name_ms = dict.fromkeys(source.cameras, -1)
        self._previous_stills: list[Path] = []
        self._is_replacing = False
        self._check_existing_files(target.force)

    def _check_existing_files(self, force: bool) -> None:
        """Apply the overwrite rule to this recording's earlier stills, and to files whose names this run may use."""
        name_pattern = re.compile(rf"{re.escape(self._stem)}_\d+\.\d{{3}}s\.\w+")
        name_glob = f"{glob.escape(self._stem)}_*"
        root = self._output_directory
        directories = {root / directory for directory in self._camera_directories.values()}
        for path in sorted([*root.glob(name_glob), *root.glob(f"*/{name_glob}")]):
            if not name_pattern.fullmatch(path.name) or not path.is_file():
                continue
            if self._is_previous_still(path):
                self._previous_stills.append(path)
            elif path.parent not in directories or path.suffix != self._suffix:
                continue
            check_overwrite(path, force)
            self._is_replacing = True

    def _is_previous_still(self, path: Path) -> bool:
        """Whether its EXIF names this recording, and it is in a directory where `write` would have put it."""
        try:
            description = (
                image_io.read_image_header(path.read_bytes(), MAX_PHOTO_SIZE).getexif().get(Base.ImageDescription)
            )
        except (PhysMambaError, OSError, SyntaxError, ValueError):
            return False
        name = self._name.encode("ascii", "replace").decode()  # As Pillow stores it.
        match = re.fullmatch(rf"{re.escape(name)}(?: (.+))? at \d+\.\d{{3}} s", str(description))
        if not match or path.parent == self._output_directory:
            return bool(match)
        return bool(match[1]) and re.sub(r"-\d+$", "", path.parent.name) == _get_directory_name(match[1])

    def write_stills(self, render: RenderFunction) -> int:
        """Write each still as `render` gives it, and return their number.

        Earlier stills are replaced only once all new ones are written, so an interrupted run does not mix the two.
        """
        root = self._output_directory
        if not self._is_replacing:
            return self._write_stills(render, root)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as staging_directory:
            count = self._write_stills(render, Path(staging_directory))
            for path in self._previous_stills:
                path.unlink(missing_ok=True)
            for path in sorted(Path(staging_directory).rglob(f"*{self._suffix}")):
                destination = root / path.relative_to(staging_directory)
                destination.parent.mkdir(exist_ok=True)
                shutil.move(path, destination)
        for directory in {path.parent for path in self._previous_stills}:
            with suppress(OSError):  # Only an empty directory is removed.
                directory.rmdir()
        if self._previous_stills:
            log.info("removed %d earlier stills of %s from %s", len(self._previous_stills), self._name, root)
        return count

    def _write_stills(self, render: RenderFunction, directory: Path) -> int:
        """Other threads compress and save the stills."""
        source = self._source
        count = 0
        pending_writes = deque[Future[None]]()
        with create_codec_pool() as pool, create_progress_bar() as bar:
            total = None if self._interval_s else source.frame_count
            for frame, image in bar.track(source.iter_images(self._iter_due_frames()), total, description="stills"):
                self._schedule_next_still(frame)
                description = " ".join(filter(None, [self._name, frame.camera, f"at {frame.offset_s:.3f} s"]))
                metadata = image_metadata.build_frame_exif(frame.capture_time, description, source.gps_position)
                rgb = image_io.stack_horizontally(render(image.rgb, frame))
                photo = image_io.Photo(
                    resize_to_square_pixels(rgb, frame.pixel_aspect_ratio), None, image.mono, metadata
                )
                pending_writes.append(pool.submit(image_io.write_photo, directory / self._allocate_path(frame), photo))
                count += 1
                if len(pending_writes) > MAX_QUEUED_FRAMES:
                    pending_writes.popleft().result()
            for future in pending_writes:
                future.result()
        if not count:
            raise source.build_no_frames_error()
        return count

    def _iter_due_frames(self) -> Iterator[SourceFrame]:
        """The first frame of each interval. If that one cannot be read, the next is still due."""
        return (
            frame
            for frame in self._source.iter_frames()
            if frame.offset_s + _TIMESTAMP_TOLERANCE_S >= self._next_offset_s[frame.camera]
        )

    def _schedule_next_still(self, frame: SourceFrame) -> None:
        if self._interval_s:
            start = self._source.time_range.start
            intervals = math.floor((frame.offset_s + _TIMESTAMP_TOLERANCE_S - start) / self._interval_s) + 1
            self._next_offset_s[frame.camera] = start + intervals * self._interval_s

    def _allocate_path(self, frame: SourceFrame) -> Path:
        """Frames less than a millisecond apart must not share a name."""
        milliseconds = max(round(frame.offset_s * 1000), self._last_name_ms[frame.camera] + 1)
        self._last_name_ms[frame.camera] = milliseconds
        return self._camera_directories[frame.camera] / f"{self._stem}_{milliseconds / 1000:09.3f}s{self._suffix}"
