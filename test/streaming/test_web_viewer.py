import asyncio
import base64
import os
import re
import signal
import socket
import threading
import time
from contextlib import closing, suppress
from fractions import Fraction
from functools import partial

import aiohttp
import cv2
import numpy as np
import pytest
from helpers import network_streams
from helpers.common import compute_mean_abs_error

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.network import live_source
from phys_mamba_ros.io.network.live_decoder import LossStatistics
from phys_mamba_ros.io.ros_messages.image_messages import FrameHeader, ImageFrame
from phys_mamba_ros.restoration.estimate import Estimate, Visibility
from phys_mamba_ros.streaming import web_viewer
from phys_mamba_ros.streaming.access_control import TOKEN_ENV_VAR, AccessPolicy
from phys_mamba_ros.streaming.recorder import Recorder
from phys_mamba_ros.streaming.relay import StreamRelay
from phys_mamba_ros.streaming.stream_output import LiveFrame
from phys_mamba_ros.streaming.viewer_state import ViewerState
from phys_mamba_ros.streaming.web_viewer import WebViewerServer

PATHS = "", "feed", "snapshot", "embed", "video.mjpg"
TOKEN = "correct-horse-battery"


def decode_rgb(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


@pytest.fixture(scope="module")
def relay():
    return StreamRelay(Restorer(device="cpu"), 0, 95)


def create_state(relay):
    return ViewerState(relay, Recorder([], "auto"), list)


def send_frames(page, rgb, stop):
    while not stop.wait(0.2):
        page.send_frame(LiveFrame(rgb, rgb, time.monotonic()))


@pytest.fixture
def page(relay):
    with closing(WebViewerServer("127.0.0.1", network_streams.find_free_port(), create_state(relay))) as page:
        yield page


def run_with_session(function):
    async def run():
        async with aiohttp.ClientSession() as session:
            return await asyncio.wait_for(function(session), 120)

    return asyncio.run(run())


def get_http_status(url, **headers):
    async def fetch_status(session):
        async with session.get(url, headers=headers) as response:
            return response.status

    return run_with_session(fetch_status)


async def receive_message(websocket, data_type):
    while not isinstance((message := await websocket.receive()).data, data_type):
        assert not websocket.closed
    return message.json() if data_type is str else decode_rgb(message.data)  # A small frame is one chunk.


def test_loopback_server_rejects_other_origins_and_hosts(page):
    assert get_http_status(page.url) == get_http_status(page.url.replace("127.0.0.1", "localhost")) == 200
    for path in PATHS:
        assert get_http_status(page.url + path, Origin="http://other.example") == 403
        assert get_http_status(page.url + path, Origin="null") == 403
        assert get_http_status(page.url + path, Host="rebound.example", Origin="http://rebound.example") == 403


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.168.2.1"])
def test_non_loopback_address_generates_token(address):
    access, headers = AccessPolicy(address), {"Host": "localhost:8080"}
    assert len(access.token) > 20 and access.token != AccessPolicy(address).token and not AccessPolicy("::1").token
    assert AccessPolicy(address, access.token).token == access.token and not AccessPolicy("::1", access.token).token
    assert access.get_denial_reason(headers, "") and not access.get_denial_reason(headers, access.token)


def test_token_is_required_on_every_path(relay, monkeypatch, underwater_frame):
    monkeypatch.setenv(TOKEN_ENV_VAR, TOKEN)
    with closing(WebViewerServer("127.0.0.1", network_streams.find_free_port(), create_state(relay))) as page:
        page.send_frame(LiveFrame(underwater_frame, underwater_frame, time.monotonic()))
        root, query = page.url.split("?")
        assert get_http_status(page.url) == get_http_status(f"{root}snapshot?{query}") == 200
        for path in PATHS:
            assert get_http_status(root + path) == get_http_status(f"{root}{path}?token=é{TOKEN}") == 403
    monkeypatch.setenv(TOKEN_ENV_VAR, "short")
    with pytest.raises(PhysMambaError, match="12 or more"):
        AccessPolicy("127.0.0.1")


def test_port_in_use_raises_error(relay):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(PhysMambaError, match="the port is in use"):
        WebViewerServer(*taken.getsockname(), create_state(relay))


def test_stalled_viewer_does_not_block_others(page):
    async def receive_frames(session):
        stalled, active = [await session.ws_connect(f"{page.url}feed") for _ in range(2)]
        for level in range(0, 200, 10):
            grey = np.full((64, 64, 3), level, np.uint8)
            page.send_frame(LiveFrame(grey, grey, time.monotonic()))
            assert compute_mean_abs_error(await receive_message(active, bytes), level) < 2
            await active.send_json(["drawn", 0])
        for _ in range(2):
            assert (await receive_message(stalled, bytes)).mean() < 185
        await stalled.send_json(["drawn", 0])
        return await receive_message(stalled, bytes)

    assert compute_mean_abs_error(run_with_session(receive_frames), 190) < 2


def test_invalid_client_messages_are_ignored(page, relay):
    async def send_invalid_messages(session):
        websocket = await session.ws_connect(f"{page.url}feed")
        for text in (
            '["strength", NaN]',
            '["strength", "1"]',
            '["denoise", 3]',
            '["look", []]',
            '["enabled", 0]',
            '["device", 1]',
            "{",
            "1",
        ):
            await websocket.send_str(text)
        await websocket.send_bytes(b"x")
        await websocket.send_json(["drawn", 0])
        await websocket.send_json(["denoise", 1.5])
        await websocket.send_json(["remove_snow", True])
        await websocket.send_json(["strength", 0.5])
        while (status := await receive_message(websocket, str))["strength"] != 0.5:
            pass
        return status

    look = relay.restorer.look
    status = run_with_session(send_invalid_messages)
    relay.restorer.strength = 1
    relay.restorer.denoise = 1
    relay.restorer.remove_snow = False
    assert (status["denoise"], status["remove_snow"]) == (1.5, True)
    assert (status["look"], status["enabled"], status["age"]) == (look, True, None)


def test_model_failure_sends_raw_frame_with_reason(relay, underwater_frame):
    class Camera:
        name = "camera"
        dropped_count = 0
        loss = LossStatistics()
        pixel_aspect_ratio = Fraction(1)
        frames = [underwater_frame.astype(np.float32), underwater_frame]  # The model rejects float32.

        def dequeue_frame(self, _):
            if not self.frames:
                raise KeyboardInterrupt
            return ImageFrame(FrameHeader(time.time_ns(), ""), self.frames.pop(0))

    class Sent(list):
        send_frame = list.append

    sent = Sent()
    relay.run(Camera(), sent)
    assert sent[0].output is sent[0].raw and "uint8" in sent[0].failure
    assert np.array_equal(sent[1].output, relay.restorer.restore(underwater_frame)) and not sent[1].failure


def drag_mouse(tab, start, end):
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(*end, steps=2)
    tab.mouse.up()


def test_browser_controls_and_reconnection(tab, tmp_path, underwater_frame):
    def wait_for_image(expected):
        def read_canvas():
            url = tab.evaluate("document.querySelector('canvas').toDataURL()")
            return decode_rgb(base64.b64decode(url.partition(",")[2]))

        return network_streams.wait_until(
            lambda: (rgb := read_canvas()).shape == expected.shape and compute_mean_abs_error(rgb, expected) < 2.5
        )

    def wait_for_notice(text):
        return network_streams.wait_until(
            lambda: text in (notice := tab.text_content("#notice")) and bool(notice) == bool(text)
        )

    underwater_frame = cv2.blur(underwater_frame, (5, 5))
    restorer = Restorer(device="cpu")
    requests = []
    image_io.write_photo(tmp_path / "a.png", image_io.Photo(underwater_frame))
    tab.on("request", lambda request: requests.append(request.url))
    root = f"http://127.0.0.1:{network_streams.find_free_port()}"
    arguments = tmp_path / "a.png", root, "--rate", 5, "--smoothing", 0, "--jpeg-quality", 98
    with network_streams.run_stream_command(tmp_path, *arguments, environment=os.environ | {TOKEN_ENV_VAR: TOKEN}) as (
        process,
        log,
    ):
        tab.goto(network_streams.wait_until(lambda: re.search(r"page is at (\S+)\n", log()))[1])
        wait_for_image(restorer.restore(underwater_frame))
        network_streams.wait_until(
            lambda: re.fullmatch(r"[1-9] Hz \d+ ms", f"{tab.text_content('#rate')} {tab.text_content('#delay')}")
        )
        assert tab.locator("#look option").all_text_contents() == list(restorer.looks)

        restorer.look, restorer.strength = restorer.looks[-1], 0.5
        tab.select_option("#look", restorer.look)
        tab.fill("#strength", "0.5")
        wait_for_image(restored := restorer.restore(underwater_frame))
        with tab.expect_download() as download:
            tab.click("#snapshot")
        assert re.fullmatch(r"dive-\d{8}-\d{6}\.png", download.value.suggested_filename)
        assert compute_mean_abs_error(decode_rgb(download.value.path().read_bytes()), restored) < 0.5

        box = tab.locator("canvas").bounding_box()
        tab.mouse.click(box["x"] + box["width"] - 5, box["y"] + 50)
        drag_mouse(tab, (1000, box["y"] - 5), (900, box["y"] - 5))
        assert tab.input_value("#wipe") == "0"
        drag_mouse(tab, (100, 300), (512, 300))
        tab.locator("#raw-side").wait_for()
        assert tab.locator("#stage").inner_text().split() == ["Raw", "Restored"]
        wait_for_image(np.hstack([underwater_frame[:, :160], restored[:, 160:]]))
        tab.uncheck("#enabled")
        wait_for_image(underwater_frame)

        for width, height in ((1366, 768), (768, 1024), (390, 800)):
            tab.set_viewport_size({"width": width, "height": height})
            size = tab.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]")
            assert size == [width, height] and tab.locator("main").bounding_box()["height"] > height * 0.6

        process.send_signal(signal.SIGSTOP)  # As a cut tether does, this closes nothing.
        wait_for_notice("Feed lost: no connection")
        process.send_signal(signal.SIGCONT)
        wait_for_notice("")
    wait_for_notice("Feed lost")
    assert all(url.startswith(f"{root}/") for url in requests)


