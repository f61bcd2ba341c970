"""Decodes video files and streams to RGB."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.stream import Disposition

from ...utils.defaults import validate_frame_size
from ...utils.errors import PhysMambaError
from ...utils.time_range import FULL_TIME_RANGE, TimeRange
from ..image.image_io import Pixels, to_8_bit
from .color_conversion import ColorConverter
from .display import Orientation, deinterlace_frames
from .frame_loss import FrameLossDetector

log = logging.getLogger(__name__)

# Tags need not be UTF-8. From PyAV 19 on, such bytes always pass through as they are.
LENIENT_METADATA_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "surrogateescape"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_MAX_PIXEL_ASPECT_RATIO = 8  # A more extreme value is a damaged tag.
_PHOTO_BRANDS = ("heic", "heix", "heim", "heis", "mif1", "mif2", "avif")
_MAX_DTS_REGRESSION_S = 0.1  # A larger step back in the decoding timestamps is an encoder restart.
_MAX_BUFFERED_PACKETS = 600  # While seeking, the packets that are left undecoded in case a later key frame follows.


class VideoReader:
    """Decodes the first video stream of a file or a live source. `error_count` counts what could not be decoded.

    Args:
        source: A path, a URL or a file object.
        name: The name for messages; by default, `source`.
        options: Passed to `av.open`.

    Raises:
        PhysMambaError: `source` cannot be opened, has no video stream, or has frames past the size limit.

    Example:
        with VideoReader(Path("dive.mp4")) as video:
            for frame in video.decode_frames():
                print(video.get_timestamp(frame), video.to_rgb(frame).shape)
    """

    def __init__(self, source: Any, name: str | None = None, **options: Any) -> None:
        self.name = name or str(source)
        self.error_count = 0
        try:
            self.container = av.open(
                str(source.resolve()) if isinstance(source, Path) else source,
                "r",
                **LENIENT_METADATA_OPTIONS,
                **options,
            )
        except av.FFmpegError as error:  # Its own message would quote the URL, password and all.
            raise PhysMambaError(f"{self.name}: cannot be opened as video ({error.strerror})") from None
        streams = list(self.container.streams.video)
        streams = [stream for stream in streams if not stream.disposition & Disposition.attached_pic] or streams
        try:
            if not streams or streams[0].codec_context is None:
                raise PhysMambaError(f"{self.name}: no video stream that can be decoded")
            if self.container.metadata.get("major_brand") in _PHOTO_BRANDS:  # FFmpeg would show its tiles as streams.
                raise PhysMambaError(f"{self.name}: a HEIC or AVIF photo, not a video; a HEIC's name must end in .heic")
            try:
                validate_frame_size(streams[0].codec_context.width or 1, streams[0].codec_context.height or 1)
            except PhysMambaError as error:
                raise PhysMambaError(f"{self.name}: {error}") from None
        except PhysMambaError:
            self.container.close()
            raise
        self.video_streams = streams  # Without cover images.
        self.stream = streams[0]
        self.frame_rate = self.stream.guessed_rate or self.stream.average_rate or Fraction(30)
        self.start_time_s = float((self.stream.start_time or 0) * (self.stream.time_base or 0))
        self._converter = ColorConverter()
        self._path = source if isinstance(source, Path) else None
        self._loss_detector: FrameLossDetector | None = None  # Only a file has one.
        self.orientation = Orientation()  # Known from the first frame on.

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.container.close()

    def report_loss(self, message: str) -> None:
        """Log data that could not be decoded, and add it to `error_count`."""
        self.error_count += 1
        log.warning("%s: %s", self.name, message)

    @property
    def duration(self) -> float | None:
        """Its length in seconds, as its header gives it or as FFmpeg guesses it."""
        return self.container.duration / av.time_base if self.container.duration else None

    @property
    def pixel_aspect_ratio(self) -> Fraction:
        """The displayed width over height of a pixel that `to_rgb` returns. It is known from the first frame on."""
        stored = self.stream.sample_aspect_ratio
        ratio = Fraction(stored.numerator, stored.denominator) if stored else Fraction(1)
        if not 1 / _MAX_PIXEL_ASPECT_RATIO <= ratio <= _MAX_PIXEL_ASPECT_RATIO:
            return Fraction(1)
        return 1 / ratio if self.orientation.is_transposed else ratio

    @property
    def _is_indexed(self) -> bool:
        return self.container.format.name.startswith(("mov", "matroska"))

    @property
    def _lacks_timestamps(self) -> bool:
        """AVI stores no display times, and FFmpeg's guesses are uneven when frames are reordered."""
        return self.container.format.name == "avi" and self.stream.codec_context.has_b_frames

    def get_timestamp(self, frame_or_packet: Any) -> float:
        """A frame's or a packet's time from the first frame, to the microsecond."""
        return round(float((frame_or_packet.pts or 0) * frame_or_packet.time_base) - self.start_time_s, 6)

    def decode_frames(
        self, handle_other_packet: Callable[[Any], None] | None = None, time_range: TimeRange = FULL_TIME_RANGE
    ) -> Iterator[Any]:
        """Yield each frame in `time_range`, progressive and with an increasing `pts`."""
        for frame in deinterlace_frames(self._decode_packets(handle_other_packet, time_range)):
            if self.get_timestamp(frame) >= time_range.end:
                return
            if not time_range.start or self.get_timestamp(frame) >= time_range.start:
                yield frame

    def _decode_packets(
        self, handle_other_packet: Callable[[Any], None] | None, time_range: TimeRange
    ) -> Iterator[Any]:
        time_base = self.stream.time_base or 1 / self.frame_rate
        previous_pts = None
        packet_count = 0
        if self._path:
            self._loss_detector = FrameLossDetector(
                self._path, self.stream, float(self.frame_rate), time_range, self.report_loss
            )
        can_seek = time_range.start and not self._lacks_timestamps
        for packet in self._demux_from_key_frame(time_range.start) if can_seek else self._demux_packets():
            if packet is not None and packet.stream is not self.stream:
                if handle_other_packet and packet.size and self._is_in_range(packet, time_range):
                    handle_other_packet(packet)
                continue
            if packet and packet.size:
                packet_count += 1
            if packet is not None and packet.is_corrupt:
                self.report_loss(f"frame {packet_count} is cut short")
            if packet is not None and self._loss_detector:
                self._loss_detector.add_decoder_input(packet)
            try:
                frames = self.stream.decode(packet)
            except av.EOFError:
                break
            except av.FFmpegError:
                self.report_loss(f"frame {packet_count} is damaged and was left out")
                continue
            for frame in frames:
                if previous_pts is None:
                    self.orientation = Orientation.from_frame(frame)
                if frame.is_corrupt:
                    self.report_loss(f"frame {packet_count} is damaged")
                if self._loss_detector:
                    self._loss_detector.add_frame(frame)
                if self._lacks_timestamps or frame.pts is None:
                    frame.pts = (
                        0 if previous_pts is None else previous_pts + max(1, round(1 / (self.frame_rate * time_base)))
                    )
                elif previous_pts is not None and frame.pts <= previous_pts:
                    frame.pts = previous_pts + 1
                frame.time_base = time_base
                previous_pts = frame.pts
                yield frame
        if previous_pts is None and not time_range.start:
            raise PhysMambaError(f"{self.name}: no frame can be decoded")
        if self._loss_detector:
            self._loss_detector.finish_stream()

    def _is_in_range(self, packet: Any, time_range: TimeRange) -> bool:
        return time_range == FULL_TIME_RANGE or time_range.start <= self.get_timestamp(packet) < time_range.end

    def _demux_from_key_frame(self, start: float) -> Iterator[Any]:
        """Yield the packets, except for video packets before the last key frame at or before `start` seconds."""
        if self._is_indexed and start > 1:  # A second early, since an index is by the order of decoding.
            with suppress(av.FFmpegError):
                self.container.seek(round((self.start_time_s + start - 1) / self.stream.time_base), stream=self.stream)
        buffered: list[Any] = []
        packets = self._demux_packets()
        for packet in packets:
            if packet is not None and packet.stream is not self.stream:
                yield packet
                continue
            is_early = packet is not None and packet.pts is not None and self.get_timestamp(packet) <= start
            buffered = [packet] if is_early and packet.is_keyframe else [*buffered, packet]
            if not is_early or len(buffered) > _MAX_BUFFERED_PACKETS:
                yield from buffered
                buffered = []
            if not is_early:
                break
        yield from packets

    def _demux_packets(self) -> Iterator[Any]:
        end = 0.0
        shifts = Counter[int]()
        latest = dict[int, tuple[int, int]]()
        try:
            for packet in self.container.demux():
                if packet.dts is not None and packet.pts is not None:
                    # When an encoder restarts, its timestamps go back. Shift them to continue from the last one.
                    index = packet.stream.index
                    previous_dts, previous_duration = latest.get(index, (packet.dts, 0))
                    if (previous_dts - packet.dts - shifts[index]) * packet.time_base > _MAX_DTS_REGRESSION_S:
                        shifts[index] = previous_dts + max(previous_duration, 1) - packet.dts
                    packet.pts = packet.pts + shifts[index]
                    packet.dts = packet.dts + shifts[index]
                    latest[index] = packet.dts, packet.duration or packet.dts - previous_dts
                if packet.pts is not None:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if self._loss_detector:
                    self._loss_detector.add_demuxed_packet(packet)
                yield packet
        except av.FFmpegError as error:
            self.report_loss(f"reading failed ({error.strerror})")
            yield None  # Flushes the decoder.
        declared_duration = self.duration or 0
        # Other containers have no duration in their header, only FFmpeg's guess.
        if self._is_indexed and 0 < end < declared_duration - 2 / self.frame_rate - 0.05:
            count = round((declared_duration - end) * self.frame_rate)
            self.report_loss(
                f"cut short after {end:.1f} of {declared_duration:.1f} s; about {count} frames are missing"
            )

    def to_rgb(self, frame: Any, keep_depth: bool = False) -> Pixels:
        """A decoded frame as upright RGB: uint8, or uint16 if `keep_depth` and the video has over 8 bits."""
        validate_frame_size(frame.width, frame.height)
        pixels = self._converter.to_rgb(frame)
        return self.orientation.apply_orientation(pixels if keep_depth else to_8_bit(pixels))
