import threading
import time
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import network_streams
from helpers.common import compute_mean_abs_error

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.network import rtp
from phys_mamba_ros.streaming.playback_source import PlaybackSource
from phys_mamba_ros.streaming.recorder import Recorder
from phys_mamba_ros.streaming.recording_file import RecordingFile
from phys_mamba_ros.streaming.stream_output import LiveFrame

FRAME_INTERVAL_S = 0.05


def encode_camera_frames(clip, codec):
    """Return 12 frames as the RTP receiver yields them. Frames 0, 5 and 10 are key frames."""
    groups = network_streams.packetize_frames([np.ascontiguousarray(rgb[:176]) for rgb, _ in clip[:12]], codec)
    start_ns = time.time_ns() - 10**9
    arrivals = ((start_ns + round(index * FRAME_INTERVAL_S * 1e9), group) for index, group in enumerate(groups))
    return list(rtp.depacketize_frames(rtp.parse_rtp_packet(ns, data) for ns, group in arrivals for data in group))


def decode_camera_frames(frames):
    context = av.CodecContext.create(frames[0].codec, "r")
    packets = [*(av.Packet(frame.data) for frame in frames), None]
    return [frame.to_ndarray().tobytes() for packet in packets for frame in context.decode(packet)]


def decode_file(path):
    with av.open(path) as container:
        return [frame.to_ndarray().tobytes() for frame in container.decode(video=0)]


@pytest.mark.parametrize(("codec", "suffix"), [("h264", ".ts"), ("h265", ".ts"), ("jpeg", ".mkv")])
def test_original_is_bit_exact_and_timed_by_arrival(tmp_path, clip, codec, suffix):
    frames = encode_camera_frames(clip, codec)
    with closing(Recorder([tmp_path / "dive.mp4"], "libx264")) as recorder:
        for frame in frames:
            recorder.send_encoded_frame(frame)
    path = tmp_path / f"dive-original{suffix}"
    assert list(tmp_path.iterdir()) == [path] and decode_file(path) == decode_camera_frames(frames)
    with av.open(path) as container:
        assert np.allclose(np.diff([frame.time for frame in container.decode(video=0)]), FRAME_INTERVAL_S, atol=0.02)


@pytest.mark.parametrize("is_out_of_band", [False, True])
def test_late_start_includes_last_key_frame_and_parameter_sets(tmp_path, clip, is_out_of_band):
    frames = encode_camera_frames(clip, "h264")
    parameter_sets = rtp.extract_parameter_sets(frames[0].data, "h264")
    sent = [frame._replace(data=frame.data.replace(parameter_sets, b"")) for frame in frames]
    assert not rtp.extract_parameter_sets(sent[5].data, "h264")
    extradata = parameter_sets if is_out_of_band else b""
    sent[0] = sent[0] if is_out_of_band else frames[0]
    with closing(Recorder([tmp_path / "dive.mkv"], "libx264", is_recording=False)) as recorder:
        for frame in sent[:8]:
            recorder.send_encoded_frame(frame, extradata)
        network_streams.wait_until(recorder._passthrough_outputs[0]._packets.empty)
        assert recorder.get_status()["state"] == "stopped" and not list(tmp_path.iterdir())
        recorder.set_recording(True)
        for frame in sent[8:]:
            recorder.send_encoded_frame(frame, extradata)
    assert decode_file(tmp_path / "dive-original.ts") == decode_camera_frames(frames)[5:]


def test_stop_keeps_frames_that_wait_for_a_slow_disk(tmp_path, clip, monkeypatch):
    def mux_when_released(file, packets):
        is_released.wait()
        mux_packets(file, packets)

    frames = encode_camera_frames(clip, "h264")
    is_released = threading.Event()
    mux_packets = RecordingFile.mux_packets
    monkeypatch.setattr(RecordingFile, "mux_packets", mux_when_released)
    with closing(Recorder([tmp_path / "dive.mkv", tmp_path / "dive.mp4"], "libx264")) as recorder:
        for index, frame in enumerate(frames):
            recorder.set_recording(index < 8)
            recorder.send_encoded_frame(frame)
        is_released.set()
    (path,) = tmp_path.iterdir()
    assert decode_file(path) == decode_camera_frames(frames)[:8]


def test_codec_change_starts_new_file(tmp_path, clip):
    first, second = (encode_camera_frames(clip, codec) for codec in ("h264", "h265"))
    with closing(Recorder([tmp_path / "dive.mkv"], "libx264")) as recorder:
        for frame in first + second:
            recorder.send_encoded_frame(frame)
    assert decode_file(tmp_path / "dive-original.ts") == decode_camera_frames(first)
    assert decode_file(tmp_path / "dive-original-2.ts") == decode_camera_frames(second)


@pytest.mark.parametrize("keep_original", [True, False])
def test_uncompressed_original_is_encoded_from_raw_pixels(tmp_path, keep_original):
    raw, restored = (np.full((64, 64, 3), level, np.uint8) for level in (60, 180))
    with closing(Recorder([tmp_path / "dive.mkv"], "libx264", keep_original)) as recorder:
        recorder.send_frame(LiveFrame(raw, restored, time.monotonic(), pixel_aspect_ratio=Fraction(4, 3)))
        assert network_streams.wait_until(recorder.get_free_bytes) > 0
    expected = {"dive.mkv": restored} | ({"dive-original.mkv": raw} if keep_original else {})
    assert {path.name for path in tmp_path.iterdir()} == expected.keys()
    for name, rgb in expected.items():
        with closing(PlaybackSource(tmp_path / name, 30, "", 0)) as source:
            assert compute_mean_abs_error(source.dequeue_frame(1).rgb, rgb) < 2
            assert source.pixel_aspect_ratio == Fraction(4, 3)


def test_set_recording_without_file_raises_error():
    recorder = Recorder([], "auto")
    with pytest.raises(PhysMambaError, match="add a destination such as dive.mkv"):
        recorder.set_recording(True)
    assert recorder.get_status()["state"] == "unavailable"