def test_browser_reports_feed_loss_and_model_failure(tab, page, underwater_frame):
    tab.goto(page.url)
    tab.get_by_text("Waiting for the camera").wait_for()
    hazy = Estimate(None, None, True, lambda: Visibility(None, 0.42))
    page.send_frame(LiveFrame(underwater_frame, underwater_frame, time.monotonic() + 600, hazy, "<b>out of memory</b>"))
    tab.get_by_text("Showing the raw picture: <b>out of memory</b>").wait_for()
    tab.get_by_text("42%").wait_for()
    page.send_frame(LiveFrame(underwater_frame, underwater_frame, time.monotonic() - 5))
    tab.get_by_text("Feed lost: no picture for").wait_for()
    assert tab.text_content("#rate") == "–"


def test_non_square_pixels_and_full_screen(tab, page):
    rgb = np.full((120, 160, 3), 128, np.uint8)
    page.send_frame(LiveFrame(rgb, rgb, time.monotonic() + 600, pixel_aspect_ratio=Fraction(4, 3)))
    tab.goto(page.url)
    tab.locator("canvas[width='213'][height='120']").wait_for()
    box = tab.locator("canvas").bounding_box()
    assert box["width"] / box["height"] == pytest.approx(16 / 9, rel=0.01)
    tab.click("#full-screen")
    tab.locator("footer").wait_for(state="hidden")
    assert tab.evaluate("Boolean(document.fullscreenElement)") and tab.locator("main").bounding_box()["height"] == 768
    tab.mouse.move(200, 200)
    tab.get_by_text("Exit full screen").click()
    tab.get_by_text("Full screen", exact=True).wait_for()


