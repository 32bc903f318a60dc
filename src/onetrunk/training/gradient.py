"""One optimizer batch's gradient, gathered over micro-batches under one divisor."""

from collections import defaultdict

import torch
from torch import Tensor

from onetrunk.methods.base import Terms
from onetrunk.ops.estimates import masked
from onetrunk.runtime.engine import Engine
from onetrunk.types import Metrics


class Gradient:
    def __init__(self, engine: Engine, divisor: Tensor | int) -> None:
        self._engine = engine
        self._divisor = divisor
        self._sums: defaultdict[str, list[Tensor]] = defaultdict(list)

    def add(self, terms: Terms) -> None:
        self._engine.backward(masked(terms.loss, terms.mask).sum() / self._divisor)
        for name, values in {"loss": terms.loss, **terms.logged}.items():
            self._sums[name].append(masked(values.detach(), terms.mask).sum() / self._divisor)

    def means(self) -> Metrics:
        totals = torch.stack([torch.stack(parts).sum() for parts in self._sums.values()])
        return dict(zip(self._sums, totals.tolist(), strict=True))
