"""Shortening the fields of a prompt, so that what surrounds them stays whole."""

from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Ids
from onetrunk.data.config import Side


class Fitted(NamedTuple):
    fields: list[str]
    ids: Ids


def fit(
    fields: list[str],
    encode: Callable[[list[str]], Ids],
    limit: int | None,
    side: Side,
    tokenizer: PreTrainedTokenizerBase,
) -> Fitted:
    """Cuts the longest fields until `encode` gives at most `limit` ids.

    The whole prompt is encoded again after a cut, so its ids are those of a real text.
    """
    ids = encode(fields)
    if limit is None or len(ids) <= limit:
        return Fitted(fields, ids)
    edges = [_token_edges(field, tokenizer) for field in fields]

    @cache
    def capped(cap: int) -> Fitted:
        shorter = [_cut(text, at, cap, side) for text, at in zip(fields, edges, strict=True)]
        return Fitted(shorter, encode(shorter))

    # A lone field fits in what the rest leaves, which saves the search for most prompts.
    room = limit - len(capped(1).ids) + 1
    if room < 1:
        raise UsageError(
            f"the template or the chat markers leave no room for the prompt in {limit} tokens. "
            "Raise data.max_prompt_tokens, or shorten the template."
        )
    if len(capped(room).ids) == limit:
        return capped(room)
    return capped(bisect_right(range(1, limit + 1), limit, key=lambda cap: len(capped(cap).ids)))


def first_tokens(text: str, count: int, tokenizer: PreTrainedTokenizerBase) -> str:
    return _cut(text, _token_edges(text, tokenizer), count, "end")


def _token_edges(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The character offsets between a text's tokens, both ends included."""
    encoded = tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False
    )
    count = len(encoded["input_ids"])
    if tokenizer.is_fast:
        return [0, *(end for _, end in encoded["offset_mapping"][:-1]), len(text)]
    return [0, *(len(text) * token // count for token in range(1, count)), len(text)]


def _cut(text: str, edges: list[int], keep: int, side: Side) -> str:
    if keep >= len(edges) - 1:
        return text
    head = {"start": 0, "middle": keep // 2, "end": keep}[side]
    return text[: edges[head]] + text[edges[head - keep - 1] :]
