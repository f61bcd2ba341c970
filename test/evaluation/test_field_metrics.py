"""Metrics for field data: against a reference image, a chart or range, and without a reference."""

import json

import cv2
import numpy as np
import pytest
from helpers.common import run_evaluate
from PIL import Image
from scipy.stats import spearmanr
from skimage.color import deltaE_ciede2000, rgb2lab

from phys_mamba_ros.calibration import color_chart
from phys_mamba_ros.evaluation.metrics import image_quality, keypoints, range_correlation, stability
from phys_mamba_ros.evaluation.metrics.color_effects import ColorEffectScorer
from phys_mamba_ros.evaluation.results import EvaluationResults, ScoredImage
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.config import NetworkConfig
from phys_mamba_ros.model.network import PhysMamba
from phys_mamba_ros.utils import cielab

BOXES = {n + 1: [20 * (n % 6) + 4, 20 * (n // 6) + 4, 20 * (n % 6) + 16, 20 * (n // 6) + 16] for n in range(24)}


def write_image(path, rgb):
    image_io.write_photo(path, image_io.Photo(rgb))
    return path


@pytest.fixture
def chart_image():
    return color_chart.REFERENCE_PATCH_COLORS.reshape(4, 6, 3).repeat(20, 0).repeat(20, 1)


def test_color_differences_match_scikit_image():
    first, second = np.random.default_rng(0).uniform((0, -100, -100), (100, 100, 100), (2, 5000, 3))
    first[:50, 1:] = second[25:75, 1:] = 0
    assert cielab.compute_ciede2000(first, second) == pytest.approx(deltaE_ciede2000(first, second), abs=1e-6)
    a, b = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)
    expected = np.linalg.norm(rgb2lab(a) - rgb2lab(b), axis=2).mean()
    assert cielab.compute_mean_cie76(cielab.to_lab(a), cielab.to_lab(b)) == pytest.approx(expected, abs=0.1)


def test_chart_error_ignores_exposure_but_not_cast(chart_image):
    assert color_chart.compute_chart_error(chart_image, BOXES) == 0
    assert color_chart.compute_chart_error(np.uint8((chart_image * 0.6).round()), BOXES) < 0.5
    assert color_chart.compute_chart_error(np.uint8(chart_image * [0.5, 1, 1]), BOXES) > 10
    assert np.isfinite(color_chart.compute_chart_error(0 * chart_image, BOXES))


def test_red_lost_counts_desaturated_objects():
    raw = np.full((100, 160, 3), (40, 130, 110), np.uint8)
    raw[10:20, 10:20] = raw[50:60, 80:90] = raw[80:85, 140:145] = 190, 50, 40  # The last is too small to count.
    faded = raw.copy()
    faded[40:] = 90
    assert [
        [ColorEffectScorer(raw).score_image(image)[name] for name in ("red_lost", "red_objects")]
        for image in (raw, faded)
    ] == [
        [0, 2],
        [1, 2],
    ]
    raw[raw[..., 0] == 40] = 128
    assert "red_objects" not in ColorEffectScorer(raw).score_image(raw)  # No water.


def test_shadow_metrics_use_only_shadows_and_positive_redness():
    raw = np.full((100, 200, 3), 200, np.uint8)
    raw[:, :80] = 10, 40, 30

    def score_shadow(shade):
        image = np.zeros_like(raw)
        image[:, :80] = shade
        return ColorEffectScorer(raw).score_image(image)

    before, grey, red = rgb2lab(np.uint8([[(10, 40, 30), (80, 80, 80), (80, 40, 40)]]))[0]
    assert score_shadow(80)["shadow_lift"] == pytest.approx(grey[0] - before[0], abs=0.3)
    assert score_shadow(80)["shadow_red_cast"] < 0.2
    assert score_shadow((80, 40, 40))["shadow_red_cast"] == pytest.approx(red[1], abs=0.3)
    assert set(ColorEffectScorer(raw).score_image(raw).values()) == {0}


def test_stability_shifts_are_zero_only_for_pointwise_method(underwater_frame):
    underwater_frame = np.uint8(underwater_frame * np.linspace(0.3, 1, underwater_frame.shape[1])[:, None])

    def compute_shifts(method):
        return stability.compute_overlay_shifts(method, underwater_frame) | stability.compute_overlap_shift(
            method, underwater_frame
        )

    assert list(compute_shifts(lambda rgb: 255 - rgb).values()) == [0] * 5
    assert min(compute_shifts(lambda rgb: cv2.convertScaleAbs(rgb, alpha=128 / rgb.mean())).values()) > 0


def test_correct_matches_require_same_position(clip):
    clear = clip[0][1]
    same, moved, flat = (
        keypoints.count_correct_matches(keypoints.detect_keypoints(image), keypoints.detect_keypoints(clear))
        for image in (clear, np.roll(clear, 10, 1), 0 * clear)
    )
    assert same > 200 and moved < same / 20 and flat == 0


def test_range_correlation_matches_scipy_on_valid_pixels():
    random = np.random.default_rng(0)
    metres = random.integers(0, 6, (12, 16)).astype(np.float32)
    transmission = np.exp(-0.3 * metres - random.uniform(size=(3, 12, 16)))
    metres[0, 0] = np.nan
    expected = spearmanr(-np.log(transmission).mean(0)[metres > 0], metres[metres > 0])[0]
    assert (
        range_correlation.compute_range_correlation(transmission, metres) == pytest.approx(expected) and expected > 0.5
    )
    assert range_correlation.compute_range_correlation(np.zeros((3, 4, 4)), metres) == 0
    assert range_correlation.compute_range_correlation(transmission, 0 * metres) is None


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (3000, 2), (40, 40)])
def test_metrics_are_finite_for_any_shape(shape):
    flat = np.zeros((*shape, 3), np.uint8)
    results = ColorEffectScorer(flat).score_image(flat) | stability.compute_overlap_shift(np.copy, flat)
    assert np.isfinite([*results.values(), image_quality.compute_uniform_ssim(flat, flat)]).all()


