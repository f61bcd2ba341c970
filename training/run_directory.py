"""Checks that a run's output directory is empty or holds that run."""

import logging
import re
from pathlib import Path

from phys_mamba_ros.utils.errors import PhysMambaError

log = logging.getLogger(__name__)


def validate_run_directory(record_path: Path, record_pattern: bytes) -> None:
    """Refuse the directory of `record_path` unless it is empty, or that file matches `record_pattern`."""
    directory = record_path.parent
    holds_run = record_path.is_file() and re.search(record_pattern, record_path.read_bytes())
    if not holds_run and (directory.is_file() or any(directory.glob("[!.]*"))):
        raise PhysMambaError(f"{directory} is in use and holds no run of this kind; choose another --output")


def warn_run_finished(directory: Path) -> None:
    """Warn that the run in `directory` has nothing left to train."""
    log.warning("%s: this run has finished, so nothing is trained; for new data, choose another --output", directory)
