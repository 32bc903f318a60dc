"""From scores to rewards: clipping, scaling, and the weight of the KL penalty."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from onetrunk.core.config_base import Section
from onetrunk.core.types import PerSequence, PerToken

ScoreScaling = Literal["none", "running", "first_step"]

_KL_GAIN = 0.1
_KL_ERROR_LIMIT = 0.2
_SMALLEST_DEVIATION = 1e-6


class KLConfig(Section):
    coef: NonNegativeFloat = 0.05
    """β. The higher it is, the nearer the policy stays to the reference."""
    target: PositiveFloat | None = None
    """In nats a sequence. With it, β adapts."""

    @model_validator(mode="after")
    def _can_adapt(self) -> Self:
        if self.target is not None and self.coef == 0:
            raise ValueError("a target needs a coef above 0 to start from")
        return self


def adapted_kl_coef(coef: float, kl: float, target: float | None) -> float:
    if target is None or math.isnan(kl):
        return coef
    error = min(max(kl / target - 1, -_KL_ERROR_LIMIT), _KL_ERROR_LIMIT)
    return coef * (1 + _KL_GAIN * error)


def clipped(scores: PerToken, limit: float | None) -> PerToken:
    """Limits each response's total. Scores for single tokens shrink in proportion."""
    if limit is None:
        return scores
    return scores * (limit / scores.sum(-1, keepdim=True).abs().clamp(min=limit))


@dataclass
class ScoreMoments:
    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0

    def add(self, totals: PerSequence) -> None:
        for total in totals.tolist():  # Welford's update
            self.count += 1
            offset = total - self.mean
            self.mean += offset / self.count
            self.squared_deviations += offset * (total - self.mean)

    @property
    def deviation(self) -> float | None:
        """None while all scores have been equal, since there is then nothing to scale by."""
        deviation = (self.squared_deviations / max(self.count, 1)) ** 0.5
        return deviation if deviation > _SMALLEST_DEVIATION else None
