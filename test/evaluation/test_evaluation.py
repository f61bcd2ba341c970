import json
import re
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
import torch
from helpers import message_builders
from helpers.bag_files import write_bag
from helpers.common import run_evaluate
from helpers.video_files import write_test_video
from PIL import Image
from safetensors.torch import load_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.evaluation import baselines, benchmark
from phys_mamba_ros.evaluation.metrics import image_quality, lpips
from phys_mamba_ros.evaluation.metrics.keypoints import KeypointTracker
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.io.ros_messages.image_messages import IMAGE_MSGTYPE


def test_psnr_and_ssim_match_scikit_image(clip):
    a, b = clip[0]
    scores = image_quality.compute_full_reference_metrics(a, b)
    assert scores["psnr"] == pytest.approx(peak_signal_noise_ratio(a, b))
    greys = (np.array(Image.fromarray(image).convert("L")) for image in (a, b))
    assert scores["psnr_luma"] == pytest.approx(peak_signal_noise_ratio(*greys), abs=0.01)
    expected = structural_similarity(a, b, channel_axis=2, gaussian_weights=True, use_sample_covariance=False)
    assert scores["ssim"] == pytest.approx(expected, abs=1e-5)
    assert image_quality.compute_uniform_ssim(a, b) == pytest.approx(
        structural_similarity(a, b, channel_axis=2), abs=1e-5
    )


# From FUnIE-GAN's Evaluation/uqim_utils.py and JOU-UIP's UCIQE.py, run on these patterns.
@pytest.mark.parametrize(("k", "uiqm", "uciqe"), [(1, 2.14725, 0.61748), (2, 2.26975, 0.59862), (3, 2.31921, 0.59081)])
def test_uiqm_and_uciqe_match_reference_implementations(k, uiqm, uciqe):
    y, x = np.mgrid[:67, :93]
    pattern = np.dstack([(x * x * k + y * 7) % (40 * k) + 5, (x * 3 + y * y) % 151 + 60, (x * y + k) % 97 + 30 * k])
    assert image_quality.compute_no_reference_metrics(pattern.astype(np.uint8)) == pytest.approx(
        {"uiqm": uiqm, "uciqe": uciqe}, abs=1e-4
    )


@pytest.mark.parametrize("shape", [(1, 1), (9, 30), (40, 40)])
@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (0, 255, 0)])
def test_metrics_are_finite_on_flat_frames(shape, color):
    flat = np.full((*shape, 3), color, np.uint8)
    assert np.isfinite(
        [
            *image_quality.compute_no_reference_metrics(flat).values(),
            *image_quality.compute_full_reference_metrics(flat, flat).values(),
        ]
    ).all()
    tracker = KeypointTracker()
    assert [tracker.count_inlier_matches(flat), tracker.count_inlier_matches(flat)] == [None, 0]


@pytest.fixture(scope="module")
def backbone():
    try:
        return lpips.download_backbone_weights()
    except PhysMambaError as error:
        pytest.skip(str(error))


def test_lpips_matches_torchmetrics(clip, backbone, monkeypatch):
    pytest.importorskip("torchvision")
    from torchmetrics.functional.image.lpips import _LPIPS

    with monkeypatch.context() as patch:
        patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # torchmetrics' own weights are in the legacy format.
        expected_metric = _LPIPS(net="vgg", pnet_rand=True)
    weights = load_file(backbone)
    expected_metric.net.load_state_dict(
        {name: weights[f"features.{name.partition('.')[2]}"] for name in expected_metric.net.state_dict()}
    )
    a, b = (torch.from_numpy(image[:64, :80]).permute(2, 0, 1)[None] / 255 for image in clip[0])
    assert lpips.Lpips()(a, b).item() == pytest.approx(expected_metric(a, b, normalize=True).item(), rel=1e-4)


def test_baselines_balance_channels_and_raise_contrast(underwater_frame):
    assert np.ptp(baselines.apply_gray_world(underwater_frame).mean((0, 1))) < 1
    assert (
        image_quality.compute_luma(baselines.apply_clahe(underwater_frame)).std()
        > image_quality.compute_luma(underwater_frame).std()
    )
    no_red = underwater_frame * np.uint8([0, 1, 1])  # Grey world cannot recover an empty channel.
    assert baselines.apply_gray_world(no_red)[..., 0].max() == 0
    assert np.ptp(baselines.apply_balanced_clahe(no_red).mean((0, 1))) < 5


def test_keypoints_match_between_consecutive_frames_but_not_across_cut(clip):
    tracker = KeypointTracker()
    _, moved, still, cut = (
        tracker.count_inlier_matches(f) for f in (clip[0][1], clip[1][1], clip[1][1], cv2.flip(clip[-1][1], 0))
    )
    assert still >= moved > 200 and cut < moved / 5


