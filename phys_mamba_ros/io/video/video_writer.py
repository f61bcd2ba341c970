"""Writes a source's frames as a video file. From a video, everything but the pixels is kept."""

import logging
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from ...utils.errors import PhysMambaError
from ...utils.files import write_atomically
from ..image.image_io import Pixels, stack_horizontally
from ..sources import FrameSource, RenderFunction, SourceFrame
from ..sources.video_source import VideoSource
from . import matroska, tracks, video_tags
from .aspect_ratio import resize_to_square_pixels
from .display import Orientation
from .spherical import SphericalMetadata, read_spherical_metadata
from .video_encoder import CODECS_BY_SUFFIX, VideoEncoder
from .video_reader import LENIENT_METADATA_OPTIONS, VideoReader

log = logging.getLogger(__name__)

_ROTATION_SUFFIXES = (*tracks.QUICKTIME_SUFFIXES, ".mkv")  # These store a rotation. Others get upright pixels.
_SPHERICAL_SUFFIXES = (*tracks.QUICKTIME_SUFFIXES, *tracks.MATROSKA_SUFFIXES)
_WRITABLE_SUFFIXES = (*_ROTATION_SUFFIXES, ".avi", *tracks.MPEG_TS_SUFFIXES, *CODECS_BY_SUFFIX)
_ASPECT_RATIO_TOLERANCE = 0.02

Size = tuple[int, int]  # Height and width.


class _FrameTooLarge(Exception):
    """A frame is larger than the video that is being written."""


def write_video(
    source: FrameSource, target: Path, create_renderer: Callable[[], RenderFunction], keep_audio: bool = True
) -> None:
    """Write one camera as a video, at the size of its largest frame.

    Args:
        source: The frames. A video file's other tracks and metadata are copied.
        target: The output path, whose extension selects the container and the codec.
        create_renderer: Called before the first frame, and again if a larger frame makes writing restart.
        keep_audio: Whether to copy a video file's audio.

    Raises:
        PhysMambaError: The extension is unsupported, `source` has no frames, or `target` cannot be written.
    """
    if target.suffix.lower() not in _WRITABLE_SUFFIXES:
        raise PhysMambaError(f"{target}: a video's name must end in one of {', '.join(_WRITABLE_SUFFIXES)}")
    try:
        try:
            _write_pass(source, target, create_renderer(), None, keep_audio)
        except _FrameTooLarge:
            sizes = {image.rgb.shape[:2] for _, image in source.iter_images()}
            largest = max(height for height, _ in sizes), max(width for _, width in sizes)
            log.info("%s: its frames change size, so all are written at %dx%d", source.path, *largest[::-1])
            _write_pass(source, target, create_renderer(), largest, keep_audio)
    except av.FFmpegError as error:
        raise PhysMambaError(f"{target}: cannot be written ({error.strerror})") from error


def _write_pass(source: FrameSource, target: Path, render: RenderFunction, size: Size | None, keep_audio: bool) -> None:
    pending_packets: list[Any] = []  # Packets of the other tracks.
    if isinstance(source, VideoSource):
        frames = source.iter_frames(pending_packets.append)
        rate = source.video.frame_rate
    else:
        frames, rate = _estimate_frame_rate(source.iter_continuous_frames())
    images = source.iter_images(frames)
    first = next(images, None)
    if not first:
        raise source.build_no_frames_error()
    video = source.video if isinstance(source, VideoSource) else None
    size = size or first[1].rgb.shape[:2]
    with write_atomically(target) as temporary_path:
        with closing(_VideoFile(temporary_path, source, video, first[0], rate, keep_audio)) as file:
            for frame, image in chain([first], images):
                panels = [_letterbox_frame(panel, size) for panel in render(image.rgb, frame)]
                file.write_panels(panels, frame, pending_packets)
            file.flush_streams(pending_packets)
        file.append_metadata()


