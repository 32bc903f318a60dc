"""What a metric reads and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

Statistics = Annotated[np.ndarray, "rows K"]


class Texts(NamedTuple):
    completions: Sequence[str]
    references: Sequence[Sequence[str]]  # for each completion; none if the metric needs none
    lengths: Sequence[float]  # response tokens, as a share of the most that were allowed


@dataclass(frozen=True)
class Measurement:
    """A figure for a set of rows. With statistics that add up, it is known for any resample too."""

    value: float
    per_sample: list[float] | None = None
    statistics: Statistics | None = None
    combine: Callable[[np.ndarray], float] | None = None  # from statistics summed over rows

    @property
    def rows(self) -> int:
        return 0 if self.statistics is None else len(self.statistics)

    @classmethod
    def of_sums(
        cls,
        statistics: Statistics,
        combine: Callable[[np.ndarray], float],
        per_sample: list[float] | None = None,
    ) -> Self:
        return cls(combine(statistics.sum(0)), per_sample, statistics, combine)

    @classmethod
    def ratio(cls, sums: Sequence[float], counts: Sequence[float]) -> Self:
        statistics = np.array([sums, counts], dtype=np.float64).T
        return cls.of_sums(statistics, _quotient, [_quotient(row) for row in statistics])

    @classmethod
    def mean(cls, values: Sequence[float]) -> Self:
        return cls.ratio(values, [1] * len(values))


def _quotient(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1])


Metric = Callable[[Texts], Measurement]


class EncoderMetric(ABC):
    """A metric with a model of its own, which is planned for before it is loaded."""

    context: int  # tokens

    @abstractmethod
    def hollow(self) -> Any:
        """Build the model on the meta device."""

    @abstractmethod
    def load(self) -> None: ...
