"""Output path validation: the input is never overwritten, and an existing output only with --force."""

from dataclasses import dataclass
from pathlib import Path

from ..io.bags import bag_paths
from ..io.image import image_io
from ..utils.errors import PhysMambaError
from ..utils.files import check_overwrite

_VIDEO_SUFFIXES = (
    ".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".wmv", ".flv", ".h264", ".gif",
)  # fmt: skip


def has_recording_suffix(path: Path) -> bool:
    """Return whether `path` has the extension of a video or a bag."""
    return path.name.lower().endswith((*_VIDEO_SUFFIXES, *bag_paths.BAG_SUFFIXES))


@dataclass(frozen=True)
class OutputTarget:
    """The output `path` for the input `source`. Each method raises PhysMambaError if it cannot be used."""

    path: Path
    source: Path
    force: bool

    @property
    def has_media_suffix(self) -> bool:
        """Whether its extension is that of a photo or a video."""
        return self.path.suffix.lower() in (*_VIDEO_SUFFIXES, *image_io.IMAGE_FORMATS)

    @property
    def is_video_file(self) -> bool:
        """Whether it has a video's extension, and is not an existing directory."""
        return self.path.suffix.lower() in _VIDEO_SUFFIXES and not self.path.is_dir()

    def check_no_input_overlap(self, path: Path) -> None:
        """Reject a path that equals the input, is inside it, or contains it."""
        real_source = self.source.resolve()
        real_path = path.resolve()
        if real_path.is_relative_to(real_source) or real_source.is_relative_to(real_path):
            raise PhysMambaError(f"{path}: the output must lie apart from the input, which is never written to")

    def check_output_available(self, path: Path) -> Path:
        """Return `path` if it may be written."""
        self.check_no_input_overlap(path)
        check_overwrite(path, self.force)
        return path

    def resolve_file(self, name: str = "") -> Path:
        """Return the output path for a single input file. In an existing directory, it takes `name` or the input's."""
        keeps_name = self.path.is_dir() and not bag_paths.is_bag(self.source)
        return self.check_output_available(self.path / (name or self.source.name) if keeps_name else self.path)

    def resolve_file_with_suffix(self, *suffixes: str) -> Path:
        """Return the output path, which must be a file with one of `suffixes`."""
        if self.path.suffix.lower() not in suffixes or self.path.is_dir():
            raise PhysMambaError(f"{self.path}: the output must be a file whose name ends in {suffixes[0]}")
        if self.path.resolve() == self.source.resolve():
            self.check_no_input_overlap(self.path)
        check_overwrite(self.path, self.force)
        return self.path

    def resolve_video_file(self) -> Path:
        """Return the output path for a video."""
        path = self.resolve_file()
        if path.suffix.lower() in image_io.IMAGE_FORMATS:
            raise PhysMambaError(f"{path}: stills need a directory's name, and --every SECONDS")
        if path.is_dir():
            raise PhysMambaError(f"{path} is a directory, and a video is one file; choose another name")
        return path

    def resolve_directory(self, contents: str) -> Path:
        """Return the output directory. `contents` describes the output in the error message."""
        if self.source.is_dir():
            self.check_no_input_overlap(self.path)
        has_file_suffix = self.has_media_suffix or self.path.suffix.lower() in bag_paths.BAG_SUFFIXES
        if self.path.is_file() or (has_file_suffix and not self.path.is_dir()):
            raise PhysMambaError(f"{self.path} is a file's name, and {contents} needs a directory")
        return self.path

    def resolve_bag(self) -> Path:
        """Return the output path for a bag."""
        if self.path.is_dir() and any(self.path.iterdir()) and not bag_paths.is_bag_only_directory(self.path):
            raise PhysMambaError(
                f"{self.path} is a directory that holds more than a bag; give the new bag its own name"
            )
        if self.path.name.endswith(bag_paths.SIDECAR_SUFFIX):
            raise PhysMambaError(
                f"{self.path}: a name that ends in {bag_paths.SIDECAR_SUFFIX} is reserved; choose another"
            )
        self.check_output_available(self.path)
        if self.path.suffix.lower() in bag_paths.BAG_SUFFIXES:
            self.check_output_available(bag_paths.get_sidecar_path(self.path))
        return self.path
