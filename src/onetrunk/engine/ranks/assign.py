"""Which process takes which rows, and their results in the order of the rows."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from onetrunk.core.ops.shared_prompts import Piece, batches_of, groups_of, rounds_of, size_of
from onetrunk.core.ops.transfer import on_device
from onetrunk.engine.ranks.world import world

Item = TypeVar("Item")

_WORTH_MOVING = 1.05  # how much longer the busiest process may take, so that rows can stay


def assign(
    sizes: Sequence[int], count: int, owner_ranks: Sequence[int] | None = None
) -> list[list[int]]:
    """Indices for each process, of about equal total size. Rows stay at home where that allows."""
    ways = [
        _assign(sizes, count, None),
        *([_assign(sizes, count, owner_ranks)] if owner_ranks else []),
    ]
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
    """A prompt's pieces go to one process, unless they are work enough for several."""
    groups = groups_of(pieces, range(len(pieces)))
    fair = max(sum(size_of(pieces, group) for group in groups), 1) / count
    parts = []
    for group in groups:
        ways = min(max(round(size_of(pieces, group) / fair), 1), len(group))
        parts += [group[start::ways] for start in range(ways)]
    sizes = [size_of(pieces, part) for part in parts]
    shares = assign(sizes, count, owner_ranks and [owner_ranks[part[0]] for part in parts])
    return [sorted(index for at in share for index in parts[at]) for share in shares]


def equalise_passes(
    pieces: Sequence[Piece], shares: Sequence[list[int]], budget: int
) -> list[list[list[list[int]]]]:
    """For each round, as many micro-batches for each process. Too few rows leave some empty."""
    rounds = _equalise([rounds_of(pieces, share, budget) for share in shares])
    return [
        _equalise([batches_of(pieces, groups, budget) for groups in together])
        for together in zip(*rounds, strict=True)
    ]


def _equalise(splits: list[list[list[Item]]]) -> list[list[list[Item]]]:
    """Halves the largest parts until every process has as many."""
    most = max(map(len, splits))
    for own in splits:
        while len(own) < most:
            largest = max(own, key=len, default=[])
            half = (len(largest) + 1) // 2
            own.append(largest[half:])
            del largest[half:]
    return splits


def list_in_order(parts: Sequence[tuple[list[int], Sequence[Item]]]) -> list[Item]:
    by_row = {row: item for rows, items in parts for row, item in zip(rows, items, strict=True)}
    return [by_row[row] for row in range(len(by_row))]


def stack_in_order(parts: Sequence[tuple[list[int], Tensor]]) -> Tensor:
    """In the order of the rows, and as wide as the widest."""
    if len(parts) == 1 and parts[0][0] == sorted(parts[0][0]):
        return parts[0][1]
    sizes = [max(sizes) for sizes in zip(*(part.shape[1:] for _, part in parts), strict=True)]
    whole = parts[0][1].new_zeros(sum(len(rows) for rows, _ in parts), *sizes)
    for rows, part in parts:
        corner = whole[(slice(None), *(slice(size) for size in part.shape[1:]))]
        corner[on_device(rows, whole.device)] = part
    return whole
