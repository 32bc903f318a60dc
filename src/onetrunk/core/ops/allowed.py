"""Three compact encodings of the set of tokens that could be sampled at a position."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from onetrunk.core.ops.transfer import constant
from onetrunk.core.types import TokenSets


@dataclass(frozen=True)
class AllBut:
    """For sets that can lack only the given ids: a flag for each of them."""

    ids: tuple[int, ...]

    def pack(self, allowed: TokenSets) -> Tensor:
        return allowed.index_select(1, constant(self.ids, allowed.device))

    def unpack(self, packed: Tensor, vocabulary: int) -> TokenSets:
        allowed = packed.new_ones(len(packed), vocabulary)
        return allowed.index_copy_(1, constant(self.ids, packed.device), packed)


@dataclass(frozen=True)
class AtMost:
    """For sets of at most `size` tokens: their ids, the first repeated to fill the row."""

    size: int

    def pack(self, allowed: TokenSets) -> Tensor:
        present, ids = allowed.to(torch.uint8).topk(self.size)
        return torch.where(present.bool(), ids, ids[:, :1]).int()

    def unpack(self, packed: Tensor, vocabulary: int) -> TokenSets:
        allowed = packed.new_zeros(len(packed), vocabulary, dtype=torch.bool)
        return allowed.scatter_(1, packed.long(), True)


@dataclass(frozen=True)
class Bits:
    """For any set: a bit for each token."""

    def pack(self, allowed: TokenSets) -> Tensor:
        octets = F.pad(allowed, (0, -allowed.shape[1] % 8)).unflatten(1, (-1, 8))
        return (octets * _bit_values(allowed.device)).sum(-1, dtype=torch.uint8)

    def unpack(self, packed: Tensor, vocabulary: int) -> TokenSets:
        return (packed[..., None] & _bit_values(packed.device)).flatten(1)[:, :vocabulary].bool()


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)
