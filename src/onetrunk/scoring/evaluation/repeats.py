"""Several samples a row: figures by row, and pass@k."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import comb
from statistics import fmean
from typing import TypeVar

from onetrunk.core.errors import UsageError, suggest
from onetrunk.scoring.evaluation.config import EvaluationConfig
from onetrunk.scoring.metrics.measurement import Measurement
from onetrunk.scoring.rewards.config import FunctionConfig, entry_names

Item = TypeVar("Item")

_ROUNDING = 1e-6  # of a score's size: rewards pass through fp32, where 0.7 is less than 0.7


def repeat(items: Sequence[Item], samples: int) -> list[Item]:
    return [item for item in items for _ in range(samples)]


def _scores_by_row(scores: Sequence[float | None], samples: int) -> list[list[float]]:
    rows = (scores[start : start + samples] for start in range(0, len(scores), samples))
    return [[score for score in row if score is not None] for row in rows]


def by_row(measurement: Measurement, samples: int) -> Measurement:
    """Join each row's samples, which are not independent, so that a bootstrap draws them together.

    The figure itself stays as it is.
    """
    statistics, scores = measurement.statistics, measurement.per_sample
    if samples == 1 or statistics is None:
        return measurement
    return replace(
        measurement,
        statistics=statistics.reshape(-1, samples, statistics.shape[1]).sum(1),
        per_sample=scores and [fmean(r) if r else None for r in _scores_by_row(scores, samples)],
    )


def pass_at(k: int, samples: int, passed: int) -> float:
    """Estimate, without bias, the chance that at least one of k new samples passes."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


class Passing:
    """Decides which samples pass, and measures pass@k."""

    def __init__(self, config: EvaluationConfig, figures: Sequence[str]) -> None:
        """Choose among `figures`, the rewards and metrics that score the samples."""
        names = entry_names("evaluation.metrics", config.metrics)
        self._metrics = dict(zip(names, config.metrics, strict=True))
        self._config = config
        self._figures = figures
        name = config.pass_by
        is_part = name and isinstance(self._metrics.get(name.partition("/")[0]), FunctionConfig)
        if name and name not in figures and not is_part:
            raise _unknown(name, figures)
        if not figures and config.pass_score != 1:
            raise UsageError("evaluation.pass_score: there is no reward or metric to reach it.")

    def measure(self, found: Mapping[str, Measurement]) -> dict[str, Measurement]:
        """Measure each pass@k, named after what decides it, on rows with k scores or more."""
        config = self._config
        if not config.pass_ks or (name := self._choose(found)) is None:
            return {}
        sign = -1 if getattr(self._metrics.get(name), "lower_is_better", False) else 1
        least = sign * config.pass_score - _ROUNDING * abs(config.pass_score)
        rows = _scores_by_row(found[name].per_sample or (), config.samples)
        counts = [(len(row), sum(sign * score >= least for score in row)) for row in rows]
        return {
            f"pass@{k}/{name.removeprefix('reward/')}": Measurement.mean(
                [pass_at(k, scored, passed) if scored >= k else None for scored, passed in counts]
            )
            for k in config.pass_ks
        }

    def _choose(self, found: Mapping[str, Measurement]) -> str | None:
        scores = [name for name, measurement in found.items() if measurement.per_sample]
        if self._config.pass_by is None:
            # A sum of rewards could reach the score by a bonus for the format alone.
            own = (figure for figure in self._figures if figure != "reward")
            return next((n for f in own for n in scores if f"{n}/".startswith(f"{f}/")), None)
        if self._config.pass_by not in scores:
            raise _unknown(self._config.pass_by, scores)
        return self._config.pass_by


def _unknown(name: str, known: Sequence[str]) -> UsageError:
    return UsageError(
        f"evaluation.pass_by: no reward or metric {name!r} scores each sample. "
        f"{suggest(name, known) if known else ''}".rstrip()
    )
