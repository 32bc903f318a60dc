"""Rollouts that several processes have sampled, as one set."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from onetrunk.core.types import AllowedSets, FrozenStates, Prompt, Rollouts, Scores, Sequences
from onetrunk.engine import ranks
from onetrunk.engine.ranks.assign import list_in_order, stack_in_order

Parts = tuple[Tensor | None, ...]

_ABSENT = FrozenStates(None, None)
_RECORDS = Rollouts, Sequences, Scores


def strip_local(rollouts: Rollouts) -> Rollouts:
    """What the other processes get. Frozen states and allowed sets move only when needed."""
    sets, count = rollouts.sequences.allowed, len(rollouts.rows)
    sets = sets and AllowedSets.stack([None] * count, sets.codec)
    sequences = replace(rollouts.sequences, frozen=None, allowed=sets)
    return replace(rollouts, rows=[{}] * count, sequences=sequences)


def merge_shares(
    prompts: Sequence[Prompt],
    parts: Sequence[tuple[list[int], Rollouts]],
    own: tuple[list[int], Sequences] | None,
) -> Rollouts:
    """All rollouts, with the frozen states and allowed sets of those that this process sampled."""
    whole, (rows, sampled) = interleave(parts), own or ([], None)
    sequences, places = whole.sequences, {row: place for place, row in enumerate(rows)}
    own_places = [places.get(row) for row in range(len(prompts))]
    if sampled and sampled.allowed:
        sequences = replace(sequences, allowed=sampled.allowed._replace(places=own_places))
    states = (sampled.frozen or []) if sampled else []
    # A process that ran out of memory may have dropped its states. Then all do without.
    if all(ranks.all_gather_int(not states or any(_kinds(states)))):
        frozen = [_ABSENT if place is None else states[place] for place in own_places]
        sequences = replace(sequences, frozen=frozen)
    if sequences.frozen or sequences.allowed:
        owner_ranks = list_in_order(
            [(share, [rank] * len(share)) for rank, (share, _) in enumerate(parts)]
        )
        sequences = replace(sequences, owner_ranks=owner_ranks)
    return replace(whole, rows=[prompt.row for prompt in prompts], sequences=sequences)


def interleave(parts: Sequence[tuple[list[int], Any]]) -> Any:
    """One record from several of its kind, each with the places that its rows take."""
    first = parts[0][1]

    def of(part: Callable[[Any], Any]) -> Any:
        return interleave([(rows, part(record)) for rows, record in parts])

    if any(record is None for _, record in parts):
        return None
    if isinstance(first, Tensor):
        return stack_in_order(parts)
    if isinstance(first, AllowedSets):
        sets = list_in_order([(rows, record.unbind()) for rows, record in parts])
        return AllowedSets.stack(sets, first.codec)
    if isinstance(first, dict):
        return {name: of(itemgetter(name)) for name in first}
    if isinstance(first, _RECORDS):
        return replace(first, **{key.name: of(attrgetter(key.name)) for key in fields(first)})
    return list_in_order(parts)


def select_rows(record: Any, rows: list[int], width: int) -> Any:
    """These rows of rollouts or scores, with so many response slots."""
    if isinstance(record, Tensor):
        return record[rows, :width] if record.ndim > 1 else record[rows]
    if isinstance(record, AllowedSets):
        return record.select(rows)
    if isinstance(record, dict):
        return {name: select_rows(part, rows, width) for name, part in record.items()}
    if isinstance(record, _RECORDS):
        own = {key.name: getattr(record, key.name) for key in fields(record)}
        return replace(record, **select_rows(own, rows, width))
    return record and [record[row] for row in rows]


def fetch_share(sequences: Sequences, shares: Sequence[Sequence[int]]) -> Sequences:
    """With the frozen states and sets of this process's share, from those that sampled them."""
    if (owner_ranks := sequences.owner_ranks) is None or ranks.world.is_alone:
        return sequences
    if sequences.frozen:
        frozen = [FrozenStates(*row) for row in _fetch(sequences.frozen, owner_ranks, shares)]
        sequences = replace(sequences, frozen=frozen)
    if sets := sequences.allowed:
        fetched = _fetch([(row,) for row in sets.unbind()], owner_ranks, shares)
        share = set(shares[ranks.world.rank])
        if any(sets.places[row] is None for row in share):
            rows = [own if row in share else None for row, (own,) in enumerate(fetched)]
            sequences = replace(sequences, allowed=AllowedSets.stack(rows, sets.codec))
    return sequences


def _fetch(
    held: Sequence[Parts], owner_ranks: Sequence[int], shares: Sequence[Sequence[int]]
) -> list[Parts]:
    """Send each row's tensors from its home to the processes that have it in their share."""
    rank, fetched = ranks.world.rank, list(held)

    def moving(sender: int, receiver: int) -> list[int]:
        return [row for row in shares[receiver] if owner_ranks[row] == sender != receiver]

    sent = [
        [part for row in moving(rank, other) for part in held[row] if part is not None]
        for other in range(ranks.world.count)
    ]
    kinds = max(ranks.all_gather(_kinds(held)))
    for sender, parcel in enumerate(map(iter, ranks.all_to_all(sent))):
        for row in moving(sender, rank):
            fetched[row] = tuple(next(parcel) if has else None for has in kinds)
    return fetched


def _kinds(held: Sequence[Parts]) -> list[bool]:
    return [any(part is not None for part in parts) for parts in zip(*held, strict=True)]
