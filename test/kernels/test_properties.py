"""Seeded random inputs for bags, checkpoints and the kernels. Messages and labels have theirs beside their tests."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.common import REPOSITORY_ROOT
from helpers.kernel_inputs import CPU, assert_scans_close, make_random_frame, make_scan_inputs, run_with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.io.bags import bag_writer
from phys_mamba_ros.io.bags.bag_reader import BagReader
from phys_mamba_ros.io.bags.message_adapters import ImageMessageAdapter
from phys_mamba_ros.io.ros_messages import image_messages
from phys_mamba_ros.kernels import backends, reference
from phys_mamba_ros.model import checkpoint
from phys_mamba_ros.model.config import GATE_NAMES, NetworkConfig
from phys_mamba_ros.model.network import PhysMamba

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=50)
SIDES = st.integers(1, 90)


@pytest.mark.parametrize("name", ["out", "out.mcap", "out.db3", "out.bag"])
@SEEDED
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["/a", "/b/image"]), st.integers(1, 2**60), st.text(max_size=9), SIDES, st.booleans()
        ),
        min_size=1,
        max_size=8,
    )
)
def test_bag_round_trip_preserves_messages(name, entries):
    images = [
        (
            topic,
            time,
            image_messages.ImageFrame(
                image_messages.FrameHeader(time, frame), np.full((3, side, 3), side, np.uint8), mono
            ),
        )
        for topic, time, frame, side, mono in sorted(entries, key=lambda entry: entry[1])
    ]
    written = [(topic, time, image_messages.encode_raw_image(image)) for topic, time, image in images]
    with tempfile.TemporaryDirectory() as directory:
        with bag_writer.create_bag(Path(directory, name)) as sink:
            for topic, time, data in written:
                sink.write_message(
                    bag_writer.create_standard_connection(topic, image_messages.IMAGE_MSGTYPE), time, data
                )
        with BagReader(Path(directory, name)) as bag:
            read = [
                (c.topic, time, bytes(ImageMessageAdapter(c).to_standard(data)))
                for c, time, data, *_ in bag.iter_messages()
            ]
    assert sorted(read) == sorted(written) and [entry[1] for entry in read] == [entry[1] for entry in written]
    assert not bag.read_errors


@SEEDED
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 2)), min_size=1, max_size=3),
    st.lists(st.text(min_size=1), min_size=1, max_size=3, unique=True),
    st.lists(st.sampled_from(GATE_NAMES), unique=True),
    st.fixed_dictionaries(dict.fromkeys(["levels", "physics", "embed", "csfm", "masking"], st.booleans())),
)
def test_checkpoint_round_trip_preserves_any_network(stages, looks, gates, switches):
    widths, blocks = zip(*stages, strict=True)
    network = PhysMamba(NetworkConfig(32, widths, blocks, state=2, looks=tuple(looks), gates=tuple(gates), **switches))
    with tempfile.TemporaryDirectory() as directory:
        checkpoint.save_checkpoint(network, Path(directory, "w"))
        loaded = checkpoint.load_network(Path(directory, "w"))
    assert loaded.config == network.config
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=1e-3, atol=1e-6)


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 500), st.sampled_from(b'0129-."{}[],: ea\0')), min_size=1, max_size=2))
def test_corrupt_checkpoint_header_loads_or_raises_package_error(edits):
    data = bytearray((REPOSITORY_ROOT / "test/stored/format_2.safetensors").read_bytes())
    for index, value in edits:
        data[index] = value
    with tempfile.NamedTemporaryFile() as file, suppress(PhysMambaError):
        Path(file.name).write_bytes(data)
        network = checkpoint.load_network(file.name)
        view = torch.rand(1, 3, network.config.view, network.config.view)
        assert network(view, torch.zeros(1, dtype=torch.long), reference.selective_scan)[0].isfinite().all()


@SEEDED
@given(st.integers(1, 3), SIDES, st.integers(1, 40), st.integers(1, 9))
def test_numba_scan_matches_reference_at_any_shape(batch, length, channels, states):
    inputs = make_scan_inputs(batch, length, channels, states)
    actual = run_with_gradients(
        backends.select_backend(CPU, "numba").selective_scan, [tensor.float() for tensor in inputs]
    )
    assert_scans_close(actual, run_with_gradients(reference.selective_scan, inputs), 1e-3)


@SEEDED
@given(SIDES, SIDES, st.integers(1, 40), st.integers(1, 40), st.sampled_from([torch.uint8, torch.uint16]))
def test_numba_frame_kernels_match_reference_at_any_shape(height, width, rows, columns, dtype):
    frame = make_random_frame(height, width, dtype)
    kernels = backends.select_backend(CPU, "numba")
    correction = 0.3 * torch.randn(16, rows, columns, generator=torch.Generator().manual_seed(rows))
    assert (
        kernels.apply_correction(frame, correction).int() - reference.apply_correction(frame, correction.double()).int()
    ).abs().max() <= 1
    torch.testing.assert_close(kernels.downsample_frame(frame, rows), reference.downsample_frame(frame, rows))