def test_evaluate_pairs_with_compared_method_and_subsets(cli, tmp_path, pair_directory, restorer):
    results, table = run_evaluate(
        cli, tmp_path, pair_directory, "--no-lpips", "--compare", f"oracle={pair_directory / 'reference'}"
    )
    means = results["groups"]["all"]["means"]
    assert list(means) == ["raw", "restored", "grey_world", "clahe", "balanced_clahe", "oracle"]
    assert means["oracle"]["psnr"] == 100
    images = [
        [image_io.read_rgb(pair_directory / side / f"{i}.png") for side in ("input", "reference")] for i in range(20)
    ]
    expected = np.mean([peak_signal_noise_ratio(reference, restorer.restore(raw)) for raw, reference in images])
    assert means["restored"]["psnr"] == pytest.approx(expected) and f"{expected:.2f}" in table
    assert {name: group["count"] for name, group in results["groups"].items()} == {
        "all": 20,
        "low_brightness": 5,
        "low_uciqe": 5,
    }
    darkest = min(range(20), key=lambda index: image_quality.compute_luma(images[index][0]).mean())
    assert "low_brightness" in results["items"][darkest]["groups"]


def test_evaluate_with_size_list_and_lpips(cli, tmp_path, pair_directory, backbone):
    (tmp_path / "list.txt").write_bytes("\ufeff3.png \r\n\r\n# best\r\n7\r\n".encode())
    input_arguments = pair_directory / "input", "--reference", pair_directory / "reference"
    results, _ = run_evaluate(
        cli, tmp_path, *input_arguments, "--size", 32, "--list", tmp_path / "list.txt", "--no-baselines"
    )
    raw, reference = (
        image_io.resize_square(image_io.read_rgb(pair_directory / side / "3.png"), 32)
        for side in ("input", "reference")
    )
    assert [item["name"] for item in results["items"]] == ["3.png", "7.png"]
    assert results["items"][0]["scores"]["raw"]["psnr"] == pytest.approx(peak_signal_noise_ratio(raw, reference))
    assert 0 < results["items"][0]["scores"]["raw"]["lpips"] < 1


def test_evaluate_without_references_skips_slow_metrics(cli, tmp_path, underwater_frame):
    image_io.write_photo(tmp_path / "in/large.jpg", image_io.Photo(cv2.resize(underwater_frame, (1280, 720))))
    results, _ = run_evaluate(cli, tmp_path, tmp_path / "in")
    fast_metrics = ["uiqm", "uciqe", "change", "shadow_lift", "shadow_red_cast"]
    assert list(results["groups"]["high_resolution"]["means"]["restored"])[:5] == fast_metrics
    assert not any(name.endswith("shift") for name in results["groups"]["all"]["means"]["restored"])


def test_evaluate_video_reports_temporal_metrics(cli, tmp_path, clip):
    write_test_video(tmp_path / "a.mp4", [raw for raw, _ in clip])
    means = run_evaluate(cli, tmp_path, tmp_path / "a.mp4")[0]["groups"]["all"]["means"]
    assert list(means["raw"]) == [
        "clarity",
        "uiqm",
        "uciqe",
        "flicker",
        "added_flicker",
        "matches",
        "track_length",
    ]
    assert means["raw"]["added_flicker"] == 0 < means["restored"]["added_flicker"] and means["restored"]["matches"] > 50


def test_evaluate_bag_pairs_delayed_reference_topic(cli, tmp_path, clip):
    entries = [("/cam", IMAGE_MSGTYPE, 1 + i, message_builders.make_raw_image(clip[i][0], stamp=i)) for i in range(4)]
    entries += [
        ("/truth", IMAGE_MSGTYPE, 2.5 + i, message_builders.make_raw_image(clip[i][1], stamp=i)) for i in range(4)
    ]
    bag = write_bag(tmp_path / "in", sorted(entries, key=lambda entry: entry[2]))
    results, _ = run_evaluate(cli, tmp_path, bag, "--reference", "/truth")
    assert [item["scores"]["raw"]["psnr"] for item in results["items"]] == pytest.approx(
        [image_quality.compute_psnr(*pair) for pair in clip[:4]]
    )
    assert list(run_evaluate(cli, tmp_path, bag)[0]["groups"]) == ["/cam", "/truth"]


def test_report_is_self_contained_and_escapes_names(cli, tmp_path, clip):
    name = '<script>alert(1)<b x="{{7*7}}">'
    for index in range(3):
        image_io.write_photo(tmp_path / name / f"{name}{index}.png", image_io.Photo(clip[index][0]))
    assert cli("evaluate", tmp_path / name, "--report", tmp_path / "r.html").returncode == 0
    tags = []
    text = []
    page = HTMLParser()
    page.handle_starttag = lambda tag, fields: tags.append((tag, dict(fields)))
    page.handle_data = text.append
    page.feed((tmp_path / "r.html").read_text())
    tag_names = [tag for tag, _ in tags]
    assert tag_names.count("script") == 1  # The comparisons' own.
    assert not {"b", "link"} & set(tag_names) and "".join(text).count(name) == 5
    assert (tag_names.count("input"), tag_names.count("polyline")) == (3, 10)
    assert [fields["src"][:15] for _, fields in tags if "src" in fields] == ["data:image/jpeg"] * 6


