"""Threads that end this process when another has failed or stalled.

A process that waits in a collective operation cannot be woken, so they do it with `os._exit`.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch.distributed import DistError, Store

from onetrunk.engine.ranks.failure import Failure, failure_key
from onetrunk.engine.ranks.pulse import Pulse, Report, Stalls

_GRACE_SECONDS = 10  # for the process that failed to say why, before its launcher kills it
_LOOKS_TO_MISS = 3
_POSTING_SECONDS = 3


class Watch:
    def __init__(
        self, store: Store, pulse: Pulse, rank: int, count: int, timeout: float, speaks: bool
    ) -> None:
        """Unless it `speaks`, the launcher reads the failure from the store and reports it."""
        self.is_on = False  # otherwise the others may well have finished
        self.timeout = timeout
        self._store = store
        self._pulse = pulse
        self._rank = rank
        self._speaks = speaks
        self._keys = [f"report/{other}" for other in range(count)]
        self._failures = 0
        self._news: dict[str, Failure] = {}
        self._closed = threading.Event()
        pulse.on_leaving = lambda: self._publish(store)
        self._publish(store)

    def absent(self) -> list[int]:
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
        threading.Thread(target=self._judge, daemon=True).start()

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

    def first_of(self, failure: Failure) -> Failure:
        """Tells the others, and returns the failure that came first."""
        key, self._failures = failure_key(self._failures), self._failures + 1
        with suppress(DistError):
            return failure.post(self._store, key)
        return self._news.get(key, failure)

    def lost(self) -> list[int]:
        """After a connection broke: the processes that no longer answer."""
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
                    self._news[key] = Failure.parsed(store.get(key))

    def _judge(self) -> None:
        since_failure = 0.0
        while not self._closed.wait(self._interval):
            if not self.is_on:
                self._stalls = Stalls(self._reports)
            self._stalls.observe(self._reports, self._interval)
            failure = self._news.get(failure_key(self._failures))
            since_failure = since_failure + self._interval if failure else 0
            if failure and since_failure >= _GRACE_SECONDS:
                self._exit(f"Process {self._rank} stops too. {failure.message}")
            if not failure and (stall := self._stalls.found(self.timeout)):
                self._exit_for(stall)

    def _exit_for(self, stall: str) -> None:
        if self._rank in self._stalls.silent_for(_LOOKS_TO_MISS * self._interval):
            self._exit("Process 0, or the launcher on its machine, no longer answers.")
        own, first = Failure(self._rank, "training", stall), list[Failure]()
        posting = threading.Thread(target=lambda: first.append(self.first_of(own)), daemon=True)
        posting.start()
        posting.join(_POSTING_SECONDS)
        if first and first[0] != own:
            time.sleep(_POSTING_SECONDS)
            os._exit(1)
        self._exit(stall)

    def _exit(self, reason: str) -> None:
        if self._speaks:
            print(f"error: {reason}", file=sys.stderr, flush=True)
        os._exit(1)
