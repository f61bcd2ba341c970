import doctest
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers.common import compute_mean_abs_error

from phys_mamba_ros import PhysMambaError, Restorer, Stream
from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.evaluation.metrics.image_quality import compute_psnr
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.kernels import reference
from phys_mamba_ros.kernels.correction import Correction
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.restoration.color_calibration import Calibration
from phys_mamba_ros.restoration.estimate import Estimate
from phys_mamba_ros.restoration.postprocessing import LowResInput, apply_contrast_stretch, subsample_pixels
from phys_mamba_ros.restoration.stereo import StereoRig


def measure_color_cast(rgb):
    return np.ptp(rgb.mean((0, 1)))


@pytest.mark.parametrize("shape", [(1, 1), (1, 500), (500, 1), (721, 1279)])
def test_restore_preserves_shape(restorer, underwater_frame, shape):
    out = restorer.restore(cv2.resize(underwater_frame, shape[::-1]))
    assert out.shape == (*shape, 3) and out.dtype == np.uint8


def test_restore_is_stateless_and_preserves_input(restorer, underwater_frame):
    before = underwater_frame.copy()
    first = restorer.restore(underwater_frame)
    restorer.restore(255 - underwater_frame)
    assert np.array_equal(restorer.restore(underwater_frame), first) and np.array_equal(underwater_frame, before)


def test_restore_accepts_strided_and_read_only_arrays(restorer, underwater_frame):
    for view in (
        underwater_frame[::-1, ::2],
        underwater_frame[..., ::-1],
        np.asfortranarray(underwater_frame),
        underwater_frame[::-1][:1],
        np.broadcast_to(underwater_frame, underwater_frame.shape),
    ):
        assert np.array_equal(restorer.restore(view), restorer.restore(view.copy()))


def test_restore_is_thread_safe(restorer, clip):
    frames = [murky for murky, _ in clip]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(restorer.restore, frames)), list(map(restorer.restore, frames)))


def test_restore_returns_tensor_for_tensor(restorer, underwater_frame):
    planar = torch.from_numpy(underwater_frame).permute(2, 0, 1).contiguous().permute(1, 2, 0)
    for out in (restorer.restore(planar), restorer.stream().restore(planar, 0.0)):
        assert isinstance(out, torch.Tensor) and np.array_equal(out, restorer.restore(underwater_frame))
    with pytest.raises(PhysMambaError, match=r"torch\.float32"):
        restorer.restore(planar / 255)


