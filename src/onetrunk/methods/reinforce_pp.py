"""REINFORCE++: PPO's clipped loss on whitened returns, with no critic."""

from typing import Literal

import torch
from pydantic import PositiveInt

from onetrunk.core.ops.advantages import (
    above_group,
    comparable,
    generalised_advantages,
    last_token,
    whiten,
)
from onetrunk.core.types import Mask, Outputs, PerToken, Terms
from onetrunk.methods.base import Fraction, Targets
from onetrunk.methods.online import Experience
from onetrunk.methods.policy_gradient import ClippedConfig, PolicyGradient


class ReinforcePlusPlusConfig(ClippedConfig):
    name: Literal["reinforce_pp"]
    update_epochs: PositiveInt = 1
    gamma: Fraction = 1.0
    """The discount for each token."""
    group_baseline: bool = False
    """First subtract the mean score of the prompt's samples."""

    @property
    def compares_samples(self) -> bool:
        return self.group_baseline

    def build(self) -> "ReinforcePlusPlus":
        return ReinforcePlusPlus(self)


class ReinforcePlusPlus(PolicyGradient[ReinforcePlusPlusConfig]):
    def _targets(self, experience: Experience, scores: PerToken) -> Targets:
        config, mask = self.config, experience.mask
        if config.group_baseline:
            group, scored = config.samples_per_prompt, experience.scores.scored
            mask = mask & comparable(scored, group)[:, None]
            totals, is_last = scores.sum(-1), last_token(mask)
            centred = above_group(totals, scored, group).flatten()
            # In this order, so that a tied group is left with exactly 0.
            scores = scores - totals[:, None] * is_last + centred[:, None] * is_last
        rewards = scores - self._kl_penalty(experience)
        returns = generalised_advantages(rewards, torch.zeros_like(rewards), mask, config.gamma, 1)
        return {"advantages": whiten(returns, mask)}

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        log_ratio = outputs.logprobs - targets["logprobs"]
        loss, clipped = self.config.surrogate(log_ratio, targets["advantages"])
        return self._terms(loss, outputs, targets, mask, policy_loss=loss, clip_fraction=clipped)
