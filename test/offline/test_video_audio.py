"""Audio is copied where the container can hold it, and transcoded otherwise."""

import av
import numpy as np
import pytest
from helpers.message_builders import PANNING_FRAMES
from helpers.video_files import write_test_video

TONE_HZ = 440


def write_tone_video(path, codec, layout="stereo", sample_rate=48000):
    """Write one second of video and of a tone."""
    with av.open(str(path), "w") as output:
        video = output.add_stream("libx264", 10, width=96, height=64)
        audio = output.add_stream(codec, sample_rate, layout=layout)
        tone = (9000 * np.sin(2 * np.pi * TONE_HZ * np.arange(sample_rate) / sample_rate)).astype(np.int16)
        for index, block in enumerate(np.split(tone, 100)):
            frame = av.AudioFrame.from_ndarray(block.repeat(av.AudioLayout(layout).nb_channels)[None], "s16", layout)
            frame.sample_rate = sample_rate
            frame.pts = index * len(block)
            output.mux(audio.encode(frame))
        for rgb in PANNING_FRAMES[:10]:
            output.mux(video.encode(av.VideoFrame.from_ndarray(rgb.copy(), "rgb24")))
        output.mux([*audio.encode(None), *video.encode(None)])
    return path


def read_audio(path):
    """Return the codec's name, the channel count, the start relative to the video's, and 48 kHz mono samples."""
    resampler = av.AudioResampler("s16", "mono", 48000)
    with av.open(str(path)) as container:
        audio = container.streams.audio[0]
        video = container.streams.video[0]
        delay_s = float(audio.start_time * audio.time_base - video.start_time * video.time_base)
        blocks = [block.to_ndarray()[0] for frame in container.decode(audio) for block in resampler.resample(frame)]
        decoder = audio.codec_context
        return decoder.codec.canonical_name, decoder.layout.nb_channels, delay_s, np.concatenate(blocks)


@pytest.mark.parametrize(
    ("input_name", "codec", "layout", "sample_rate", "output_name", "expected_codec"),
    [
        ("a.m2ts", "pcm_bluray", "stereo", 48000, "b.MTS", "pcm_bluray"),
        ("a.m2ts", "pcm_bluray", "stereo", 48000, "b.mov", "pcm_s24le"),
        ("a.m2ts", "pcm_bluray", "5.1(side)", 48000, "b.mp4", "aac"),
        ("a.m2ts", "pcm_bluray", "5.1(side)", 48000, "b.mkv", "flac"),
        ("a.mkv", "pcm_s16le", "stereo", 44100, "b.mp4", "pcm_s16le"),
        ("a.mkv", "pcm_s16le", "stereo", 44100, "b.ts", "aac"),
        ("a.mkv", "pcm_s16le", "mono", 44100, "b.webm", "opus"),
        ("a.ts", "aac", "mono", 48000, "b.avi", "pcm_s16le"),  # AVI holds AAC, but not with ADTS headers.
        ("a.ts", "aac", "mono", 48000, "b.mkv", "aac"),
    ],
)
def test_audio_is_copied_or_transcoded(
    cli, tmp_path, input_name, codec, layout, sample_rate, output_name, expected_codec
):
    source = write_tone_video(tmp_path / input_name, codec, layout, sample_rate)
    result = cli("restore", source, tmp_path / output_name)
    assert result.returncode == 0, result.stderr
    assert ("transcoded" in result.stderr) == (codec != expected_codec)
    actual_codec, channel_count, delay_s, samples = read_audio(tmp_path / output_name)
    assert (actual_codec, channel_count) == (expected_codec, av.AudioLayout(layout).nb_channels)
    duration_s = len(samples) / 48000
    assert duration_s == pytest.approx(1, abs=0.06) and abs(delay_s) < 0.05
    assert np.abs(np.fft.rfft(samples)).argmax() / duration_s == pytest.approx(TONE_HZ, abs=2)


def test_flac_transcoding_is_lossless_and_follows_time_range(cli, tmp_path):
    source = write_tone_video(tmp_path / "a.m2ts", "pcm_bluray")
    assert cli("restore", source, tmp_path / "b.mkv").returncode == 0
    assert np.abs(read_audio(tmp_path / "b.mkv")[3] - read_audio(source)[3]).max() <= 1  # The downmix rounds.
    assert cli("restore", source, tmp_path / "c.mkv", "--start", 0.35, "--end", 0.8).returncode == 0
    *_, delay_s, samples = read_audio(tmp_path / "c.mkv")
    assert abs(delay_s) < 0.011 and len(samples) / 48000 == pytest.approx(0.4, abs=0.011)


def test_audio_is_omitted_only_with_no_audio(cli, tmp_path):
    write_test_video(tmp_path / "a.mp4", PANNING_FRAMES[:2])
    result = cli("restore", tmp_path / "a.mp4", tmp_path / "b.gif")
    assert result.returncode == 1 and "--no-audio" in result.stderr and not (tmp_path / "b.gif").exists()
    for name in ("b.gif", "b.mkv"):
        result = cli("restore", tmp_path / "a.mp4", tmp_path / name, "--no-audio")
        assert result.returncode == 0 and "warning" not in result.stderr
        with av.open(str(tmp_path / name)) as container:
            assert [stream.type for stream in container.streams] == ["video"]
