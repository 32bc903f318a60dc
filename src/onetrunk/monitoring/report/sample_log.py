"""A few parts of samples.jsonl. It can be gigabytes, so it is searched, and never read through."""

import json
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any, BinaryIO

Sample = dict[str, Any]

_BYTES_AT_AN_END = 2**20


class SampleLog:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, os.SEEK_END)

    def evaluated(self, step: int, most: int) -> list[Sample]:
        own = takewhile(lambda sample: sample["step"] == step, self._from(self._start_of(step)))
        return list(islice((sample for sample in own if sample.get("split") == "eval"), most))

    def earliest_rollouts(self) -> list[Sample]:
        return self._rollouts(self._start_of(1))

    def latest_rollouts(self, step: int) -> list[Sample]:
        """Those of `step` and of the steps just before it."""
        start = max(self._start_of(step) - _BYTES_AT_AN_END // 2, 0)
        return [sample for sample in self._rollouts(start) if sample["step"] <= step]

    def _rollouts(self, start: int) -> list[Sample]:
        found = []
        for sample in self._from(start):
            if sample.get("split") == "train":
                found.append(sample)
            if self._file.tell() > start + _BYTES_AT_AN_END:
                break
        return found

    def _start_of(self, step: int) -> int:
        """Lines are in the order of their steps."""

        def step_at(offset: int) -> int:
            return next((sample["step"] for sample in self._from(offset)), step)

        return bisect_left(range(self._size), step, key=step_at)

    def _from(self, offset: int) -> Iterator[Sample]:
        """The whole lines that start at this byte or later."""
        self._file.seek(max(offset - 1, 0))
        if offset:
            self._file.readline()
        while line := self._file.readline():
            sample = None
            with suppress(ValueError):
                sample = json.loads(line)
            if isinstance(sample, dict) and isinstance(sample.get("step"), int):
                yield sample
