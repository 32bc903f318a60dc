"""What a run gained on its held-out rows, read from its own first and last evaluations."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from onetrunk.core.files import METRICS_LOG, SAMPLES_LOG
from onetrunk.scoring.evaluation.comparison import Interval, difference_interval
from onetrunk.scoring.metrics.measurement import Measurement

Sample = dict[str, Any]


class Gain(NamedTuple):
    before: float
    after: float
    interval: Interval | None = None
    """Paired, at 95%. Only a figure that is a mean of the rows' own scores has one."""

    @classmethod
    def between(cls, before: list[float], after: list[float]) -> "Gain":
        first, last = Measurement.mean(before), Measurement.mean(after)
        return cls(first.value, last.value, difference_interval(last, first))


class Run:
    def __init__(self, folder: Path) -> None:
        lines = _read_lines(folder / METRICS_LOG)
        self._first, self._last = lines[0], lines[-1]
        held_out = [each for each in _read_lines(folder / SAMPLES_LOG) if each["split"] != "train"]
        self._before, self._after = (
            [each for each in held_out if each["step"] == step] for step in (0, self._last["step"])
        )

    def has(self, figure: str) -> bool:
        return f"eval/{figure}" in self._last

    def measure(self, figure: str) -> Gain:
        before, after = self._before, self._after
        if figure == "accuracy":
            return Gain.between(_wins_by_score(before), _wins_by_score(after))
        if figure == "accuracy over length":
            return Gain.between(_wins_by_length(after), _wins_by_score(after))
        if after and figure in after[0]:
            return Gain.between([s[figure] for s in before], [s[figure] for s in after])
        return Gain(self._first[f"eval/initial/{figure}"], self._last[f"eval/{figure}"])

    def has_learned(self, figure: str) -> bool:
        """Tell whether the whole interval is above 0. A loss has none, and has to halve."""
        gain = self.measure(figure)
        if figure == "loss":
            return gain.after < gain.before / 2
        return gain.interval is not None and gain.interval[0] > 0


def _read_lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _wins(leads: list[float]) -> list[float]:
    return [0.5 if lead == 0 else float(lead > 0) for lead in leads]


def _wins_by_score(pairs: list[Sample]) -> list[float]:
    return _wins([pair["chosen_score"] - pair["rejected_score"] for pair in pairs])


def _wins_by_length(pairs: list[Sample]) -> list[float]:
    """Score each pair by the better of two rules: the longer side wins, or the shorter."""
    leads = [len(pair["chosen"]) - len(pair["rejected"]) for pair in pairs]
    return max(_wins(leads), _wins([-lead for lead in leads]), key=sum)
