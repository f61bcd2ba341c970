"""`phys-mamba stream`."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from ..utils import defaults
from .options import BitsOption, RestorerOptions, SmoothingOption


def run_stream(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="udp://ADDRESS:PORT, rtsp://..., http://..., /dev/video0, a video, a directory or a bag. "
            "env:NAME reads a URL with a password from the environment variable NAME.",
        ),
    ],
    destinations: Annotated[
        list[str], Argument(metavar="DEST", help="udp://HOST:PORT, http://HOST:PORT, or a video file to record.")
    ],
    *,
    bitrate: Annotated[str, Option(help="Bits per second for udp://, such as 3M or 800k.")] = defaults.BITRATE,
    encoder: Annotated[
        str, Option(help="The H.264 encoder: auto, libx264, or hardware such as h264_nvenc.")
    ] = defaults.ENCODER,
    jpeg_quality: Annotated[
        int, Option(min=1, max=100, help="The JPEG quality of the http:// page.")
    ] = defaults.JPEG_QUALITY,
    record: Annotated[
        bool, Option(help="Record to a file destination from the start, or wait for the page's Record button.")
    ] = True,
    original: Annotated[
        bool, Option(help="Also record a live camera's own stream, beside each file destination.")
    ] = True,
    rate: Annotated[float, Option(help="Frames per second, for a directory of images.")] = defaults.FRAME_RATE,
    topic: Annotated[str, Option(help="The camera to play from a bag. Default: its first.")] = "",
    bits: BitsOption = defaults.BITS,
    smoothing: SmoothingOption = defaults.SMOOTHING,
    restorer_options: RestorerOptions,
    threads: Annotated[
        int, Option(min=0, max=256, help="CPU threads for restoring; 0 takes half the cores, and at most 4.")
    ] = 0,
) -> None:
    """Restore a live camera for a ground station, a browser or a recording, until Ctrl-C."""
    from ..io.network.live_source import LiveSource
    from ..streaming import relay
    from ..streaming.destinations import OutputGroup

    outputs = OutputGroup(destinations, bitrate, encoder, source)
    with closing(outputs), closing(relay.open_camera(source, rate, topic, bits)) as camera:
        relay.configure_threads(threads)
        stream_relay = relay.StreamRelay(restorer_options.create_restorer(), smoothing, jpeg_quality)
        keep_original = original and isinstance(camera, LiveSource)  # A played file is its own original.
        outputs.open_outputs(stream_relay, camera.get_warnings, keep_original, record)
        if isinstance(camera, LiveSource):
            camera.on_encoded_frame = outputs.recorder.send_encoded_frame
        stream_relay.run(camera, outputs)
    stream_relay.log_summary(camera)
