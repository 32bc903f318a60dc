"""A check, and what comes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "failed", "skipped", "out of time"]


@dataclass
class Findings:
    """A check goes on after a problem, since the figures that follow may explain it."""

    figures: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # onetrunk's own

    def note(self, **figures: Any) -> None:
        self.figures |= figures

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            self.problems.append(problem)

    def at_most(self, name: str, value: float, most: float) -> None:
        self.figures[name] = value
        self.require(value <= most, f"{name} is {value:.3g}, and should be at most {most:.3g}")

    def warned_of(self, words: str) -> bool:
        return any(words in warning for warning in self.warnings)


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Findings], None]
    seconds: float  # a guess, by which it is started only if it can end in time
    obstacle: str | None = None  # what this machine lacks for it

    @property
    def limit(self) -> float:
        """After so many seconds it is taken to hang. The first in a process also pays for setup."""
        return 120 + 3 * self.seconds


@dataclass(frozen=True)
class Lane:
    """Checks that share a process, since starting one takes longer than most of them."""

    checks: list[Check]
    processes: int = 1


@dataclass(frozen=True)
class Result:
    status: Status
    reason: str = ""
    seconds: float = 0
    figures: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def too_late(cls, check: Check, left: float) -> "Result":
        needs = f"it needs about {check.seconds:.0f} s"
        return cls("out of time", f"{needs}, and {max(left, 0):.0f} s were left")
