"""Splitting work so that a prompt is read once for all the rows that continue it.

A round reads some prompts, and then their rows in micro-batches of similar length. Rows that share
nothing make a single round, which has no prompts.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from onetrunk.core.ops.batching import token_batches
from onetrunk.core.types import Example

# Each row keeps its own copy of its prompt's keys and values: this share of a token's activations.
PROMPT_COPY = 1 / 8

Group = list[int]  # the pieces that have one prompt


class Piece(NamedTuple):
    """Rows that stay in one micro-batch: a rollout, a text or a pair."""

    tokens: int  # of the longest row, beyond a shared prompt
    rows: int = 1
    prompt: tuple[int, ...] | None = None  # None: each row is read whole

    @property
    def shared(self) -> int:
        return len(self.prompt or ())

    def size(self, prompt_width: int) -> int:
        return self.rows * (self.tokens + int(prompt_width * PROMPT_COPY))


def pieces_of(examples: Sequence[Example], share: bool) -> list[Piece]:
    """An example's texts have one prompt. It is shared only if any prompt comes twice."""
    prompts = [tuple(texts[0].prompt) for texts in examples] if share else []
    if share and len(set(prompts)) < sum(map(len, examples)):
        return [
            Piece(max(len(text.response) for text in texts), len(texts), prompt)
            for texts, prompt in zip(examples, prompts, strict=True)
        ]
    return [Piece(max(text.length for text in texts), len(texts)) for texts in examples]


def groups_of(pieces: Sequence[Piece], indices: Iterable[int]) -> list[Group]:
    groups: dict[object, Group] = {}
    for index in indices:
        groups.setdefault(pieces[index].prompt or index, []).append(index)
    return list(groups.values())


def size_of(pieces: Sequence[Piece], group: Group) -> int:
    prompt = pieces[group[0]].shared
    return prompt + sum(pieces[index].size(prompt) for index in group)


def rounds_of(pieces: Sequence[Piece], indices: list[int], budget: int) -> list[list[Group]]:
    """Prompts get at least half of the budget, since their rows can take turns in the rest."""
    groups = groups_of(pieces, indices)
    if not groups or pieces[0].prompt is None:
        return [groups] if groups else []
    prompts = [max(pieces[group[0]].shared, 1) for group in groups]
    share = max(sum(prompts) / sum(size_of(pieces, group) or 1 for group in groups), 1 / 2)
    longest = max(piece.shared + piece.tokens for piece in pieces)
    return [
        narrow
        for batch in token_batches(prompts, int(budget * min(share, 1)))
        for narrow in _no_wider(pieces, [groups[at] for at in batch], longest)
    ]


def _no_wider(pieces: Sequence[Piece], groups: list[Group], most: int) -> Iterator[list[Group]]:
    """One row's prompt and another's response, padded together, could exceed the context."""
    own = [pieces[index] for group in groups for index in group]
    if max(piece.shared for piece in own) + max(piece.tokens for piece in own) <= most:
        yield groups
    else:
        yield from _no_wider(pieces, groups[: len(groups) // 2], most)
        yield from _no_wider(pieces, groups[len(groups) // 2 :], most)


def batches_of(pieces: Sequence[Piece], groups: list[Group], budget: int) -> list[list[int]]:
    """A round's micro-batches, in the room that its prompts leave."""
    indices = [index for group in groups for index in group]
    width = max((pieces[index].shared for index in indices), default=0)
    sizes = [pieces[index].size(width) for index in indices]
    batches = token_batches(sizes, budget - width * len(groups))
    return [[indices[at] for at in batch] for batch in batches]
