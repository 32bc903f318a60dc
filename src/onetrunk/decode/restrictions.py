"""Everything that limits which tokens can be drawn, as one allowed set."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

import torch

from onetrunk.decode.config import GenerationConfig
from onetrunk.ops.allowed import AllBut, AtMost, Bits
from onetrunk.types import Logits, SetCodec

# Given logits and the response position, sets those of the excluded tokens to minus infinity.
Restriction = Callable[[Logits, int], Logits]

_BITS_PER_ID = 32
_FIRST_NUCLEUS_GUESS = 1024


class Restrictions(NamedTuple):
    steps: list[Restriction]
    codec: SetCodec  # the smallest form that holds every set these steps can leave


def restrictions_for(
    config: GenerationConfig, stop_ids: list[int], vocabulary: int
) -> Restrictions | None:
    steps: list[Restriction] = []
    codec: SetCodec = AllBut(stop_ids)
    if config.min_new_tokens and stop_ids:
        steps.append(partial(_ban_early, ids=stop_ids, until=config.min_new_tokens))
    top_k = min(config.top_k or vocabulary, vocabulary)
    if top_k < vocabulary:
        steps.append(partial(_top_k, k=top_k))
        codec = Bits()
    if config.top_p is not None and config.top_p < 1:
        steps.append(partial(_top_p, p=config.top_p))
        codec = Bits()
    if top_k * _BITS_PER_ID <= vocabulary:
        codec = AtMost(top_k)
    return Restrictions(steps, codec) if steps else None


def _ban_early(logits: Logits, position: int, ids: list[int], until: int) -> Logits:
    if position >= until:
        return logits
    return logits.index_fill(1, torch.tensor(ids, device=logits.device), -inf)


def _top_k(logits: Logits, _position: int, k: int) -> Logits:
    best, ids = logits.topk(k, sorted=False)
    return torch.full_like(logits, -inf).scatter_(1, ids, best)


def _top_p(logits: Logits, _position: int, p: float) -> Logits:
    """Keeps the shortest run of the likeliest tokens whose mass reaches `p`."""
    probabilities = logits.softmax(-1)
    best, ids = probabilities.topk(min(_FIRST_NUCLEUS_GUESS, logits.shape[1]))
    if (best.sum(-1) < p).any():
        best, ids = probabilities.sort(descending=True)
    kept = logits.gather(1, ids).masked_fill_(best.cumsum(-1) - best >= p, -inf)
    return torch.full_like(logits, -inf).scatter_(1, ids, kept)
