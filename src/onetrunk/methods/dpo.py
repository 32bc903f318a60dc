"""Direct preference optimisation, with the sigmoid loss or that of IPO or SimPO."""

from collections.abc import Sequence
from typing import Literal, Protocol, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from onetrunk.core.config_base import Section
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import Example, Row, Terms
from onetrunk.methods.base import (
    GUIDANCE_KEYS,
    HEAD_KEYS,
    ONLINE_KEYS,
    OfflineConfig,
    OfflineMethod,
    PairwiseMethod,
    Targets,
    won_in_nats,
)


class FixedKLConfig(Section):
    coef: PositiveFloat = 0.1
    """β. The higher it is, the nearer the policy stays to the reference."""


class DPOConfig(OfflineConfig):
    unused_keys = (*ONLINE_KEYS, *GUIDANCE_KEYS, *HEAD_KEYS)
    default_lr = {"full": 5e-6, "top_layers": 2e-5, "lora": 5e-5}

    name: Literal["dpo"]
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """For `ipo`, h is a sum as in the paper, and not a mean over tokens. `simpo` compares mean
    log-probs and loads no reference. Its β is 2 by default."""
    kl: FixedKLConfig = Field(
        default_factory=lambda values: FixedKLConfig(coef=2 if values["loss"] == "simpo" else 0.1)
    )
    """What holds the policy near the reference."""
    target_margin: NonNegativeFloat = 0.5
    """The margin that `simpo` asks of a pair."""

    @property
    def needs_reference(self) -> bool:
        return self.loss != "simpo"

    def build(self, rows: Sequence[Row]) -> OfflineMethod:
        return DPO(self)

    @model_validator(mode="after")
    def _margin_is_simpos(self) -> Self:
        if self.loss != "simpo":
            self.refuse_keys(["target_margin"], f"loss: {self.loss}")
        return self


class Rates(Protocol):
    device: torch.device

    def totals(self, examples: Sequence[Example]) -> Tensor: ...

    def all_totals(self, examples: Sequence[Example], reference: bool) -> Tensor: ...


class DPO(PairwiseMethod):
    def __init__(self, config: DPOConfig) -> None:
        self.config = config

    def targets(self, model: Rates, batch: Sequence[Example], rows: Sequence[Row]) -> Targets:
        if self.config.loss == "simpo":
            lengths = [[text.labels for text in pair] for pair in batch]
            return {"lengths": on_device(lengths, model.device)}
        return {"reference": model.all_totals(batch, reference=True)}

    def terms(self, model: Rates, pieces: Sequence[Example], targets: Targets) -> Terms:
        config, beta, totals = self.config, self.config.kl.coef, model.totals(pieces)
        if config.loss == "simpo":
            (chosen, rejected), asked = (totals / targets["lengths"]).T, config.target_margin
        else:
            (chosen, rejected), asked = (totals - targets["reference"]).T, 0.0
        lead = chosen - rejected
        if config.loss == "ipo":
            loss = (lead - 1 / (2 * beta)).square()
        else:
            loss = -F.logsigmoid(beta * lead - asked)
        logged = {
            "accuracy": won_in_nats(lead),
            "margin": beta * lead,
            "chosen_score": beta * chosen,
            "rejected_score": beta * rejected,
        }
        return Terms(loss, torch.ones_like(loss, dtype=torch.bool), logged)
