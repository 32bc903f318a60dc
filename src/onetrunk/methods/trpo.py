"""Trust region policy optimisation. `training/trust_region.py` has its rule for the update."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from onetrunk.core.ops.advantages import ratio_of
from onetrunk.core.types import Mask, Outputs, PerToken, Terms
from onetrunk.methods.actor_critic import ActorCritic, ActorCriticConfig
from onetrunk.methods.base import Targets


class TRPOConfig(ActorCriticConfig):
    pace_key = "method.max_kl"

    name: Literal["trpo"]
    update_epochs: PositiveInt = 10
    critic: Literal["separate"] = "separate"
    """A critic on the policy's trunk would move the policy out of its trust region."""
    max_kl: PositiveFloat = 0.01
    """δ, the radius of the trust region: the most that a step moves the policy, in nats a token."""
    cg_steps: PositiveInt = 15
    """Conjugate-gradient steps. Each is a product with the Fisher matrix over all rollouts."""
    cg_damping: PositiveFloat = 0.1
    """Added to the diagonal of the Fisher matrix."""
    line_search_steps: PositiveInt = 10
    """The most lengths of the step that are tried."""
    line_search_shrink: Annotated[float, Field(gt=0, lt=1)] = 0.8
    """Each is this share of the last."""

    def build(self) -> "TRPO":
        return TRPO(self)

    @model_validator(mode="after")
    def _has_no_idle_key(self) -> Self:
        self.refuse_keys(["update_kl_target"], "trpo, whose limit is max_kl")
        self.refuse_keys(["value_coef"], "trpo, whose critic has its optimizer to itself")
        return self


class TRPO(ActorCritic[TRPOConfig]):
    def loss(self, outputs: Outputs, targets: Targets, mask: Mask) -> Terms:
        """Return the policy's loss alone, which the natural gradient lowers."""
        loss = -ratio_of(outputs.logprobs - targets["logprobs"]) * targets["advantages"]
        return self._terms(loss, outputs, targets, mask)

    def critic_loss(self, values: PerToken, targets: Targets, mask: Mask) -> Terms:
        value_loss = (values - targets["returns"]).square() / 2
        return Terms(value_loss, mask, {"value_loss": value_loss})
