"""A time interval within a recording."""

import math
import re
from dataclasses import dataclass

from .errors import PhysMambaError


@dataclass(frozen=True)
class TimeRange:
    """Seconds from the start of a recording, up to but not including `end`."""

    start: float = 0.0
    end: float = math.inf

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end:
            raise PhysMambaError(f"--end must come after --start, and {self.end:g} s is not after {self.start:g} s")

    @classmethod
    def from_strings(cls, start: str | None, end: str | None) -> "TimeRange":
        """Parse `--start` and `--end`, each in the form [[HH:]MM:]SS: 90.5, 1:30.5 or 0:01:30.5."""
        start_s = _parse_seconds("--start", start) if start else 0
        end_s = _parse_seconds("--end", end) if end else math.inf
        return cls(start_s, end_s)

    def __str__(self) -> str:
        return f"from {self.start:g} s " + ("on" if self.end == math.inf else f"to {self.end:g} s")


FULL_TIME_RANGE = TimeRange()


def _parse_seconds(option: str, text: str) -> float:
    if not re.fullmatch(r"(\d{1,4}:){0,2}(\d{1,9}\.?\d*|\.\d+)", text):
        raise PhysMambaError(f"{option} must be a time into the recording, such as 90 or 1:30, not {text!r}")
    return sum(float(part) * 60**index for index, part in enumerate(reversed(text.split(":"))))
