"""Resuming, sharding, symbolic links and file names in directory jobs."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.utils import threads
from phys_mamba_ros.utils.files import list_visible_files, remove_partial_outputs, write_atomically

NAMES = ["1.jpg", "2.tif", "day 2/1.jpg", "day 2/3.png", "day 2/4.bmp"]


@pytest.fixture
def input_directory(tmp_path, underwater_frame):
    for index, name in enumerate(NAMES):
        image_io.write_photo(tmp_path / "in" / name, image_io.Photo(underwater_frame[-48:, 40 * index :][:, :64]))
    return tmp_path / "in"


def read_tree(directory):
    """Return the contents of every entry, including hidden ones."""
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def run_job(cli, input_directory, tmp_path):
    """Restore the input directory to `out`, and return the names of the outputs that were written."""

    def run_and_list_written(*options):
        for path in list_visible_files(output_directory):
            os.utime(path, (0, 0))
        result = cli("restore", input_directory, output_directory, *options)
        assert result.returncode == 0, result.stderr
        return [name for name in NAMES if (output_directory / name).stat().st_mtime]

    output_directory = tmp_path / "out"
    output_directory.mkdir()
    return run_and_list_written


def test_rerun_writes_only_missing_and_outdated_photos(run_job, tmp_path, input_directory):
    assert run_job() == NAMES
    expected = read_tree(tmp_path / "out")
    assert run_job() == []
    (tmp_path / "out/2.tif").unlink()
    assert run_job("--look", "clear", "--device", "cpu") == ["2.tif"]
    assert run_job("--strength", 0.5) == NAMES
    assert run_job() == NAMES
    assert read_tree(tmp_path / "out") == expected
    os.utime(input_directory / "1.jpg", (0, 0))
    assert run_job() == ["1.jpg"]


def test_output_of_another_photo_is_replaced_only_with_force(cli, run_job, tmp_path, input_directory):
    """The next dive's card has the same file names."""
    run_job()
    before = read_tree(tmp_path / "out")
    shutil.copyfile(input_directory / "day 2/1.jpg", input_directory / "1.jpg")
    result = cli("restore", input_directory, tmp_path / "out")
    assert result.returncode == 1 and "was made from another photo" in result.stderr
    assert read_tree(tmp_path / "out") == before
    assert run_job("--force") == ["1.jpg"]


def test_rerun_compares_the_contents_of_setting_files(run_job, tmp_path):
    mask = np.full((8, 8, 3), 255, np.uint8)
    image_io.write_photo(tmp_path / "mask.png", image_io.Photo(mask))
    run_job("--mask", tmp_path / "mask.png")
    moved_path = (tmp_path / "mask.png").rename(tmp_path / "moved.png")
    assert run_job("--mask", moved_path) == []
    mask[0] = 0
    image_io.write_photo(moved_path, image_io.Photo(mask))
    assert run_job("--mask", moved_path) == NAMES


def test_new_photo_invalidates_a_fitted_lock(run_job, input_directory):
    run_job("--lock")
    assert run_job("--lock") == []
    shutil.copyfile(input_directory / "1.jpg", input_directory / "5.jpg")
    assert run_job("--lock") == NAMES


def test_edited_output_is_replaced_only_with_force(cli, run_job, tmp_path, input_directory):
    run_job()
    edited = (tmp_path / "out/2.tif").read_bytes()[:-4] + b"edit"
    (tmp_path / "out/2.tif").write_bytes(edited)
    before = read_tree(tmp_path / "out")
    result = cli("restore", input_directory, tmp_path / "out", "--strength", 0.5)
    assert "2.tif exists; --force" in result.stderr
    assert read_tree(tmp_path / "out") == before
    assert run_job("--force") == ["2.tif"]


@pytest.mark.parametrize("options", [[], ["--lock"]])
def test_shards_together_equal_one_run(cli, tmp_path, input_directory, options):
    assert cli("restore", input_directory, tmp_path / "expected", *options).returncode == 0
    for shard, total_count in (("2/3", 2), ("3/3", 3), ("1/3", 5)):
        assert cli("restore", input_directory, tmp_path / "out", "--shard", shard, *options).returncode == 0
        assert len(image_io.find_images(tmp_path / "out")) == total_count
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "expected")


def test_denoised_photos_are_independent_of_shard_and_thread_count(cli, tmp_path, clip):
    generator = np.random.default_rng(0)
    for index in range(3):
        noisy = np.clip(clip[index][0] + generator.normal(0, 4, clip[0][0].shape), 0, 255).astype(np.uint8)
        image_io.write_photo(tmp_path / f"in/{index}.png", image_io.Photo(noisy))
    with threads.limit_threads(4):
        assert cli("restore", tmp_path / "in", tmp_path / "expected").returncode == 0
    with threads.limit_threads(1):
        for shard in ("2/2", "1/2"):
            assert cli("restore", tmp_path / "in", tmp_path / "out", "--shard", shard).returncode == 0
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "expected")
    result = cli("restore", tmp_path / "in", tmp_path / "out", "--denoise", 0)
    assert "replacing 3 photos" in result.stderr
    assert (tmp_path / "out/0.png").read_bytes() != (tmp_path / "expected/0.png").read_bytes()


@pytest.mark.parametrize("shard", ["0/2", "3/2", "2", "1/0", ""])
def test_invalid_shard_is_rejected(cli, tmp_path, input_directory, shard):
    assert "I from 1 to N" in cli("restore", input_directory, tmp_path / "out", "--shard", shard).stderr


def test_shard_of_a_single_photo_is_rejected(cli, tmp_path, input_directory):
    assert "for a directory" in cli("restore", input_directory / "1.jpg", tmp_path / "a.jpg", "--shard", "1/2").stderr


def test_partial_output_of_another_shard_is_kept(tmp_path):
    with write_atomically(tmp_path / "other.jpg") as temporary_path:
        temporary_path.write_text("complete")
        remove_partial_outputs([tmp_path / "own.jpg"])
    assert (tmp_path / "other.jpg").read_text() == "complete"


def test_killed_job_resumes_to_identical_bytes(cli, tmp_path, input_directory):
    for index in range(100):
        shutil.copyfile(input_directory / "1.jpg", input_directory / f"copy{index}.jpg")
    command = [sys.executable, "-m", "phys_mamba_ros", "restore", input_directory, tmp_path / "out"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (tmp_path / "out/copy5.jpg").exists():
            time.sleep(0.002)
        process.kill()
    assert "already up to date" in cli("restore", input_directory, tmp_path / "out").stderr
    assert cli("restore", input_directory, tmp_path / "expected").returncode == 0
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "expected")


def test_symbolic_link_does_not_hide_the_real_directory(tmp_path, input_directory):
    (tmp_path / "external").mkdir()
    (tmp_path / "external/5.jpg").touch()
    for name, target in (("a_latest", "day 2"), ("day 2/loop", ".."), ("linked", "../external")):
        (input_directory / name).symlink_to(target)
    assert list_visible_files(input_directory) == [input_directory / name for name in [*NAMES, "linked/5.jpg"]]


def test_control_characters_in_file_names_are_escaped(cli, tmp_path, input_directory):
    path = input_directory / "海\x1b[2J\nb\x9b\u202e.jpg"
    path.write_text("damaged")
    assert "海\\x1b[2J\\nb\\x9b\\u202e.jpg" in cli("restore", input_directory, tmp_path / "out").stderr
    assert cli("restore", path, tmp_path / "a.jpg").stderr.splitlines()[-1].isprintable()
