"""Which rows a step takes, and which rollouts an optimizer step sees."""

from collections.abc import Iterator
from functools import lru_cache
from math import ceil

from onetrunk.ops.randomness import Stream, permutation


def prompts_for_step(size: int, count: int, seed: int, step: int) -> list[int]:
    """`count` indices. Every prompt is used once, in shuffled order, before any is used again."""
    draws = range((step - 1) * count, step * count)
    return [_shuffled(size, seed, draw // size)[draw % size] for draw in draws]


def rows_for_step(size: int, batch_size: int, seed: int, step: int) -> list[int]:
    """An offline step's indices. An epoch has every row once, so its last batch may be short."""
    epoch, batch = divmod(step - 1, ceil(size / batch_size))
    return _shuffled(size, seed, epoch)[batch * batch_size : (batch + 1) * batch_size]


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return permutation(size, seed, Stream.PROMPT_ORDER, epoch)


def optimizer_batches(
    rollouts: int, group_size: int, batch_size: int, epochs: int, seed: int, step: int
) -> Iterator[list[int]]:
    """Shuffled rollout indices for each optimizer step, a prompt's samples next to each other."""
    groups = [range(rollouts)[at : at + group_size] for at in range(0, rollouts, group_size)]
    for epoch in range(epochs):
        shuffled = permutation(len(groups), seed, Stream.BATCH_ORDER, step, epoch)
        order = [index for group in shuffled for index in groups[group]]
        for start in range(0, rollouts, batch_size):
            yield order[start : start + batch_size]
