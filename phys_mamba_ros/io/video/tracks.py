"""Copies a video's audio, subtitles, telemetry, attachments and chapters into a new file."""

import io
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import av

from ...utils.errors import PhysMambaError
from ...utils.time_range import TimeRange
from .audio_transcoder import AudioTranscoder, list_audio_settings
from .video_reader import LENIENT_METADATA_OPTIONS, VideoReader

log = logging.getLogger(__name__)

QUICKTIME_SUFFIXES = (".mp4", ".mov", ".m4v")
MATROSKA_SUFFIXES = (".mkv", ".webm")
MPEG_TS_SUFFIXES = (".ts", ".mts", ".m2ts")
_LAYOUT_NAMES = {"1 channels": "mono", "2 channels": "stereo"}  # MP4 needs a named layout.
# FFmpeg silently writes any other codec to a transport stream as unplayable data. By `mpegts_m2ts_mode`:
_TS_CODECS = {
    "0": {"aac", "ac3", "eac3", "mp2", "mp3", "opus", "dts", "dvb_subtitle", "dvb_teletext"},
    "1": {"ac3", "eac3", "dts", "truehd", "pcm_bluray", "hdmv_pgs_subtitle", "hdmv_text_subtitle"},
}
# For audio that cannot be copied: a lossless codec where the container's usual players accept one, and otherwise AAC.
_AUDIO_ENCODERS = {".mkv": "flac", ".mov": "pcm_s24le", ".avi": "pcm_s16le", ".webm": "libopus"}


def _get_codec_name(stream: Any) -> str:
    return stream.codec_context.codec.canonical_name


def _is_audio_or_subtitle(stream: Any) -> bool:
    return stream.type in ("audio", "subtitle") and stream.codec_context is not None


def _select_m2ts_mode(video: VideoReader) -> str:
    """Prefer the mode that holds all subtitles, since only audio can be transcoded, and then the one for the audio."""
    streams = [stream for stream in video.container.streams if _is_audio_or_subtitle(stream)]

    def count_supported(mode: str) -> tuple[int, int]:
        types = [stream.type for stream in streams if _get_codec_name(stream) in _TS_CODECS[mode]]
        return types.count("subtitle"), types.count("audio")

    return max(_TS_CODECS, key=count_supported)


def get_container_options(video: VideoReader, target: Path) -> dict[str, str]:
    """Return the muxer options that `target` needs to hold the tracks of `video`."""
    return {"mpegts_m2ts_mode": _select_m2ts_mode(video)} if target.suffix.lower() in MPEG_TS_SUFFIXES else {}


def _add_stream_copy(stream: Any, output: Any) -> Any:
    copy = output.add_stream_from_template(stream)
    if stream.type == "audio" and stream.codec_context.layout.name in _LAYOUT_NAMES:
        copy.codec_context.layout = _LAYOUT_NAMES[stream.codec_context.layout.name]
    return copy


def _can_add_stream(suffix: str, add_stream: Callable[[Any], Any]) -> bool:
    """Write a trial header, since a muxer may know a codec and still reject its bitstream format."""
    buffer: Any = io.BytesIO()
    buffer.name = f"trial{suffix}"  # Selects the muxer.
    trial = av.open(buffer, "w", **LENIENT_METADATA_OPTIONS)
    try:
        add_stream(trial)
        trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    finally:
        with suppress(av.FFmpegError):
            trial.close()
    return True


def _can_copy_stream(video: VideoReader, stream: Any, suffix: str) -> bool:
    if stream.type == "data":  # It has a meaning only in its own container family, and only if FFmpeg knows its codec.
        families = {"mov": QUICKTIME_SUFFIXES, "mpegts": MPEG_TS_SUFFIXES}
        is_supported = suffix in families.get(video.container.format.name.split(",")[0], ()) and bool(stream.name)
    elif suffix in MPEG_TS_SUFFIXES and _is_audio_or_subtitle(stream):
        is_supported = _get_codec_name(stream) in _TS_CODECS[_select_m2ts_mode(video)]
    else:
        is_supported = _is_audio_or_subtitle(stream)
    return is_supported and _can_add_stream(suffix, partial(_add_stream_copy, stream))


def _is_generated_by_muxer(video: VideoReader, stream: Any, suffix: str) -> bool:
    """QuickTime stores its timecode and its chapters as data tracks, which the muxer generates from the tags."""
    chapter_count = len(video.container.chapters())
    is_timecode = "timecode" in stream.metadata and not stream.name and suffix in (*QUICKTIME_SUFFIXES, ".mkv")
    is_chapter_list = 0 < chapter_count == stream.frames and "MET" not in stream.metadata.get("handler_name", "")
    return stream.type == "data" and (is_timecode or is_chapter_list)


