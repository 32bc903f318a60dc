"""What a sweep varies. Each key's distribution turns a quantile, from 0 to 1, into a value."""

import json
import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, Literal

from onetrunk.config.importers.conversion import tidy

Point = list[float]  # a quantile for each key
Values = dict[str, Any]
Search = Literal["grid", "random", "optuna"]

_DIGITS = 6  # of a drawn number, so that it can be typed
_EDGE = 1e-9


@dataclass(frozen=True)
class Choice:
    values: list[Any]
    is_grid: bool = False  # whether every value is tried, in place of one that is drawn

    @property
    def landmarks(self) -> list[float]:
        """The quantiles whose values the config has to accept."""
        return [(index + 0.5) / len(self.values) for index in range(len(self.values))]

    def index(self, quantile: float) -> int:
        return min(int(quantile * len(self.values)), len(self.values) - 1)

    def at(self, quantile: float) -> Any:
        return self.values[self.index(quantile)]


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float
    step: float | None = None
    is_log: bool = False

    @property
    def landmarks(self) -> list[float]:
        # Without a step the ends are never drawn, so (0, 1) suits a key that refuses 0.
        return [0.0, 1.0] if self.step else [0.0013, 0.9987]

    @property
    def multiples(self) -> range:
        assert self.step
        first, last = tidy(self.low / self.step), tidy(self.high / self.step)
        return range(math.ceil(first), math.floor(last) + 1)

    def at(self, quantile: float) -> float:
        if not self.step:
            value = _shorten(self._between(self.low, self.high, quantile))
            return float(min(max(value, self.low), self.high))
        first, last = self.multiples[0], self.multiples[-1]
        # Half a step beyond each end, or the ends would be drawn half as often as the rest.
        count = round(self._between(first - 0.5, last + 0.5, quantile))
        return _multiply(self.step, min(max(count, first), last))

    def _between(self, low: float, high: float, quantile: float) -> float:
        return low * (high / low) ** quantile if self.is_log else low + (high - low) * quantile


@dataclass(frozen=True)
class Normal:
    mean: float
    deviation: float
    step: float | None = None

    @property
    def landmarks(self) -> list[float]:
        return [0.25, 0.75]

    def at(self, quantile: float) -> float:
        inside = min(max(quantile, _EDGE), 1 - _EDGE)
        value = NormalDist(self.mean, self.deviation).inv_cdf(inside)
        return _multiply(self.step, round(value / self.step)) if self.step else _shorten(value)


Distribution = Choice | Uniform | Normal


@dataclass(frozen=True)
class Space:
    file: str
    parameters: dict[str, Distribution]
    search: Search
    draws: int  # each is tried with every combination of the grids
    seed: int = 0
    metric: str | None = None
    is_highest: bool | None = None
    trlx_keys: frozenset[str] = frozenset()  # those parameters that trlX's names stand for
    notes: list[str] = field(default_factory=list)  # what is not done as the file says

    @property
    def grids(self) -> dict[str, Choice]:
        return {k: d for k, d in self.parameters.items() if isinstance(d, Choice) and d.is_grid}

    @property
    def trials(self) -> int:
        return self.draws * math.prod(len(grid.values) for grid in self.grids.values())

    def values_at(self, point: Point) -> Values:
        pairs = zip(self.parameters.items(), point, strict=True)
        return {key: distribution.at(quantile) for (key, distribution), quantile in pairs}


def format_value(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


def format_values(values: Values) -> str:
    return "  ".join(f"{key}={format_value(value)}" for key, value in values.items())


def _shorten(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")


def _multiply(step: float, count: int) -> float:
    return int(step) * count if step == int(step) else tidy(step * count)
