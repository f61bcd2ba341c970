"""Times the scan of each back end that runs here, at the shapes of the presets' longest sequences."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from phys_mamba_ros import PhysMambaError
from phys_mamba_ros.evaluation.benchmark import time_methods
from phys_mamba_ros.kernels import backends
from phys_mamba_ros.model.config import PRESETS
from phys_mamba_ros.runtime.devices import resolve_device
from phys_mamba_ros.utils.memory import configure_allocator


def run_forward_and_backward(scan: backends.ScanFunction, inputs: list[Tensor]) -> None:
    torch.autograd.grad(scan(*inputs).sum(), inputs)


def main() -> None:
    configure_allocator()
    device = resolve_device("auto")
    scans = {}
    for name in backends.BACKENDS:
        with suppress(PhysMambaError):
            scans[name] = backends.select_backend(device, name).selective_scan
    for preset, batch in [("lite", 1), ("lite", 24), *([("paper", 1)] if device != "cpu" else [])]:
        config = PRESETS[preset]
        stage = next(index for index, blocks in enumerate(config.blocks) if blocks)
        length = (config.view >> stage + 1) ** 2
        channels = config.expansion * config.widths[stage]
        channel_shape = (batch, length, channels)
        state_shape = (batch, length, config.state)
        inputs = [
            torch.rand(shape, device=device)
            for shape in (channel_shape, channel_shape, (channels, config.state), state_shape, state_shape)
        ]
        inputs[2].neg_()
        trainable_inputs = [tensor.clone().requires_grad_() for tensor in inputs]
        methods: dict[str, Callable[[], object]] = {}
        for name, scan in scans.items():
            methods[f"{name}, forward"] = partial(scan, *inputs)
            if (name, preset) != ("plain", "paper"):  # It would keep 60 GB for the backward pass.
                methods[f"{name}, with backward"] = partial(run_forward_and_backward, scan, trainable_inputs)
        print(f"{preset}: batch {batch}, length {length}, {channels} channels, state {config.state}")
        for name, times in time_methods(methods, 1, None if device == "cpu" else torch.cuda.synchronize).items():
            print(f"  {name:26}{times['median_ms']:9.3f} ms")


if __name__ == "__main__":
    main()
