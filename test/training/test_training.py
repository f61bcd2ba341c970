import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
import torch
from helpers.common import compute_mean_abs_error
from safetensors.torch import load_file

from phys_mamba_ros import PhysMambaError, Restorer
from phys_mamba_ros.datasets import pairs
from phys_mamba_ros.io.image import image_io
from phys_mamba_ros.kernels import reference
from phys_mamba_ros.model.physics import WaterParameters
from phys_mamba_training.data import paired_dataset, replay_buffer, samples
from phys_mamba_training.recipes import schema
from phys_mamba_training.restoration import losses
from phys_mamba_training.restoration.muon import compute_orthogonal_update

TINY_MODEL = (
    "model={view: 32, widths: [8, 16], blocks: [1, 1], state: 2, embedding: 8, physics_view: 16, decoder_groups: 1}"
)


def write_random_images(directories, names, seed=0):
    rng = np.random.default_rng(seed)
    for name in names:
        image = cv2.resize(rng.integers(0, 256, (8, 8, 3), np.uint8), (32, 32))
        for side in directories:
            image_io.write_photo(side / name, image_io.Photo(image))


def test_correct_sample_pixels_matches_apply_correction(underwater_frame):
    sample = samples.make_sample(underwater_frame, underwater_frame, 0, 64, 5, 4, np.random.default_rng(0))
    correction = 0.1 * torch.randn(1, 16, 32, 32)
    actual = samples.correct_sample_pixels(correction, torch.utils.data.default_collate([sample]))[0].clamp(0, 1) * 255
    expected = reference.apply_correction(torch.from_numpy(underwater_frame), correction[0])[
        (sample.rows * 180).long()
    ][:, (sample.columns * 320).long()]
    assert (actual.permute(1, 2, 0) - expected).abs().max() < 0.51


def test_physical_loss_is_zero_for_the_true_water(underwater_frame):
    batch = torch.utils.data.default_collate(
        [samples.make_sample(underwater_frame, underwater_frame, 0, 64, 2, 4, np.random.default_rng(0))]
    )
    water = WaterParameters(torch.full((1, 3, 4, 4), 0.25), torch.full((1, 3, 1, 1), 0.4))
    assert losses.compute_physical_loss((batch.pixels - 0.3) / 0.25, water, batch) < 1e-6
    assert losses.compute_physical_loss(batch.pixels, water, batch) > 0.01


def test_orthogonal_update_has_singular_values_near_one():
    values = torch.linalg.svdvals(compute_orthogonal_update(torch.randn(40, 8) * torch.logspace(0, 1.5, 8)))
    assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize(
    ("inputs", "references", "counts"),
    [
        ("LSUI/input", "LSUI/GT", [24, 3, 3]),
        ("raw-890/raw-890", "reference-890", [24, 3, 3]),
        ("EUVP/Paired/underwater_dark/trainA", "EUVP/Paired/underwater_dark/trainB", [21, 3, 6]),
    ],
)
def test_public_dataset_layouts_split_in_paper_ratios(tmp_path, inputs, references, counts):
    write_random_images([tmp_path / inputs, tmp_path / references], [f"{i}.png" for i in range(30)])
    write_random_images([tmp_path / "EUVP/Unpaired/trainA", tmp_path / "EUVP/Unpaired/trainB"], ["0.png"])

    def get_splits(seed):
        return [
            item.split
            for item in paired_dataset.load_training_pairs(schema.load_recipe("paper", [f"seed={seed}"], [tmp_path]))
        ]

    assert [get_splits(0).count(name) for name in ("train", "val", "test")] == counts
    assert get_splits(0) == get_splits(0) != get_splits(1)


def test_near_duplicates_share_split_across_datasets(tmp_path):
    write_random_images([tmp_path / "a/input", tmp_path / "a/GT"], [f"{i}.png" for i in range(30)])
    for path in (tmp_path / "a").rglob("*.png"):
        copy = cv2.resize(image_io.read_rgb(path) * [0.5, 0.9, 0.8], (48, 40)).astype(np.uint8)
        image_io.write_photo(tmp_path / "b" / path.parent.name / f"{path.stem}.jpg", image_io.Photo(copy))
    splits = [
        item.split
        for item in paired_dataset.load_training_pairs(
            schema.load_recipe("paper", [], [tmp_path / "a", tmp_path / "b"])
        )
    ]
    assert splits[:30] == splits[30:] and set(splits) == {"train", "val", "test"}


