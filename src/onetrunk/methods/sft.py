"""Supervised fine-tuning: cross-entropy on the responses."""

from collections.abc import Sequence
from typing import Literal, Protocol

from onetrunk.methods.base import OfflineConfig, Terms
from onetrunk.types import Example, Mask, PerToken, Text


class SFTConfig(OfflineConfig):
    unused_keys = ("optimizer.value_head_lr_scale", "memory.cache_frozen")
    default_lr = {"full": 5e-5, "top_layers": 1e-4, "lora": 3e-4}

    name: Literal["sft"]


class Predicts(Protocol):
    def logprobs(self, texts: Sequence[Text]) -> tuple[PerToken, Mask]: ...


class SFT:
    def pieces(self, batch: Sequence[Example]) -> Sequence[Example]:
        return [[text] for example in batch for text in example]

    def divisor(self, batch: Sequence[Example]) -> int:
        return sum(text.labels for example in batch for text in example)

    def terms(self, model: Predicts, pieces: Sequence[Example]) -> Terms:
        logprobs, mask = model.logprobs([text for (text,) in pieces])
        return Terms(-logprobs, mask, {})
