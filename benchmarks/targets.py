"""The figures that each workload should reach."""

from typing import Literal, NamedTuple

from benchmarks.record import Row

# Each is a property of a Row.
Figure = Literal["speed", "sampling", "share", "memory", "lean_memory", "gib"]


class Scale(NamedTuple):
    title: str
    form: str
    more_is_better: bool


SCALES: dict[Figure, Scale] = {
    "speed": Scale("speed against TRL", "{:.2f}x", True),
    "sampling": Scale("sampling against vLLM", "{:.2f}x", True),
    "share": Scale("share of peak", "{:.0%}", True),
    "memory": Scale("memory against TRL", "{:.0%}", False),
    "lean_memory": Scale("memory against TRL's leanest setting", "{:.0%}", False),
    "gib": Scale("GiB", "{:.2f}", False),
}

TARGETS: dict[str, dict[Figure, float]] = {
    "short": {"speed": 2.5, "memory": 0.55},
    "long": {"speed": 3.3, "share": 0.65, "lean_memory": 0.50},
    "long-critic": {"speed": 1.6},
    "ragged": {"speed": 4.0},
    "group": {"speed": 8.0, "memory": 0.40},
    "seq2seq": {"share": 0.55, "gib": 1.9},
    "reason": {"speed": 2.2, "sampling": 1.0, "memory": 0.40},
    "reason-tied": {"speed": 3.2},
}


class Verdict(NamedTuple):
    figure: Figure
    value: float | None
    target: float

    @property
    def is_met(self) -> bool:
        """Before any rounding. What was not measured is not met."""
        if self.value is None:
            return False
        if SCALES[self.figure].more_is_better:
            return self.value >= self.target
        return self.value <= self.target


def verdicts(name: str, row: Row) -> dict[Figure, Verdict]:
    return {
        figure: Verdict(figure, getattr(row, figure), target)
        for figure, target in TARGETS.get(name, {}).items()
    }


def all_met(rows: dict[str, Row]) -> bool:
    return all(found.is_met for name in rows for found in verdicts(name, rows[name]).values())
