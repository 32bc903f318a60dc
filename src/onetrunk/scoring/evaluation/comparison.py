"""Evaluations of several models on the same rows, with bootstrapped confidence intervals."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onetrunk.core.ops.randomness import Stream
from onetrunk.sampling.config import GenerationConfig
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.metrics.measurement import Measurement

Interval = tuple[float, float]

_RESAMPLES = 2000

_TIE = 1e-5  # the same text can score this differently in another batch


def interval(measurement: Measurement) -> Interval | None:
    """Bootstrap a 95% confidence interval by resampling rows."""
    return _middle(_resample(measurement))


def difference_interval(measurement: Measurement, baseline: Measurement) -> Interval | None:
    """Bootstrap a paired difference, resampling both over the same rows."""
    values, others = _resample(measurement), _resample(baseline)
    if values is None or others is None or measurement.rows != baseline.rows:
        return None
    return _middle(values - others)


def _resample(measurement: Measurement) -> np.ndarray | None:
    statistics, combine = measurement.statistics, measurement.combine
    if statistics is None or combine is None or len(statistics) < 2:
        return None
    generator, rows = np.random.default_rng(Stream.BOOTSTRAP), len(statistics)
    draws = (generator.integers(rows, size=rows) for _ in range(_RESAMPLES))
    return np.array([combine(np.bincount(drawn, minlength=rows) @ statistics) for drawn in draws])


def _middle(values: np.ndarray | None) -> Interval | None:
    if values is None:
        return None
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def win_rate(scores: Any, rivals: Any) -> Measurement:
    """Measure the share of rows whose score beats its rival's. A tie counts a half."""
    ties = np.isclose(scores, rivals, rtol=_TIE, atol=_TIE)
    return Measurement.mean(np.where(ties, 0.5, np.greater(scores, rivals)).tolist())


@dataclass(frozen=True)
class Comparison:
    labels: list[str]
    evaluations: list[Evaluation]
    generation: GenerationConfig | None

    def report(self) -> dict[str, Any]:
        """Build what `onetrunk eval --json` prints."""
        first = self.evaluations[0]
        models = [
            {
                "model": label,
                "rows": evaluation.rows,
                "metrics": {name: _figure(m) for name, m in evaluation.measurements.items()},
                "against_first": {} if evaluation is first else _against(evaluation, first),
            }
            for label, evaluation in zip(self.labels, self.evaluations, strict=True)
        ]
        return {"generation": self.generation and self.generation.model_dump(), "models": models}

    def write_samples(self, path: Path) -> None:
        with path.open("w", encoding="utf-8") as file:
            for label, evaluation in zip(self.labels, self.evaluations, strict=True):
                for sample in evaluation.samples:
                    file.write(json.dumps({"model": label, **sample}, ensure_ascii=False) + "\n")


def _figure(measurement: Measurement) -> dict[str, Any]:
    return {"value": measurement.value, "interval": interval(measurement)}


def _against(evaluation: Evaluation, first: Evaluation) -> dict[str, Any]:
    own, theirs = evaluation.measurements, first.measurements
    figures = {
        name: {
            "value": own[name].value - theirs[name].value,
            "interval": difference_interval(own[name], theirs[name]),
        }
        for name in own
        if name in theirs and name != "win_rate"
    }
    if "reward" in own:
        wins = win_rate(own["reward"].per_sample, theirs["reward"].per_sample)
        figures["win_rate"] = _figure(wins)
    return figures
