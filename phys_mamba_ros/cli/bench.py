"""`phys-mamba bench`."""

from typing import Annotated

from typer import Option

from ..utils import defaults
from .options import BackendOption, DeviceOption, RestorerOptions, WeightsOption
from .result_output import JsonOptions, print_results

_DEFAULT_SIZES = ["640x480", "1920x1080", "3840x2160"]
_HEADINGS = ["", "median ms", "p99 ms", "x restore"]


def _format_timing_rows(timings: dict[str, dict[str, float]]) -> list[list[str]]:
    restore_ms = timings["restore"]["median_ms"]
    rows = []
    for method, timing in timings.items():
        median_ms = timing["median_ms"]
        rows.append([method, f"{median_ms:.2f}", f"{timing['p99_ms']:.2f}", f"{median_ms / restore_ms:.2f}"])
    return rows


def run_bench(
    *,
    sizes: Annotated[
        list[str] | None, Option("--size", help="A frame size to time, such as 1280x720; repeat it for more.")
    ] = None,
    peers: Annotated[
        list[str] | None, Option("--peer", help="Also time this module:function, which takes and returns an RGB array.")
    ] = None,
    seconds: Annotated[float, Option(min=0, max=600, help="Seconds to spend on each method at each size.")] = 1.0,
    output_options: JsonOptions,
    weights: WeightsOption = None,
    device: DeviceOption = defaults.DEVICE,
    backend: BackendOption = defaults.BACKEND,
) -> None:
    """Time restoration and its stages beside CLAHE and a memory copy."""
    from ..evaluation.benchmark import run_benchmark

    output_options.check_paths()
    restorer = RestorerOptions(weights=weights, device=device, backend=backend).create_restorer()
    results = run_benchmark(restorer, sizes or _DEFAULT_SIZES, peers or [], seconds)
    tables = [(size, _HEADINGS, _format_timing_rows(timings)) for size, timings in results["sizes"].items()]
    print_results(results["hardware"], tables)
    peak_memory = [f"{name} {megabytes:.0f} MB" for name, megabytes in results["peak_memory_mb"].items()]
    print("\npeak memory:", ", ".join(peak_memory))
    output_options.write_json(results)
