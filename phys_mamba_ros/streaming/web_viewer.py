"""The web viewer's HTTP server."""

import asyncio
import base64
import hashlib
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

from aiohttp import web

from ..io.network.connections import build_bind_error
from .access_control import AccessPolicy
from .stream_output import LiveFrame
from .viewer_clients import WebSocketClient, serve_mjpeg
from .viewer_state import FEED_TIMEOUT_S, ViewerState, encode_image

_MAX_VIEWERS = 16
_TOO_MANY_VIEWERS = f"Too many viewers: the limit is {_MAX_VIEWERS}, so close another one"
_EMBEDDABLE_PATHS = ("/embed", "/video.mjpg")  # They have no controls, and an embedding site cannot read their pixels.
_HTML, _SCRIPT, _STYLE = (
    files(__package__).joinpath(f"web_viewer.{suffix}").read_text("utf-8") for suffix in ("html", "js", "css")
)
_PAGE = _HTML.replace("<style>", f"<style>{_STYLE}").replace("<script>", f"<script>{_SCRIPT}")


def _format_csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src {_format_csp_hash(_SCRIPT)}; style-src {_format_csp_hash(_STYLE)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
)


async def _add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    is_embeddable = request.path in _EMBEDDABLE_PATHS
    framing_policy = "" if is_embeddable else "; frame-ancestors 'none'"
    response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY + framing_policy
    response.headers["Cross-Origin-Resource-Policy"] = "cross-origin" if is_embeddable else "same-origin"
    response.headers["Referrer-Policy"] = "no-referrer"
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers["Cache-Control"] = "no-store"


class WebViewerServer:
    """An output that serves `state` on `host`:`port`, in its own thread. `AccessPolicy` gets `default_token`.

    Attributes:
        url: The page's URL, with the token if one is required.

    Raises:
        PhysMambaError: If the address cannot be bound.
    """

    def __init__(self, host: str, port: int, state: ViewerState, default_token: str = "") -> None:
        self._state = state
        self._wake_events = set[asyncio.Event]()  # One for each client.
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._access = AccessPolicy(str(address[0]), default_token)
            listener = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            advice = "close the program that uses it, or choose another port"
            raise build_bind_error(f"http://{host}:{port}", error, advice) from error
        url_host = str(address[0])
        query = ""
        if self._access.token:
            url_host = socket.gethostname() if host in ("0.0.0.0", "::") else host
            query = f"?token={self._access.token}"
        self.url = f"http://{f'[{url_host}]' if ':' in url_host else url_host}:{port}/{query}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="web viewer", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_server(listener), self._loop).result()

    def send_frame(self, frame: LiveFrame) -> None:
        self._state.set_frame(frame)
        self._loop.call_soon_threadsafe(self._notify_clients)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stop_server(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _notify_clients(self) -> None:
        for wake_event in self._wake_events:
            wake_event.set()

    @contextmanager
    def _register_client(self) -> Iterator[asyncio.Event]:
        """Count a client as connected. Yields an event that is set at each new frame."""
        wake_event = asyncio.Event()
        self._wake_events.add(wake_event)
        try:
            yield wake_event
        finally:
            self._wake_events.remove(wake_event)

    async def _start_server(self, listener: socket.socket) -> None:
        @web.middleware
        async def check_access(request: web.Request, handler: Any) -> Any:
            if denial_reason := self._access.get_denial_reason(request.headers, request.query.get("token", "")):
                raise web.HTTPForbidden(text=denial_reason)
            return await handler(request)

        app = web.Application(middlewares=[check_access])
        app.on_response_prepare.append(_add_security_headers)
        app.router.add_get("/", self._serve_page)
        app.router.add_get("/embed", self._serve_page)
        app.router.add_get("/feed", self._serve_feed)
        app.router.add_get("/snapshot", self._serve_snapshot)
        app.router.add_get("/video.mjpg", self._serve_mjpeg, allow_head=False)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)  # The log would hold the token.
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    async def _stop_server(self) -> None:
        await self._runner.cleanup()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}  # `cleanup` does not await the handlers that it cancels.
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve_page(self, request: web.Request) -> web.Response:
        is_embedded = request.path in _EMBEDDABLE_PATHS
        text = _PAGE.replace("<body>", '<body class="embedded">') if is_embedded else _PAGE
        return web.Response(text=text, content_type="text/html")

    async def _serve_snapshot(self, _: web.Request) -> web.Response:
        if not (latest := self._state.latest):
            raise web.HTTPServiceUnavailable(text="No frame has arrived yet.")
        age_s = latest.get_age()
        filename = time.strftime("dive-%Y%m%d-%H%M%S", time.localtime(time.time() - age_s))
        if age_s > FEED_TIMEOUT_S:
            filename += f"-{age_s:.0f}s-old"
        return web.Response(
            body=await asyncio.to_thread(encode_image, latest.frame.output, ".png", latest.frame.pixel_aspect_ratio),
            content_type="image/png",
            headers={"Content-Disposition": f'attachment; filename="{filename}.png"'},
        )

    async def _serve_feed(self, request: web.Request) -> web.WebSocketResponse:
        websocket = web.WebSocketResponse(heartbeat=30, compress=False, max_msg_size=4096)
        await websocket.prepare(request)
        if len(self._wake_events) >= _MAX_VIEWERS:
            await websocket.send_json({"rejection": _TOO_MANY_VIEWERS})  # A script cannot read the HTTP status.
            await websocket.close()
            return websocket
        with self._register_client() as wake_event:
            await WebSocketClient(self._state, websocket, wake_event).serve_client()
        return websocket

    async def _serve_mjpeg(self, request: web.Request) -> web.StreamResponse:
        if len(self._wake_events) >= _MAX_VIEWERS:
            raise web.HTTPServiceUnavailable(text=_TOO_MANY_VIEWERS)
        with self._register_client() as wake_event:
            return await serve_mjpeg(request, self._state, wake_event)
