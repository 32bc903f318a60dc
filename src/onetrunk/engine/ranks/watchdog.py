"""Threads that end this process when another has failed or stalled.

A process that waits in a collective operation cannot be woken, so they do it with `os._exit`.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

from torch.distributed import DistError, Store

from onetrunk.core.errors import TrainingError, UsageError, harmless
from onetrunk.engine.ranks.world import Pulse, Report

_GRACE_SECONDS = 10  # for the process that failed to say why, before its launcher kills it
_LOOKS_TO_MISS = 3
_POSTING_SECONDS = 3
# Passes release the interpreter's lock, so a process that is silent in one for so long is gone.
_MOST_SILENT_SECONDS = 40


class Failure(NamedTuple):
    """An error of one process, in the form in which the others learn of it."""

    rank: int
    kind: str
    message: str

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Self:
        if isinstance(error, SystemExit):
            return cls(rank, "exit", str(error.code if isinstance(error.code, int) else 1))
        if isinstance(error, KeyboardInterrupt):
            return cls(rank, "interrupt", "")
        if isinstance(error, UsageError | TrainingError):
            return cls(rank, "usage" if isinstance(error, UsageError) else "training", str(error))
        return cls(rank, "crash", f"Process {rank} failed with {type(error).__name__}: {error}")

    @classmethod
    def parse(cls, stored: bytes) -> Self:
        return cls(*json.loads(stored))

    def post(self, store: Store, key: str) -> Self:
        """Stores this failure unless another came first, and returns the first."""
        return self.parse(store.compare_set(key, "", json.dumps(self)))

    def as_error(self) -> BaseException:
        if self.kind == "exit":
            return SystemExit(int(self.message))
        if self.kind == "interrupt":
            return KeyboardInterrupt()
        return (UsageError if self.kind == "usage" else TrainingError)(self.message)


def failure_key(earlier_failures: int = 0) -> str:
    """Names a failure's key in the store. A script may catch one error and meet another."""
    return f"failure/{earlier_failures}"


class Stalls:
    """Finds stalls in reports. It counts only observed time, so a suspended job can go on."""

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

    def diagnose(self, timeout: float) -> str | None:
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


class Watchdog:
    """Exchanges progress and failures through the store. With `prints`, it says why it exits."""

    def __init__(
        self, store: Store, pulse: Pulse, rank: int, count: int, timeout: float, prints: bool
    ) -> None:
        self.is_on = False  # otherwise the others may well have finished
        self.timeout = timeout
        self._store = store
        self._pulse = pulse
        self._rank = rank
        self._prints = prints
        self._keys = [f"report/{other}" for other in range(count)]
        self._failures = 0
        self._news: dict[str, Failure] = {}
        self._closed = threading.Event()
        pulse.on_leaving = lambda: self._publish(store)
        self._publish(store)

    def wait_for_others(self) -> list[int]:
        """Waits for the others to start, and returns those that did not in time."""
        deadline = time.monotonic() + max(self.timeout, 120)  # imports can be slow
        while not self._store.check(self._keys) and time.monotonic() < deadline:
            time.sleep(0.02)
        return [rank for rank, key in enumerate(self._keys) if not self._store.check([key])]

    def start(self) -> None:
        self._reports = self._read(self._store)
        self._stalls = Stalls(self._reports)
        store = self._store.clone()  # type: ignore[attr-defined]
        # Two, because a store on a machine that is out of reach blocks whoever asks it.
        self._listener = threading.Thread(target=self._listen, args=[store], daemon=True)
        self._listener.start()
        threading.Thread(target=self._enforce, daemon=True).start()

    @contextmanager
    def on(self) -> Iterator[None]:
        self.is_on = True
        try:
            yield
        finally:
            self.is_on = False

    def close(self) -> None:
        self._closed.set()
        self._listener.join(_POSTING_SECONDS)

    @property
    def has_failed(self) -> bool:
        return bool(self._failures or self._news)

    def post_failure(self, failure: Failure) -> Failure:
        """Tells the others, and returns the failure that came first."""
        key, self._failures = failure_key(self._failures), self._failures + 1
        with suppress(DistError):
            return failure.post(self._store, key)
        return self._news.get(key, failure)

    def find_lost(self) -> list[int]:
        """Returns the processes that no longer answer, after a connection broke."""
        with self.on():
            time.sleep((_LOOKS_TO_MISS + 2) * self._interval)
            silent = self._stalls.silent_for(_LOOKS_TO_MISS * self._interval)
        return [0] if self._rank in silent else silent  # the store went with the first

    @property
    def _interval(self) -> float:
        return min(self.timeout / 8, 0.5)

    def _publish(self, store: Store) -> None:
        with suppress(DistError):
            store.set(self._keys[self._rank], json.dumps(self._pulse.report()))

    def _read(self, store: Store) -> list[Report]:
        return [Report(*json.loads(stored)) for stored in store.multi_get(self._keys)]

    def _listen(self, store: Store) -> None:
        with suppress(DistError):
            while not self._closed.wait(self._interval / 2):
                self._publish(store)
                self._reports = self._read(store)
                if store.check([key := failure_key(self._failures)]):
                    self._news[key] = Failure.parse(store.get(key))

    def _enforce(self) -> None:
        since_failure = 0.0
        while not self._closed.wait(self._interval):
            if not self.is_on:
                self._stalls = Stalls(self._reports)
            self._stalls.observe(self._reports, self._interval)
            failure = self._news.get(failure_key(self._failures))
            since_failure = since_failure + self._interval if failure else 0
            if failure and since_failure >= _GRACE_SECONDS:
                self._exit(f"Process {self._rank} stops too. {failure.message}")
            if not failure and (stall := self._stalls.diagnose(self.timeout)):
                self._exit_for(stall)

    def _exit_for(self, stall: str) -> None:
        if self._rank in self._stalls.silent_for(_LOOKS_TO_MISS * self._interval):
            self._exit("Process 0, or the launcher on its machine, no longer answers.")
        own, first = Failure(self._rank, "training", stall), list[Failure]()
        posting = threading.Thread(target=lambda: first.append(self.post_failure(own)), daemon=True)
        posting.start()
        posting.join(_POSTING_SECONDS)
        if first and first[0] != own:
            time.sleep(_POSTING_SECONDS)
            os._exit(1)
        self._exit(stall)

    def _exit(self, reason: str) -> None:
        if self._prints:
            print(f"error: {harmless(reason)}", file=sys.stderr, flush=True)
        os._exit(1)
