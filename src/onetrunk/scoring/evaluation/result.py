"""What an evaluation returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from onetrunk.core.types import Metrics
from onetrunk.scoring.metrics.measurement import Measurement

Sample = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    measurements: dict[str, Measurement]
    samples: list[Sample]
    rows: int

    @classmethod
    def logged_in(cls, line: Mapping[str, Any]) -> Self:
        """As far as a line of metrics.jsonl tells."""
        figures = {
            name.removeprefix("eval/"): Measurement(math.nan if value is None else value)
            for name, value in line.items()
            if name.startswith("eval/") and not name.startswith("eval/initial/")
        }
        return cls(figures, [], 0)

    @property
    def metrics(self) -> Metrics:
        return {f"eval/{name}": found.value for name, found in self.measurements.items()}
