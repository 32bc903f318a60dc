"""Supervised fine-tuning: cross-entropy on the responses."""

from collections.abc import Sequence
from typing import Literal, Protocol

from onetrunk.core.types import Example, Mask, PerToken, Row, Terms, Text
from onetrunk.methods.base import (
    GUIDANCE_KEYS,
    HEAD_KEYS,
    ONLINE_KEYS,
    OfflineConfig,
    OfflineMethod,
    Targets,
)


class SFTConfig(OfflineConfig):
    unused_keys = (*ONLINE_KEYS, "memory.share_prompts", *GUIDANCE_KEYS, *HEAD_KEYS)
    default_lr = {"full": 5e-5, "top_layers": 1e-4, "lora": 3e-4}

    name: Literal["sft"]

    def build(self, rows: Sequence[Row]) -> OfflineMethod:
        return SFT()


class Predicts(Protocol):
    def logprobs(self, texts: Sequence[Text]) -> tuple[PerToken, Mask]: ...


class SFT(OfflineMethod):
    def terms(self, model: Predicts, pieces: Sequence[Example], targets: Targets) -> Terms:
        return self.terms_of(*model.logprobs([text for (text,) in pieces]))

    def terms_of(self, logprobs: PerToken, mask: Mask) -> Terms:
        return Terms(-logprobs, mask, {})
