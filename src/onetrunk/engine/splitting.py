"""Splitting a batch: among the processes, into rounds of shared prompts, and into micro-batches.

A round reads some prompts, and then their rows in micro-batches: packed, or else of similar length.
Rows that share nothing make a single round, which has no prompts.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from onetrunk.core.ops.batching import packed_batches, token_batches
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import Example
from onetrunk.engine.ranks.world import world

# Each row keeps its own copy of its prompt's keys and values: this share of a token's activations.
PROMPT_COPY = 1 / 8

Group = list[int]  # the pieces that have one prompt

Item = TypeVar("Item")

_WORTH_MOVING = 1.05  # how much longer the busiest process may take, so that rows can stay


class Piece(NamedTuple):
    """Rows that stay in one micro-batch: a rollout, a text or a pair."""

    tokens: int  # of the longest row, beyond a shared prompt
    num_rows: int = 1
    prompt: tuple[int, ...] | None = None  # None: each row is read whole
    packed: int | None = None  # the tokens of all its rows, if they are read without padding

    @property
    def shared(self) -> int:
        return len(self.prompt or ())

    def size(self, prompt_width: int) -> int:
        own = self.num_rows * self.tokens if self.packed is None else self.packed
        return own + self.num_rows * int(prompt_width * PROMPT_COPY)


def make_pieces(examples: Sequence[Example], share: bool, pack: bool = False) -> list[Piece]:
    """Make a piece of each example. Prompts are shared only if any of them comes twice."""
    share = share and len({tuple(texts[0].prompt) for texts in examples}) < sum(map(len, examples))

    def make(texts: Example) -> Piece:
        lengths = [len(text.response) if share else text.length for text in texts]
        prompt = tuple(texts[0].prompt) if share else None
        return Piece(max(lengths), len(texts), prompt, sum(lengths) if pack else None)

    return list(map(make, examples))


def _fill_batches(pieces: Sequence[Piece], sizes: Sequence[int], budget: int) -> list[list[int]]:
    return (token_batches if pieces[0].packed is None else packed_batches)(sizes, budget)


def group_by_prompt(pieces: Sequence[Piece], indices: Iterable[int]) -> list[Group]:
    groups: dict[object, Group] = {}
    for index in indices:
        groups.setdefault(pieces[index].prompt or index, []).append(index)
    return list(groups.values())


def group_size(pieces: Sequence[Piece], group: Group) -> int:
    prompt = pieces[group[0]].shared
    return prompt + sum(pieces[index].size(prompt) for index in group)


def split_rounds(pieces: Sequence[Piece], indices: list[int], budget: int) -> list[list[Group]]:
    """Split pieces into rounds, giving prompts the share of the budget that takes fewest passes."""
    groups = group_by_prompt(pieces, indices)
    if not groups or pieces[0].prompt is None:
        return [groups] if groups else []
    prompts = [max(pieces[group[0]].shared, 1) for group in groups]
    own = min(sum(prompts) / sum(group_size(pieces, group) or 1 for group in groups), 1)
    longest = max(piece.shared + piece.tokens for piece in pieces)

    def split(share: float) -> list[list[Group]]:
        return [
            narrow
            for batch in _fill_batches(pieces, prompts, int(budget * share))
            for narrow in _limit_width(pieces, [groups[at] for at in batch], longest)
        ]

    def count_passes(rounds: list[list[Group]]) -> int:
        return sum(1 + len(split_batches(pieces, together, budget)) for together in rounds)

    # Rows can take turns, so short prompts may have more than their own share.
    shares = dict.fromkeys(max(own, least) for least in (1 / 2, 1 / 4, 1 / 8))
    return min(map(split, shares), key=count_passes)


def _limit_width(pieces: Sequence[Piece], groups: list[Group], most: int) -> Iterator[list[Group]]:
    """Halve a round until its longest prompt plus its longest response fits in `most` tokens."""
    own = [pieces[index] for group in groups for index in group]
    if max(piece.shared for piece in own) + max(piece.tokens for piece in own) <= most:
        yield groups
    else:
        yield from _limit_width(pieces, groups[: len(groups) // 2], most)
        yield from _limit_width(pieces, groups[len(groups) // 2 :], most)


def split_batches(pieces: Sequence[Piece], groups: list[Group], budget: int) -> list[list[int]]:
    """Split a round into micro-batches that fit in the budget beside its prompts."""
    indices = [index for group in groups for index in group]
    width = max((pieces[index].shared for index in indices), default=0)
    sizes = [pieces[index].size(width) for index in indices]
    is_packed = pieces[0].packed is not None
    prompts = sum(pieces[group[0]].shared if is_packed else width for group in groups)
    batches = _fill_batches(pieces, sizes, budget - prompts)
    return [[indices[at] for at in batch] for batch in batches]


def assign(
    sizes: Sequence[int], count: int, owner_ranks: Sequence[int] | None = None
) -> list[list[int]]:
    """Divide indices among ranks by size, leaving rows with their owner if that costs little."""
    ways = [_assign(sizes, count, None)]
    if owner_ranks:
        ways.append(_assign(sizes, count, owner_ranks))
    busiest = [max(sum(sizes[index] for index in share) for share in way) for way in ways]
    return ways[-1] if busiest[-1] <= _WORTH_MOVING * busiest[0] else ways[0]


def _assign(sizes: Sequence[int], count: int, owner_ranks: Sequence[int] | None) -> list[list[int]]:
    shares: list[list[int]] = [[] for _ in range(count)]
    loads, fair, leaving = [0] * count, sum(sizes) / count, []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if owner_ranks and loads[owner_ranks[index]] + sizes[index] <= fair:
            shares[owner_ranks[index]].append(index)
            loads[owner_ranks[index]] += sizes[index]
        else:
            leaving.append(index)
    for index in leaving:
        idlest = loads.index(min(loads))
        shares[idlest].append(index)
        loads[idlest] += sizes[index]
    return [sorted(share) for share in shares]


def assign_evenly(sizes: Sequence[int]) -> list[list[int]]:
    return assign(sizes, world.count)


def assign_by_prompt(
    pieces: Sequence[Piece], count: int, owner_ranks: Sequence[int] | None = None
) -> list[list[int]]:
    """Divide pieces among ranks, keeping a prompt's together unless they are work for several."""
    groups = group_by_prompt(pieces, range(len(pieces)))
    fair = max(sum(group_size(pieces, group) for group in groups), 1) / count
    parts = []
    for group in groups:
        ways = min(max(round(group_size(pieces, group) / fair), 1), len(group))
        parts += [group[start::ways] for start in range(ways)]
    sizes = [group_size(pieces, part) for part in parts]
    shares = assign(sizes, count, owner_ranks and [owner_ranks[part[0]] for part in parts])
    return [sorted(index for at in share for index in parts[at]) for share in shares]


