"""What a metric reads and what it returns."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

Statistics = Annotated[np.ndarray, "rows K"]
Corpus = Callable[[], Iterable[Sequence[str]]]  # reads the references of each row of the data


class Texts(NamedTuple):
    completions: Sequence[str]
    references: Sequence[Sequence[str]]  # for each completion; none if the metric needs none
    lengths: Sequence[float]  # response tokens, as a share of the most that were allowed
    sources: Sequence[Any] = ()  # for a metric that reads them, each row's document or table


@dataclass(frozen=True)
class Measurement:
    """A figure for a set of rows. With statistics that add up, it is known for any resample too.

    A row that was not measured has None as its own figure, and statistics of 0.
    """

    value: float
    per_sample: Sequence[float | None] | None = None
    statistics: Statistics | None = None
    combine: Callable[[np.ndarray], float] | None = None  # from statistics summed over rows

    @property
    def rows(self) -> int:
        return 0 if self.statistics is None else len(self.statistics)

    @property
    def measured(self) -> np.ndarray:
        """Whether each row counts."""
        if self.per_sample is None:
            return np.ones(self.rows, dtype=bool)
        return np.array([figure is not None for figure in self.per_sample], dtype=bool)

    @property
    def is_empty(self) -> bool:
        return self.statistics is not None and not self.measured.any()

    def only(self, rows: np.ndarray) -> Self:
        """Measure again on the rows that a mask selects."""
        assert self.statistics is not None and self.combine is not None
        return self.of_sums(self.statistics[rows], self.combine)

    def spread(self, places: Sequence[int], count: int) -> Self:
        """Put the rows at these places among `count` rows, of which the rest are not measured."""
        if self.statistics is None or self.per_sample is None:
            return self
        statistics = np.zeros((count, self.statistics.shape[1]))
        statistics[list(places)] = self.statistics
        own = dict(zip(places, self.per_sample, strict=True))
        return replace(self, per_sample=list(map(own.get, range(count))), statistics=statistics)

    @classmethod
    def of_sums(
        cls,
        statistics: Statistics,
        combine: Callable[[np.ndarray], float],
        per_sample: Sequence[float | None] | None = None,
    ) -> Self:
        unknown = cls(math.nan, per_sample, statistics, combine)
        return unknown if unknown.is_empty else replace(unknown, value=combine(statistics.sum(0)))

    @classmethod
    def ratio(cls, sums: Sequence[float], counts: Sequence[float]) -> Self:
        statistics = np.array([sums, counts], dtype=np.float64).T
        per_sample = [_quotient(row) if row[1] else None for row in statistics]
        return cls.of_sums(statistics, _quotient, per_sample)

    @classmethod
    def mean(cls, values: Sequence[float | None]) -> Self:
        return cls.ratio([v or 0 for v in values], [v is not None for v in values])


def _quotient(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1])


Metric = Callable[[Texts], Measurement]
