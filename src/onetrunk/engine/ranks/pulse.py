"""What a process tells the others of its progress, and when that amounts to a stall."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Literal, NamedTuple

# A process is `away` in rewards, metrics, saving, loading and the user's own code.
Activity = Literal["working", "waiting", "away"]

# Passes release the interpreter's lock, so a process that is silent in one for so long is gone.
_MOST_SILENT_SECONDS = 40


class Report(NamedTuple):
    beat: int
    passes: int
    meetings: int  # points that every process goes through, in the same order
    activity: Activity
    line: str


class Pulse:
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
        return self._doing("working")

    def waiting(self) -> AbstractContextManager[None]:
        self.count_meeting()
        return self._doing("waiting")

    def report(self) -> Report:
        frame = sys._current_frames().get(self._thread)
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "its end"
        return Report(next(self._beats), self._passes, self._meetings, self._activity, line)

    @contextmanager
    def _doing(self, activity: Activity) -> Iterator[None]:
        before, self._activity, self._thread = self._activity, activity, threading.get_ident()
        try:
            yield
        finally:
            self._activity = before
            if before == "away":
                self.on_leaving()  # now, since what follows may hold the interpreter's lock


class Stalls:
    """It adds up the time that it is told of, so a job that was suspended as a whole goes on."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self._reports = reports
        self._silent = [0.0] * len(reports)
        self._still = 0.0

    def observe(self, reports: Sequence[Report], seconds: float) -> None:
        pairs = list(zip(self._reports, reports, strict=True))
        self._silent = [
            silent + seconds if then.beat == now.beat else 0
            for silent, (then, now) in zip(self._silent, pairs, strict=True)
        ]
        moves = any(
            (then.passes, then.meetings) != (now.passes, now.meetings) or now.activity == "away"
            for then, now in pairs
        )
        self._still = 0 if moves else self._still + seconds
        self._reports = reports

    def silent_for(self, seconds: float) -> list[int]:
        return [rank for rank, silent in enumerate(self._silent) if silent >= seconds]

    def found(self, timeout: float) -> str | None:
        for rank, (report, silent) in enumerate(zip(self._reports, self._silent, strict=True)):
            is_away = report.activity == "away"
            if silent >= (timeout if is_away else min(timeout, _MOST_SILENT_SECONDS)):
                return (
                    f"Process {rank} has not answered for {silent:.0f} seconds. It was stopped or "
                    f"killed, or its machine is out of reach. It was last at {report.line}."
                )
        if self._still < timeout or self.silent_for(timeout / 2):
            return None
        behind = min(report.meetings for report in self._reports)
        places = [
            f"Process {rank} has stalled at {report.line}."
            for rank, report in enumerate(self._reports)
            if report.meetings == behind
        ]
        return (
            f"{' '.join(places)} Nothing has moved for {self._still:.0f} seconds. If one pass of "
            "the model can take so long, raise distributed.timeout."
        )