def equalise_passes(
    pieces: Sequence[Piece], shares: Sequence[list[int]], budget: int
) -> list[list[list[list[int]]]]:
    """Give every rank as many rounds and micro-batches, leaving some empty if rows are few."""
    rounds = _equalise([split_rounds(pieces, share, budget) for share in shares])
    return [
        _equalise([split_batches(pieces, groups, budget) for groups in together])
        for together in zip(*rounds, strict=True)
    ]


def _equalise(splits: list[list[list[Item]]]) -> list[list[list[Item]]]:
    """Halve the largest parts until every rank has as many."""
    most = max(map(len, splits))
    for own in splits:
        while len(own) < most:
            largest = max(own, key=len, default=[])
            half = (len(largest) + 1) // 2
            own.append(largest[half:])
            del largest[half:]
    return splits


def list_in_order(parts: Sequence[tuple[list[int], Sequence[Item]]]) -> list[Item]:
    placed = {at: item for indices, items in parts for at, item in zip(indices, items, strict=True)}
    return [placed[at] for at in range(len(placed))]


def stack_in_order(parts: Sequence[tuple[list[int], Tensor]]) -> Tensor:
    """Stack the parts' rows in the order of their indices, padded to the widest."""
    if len(parts) == 1 and parts[0][0] == sorted(parts[0][0]):
        return parts[0][1]
    sizes = [max(sizes) for sizes in zip(*(part.shape[1:] for _, part in parts), strict=True)]
    whole = parts[0][1].new_zeros(sum(len(indices) for indices, _ in parts), *sizes)
    for indices, part in parts:
        corner = whole[(slice(None), *(slice(size) for size in part.shape[1:]))]
        corner[on_device(indices, whole.device)] = part
    return whole
