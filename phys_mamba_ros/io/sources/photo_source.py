"""A photo, or a directory of photos, as a source of frames."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...utils.errors import PhysMambaError
from ...utils.files import list_visible_files
from ...utils.inpainting import fill_transparent_pixels
from ...utils.time_range import TimeRange
from ..image import image_io
from ..image.photo_reader import PhotoReader
from .frame_source import FrameSource, SourceFrame, TimedMessage, create_file_frame


class PhotoSource(FrameSource):
    """Yields `files` in natural order, at `rate` frames per second. `other_files` lists the non-photo files."""

    def __init__(self, path: Path, time_range: TimeRange, rate: float, bits: int) -> None:
        super().__init__(path, time_range)
        paths = list_visible_files(path) if path.is_dir() else [path]
        self.files = [file for file in paths if image_io.is_photo(file)]
        self.other_files = [file for file in paths if not image_io.is_photo(file)]
        self.frame_count = len(self.files)
        self._rate = rate
        self.reader = PhotoReader(self.files, bits)

    def iter_frames(self) -> Iterator[SourceFrame]:
        for index, file in enumerate(self.files):
            offset_s = index / self._rate
            if self.time_range.start <= offset_s < self.time_range.end:
                yield create_file_frame(offset_s, None, partial(self._read_rgb, file))

    def _read_rgb(self, path: Path) -> image_io.Pixels:
        photo = self.reader.read_photo(path)
        return fill_transparent_pixels(photo.rgb, photo.alpha)

    def iter_messages(self) -> Iterator[TimedMessage]:
        yield from super().iter_messages()
        if self.error_count == self.frame_count:
            raise PhysMambaError(f"{self.path}: no readable images")
