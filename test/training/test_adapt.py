from dataclasses import replace

import numpy as np
import pytest
from helpers.common import compute_mean_abs_error

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.model import checkpoint
from phys_mamba_training import adapt
from phys_mamba_training.adapt import CONTRAST_METRIC, OVERLAP_METRIC, SIMULATED_PSNR_METRIC


@pytest.fixture(scope="module")
def frames(clip):
    return [degraded for degraded, _ in clip[::2]]


@pytest.fixture(scope="module")
def result(frames):
    return adapt.adapt(frames, steps=16)


def test_adapt_reduces_overlap_shift_on_validation_frames(result, frames):
    assert result.after[OVERLAP_METRIC] < result.before[OVERLAP_METRIC] and len(result.examples) == 3
    assert compute_mean_abs_error(result.examples[0][0], adapt.resize_shortest_side(frames[9], adapt.FRAME_SIZE)) == 0


@pytest.mark.parametrize(
    "change, cause",
    [
        ({SIMULATED_PSNR_METRIC: 19.9}, "simulated water"),
        ({CONTRAST_METRIC: 2.9}, "lose contrast"),
        ({OVERLAP_METRIC: 2}, "no better"),
    ],
)
def test_save_rejects_weights_that_score_worse(result, tmp_path, change, cause):
    before = {OVERLAP_METRIC: 2, CONTRAST_METRIC: 3, SIMULATED_PSNR_METRIC: 20}
    with pytest.raises(PhysMambaError, match=cause):
        replace(result, before=before, after=before | {OVERLAP_METRIC: 1} | change).save(tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())
    replace(result, before=before, after=before | {OVERLAP_METRIC: 1}).save(tmp_path / "a.safetensors")
    raw, _, after = result.examples[0]
    assert np.array_equal(Restorer(tmp_path / "a.safetensors", "cpu").restore(raw), after)


def test_adapt_command_writes_report_and_does_not_overwrite(cli, frames, tmp_path):
    for index, frame in enumerate(frames):
        image_io.write_photo(tmp_path / "<b>dive" / f"{index}.png", image_io.Photo(frame))
    command = "adapt", tmp_path / "<b>dive", "--output", tmp_path / "a.safetensors", "--steps", 1
    done = cli(*command)
    page = (tmp_path / "a.html").read_text()
    assert OVERLAP_METRIC in done.stdout and "&lt;b&gt;dive" in page and "<b>" not in page and page.count("<img") == 9
    assert (tmp_path / "a.safetensors").exists() == (done.returncode == 0) == ("passed every check" in page)
    assert "exists" in cli(*command).stderr


def test_adapt_rejects_invalid_input(frames):
    with pytest.raises(PhysMambaError, match="12 or more frames"):
        adapt.adapt(frames[:5])
    with pytest.raises(PhysMambaError, match="only weights like"):
        adapt.adapt(frames, checkpoint.get_bundled_checkpoint_path("natural"))
