"""Direct preference optimisation, with the sigmoid loss or that of IPO."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from onetrunk.core.config_base import Section
from onetrunk.core.types import Example, Row, Terms
from onetrunk.methods.base import (
    GUIDANCE_KEYS,
    HEAD_KEYS,
    ONLINE_KEYS,
    OfflineConfig,
    OfflineMethod,
    PairwiseMethod,
    Targets,
    won,
)


class FixedKLConfig(Section):
    coef: PositiveFloat = 0.1
    """β. The higher it is, the nearer the policy stays to the reference."""


class DPOConfig(OfflineConfig):
    unused_keys = (*ONLINE_KEYS, *GUIDANCE_KEYS, *HEAD_KEYS)
    default_lr = {"full": 5e-6, "top_layers": 2e-5, "lora": 5e-5}

    name: Literal["dpo"]
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """For `ipo`, h is a sum as in the paper, and not a mean over tokens."""
    kl: FixedKLConfig = FixedKLConfig()
    """What holds the policy near the reference."""

    def build(self, rows: Sequence[Row]) -> OfflineMethod:
        return DPO(self)


class Rates(Protocol):
    def totals(self, examples: Sequence[Example]) -> Tensor: ...

    def all_totals(self, examples: Sequence[Example], reference: bool) -> Tensor: ...


class DPO(PairwiseMethod):
    def __init__(self, config: DPOConfig) -> None:
        self.config = config

    def targets(self, model: Rates, batch: Sequence[Example], rows: Sequence[Row]) -> Targets:
        return {"reference": model.all_totals(batch, reference=True)}

    def terms(self, model: Rates, pieces: Sequence[Example], targets: Targets) -> Terms:
        beta = self.config.kl.coef
        chosen, rejected = (model.totals(pieces) - targets["reference"]).T
        lead = chosen - rejected
        if self.config.loss == "ipo":
            loss = (lead - 1 / (2 * beta)).square()
        else:
            loss = -F.logsigmoid(beta * lead)
        logged = {
            "accuracy": won(lead),
            "margin": beta * lead,
            "chosen_score": beta * chosen,
            "rejected_score": beta * rejected,
        }
        return Terms(loss, torch.ones_like(loss, dtype=torch.bool), logged)
