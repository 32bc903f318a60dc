"""Everything that limits which tokens can be drawn, as one allowed set."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from onetrunk.core.ops.allowed import AllBut, AtMost, Bits
from onetrunk.core.ops.transfer import constant
from onetrunk.core.types import Ids, Logits, SetCodec
from onetrunk.sampling.config import GenerationConfig, MaskConfig

_BITS_PER_ID = 32
_FIRST_NUCLEUS_GUESS = 1024


class Restrictions:
    """Filters logits by the ban on early stops, the mask policy, top-k and top-p, in order."""

    def __init__(
        self,
        config: GenerationConfig,
        stop_ids: Ids,
        vocabulary: int,
        mask: MaskConfig | None = None,
        special_ids: Sequence[int] = (),
        static: bool = False,
    ) -> None:
        """`static` suits a CUDA graph: no shape depends on a value, and the host reads none."""
        self.mask = mask
        self._vocabulary = vocabulary
        self._stop_ids = tuple(stop_ids)
        self.is_static = static
        self._banned_until = config.min_new_tokens if stop_ids else 0
        self._never_masked = tuple({*stop_ids, *(i for i in special_ids if i < vocabulary)})
        self._top_k = config.top_k if config.top_k and config.top_k < vocabulary else None
        self._top_p = config.top_p if config.top_p != 1 else None

    @property
    def codec(self) -> SetCodec | None:
        """The most compact encoding of the allowed sets, or None if all tokens are allowed."""
        most = self._top_k or self._vocabulary
        if self.mask and self.mask.top_k:
            most = min(most, self.mask.top_k + len(self._never_masked))
        if self.mask or self._top_k or self._top_p:
            return AtMost(most) if most * _BITS_PER_ID <= self._vocabulary else Bits()
        return AllBut(self._stop_ids) if self._banned_until else None

    def __call__(
        self, logits: Logits, mask_logits: Logits | None, position: Tensor | int
    ) -> Logits:
        """Set the logit of each excluded token to minus infinity."""
        logits = self._ban_early_stops(logits, position)
        if self.mask is not None:
            assert mask_logits is not None
            # A banned stop takes no place in the mask, which could otherwise leave nothing to draw.
            liked = self._ban_early_stops(mask_logits.float(), position)
            is_masked = self._keep_likeliest(liked, self.mask).isneginf()
            is_masked.index_fill_(1, constant(self._never_masked, logits.device), False)
            logits = logits.masked_fill(is_masked, -inf)
        if self._top_k:
            logits = _keep_top_k(logits, self._top_k)
        return self._keep_top_p(logits, self._top_p, self._top_k) if self._top_p else logits

    def _ban_early_stops(self, logits: Logits, position: Tensor | int) -> Logits:
        if not self._banned_until:
            return logits
        stops = constant(self._stop_ids, logits.device)
        is_early = torch.full_like(stops, self._banned_until) > position
        return logits.index_copy(1, stops, logits[:, stops].masked_fill_(is_early, -inf))

    def _keep_likeliest(self, logits: Logits, mask: MaskConfig) -> Logits:
        if mask.top_k is not None:
            return _keep_top_k(logits, mask.top_k)
        assert mask.top_p is not None
        return self._keep_top_p(logits, mask.top_p, at_least=mask.min_tokens)

    def _keep_top_p(
        self, logits: Logits, p: float, among: int | None = None, at_least: int = 1
    ) -> Logits:
        """Keep the fewest of the likeliest tokens whose mass reaches `p`."""
        probabilities, most = logits.softmax(-1), among or logits.shape[1]
        count = most if self.is_static else min(max(_FIRST_NUCLEUS_GUESS, at_least), most)
        best, ids = probabilities.topk(count)
        while count < most and (best.sum(-1) < p).any():
            count = min(8 * count, most)
            best, ids = probabilities.topk(count)
        is_beyond = best.cumsum(-1) - best >= p
        is_beyond[:, :at_least].zero_()
        kept = logits.gather(1, ids).masked_fill_(is_beyond, -inf)
        return torch.full_like(logits, -inf).scatter_(1, ids, kept)


def _keep_top_k(logits: Logits, k: int) -> Logits:
    best, ids = logits.topk(k, sorted=False)
    return torch.full_like(logits, -inf).scatter_(1, ids, best)
