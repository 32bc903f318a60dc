"""What each tracker is given, and what it offers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

PROJECT = "onetrunk"  # of a run that names none


class LoggedStep(NamedTuple):
    number: int
    figures: dict[str, float]


@dataclass(frozen=True)
class Start:
    folder: Path  # the run's, absolute
    settings: Mapping[str, Any]
    step: int  # the last one that the run keeps
    identity: Mapping[str, Any]  # what this tracker noted, if the run has had it before


class Tracker(Protocol):
    identity: dict[str, Any]  # what a resumed run needs to find the same tracker run

    @staticmethod
    def check(config: Any) -> None:
        """Raises what it can before a model loads, and before `--overwrite` removes a run."""

    def send(self, steps: Sequence[LoggedStep]) -> None:
        """Leaves out what it has already, so steps may be offered again."""

    def close(self, failed: bool) -> None: ...
