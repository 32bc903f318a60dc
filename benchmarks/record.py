"""What a run has measured, the figures that follow from it, and the file that keeps it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.job import Result, Step
from benchmarks.workloads import Workload


@dataclass
class Row:
    """One workload. A figure is None until both of its sides have run."""

    workload: Workload
    machine: str
    ours: Result
    flop: list[float]  # that each timed step needs
    rates: list[float]  # of matrix products, just before and just after our side
    theirs: Result | None = None
    leanest: Result | None = None
    vllm: Result | None = None

    @property
    def rate(self) -> float:
        """The better one, since a slow moment would flatter the share."""
        return max(self.rates)

    @property
    def share(self) -> float:
        steps = zip(self.flop, self.ours.timed, strict=True)
        return median(flop / step.seconds for flop, step in steps) / self.rate

    @property
    def gib(self) -> float:
        return self.ours.peak_bytes / 2**30

    @property
    def speed(self) -> float | None:
        return self.theirs.seconds / self.ours.seconds if self.theirs else None

    @property
    def sampling(self) -> float | None:
        return self.ours.sampling_rate / self.vllm.sampling_rate if self.vllm else None

    @property
    def memory(self) -> float | None:
        return self.ours.peak_bytes / self.theirs.peak_bytes if self.theirs else None

    @property
    def lean_memory(self) -> float | None:
        return self.ours.peak_bytes / self.leanest.peak_bytes if self.leanest else None


def save(rows: dict[str, Row], file: Path) -> None:
    """Through a rename, so that a kill leaves the last whole version."""
    stored = {
        name: {key: _stored(value) for key, value in vars(row).items()}
        for name, row in rows.items()
    }
    unfinished = file.with_name(f"{file.name}.partial")
    unfinished.write_text(json.dumps(stored, indent=1) + "\n")
    unfinished.replace(file)


def load(file: Path) -> dict[str, Row]:
    return {name: _row(stored) for name, stored in json.loads(file.read_text()).items()}


def _stored(value: object) -> object:
    if isinstance(value, Result):
        return {"steps": [step._asdict() for step in value.steps], "peak_bytes": value.peak_bytes}
    return asdict(value) if isinstance(value, Workload) else value


def _row(stored: dict[str, Any]) -> Row:
    sides: dict[str, Any] = {
        key: Result([Step(**step) for step in side["steps"]], side["peak_bytes"])
        for key in ("ours", "theirs", "leanest", "vllm")
        if (side := stored.get(key))
    }
    return Row(
        Workload(**stored["workload"]),
        stored["machine"],
        flop=stored["flop"],
        rates=stored["rates"],
        **sides,
    )
