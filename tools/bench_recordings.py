"""Times `phys-mamba restore` on recordings, against decoding and re-encoding them unchanged.

usage: bench_recordings.py FRAME_DIRECTORY [WIDTHxHEIGHT] [CASE...]

The size is 1920x1080 by default. The cases are video, stills, sparse-stills, photos, icc-photos, jpeg-bag, raw-bag and
scaling. The case camera-raw runs alone, on a FRAME_DIRECTORY that holds only RAW files.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from PIL import Image

from phys_mamba_ros import Restorer
from phys_mamba_ros.io.bags import bag_writer
from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.image import icc, image_io
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.io.video import video_reader
from phys_mamba_ros.io.video.color_conversion import ENCODER_OPTIONS
from phys_mamba_ros.offline.job import RestoreJob
from phys_mamba_ros.utils import threads
from phys_mamba_ros.utils.defaults import DENOISE, JPEG_QUALITY
from phys_mamba_ros.utils.files import write_atomically
from phys_mamba_ros.utils.memory import configure_allocator

FRAME_COUNT = 150
RUN_COUNT = 2
CASES = ("video", "stills", "sparse-stills", "photos", "icc-photos", "jpeg-bag", "raw-bag", "scaling")


def write_video(path: Path, frames: Iterable[av.VideoFrame]) -> None:
    with write_atomically(path) as temporary_path, av.open(str(temporary_path), "w") as output:
        stream: Any = output.add_stream(ENCODER_OPTIONS["h264"][0], 30, ENCODER_OPTIONS["h264"][1])
        stream.codec_context.thread_type = "AUTO"
        for frame in frames:
            if not stream.codec_context.is_open:
                stream.codec_context.width, stream.codec_context.height = frame.width, frame.height
            frame.pict_type = 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))


def transcode_video(source: Path, target: Path) -> None:
    """Re-encode with the same codec settings, without converting to RGB."""
    with video_reader.VideoReader(source) as reader:
        reader.stream.codec_context.thread_type = "AUTO"
        write_video(target, reader.decode_frames())


def save_jpeg(image: Image.Image, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, quality=95, subsampling=0)


def transcode_photos(source: Path, target: Path) -> None:
    """Decode and re-encode each photo with Pillow, on every core."""
    with ThreadPoolExecutor(threads.get_thread_count()) as pool:
        list(pool.map(lambda path: save_jpeg(Image.open(path), target / path.name), source.iterdir()))


def convert_to_tiff(source: Path, target: Path) -> None:
    """Decode each photo to sRGB and write it as a TIFF, on every core."""

    def convert_photo(path: Path) -> None:
        image_io.write_photo(target / f"{path.stem}.tif", image_io.read_photo(path))

    with ThreadPoolExecutor(threads.get_thread_count()) as pool:
        list(pool.map(convert_photo, source.iterdir()))


def save_stills(source: Path, target: Path, step: int = 1) -> None:
    """Decodes every frame, and saves one in each `step` with Pillow, on every core."""

    def save_frame(indexed_frame: tuple[int, av.VideoFrame]) -> None:
        index, frame = indexed_frame
        save_jpeg(Image.fromarray(frame.to_ndarray(format="rgb24")), target / f"{index}.jpg")

    with video_reader.VideoReader(source) as reader, ThreadPoolExecutor(threads.get_thread_count()) as pool:
        reader.stream.codec_context.thread_type = "AUTO"
        frames = enumerate(islice(reader.decode_frames(), None, None, step))
        list(pool.map(save_frame, frames))


def encode_message(image: image_messages.ImageFrame, msgtype: str) -> bytes:
    return (
        image_messages.encode_raw_image(image)
        if msgtype == image_messages.IMAGE_MSGTYPE
        else image_messages.encode_compressed_image(image, JPEG_QUALITY)
    )


def write_bag(path: Path, msgtype: str, frames: list[image_io.Pixels], count: int = FRAME_COUNT) -> Path:
    connection = bag_writer.create_standard_connection("/camera/image", msgtype)
    with bag_writer.create_bag(path) as writer:
        for index, rgb in enumerate(islice(cycle(frames), count)):
            header = image_messages.FrameHeader(index * 10**9 // 30, "")
            writer.write_message(
                connection, header.stamp_ns, encode_message(image_messages.ImageFrame(header, rgb), msgtype)
            )
    return path


def transcode_bag(source: Path, target: Path) -> None:
    """Writes what `restore` does: each message, and a decoded and re-encoded copy beside it."""
    with BagReader(source) as bag, bag_writer.create_bag(target) as writer:
        copy = bag.connections[0]._replace(topic="/copy")
        for connection, stamp, data, *_ in bag.iter_messages():
            writer.write_message(connection, stamp, data)
            writer.write_message(
                copy, stamp, encode_message(image_messages.decode_image(data, connection.msgtype), connection.msgtype)
            )


def measure_time(work: Callable[[], object]) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds that `work` takes."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    work()
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def benchmark_case(case: str, frames: list[image_io.Pixels], scratch: Path, restorer: Restorer) -> None:
    """Write the case's input, and time it."""
    interval_s = None
    target = scratch / "out"
    run_baseline: Callable[[Path, Path], None]
    if case.endswith("-bag"):
        source = write_bag(
            scratch / "in.mcap",
            image_messages.IMAGE_MSGTYPE if case == "raw-bag" else image_messages.COMPRESSED_IMAGE_MSGTYPE,
            frames,
        )
        run_baseline = transcode_bag
        target = scratch / "out.mcap"
    elif case == "photos":
        source = scratch / "in"
        run_baseline = transcode_photos
        for index, rgb in enumerate(frames):
            image_io.write_photo(source / f"{index}.jpg", image_io.Photo(rgb))
    elif case == "icc-photos":
        source = scratch / "in"
        run_baseline = convert_to_tiff
        for index, rgb in enumerate(frames):
            photo = image_io.Photo(rgb.astype("uint16") * 257, metadata={"icc_profile": icc.create_profile("adobergb")})
            image_io.write_photo(source / f"{index}.tif", photo)
    else:
        source = scratch / "in.mp4"
        write_video(source, map(av.VideoFrame.from_ndarray, frames))
        if case == "video":
            run_baseline = transcode_video
            target = scratch / "out.mp4"
        else:
            interval_s = 2 if case == "sparse-stills" else 0
            run_baseline = partial(save_stills, step=30 * interval_s or 1)
    job = RestoreJob(restorer, source, target, force=True, still_interval_s=interval_s)
    compare_with_baseline(case, job, run_baseline, len(frames))


