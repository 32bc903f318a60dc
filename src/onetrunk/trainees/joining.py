"""Rollouts that several processes have sampled, as one set."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from onetrunk import ranks
from onetrunk.ranks.dealing import in_order, stacked
from onetrunk.types import AllowedSets, FrozenStates, Prompt, Rollouts, Scores, Sequences

_ABSENT = FrozenStates(None, None)
_RECORDS = Rollouts, Sequences, Scores


def light(rollouts: Rollouts) -> Rollouts:
    """What the other processes get. Frozen states are large, and move only when they are needed."""
    sequences = replace(rollouts.sequences, frozen=None)
    return replace(rollouts, rows=[{}] * len(rollouts.rows), sequences=sequences)


def joined(
    prompts: Sequence[Prompt],
    parts: Sequence[tuple[list[int], Rollouts]],
    frozen: dict[int, FrozenStates] | None,
) -> Rollouts:
    """All rollouts, with the `frozen` states of those that this process sampled."""
    whole = interleaved(parts)
    sequences = whole.sequences
    if frozen is not None:
        sequences = replace(
            sequences,
            frozen=[frozen.get(row, _ABSENT) for row in range(len(prompts))],
            homes=in_order([(rows, [rank] * len(rows)) for rank, (rows, _) in enumerate(parts)]),
        )
    return replace(whole, rows=[prompt.row for prompt in prompts], sequences=sequences)


def interleaved(parts: Sequence[tuple[list[int], Any]]) -> Any:
    """One record from several of its kind, each with the places that its rows take."""
    first = parts[0][1]

    def of(part: Callable[[Any], Any]) -> Any:
        return interleaved([(rows, part(record)) for rows, record in parts])

    if any(record is None for _, record in parts):
        return None
    if isinstance(first, Tensor):
        return stacked(parts)
    if isinstance(first, AllowedSets):
        return first._replace(packed=of(attrgetter("packed")))
    if isinstance(first, dict):
        return {name: of(itemgetter(name)) for name in first}
    if isinstance(first, _RECORDS):
        return replace(first, **{key.name: of(attrgetter(key.name)) for key in fields(first)})
    return in_order(parts)


def selected(record: Any, rows: list[int], width: int) -> Any:
    """These rows of rollouts or scores, with so many response slots."""
    if isinstance(record, Tensor):
        return record[rows, :width] if record.ndim > 1 else record[rows]
    if isinstance(record, AllowedSets):
        return record._replace(packed=selected(record.packed, rows, width))
    if isinstance(record, dict):
        return {name: selected(part, rows, width) for name, part in record.items()}
    if isinstance(record, _RECORDS):
        own = {key.name: getattr(record, key.name) for key in fields(record)}
        return replace(record, **selected(own, rows, width))
    return record and [record[row] for row in rows]


def brought_here(sequences: Sequences, shares: Sequence[Sequence[int]]) -> Sequences:
    """With the frozen states of this process's share, from the processes that sampled them."""
    homes, frozen, rank = sequences.homes, list(sequences.frozen or ()), ranks.world.rank
    if homes is None or ranks.world.is_alone:
        return sequences

    def moving(sender: int, receiver: int) -> list[int]:
        return [row for row in shares[receiver] if homes[row] == sender != receiver]

    others = range(ranks.world.count)
    sent = [
        [part for row in moving(rank, other) for part in frozen[row] if part is not None]
        for other in others
    ]
    kinds = next(kinds for kinds in ranks.gathered(_kinds(frozen)) if any(kinds))
    for sender, parcel in enumerate(map(iter, ranks.exchanged(sent))):
        for row in moving(sender, rank):
            frozen[row] = FrozenStates(*(next(parcel) if has else None for has in kinds))
    return replace(sequences, frozen=frozen)


def has_states(frozen: Sequence[FrozenStates]) -> bool:
    return any(_kinds(frozen))


def _kinds(frozen: Sequence[FrozenStates]) -> list[bool]:
    return [any(part is not None for part in parts) for parts in zip(*frozen, strict=True)]
