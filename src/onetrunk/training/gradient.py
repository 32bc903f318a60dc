"""One optimizer batch's gradient, gathered over micro-batches and processes under one divisor."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from onetrunk import ranks
from onetrunk.methods.base import Terms
from onetrunk.model.prefixes import HandingBack, ReadingPrompts, continuing
from onetrunk.ops.estimates import masked
from onetrunk.ranks.dealing import dealt_by_prompt, equal_passes
from onetrunk.trainees.base import Trainee, reading_prompts
from onetrunk.types import Example, FrozenStates, Metrics


class Gradient:
    def __init__(
        self,
        trainee: Trainee,
        examples: Sequence[Example],
        divisor: Tensor | int,
        homes: Sequence[int] | None = None,
    ) -> None:
        """The texts of an example stay in one micro-batch."""
        self._trainee = trainee
        self._engine = trainee.engine
        self._divisor = divisor
        self._sums: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._pieces = pieces = trainee.pieces(examples)
        # One process may have run out of memory.
        budget = min(ranks.gathered_numbers(trainee.budget.plan.micro_batch_tokens))
        shares = dealt_by_prompt(pieces, ranks.world.count, homes)
        self._rounds = equal_passes(pieces, shares, budget)
        self._least = min(range(len(pieces)), key=lambda at: pieces[at].shared + pieces[at].tokens)

    @property
    def shares(self) -> list[list[int]]:
        """What each process will read."""
        return [
            sorted({index for own in rounds for batch in self._filled(own) for index in batch})
            for rounds in zip(*self._rounds, strict=True)
        ]

    def gather(
        self, terms_of: Callable[[list[int]], Terms], frozen: Sequence[FrozenStates] | None = None
    ) -> Metrics:
        """Returns the loss, and the mean of each logged term under its mask."""
        for together in self._rounds:
            own = together[ranks.world.rank]
            batches, ends = self._filled(own), together is self._rounds[-1]
            opening = reading_prompts(self._trainee.learners, self._pieces, batches, frozen)
            closes = any(reader.learns_from_prompts for reader in opening.readers)
            with self._after(opening, closes, ends):
                for at, batch in enumerate(batches):
                    self._engine.next_pass(is_last=ends and not closes and at + 1 == len(own))
                    self._add(terms_of(batch), counts=bool(own[at]))
        return self._means()

    def _filled(self, batches: list[list[int]]) -> list[list[int]]:
        """Engines need as many passes of each process, so an empty one reads a row for nothing."""
        return [batch or batches[0][-1:] or [self._least] for batch in batches]

    @contextmanager
    def _after(self, opening: ReadingPrompts, closes: bool, ends: bool) -> Iterator[None]:
        """The rows' backward passes stop at their prompts, and one more goes through those."""
        if not opening.readers:
            yield
            return
        engine = self._engine
        engine.next_pass(is_last=False)
        # Sharded weights would stay gathered as long as the graph lives, so it is built later.
        keeps_graph = closes and not self._trainee.budget.plan.is_sharded
        read = engine.forward(opening) if keeps_graph else engine.look_ahead(opening)
        for prefixes in read:
            prefixes.drop_last()
        leaves = [prefixes.detached() for prefixes in read]
        with continuing(opening.readers, leaves):
            yield
        if closes:
            engine.next_pass(is_last=ends)
            engine.backward(engine.forward(HandingBack(read if keeps_graph else opening, leaves)))

    def _add(self, terms: Terms, counts: bool) -> None:
        mask = terms.mask if counts else torch.zeros_like(terms.mask)
        loss = masked(terms.loss, mask).sum() / self._divisor
        self._engine.backward(loss)
        self._sums["loss"].append(loss.detach())
        self._sums["count"].append(mask.sum().float())
        for name, values in terms.logged.items():
            self._sums[name].append(masked(values.detach(), mask).sum())

    def _means(self) -> Metrics:
        own = torch.stack([torch.stack(parts).sum() for parts in self._sums.values()]).tolist()
        sums = dict(zip(self._sums, map(sum, zip(*ranks.gathered(own), strict=True)), strict=True))
        loss, count = sums.pop("loss"), sums.pop("count")
        return {"loss": loss} | {name: total / count for name, total in sums.items()}
