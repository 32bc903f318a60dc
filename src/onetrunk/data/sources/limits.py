"""Bounds far above real use, so that a damaged or hostile input is refused at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onetrunk.core.errors import UsageError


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

    def check(self, whole: Any) -> None:
        """Depth first, so that a value which holds itself soon reaches the limit."""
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