def test_each_metric_uses_its_summary_function():
    names = "uiqm", "change", "shadow_red_cast", "red_lost"
    items = [ScoredImage("", {"raw": dict.fromkeys(names, value)}, ["all"]) for value in (0, 1, 11)]
    summary = EvaluationResults({}, items).to_json()["groups"]["all"]["means"]["raw"]
    assert [summary[name] for name in names] == pytest.approx([4, 1, 9, 12])


def test_single_reference_applies_to_all_images(cli, tmp_path, clip):
    raw, clear = clip[0]
    write_image(tmp_path / "in/murky.png", raw)
    write_image(tmp_path / "in/same.png", clear)
    options = (
        "--reference",
        write_image(tmp_path / "in/clear.png", clear),
        "--longest",
        240,
        "--no-lpips",
        "--no-baselines",
    )
    results, table = run_evaluate(cli, tmp_path, tmp_path / "in", *options)
    hazy, same = (item["scores"]["raw"] for item in results["items"])
    small = (cv2.resize(image, (240, 135), interpolation=cv2.INTER_AREA) for image in clip[0])
    assert hazy["psnr"] == pytest.approx(image_quality.compute_psnr(*small)) and same["ssim_uniform"] == pytest.approx(
        1
    )
    assert hazy["true_matches"] < same["true_matches"] and "True matches" in table


