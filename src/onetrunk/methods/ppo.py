"""Proximal policy optimisation."""

from typing import Literal

import torch
from pydantic import PositiveFloat

from onetrunk.core.types import Mask, Outputs, Terms
from onetrunk.methods.actor_critic import ActorCritic, ActorCriticConfig
from onetrunk.methods.base import Targets
from onetrunk.methods.policy_gradient import ClippedConfig


class ProximalConfig(ActorCriticConfig, ClippedConfig):
    """The keys of PPO, which NLPO has too."""

    value_clip: PositiveFloat | None = 0.2
    """εᵥ, how far a value may move in a step. `null` turns clipping off."""

    def build(self) -> "PPO":
        return PPO(self)


class PPOConfig(ProximalConfig):
    name: Literal["ppo"]


class PPO(ActorCritic[ProximalConfig]):
    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        config, returns = self.config, targets["returns"]
        log_ratio = outputs.logprobs - targets["logprobs"]
        policy_loss, clipped = config.surrogate(log_ratio, targets["advantages"])

        assert outputs.values is not None
        error = (outputs.values - returns).square()
        if (reach := config.value_clip) is not None:
            near = outputs.values.clamp(targets["values"] - reach, targets["values"] + reach)
            error = torch.maximum(error, (near - returns).square())
        value_loss = error / 2

        loss = policy_loss + config.value_coef * value_loss
        logged = {"policy_loss": policy_loss, "value_loss": value_loss, "clip_fraction": clipped}
        return self._terms(loss, outputs, targets, mask, **logged)
