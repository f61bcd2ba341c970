"""Sends frames to one client of the web viewer, over a WebSocket or as MJPEG."""

import asyncio
import json
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np
from aiohttp import WSMsgType, web

from .viewer_state import FEED_TIMEOUT_S, ViewerState, encode_image

_MAX_FRAMES_IN_FLIGHT = 2  # The browser decodes one while the next is in transit.
_STATUS_INTERVAL_S = 0.25
_STATISTICS_WINDOW_S = 2.0
_CHUNK_BYTES = 16 << 10  # Each chunk shows the browser that a slow link is still connected.
_SLOW_TRANSFER_S = 0.25
_FAST_TRANSFER_S = 0.04  # At twice the width, a frame would still not be slow.
_UPSCALE_DELAY_S = 3.0
_MAX_DOWNSCALE = 8
_MJPEG_BOUNDARY = "frame"
_MJPEG_SEND_BUFFER_BYTES = 128 << 10  # A larger buffer would queue seconds of video on a slow link.
_PLACEHOLDER_SHAPE = 360, 640, 3


class _SentFrame(NamedTuple):
    arrival_time: float
    downscale: int


class WebSocketClient:
    """One browser. It gets the latest frame whenever it has drawn an earlier one, at a size that its link can carry.

    The server sends JSON statuses, and each frame as `{"jpeg_sizes": [OUTPUT, RAW]}` followed by binary chunks of those
    JPEGs. The browser sends `[NAME, VALUE]`: a control, "raw" with a boolean, or "drawn" with the seconds that the
    frame's chunks took to arrive.
    """

    def __init__(self, state: ViewerState, websocket: web.WebSocketResponse, wake_event: asyncio.Event) -> None:
        self._state = state
        self._websocket = websocket
        self._wake_event = wake_event
        self._includes_raw = False
        self._in_flight: deque[_SentFrame] = deque()
        self._drawn: deque[tuple[float, float]] = deque(maxlen=480)  # (draw time, delay) of each frame.
        self._control_count = 0
        self._downscale = 1
        self._slow_count = 0  # Consecutive slow transfers.
        self._fast_since = time.monotonic()

    async def serve_client(self) -> None:
        tasks = [asyncio.create_task(self._send_frames()), asyncio.create_task(self._send_status())]
        try:
            async for message in self._websocket:
                if message.type == WSMsgType.TEXT:
                    with suppress(ValueError, TypeError, IndexError):  # The page sends no invalid message.
                        self._handle_message(*json.loads(message.data))
                self._wake_event.set()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _handle_message(self, name: str, value: Any) -> None:
        if name == "drawn":
            frame = self._in_flight.popleft()
            now = time.monotonic()
            self._drawn.append((now, now - frame.arrival_time))
            if frame.downscale == self._downscale:
                self._adapt_downscale(transfer_s=value)
        elif name == "raw":
            self._includes_raw = bool(value)
        else:
            self._control_count += 1
            self._state.apply_control(name, value)

    def _adapt_downscale(self, transfer_s: float) -> None:
        now = time.monotonic()
        self._slow_count = self._slow_count + 1 if transfer_s > _SLOW_TRANSFER_S else 0
        if transfer_s > _FAST_TRANSFER_S:
            self._fast_since = now
        if self._slow_count > 1 or transfer_s > FEED_TIMEOUT_S:
            self._downscale = min(2 * self._downscale, _MAX_DOWNSCALE)
            self._slow_count = 0
        elif now - self._fast_since > _UPSCALE_DELAY_S:
            self._downscale = max(self._downscale // 2, 1)
            self._fast_since = now

    async def _send_frames(self) -> None:
        last_sent = None
        while True:
            self._wake_event.clear()
            latest = self._state.latest
            if not latest or (latest, self._includes_raw) == last_sent or len(self._in_flight) >= _MAX_FRAMES_IN_FLIGHT:
                await self._wake_event.wait()
                continue
            last_sent = latest, self._includes_raw
            self._in_flight.append(_SentFrame(latest.frame.arrival_time, self._downscale))
            versions = [False, True] if self._includes_raw else [False]
            jpegs = await asyncio.gather(*(latest.get_jpeg(is_raw, self._downscale) for is_raw in versions))
            await self._websocket.send_json({"jpeg_sizes": [len(jpeg) for jpeg in jpegs]})
            data = b"".join(jpegs)
            for offset in range(0, len(data), _CHUNK_BYTES):
                await self._websocket.send_bytes(data[offset : offset + _CHUNK_BYTES])

    async def _send_status(self) -> None:
        while True:
            now = time.monotonic()
            delays = sorted(delay for draw_time, delay in self._drawn if now - draw_time < _STATISTICS_WINDOW_S)
            client_status = {
                "rate": len(delays) / _STATISTICS_WINDOW_S,
                "delay": delays[len(delays) // 2] if delays else None,
                "downscale": self._downscale,
                "control_count": self._control_count,
            }
            await self._websocket.send_json(self._state.get_status() | client_status)
            await asyncio.sleep(_STATUS_INTERVAL_S)


def _render_notice(text: str) -> bytes:
    """Return a JPEG of `text` on black."""
    image = np.zeros(_PLACEHOLDER_SHAPE, np.uint8)
    (text_width, _), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 1, 2)
    origin = (image.shape[1] - text_width) // 2, image.shape[0] // 2
    cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 1, (255, 96, 80), 2, cv2.LINE_AA)
    return encode_image(image, ".jpg")


async def serve_mjpeg(request: web.Request, state: ViewerState, wake_event: asyncio.Event) -> web.StreamResponse:
    """Stream the latest frames as multipart JPEG. An <img> cannot show a status, so a notice replaces a lost feed."""
    response = web.StreamResponse(headers={"Content-Type": f"multipart/x-mixed-replace; boundary={_MJPEG_BOUNDARY}"})
    if client_socket := request.get_extra_info("socket"):
        client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MJPEG_SEND_BUFFER_BYTES)
    delimiter = f"--{_MJPEG_BOUNDARY}\r\n".encode()
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(delimiter)
        while True:
            wake_event.clear()
            if not (latest := state.latest):
                jpeg = _render_notice("Waiting for the camera")
            elif latest.get_age() > FEED_TIMEOUT_S:
                jpeg = _render_notice(f"Feed lost for {latest.get_age():.0f} s")
            else:
                jpeg = await latest.get_jpeg()
            header = f"Content-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n".encode()
            await response.write(header + jpeg + b"\r\n" + delimiter)  # A browser draws a part at the next delimiter.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(wake_event.wait(), 2 * _STATUS_INTERVAL_S)
    return response