def test_viewer_over_limit_is_told_and_admitted_later(open_tab, page, monkeypatch):
    monkeypatch.setattr(web_viewer, "_MAX_VIEWERS", 1)
    first = open_tab()
    second = open_tab()
    first.goto(page.url)
    first.get_by_text("Waiting for the camera").wait_for()
    second.goto(page.url)
    second.get_by_text("Too many viewers").wait_for()
    assert second.request.get(f"{page.url}video.mjpg").status == 503
    first.close()
    second.get_by_text("Waiting for the camera").wait_for()


def run_slow_proxy(port, target_port, stop):
    """Forward loopback connections to `target_port`, and pass at most 40 kB/s back on each."""

    def forward_data(source, target, delay_s):
        with suppress(OSError):
            while not stop.wait(delay_s) and (data := source.recv(2000)):
                target.sendall(data)
        target.close()

    with socket.create_server(("127.0.0.1", port)) as server:
        server.settimeout(0.1)
        while not stop.is_set():
            with suppress(TimeoutError):
                client = server.accept()[0]
                upstream = socket.create_connection(("127.0.0.1", target_port))
                for arguments in ((client, upstream, 0), (upstream, client, 0.05)):
                    threading.Thread(target=forward_data, args=arguments, daemon=True).start()


def test_slow_link_is_reported_and_controls_stay_usable(tab, page, relay):
    noise = np.random.default_rng(0).integers(0, 256, (320, 400, 3), np.uint8)  # Its JPEG takes over 3 s.
    port = network_streams.find_free_port()
    with (
        network_streams.run_in_background(partial(run_slow_proxy, port, int(re.search(r":(\d+)/", page.url)[1]))),
        network_streams.run_in_background(partial(send_frames, page, noise)),
    ):
        time.sleep(0.3)
        tab.goto(f"http://127.0.0.1:{port}/")
        tab.get_by_text("Slow link: the picture is over").wait_for()
        assert tab.is_enabled("#enabled")
        tab.uncheck("#enabled")
        network_streams.wait_until(lambda: not relay.enabled)
        tab.get_by_text("slow link: the video is shown at 1/4 size").wait_for()
        assert not tab.is_checked("#enabled")
    relay.enabled = True


