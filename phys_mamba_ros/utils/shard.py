"""One of several parts of a job that run in separate processes."""

import re
from dataclasses import dataclass
from typing import TypeVar

from .errors import PhysMambaError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Shard:
    """Part `number` of `count`, numbered from 1."""

    number: int = 1
    count: int = 1

    @classmethod
    def from_string(cls, text: str) -> "Shard":
        """Parse the value of `--shard`, such as 2/8."""
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise PhysMambaError(f"--shard is {text!r}; expected I/N with I from 1 to N, such as 1/8")
        return cls(int(match[1]), int(match[2]))

    def select_items(self, items: list[Item]) -> list[Item]:
        """Return every `count`th item. The shards are disjoint, and together contain all items."""
        return items[self.number - 1 :: self.count]
