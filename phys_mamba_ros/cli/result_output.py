"""Options, console output and output files of the commands that measure."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..utils.errors import PhysMambaError
from ..utils.files import check_overwrite, write_atomically
from .options import ForceOption

if TYPE_CHECKING:
    from ..evaluation.results import ResultTable

ImageListOption = Annotated[Path | None, Option("--list", help="Score only the images that this file names.")]
CompareOption = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]DIRECTORY", help="Also score another method, whose outputs are in this directory."),
]
BaselinesOption = Annotated[bool, Option(help="Score grey world, CLAHE and balanced CLAHE too.")]

# Patterns that identify the results of an earlier run in a file's first _HEADER_BYTES.
_JSON_SIGNATURE = rb'\A{\r?\n "(protocol|hardware)"'
_REPORT_SIGNATURE = b"<title>Phys-Mamba: "
_HEADER_BYTES = 1000
_NON_HTML_SUFFIXES = (".pdf", ".docx", ".xlsx", ".csv", ".json")


@dataclass(frozen=True)
class JsonOptions:
    """Options of a command that can write its results as JSON."""

    json_path: Annotated[Path | None, Option("--json", help="Also write the results to this JSON file.")] = None
    force: ForceOption = False

    def check_paths(self, input_paths: Iterable[Path | None] = ()) -> None:
        """Apply the overwrite rule to the output files. Call this before the work starts."""
        if self.json_path:
            _check_result_path(self.json_path, (".json",), _JSON_SIGNATURE, input_paths, self.force)

    def write_json(self, results: dict[str, Any]) -> None:
        if self.json_path:
            write_text_file(self.json_path, json.dumps(results, indent=1))


@dataclass(frozen=True)
class ReportOptions(JsonOptions):
    """Options of a command that can write an HTML report too."""

    report: Annotated[Path | None, Option(help="Also write a report to this HTML file.")] = None

    def check_paths(self, input_paths: Iterable[Path | None] = ()) -> None:
        input_paths = list(input_paths)
        if self.report:
            if self.json_path and self.json_path.resolve() == self.report.resolve():
                raise PhysMambaError(f"{self.report}: --json and --report need a file each")
            if self.report.suffix.lower() in _NON_HTML_SUFFIXES:
                raise PhysMambaError(
                    f"{self.report}: the report is a web page, so end its name in .html; --json writes the numbers"
                )
            _check_result_path(self.report, (".html", ".htm"), _REPORT_SIGNATURE, input_paths, self.force)
        super().check_paths(input_paths)

    def write_report(self, render_report: Callable[[], str]) -> None:
        """Write the HTML that `render_report` returns. It is not called without --report."""
        if self.report:
            write_text_file(self.report, render_report())


def _check_result_path(
    path: Path, suffixes: tuple[str, ...], signature: bytes, input_paths: Iterable[Path | None], force: bool
) -> None:
    """Refuse an existing `path` unless `force` is set.

    Even `force` does not replace a possible input: a file in or below `input_paths`, or one whose extension is not in
    `suffixes`. A file that matches `signature` holds earlier results, and is never an input.
    """
    if path.is_dir():
        raise PhysMambaError(f"{path} is a directory; expected the name of a {suffixes[0]} file")
    if path.is_file() and not _has_signature(path, signature):
        resolved_inputs = {input_path.resolve() for input_path in input_paths if input_path}
        is_input = not resolved_inputs.isdisjoint([path.resolve(), *path.resolve().parents])
        if is_input or path.suffix.lower() not in suffixes:
            cause = "is part of the input" if is_input else f"is not a {suffixes[0]} file"
            raise PhysMambaError(f"{path} {cause} and holds something other than results; choose another name")
    check_overwrite(path, force)


def _has_signature(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return bool(re.search(signature, file.read(_HEADER_BYTES)))


def write_text_file(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", "backslashreplace")


def print_table(title: str, headings: list[str], rows: list[list[str]]) -> None:
    """Print a title, then rows under their headings in aligned columns."""
    label_width, *value_widths = (max(map(len, column)) for column in zip(headings, *rows, strict=True))
    print(f"\n{title}")
    for label, *values in (headings, *rows):
        cells = [value.rjust(width) for value, width in zip(values, value_widths, strict=True)]
        print(label.ljust(label_width), *cells, sep="  ")


def print_results(protocol: dict[str, Any], tables: "list[ResultTable]") -> None:
    """Print the settings of a run on one line, then its tables."""
    print(", ".join(f"{name}: {value}" for name, value in protocol.items()))
    for table in tables:
        print_table(*table)
