"""Kahneman-Tversky optimisation: learning from responses that are each marked good or bad."""

import logging
from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

import torch
from pydantic import Field, PositiveFloat

from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import Example, Row, Terms, Text
from onetrunk.data.columns.purposes import labels_of
from onetrunk.methods.base import (
    GUIDANCE_KEYS,
    HEAD_KEYS,
    ONLINE_KEYS,
    OfflineConfig,
    OfflineMethod,
    Targets,
    won_in_nats,
)
from onetrunk.methods.dpo import DPOConfig, FixedKLConfig, Rates

logger = logging.getLogger(__name__)

_LOPSIDED = 2  # times as much weight on one label as on the other


class KTOConfig(OfflineConfig):
    unused_keys = (*ONLINE_KEYS, *GUIDANCE_KEYS, *HEAD_KEYS)
    default_lr = DPOConfig.default_lr

    name: Literal["kto"]
    batch_size: Annotated[int, Field(ge=2)] = 16
    kl: FixedKLConfig = FixedKLConfig()
    """What holds the policy near the reference."""
    good_weight: PositiveFloat = 1.0
    """λ₊, the weight of a row whose `label` is true."""
    bad_weight: PositiveFloat = 1.0
    """λ₋, the weight of a row whose `label` is false."""

    @property
    def needs_reference(self) -> bool:
        return True

    def build(self, rows: Sequence[Row]) -> OfflineMethod:
        labels = [label for row in rows for label in labels_of(row)]
        good, bad = labels.count(True), labels.count(False)
        lighter, heavier = sorted([good * self.good_weight, bad * self.bad_weight])
        if heavier > _LOPSIDED * lighter:
            logger.warning(
                f"data.train has {good:,} good responses and {bad:,} bad ones. kto learns best if "
                "both kinds weigh about as much in all. See method.good_weight and bad_weight."
            )
        return KTO(self)


class Fits(Rates, Protocol):
    def fit_to_context(self, text: Text) -> Text: ...


class KTO(OfflineMethod):
    def __init__(self, config: KTOConfig) -> None:
        self.config = config

    def divisor(self, batch: Sequence[Example]) -> int:
        return sum(map(len, batch))

    def targets(self, model: Fits, batch: Sequence[Example], rows: Sequence[Row]) -> Targets:
        pieces = self.pieces(batch)
        reference = model.all_totals(pieces, reference=True)[:, 0]
        baseline = torch.zeros_like(reference)
        if crossed := [[model.fit_to_context(t)] for t in mismatch([text for (text,) in pieces])]:
            drift = model.all_totals(crossed, False) - model.all_totals(crossed, reference=True)
            baseline += drift.mean().clamp(min=0)
        signs = [1 if is_good else -1 for row in rows for is_good in labels_of(row)]
        sign = on_device(signs, model.device)
        return {"reference": reference, "baseline": baseline, "sign": sign}

    def terms(self, model: Fits, pieces: Sequence[Example], targets: Targets) -> Terms:
        config, beta, sign = self.config, self.config.kl.coef, targets["sign"]
        score = beta * (model.totals(pieces)[:, 0] - targets["reference"])
        baseline = beta * targets["baseline"]
        margin = sign * (score - baseline)
        loss = torch.where(sign > 0, config.good_weight, config.bad_weight) * (-margin).sigmoid()
        accuracy = won_in_nats(margin / beta)
        logged = {"accuracy": accuracy, "margin": margin, "score": score, "baseline": baseline}
        return Terms(loss, torch.ones_like(loss, dtype=torch.bool), logged)


def mismatch(texts: Sequence[Text]) -> list[Text]:
    """Give each prompt the response of the nearest text before it that has another prompt."""
    other = next((text for text in reversed(texts) if text.prompt != texts[0].prompt), None)
    if other is None:  # then the texts are each other's already, unless one is alone
        return list(texts) if len(texts) > 1 else []
    crossed = []
    for before, text in zip([other, *texts], texts, strict=False):
        other = other if before.prompt == text.prompt else before
        crossed.append(other._replace(prompt=text.prompt))
    return crossed
