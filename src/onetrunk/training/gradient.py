"""One optimizer batch's gradient, gathered over micro-batches and processes under one divisor."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from onetrunk import ranks
from onetrunk.methods.base import Terms
from onetrunk.ops.estimates import masked
from onetrunk.ranks.dealing import equal_passes, shares_of
from onetrunk.runtime.engines.base import Engine
from onetrunk.types import Metrics


class Gradient:
    """Call `add` with the terms of each of `micro_batches`, which index `sizes`."""

    def __init__(
        self,
        engine: Engine,
        divisor: Tensor | int,
        sizes: Sequence[int],
        budget: int,
        homes: Sequence[int] | None = None,
    ) -> None:
        self._engine = engine
        self._divisor = divisor
        self._sums: defaultdict[str, list[Tensor]] = defaultdict(list)
        budget = min(ranks.gathered_numbers(budget))  # one may have run out of memory
        self._passes = equal_passes(sizes, shares_of(sizes, homes), budget)
        # Engines need as many passes of each process, so one without rows reads this for nothing.
        self._filler = [min(range(len(sizes)), key=sizes.__getitem__)]
        self._counts = True

    @property
    def shares(self) -> list[list[int]]:
        """What each process will read."""
        return [
            sorted({index for batch in own for index in batch or self._filler})
            for own in self._passes
        ]

    def micro_batches(self) -> Iterator[list[int]]:
        for batch in self._engine.in_turn(self._passes[ranks.world.rank]):
            self._counts = bool(batch)
            yield batch or self._filler

    def add(self, terms: Terms) -> None:
        mask = terms.mask if self._counts else torch.zeros_like(terms.mask)
        self._engine.backward(masked(terms.loss, mask).sum() / self._divisor)
        for name, values in {"loss": terms.loss, **terms.logged}.items():
            self._sums[name].append(masked(values.detach(), mask).sum() / self._divisor)

    def means(self) -> Metrics:
        own = torch.stack([torch.stack(parts).sum() for parts in self._sums.values()]).tolist()
        totals = map(sum, zip(*ranks.gathered(own), strict=True))
        return dict(zip(self._sums, totals, strict=True))
