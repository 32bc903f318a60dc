"""Trends in a run's figures, told apart from the noise of single steps."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

_ENTROPY_STEPS = 3  # that are averaged
_COLLAPSED_SHARE = 1 / 4  # of the highest entropy so far
_COLLAPSED_NATS = 0.5  # a token. Above it, samples still differ widely, however far it has fallen.

# In steps. Short blocks find a sharp rise, and long ones a slow one.
_BLOCKS = tuple(3 * 2**power for power in range(9))
_LEAST_RISE = math.log(1.2)  # from one block to the next
_LEAST_PACE = 0.8  # of the last rise, as a share of the first: below it, the curve levels off
_STANDARD_ERRORS = 1.5  # of each rise
_NOISE_STEPS = 30  # the fewest from which noise is judged, where there are so many
# Of the absolute second differences of independent noise, the median is this many deviations.
_SECOND_DIFFERENCE = 0.6745 * math.sqrt(6)
_MEDIAN_ERROR = math.sqrt(math.pi / 2)  # as a multiple of a mean's


class Change(NamedTuple):
    start: float
    end: float
    steps: int


class Collapse:
    """Follows entropy, to tell when it is both low and far below what it has been."""

    def __init__(self) -> None:
        self._recent: list[float] = []
        self._highest = 0.0
        self._steps = 0  # since then

    def watch(self, entropy: float) -> Change | None:
        self._recent = [*self._recent, entropy][-_ENTROPY_STEPS:]
        level, self._steps = fmean(self._recent), self._steps + 1
        if level > self._highest:
            self._highest, self._steps = level, 0
        has_collapsed = level < min(_COLLAPSED_SHARE * self._highest, _COLLAPSED_NATS)
        return Change(self._highest, level, self._steps) if has_collapsed else None


class Runaway:
    """Follows a positive figure, to tell when it goes on rising above its limit.

    That takes three rises in a row between four blocks of steps. A plateau has none, a jump has at
    most two, and on the way to a plateau they shrink.
    """

    def __init__(self) -> None:
        self._logs: list[float] = []
        self._is_high: list[bool] = []

    def watch(self, value: float, limit: float) -> Change | None:
        if not 0 < value < math.inf:
            return None
        self._logs.append(math.log(value))
        self._is_high.append(value > limit)
        steps = len(self._logs)
        due = (size for size in _BLOCKS if 4 * size <= steps and steps % (size // 3) == 0)
        return next(filter(None, map(self._find_rise, due)), None)

    def _find_rise(self, block: int) -> Change | None:
        span = 4 * block
        if sum(self._is_high[-span:][:block]) <= block / 2:
            return None
        logs = self._logs[-span:]
        levels = [median(logs[start : start + block]) for start in range(0, span, block)]
        noise = _measure_noise(self._logs[-max(span, _NOISE_STEPS) :])
        least = max(_LEAST_RISE, _STANDARD_ERRORS * _MEDIAN_ERROR * noise * math.sqrt(2 / block))
        is_rising = all(later - earlier > least for earlier, later in pairwise(levels))
        first, second, third, last = map(math.exp, levels)
        keeps_pace = last - third >= _LEAST_PACE * (second - first)
        return Change(first, last, span) if is_rising and keeps_pace else None


def is_steep(values: Sequence[float]) -> bool:
    """Tell whether a positive figure gains in each step what a runaway does in a block."""
    return all(math.log(later / earlier) > _LEAST_RISE for earlier, later in pairwise(values))


def _measure_noise(values: Sequence[float]) -> float:
    """Estimate the standard deviation around a smooth trend."""
    changes = [later - earlier for earlier, later in pairwise(values)]
    return median(abs(later - earlier) for earlier, later in pairwise(changes)) / _SECOND_DIFFERENCE
