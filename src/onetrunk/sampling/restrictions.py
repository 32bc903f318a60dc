"""Everything that limits which tokens can be drawn, as one allowed set."""

from collections.abc import Sequence
from math import ceil, inf

import torch
from torch import Tensor

from onetrunk.core.ops.allowed import AllBut, AtMost, Bits
from onetrunk.core.ops.transfer import constant
from onetrunk.core.types import Ids, Logits, SetCodec, TokenSets
from onetrunk.sampling.config import GenerationConfig, MaskConfig

_BITS_PER_ID = 32
_FIRST_NUCLEUS_GUESS = 1024
_DIGIT_BITS = 15  # two digits hold a float from 0 to 1
_WHOLE_MASS = 2**40  # summed as integers, masses do not depend on the order of a GPU's threads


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
        spare: int = 0,
    ) -> None:
        """`static` suits a CUDA graph: no shape depends on a value, and the host reads none.

        The codec has room for `spare` more tokens in each set.
        """
        self._spare = spare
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
            most += self._spare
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
        if self.is_static and among is None:
            is_kept = find_nucleus(probabilities, p)
            if at_least > 1:
                is_kept.scatter_(1, logits.topk(min(at_least, most), sorted=False).indices, True)
            return logits.where(is_kept, -inf)
        count = most if self.is_static else min(max(_FIRST_NUCLEUS_GUESS, at_least), most)
        best, ids = probabilities.topk(count)
        while count < most and (best.sum(-1) < p).any():
            count = min(8 * count, most)
            best, ids = probabilities.topk(count)
        is_beyond = best.cumsum(-1) - best >= p
        is_beyond[:, :at_least].zero_()
        kept = logits.gather(1, ids).masked_fill_(is_beyond, -inf)
        return torch.full_like(logits, -inf).scatter_(1, ids, kept)


def find_nucleus(probabilities: Logits, p: float) -> TokenSets:
    """Mark the fewest of the likeliest tokens whose mass reaches `p`, without a sort.

    Positive floats are ordered as their bits are. So the least probability in the nucleus is found
    one digit at a time, from the mass that each value of that digit has.
    """
    bits, masses = probabilities.view(torch.int32), (probabilities * _WHOLE_MASS).long()
    largest = 2**_DIGIT_BITS - 1
    high = (bits >> _DIGIT_BITS).clamp_(0, largest)  # NaN would be beyond that
    first, missing = _find_digit(high, masses, ceil(p * _WHOLE_MASS))
    second, missing = _find_digit(bits & largest, masses.mul_(high == first), missing)
    least = ((first << _DIGIT_BITS) + second).int()
    is_tied, each = bits == least, (least.view(torch.float32) * _WHOLE_MASS).long().clamp_(min=1)
    is_needed = is_tied.cumsum(-1, dtype=torch.int32) <= (missing + each - 1) // each
    return (bits > least) | (is_tied & is_needed)


def _find_digit(digits: Tensor, masses: Tensor, wanted: Tensor | int) -> tuple[Tensor, Tensor]:
    """Find each row's digit at which the mass from the top reaches `wanted`, and its part of it."""
    below = masses.new_zeros(len(masses), 2**_DIGIT_BITS).scatter_add_(1, digits, masses).cumsum(-1)
    above = below[:, -1:] - below
    digit = (above >= wanted).sum(-1, keepdim=True)
    return digit, wanted - above.gather(1, digit)


def _keep_top_k(logits: Logits, k: int) -> Logits:
    best, ids = logits.topk(k, sorted=False)
    return torch.full_like(logits, -inf).scatter_(1, ids, best)
