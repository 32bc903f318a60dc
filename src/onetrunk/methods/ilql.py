"""Implicit language Q-learning: values from rewarded texts, which then guide decoding."""

from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev
from typing import Annotated, Literal, Protocol

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.advantages import last_token, masked, ratio_of
from onetrunk.core.types import ActionValues, Example, Mask, Row, Terms, Text
from onetrunk.data.columns.purposes import rewards_of
from onetrunk.methods.base import ONLINE_KEYS, Fraction, OfflineConfig, OfflineMethod, Targets


class ILQLConfig(OfflineConfig):
    unused_keys = ONLINE_KEYS
    default_lr = {"full": 5e-5, "top_layers": 1e-4, "lora": 1e-4}

    name: Literal["ilql"]
    gamma: Fraction = 0.99
    """The discount for each token."""
    expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7
    """τ. The higher it is, the more V follows the best actions in the data."""
    cql_coef: NonNegativeFloat = 0.1
    """The weight of the loss that lowers Q for tokens which are not in the data."""
    awac_coef: NonNegativeFloat = 1.0
    """The weight of the policy's loss."""
    awac_beta: NonNegativeFloat = 0.0
    """b. At 0 the policy imitates the data, and all the gain is in decoding."""
    target_sync_every: PositiveInt = 5
    """Steps between moves of the target Q heads."""
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the way to its Q that a target moves."""

    def build(self, rows: Sequence[Row]) -> OfflineMethod:
        return ILQL(self, rows)


class Values(Protocol):
    device: torch.device

    def action_values(self, texts: Sequence[Text]) -> tuple[ActionValues, Mask]: ...


class ILQL(OfflineMethod):
    def __init__(self, config: ILQLConfig, rows: Iterable[Row]) -> None:
        """Take the mean and deviation that standardise rewards from these rows."""
        self.config = config
        rewards = [reward for row in rows for reward in rewards_of(row)]
        self._mean, self._deviation = fmean(rewards), pstdev(rewards)
        if self._deviation == 0:
            raise UsageError(
                f"data.train: every row has the reward {rewards[0]:g}, so ilql has nothing to "
                "tell apart. To imitate the rows, use sft."
            )

    def targets(self, model: Values, batch: Sequence[Example], rows: Sequence[Row]) -> Targets:
        returns = [(r - self._mean) / self._deviation for row in rows for r in rewards_of(row)]
        return {"returns": torch.tensor(returns, device=model.device)}

    def terms(self, model: Values, pieces: Sequence[Example], targets: Targets) -> Terms:
        config = self.config
        found, mask = model.action_values([text for (text,) in pieces])
        rewards = targets["returns"][:, None] * last_token(mask)
        following = F.pad(masked(found.values.detach(), mask)[:, 1:], (0, 1))
        advantages = found.target_q - found.values
        weights = torch.where(advantages < 0, 1 - config.expectile, config.expectile)
        logged = {
            "q_loss": (found.q - (rewards + config.gamma * following)[..., None]).square().sum(-1),
            "value_loss": weights * advantages.square(),
            "cql_loss": -found.q_logprobs.sum(-1),
            "policy_loss": -ratio_of(config.awac_beta * advantages.detach()) * found.logprobs,
        }
        loss = logged["q_loss"] + logged["value_loss"] + config.cql_coef * logged["cql_loss"]
        return Terms(loss + config.awac_coef * logged["policy_loss"], mask, logged)
