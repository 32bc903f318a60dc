"""From scores to rewards, and from advantages to a loss, for the policy-gradient methods."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Generic, TypeVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from onetrunk.core.ops.advantages import k3, masked, ratio_of
from onetrunk.core.types import Mask, Metrics, Outputs, PerToken, Scores, Terms
from onetrunk.methods.base import Targets
from onetrunk.methods.online import Experience, OnlineConfig, OnlineMethod, Reads
from onetrunk.methods.shaping import KLConfig, ScoreMoments, ScoreScaling, adapted_kl_coef, clipped

_EARLY_STOP_MARGIN = 1.5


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

    def clipped(self, scores: Scores) -> PerToken:
        return clipped(scores.per_token, self.score_clip)


class ClippedConfig(PolicyGradientConfig):
    ratio_clip: PositiveFloat = 0.2
    """ε. The ratio of new to old probability is clipped to 1 ± this."""
    ratio_clip_high: PositiveFloat | None = None
    """Another ε for ratios above 1."""

    def surrogate(self, log_ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """The clipped loss, and 1 where the ratio is outside its range."""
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

    def targets(self, experience: Experience) -> tuple[Targets, Metrics]:
        own = self._targets(experience, self._shaped_scores(experience))
        metrics = {"kl_coef": self._kl_coef}
        self._kl_coef = adapted_kl_coef(self._kl_coef, experience.kl, self.config.kl.target)
        return {"logprobs": experience.rollouts.logprobs, **own}, metrics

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
        log_ratio = experience.rollouts.logprobs - experience.reference_logprobs
        return masked(self._kl_coef * log_ratio, experience.rollouts.mask)

    def _terms(
        self, loss: PerToken, outputs: Outputs, targets: Targets, mask: Mask, **logged: PerToken
    ) -> Terms:
        """With the bonus for entropy, and how far the policy has moved in this step."""
        if outputs.entropy is not None:
            loss = loss - self.config.entropy_coef * outputs.entropy
        return Terms(
            loss, mask, {**logged, "update_kl": k3(targets["logprobs"] - outputs.logprobs)}
        )

    def _shaped_scores(self, experience: Experience) -> PerToken:
        config, scale = self.config, 1.0
        if config.score_scaling != "none":
            totals = config.clipped(experience.scores).sum(-1)
            if config.score_scaling == "running":
                self._moments.add(totals)
            elif self._moments.deviation is None:
                self._moments = ScoreMoments()
                self._moments.add(totals)
            scale = self._moments.deviation or 1.0
        return config.shaped(experience.scores, experience.rollouts, scale)
