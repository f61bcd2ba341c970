"""The `phys-mamba` command.

Each subcommand is in the module of its name, and imports its dependencies only when it runs, so that `--help` is fast.
Its docstring is its help text. Options that several subcommands take are declared once, in `options.py`.
"""

import logging
import signal
import sys
from collections.abc import Callable

import typer

from ..utils.errors import PhysMambaError, format_error, is_out_of_memory, is_torch_missing
from ..utils.memory import configure_garbage_collector
from ..utils.processes import select_fork_start_method
from ..utils.progress import StderrLogHandler
from .adapt import run_adapt
from .bench import run_bench
from .calibrate import run_calibrate
from .compile import run_compile
from .cross_water import run_cross_water
from .doctor import run_doctor
from .evaluate import run_evaluate
from .evaluate_detection import run_evaluate_detection
from .export import run_export
from .lock import run_lock
from .options import expand_option_groups
from .restore import run_restore
from .stream import run_stream
from .synthesize import run_synthesize
from .train import run_train
from .train_detector import run_train_detector

_COMMANDS: dict[str, Callable[..., None]] = {
    "restore": run_restore,
    "stream": run_stream,
    "lock": run_lock,
    "calibrate": run_calibrate,
    "adapt": run_adapt,
    "evaluate": run_evaluate,
    "evaluate-detection": run_evaluate_detection,
    "bench": run_bench,
    "export": run_export,
    "doctor": run_doctor,
    "compile": run_compile,
    "train": run_train,
    "train-detector": run_train_detector,
    "cross-water": run_cross_water,
    "synthesize": run_synthesize,
}
_SIGNAL_EXIT_STATUS_BASE = 128

app = typer.Typer(
    help="Restore underwater images, videos and bags with Phys-Mamba.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name, _command in _COMMANDS.items():
    app.command(_name)(expand_option_groups(_command))


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    """Raise SystemExit, so that context managers remove partial outputs."""
    signal.signal(signal.SIGHUP, lambda *_: None)  # A closing terminal sends SIGHUP twice.
    sys.exit(_SIGNAL_EXIT_STATUS_BASE + signal_number)


def _install_signal_handlers() -> None:
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP.
        signal.signal(signal.SIGHUP, _exit_on_signal)


def _configure_logging() -> None:
    for package in ("phys_mamba_ros", "phys_mamba_training"):
        logger = logging.getLogger(package)
        logger.addHandler(StderrLogHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def main() -> None:
    """Run the subcommand in `sys.argv`.

    Raises:
        SystemExit: Always. The status is 0 on success, 1 after a one-line error on stderr, and 2 for a usage error.
    """
    _configure_logging()
    _install_signal_handlers()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    configure_garbage_collector()
    select_fork_start_method()
    try:
        app()
    except Exception as error:
        if isinstance(error, PhysMambaError | OSError) or is_torch_missing(error):
            message = format_error(error)
        elif is_out_of_memory(error):
            message = "out of memory; use smaller images (--size) or, in training, a smaller batch or cache_gb"
        else:
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)