class _VideoFile:
    """The output container. Its streams are added at the first frame, when their size is known."""

    def __init__(
        self,
        path: Path,
        source: FrameSource,
        video: VideoReader | None,
        first_frame: SourceFrame,
        frame_rate: Any,
        keep_audio: bool,
    ) -> None:
        self._path = path
        self._suffix = path.suffix.lower()
        self._video = video
        self._keep_audio = keep_audio
        self._time_range = source.time_range
        self._frame_rate = frame_rate
        self._skipped_s = first_frame.offset_s if source.time_range.start or not video else 0
        # A whole video keeps its timestamps. Anything else starts at zero, as does AVI, which has no audio offset.
        keeps_timestamps = not source.time_range.start and self._suffix != ".avi"
        self._offset_s = video.start_time_s if video and keeps_timestamps else -self._skipped_s
        self._allows_odd_size = self._suffix in CODECS_BY_SUFFIX
        self._orientation = Orientation()
        self._spherical: SphericalMetadata | None = None
        self._tags = video_tags.build_creation_tags(first_frame.capture_time)
        options: dict[str, str] = {}
        if video:
            self._allows_odd_size |= _is_full_chroma_h264(video, first_frame.av_frame)
            self._tags = video_tags.build_copy_tags(video.container.metadata, self._skipped_s, float(frame_rate))
            self._spherical = read_spherical_metadata(first_frame.av_frame)
            options = tracks.get_container_options(video, path)
            if self._spherical and self._suffix in tracks.MATROSKA_SUFFIXES:
                options["write_crc32"] = "0"  # Its one Projection element holds either a rotation or a sphere.
            elif self._suffix in _ROTATION_SUFFIXES:
                self._orientation = video.orientation
        self._output = av.open(str(path.resolve()), "w", container_options=options, **LENIENT_METADATA_OPTIONS)
        self._output.metadata.update(self._tags)
        self._encoder: VideoEncoder | None = None
        self._track_copier: tracks.TrackCopier | None = None

    def _add_streams(self, rgb: Pixels, frame: SourceFrame, panel_count: int) -> VideoEncoder:
        video = self._video
        encoder = VideoEncoder(self._output, self._suffix, rgb, frame.av_frame, video, self._frame_rate)
        if not video:
            return encoder
        if self._orientation != Orientation():
            encoder.stream.set_display_matrix(self._orientation.matrix)
        if video.stream.sample_aspect_ratio and self._suffix not in CODECS_BY_SUFFIX:
            ratio = frame.pixel_aspect_ratio
            encoder.stream.codec_context.sample_aspect_ratio = 1 / ratio if self._orientation.is_transposed else ratio
        tags = video_tags.build_copy_tags(video.stream.metadata, self._skipped_s, float(self._frame_rate))
        encoder.stream.metadata.update(tags)
        if self._spherical:
            self._prepare_spherical_stream(self._spherical, encoder.stream, panel_count)
        shift_s = video.start_time_s - self._offset_s
        self._track_copier = tracks.TrackCopier(
            video, self._output, self._suffix, self._time_range, shift_s, self._keep_audio
        )
        return encoder

    def _prepare_spherical_stream(self, spherical: SphericalMetadata, stream: Any, panel_count: int) -> None:
        if panel_count > 1 or not spherical.is_writable or self._suffix not in _SPHERICAL_SUFFIXES:
            log.warning(
                "%s is not marked as a 360-degree video; that needs an equirectangular or cubemap input, "
                "no --side-by-side, and a name that ends in one of %s",
                self._path.name, ", ".join(_SPHERICAL_SUFFIXES),
            )  # fmt: skip
            self._spherical = None
        elif self._suffix in tracks.MATROSKA_SUFFIXES:
            stream.metadata["title"] = stream.metadata.get("title", "") + matroska.TITLE_PADDING
            if spherical.stereo_mode:
                stream.metadata["stereo_mode"] = spherical.stereo_mode

    def write_panels(self, panels: list[Pixels], frame: SourceFrame, pending_packets: list[Any]) -> None:
        """Encode upright `panels` side by side as one frame, and drain `pending_packets` of the other tracks."""
        rgb = stack_horizontally(panels)
        if self._suffix in CODECS_BY_SUFFIX:  # VP9 and GIF bitstreams have no pixel aspect ratio that players apply.
            rgb = resize_to_square_pixels(rgb, frame.pixel_aspect_ratio)
        rgb = self._orientation.invert_orientation(rgb if self._allows_odd_size else _pad_to_even_size(rgb))
        self._encoder = self._encoder or self._add_streams(rgb, frame, len(panels))
        self._mux_packets(self._encoder.encode_frame(rgb, frame.offset_s + self._offset_s), pending_packets)

    def flush_streams(self, pending_packets: list[Any]) -> None:
        self._mux_packets(self._encoder.flush_packets() if self._encoder else [], pending_packets)
        if self._track_copier:
            self._track_copier.flush_transcoders()

    def _mux_packets(self, packets: list[Any], pending_packets: list[Any]) -> None:
        self._output.mux(packets)
        while pending_packets and self._track_copier:
            self._track_copier.copy_packet(pending_packets.pop(0))

    def close(self) -> None:
        self._output.close()

    def append_metadata(self) -> None:
        """Add the metadata that PyAV cannot write to the closed file."""
        if self._suffix in tracks.QUICKTIME_SUFFIXES:
            video_tags.write_quicktime_keys(self._path, self._tags)
            if self._spherical and self._encoder:
                self._spherical.write_quicktime(self._path, self._encoder.quicktime_tag)
        elif self._spherical:
            self._spherical.write_matroska(self._path)


def _is_full_chroma_h264(video: VideoReader, av_frame: Any) -> bool:
    """A player that opens such an input also opens a 4:4:4 output, so that can keep an odd size."""
    return video.stream.codec_context.name == "h264" and av_frame.format.name in ("yuv444p", "yuvj444p")


def _pad_to_even_size(rgb: Pixels) -> Pixels:
    """H.264 and H.265 hold an odd size only in 4:4:4, which few players open, so a last row or column is repeated."""
    rows = rgb.shape[0] % 2
    columns = rgb.shape[1] % 2
    return cv2.copyMakeBorder(rgb, 0, rows, 0, columns, cv2.BORDER_REPLICATE) if rows or columns else rgb


def _estimate_frame_rate(frames: Iterator[SourceFrame]) -> tuple[Iterator[SourceFrame], Fraction]:
    """The same frames, and the usual rate of the first few. Only AVI needs it to be right."""
    first = list(islice(frames, 9))
    steps = [after.offset_s - before.offset_s for before, after in pairwise(first) if after.offset_s > before.offset_s]
    rate = min(max(1 / statistics.median(steps), 0.01), 1000) if steps else 30
    return chain(first, frames), Fraction(rate).limit_denominator(1001)


def _letterbox_frame(rgb: Pixels, size: Size) -> Pixels:
    """Enlarged to `size`, with black bars if it has another shape."""
    height, width = rgb.shape[:2]
    if (height, width) == size:
        return rgb
    if height > size[0] or width > size[1]:
        raise _FrameTooLarge
    scales = size[0] / height, size[1] / width
    if max(scales) < min(scales) * (1 + _ASPECT_RATIO_TOLERANCE):
        height, width = size
    else:
        height = round(height * min(scales))
        width = round(width * min(scales))
    rgb = cv2.resize(rgb, (width, height), interpolation=cv2.INTER_CUBIC)
    rows = size[0] - height
    columns = size[1] - width
    return np.pad(rgb, ((rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)))
