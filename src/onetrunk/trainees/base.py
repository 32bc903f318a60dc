"""What a policy and a reward model have in common: reading many texts in pieces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from onetrunk import ranks
from onetrunk.model.prefixes import PromptReader, ReadingPrompts, continuing
from onetrunk.model.root import Root
from onetrunk.ops.rounds import Piece, batches_of, groups_of, pieces_of, rounds_of
from onetrunk.ranks.dealing import dealt_by_prompt
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.engines.base import Engine
from onetrunk.types import Example, FrozenStates

Result = TypeVar("Result")


class Trainee(ABC):
    network: Root
    engine: Engine
    budget: Budget
    model: Any
    tokenizer: Any

    @property
    @abstractmethod
    def fast_paths(self) -> dict[str, bool]: ...

    @property
    @abstractmethod
    def learners(self) -> Sequence[PromptReader]:
        """The models that an update runs."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @abstractmethod
    def save_skeleton(self, folder: Path) -> None:
        """What the trained weights can be loaded into."""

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
            found, tokens = [], self.budget.plan.micro_batch_tokens
            with within():
                for groups in rounds_of(pieces, share, tokens):
                    batches = batches_of(pieces, groups, tokens)
                    opening = reading_prompts(readers, pieces, batches, frozen)
                    prefixes = self.engine.forward(opening) if opening.readers else []
                    with continuing(opening.readers, prefixes):
                        found += [(batch, work(batch)) for batch in batches]
            return found

        shares = shares or dealt_by_prompt(pieces, ranks.world.count)
        results = self.engine.residence.read(self.budget, "scoring", shares, own)
        return [part for _, parts in results for part in parts]


def reading_prompts(
    readers: Sequence[PromptReader],
    pieces: Sequence[Piece],
    batches: Sequence[list[int]],
    frozen: Sequence[FrozenStates] | None,
) -> ReadingPrompts:
    """The pass that opens the round of these micro-batches. It has no readers if none is due."""
    if pieces[0].prompt is None:
        return ReadingPrompts([], [], [])
    firsts = [group[0] for group in groups_of(pieces, (i for batch in batches for i in batch))]
    prompts = [list(pieces[index].prompt or ()) for index in firsts]
    return ReadingPrompts(readers, prompts, [frozen[index] for index in firsts] if frozen else [])
