"""A sequence classifier, read through its own forward pass so that an export scores the same."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, Cache

from onetrunk.core.errors import try_or_none
from onetrunk.core.ops.batching import pad, token_batches
from onetrunk.core.ops.transfer import take_rows
from onetrunk.core.types import FrozenStates, Ids, Text
from onetrunk.model.kv_cache.cache import Caching
from onetrunk.model.kv_cache.prefixes import (
    Prefixes,
    build_continuation,
    prefix_length,
    record_prefixes,
    use_prefixes,
)
from onetrunk.model.loading import hub
from onetrunk.model.network.anatomy import (
    find_long_ropes,
    first_ordinary_id,
    stack_of,
    text_backbone,
)
from onetrunk.model.network.network import Root
from onetrunk.model.patches.long_rope import LongRope

logger = logging.getLogger(__name__)


class Classifier(Root):
    learns_from_prompts = True

    def __init__(self, key: str, model: Any, tolerance: float, is_legacy: bool) -> None:
        super().__init__()
        self.model = model.eval()
        self._config = model.config.get_text_config()
        self._pad_id = getattr(self._config, "pad_token_id", None)
        self._tolerance = tolerance
        self._long_rope = LongRope(model, () if is_legacy else find_long_ropes(model))
        self._caching = Caching.of(model.base_model)
        self.prefixes: Prefixes | None = None
        self._pads = self._ignores_padding()
        if not self._pads:
            logger.warning(f"{key}: padding changes its scores, so it reads one text at a time.")

    def head_parameters(self) -> Iterable[nn.Parameter]:
        return hub.head_weights(self.model).values()

    def logits(self, texts: Sequence[Ids], batch_tokens: int, calls: int = 0) -> Tensor:
        """Score the texts in at least `calls` forward passes, to keep sharded ranks in step."""
        batches = self.batches(texts, batch_tokens)
        order = [index for batch in batches for index in batch]
        batches += [batches[-1][-1:]] * (calls - len(batches))
        parts = [self._padded_logits([texts[index] for index in batch]) for batch in batches]
        return take_rows(torch.cat(parts), sorted(range(len(order)), key=order.__getitem__))

    def batches(self, texts: Sequence[Ids], batch_tokens: int) -> list[list[int]]:
        groups: dict[int, list[int]] = {}
        for index, ids in enumerate(texts):
            groups.setdefault(self._group(ids), []).append(index)
        budget = batch_tokens if self._pads else 1
        return [
            [group[at] for at in batch]
            for group in groups.values()
            for batch in token_batches([len(texts[index]) for index in group], budget)
        ]

    def _group(self, ids: Ids) -> int:
        """Return a batching key: an encoder-decoder needs as many EOS tokens in every row."""
        return ids.count(self._config.eos_token_id) if self.model.config.is_encoder_decoder else 0

    def read_prompts(self, prompts: list[Ids], frozen: list[FrozenStates]) -> Prefixes:
        def run(ids: list[Ids], cache: Cache) -> Tensor:
            return self._padded_logits(ids, **self._caching.options(cache))

        return record_prefixes(prompts, self._depth, run)

    def score_continuations(self, texts: Sequence[Text]) -> Tensor:
        """Score one micro-batch, continuing from its cached prompts."""
        assert self.prefixes is not None
        rows = [text.ids[prefix_length(text.prompt) :] for text in texts]
        prompts, lengths = [text.prompt for text in texts], list(map(len, rows))
        cache, mask, positions = build_continuation(self.prefixes, prompts, lengths, self._depth)
        placed = {"position_ids": positions} if self._caching.takes_positions else {}
        # Not every classifier hands positions on to its backbone.
        with self.model.base_model.register_forward_pre_hook(
            lambda _module, args, given: (args, given | placed),
            with_kwargs=True,
        ):
            return self._padded_logits(rows, attention_mask=mask, **self._caching.options(cache))

    @torch.no_grad()
    def can_share_prompts(self) -> bool:
        """Whether a text scores the same when its beginning is read apart."""
        ids = probe_ids(self.model, 9)
        texts = [Text(ids[:6], ids[6:], []), Text(ids[:6], ids[:1], []), Text(ids[7:], ids[:5], [])]
        alone = torch.cat([self._padded_logits([text.ids]) for text in texts])

        def agrees() -> bool:
            with use_prefixes([self], [self.read_prompts([ids[:6], ids[7:]], [])]):
                return self._agree(alone, self.score_continuations(texts))

        return bool(try_or_none(agrees, "Sharing prompts"))

    @property
    def _depth(self) -> int:
        return len(stack_of(text_backbone(self.model)) or ())

    def _padded_logits(self, texts: list[Ids], **options: Any) -> Tensor:
        ids, mask = pad(texts, self.model.device, filler=self._filler(texts))
        with self._long_rope.by_row(self._long_rope.lengths(map(len, texts), ids.device)):
            output = self.model(**{"input_ids": ids, "attention_mask": mask, **options})
        return output.logits.float()

    def _filler(self, texts: list[Ids]) -> int:
        if self._pad_id is not None:
            return self._pad_id
        # Decoders read the last token that is not the pad id, so borrow an id that ends no row.
        self._config.pad_token_id = min(set(range(len(texts) + 1)) - {ids[-1] for ids in texts})
        return self._config.pad_token_id

    @torch.no_grad()
    def _ignores_padding(self) -> bool:
        short, long = probe_ids(self.model, 2), probe_ids(self.model, 9)
        return self._agree(self._padded_logits([short])[0], self._padded_logits([short, long])[0])

    def _agree(self, plain: Tensor, other: Tensor) -> bool:
        return bool((plain - other).abs().max() <= self._tolerance * (1 + plain.abs().max()))


class ClassifierPass:
    def __init__(self, texts: Sequence[Ids], batch_tokens: int, calls: int = 0) -> None:
        self._calls = calls
        self._texts = texts
        self._batch_tokens = batch_tokens

    def run(self, network: Classifier) -> Tensor:
        return network.logits(self._texts, self._batch_tokens, self._calls)


class CompletionScorePass:
    def __init__(self, texts: Sequence[Text]) -> None:
        self._texts = texts

    def run(self, network: Classifier) -> Tensor:
        return network.score_continuations(self._texts)


def output_layer(model: Any) -> tuple[str, nn.Linear | None]:
    """Return the path of the head's last linear layer, and the layer."""
    in_head = hub.head_weights(model)
    layers = [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and f"{path}.weight" in in_head
    ]
    return layers[-1] if layers else ("", None)


def probe_ids(model: Any, count: int) -> Ids:
    special = [getattr(model.config, f"{name}_token_id", None) for name in ("pad", "eos")]
    first = first_ordinary_id(model) + 5
    ids = [token for token in range(first, first + count + 2) if token not in special][:count]
    return [*ids, model.config.eos_token_id] if model.config.is_encoder_decoder else ids


def readable_length(config: Any, tokenizer: Any) -> int:
    """The most tokens that a classifier takes, found without its weights."""
    positions = hub.context_length(config, "encoder") or 2**31
    with torch.device("meta"), suppress(ValueError):  # remote code has no class yet
        for name, table in AutoModel.from_config(
            deepcopy(config), trust_remote_code=False
        ).named_modules():
            if (
                name.endswith("position_embeddings")
                and getattr(table, "padding_idx", None) is not None
            ):
                positions -= table.padding_idx + 1  # RoBERTa counts from after its pad id
    return min(positions, tokenizer.model_max_length)