def test_test_directory_is_excluded_from_training(tmp_path):
    write_random_images([tmp_path / "Paired/x/trainA", tmp_path / "Paired/x/trainB"], [f"{i}.png" for i in range(10)])
    write_random_images([tmp_path / "test_samples/Inp", tmp_path / "test_samples/GTr"], ["t.png"])
    splits = {
        item.pair.name: item.split
        for item in paired_dataset.load_training_pairs(schema.load_recipe("paper", [], [tmp_path]))
    }
    assert splits["test_samples/t.png"] == splits["Paired/x/0.png"] == "test"


def test_existing_test_split_is_unchanged(tmp_path):
    write_random_images(
        [tmp_path / "input", tmp_path / "GT"], [f"{split}/{i}.png" for split in ("train", "test") for i in range(20)]
    )
    items = paired_dataset.load_training_pairs(schema.load_recipe("paper", [], [tmp_path]))
    assert all((item.split == "test") == item.pair.name.startswith("test/") for item in items)


def test_pairs_with_same_reference_share_split(tmp_path):
    write_random_images([tmp_path / "input"], [f"{i}.png" for i in range(60)])
    for first in (0, 30):
        write_random_images([tmp_path / "GT"], [f"{first + i}.png" for i in range(30)], seed=1)
    splits = [item.split for item in paired_dataset.load_training_pairs(schema.load_recipe("paper", [], [tmp_path]))]
    assert splits[:30] == splits[30:]


@pytest.mark.parametrize("stride", [1, 4])
def test_single_sequence_is_split_in_order(tmp_path, stride):
    seabed = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 60, 3), np.uint8), (640, 64))
    for index in range(100):
        for side in ("input", "GT"):
            image_io.write_photo(tmp_path / side / f"{index}.png", image_io.Photo(seabed[:, stride * index :][:, :96]))
    splits = [item.split for item in paired_dataset.load_training_pairs(schema.load_recipe("paper", [], [tmp_path]))]
    assert [name for name, _ in itertools.groupby(splits)] == ["train", "val", "test"] and splits.count("train") == 80


@pytest.mark.parametrize(("shots", "tested"), [(2, 0), (3, 0), (5, 0), (1, 20)])
def test_few_sequences_fill_every_split(tmp_path, shots, tested):
    for index in range(100):
        texture = np.random.default_rng(index * shots // 100).integers(0, 256, (6, 60, 3), np.uint8)
        frame = cv2.resize(texture, (640, 64))[:, 4 * index :][:, :96]
        for side in ("input", "GT"):
            image_io.write_photo(
                tmp_path / side / ("test" if index < tested else "train") / f"{index}.png", image_io.Photo(frame)
            )
    splits = [item.split for item in paired_dataset.load_training_pairs(schema.load_recipe("paper", [], [tmp_path]))]
    assert splits.count("train") >= 65 and splits.count("val") >= 5 and splits.count("test") >= 5


def test_load_recipe_applies_overrides():
    assert schema.load_recipe("finetune", ["epochs=20"], ["x"]).steps is None
    assert schema.load_recipe("finetune", ["epochs=20", "steps=5"], ["x"]).steps == 5
    assert schema.load_recipe("lite", ["augment.crop=0"], ["x"]).get_small_augmentation().crop == 0
    assert schema.load_recipe("lite", [], ["x"]).build_network_config().looks == ("natural",)


def test_bad_files_are_named_before_training(cli, tmp_path, pair_directory):
    directory = shutil.copytree(pair_directory, tmp_path / "pairs")
    (directory / "reference/1.png").unlink()
    (directory / "input/2.png").write_text("x")
    write_random_images([directory / "input"], ["3.png"])
    done = cli("train", "finetune", "--data", directory, "--output", tmp_path / "run")
    assert done.returncode == 1 and not (tmp_path / "run").exists()
    for cause in ("1.png: has no partner", "2.png: not a readable", "3.png: is 32x32 but"):
        assert cause in done.stderr
    assert (
        len(paired_dataset.load_training_pairs(schema.load_recipe("finetune", ["skip_bad_files=true"], [directory])))
        == 17
    )


def test_paper_recipe_matches_published_settings():
    paper = schema.load_recipe("paper", [], ["x"])
    assert (paper.optimizer, paper.schedule, paper.batch, paper.epochs, paper.patience) == (
        "adamw",
        "cosine",
        16,
        200,
        10,
    )
    assert [name for name, weight in paper.loss if weight] == ["charbonnier", "lpips", "physical"]
    assert schema.load_recipe("paper", ["ablation=no_lpips"], ["x"]).loss.lpips == 0
    assert schema.load_recipe("paper", ["ablation=b_only"], ["x"]).build_network_config().gates == ("B",)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_recipe_accepts_windows_encodings(tmp_path, encoding):
    (tmp_path / "r.yaml").write_bytes(
        "data:\r\n- path: dive é \r\nlearning_rate: 1e-3\r\npatience: '5'\r\n".encode(encoding)
    )
    loaded = schema.load_recipe(str(tmp_path / "r.yaml"), ["loss.physical=.5", "data.0.reference=a #1: b"])
    assert (str(loaded.data[0].path), str(loaded.data[0].reference)) == ("dive é", "a #1: b")
    assert (loaded.learning_rate, loaded.patience, loaded.loss.physical) == (0.001, 5, 0.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch: 3", "epoch: no such field"),
        ("batch: 0", "batch: Input should be greater than 0"),
        ("learning_rate: 0,001", "learning_rate: .* not '0,001'"),
        ("batch: 1\nbatch: 2", 'line 3: found duplicate key "batch"'),
        ("loss:\n\tlpips: 1", "line 3"),
        ("ablation: x", "ablation must be one of"),
        ("model: {view: 50}", "view must be a multiple of 16"),
        ("model: {wide: 1}", "no field 'wide'"),
        ("tiles: 4\nloss: {lpips: 1}", "one whole window"),
        ("format: 5", "format"),
        ("batch: 6\nreuse: 4", r"batch is 6; expected a multiple of reuse \(4\)"),
        ("batch: 8\nreuse: 4\ntwins: {share: 0.25}", "reuse is 0.5; expected a whole number"),
    ],
)
def test_load_recipe_error_names_cause(tmp_path, text, cause):
    (tmp_path / "r.yaml").write_text(f"data: [{{path: x}}]\n{text}\n")
    with pytest.raises(PhysMambaError, match=cause):
        schema.load_recipe(str(tmp_path / "r.yaml"), [])


