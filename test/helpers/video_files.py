"""Writes small video files with sound, and reads back what they hold."""

from fractions import Fraction

import av
import numpy as np

from phys_mamba_ros.io.video.video_reader import VideoReader

TIMESTAMPS_MS = [0, 33, 70, 200, 233, 500, 533, 600]  # A variable frame rate.


def write_test_video(
    path,
    frames,
    pixel_format="yuv420p",
    full_range=False,
    rotation=0,
    options=None,
    timestamps_ms=TIMESTAMPS_MS,
    audio_codec="aac",
    tags=(),
    chapters=(),
    audio_duration_s=0.6,
):
    with av.open(str(path), "w", options=options) as output:
        output.metadata.update(tags)
        output.set_chapters(list(chapters))
        video = output.add_stream("libx264", 30, {"crf": "8", "g": "4"})
        audio = output.add_stream(audio_codec, 48000, layout="mono")
        encoder = video.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = pixel_format
        encoder.colorspace = 1
        encoder.color_range = 2 if full_range else 1
        encoder.time_base = Fraction(1, 1000)
        video.set_display_rotation(rotation)
        for rgb, timestamp_ms in zip(frames, timestamps_ms, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
            frame = frame.reformat(
                format=pixel_format, dst_colorspace="ITU709", src_color_range=2, dst_color_range=encoder.color_range
            )
            frame.pts = timestamp_ms
            frame.time_base = Fraction(1, 1000)
            output.mux(video.encode(frame))
        audio_frame = av.AudioFrame.from_ndarray(
            np.sin(np.arange(round(48000 * audio_duration_s), dtype=np.float32) / 20)[None], "fltp", "mono"
        )
        audio_frame.sample_rate = 48000
        audio_frame.pts = 0
        output.mux([*audio.encode(audio_frame), *audio.encode(None), *video.encode(None)])


def read_video_contents(path):
    other_packets = []
    with VideoReader(path) as video:
        frames = list(video.decode_frames(other_packets.append))
        tags = frames[0].color_range, frames[0].colorspace, frames[0].format.components[0].bits
        return (
            [video.to_rgb(frame) for frame in frames],
            [round(frame.time * 1000) for frame in frames],
            [bytes(packet) for packet in other_packets],
            tags,
            frames[0].rotation,
        )
