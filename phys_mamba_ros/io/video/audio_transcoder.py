"""Re-encodes an audio stream that the output's container cannot hold unchanged."""

from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

import av

_SAMPLE_FORMATS = {"flac": "s32", "pcm_s24le": "s32", "pcm_s16le": "s16", "libopus": "flt"}  # Otherwise "fltp".
_BIT_RATE_PER_CHANNEL = 96_000
_FALLBACK_SAMPLE_RATE = 48_000
_MAX_TIMESTAMP_JITTER_S = 0.02  # A longer step is a gap in the audio.


class AudioSettings(NamedTuple):
    codec: str
    sample_rate: int
    layout: str

    def add_stream(self, output: Any) -> Any:
        stream = output.add_stream(self.codec, self.sample_rate, layout=self.layout)
        stream.codec_context.format = _SAMPLE_FORMATS.get(self.codec, "fltp")
        stream.codec_context.bit_rate = _BIT_RATE_PER_CHANNEL * stream.codec_context.layout.nb_channels
        return stream


def list_audio_settings(stream: Any, codec: str) -> list[AudioSettings]:
    """Return the settings to try for encoding `stream` with `codec`, the closest to its own first."""
    decoder = stream.codec_context
    default_layout = f"{decoder.layout.nb_channels}c"  # FFmpeg's name for the usual layout of so many channels.
    layouts = default_layout, decoder.layout.name, "stereo"
    sample_rates = decoder.sample_rate, _FALLBACK_SAMPLE_RATE
    return [AudioSettings(codec, sample_rate, layout) for layout, sample_rate in product(layouts, sample_rates)]


class AudioTranscoder:
    """Decodes the packets of one stream, and encodes them for `output_stream`, `shift_s` seconds earlier."""

    def __init__(self, input_stream: Any, output_stream: Any, shift_s: float) -> None:
        self._input_stream = input_stream
        self._output_stream = output_stream
        self._shift_s = shift_s
        self._resampler: Any = None
        self._input_settings: tuple[str, str, int] | None = None
        self._next_time_s: float | None = None

    def transcode_packet(self, packet: Any) -> list[Any]:
        """Return the encoded packets that are ready. None flushes the stream. Raises av.FFmpegError on damage."""
        packets = []
        for frame in self._input_stream.codec_context.decode(packet):
            if self._retime_frame(frame):
                packets += self._encode_frame(frame)
        if packet is None and self._resampler:
            packets += self._resample_and_encode(None)
            packets += self._output_stream.encode(None)
        return packets

    def _retime_frame(self, frame: Any) -> bool:
        """Give `frame` its output timestamp, and return whether that is within the output."""
        time_s = self._next_time_s
        if frame.pts is not None:
            stored_time_s = float(frame.pts * self._input_stream.time_base) - self._shift_s
            if time_s is None or stored_time_s > time_s + _MAX_TIMESTAMP_JITTER_S:
                time_s = stored_time_s
        frame.pts = round((time_s or 0) * frame.sample_rate)
        frame.time_base = Fraction(1, frame.sample_rate)
        self._next_time_s = (frame.pts + frame.samples) / frame.sample_rate
        return frame.pts >= 0

    def _encode_frame(self, frame: Any) -> list[Any]:
        packets = []
        input_settings = frame.format.name, frame.layout.name, frame.sample_rate
        if input_settings != self._input_settings:  # A broadcast or a joined recording can change them midway.
            if self._resampler:
                packets += self._resample_and_encode(None)
            encoder = self._output_stream.codec_context
            self._resampler = av.AudioResampler(encoder.format, encoder.layout, encoder.sample_rate)
            self._input_settings = input_settings
        return packets + self._resample_and_encode(frame)

    def _resample_and_encode(self, frame: Any) -> list[Any]:
        blocks = self._resampler.resample(frame)
        return [packet for block in blocks if block is not None for packet in self._output_stream.encode(block)]