def test_evaluate_bag_pairs_reordered_and_missing_references(cli, tmp_path, clip):
    pairs = [[image[i : i + 24, :24] for image in clip[0]] for i in range(40)]
    entries = [("/cam", IMAGE_MSGTYPE, 1 + i, message_builders.make_raw_image(pairs[i][0], stamp=i)) for i in range(40)]
    entries += [
        ("/truth", IMAGE_MSGTYPE, 50 + n, message_builders.make_raw_image(pairs[i][1], stamp=i))
        for n, i in enumerate([1, 0, *range(2, 39)])
    ]
    results, _ = run_evaluate(cli, tmp_path, write_bag(tmp_path / "in", entries), "--reference", "/truth")
    expected = [image_quality.compute_psnr(*pair) for pair in pairs[:39]]
    assert [item["scores"]["raw"]["psnr"] for item in results["items"]] == pytest.approx(expected)


def test_evaluate_groups_by_split_and_counts_symlinked_directory_once(cli, tmp_path, underwater_frame):
    for name in ("train/a.png", "train/b.png", "test/c.png"):
        for side in ("input", "GT"):
            image_io.write_photo(tmp_path / "set/v1" / side / name, image_io.Photo(underwater_frame[:32, :32]))
    (tmp_path / "set/latest").symlink_to("v1")
    (tmp_path / "set/self").symlink_to(".")
    groups = run_evaluate(cli, tmp_path, tmp_path / "set")[0]["groups"]
    assert {name: group["count"] for name, group in groups.items()} == {"all": 3, "train": 2, "test": 1}
    (tmp_path / "set/v1/input").rename(tmp_path / "set/v1/frames")
    assert "GT looks like references" in cli("evaluate", tmp_path / "set").stderr


def test_list_accepts_paths_relative_to_working_directory(cli, tmp_path, pair_directory, monkeypatch):
    monkeypatch.chdir(pair_directory)
    list_path = tmp_path / "list.txt"
    list_path.write_text(f"./input/7.png\n{pair_directory}/input/3.png\n7\n")
    results, _ = run_evaluate(cli, tmp_path, "input", "--list", list_path, "--no-baselines")
    assert [item["name"] for item in results["items"]] == ["7.png", "3.png"]
    list_path.write_text("reference/7.png\n")
    assert "not in the data set" in cli("evaluate", "input", "--list", list_path).stderr


def test_evaluate_rejects_invalid_options(cli, tmp_path, underwater_frame, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_io.write_photo(tmp_path / "in/a.png", image_io.Photo(underwater_frame))
    write_test_video(tmp_path / "a.mp4", [underwater_frame])
    (tmp_path / "dive.yaml").write_text("phys_mamba_calibration: 1\n")
    for arguments, cause in [
        (["in", "--report", "report.pdf"], "end its name in .html"),
        (["in", "--report", "both", "--json", tmp_path / "both"], "need a file each"),
        (["in", "--chart", "dive.yaml"], "goes to --calibration"),
        (["in", "--list", "absent.txt"], "absent.txt: no such file"),
        (["in", "--list", "in"], "a directory, not a text file"),
        (["a.mp4", "--start", 60], "the recording is only"),
    ]:
        result = cli("evaluate", *arguments)
        assert result.returncode == 1 and cause in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mp4", "dive.yaml", "in"]


def test_evaluate_warns_about_restored_topic(cli, tmp_path, underwater_frame):
    entries = [
        (topic, IMAGE_MSGTYPE, 1, message_builders.make_raw_image(underwater_frame))
        for topic in ("/cam/image", "/cam/restored/image")
    ]
    stderr = cli("evaluate", write_bag(tmp_path / "in", entries)).stderr
    assert stderr.count("restored already") == 1 and "/cam/restored/image seems to be restored already" in stderr


def test_report_describes_exactly_the_shown_metrics(cli, tmp_path, underwater_frame):
    image_io.write_photo(tmp_path / "in/a.png", image_io.Photo(underwater_frame))
    assert cli("evaluate", tmp_path / "in", "--report", tmp_path / "r.html").returncode == 0
    page = (tmp_path / "r.html").read_text()
    headings = set(re.findall("<th>(.*?)</th>", page)) - {"Method"}
    assert "UIQM" in headings and set(re.findall(r"<li><strong>(.*?):</strong> \w", page)) == headings


@pytest.mark.parametrize("size", [(640, 480), (1920, 1080)])
def test_bench_video_runs_network_on_every_frame(restorer, size):
    stream = restorer.stream()
    for rgb in benchmark._generate_frames(*size):
        stream.restore(rgb, 0)
        assert stream.estimate.smoothing_state.cached_outputs.age == 0


def test_bench_times_each_stage_and_peer(cli, tmp_path):
    result = cli("bench", "--size", "65x49", "--seconds", 0, "--peer", "numpy:flipud", "--json", tmp_path / "b.json")
    timings = json.loads((tmp_path / "b.json").read_text())["sizes"]["65x49"]
    assert {"restore", "paint", "clahe", "copy", "numpy:flipud"} <= timings.keys() and "peak memory" in result.stdout
    assert all(0 < timing["median_ms"] <= timing["p99_ms"] for timing in timings.values())
    assert "must look like 1920x1080" in cli("bench", "--size", "big").stderr