class TrackCopier:
    """Adds the non-video streams of `video` to `output`, with timestamps that are `shift_s` seconds earlier.

    Audio is transcoded only if the container cannot hold it unchanged. Without `keep_audio`, it is omitted.

    Raises:
        PhysMambaError: Audio or subtitles would be lost, and another container can hold them.
    """

    def __init__(
        self, video: VideoReader, output: Any, suffix: str, time_range: TimeRange, shift_s: float, keep_audio: bool
    ) -> None:
        self._video = video
        self._output = output
        self._suffix = suffix
        self._shift_s = shift_s
        self._copies: dict[int, Any] = {}
        self._transcoders: dict[int, AudioTranscoder] = {}
        reported_indices = {stream.index for stream in video.video_streams}  # `VideoSource` names the skipped ones.
        for stream in video.container.streams:
            if stream.type == "audio" and not keep_audio:
                continue
            if stream.index not in reported_indices and not _is_generated_by_muxer(video, stream, suffix):
                self._add_stream(stream)
        self._copy_chapters(video.start_time_s + time_range.end)

    def _add_stream(self, stream: Any) -> None:
        output_stream = None
        if stream.type == "attachment" and self._suffix == ".mkv":
            self._output.add_stream_from_template(stream)
            return
        if _can_copy_stream(self._video, stream, self._suffix):
            output_stream = _add_stream_copy(stream, self._output)
            self._copies[stream.index] = output_stream
        elif _is_audio_or_subtitle(stream):
            if stream.type == "audio":
                output_stream = self._add_transcoded_stream(stream)
            if output_stream is None:
                self._check_no_other_container(stream)
        if output_stream is None:
            log.warning("%s: its %s stream %d is not copied", self._video.name, stream.type, stream.index)
        else:
            output_stream.metadata.update(stream.metadata)
            output_stream.disposition = stream.disposition

    def _add_transcoded_stream(self, stream: Any) -> Any:
        """Return the new output stream, or None if no settings suit the container."""
        is_m2ts = self._suffix in MPEG_TS_SUFFIXES and _select_m2ts_mode(self._video) == "1"
        codec = "ac3" if is_m2ts else _AUDIO_ENCODERS.get(self._suffix, "aac")
        for settings in list_audio_settings(stream, codec):
            if _can_add_stream(self._suffix, settings.add_stream):
                output_stream = settings.add_stream(self._output)
                self._transcoders[stream.index] = AudioTranscoder(stream, output_stream, self._shift_s)
                log.info(
                    "%s: a %s file cannot hold its %s audio, so it is transcoded to %s (%s, %d Hz)",
                    self._video.name, self._suffix, _get_codec_name(stream), _get_codec_name(output_stream),
                    output_stream.codec_context.layout.name, settings.sample_rate,
                )  # fmt: skip
                return output_stream
        return None

    def _check_no_other_container(self, stream: Any) -> None:
        """Raise an error that names the containers that can hold `stream`, if there are any."""
        suffixes = [suffix for suffix in (".mkv", ".mp4", ".mts") if _can_copy_stream(self._video, stream, suffix)]
        if stream.type == "audio" and self._suffix == ".gif":
            raise PhysMambaError(
                f"{self._video.name}: a .gif file cannot hold its audio; "
                "give --no-audio, or end the output's name in .mp4 or .mkv"
            )
        if suffixes:
            raise PhysMambaError(
                f"{self._video.name}: a {self._suffix} file cannot hold its {stream.type} "
                f"({_get_codec_name(stream)}); end the output's name in {' or '.join(suffixes)}"
            )

    def _copy_chapters(self, end_s: float) -> None:
        chapters = []
        for chapter in self._video.container.chapters():
            time_base = float(chapter["time_base"])
            start, end = (
                round((min(chapter[edge] * time_base, end_s) - self._shift_s) / time_base) for edge in ("start", "end")
            )
            if end > max(start, 0):
                chapters.append(chapter | {"start": max(start, 0), "end": end})
        if chapters:
            self._output.set_chapters(chapters)

    def copy_packet(self, packet: Any) -> None:
        """Write a packet of the input, unless its stream is omitted or it precedes the output's start."""
        if packet.stream.index in self._transcoders:
            self._transcode_packet(packet.stream.index, packet)
        if packet.stream.index not in self._copies:
            return
        if self._shift_s and packet.pts is not None and packet.dts is not None:
            shift = round(self._shift_s / packet.time_base)
            packet.pts -= shift
            packet.dts -= shift
            if packet.pts < 0:
                return
        packet.stream = self._copies[packet.stream.index]
        self._output.mux(packet)

    def flush_transcoders(self) -> None:
        for stream_index in self._transcoders:
            self._transcode_packet(stream_index, None)

    def _transcode_packet(self, stream_index: int, packet: Any) -> None:
        try:
            packets = self._transcoders[stream_index].transcode_packet(packet)
        except av.FFmpegError as error:
            self._video.report_loss(f"a packet of audio stream {stream_index} was left out ({error.strerror})")
        else:
            self._output.mux(packets)
