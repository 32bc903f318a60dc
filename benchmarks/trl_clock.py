"""Timing the steps of one of TRL's trainers."""

import time
from itertools import pairwise

from transformers import TrainerCallback

from benchmarks.job import Step


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self._times: list[float] = []

    def on_step_end(self, *_args: object, **_kwargs: object) -> None:
        self._times.append(time.perf_counter())

    on_train_begin = on_step_end

    def steps(self, updates_each: int = 1) -> list[Step]:
        return [Step(end - start) for start, end in pairwise(self._times[::updates_each])]
