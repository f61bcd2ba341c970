"""`phys-mamba doctor`. The checks are in `installation_checks.py`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from .errors import check_output_file
from .options import ForceOption

_LEVEL_COLUMN_WIDTH = 8


def run_doctor(
    *,
    profile: Annotated[Path | None, Option(help="Also write the nodes' Fast DDS profile here, for a driver.")] = None,
    force: ForceOption = False,
) -> None:
    """Check the device, back ends, ROS and DDS, and give the fix for each problem."""
    from .installation_checks import run_checks, write_dds_profile

    logging.getLogger("phys_mamba_ros").setLevel(logging.WARNING)
    if profile:
        check_output_file(profile, ".xml", force)
        write_dds_profile(profile)
    results = list(run_checks())
    for result in results:
        print(f"{result.level:{_LEVEL_COLUMN_WIDTH}}{result.subject}: {result.message}")
        if result.fix:
            print(f"{'':{_LEVEL_COLUMN_WIDTH}}fix: {result.fix}")
    if any(result.level == "problem" for result in results):
        raise Exit(1)
