"""The progress bar, and a log handler that prints above it."""

import logging
import sys
from typing import TYPE_CHECKING

from .errors import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress


def create_progress_bar() -> "Progress":
    """Return a progress bar on standard error. It is shown only on a terminal, below any printed lines."""
    from rich.console import Console  # Imported here, since a single photo needs no bar.
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=4)


class StderrLogHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because an active progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + escape_control_characters(record.getMessage()), file=sys.stderr)
