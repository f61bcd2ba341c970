"""Sends RTP/H.264 to a UDP port, as ground stations expect."""

import logging
from typing import Any

import av
import numpy as np

from . import h264
from .stream_output import LiveFrame, ThreadedOutput

log = logging.getLogger(__name__)

_INITIAL_FRAME_RATE = 30.0
_RATE_TOLERANCE = 0.08
_MAX_FRAME_INTERVAL_S = 0.5  # A longer interval is an outage, and is excluded from the frame rate.


class UdpOutput(ThreadedOutput[LiveFrame]):
    """Encodes frames at `bitrate` bits per second, and sends them to `host`:`port` with payload type 96."""

    def __init__(self, host: str, port: int, bitrate: int, encoder: str) -> None:
        self._bitrate = bitrate
        self._encoder_name = encoder
        self._muxer: Any = None
        self._encoder: h264.H264Encoder | None = None
        self._timeline = h264.MonotonicTimeline()
        self._timestamps: list[float] = []  # Of the frames since the last key frame.
        super().__init__(f"udp://{f'[{host}]' if ':' in host else host}:{port}")

    def write_frame(self, frame: LiveFrame) -> None:
        if self._muxer is None:
            # RTCP would go to the next port, where ground stations may have a second stream.
            options = {"payload_type": "96", "rtpflags": "skip_rtcp"}
            self._muxer = av.open(f"{self.name}?pkt_size=1400", "w", "rtp", container_options=options)
        timestamp_s = self._timeline.get_timestamp(frame.arrival_time)
        encoder = self._prepare_encoder(frame, timestamp_s)
        for packet in encoder.encode_frame(frame.output, timestamp_s):
            packet.stream = self._muxer.streams[0]
            self._muxer.mux(packet)

    def _prepare_encoder(self, frame: LiveFrame, timestamp_s: float) -> h264.H264Encoder:
        """Return the encoder. Rate control assumes a fixed frame rate, so a new rate or size replaces it."""
        encoder = self._encoder
        size = h264.get_encoded_size(frame.output)
        has_format = encoder is not None and encoder.has_format(size, frame.pixel_aspect_ratio)
        self._timestamps.append(timestamp_s)
        if encoder and has_format and not encoder.is_keyframe_due(timestamp_s):
            return encoder
        rate = self._estimate_frame_rate() or (encoder.rate if encoder else _INITIAL_FRAME_RATE)
        self._timestamps = [timestamp_s]
        if encoder and has_format and abs(rate / encoder.rate - 1) < _RATE_TOLERANCE:
            return encoder
        name = h264.select_encoder(self._encoder_name, size)
        if not self._muxer.streams:
            self._muxer.add_mux_stream("h264", width=size[0], height=size[1], time_base=h264.RTP_TIME_BASE)
        if not encoder or encoder.size != size:
            log.info("%s: sending %dx%d at %g Mbit/s, with %s", self.name, *size, self._bitrate / 1e6, name)
        context = av.CodecContext.create(name, "w")
        self._encoder = h264.H264Encoder(context, size, rate, self._bitrate, frame.pixel_aspect_ratio)
        return self._encoder

    def _estimate_frame_rate(self) -> float | None:
        intervals = np.diff(self._timestamps)
        valid_intervals = intervals[intervals < _MAX_FRAME_INTERVAL_S]
        return float(np.clip(1 / valid_intervals.mean(), 1, 240)) if len(valid_intervals) else None

    def release_resources(self) -> None:
        muxer = self._muxer
        self._muxer = None
        self._encoder = None
        if muxer:
            muxer.close()
