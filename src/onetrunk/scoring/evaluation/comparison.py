"""Evaluations of several models on the same rows, with bootstrapped confidence intervals."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onetrunk.core.ops.randomness import Stream
from onetrunk.sampling.config import GenerationConfig
from onetrunk.scoring.evaluation.repeats import by_row
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.metrics.measurement import Measurement

Interval = tuple[float, float]

_RESAMPLES = 2000

_TIE = 1e-5  # the same text can score this differently in another batch


def interval(measurement: Measurement) -> Interval | None:
    """Bootstrap a 95% confidence interval by resampling the rows that were measured."""
    measured, _ = _on_common_rows(measurement, measurement)
    return _middle(_resample(measured))


def difference_interval(measurement: Measurement, baseline: Measurement) -> Interval | None:
    """Bootstrap a paired difference, resampling both over the rows that both have measured."""
    values, others = map(_resample, _on_common_rows(measurement, baseline))
    if values is None or others is None or measurement.rows != baseline.rows:
        return None
    return _middle(values - others)


def _on_common_rows(one: Measurement, other: Measurement) -> tuple[Measurement, Measurement]:
    if one.statistics is None or other.statistics is None or one.rows != other.rows:
        return one, other
    common = one.measured & other.measured
    return one.only(common), other.only(common)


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


def check_against_length(evaluation: Evaluation) -> str | None:
    """Say so if a reward model does not clearly beat choosing by length on the same pairs."""
    accuracy, by_length = map(evaluation.measurements.get, ("accuracy", "length_accuracy"))
    if accuracy is None or by_length is None or evaluation.decoding:
        return None
    lead = difference_interval(accuracy, by_length)
    if lead is not None and lead[0] > 0:
        return None
    doubt = (
        f" The difference has the 95% interval [{lead[0]:+z.3f}, {lead[1]:+z.3f}]." if lead else ""
    )
    return (
        f"is no better than length alone, as far as {evaluation.rows} held-out pairs can tell: its "
        f"accuracy is {accuracy.value:.3f}, and that of length {by_length.value:.3f}.{doubt} A "
        "policy may learn only length from it. Train longer, or on more pairs of equal length."
    )


def win_rate(scores: Any, rivals: Any) -> Measurement:
    """Measure the share of rows whose score beats its rival's. A tie counts a half.

    A row on which either has no score is left out.
    """
    ours, theirs = np.array(scores, dtype=float), np.array(rivals, dtype=float)
    wins = np.where(np.isclose(ours, theirs, rtol=_TIE, atol=_TIE), 0.5, ours > theirs)
    is_known = ~np.isnan(ours - theirs)
    return Measurement.ratio((wins * is_known).tolist(), is_known.tolist())


def weighted_win_rate(
    scores: Mapping[str, Any], rivals: Mapping[str, Any], weights: Mapping[str, float]
) -> Measurement:
    """Measure the win rate by weighted sums, in each row of the rewards that scored both sides."""
    sides = np.array([[side[name] for name in weights] for side in (scores, rivals)], dtype=float)
    is_common = ~np.isnan(sides).any(0)
    sums = np.array(list(weights.values())) @ np.where(is_common, sides, 0)
    return win_rate(*np.where(is_common.any(0), sums, np.nan))


@dataclass(frozen=True)
class Comparison:
    labels: list[str]
    evaluations: list[Evaluation]
    generation: GenerationConfig | None
    references: Mapping[str, str] = field(default_factory=dict)  # by label

    def report(self) -> dict[str, Any]:
        """Build what `onetrunk eval --json` prints."""
        first = self.evaluations[0]
        models = [
            {
                "model": label,
                "reference": self.references.get(label),
                "rows": evaluation.rows,
                "metrics": _figures(evaluation.measurements),
                "against_first": {} if evaluation is first else _against(evaluation, first),
            }
            for label, evaluation in zip(self.labels, self.evaluations, strict=True)
        ]
        return {
            "decoding": first.explanation,
            "generation": self.generation and self.generation.model_dump(),
            "samples": self.generation and first.samples_per_row,
            "models": models,
        }

    def write_samples(self, path: Path) -> None:
        with path.open("w", encoding="utf-8") as file:
            for label, evaluation in zip(self.labels, self.evaluations, strict=True):
                for sample in evaluation.samples:
                    file.write(json.dumps({"model": label, **sample}, ensure_ascii=False) + "\n")


def _figures(measurements: Mapping[str, Measurement]) -> dict[str, Any]:
    return {
        name: {"value": measurement.value, "interval": interval(measurement)}
        for name, measurement in measurements.items()
        if not measurement.is_empty
    }


def _against(evaluation: Evaluation, first: Evaluation) -> dict[str, Any]:
    own, theirs = evaluation.measurements, first.measurements
    pairs = {n: _on_common_rows(own[n], theirs[n]) for n in own if n in theirs and n != "win_rate"}
    figures = {
        name: {"value": one.value - other.value, "interval": difference_interval(one, other)}
        for name, (one, other) in pairs.items()
        if not (one.is_empty or other.is_empty)
    }
    if "reward" in own:
        wins = win_rate(*([s["reward"] for s in side.samples] for side in (evaluation, first)))
        figures |= _figures({"win_rate": by_row(wins, first.samples_per_row)})
    return figures
