"""Track length, temporal noise, the verdict, and the report of a video or a bag."""

import math
import shutil
from contextlib import closing

import cv2
import numpy as np
import pytest
from helpers import message_builders
from helpers.bag_files import write_bag
from helpers.common import run_evaluate
from helpers.video_files import write_test_video

from phys_mamba_ros.evaluation.frame_numbering import iter_numbered_frames
from phys_mamba_ros.evaluation.metrics.temporal_noise import WINDOW_LENGTH, TemporalNoiseMeter
from phys_mamba_ros.evaluation.metrics.track_length import TrackLengthMeter
from phys_mamba_ros.evaluation.reports.html_report import render_restoration_report
from phys_mamba_ros.evaluation.results import EvaluationResults, ScoredImage
from phys_mamba_ros.evaluation.verdict import compare_scores
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE
from phys_mamba_ros.io.sources import open_source
from phys_mamba_ros.utils.cielab import to_lab
from phys_mamba_ros.utils.time_range import TimeRange


def render_pan(frame_count, step_px, seed=0):
    """Render 160x120 frames of a camera that pans over a random texture."""
    texture = np.random.default_rng(seed).integers(60, 200, (20, 50, 3), np.uint8)
    scene = cv2.resize(texture, (300, 120), interpolation=cv2.INTER_CUBIC)
    return [scene[:, index * step_px : index * step_px + 160].copy() for index in range(frame_count)]


def add_noise(frames, sigma):
    rng = np.random.default_rng(1)
    return [(frame + rng.normal(0, sigma, frame.shape)).round().clip(0, 255).astype(np.uint8) for frame in frames]


def measure_track_length(frames):
    meter = TrackLengthMeter()
    for frame in frames:
        meter.add_frame(frame[..., 1].copy())
    return meter.mean_length


def measure_noise(**frames_by_method):
    """Return the scores at the last frame."""
    meter = TemporalNoiseMeter()
    for frames in zip(*frames_by_method.values(), strict=True):
        scores = meter.add_frames(dict(zip(frames_by_method, frames, strict=True)))
    return scores


