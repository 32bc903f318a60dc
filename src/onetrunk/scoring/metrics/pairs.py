"""The base of the metrics whose model reads two texts at once."""

import logging
from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification

from onetrunk.core.ops.batching import token_batches
from onetrunk.engine.memory.budget import Budget
from onetrunk.model.loading import hub
from onetrunk.model.network.classifier import readable_length
from onetrunk.scoring.metrics.encoders import EncoderMetric, announce_download

logger = logging.getLogger(__name__)

Pair = tuple[str, str]

_PAIRS_AT_ONCE = 4096  # that are held as tokens; an evaluation by SummaC can have millions
# The plan counts a text for each sample, and pairs can be many more, so a pass is kept small.
_MOST_TOKENS = 2048


class PairMetric(EncoderMetric):
    """A sequence classifier in fp32, which reads in smaller passes if memory runs out."""

    title: str

    def __init__(self, key: str, name: str, device: torch.device) -> None:
        self._key = key
        self._name = name = hub.model_folder(name)
        self._device = device
        with hub.loading(f"{key}.model", name, can_trust=False):
            self._config = AutoConfig.from_pretrained(name, **hub.UNTRUSTING)
        # Else a completion could write the token that parts the two texts.
        options = {"split_special_tokens": True, "truncation_side": "right"}
        self._tokenizer = hub.load_tokenizer(f"{key}.model", name, can_trust=False, **options)
        self.context = readable_length(self._config, self._tokenizer)
        # A decoder finds a row's end by its config's pad id, and counts positions from the left.
        pad_id = getattr(self._config.get_text_config(), "pad_token_id", None)
        pads_alike = pad_id is not None and pad_id == self._tokenizer.pad_token_id
        self._can_pad = pads_alike and self._tokenizer.padding_side == "right"
        self._warned = False

    def hollow(self) -> Any:
        with hub.loading(f"{self._key}.model", self._name, can_trust=False), torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(
                deepcopy(self._config), dtype=torch.float32, **hub.UNTRUSTING
            )

    def load(self, budget: Budget) -> None:
        announce_download(self._key, self._name, self.title)
        kind = AutoModelForSequenceClassification
        model, _ = hub.load_weights(f"{self._key}.model", kind, self._name)
        model.config.get_text_config().use_cache = False
        self._model, self._budget = model.to(self._device), budget

    def _read(self, pairs: Iterable[Pair]) -> dict[Pair, list[float]]:
        """Return the model's output for each distinct pair."""
        distinct = list(dict.fromkeys(pairs))
        outputs: list[list[float]] = []
        for start in range(0, len(distinct), _PAIRS_AT_ONCE):
            inputs = self._encode(distinct[start : start + _PAIRS_AT_ONCE])
            outputs += self._budget.attempt("scoring", partial(self._forward, inputs)).tolist()
        return dict(zip(distinct, outputs, strict=True))

    def _encode(self, pairs: Sequence[Pair]) -> list[dict[str, list[int]]]:
        firsts, seconds = map(list, zip(*pairs, strict=True))
        columns = self._tokenizer(firsts, seconds, truncation=True, max_length=self.context)
        if not self._warned and max(map(len, columns["input_ids"])) == self.context:
            self._warned = True
            logger.warning(
                f"{self._key}: some pairs of texts fill the {self.context} tokens that "
                f"{self._name} reads, so the end of the longer one is not scored."
            )
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    @torch.no_grad()
    def _forward(self, inputs: Sequence[dict[str, list[int]]]) -> Tensor:
        tokens = min(self._budget.plan.micro_batch_tokens, _MOST_TOKENS) if self._can_pad else 1
        logits = torch.empty(len(inputs), self._config.num_labels)
        for batch in token_batches([len(row["input_ids"]) for row in inputs], tokens):
            rows = [inputs[at] for at in batch]
            padded = self._tokenizer.pad(rows, padding=self._can_pad, return_tensors="pt")
            logits[batch] = self._model(**padded.to(self._device)).logits.cpu()
        return self._to_outputs(logits)

    def _to_outputs(self, logits: Tensor) -> Tensor:
        return logits