def test_other_origin_embeds_views_but_not_controls(tab, page, tmp_path):
    """The elements and the reachability probe are those of Cockpit's IFrame and ImageView widgets."""
    rgb = np.full((90, 160, 3), 128, np.uint8)
    host_page = tmp_path / "cockpit.html"
    host_page.write_text(
        f'<iframe id="view" src="{page.url}embed"></iframe><iframe id="controls" src="{page.url}"></iframe>'
        f'<img src="{page.url}video.mjpg">'
    )
    with network_streams.run_in_background(partial(send_frames, page, rgb)):
        tab.goto(host_page.as_uri(), wait_until="domcontentloaded")
        tab.frame_locator("#view").locator("canvas[width='160']").wait_for()
        assert not tab.frame_locator("#view").locator("footer").is_visible()
        assert not tab.frame_locator("#controls").locator("canvas").count()
        assert tab.evaluate("url => fetch(url, {mode: 'no-cors'}).then(r => r.type)", f"{page.url}embed") == "opaque"
        tab.wait_for_function("document.querySelector('img').naturalWidth === 160")
    tab.frame_locator("#view").get_by_text("Feed lost").wait_for()


def test_mjpeg_shows_frames_and_then_feed_loss(page):
    def wait_for_shape(shape):
        return network_streams.wait_until(lambda: (f := source.dequeue_frame(1)) and f.rgb.shape == shape and f).rgb

    rgb = np.full((90, 160, 3), 128, np.uint8)
    with closing(live_source.LiveSource(f"{page.url}video.mjpg")) as source:
        with network_streams.run_in_background(partial(send_frames, page, rgb)):
            assert compute_mean_abs_error(wait_for_shape(rgb.shape), rgb) < 2
        notice = wait_for_shape((360, 640, 3))
    assert np.median(notice) < 5 and notice[..., 0].max() > 200