def compare_with_baseline(case: str, job: RestoreJob, run_baseline: Callable[[Path, Path], None], count: int) -> None:
    """Print the best run of `job`, without and with denoising, and of the baseline. Each processes `count` frames."""
    baseline_runs = []
    runs: dict[float, list[tuple[float, float]]] = {0: [], DENOISE: []}
    for _ in range(RUN_COUNT):
        baseline_runs.append(measure_time(partial(run_baseline, job.source, job.output_path)))
        for denoise, times in runs.items():
            if job.output_path.is_dir():
                shutil.rmtree(job.output_path)  # Otherwise a directory job would resume.
            job.restorer.denoise = denoise
            times.append(measure_time(job.run))
    baseline_s, baseline_cpu_s = np.min(baseline_runs, 0)
    for denoise, times in runs.items():
        restore_s, restore_cpu_s = np.min(times, 0)
        rates = f"{count / restore_s:.1f} frames/s, unchanged {count / baseline_s:.1f}"
        ratios = f"{restore_s / baseline_s:.2f} times as long, {restore_cpu_s / baseline_cpu_s:.2f} times the CPU"
        print(f"{case}, denoise {denoise:g}: {rates}; {ratios}", flush=True)


def benchmark_camera_raw(directory: Path) -> None:
    configure_allocator()
    with tempfile.TemporaryDirectory() as scratch:
        job = RestoreJob(Restorer(), directory, Path(scratch, "out"))
        compare_with_baseline("camera-raw", job, convert_to_tiff, len(os.listdir(directory)))


def measure_scaling(frames: list[image_io.Pixels], scratch: Path) -> None:
    for count in (FRAME_COUNT, 10 * FRAME_COUNT):
        source = write_bag(scratch / f"{count}.mcap", image_messages.COMPRESSED_IMAGE_MSGTYPE, frames, count)
        start = time.perf_counter()
        child = subprocess.Popen(
            ["phys-mamba", "restore", source, scratch / f"{count}_out.mcap"], stderr=subprocess.DEVNULL
        )
        peak = os.wait4(child.pid, 0)[2].ru_maxrss / 1e3
        print(f"JPEG bag of {count} frames, whole command: {time.perf_counter() - start:.1f} s, {peak:.0f} MB")


def main(directory: str, *cases: str) -> None:
    size = 1920, 1080
    if cases and (size_match := re.fullmatch(r"(\d+)x(\d+)", cases[0])):
        size = int(size_match[1]), int(size_match[2])
        cases = cases[1:]
    if cases == ("camera-raw",):
        benchmark_camera_raw(Path(directory))
        return
    cases = cases or CASES
    if not set(cases) <= set(CASES):
        sys.exit(__doc__)

    def read_frames(count: int) -> list[image_io.Pixels]:
        return [
            cv2.resize(image_io.read_rgb(path), size)
            for path in islice(cycle(image_io.find_images(Path(directory))), count)
        ]

    if "scaling" in cases:  # First, since a child's peak memory starts from its parent's.
        with tempfile.TemporaryDirectory() as scratch:
            measure_scaling(read_frames(10), Path(scratch))
    configure_allocator()
    frames = read_frames(FRAME_COUNT)
    restorer = Restorer()
    restorer.restore(frames[0])
    for case in (case for case in cases if case != "scaling"):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark_case(case, frames, Path(scratch), restorer)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
