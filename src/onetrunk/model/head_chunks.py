"""Running a vocabulary-wide head on a few positions at a time, and keeping no logits."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Results = tuple[Tensor | None, ...]
Head = Callable[[Tensor, slice], Results]  # of some rows of the states, and which those are
Way = Callable[[Head, Tensor, slice], Results]


def in_chunks(head: Head, states: Tensor, size: int, way: Way) -> list[Tensor | None]:
    """Each of the head's results for all the states."""
    count, chunks = len(states), []
    for end in reversed(range(count, 0, -size)):
        rows = slice(max(end - size, 0), end)
        # Backward begins with the last chunk, so that one is full, and is simply kept.
        is_kept = end == count or not torch.is_grad_enabled()
        chunks.append(head(states[rows], rows) if is_kept else way(head, states[rows], rows))
    return [None if parts[0] is None else torch.cat(parts) for parts in zip(*chunks, strict=True)]


def recomputed(head: Head, states: Tensor, rows: slice) -> Results:
    return checkpoint(head, states, rows, use_reentrant=False, preserve_rng_state=False)


def with_slopes(head: Head, states: Tensor, rows: slice) -> Results:
    """For a frozen head with one number a position, whose gradient the loss can only scale.

    So that is computed while the logits are there, and they are never computed again.
    """
    leaves = states.detach().requires_grad_()
    numbers, *others = head(leaves, rows)
    assert numbers is not None and all(other is None for other in others)
    (slopes,) = torch.autograd.grad(numbers.sum(), leaves)
    zeros = ((states - states.detach()).float() * slopes).sum(-1)
    return numbers.detach() + zeros, *others
