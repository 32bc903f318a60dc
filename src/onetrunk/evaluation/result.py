"""What an evaluation returns."""

from dataclasses import dataclass
from typing import Any

from onetrunk.metrics.measurement import Measurement
from onetrunk.types import Metrics

Sample = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    measurements: dict[str, Measurement]
    samples: list[Sample]
    rows: int

    @property
    def metrics(self) -> Metrics:
        return {f"eval/{name}": found.value for name, found in self.measurements.items()}
