"""Reward modelling: the Bradley-Terry loss on pairs."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from onetrunk.core.types import Example, PerSequence, Row, Terms, Text
from onetrunk.methods.base import (
    ONLINE_KEYS,
    OfflineConfig,
    OfflineMethod,
    PairwiseMethod,
    Targets,
    won,
)


class RewardModellingConfig(OfflineConfig):
    unused_keys = (
        "rewards",
        "generation",
        "evaluation.metrics",
        "evaluation.generation",
        *("evaluation.samples", "evaluation.pass_by", "evaluation.pass_score"),
        "memory.sampling_tokens",
        "memory.sampling_copy",
        "memory.head_tokens",
        *ONLINE_KEYS,
        "memory.keep_gathered",
    )
    default_lr = {"full": 2e-5, "top_layers": 5e-5, "lora": 2e-4}

    name: Literal["reward"]
    zero_point: Literal["chosen", "both", "none"] = "chosen"
    """The responses whose scores average 0."""
    zero_point_pairs: PositiveInt = 512
    """The most training pairs over which that average is taken."""

    def build(self, rows: Sequence[Row]) -> OfflineMethod:
        return RewardModelling()


class Scores(Protocol):
    def scores(self, texts: Sequence[Text]) -> PerSequence: ...


class RewardModelling(PairwiseMethod):
    def terms(self, model: Scores, pieces: Sequence[Example], targets: Targets) -> Terms:
        chosen, rejected = model.scores([text for pair in pieces for text in pair]).view(-1, 2).T
        return self.terms_of(chosen - rejected)

    def terms_of(self, margins: Tensor) -> Terms:
        logged = {"accuracy": won(margins), "margin": margins}
        return Terms(-F.logsigmoid(margins), torch.ones_like(margins, dtype=torch.bool), logged)
