"""Times `Stream` with and without denoising, beside OpenCV's CLAHE and non-local means and FFmpeg's atadenoise.

The frames are a rendered seabed with sensor noise. atadenoise gets YUV 4:2:0 frames, so it is charged no conversion.
"""

import argparse
from collections.abc import Callable
from itertools import count, cycle
from typing import Any

import av
import av.filter
import cv2
import numpy as np

from phys_mamba_ros import Restorer
from phys_mamba_ros.evaluation.baselines import apply_clahe
from phys_mamba_ros.evaluation.benchmark import time_methods
from phys_mamba_ros.utils.memory import configure_allocator
from phys_mamba_training.simulation import seabed

FRAME_COUNT = 8
NOISE_LEVELS = 3


def render_frames(width: int, height: int) -> list[Any]:
    """Return frames that play forwards and then backwards, so that they loop without a cut."""
    rng = np.random.default_rng(0)
    frames = []
    for degraded, _ in seabed.render_clip(640, 360, FRAME_COUNT):
        noisy = cv2.resize(degraded, (width, height)) + rng.normal(0, NOISE_LEVELS, (height, width, 3))
        frames.append(noisy.clip(0, 255).round().astype(np.uint8))
    return frames + frames[-2:0:-1]


def create_stream_method(frames: list[Any], **settings: Any) -> Callable[[], object]:
    stream = Restorer(**settings).stream()
    inputs = enumerate(cycle(frames))

    def restore_next() -> object:
        index, frame = next(inputs)
        return stream.restore(frame, index / 30)

    return restore_next


def create_atadenoise_method(frames: list[Any]) -> Callable[[], object]:
    yuv_frames = [av.VideoFrame.from_ndarray(frame, format="rgb24").reformat(format="yuv420p") for frame in frames]
    graph = av.filter.Graph()
    source = graph.add(
        "buffer", f"video_size={yuv_frames[0].width}x{yuv_frames[0].height}:pix_fmt=yuv420p:time_base=1/30"
    )
    graph.link_nodes(source, graph.add("atadenoise"), graph.add("buffersink")).configure()
    indices = count()

    def filter_next() -> object:
        while True:  # Its first output needs several frames.
            index = next(indices)
            frame = yuv_frames[index % len(yuv_frames)]
            frame.pts = index
            graph.push(frame)
            try:
                return graph.pull()
            except BlockingIOError:
                continue

    return filter_next


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(1920, 1080), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="for each method")
    options = parser.parse_args()
    configure_allocator()
    frames = render_frames(*options.size)
    methods = {
        "Stream, denoise 0": create_stream_method(frames, device=options.device, denoise=0),
        "Stream": create_stream_method(frames, device=options.device),
        "Stream, remove_snow": create_stream_method(frames, device=options.device, remove_snow=True),
        "OpenCV CLAHE": lambda: apply_clahe(frames[0]),
        "FFmpeg atadenoise": create_atadenoise_method(frames),
        "OpenCV non-local means": lambda: cv2.fastNlMeansDenoisingColored(frames[0]),
    }
    for name, method in methods.items():
        times = time_methods({name: method}, options.seconds, None)[name]
        print(f"{name:26}{times['median_ms']:9.1f} ms", flush=True)


if __name__ == "__main__":
    main()
