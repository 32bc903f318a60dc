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
    equalise_passes,
    group_by_prompt,
    make_pieces,
    split_batches,
    split_rounds,
)
from onetrunk.model.kv_cache.prefixes import (
    Prefixes,
    PromptBackwardPass,
    PromptPass,
    PromptReader,
    use_prefixes,
)
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.network.network import Root

Result = TypeVar("Result")


class ModelRunner(ABC):
    """A policy or a reward model on its engine."""

    network: Root
    engine: Engine
    model: Any

    def __init__(self, budget: Budget, source: ModelSource) -> None:
        self.budget = budget
        self.source = source
        self.tokenizer: Any = source.tokenizer
        self.job = budget.job
        self.numerics = budget.job.model.numerics
        self.device = self.numerics.device

    @property
    def plan(self) -> Plan:
        """The current memory plan, which shrinks when memory runs out."""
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
        paths = self.fast_paths
        return make_pieces(
            examples, paths.get("shared_prompts", False), paths.get("packing", False)
        )

    def read(
        self,
        pieces: Sequence[Piece],
        work: Callable[[list[int]], Result],
        readers: Sequence[PromptReader],
        shares: list[list[int]] | None = None,
        frozen: Sequence[FrozenStates] | None = None,
        within: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> list[tuple[list[int], Result]]:
        """Run `work` on each micro-batch without gradients, and gather all ranks' results."""

        def own(share: list[int]) -> list[tuple[list[int], Result]]:
            tokens = self.plan.micro_batch_tokens
            with within():
                return read_share(self.engine.forward, pieces, share, tokens, work, readers, frozen)

        shares = shares or assign_by_prompt(pieces, ranks.world.count)
        results = self.engine.weight_store.read(self.budget, "scoring", shares, own)
        return [part for _, parts in results for part in parts]


def read_share(
    forward: Callable[[PromptPass], list[Prefixes]],
    pieces: Sequence[Piece],
    share: list[int],
    tokens: int,
    work: Callable[[list[int]], Result],
    readers: Sequence[PromptReader],
    frozen: Sequence[FrozenStates] | None = None,
) -> list[tuple[list[int], Result]]:
    """Run `work` on micro-batches of so many tokens, after the prompts that they share."""
    found = []
    for groups in split_rounds(pieces, share, tokens):
        batches = split_batches(pieces, groups, tokens)
        opening = build_prompt_pass(readers, pieces, batches, frozen)
        with use_prefixes(opening.readers, forward(opening) if opening.readers else []):
            found += [(batch, work(batch)) for batch in batches]
    return found


def build_prompt_pass(
    readers: Sequence[PromptReader],
    pieces: Sequence[Piece],
    batches: Sequence[list[int]],
    frozen: Sequence[FrozenStates] | None,
) -> PromptPass:
    """Build the pass over these micro-batches' shared prompts. With none, it has no readers."""
    if pieces[0].prompt is None:
        return PromptPass([], [], [])
    groups = group_by_prompt(pieces, (index for batch in batches for index in batch))
    firsts = [group[0] for group in groups]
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
        """Split the examples among the ranks and into micro-batches, keeping each one whole."""
        self._runner = runner
        self._engine = runner.engine
        self._divisor = divisor
        self._counts = True  # whether the present micro-batch is more than a dummy row
        self._sums: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._pieces = pieces = runner.pieces(examples)
        # One process may have run out of memory.
        budget = min(ranks.all_gather_int(runner.plan.micro_batch_tokens))
        shares = assign_by_prompt(pieces, ranks.world.count, owner_ranks)
        self._rounds = equalise_passes(pieces, shares, budget)
        self._least = min(range(len(pieces)), key=lambda at: pieces[at].shared + pieces[at].tokens)

    @property
    def shares(self) -> list[list[int]]:
        """The indices of the examples that each rank will read."""
        return [
            sorted({index for own in rounds for batch in self._fill_empty(own) for index in batch})
            for rounds in zip(*self._rounds, strict=True)
        ]

    def gather(
        self, terms_of: Callable[[list[int]], Terms], frozen: Sequence[FrozenStates] | None = None
    ) -> Metrics:
        """Accumulate the gradient, and return the loss and the masked mean of each logged term."""
        for together in self._rounds:
            own = together[ranks.world.rank]
            batches, ends = self._fill_empty(own), together is self._rounds[-1]
            opening = build_prompt_pass(self._runner.learners, self._pieces, batches, frozen)
            closes = any(reader.learns_from_prompts for reader in opening.readers)
            with self._sharing_prompts(opening, closes, ends):
                for at, batch in enumerate(batches):
                    self._engine.next_pass(is_last=ends and not closes and at + 1 == len(own))
                    self._counts = bool(own[at])
                    self._backward(terms_of(batch))
        return self._reduce_metrics()

    def weigh(self, terms: Terms) -> Tensor:
        """Return the number from which the present micro-batch's backward pass would start."""
        return self._engine.scale_loss(self._sum_loss(terms)[0])

    def _sum_loss(self, terms: Terms) -> tuple[Tensor, Tensor]:
        mask = terms.mask if self._counts else torch.zeros_like(terms.mask)
        return masked(terms.loss, mask).sum() / self._divisor, mask

    def _fill_empty(self, batches: list[list[int]]) -> list[list[int]]:
        """Give each empty micro-batch a dummy row, since all ranks must make as many passes."""
        return [batch or batches[0][-1:] or [self._least] for batch in batches]

    @contextmanager
    def _sharing_prompts(self, opening: PromptPass, closes: bool, ends: bool) -> Iterator[None]:
        """Run the shared prompts before the block, and backpropagate through them once after it."""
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
        leaves = [prefixes.detached(keeps_graph or not closes) for prefixes in read]
        with use_prefixes(opening.readers, leaves):
            yield
        if closes:
            engine.next_pass(is_last=ends)
            engine.backward(
                engine.forward(PromptBackwardPass(read if keeps_graph else opening, leaves))
            )

    def _backward(self, terms: Terms) -> None:
        loss, mask = self._sum_loss(terms)
        self._engine.backward(loss)
        self._sums["loss"].append(loss.detach())
        self._sums["count"].append(mask.sum().float())
        for name, values in terms.logged.items():
            self._sums[name].append(masked(values.detach(), mask).sum())

    def _reduce_metrics(self) -> Metrics:
        own = torch.stack([torch.stack(parts).sum() for parts in self._sums.values()]).tolist()
        totals = map(sum, zip(*ranks.all_gather(own), strict=True))
        sums = dict(zip(self._sums, totals, strict=True))
        loss, count = sums.pop("loss"), sums.pop("count")
        return {"loss": loss} | {name: total / count for name, total in sums.items()}


def take_targets(targets: Mapping[str, Tensor], indices: list[int]) -> dict[str, Tensor]:
    return {name: take_rows(target, indices) for name, target in targets.items()}
