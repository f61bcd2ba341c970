"""Device selection. PyTorch is imported only if a GPU driver is present."""

import ctypes
import logging
import os
import sys
from contextlib import suppress
from importlib.util import find_spec

from ..utils.errors import PhysMambaError, format_error

log = logging.getLogger(__name__)


def count_gpus() -> int:
    """Return PyTorch's GPU count. Without a GPU driver, return 0 and do not import PyTorch."""
    if "torch" not in sys.modules and not os.path.exists("/dev/kfd"):  # That is ROCm's driver.
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return 0
    if not find_spec("torch"):
        log.warning("there is a GPU driver, but no PyTorch to use it with; `pip install torch` adds it")
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def get_cuda_error(index: int = 0) -> str | None:
    """Return the error from a test kernel on GPU `index`, or None. `is_available` misses an unsupported GPU."""
    import torch

    try:
        ones = torch.ones(1, 2, 2, 2, device=torch.device("cuda", index))
        (torch.conv2d(ones, ones) + ones @ ones).cpu()  # cuDNN, cuBLAS and one of PyTorch's own kernels.
    except Exception as error:  # A driver can fail in any way.
        return f"{format_error(error):.200}"
    return None


def resolve_device(name: str) -> str:
    """Resolve `name` (auto, cpu, cuda or cuda:N) to `cpu` or `cuda:N`. `auto` is the first GPU if that works.

    Raises:
        PhysMambaError: `name` is invalid, or names a GPU that is absent or cannot run a kernel.
    """
    if name == "cpu" or (name == "auto" and not count_gpus()):
        return "cpu"
    if name == "auto":
        if cuda_error := get_cuda_error():
            log.warning("using the CPU, since CUDA cannot run a kernel: %s", cuda_error)
        return "cpu" if cuda_error else "cuda:0"
    device_type, colon, index_text = str(name).partition(":")
    if device_type != "cuda" or (colon and not index_text.isdecimal()):
        raise PhysMambaError(f"device {name!r} is not one of auto, cpu, cuda, cuda:N")
    index = int(index_text or 0)
    if index >= count_gpus():
        raise PhysMambaError(f"device {name!r}: PyTorch sees {count_gpus()} CUDA devices")
    if cuda_error := get_cuda_error(index):
        raise PhysMambaError(f"device {name!r} cannot run a kernel: {cuda_error}")
    return f"cuda:{index}"


def release_gpu_memory() -> None:
    """Release PyTorch's cached GPU memory, for example after an out-of-memory error."""
    if torch := sys.modules.get("torch"):
        with suppress(RuntimeError):
            torch.cuda.empty_cache()
