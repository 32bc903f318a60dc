"""Running many texts through a model in micro-batches: to read them, or for one gradient."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from onetrunk.core.ops.advantages import masked
from onetrunk.core.ops.transfer import take_rows
from onetrunk.core.types import Example, FrozenStates, Metrics, Terms
from onetrunk.engine import ranks
from onetrunk.engine.backends.base import Engine
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import Plan
from onetrunk.engine.splitting import (
    Piece,
    assign_by_prompt,
    batches_of,
    equalise_passes,
    groups_of,
    pieces_of,
    rounds_of,
)
from onetrunk.model.kv_cache.prefixes import (
    PromptBackwardPass,
    PromptPass,
    PromptReader,
    use_prefixes,
)
from onetrunk.model.network.network import Root

Result = TypeVar("Result")


class ModelRunner(ABC):
    """A policy or a reward model on its engine."""

    network: Root
    engine: Engine
    model: Any

    def __init__(self, budget: Budget, tokenizer: Any) -> None:
        self.budget = budget
        self.tokenizer = tokenizer
        self.job = budget.job
        self.numerics = budget.job.model.numerics
        self.device = self.numerics.device

    @property
    def plan(self) -> Plan:
        """It changes when memory runs out."""
        return self.budget.plan

    @property
    @abstractmethod
    def fast_paths(self) -> dict[str, bool]: ...

    @property
    @abstractmethod
    def learners(self) -> Sequence[PromptReader]:
        """The models that an update runs."""

    @abstractmethod
    def save(self, folder: Path, is_skeleton: bool = False) -> None:
        """Write the model. A skeleton is one that a checkpoint's weights can be loaded into."""

    def pieces(self, examples: Sequence[Example]) -> list[Piece]:
        return pieces_of(examples, self.fast_paths.get("shared_prompts", False))

    def read(
        self,
        pieces: Sequence[Piece],
        work: Callable[[list[int]], Result],
        readers: Sequence[PromptReader],
        shares: list[list[int]] | None = None,
        frozen: Sequence[FrozenStates] | None = None,
        within: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> list[tuple[list[int], Result]]:
        """Each micro-batch and what `work` makes of it, without gradients, from all processes."""

        def own(share: list[int]) -> list[tuple[list[int], Result]]:
            found, tokens = [], self.plan.micro_batch_tokens
            with within():
                for groups in rounds_of(pieces, share, tokens):
                    batches = batches_of(pieces, groups, tokens)
                    opening = prompt_pass_for(readers, pieces, batches, frozen)
                    prefixes = self.engine.forward(opening) if opening.readers else []
                    with use_prefixes(opening.readers, prefixes):
                        found += [(batch, work(batch)) for batch in batches]
            return found

        shares = shares or assign_by_prompt(pieces, ranks.world.count)
        results = self.engine.weight_store.read(self.budget, "scoring", shares, own)
        return [part for _, parts in results for part in parts]


def prompt_pass_for(
    readers: Sequence[PromptReader],
    pieces: Sequence[Piece],
    batches: Sequence[list[int]],
    frozen: Sequence[FrozenStates] | None,
) -> PromptPass:
    """The pass that opens the round of these micro-batches. It has no readers if none is due."""
    if pieces[0].prompt is None:
        return PromptPass([], [], [])
    firsts = [group[0] for group in groups_of(pieces, (i for batch in batches for i in batch))]
    prompts = [list(pieces[index].prompt or ()) for index in firsts]
    return PromptPass(readers, prompts, [frozen[index] for index in firsts] if frozen else [])


class GradientAccumulator:
    def __init__(
        self,
        runner: ModelRunner,
        examples: Sequence[Example],
        divisor: Tensor | int,
        owner_ranks: Sequence[int] | None = None,
    ) -> None:
        """The texts of an example stay in one micro-batch."""
        self._runner = runner
        self._engine = runner.engine
        self._divisor = divisor
        self._sums: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._pieces = pieces = runner.pieces(examples)
        # One process may have run out of memory.
        budget = min(ranks.all_gather_int(runner.plan.micro_batch_tokens))
        shares = assign_by_prompt(pieces, ranks.world.count, owner_ranks)
        self._rounds = equalise_passes(pieces, shares, budget)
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
            opening = prompt_pass_for(self._runner.learners, self._pieces, batches, frozen)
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
    def _after(self, opening: PromptPass, closes: bool, ends: bool) -> Iterator[None]:
        """The rows' backward passes stop at their prompts, and one more goes through those."""
        if not opening.readers:
            yield
            return
        engine = self._engine
        engine.next_pass(is_last=False)
        # Sharded weights would stay gathered as long as the graph lives, so it is built later.
        keeps_graph = closes and not self._runner.plan.is_sharded
        read = engine.forward(opening) if keeps_graph else engine.look_ahead(opening)
        for prefixes in read:
            prefixes.drop_last()
        leaves = [prefixes.detached() for prefixes in read]
        with use_prefixes(opening.readers, leaves):
            yield
        if closes:
            engine.next_pass(is_last=ends)
            engine.backward(
                engine.forward(PromptBackwardPass(read if keeps_graph else opening, leaves))
            )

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
        sums = dict(
            zip(self._sums, map(sum, zip(*ranks.all_gather(own), strict=True)), strict=True)
        )
        loss, count = sums.pop("loss"), sums.pop("count")
        return {"loss": loss} | {name: total / count for name, total in sums.items()}


def take_targets(targets: Mapping[str, Tensor], indices: list[int]) -> dict[str, Tensor]:
    return {name: take_rows(target, indices) for name, target in targets.items()}
