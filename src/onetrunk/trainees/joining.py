"""Rollouts that several processes have sampled, as one set."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from onetrunk import ranks
from onetrunk.ranks.dealing import in_order, stacked
from onetrunk.types import FrozenStates, Prompt, Rollouts, Sequences

_ABSENT = FrozenStates(None, None)


def light(rollouts: Rollouts) -> Rollouts:
    """What the other processes get. Frozen states are large, and move only when they are needed."""
    return replace(rollouts, rows=[], sequences=replace(rollouts.sequences, frozen=None))


def joined(
    prompts: Sequence[Prompt],
    parts: Sequence[tuple[list[int], Rollouts]],
    frozen: dict[int, FrozenStates] | None,
) -> Rollouts:
    """All rollouts, with the `frozen` states of those that this process sampled."""

    def column(name: str) -> Tensor:
        return stacked([(rows, getattr(part, name)) for rows, part in parts])

    own = [(rows, part.sequences) for rows, part in parts]
    allowed = parts[0][1].sequences.allowed
    if allowed is not None:
        packed = stacked([(rows, s.allowed.packed) for rows, s in own if s.allowed])
        allowed = allowed._replace(packed=packed)
    sequences = Sequences(
        [prompt.ids for prompt in prompts],
        in_order([(rows, s.responses) for rows, s in own]),
        stacked([(rows, s.mask) for rows, s in own]),
        allowed,
    )
    if frozen is not None:
        sequences = replace(
            sequences,
            frozen=[frozen.get(row, _ABSENT) for row in range(len(prompts))],
            homes=in_order([(rows, [rank] * len(rows)) for rank, (rows, _) in enumerate(parts)]),
        )
    return Rollouts(
        rows=[prompt.row for prompt in prompts],
        completions=in_order([(rows, part.completions) for rows, part in parts]),
        sequences=sequences,
        finished=column("finished"),
        logprobs=column("logprobs"),
        unrestricted_logprobs=column("unrestricted_logprobs"),
        entropy=column("entropy"),
        values=None if parts[0][1].values is None else column("values"),
    )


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
