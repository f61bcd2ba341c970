"""One `phys-mamba restore` run: select the output type, open the input, and write the restored frames."""

import logging
import math
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from ..io import sources
from ..io.image import image_io
from ..io.sources import FrameSource, SourceFrame
from ..io.sources.photo_source import PhotoSource
from ..restoration.restorer import Restorer
from ..utils import defaults
from ..utils.errors import PhysMambaError
from ..utils.progress import create_progress_bar
from ..utils.shard import Shard
from ..utils.time_range import FULL_TIME_RANGE, TimeRange
from .codec_pool import create_codec_pool
from .output_target import OutputTarget
from .photo_output import PhotoWriter
from .resume_state import describe_files
from .still_output import StillWriter
from .stream_factory import StreamFactory

log = logging.getLogger(__name__)

_MIN_FRAME_RATE = 0.01
_MAX_FRAME_RATE = 1000

OutputType = Literal["photos", "video", "stills", "bag"]


def _check_frame_directory(source: sources.PhotoSource) -> None:
    """Reject a tree that would join several sequences in one video, and name the files that are not frames."""
    directories = sorted({file.parent for file in source.files})
    if len(directories) > 1:
        raise PhysMambaError(
            f"{source.path}: has images in {len(directories)} directories, and a video holds one sequence; "
            f"give one of them, such as {directories[-1]}"
        )
    if source.other_files:
        log.warning("skipping %d files that are not images, such as %s", len(source.other_files), source.other_files[0])


