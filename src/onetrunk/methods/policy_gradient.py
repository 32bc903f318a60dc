"""From scores to rewards, and from advantages to a loss, for the policy-gradient methods."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Generic, Literal, Self, TypeVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from onetrunk.core.config_base import Section
from onetrunk.core.errors import UsageError
from onetrunk.core.ops.advantages import k3, masked, ratio_of
from onetrunk.core.types import Mask, Metrics, Outputs, PerSequence, PerToken, Scores, Terms
from onetrunk.methods.base import Targets
from onetrunk.methods.online import Experience, OnlineConfig, OnlineMethod, Reads

ScoreScaling = Literal["none", "running", "first_step"]

_KL_GAIN = 0.1
_KL_ERROR_LIMIT = 0.2
_SMALLEST_DEVIATION = 1e-6
_EARLY_STOP_MARGIN = 1.5


class KLConfig(Section):
    coef: NonNegativeFloat = 0.05
    """β. The higher it is, the nearer the policy stays to the reference. At 0 there is no
    reference, and `kl` is not logged."""
    target: PositiveFloat | None = None
    """In nats a sequence. With it, β adapts."""

    @model_validator(mode="after")
    def _can_adapt(self) -> Self:
        if self.target is not None and self.coef == 0:
            raise ValueError("a target needs a coef above 0 to start from")
        return self


def adapt_kl_coef(coef: float, kl: float | None, target: float | None) -> float:
    if target is None or kl is None or math.isnan(kl):
        return coef
    error = min(max(kl / target - 1, -_KL_ERROR_LIMIT), _KL_ERROR_LIMIT)
    return coef * (1 + _KL_GAIN * error)


def clip_scores(scores: PerToken, limit: float | None) -> PerToken:
    """Limit each response's total score, shrinking its per-token scores in proportion."""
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
        """The standard deviation, or None while all scores have been equal."""
        deviation = (self.squared_deviations / max(self.count, 1)) ** 0.5
        return deviation if deviation > _SMALLEST_DEVIATION else None


class PolicyGradientConfig(OnlineConfig):
    kl: KLConfig = KLConfig()
    """What holds the policy near the reference."""
    entropy_coef: NonNegativeFloat = 0.0
    """cₑ, the weight of the bonus for entropy."""
    score_clip: PositiveFloat | None = None
    """Limits each response's total score to ± this. Per-token scores shrink in proportion."""
    score_scaling: ScoreScaling = "none"
    """Divides scores by their standard deviation over all steps so far, or over the first step in
    which they vary. They are not centred."""
    update_kl_target: PositiveFloat | None = None
    """In nats a token. A batch whose `update_kl` exceeds 1.5 times this is dropped, and the step's
    updates end."""
    mask_unfinished: bool = False
    """A response that reaches `max_new_tokens` without a stop carries no loss. Its score still
    counts in the baseline of the others."""

    def clipped(self, scores: Scores) -> PerToken:
        return clip_scores(scores.per_token, self.score_clip)


class ClippedConfig(PolicyGradientConfig):
    ratio_clip: PositiveFloat = 0.2
    """ε. The ratio of new to old probability is clipped to 1 ± this."""
    ratio_clip_high: PositiveFloat | None = None
    """Another ε for ratios above 1."""

    def surrogate(self, log_ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Return the clipped surrogate loss, and 1 where the ratio is outside its range."""
        ratio = ratio_of(log_ratio)
        bounded = ratio.clamp(1 - self.ratio_clip, 1 + (self.ratio_clip_high or self.ratio_clip))
        return -torch.minimum(ratio * advantages, bounded * advantages), (ratio != bounded).float()


Config = TypeVar("Config", bound=PolicyGradientConfig)


class PolicyGradient(OnlineMethod, Generic[Config]):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.reads = Reads(entropy=config.entropy_coef > 0)
        self._kl_coef = config.kl.coef
        self._moments = ScoreMoments()
        if config.kl.coef and not self.needs_reference:
            raise UsageError(f"method.kl.coef: {config.label} has no reference, so set it to 0.")

    @cached_property
    def needs_reference(self) -> bool:
        return self.config.kl.coef > 0 or not self.config.is_bundled

    @cached_property
    def is_tokenwise(self) -> bool:
        return self.config.is_bundled and not self.multiplies_ratios

    def targets(self, experience: Experience) -> tuple[Targets, Metrics]:
        own = self._targets(experience, self._shape_scores(experience))
        metrics = {"kl_coef": self._kl_coef}
        self._kl_coef = adapt_kl_coef(self._kl_coef, experience.kl, self.config.kl.target)
        return {"logprobs": experience.rollouts.logprobs, **own}, metrics

    def counted(self, experience: Experience) -> PerSequence:
        scored = super().counted(experience)
        return scored & experience.rollouts.finished if self.config.mask_unfinished else scored

    def has_gradient(self, targets: Targets) -> list[bool] | None:
        # Whatever else a loss reads is a term without an advantage, and stopping goes by all rows.
        if any(self.reads) or self.config.update_kl_target or not self.config.is_bundled:
            return None
        return targets["advantages"].ne(0).any(-1).tolist()

    def should_stop(self, logged: Metrics) -> bool:
        target = self.config.update_kl_target
        return target is not None and logged["update_kl"] > _EARLY_STOP_MARGIN * target

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self._kl_coef, "score_moments": asdict(self._moments)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kl_coef = state["kl_coef"]
        self._moments = ScoreMoments(**state["score_moments"])

    @abstractmethod
    def _targets(self, experience: Experience, scores: PerToken) -> Targets: ...

    def _kl_penalty(self, experience: Experience) -> PerToken:
        if experience.reference_logprobs is None:
            return torch.zeros_like(experience.rollouts.logprobs)
        log_ratio = experience.rollouts.logprobs - experience.reference_logprobs
        return masked(self._kl_coef * log_ratio, experience.rollouts.mask)

    def _terms(
        self, loss: PerToken, outputs: Outputs, targets: Targets, mask: Mask, **logged: PerToken
    ) -> Terms:
        """Add the entropy bonus to the loss, and log how far the policy has moved in this step."""
        if outputs.entropy is not None:
            loss = loss - self.config.entropy_coef * outputs.entropy
        return Terms(
            loss, mask, {**logged, "update_kl": k3(targets["logprobs"] - outputs.logprobs)}
        )

    def _shape_scores(self, experience: Experience) -> PerToken:
        config, scale = self.config, 1.0
        if config.score_scaling != "none":
            totals = config.clipped(experience.scores).sum(-1)[experience.scores.scored]
            if config.score_scaling == "running":
                self._moments.add(totals)
            elif self._moments.deviation is None:
                self._moments = ScoreMoments()
                self._moments.add(totals)
            scale = self._moments.deviation or 1.0
        return config.shaped(experience.scores, experience.rollouts, scale)
