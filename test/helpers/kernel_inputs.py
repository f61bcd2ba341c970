"""Random inputs for the kernels, and the comparison of two scans."""

from functools import partial

import torch

CPU = torch.device("cpu")


def make_scan_inputs(batch, length, channels, states):
    randn = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(length))
    channel_shape = (batch, length, channels)
    state_shape = (batch, length, states)
    return (
        randn(channel_shape),
        (2 * randn(channel_shape) - 2).exp(),
        -randn(channels, states).exp(),
        randn(state_shape),
        randn(state_shape),
    )


def run_with_gradients(scan, inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    y = scan(*leaves)
    weights = torch.arange(y.numel()).cos().reshape(y.shape).to(y)
    return [
        tensor.cpu().double()
        for tensor in (y.detach(), *torch.autograd.grad(y, leaves, weights, materialize_grads=True))
    ]


def assert_scans_close(actual, expected, tolerance):
    for name, a, b in zip(("y", "du", "ddelta", "dA", "dB", "dC"), actual, expected, strict=True):
        assert (a - b).norm() <= tolerance * (b.norm() + 1e-2), name


def make_random_frame(height, width, dtype):
    generator = torch.Generator().manual_seed(width)
    return torch.randint(torch.iinfo(dtype).max + 1, (height, width, 3), generator=generator).to(dtype)
