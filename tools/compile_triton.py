"""Compiles our Triton kernels for a Jetson Orin and an H100. It needs no GPU.

It calls the package's own functions with launches turned off, so each kernel is compiled just as a GPU would get it.
With `--every`, it does so under each Triton that comes with a PyTorch that we allow.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

ARCHITECTURES = (87, 90)
TRITON_VERSIONS = ("3.1", "3.2", "3.3", "3.4", "3.5", "3.6", "3.7", "3.8", "3.9")


class CompileOnlyDriver:
    """A stand-in for Triton's driver. Each architecture is a device, since Triton caches kernels by device."""

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_device(self) -> int:
        return self.architecture

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def compile_kernels(architecture: int) -> None:
    os.environ["TRITON_INTERPRET"] = "0"
    import torch
    import triton

    from phys_mamba_ros.kernels import frame_triton, scan_triton
    from phys_mamba_ros.kernels.correction import COEFFICIENT_COUNT
    from phys_mamba_ros.model.config import PRESETS

    binaries: set[bytes] = set()

    def compile_only(kernel: Any, grid: Any, *arguments: Any, **options: Any) -> None:
        binaries.add(kernel.run(*arguments, grid=grid, warmup=True, **options).asm["cubin"])

    triton.runtime.driver.set_active(CompileOnlyDriver(architecture))
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(compile_only, kernel, grid)

    for dtype in (torch.uint8, torch.uint16):  # As `Restorer.warm_up` does.
        frame = torch.empty(48, 64, 3, dtype=dtype)
        frame_triton.downsample_frame(frame, 64)
        frame_triton.apply_correction(frame, torch.empty(COEFFICIENT_COUNT, 32, 32))
    frame_triton.apply_correction(frame, torch.empty(COEFFICIENT_COUNT, 32, 32), torch.uint8)  # A denoised frame.
    warm_up_count = len(binaries)
    for dtype in (torch.uint8, torch.uint16):
        for height, width, cells in ((1, 1, 1), (721, 1279, 31), (2160, 3840, 32)):
            frame = torch.empty(height * width * 3 + 1, dtype=dtype)[height % 2 :][: height * width * 3]
            frame_triton.downsample_frame(frame.view(height, width, 3), 64)
            frame_triton.apply_correction(frame.view(height, width, 3), torch.empty(COEFFICIENT_COUNT, 32, cells))
    if len(binaries) > warm_up_count:
        sys.exit("a frame made Triton compile after the warm-up")

    # The shapes of the check at start-up, and of each preset; the latter in both precisions.
    shapes = {(35, 3, 2, torch.float32)}
    shapes |= {(64, 64, config.state, dtype) for config in PRESETS.values() for dtype in (torch.float32, torch.float16)}
    for length, channels, states, dtype in shapes:
        channel_input, state_input = (torch.empty(1, length, size, dtype=dtype) for size in (channels, states))
        inputs = channel_input, channel_input, torch.empty(channels, states), state_input, state_input
        scan_triton.forward(*inputs)
        scan_triton.backward(*inputs, channel_input)
    print(f"Triton {triton.__version__}, sm_{architecture}: {len(binaries)} kernels", flush=True)


def compile_with_version(version: str, download_directory: Path) -> bool:
    """Compile with Triton `version` in a subprocess, since the compiler can crash. Return whether it succeeded."""
    target = download_directory / f"triton-{version}"
    if not target.exists():
        install = ["install", "--quiet", "--no-deps", "--target", str(target), f"triton=={version}.*"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    path = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
    status = subprocess.run([sys.executable, __file__], env=os.environ | {"PYTHONPATH": path}).returncode
    if status != 0:
        print(f"Triton {version} failed with status {status}", flush=True)
    return status == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--every", action="store_true", help=f"Triton {TRITON_VERSIONS[0]} to {TRITON_VERSIONS[-1]}, not the one here"
    )
    parser.add_argument("--download-directory", type=Path, help="keep the downloads here")
    options = parser.parse_args()
    if options.every:
        with tempfile.TemporaryDirectory() as temporary_directory:
            results = [
                compile_with_version(version, options.download_directory or Path(temporary_directory))
                for version in TRITON_VERSIONS
            ]
        sys.exit(0 if all(results) else 1)
    for architecture in ARCHITECTURES:
        compile_kernels(architecture)


if __name__ == "__main__":
    main()
