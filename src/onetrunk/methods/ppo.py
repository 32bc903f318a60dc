"""Proximal policy optimisation, with the KL penalty in the reward of each token."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from onetrunk.methods.base import Experience, OnlineConfig, Targets, Terms
from onetrunk.methods.shaping import KLConfig, ScoreMoments, ScoreScaling, adapted_kl_coef, clipped
from onetrunk.model.config import CriticKind
from onetrunk.ops.estimates import generalised_advantages, k3, last_token, ratio_of, whiten
from onetrunk.section import PathText
from onetrunk.types import Mask, Metrics, Outputs, PerToken

Fraction = Annotated[float, Field(ge=0, le=1)]

_EARLY_STOP_MARGIN = 1.5


class ProximalConfig(OnlineConfig):
    """The keys of PPO, which NLPO has too."""

    critic_from: PathText | None = None  # a reward model
    critic: CriticKind = Field(
        default_factory=lambda values: "separate" if values["critic_from"] else "shared"
    )
    kl: KLConfig = KLConfig()
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    whiten_advantages: bool = True
    ratio_clip: PositiveFloat = 0.2
    value_clip: PositiveFloat | None = 0.2
    value_coef: NonNegativeFloat = 0.5
    entropy_coef: NonNegativeFloat = 0.0
    score_clip: PositiveFloat | None = None
    score_scaling: ScoreScaling = "none"
    unfinished_penalty: NonNegativeFloat = 0.0
    update_kl_target: PositiveFloat | None = None  # nats a token

    @model_validator(mode="after")
    def _critic_can_start_elsewhere(self) -> Self:
        if self.critic_from is not None and self.critic != "separate":
            raise ValueError("critic_from needs critic: separate")
        return self

    def build(self) -> "PPO":
        return PPO(self)


class PPOConfig(ProximalConfig):
    name: Literal["ppo"]


class PPO:
    def __init__(self, config: ProximalConfig) -> None:
        self.config = config
        self.needs_entropy = config.entropy_coef > 0
        self._kl_coef = config.kl.coef
        self._moments = ScoreMoments()

    def targets(self, experience: Experience) -> tuple[Targets, Metrics]:
        config, rollouts, values = self.config, experience.rollouts, experience.values
        penalty = self._kl_coef * (rollouts.logprobs - experience.reference_logprobs)
        rewards = self._shaped_scores(experience) - penalty
        advantages = generalised_advantages(
            rewards, values, rollouts.mask, config.gamma, config.gae_lambda
        )
        returns = advantages + values
        if config.whiten_advantages:
            advantages = whiten(advantages, rollouts.mask)

        metrics = {"kl_coef": self._kl_coef}
        self._kl_coef = adapted_kl_coef(self._kl_coef, experience.kl, config.kl.target)
        old = {"logprobs": rollouts.logprobs, "values": values}
        return {**old, "advantages": advantages, "returns": returns}, metrics

    def divisor(self, mask: Mask) -> Tensor:
        return mask.sum()

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        config, advantages, returns = self.config, targets["advantages"], targets["returns"]
        log_ratio = outputs.logprobs - targets["logprobs"]
        ratio = ratio_of(log_ratio)
        bounded = ratio.clamp(1 - config.ratio_clip, 1 + config.ratio_clip)
        policy_loss = -torch.minimum(ratio * advantages, bounded * advantages)

        assert outputs.values is not None
        error = (outputs.values - returns).square()
        if (reach := config.value_clip) is not None:
            near = outputs.values.clamp(targets["values"] - reach, targets["values"] + reach)
            error = torch.maximum(error, (near - returns).square())
        value_loss = error / 2

        loss = policy_loss + config.value_coef * value_loss
        if outputs.entropy is not None:
            loss = loss - config.entropy_coef * outputs.entropy
        logged = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "update_kl": k3(-log_ratio),
            "clip_fraction": (ratio != bounded).float(),
        }
        return Terms(loss, mask, logged)

    def should_stop(self, logged: Metrics) -> bool:
        target = self.config.update_kl_target
        return target is not None and logged["update_kl"] > _EARLY_STOP_MARGIN * target

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self._kl_coef, "score_moments": asdict(self._moments)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kl_coef = state["kl_coef"]
        self._moments = ScoreMoments(**state["score_moments"])

    def _shaped_scores(self, experience: Experience) -> PerToken:
        config, rollouts = self.config, experience.rollouts
        scores = clipped(experience.scores.per_token, config.score_clip)
        if config.score_scaling != "none":
            if config.score_scaling == "running":
                self._moments.add(scores.sum(-1))
            elif self._moments.deviation is None:
                self._moments = ScoreMoments()
                self._moments.add(scores.sum(-1))
            scores = scores / (self._moments.deviation or 1.0)
        unfinished = last_token(rollouts.mask) & ~rollouts.finished[:, None]
        return scores - config.unfinished_penalty * unfinished