@pytest.mark.parametrize("backend", ["auto", "plain"])
def test_restore_writes_to_out_and_rejects_invalid_out(underwater_frame, backend):
    restorer = Restorer(backend=backend)
    out = np.empty_like(underwater_frame)
    assert restorer.restore(underwater_frame, out) is out and np.array_equal(out, restorer.restore(underwater_frame))
    assert restorer.stream().restore(underwater_frame // 2, 0, out) is out and np.array_equal(
        out, restorer.restore(underwater_frame // 2)
    )
    for invalid_out in (
        underwater_frame,
        out[1:],
        out[::-1],
        out.astype(np.uint16),
        np.broadcast_to(out, out.shape),
        "out",
    ):
        with pytest.raises(PhysMambaError, match="^out "):
            restorer.restore(underwater_frame, invalid_out)


def test_uint16_matches_uint8(restorer, underwater_frame):
    restored_16_bit = restorer.restore(underwater_frame.astype(np.uint16) * 257)
    assert (
        restored_16_bit.dtype == np.uint16
        and np.abs(restored_16_bit / 257 - restorer.restore(underwater_frame)).max() < 0.6
    )


@pytest.mark.parametrize("backend", ["plain", "numba"])
def test_backends_agree_within_one_level(restorer, underwater_frame, backend):
    assert restorer.backend == "numba+onnxruntime"
    assert (
        np.abs(
            Restorer(device="cpu", backend=backend).restore(underwater_frame)
            - restorer.restore(underwater_frame).astype(int)
        ).max()
        <= 1
    )


def test_strength_and_look_can_be_changed(restorer, underwater_frame):
    other = Restorer(strength=0)
    assert np.array_equal(other.restore(underwater_frame), underwater_frame)
    other.strength = 0.5
    assert (
        compute_mean_abs_error(
            other.restore(underwater_frame), (restorer.restore(underwater_frame) / 2 + underwater_frame / 2)
        )
        < 1.5
    )
    other.strength = 1
    other.look = "vivid"
    assert compute_mean_abs_error(other.restore(underwater_frame), restorer.restore(underwater_frame)) > 1


@pytest.mark.parametrize(
    "invalid", [None, np.zeros(4, "u1"), np.zeros((4, 4, 4), "u1"), np.zeros((4, 4, 3)), np.zeros((0, 4, 3), "u1")]
)
def test_invalid_frame_is_rejected(restorer, invalid):
    with pytest.raises(PhysMambaError, match="frame"):
        restorer.restore(invalid)


def test_oversized_frame_is_rejected_before_copy(restorer):
    with pytest.raises(PhysMambaError, match="134 megapixels"):
        restorer.restore(np.broadcast_to(np.uint8(0), (100_000, 100_000, 3)))


@pytest.mark.parametrize(
    "invalid",
    [
        {"look": "x"},
        {"strength": -1},
        {"strength": float("nan")},
        {"strength": "1"},
        {"device": "gpu"},
        {"device": "cuda:99"},
    ],
)
def test_invalid_setting_raises_named_error(invalid):
    with pytest.raises(PhysMambaError, match=next(iter(invalid))):
        Restorer(**invalid)


@pytest.mark.parametrize("backend", ["auto", "plain"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_mono_frame_matches_equal_rgb_channels(underwater_frame, backend, dtype):
    restorer = Restorer(device="cpu", backend=backend, mask=np.array([[0, 1, 1, 1]]))
    mono = (underwater_frame.astype(dtype) * (np.iinfo(dtype).max // 255))[..., 1]
    rgb = np.dstack([mono] * 3)
    expected = restorer.restore(rgb)[..., 1]
    out = np.empty(mono.shape, dtype)
    assert restorer.restore(mono, out) is out
    assert not np.array_equal(expected, mono)
    tensor_result = restorer.restore(torch.from_numpy(mono)).numpy()
    for actual in (out, restorer.restore(mono), restorer.stream().restore(mono, 0), tensor_result):
        assert actual.dtype == dtype and actual.flags.c_contiguous
        assert np.array_equal(actual, expected)
    stereo_results = [StereoRig(restorer, 1).cameras[0].restore(frame, 0) for frame in (mono, rgb)]
    assert np.array_equal(stereo_results[0], stereo_results[1][..., 1])
    assert restorer.estimate(mono).clarity == restorer.estimate(rgb).clarity
    assert restorer.locked([mono]).restore(mono[:1, :1]).shape == (1, 1)


def test_grayscale_frame_stays_grayscale(restorer, underwater_frame):
    out = restorer.restore(underwater_frame[..., [1, 1, 1]])
    assert (out == out[..., :1]).all() and compute_mean_abs_error(out, underwater_frame[..., [1, 1, 1]]) > 0.5


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (128, 128, 128)])
def test_uniform_frame_stays_uniform(restorer, color):
    out = restorer.restore(np.full((240, 320, 3), color, np.uint8))
    assert compute_mean_abs_error(out, color) < 10 and out.std((0, 1)).max() < 3


@pytest.mark.parametrize("color", [(20, 120, 90), (5, 90, 160), (120, 130, 50)])
def test_open_water_stays_uniform_without_color_cast(restorer, color):
    out = restorer.restore(np.full((240, 320, 3), color, np.uint8))
    assert (
        out.std((0, 1)).max() < 5
        and measure_color_cast(out) < np.ptp(color) + 10
        and out[..., 0].mean() < out[..., 1].mean() + 10
    )


def test_dark_water_noise_is_not_amplified(restorer):
    dark = np.random.default_rng(0).normal((3, 12, 16), 2, (480, 640, 3)).clip(0).astype(np.uint8)
    assert restorer.restore(dark).std((0, 1)).max() < 1.5 * dark.std((0, 1)).max()


def test_empty_red_channel_adds_no_red_cast(restorer, underwater_frame):
    underwater_frame[..., 0] = np.random.default_rng(0).integers(0, 3, underwater_frame.shape[:2])
    red, green, _ = restorer.restore(underwater_frame).mean((0, 1))
    assert red < green + 10


def test_gray_dolphin_has_no_red_cast(restorer, data_directory):
    for path in image_io.find_images(data_directory / "video/dolphin")[5::10]:
        raw = image_io.read_rgb(path)
        red, _, blue = restorer.restore(raw)[raw[..., 0] > 30].astype(int).T
        assert np.quantile(red - blue, 0.9) < 30, path.name


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_contrast_stretch_is_half_strength_and_skips_narrow_channel(dtype):
    white = np.iinfo(dtype).max
    ramp = np.linspace((0.4, 0.2, 0.0), (0.6, 0.9, 1.0), 64)[None].repeat(9, 0)
    frame = torch.from_numpy((ramp * white).round().astype(dtype))
    stretch = apply_contrast_stretch(Correction(torch.zeros(16, 4, 4)), LowResInput(None, subsample_pixels(frame)))
    corrected = reference.apply_correction(frame, stretch.grid).numpy() / white
    assert np.allclose(corrected[0, [0, -1]], [(0.4, 0.1, 0.0), (0.6, 0.95, 1.0)], atol=0.005)


def test_shared_contrast_stretch_keeps_grey_neutral():
    frame = np.linspace((0, 90, 100), (200, 250, 255), 64)[None].repeat(9, 0).astype(np.uint8)
    frame[0, 0] = 128
    frame = torch.from_numpy(frame)
    channel_ranges = {}
    for shared in (False, True):
        low_res = LowResInput(None, subsample_pixels(frame))
        stretch = apply_contrast_stretch(Correction(torch.zeros(16, 4, 4)), low_res, shared)
        channel_ranges[shared] = np.ptp(reference.apply_correction(frame, stretch.grid).numpy()[0, 0])
    assert channel_ranges[False] > 30
    assert channel_ranges[True] == 0


@pytest.mark.parametrize("look", ["natural", "vivid"])
def test_grey_dolphin_is_not_tinted_red(data_directory, look):
    restorer = Restorer(device="cpu", look=look)
    for path in sorted((data_directory / "video/dolphin").iterdir())[25::10]:
        raw = cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)
        red, _, blue = restorer.restore(raw)[raw[..., 0] > 50].astype(int).T
        assert np.quantile(red - blue, 0.9) < 25, path.name


def test_weak_red_channel_is_amplified(restorer, data_directory):
    weak_red_frames = [
        raw
        for raw in map(image_io.read_rgb, image_io.find_images(data_directory / "u45"))
        if raw[..., 0].mean() < 0.1 * raw.mean()
    ]
    means = np.array([restorer.restore(raw).mean((0, 1)) for raw in weak_red_frames])
    assert len(weak_red_frames) > 3 and (means[:, 0] > 0.35 * means[:, 1]).all()


def test_natural_psnr_on_validation_pairs_and_references(data_directory):
    restorer = Restorer(look="natural")
    images = [
        [image_io.resize_square(image, 256) for image in pairs.read_pair(pair)]
        for pair in pairs.find_pairs(data_directory / "lsui/val")[0]
    ]
    assert np.mean([compute_psnr(restorer.restore(raw), reference) for raw, reference in images]) > 27.5
    assert np.mean([compute_psnr(restorer.restore(reference), reference) for _, reference in images]) > 30


def test_restore_runs_without_ros_or_writable_cache():
    script = """
import sys, numba, numpy
sys.modules["rclpy"] = sys.modules["triton"] = None
numba.core.caching.CacheImpl._locator_classes.clear()  # As in a read-only install with no home directory.
from phys_mamba_ros import Restorer
restorer = Restorer(device="cpu")
print(restorer.backend, restorer.restore(numpy.zeros((4, 5, 3), "u1")).shape)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"XDG_CACHE_HOME": "/dev/null"}, capture_output=True, text=True
    )
    assert process.stdout == "numba+onnxruntime (4, 5, 3)\n", process.stderr


def test_cpu_restore_imports_no_torch_and_follows_its_thread_count(tmp_path):
    script = """
import sys, numba, numpy
from phys_mamba_ros import Restorer
from phys_mamba_ros.model.checkpoint import get_bundled_checkpoint_path
import phys_mamba_ros.cli, phys_mamba_ros.streaming.relay, phys_mamba_ros.offline.job
for restorer in Restorer(device="cpu", mask=numpy.eye(4)), Restorer(get_bundled_checkpoint_path("vivid"), "cpu"):
    restorer.warm_up()
    stream = restorer.stream()
    stream.restore(numpy.zeros((4, 5, 3), "u1"), 0)
    stream.estimate.clarity
print("torch" in sys.modules)
import torch
torch.set_num_threads(1)
restorer.restore(numpy.zeros((4, 5, 3), "u1"))
print(numba.get_num_threads())
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.stdout == "False\n1\n", process.stderr


@pytest.mark.parametrize("function", [Restorer, Stream, Estimate, Correction, StereoRig])
def test_docstring_example_runs(restorer, underwater_frame, function):
    names = {"restorer": restorer, "rgb": underwater_frame, function.__name__: function}
    (example,) = (found for found in doctest.DocTestFinder(recurse=False).find(function, globs=names))
    assert example.examples and not doctest.DocTestRunner().run(example).failed


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_restore_works_in_data_loader_worker(restorer, underwater_frame, start_method):
    expected = restorer.restore(underwater_frame)
    loader = torch.utils.data.DataLoader(
        [underwater_frame],
        None,
        num_workers=1,
        collate_fn=restorer.restore,
        timeout=60,
        multiprocessing_context=start_method,
    )
    assert np.array_equal(next(iter(loader)), expected)


@pytest.mark.parametrize("backend", ["auto", "plain", "numba"])
def test_pickle_preserves_weights_and_all_settings(tmp_path, clip, underwater_frame, backend):
    weights_path = Path(shutil.copy(checkpoint.get_bundled_checkpoint_path("vivid"), tmp_path))
    mask = np.ones(underwater_frame.shape[:2], np.uint8)
    mask[:20] = 0
    calibration = Calibration({"vivid": 0.8 * np.eye(3, 4, dtype=np.float32)}, "")
    unlocked = Restorer(weights_path, "cpu", "vivid", 0.7, backend=backend, mask=mask, calibration=calibration)
    locked = unlocked.locked((frame, 1.0 + index) for index, (frame, _) in enumerate(clip[:3]))
    weights_path.unlink()
    assert locked.pipeline is unlocked.pipeline
    for original in (unlocked, locked):
        expected = original.restore(underwater_frame, ranges=2.5)
        unpickled = pickle.loads(pickle.dumps(original))
        assert (unpickled.look, unpickled.backend) == ("vivid", original.backend)
        assert np.array_equal(unpickled.restore(underwater_frame, ranges=2.5), expected)


@pytest.mark.parametrize("stereo", [False, True])
def test_pickle_preserves_smoothing_state_and_other_looks(underwater_frame, stereo):
    restorer = Restorer(device="cpu", look="natural")
    stream = StereoRig(restorer, 2).cameras[0] if stereo else restorer.stream()
    stream.restore(underwater_frame, 0.0)
    unpickled = pickle.loads(pickle.dumps(stream))
    assert np.array_equal(unpickled.restore(underwater_frame // 2, 0.1), stream.restore(underwater_frame // 2, 0.1))
    assert unpickled.estimate.clarity == stream.estimate.clarity
