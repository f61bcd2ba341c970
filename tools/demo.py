"""`make demo`: plays a clip through the real ROS graph, and writes demo.png from its output."""

import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io import sources
from phys_mamba_ros.io.bags import bag_writer
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_training.simulation import seabed

FRAME_COUNT = 90
WARM_UP_SCRIPT = """
from phys_mamba_ros.streaming import warm_up
warm_up.compile_correction(warm_up.Restorer())
"""
OUTPUT_PATH = Path("demo.png")


def write_clip(path: Path, source: str | None) -> list[image_messages.ImageFrame]:
    """Write the frames to play as a 30 Hz bag, and return them."""
    if source:
        messages = (
            message
            for message in sources.iter_recorded_messages(Path(source).expanduser(), 30)
            if message.msgtype != image_messages.CAMERA_INFO_MSGTYPE
        )
        frames = [
            image_messages.decode_image(message.data, message.msgtype).rgb for message in islice(messages, FRAME_COUNT)
        ]
    else:
        print("Rendering a synthetic clip: a seabed seen through the project's water model.", flush=True)
        frames = [raw for raw, _ in seabed.render_clip(1280, 720, FRAME_COUNT // 2)]
        frames += frames[::-1]  # The camera moves back, since rendering is most of the demo's time.
    images = [
        image_messages.ImageFrame(image_messages.FrameHeader(index * 10**9 // 30, "camera"), rgb)
        for index, rgb in enumerate(frames)
    ]
    connection = bag_writer.create_standard_connection("/camera/image_raw", image_messages.IMAGE_MSGTYPE)
    with bag_writer.create_bag(path) as writer:
        for image in images:
            writer.write_message(connection, image.header.stamp_ns, image_messages.encode_raw_image(image))
    return images


def draw_labeled_panel(rgb: image_io.Pixels, label: str) -> image_io.Pixels:
    panel = cv2.resize(rgb, (640, max(1, 640 * rgb.shape[0] // rgb.shape[1])), interpolation=cv2.INTER_AREA)
    cv2.putText(panel, label, (12, 28), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 2, cv2.LINE_AA)
    return panel


def main(source: str | None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        clip = Path(directory, "clip.mcap")
        output = Path(directory, "output.mcap")
        # On the first run, the first frame's kernels compile on a second core while the clip is prepared.
        with subprocess.Popen([sys.executable, "-c", WARM_UP_SCRIPT]):
            raw_by_header = {image.header: image.rgb for image in write_clip(clip, source)}
        command = ["ros2", "launch", "phys_mamba_ros", "replay.launch.py", f"bag:={clip}", f"record:={output}"]
        # A user's images may be unrelated photos, and of any size: restore each on its own, and drop none.
        command += ["namespace:=demo", *(["lockstep:=true", "smoothing:=0"] if source else [])]
        if subprocess.run(command).returncode:
            sys.exit(1)
        *_, message = islice(sources.iter_recorded_messages(output, 30), len(raw_by_header) // 2 + 1)
        restored = image_messages.decode_image(message.data, message.msgtype)
    before = draw_labeled_panel(raw_by_header[restored.header], "raw" if source else "raw (synthetic)")
    image_io.write_photo(OUTPUT_PATH, image_io.Photo(np.hstack([before, draw_labeled_panel(restored.rgb, "restored")])))
    print(f"Before and after: {OUTPUT_PATH.resolve()}")


if __name__ == "__main__":
    try:
        main(sys.argv[1] if len(sys.argv) > 1 else None)
    except PhysMambaError as error:
        sys.exit(f"error: {error}")