def build_train_arguments(pair_directory, output, *overrides):
    settings = [
        "data=[{}]",
        f"data.0.path={pair_directory}",
        TINY_MODEL,
        "batch=4",
        "warmup=0",
        "tiles=4",
        "accelerator=cpu",
    ]
    return ["train", "lite", *settings, *overrides, "--output", str(output)]


def start_command(arguments):
    command = [sys.executable, "-m", "phys_mamba_ros", *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_killed_run_resumes_to_same_weights(tmp_path, pair_directory):
    settings = "steps=90", "validate_every=30", "checkpoint_every=7", "learning_rate=0.01"
    uninterrupted, interrupted = (
        start_command(build_train_arguments(pair_directory, tmp_path / name, *settings)) for name in ("whole", "broken")
    )
    while interrupted.poll() is None and not (tmp_path / "broken/samples.png").exists():
        time.sleep(0.01)
    time.sleep(0.2)
    interrupted.send_signal(signal.SIGKILL)
    assert interrupted.wait() == -signal.SIGKILL, interrupted.stdout.read()
    resumed = start_command(build_train_arguments(pair_directory, tmp_path / "broken", *settings)).communicate()[0]
    uninterrupted_output = uninterrupted.communicate()[0]
    assert "resuming from step" in resumed and resumed.split()[-2:] == uninterrupted_output.split()[-2:]
    first, second = (torch.load(tmp_path / name / "resume.ckpt", weights_only=True) for name in ("whole", "broken"))
    assert first["global_step"] == second["global_step"] == 90
    torch.testing.assert_close(first["state_dict"], second["state_dict"], atol=0, rtol=0)

    raw, reference = pairs.read_pair(pairs.find_pairs(pair_directory)[0][0])
    restored = Restorer(tmp_path / "whole/best.safetensors", denoise=0).restore(raw)  # As training validates.
    assert compute_mean_abs_error(restored, reference) < compute_mean_abs_error(raw, reference) / 2
    assert list((tmp_path / "whole/curves").glob("events.*")) and (tmp_path / "whole/splits/0_test.txt").read_text()


def test_replay_buffer_samples_intact_batches_and_evicts_oldest(monkeypatch):
    monkeypatch.setattr(replay_buffer, "_CAPACITY", 4)
    buffer = replay_buffer.ReplayBuffer(reuse=100)
    torch.manual_seed(0)
    for step in range(6):
        values = torch.tensor([step, step + 100])
        sampled, absent, negated = buffer.sample_batch((values, None, -values))
        assert absent is None and len(sampled) == 200 and torch.equal(negated, -sampled)
        assert torch.equal(sampled[1::2], sampled[::2] + 100)
        assert set(sampled[::2].tolist()) == set(range(max(0, step - 3), step + 1))


def test_minutes_stops_run_and_resume_keeps_best_score(cli, tmp_path, pair_directory):
    arguments = build_train_arguments(pair_directory, tmp_path, "steps=3", "reuse=2", "twins.share=0.5")
    assert "stopping at step 1 after" in cli(*arguments, "minutes=1e-9").stderr
    stored = torch.load(tmp_path / "resume.ckpt", weights_only=True)
    state = stored["callbacks"]["_Keeper"]  # The key in every stored run, whatever the callback's class name.
    assert stored["global_step"] == 1 and not state["finished"]
    state["best"] = 99.0
    torch.save(stored, tmp_path / "resume.ckpt")
    best_weights = (tmp_path / "best.safetensors").read_bytes()

    resumed = cli(*arguments)
    assert "resuming from step 1" in resumed.stderr and "step 3: validation" in resumed.stderr
    assert "99.0" in resumed.stdout and (tmp_path / "best.safetensors").read_bytes() == best_weights


def test_two_devices_match_one_with_double_batch(cli, tmp_path, pair_directory):
    settings = "steps=4", "optimizer=adamw", "learning_rate=0.01", "twins.share=0"  # Pairs differ by device.
    two = start_command(build_train_arguments(pair_directory, tmp_path / "two", *settings, "devices=2"))
    assert cli(*build_train_arguments(pair_directory, tmp_path / "one", *settings, "batch=8")).returncode == 0
    output = two.communicate(timeout=300)[0]
    assert two.returncode == 0, output
    first, second = (load_file(tmp_path / name / "best.safetensors") for name in ("one", "two"))
    assert first["global_head.weight"].abs().max() > 0.005
    torch.testing.assert_close(first["global_head.weight"], second["global_head.weight"], atol=2e-4, rtol=0)


def test_early_stopping_and_run_directory_checks(cli, tmp_path, pair_directory):
    run = build_train_arguments(
        pair_directory, tmp_path / "run", "steps=50", "validate_every=1", "patience=2", "learning_rate=1e-12"
    )
    assert cli(*run).stderr.count("validation psnr") == 3
    again = cli(*run).stderr
    assert "validation psnr" not in again and "this run has finished" in again
    assert "a run with a different seed" in cli(*run, "seed=1").stderr
    assert "holds no run of this kind" in cli(*run, "--output", pair_directory).stderr


def test_user_recipe_file_is_not_overwritten(cli, tmp_path, pair_directory):
    (tmp_path / "recipe.yaml").write_text("format: 2  # Mine.\n")
    assert "is in use" in cli(*build_train_arguments(pair_directory, tmp_path, "steps=1")).stderr
    assert (tmp_path / "recipe.yaml").read_text() == "format: 2  # Mine.\n"


def test_fine_tuning_improves_on_the_shipped_weights(cli, tmp_path, pair_directory):
    done = cli(
        "train", "finetune", "--data", pair_directory, "--output", tmp_path / "run", "steps=12", "warmup=0", "batch=4"
    )
    before, after = (
        float(line.split()[4].rstrip(",")) for line in done.stderr.splitlines() if "validation psnr" in line
    )
    assert after > before + 1 and Restorer(tmp_path / "run/best.safetensors").looks == ("clear",)


def test_the_paper_recipe_runs_in_mixed_precision_with_lpips(cli, tmp_path, pair_directory):
    settings = TINY_MODEL, "tile=32", "batch=1", "steps=2", "precision=bf16-mixed"
    done = cli("train", "paper", "--data", pair_directory, "--output", tmp_path / "run", *settings)
    if "LPIPS needs" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0 and load_file(tmp_path / "run/best.safetensors")["global_head.weight"].any()


def test_out_of_memory_gives_error_message(cli, tmp_path, pair_directory):
    done = cli(*build_train_arguments(pair_directory, tmp_path / "run", "model.embedding=10000000000000000"))
    assert done.returncode == 1 and "error: out of memory" in done.stderr
