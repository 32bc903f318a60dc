"""Shortening the fields of a prompt, so that what surrounds them stays whole."""

from bisect import bisect_right
from collections.abc import Callable
from functools import cache

from transformers import PreTrainedTokenizerBase

from onetrunk.data.config import Side
from onetrunk.types import Ids


def shorten_to_fit(
    fields: list[str],
    encode: Callable[[list[str]], Ids],
    limit: int,
    side: Side,
    tokenizer: PreTrainedTokenizerBase,
) -> Ids | None:
    """Cuts the longest fields until `encode` gives at most `limit` ids; None if none would remain.

    The whole prompt is encoded again after a cut, so its ids are those of a real text.
    """
    edges = [_token_edges(field, tokenizer) for field in fields]

    @cache
    def capped(cap: int) -> Ids:
        return encode([_cut(text, at, cap, side) for text, at in zip(fields, edges, strict=True)])

    # A lone field fits in what the rest leaves, which saves the search for most prompts.
    room = limit - len(capped(1)) + 1
    if room < 1:
        return None
    if len(capped(room)) == limit:
        return capped(room)
    caps = range(1, limit + 1)
    return capped(bisect_right(caps, limit, key=lambda cap: len(capped(cap))))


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