@dataclass
class RestoreJob:
    """Restores one recording. The fields are the options of `phys-mamba restore`.

    Example:
        error_count = RestoreJob(Restorer(), Path("dive.mp4"), Path("stills"), still_interval_s=2).run()
    """

    restorer: Restorer
    source: Path
    output_path: Path
    force: bool = False
    side_by_side: bool = False
    smoothing: float = defaults.SMOOTHING
    topics: list[str] = field(default_factory=list)
    replace_raw: bool = False
    jpeg_quality: int = defaults.JPEG_QUALITY
    bits: int = defaults.BITS
    time_range: TimeRange = FULL_TIME_RANGE
    still_interval_s: float | None = None
    still_format: str = defaults.STILL_FORMAT
    lock: bool = False
    stereo: bool = False
    ranges: str | None = None
    raw_format: str = defaults.RAW_FORMAT
    frame_rate: float | None = None
    shard: Shard | None = None
    keep_audio: bool = True
    # The arguments that created `restorer`. A directory job redoes outputs that were made with other values.
    restorer_arguments: dict[str, object] = field(default_factory=dict)

    def run(self) -> int:
        """Run the job.

        Returns:
            The number of unreadable parts of the input. Each one is logged.

        Raises:
            PhysMambaError: The input cannot be opened, an option does not apply to it, or the output is unavailable.
        """
        source_type = sources.detect_source_type(self.source)
        target = OutputTarget(self.output_path, self.source, self.force)
        output_type = self._select_output_type(source_type, target)
        self._validate_options(source_type, output_type)
        writers = {
            "photos": self._write_photos,
            "video": self._write_video,
            "stills": self._write_stills,
            "bag": self._write_bag,
        }
        frame_rate = self.frame_rate or defaults.FRAME_RATE
        with sources.open_source(self.source, self.topics, self.time_range, self.bits, frame_rate) as source:
            writers[output_type](source, target)
        return source.error_count

    def _select_output_type(self, source_type: sources.SourceType, target: OutputTarget) -> OutputType:
        if source_type == "directory" and target.is_video_file and self.still_interval_s is None:
            return "video"
        if source_type in ("photo", "directory"):
            return "photos"
        is_new_directory = not target.path.suffix and not target.path.exists()
        if self.still_interval_s is not None or (source_type == "video" and is_new_directory):
            return "stills"
        return "bag" if source_type == "bag" and not target.has_media_suffix else "video"

    def _validate_options(self, source_type: sources.SourceType, output_type: OutputType) -> None:
        if source_type != "bag" and (self.topics or self.replace_raw):
            raise PhysMambaError(f"{self.source}: --topic and --replace are for bags, and this is a {source_type}")
        if output_type == "photos" and (self.time_range != FULL_TIME_RANGE or self.still_interval_s is not None):
            raise PhysMambaError(f"{self.source}: --start, --end and --every are for videos and bags")
        if output_type != "bag" and self.replace_raw:
            raise PhysMambaError("--replace is for a bag that is restored to a bag; leave it out")
        if output_type != "video" and not self.keep_audio:
            raise PhysMambaError("--no-audio is for an output that is a video; leave it out")
        if output_type == "bag" and self.side_by_side:
            raise PhysMambaError("--side-by-side is for photos and videos; a bag can be restored to either")
        if output_type != "stills" and self.still_format != defaults.STILL_FORMAT:
            hint = (
                "photos keep their format, or take --raw-format"
                if output_type == "photos"
                else "add --every SECONDS to get them"
            )
            raise PhysMambaError(f"--still-format is for the stills of a video or a bag; {hint}")
        if self.shard and not (output_type == "photos" and self.source.is_dir()):
            raise PhysMambaError(f"{self.source}: --shard is for a directory of photos that is restored to a directory")
        if output_type != "photos" and self.raw_format != defaults.RAW_FORMAT:
            raise PhysMambaError(f"{self.source}: --raw-format is for camera RAW photos that are restored to photos")
        if self.frame_rate is not None and (source_type, output_type) != ("directory", "video"):
            raise PhysMambaError("--rate is for a directory of frames that is restored to a video; leave it out")
        if self.frame_rate is not None and not _MIN_FRAME_RATE <= self.frame_rate <= _MAX_FRAME_RATE:
            raise PhysMambaError(
                f"--rate is {self.frame_rate:g}; expected {_MIN_FRAME_RATE} to {_MAX_FRAME_RATE} frames per second"
            )
        if not 0 <= (self.still_interval_s or 0) < math.inf:
            raise PhysMambaError(
                f"--every must be a number of seconds, or 0 for every frame, not {self.still_interval_s}"
            )

    def _create_stream_factory(self, source: FrameSource) -> StreamFactory:
        return StreamFactory(self.restorer, source, self.lock, self.stereo, self.ranges)

    def _create_renderer(self, factory: StreamFactory, smoothing: float | None) -> sources.RenderFunction:
        """Return a function that renders a frame's panels. If `smoothing` is None, frames are independent."""
        streams = factory.create_streams(smoothing or 0)

        def render_frame(rgb: image_io.Pixels, frame: SourceFrame) -> list[image_io.Pixels]:
            stream = streams[frame.camera]
            ranges = factory.get_range(frame.header)
            if smoothing is None:
                restored = stream.restorer.restore(rgb, ranges=ranges)
            else:
                # Only header stamps identify the frames of a stereo pair.
                timestamp_s = frame.header.stamp_s if self.stereo else frame.offset_s
                restored = stream.restore(rgb, timestamp_s, ranges=ranges)
            return [rgb, restored] if self.side_by_side else [restored]

        return render_frame

    def _write_photos(self, source: FrameSource, target: OutputTarget) -> None:
        assert isinstance(source, PhotoSource)
        writer = PhotoWriter(
            source, target, lambda: self._create_renderer(self._create_stream_factory(source), None), self.raw_format
        )
        if source.path.is_dir():
            writer.write_directory(self._collect_photo_settings(source), self.shard or Shard())
        else:
            writer.write_file()

    def _collect_photo_settings(self, source: PhotoSource) -> dict[str, object]:
        """Return all that determines a restored photo, other than its own file. A job may resume on another device."""
        settings = {name: value for name, value in self.restorer_arguments.items() if name not in ("device", "backend")}
        fits_lock = self.lock and not self.restorer.lock
        return settings | {
            "version": version("phys_mamba_ros"),
            "weights": self.restorer.weights[self.restorer.look],
            "look": self.restorer.look,
            "strength": self.restorer.strength,
            "denoise": self.restorer.denoise,
            "remove_snow": self.restorer.remove_snow,
            "bits": self.bits,
            "side_by_side": self.side_by_side,
            "lock_inputs": [describe_files(file) for file in source.files] if fits_lock else None,
            "range_inputs": describe_files(Path(self.ranges)) if self.ranges else None,
        }

    def _write_stills(self, source: FrameSource, target: OutputTarget) -> None:
        writer = StillWriter(source, target, self.still_interval_s or 0, self.still_format)
        smoothing = 0 if self.still_interval_s else self.smoothing  # Only consecutive frames are smoothed.
        still_count = writer.write_stills(self._create_renderer(self._create_stream_factory(source), smoothing))
        log.info("wrote %d stills to %s", still_count, target.path)

    def _write_video(self, source: FrameSource, target: OutputTarget) -> None:
        from ..io.video import video_writer  # Imports FFmpeg.

        path = target.resolve_video_file()
        if len(source.cameras) > 1:
            raise PhysMambaError(f"a video holds one camera; choose with --topic: {', '.join(source.cameras)}")
        if isinstance(source, sources.PhotoSource):
            _check_frame_directory(source)
        factory = self._create_stream_factory(source)
        with create_codec_pool(), create_progress_bar() as bar:
            task = bar.add_task("frames", total=source.frame_count)

            def start_pass() -> sources.RenderFunction:
                render_frame = self._create_renderer(factory, self.smoothing)
                bar.reset(task)

                def render_with_progress(rgb: image_io.Pixels, frame: SourceFrame) -> list[image_io.Pixels]:
                    bar.advance(task)
                    return render_frame(rgb, frame)

                return render_with_progress

            video_writer.write_video(source, path, start_pass, self.keep_audio)

    def _write_bag(self, source: FrameSource, target: OutputTarget) -> None:
        from .bag_output import write_restored_bag  # Imports the bag libraries.

        path = target.resolve_bag()
        factory = self._create_stream_factory(source)
        write_restored_bag(source, path, factory, self.smoothing, self.replace_raw, self.jpeg_quality)
        if target.path.is_dir():  # With a video as input, the same output path would have received stills.
            log.info("wrote a bag to %s; for stills instead, add --every SECONDS", target.path)
