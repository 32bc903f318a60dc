"""Advantages from a critic, with the KL penalty in the reward of each token."""

from typing import Self, TypeVar

from pydantic import Field, NonNegativeFloat, model_validator

from onetrunk.core.config_base import PathText
from onetrunk.core.ops.advantages import generalised_advantages, whiten
from onetrunk.core.types import PerToken
from onetrunk.methods.base import GUIDANCE_KEYS, Fraction, Targets
from onetrunk.methods.online import Experience
from onetrunk.methods.policy_gradient import PolicyGradient, PolicyGradientConfig
from onetrunk.model.config import CriticKind


class ActorCriticConfig(PolicyGradientConfig):
    unused_keys = ("run.epochs", *GUIDANCE_KEYS)

    critic_from: PathText | None = None
    """A reward model whose backbone and head become the separate critic."""
    critic: CriticKind = Field(
        default_factory=lambda values: "separate" if values["critic_from"] else "shared"
    )
    """`shared`, the default without `critic_from`, is a head on the policy's trunk. `separate` is a
    head on its own copy of the trainable weights."""
    gamma: Fraction = 1.0
    """The discount for each token."""
    gae_lambda: Fraction = 0.95
    """λ. At 0 an advantage trusts the next value, and at 1 only the rewards."""
    whiten_advantages: bool = True
    """Give them mean 0 and variance 1 over all of the step's response tokens."""
    value_coef: NonNegativeFloat = 0.5
    """cᵥ, the weight of the value loss."""

    @model_validator(mode="after")
    def _critic_can_start_elsewhere(self) -> Self:
        if self.critic_from is not None and self.critic != "separate":
            raise ValueError("critic_from needs critic: separate")
        return self


Config = TypeVar("Config", bound=ActorCriticConfig)


class ActorCritic(PolicyGradient[Config]):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.reads = self.reads._replace(values=True)

    def _targets(self, experience: Experience, scores: PerToken) -> Targets:
        config, mask, values = self.config, experience.mask, experience.values
        assert values is not None
        rewards = scores - self._kl_penalty(experience)
        advantages = generalised_advantages(rewards, values, mask, config.gamma, config.gae_lambda)
        returns = advantages + values
        if config.whiten_advantages:
            advantages = whiten(advantages, mask)
        return {"values": values, "advantages": advantages, "returns": returns}