def test_all_metrics_appear_in_tables_json_and_report(cli, tmp_path, chart_image, restorer):
    green = np.uint8(chart_image * [0.7, 1, 0.8])
    for name, rgb in (("true", chart_image), ("green", green), ("unmarked", chart_image)):
        write_image(tmp_path / f"in/{name}.png", rgb)
    (tmp_path / "chart.json").write_text(json.dumps({"true.png": BOXES, "in/green.png": BOXES}))
    (tmp_path / "ranges").mkdir()
    metres = np.linspace(1, 9, 40 * 60, dtype=np.float32).reshape(40, 60)
    Image.fromarray(metres).save(tmp_path / "ranges/green_depth.tif")
    Image.fromarray(np.uint16(metres * 1000)).save(tmp_path / "ranges/true.png")
    options = "--chart", tmp_path / "chart.json", "--ranges", tmp_path / "ranges", "--thorough", "--no-baselines"
    results, table = run_evaluate(cli, tmp_path, tmp_path / "in", *options, "--report", tmp_path / "r.html")
    by_name = {item["name"]: item["scores"] for item in results["items"]}
    assert by_name["green.png"]["raw"]["chart_error"] == color_chart.compute_chart_error(green, BOXES)
    assert by_name["true.png"]["raw"]["chart_error"] == 0 and "chart_error" not in by_name["unmarked.png"]["raw"]
    for name, rgb in (("green.png", green), ("true.png", chart_image)):
        expected = range_correlation.compute_range_correlation(np.asarray(restorer.estimate(rgb).transmission), metres)
        assert by_name[name]["restored"]["range_correlation"] == pytest.approx(expected)
    for heading in ("Chart error", "Range correlation", "Shadow lift", "Red objects lost", "Dome shift", "Overlap"):
        assert heading in table and heading in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("resize", [("--size", 60), ("--longest", 60)])
def test_chart_boxes_scale_with_image_and_accept_wildcard(cli, tmp_path, chart_image, resize):
    write_image(tmp_path / "in/a.png", chart_image)
    (tmp_path / "chart.json").write_text(json.dumps({"*": BOXES}))
    results, _ = run_evaluate(cli, tmp_path, tmp_path / "in", "--chart", tmp_path / "chart.json", *resize)
    assert results["groups"]["all"]["means"]["raw"]["chart_error"] == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"a.png": }', "line 2: not JSON"),
        ("[]", "must be a JSON object"),
        ('{"a.png": [1, 2, 3, 4]}', "must give patches their boxes"),
        ('{"a.png": {"25": [1, 2, 3, 4]}}', "not a number from 1 to 24"),
        ('{"a.png": {"1": [5, 2, 3, 4]}}', "must be [left, top, right, bottom]"),
        ('{"a.png": {"1": [1, 2, "3", NaN]}}', "must be [left, top, right, bottom]"),
        ('{"a.png": {"1": [1, 2, 3, 81]}}', "lies outside a.png, which is 120x80"),
        ('{"a.png": {"1": [1, 2, 3, 4], "1": [5, 2, 7, 4]}}', "'1' is given twice"),
        ('{"b.png": {"1": [1, 2, 3, 4]}}', "names none of the images"),
    ],
)
def test_invalid_chart_file_reports_cause(cli, tmp_path, chart_image, text, cause):
    write_image(tmp_path / "in/a.png", chart_image)
    (tmp_path / "chart.json").write_text(text)
    result = cli("evaluate", tmp_path / "in", "--chart", tmp_path / "chart.json")
    assert result.returncode == 1 and cause in " ".join(result.stderr.split())


def test_invalid_reference_and_range_options_report_cause(cli, tmp_path, chart_image):
    input_directory = write_image(tmp_path / "in/a.png", chart_image).parent
    other = write_image(tmp_path / "other/b.png", chart_image[:9])
    (tmp_path / "damaged.png").write_bytes(b"damaged")
    weights = tmp_path / "no_physics.safetensors"
    checkpoint.save_checkpoint(PhysMamba(NetworkConfig(physics=False)), weights)
    for cause, options in {
        "not both": ("--size", 32, "--longest", 32),
        "no image but the reference": ("--reference", input_directory / "a.png"),
        "not a readable": ("--reference", tmp_path / "damaged.png"),
        "but its reference is 120x9": ("--reference", other, "--no-lpips"),
        "no range map named after an image": ("--ranges", other.parent),
        "must have one channel": ("--ranges", input_directory),
        "no physics branch": ("--ranges", input_directory, "--weights", weights, "--backend", "plain"),
    }.items():
        result = cli("evaluate", input_directory, *options)
        assert result.returncode == 1 and cause in " ".join(result.stderr.split())