def test_track_length_spans_static_clip_and_falls_with_noise_and_cuts():
    assert measure_track_length(render_pan(9, 0)) == 8
    panning = render_pan(9, 2)
    assert 6 < measure_track_length(panning) < 8
    assert measure_track_length(add_noise([frame // 16 + 100 for frame in panning], 8)) < 4
    assert measure_track_length([render_pan(1, 0, seed)[0] for seed in range(9)]) < 2


@pytest.mark.parametrize("step_px", [0, 4])
def test_temporal_noise_recovers_added_noise_with_and_without_motion(step_px):
    clean = render_pan(WINDOW_LENGTH, step_px)
    noisy = add_noise(clean, 6)
    expected = math.sqrt(np.mean([np.square(to_lab(a) - to_lab(b)) for a, b in zip(noisy, clean, strict=True)]))
    scores = measure_noise(raw=noisy, half_noise=add_noise(clean, 3))
    assert scores["raw"]["temporal_noise"] == pytest.approx(expected, rel=0.15)
    assert scores["half_noise"]["temporal_snr"] - scores["raw"]["temporal_snr"] == pytest.approx(6, abs=1.2)


def test_temporal_snr_ignores_contrast_gain():
    stretched = add_noise(render_pan(WINDOW_LENGTH, 0), 6)
    scores = measure_noise(raw=[frame // 2 + 64 for frame in stretched], stretched=stretched)
    assert scores["stretched"]["temporal_noise"] / scores["raw"]["temporal_noise"] == pytest.approx(2, rel=0.1)
    assert scores["stretched"]["temporal_snr"] == pytest.approx(scores["raw"]["temporal_snr"], abs=0.5)


@pytest.mark.parametrize("shape", [(1, 1), (2, 960), (64, 64), (64, 960), (960, 64)])
def test_video_metrics_accept_flat_frames_and_size_changes(shape):
    frames = render_pan(2, 0) + [np.zeros((*shape, 3), np.uint8)] * WINDOW_LENGTH
    assert measure_track_length(frames) == 1
    scores = measure_noise(raw=frames)
    assert scores == ({"raw": {"temporal_noise": 0, "temporal_snr": -20}} if min(shape) >= 64 else {})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"matches": 900, "uiqm": 4}, "no different"),
        ({"track_length": 20.9, "temporal_snr": -3.4}, "no different"),
        ({"track_length": 22}, "better"),
        ({"lpips": 0.2}, "better"),
        ({"track_length": 18, "temporal_snr": 5, "matches": 900}, "worse"),
    ],
)
def test_verdict_uses_margins_and_any_loss_is_worse(changes, expected):
    raw = {"track_length": 20, "temporal_snr": -3, "lpips": 0.3, "matches": 100, "uiqm": 1}
    assert compare_scores(raw | changes, raw).outcome == expected
    assert compare_scores({"uiqm": 4}, {"uiqm": 1}) is None


def build_results():
    scores = {
        "raw": {"uiqm": 1, "track_length": 20, "temporal_snr": 1},
        "restored": {"uiqm": 2, "track_length": 15, "temporal_snr": 4},
        "clahe": {"uiqm": 2, "track_length": 15, "temporal_snr": 4},
    }
    results = EvaluationResults({"source": "dive.mp4"})
    frame = render_pan(1, 0)[0]
    results.add_image(ScoredImage("frame 9", scores, ["all"], 754.2), frame // 2, frame)
    return results


def test_report_opens_with_verdict_and_its_metrics():
    results = build_results()
    assert results.format_verdicts() == [
        ("Restored is worse than raw.", "Worse: Track length 15.0 against 20.0. Better: Temporal SNR 4.0 against 1.0."),
        (
            "Restored is no different from CLAHE.",
            "No different: Track length 15.0 against 15.0, Temporal SNR 4.0 against 4.0.",
        ),
    ]
    page = render_restoration_report(results)
    assert page.index("Restored is worse than raw.") < page.index("<h2>")
    assert "frame 9, at 12:34.20" in page


def test_evaluate_video_from_start_keeps_clip_times_and_scores_clahe(cli, tmp_path):
    write_test_video(tmp_path / "a.mp4", render_pan(16, 1), timestamps_ms=range(0, 1600, 100))
    results, stdout = run_evaluate(cli, tmp_path, tmp_path / "a.mp4", "--start", 0.55, "--report", tmp_path / "r.html")
    assert [item["name"] for item in results["items"]] == [f"frame {number}" for number in range(7, 17)]
    assert results["items"][0]["seconds"] == pytest.approx(0.6)
    means = results["groups"]["all"]["means"]
    assert list(means) == ["raw", "restored", "clahe"]
    assert all(7 < scores["track_length"] <= 9 and scores["temporal_noise"] > 0 for scores in means.values())
    assert results["verdicts"]["all"]["clahe"]["metrics"].keys() == {"track_length", "temporal_snr"}
    assert f"Restored is {results['verdicts']['all']['raw']['outcome']}" in stdout
    page = (tmp_path / "r.html").read_text()
    assert ">0:00.60<" in page and ">0:01.50<" in page and '<polyline class="clahe"' in page
    results, _ = run_evaluate(cli, tmp_path, tmp_path / "a.mp4", "--end", 0.2, "--no-baselines")
    assert list(results["groups"]["all"]["means"]) == ["raw", "restored"]


def list_frame_numbers(path, start_s):
    with open_source(path, time_range=TimeRange(start_s)) as source:
        return [(frame.camera, number) for number, frame, _ in iter_numbered_frames(source)]


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts"])
def test_frame_numbers_follow_variable_frame_rate(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    write_test_video(path, render_pan(8, 1), timestamps_ms=[0, 20, 40, 60, 80, 1000, 2000, 2100])
    assert list_frame_numbers(path, 0.05) == list_frame_numbers(path, 0)[3:]
    assert list_frame_numbers(path, 1.5) == [("", 7), ("", 8)]


def test_frame_numbers_count_each_camera_of_bag(tmp_path):
    message = message_builders.make_raw_image(render_pan(1, 0)[0])
    times = [("/left", 1), ("/left", 2), ("/right", 2.5), ("/left", 3), ("/left", 4), ("/right", 4.5)]
    bag = write_bag(tmp_path / "bag", [(topic, IMAGE_MSGTYPE, seconds, message) for topic, seconds in times])
    assert list_frame_numbers(bag, 2.5) == [("/left", 4), ("/right", 2)]


def test_comparison_can_be_dragged_and_enlarged_in_browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver, closing(driver.chromium.launch(executable_path=chromium)) as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_content(render_restoration_report(build_results()))
        pair = page.locator(".pair").first
        initial_box = pair.bounding_box()
        page.get_by_role("button", name="Enlarge").first.click()
        box = pair.bounding_box()
        assert box["width"] > 2 * initial_box["width"]
        assert box["y"] >= 0 and box["y"] + box["height"] <= 800
        page.mouse.move(box["x"] + box["width"] / 2, 400)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 5, 400)
        page.mouse.up()
        page.mouse.move(box["x"] + box["width"] / 2, 400)
        assert "20%" in pair.locator("img").last.evaluate("image => getComputedStyle(image).clipPath")
        page.keyboard.press("Escape")
        assert pair.bounding_box() == initial_box
