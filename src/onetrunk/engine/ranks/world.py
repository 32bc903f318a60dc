"""This process's place among the others, and the progress that it reports to them."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch.distributed import ProcessGroup

if TYPE_CHECKING:
    from onetrunk.engine.ranks.watchdog import Watchdog

# A process is `away` in rewards, metrics, saving, loading and the user's own code.
Activity = Literal["working", "waiting", "away"]


class Report(NamedTuple):
    beat: int
    passes: int
    meetings: int  # points that every process goes through, in the same order
    activity: Activity
    line: str


class Pulse:
    """Counts this process's progress, from which the watchdog tells a stall from slow work."""

    def __init__(self) -> None:
        self.on_leaving: Callable[[], None] = lambda: None
        self._beats = count()
        self._passes = self._meetings = 0
        self._activity: Activity = "away"
        self._thread = threading.get_ident()

    def count_pass(self) -> None:
        self._passes += 1

    def count_meeting(self) -> None:
        self._meetings += 1

    def working(self) -> AbstractContextManager[None]:
        return self._mark("working")

    def waiting(self) -> AbstractContextManager[None]:
        self.count_meeting()
        return self._mark("waiting")

    def report(self) -> Report:
        frame = sys._current_frames().get(self._thread)
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "its end"
        return Report(next(self._beats), self._passes, self._meetings, self._activity, line)

    @contextmanager
    def _mark(self, activity: Activity) -> Iterator[None]:
        before, self._activity, self._thread = self._activity, activity, threading.get_ident()
        try:
            yield
        finally:
            self._activity = before
            if before == "away":
                self.on_leaving()  # now, since what follows may hold the interpreter's lock


@dataclass
class World:
    rank: int = 0
    count: int = 1
    on_this_machine: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    gpus_in_use: frozenset[int] = frozenset()  # by any process, as the first one numbers them
    # For small messages and long waits. It is on the CPU, so no GPU spins or synchronises for it.
    control: ProcessGroup | None = None
    pulse: Pulse = field(default_factory=Pulse)
    watchdog: "Watchdog | None" = None
    is_in_step: bool = True

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_alone(self) -> bool:
        return self.count == 1


world = World()  # filled in by `join.join`
