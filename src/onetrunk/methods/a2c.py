"""Advantage actor-critic: one plain policy-gradient step on all of a step's rollouts."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from onetrunk.core.types import Mask, Outputs, Terms
from onetrunk.methods.actor_critic import ActorCritic, ActorCriticConfig
from onetrunk.methods.base import Targets


class A2CConfig(ActorCriticConfig):
    name: Literal["a2c"]
    batch_size: PositiveInt = Field(default_factory=lambda values: values["rollouts"])
    update_epochs: PositiveInt = 1
    whiten_advantages: bool = False
    value_coef: NonNegativeFloat = 1.0

    def build(self) -> "A2C":
        return A2C(self)


class A2C(ActorCritic[A2CConfig]):
    lacks_ratio = True

    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        assert outputs.values is not None
        policy_loss = -targets["advantages"] * outputs.logprobs
        value_loss = (outputs.values - targets["returns"]).square() / 2
        loss = policy_loss + self.config.value_coef * value_loss
        logged = {"policy_loss": policy_loss, "value_loss": value_loss}
        return self._terms(loss, outputs, targets, mask, **logged)
