"""Where a step's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from onetrunk.types import Metrics


class Clock:
    """No device is waited for: each phase ends by reading its results on the host."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """The time of a phase inside this one counts for that phase alone."""
        start, counted = time.perf_counter(), sum(self._seconds.values())
        yield
        inner = sum(self._seconds.values()) - counted
        self._seconds[phase] += time.perf_counter() - start - inner

    def taken(self) -> Metrics:
        """The phases since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"seconds/{phase}": value for phase, value in seconds.items()}
