"""Bounds far above real use, so that a damaged or hostile input is refused at once."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onetrunk.core.errors import UsageError

# Text packs about 4 to 1, and one byte over and over about 1,000 to 1.
_MOST_PACKED = 500
_ALWAYS_UNPACKED = 4_000_000  # bytes


@dataclass(frozen=True)
class Limits:
    subject: str
    characters: int
    values: int
    depth: int

    @property
    def too_long(self) -> str:
        return f"{self.subject} is longer than the limit of {self.characters:,} characters."

    @property
    def too_deep(self) -> str:
        return f"{self.subject} is nested deeper than the limit of {self.depth} levels."

    def check_counts(self, characters: int, values: int, depth: int) -> None:
        if characters > self.characters:
            raise UsageError(self.too_long)
        if values > self.values:
            raise UsageError(f"{self.subject} has more than the limit of {self.values:,} values.")
        if depth > self.depth:
            raise UsageError(self.too_deep)

    def check_lines(self, origin: str, pieces: Iterable[str]) -> Iterator[str]:
        """Pass lines on, and refuse one that had to be read in pieces."""
        for number, line in enumerate(pieces, 1):
            if len(line) > self.characters and not line.endswith("\n"):
                raise UsageError(f"{origin}, line {number}: {self.too_long}")
            yield line

    def check(self, whole: Any) -> None:
        """Measure a value, depth first so that one which holds itself soon reaches the limit."""
        characters = values = 0
        waiting: list[tuple[Any, int]] = [((whole,), 0)]
        while waiting:
            parts, depth = waiting.pop()
            for part in parts:
                if isinstance(part, str):
                    characters += len(part)
                elif isinstance(part, (list, tuple)):
                    waiting.append((part, depth + 1))
                elif isinstance(part, (dict, Mapping)):
                    waiting.append((part.values(), depth + 1))
            values += len(parts)
            self.check_counts(characters, values, depth)


ROW = Limits("the row", characters=16_000_000, values=2_000_000, depth=64)
CONFIG = Limits("the config", characters=1_000_000, values=50_000, depth=32)


def check_unpacked_size(path: Path, size: int) -> None:
    if size > max(_ALWAYS_UNPACKED, _MOST_PACKED * path.stat().st_size):
        raise UsageError(
            f"{path} unpacks to more than the limit of {_MOST_PACKED} times its size. "
            "If that is right, unpack it first."
        )
