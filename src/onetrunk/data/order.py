"""Which rows a step takes, and which rollouts an optimizer step sees."""

from functools import lru_cache
from math import ceil

import numpy as np

from onetrunk.core.ops.randomness import Stream, permutation


def prompts_for_step(size: int, count: int, seed: int, step: int) -> list[int]:
    """Return a step's prompt indices. Each is used once, shuffled, before any is used again."""
    draws = range((step - 1) * count, step * count)
    return [_shuffle(size, seed, draw // size)[draw % size] for draw in draws]


def rows_for_step(size: int, batch_size: int, seed: int, step: int) -> list[int]:
    """Return an offline step's row indices. An epoch's last batch may be short."""
    epoch, batch = divmod(step - 1, ceil(size / batch_size))
    return _shuffle(size, seed, epoch)[batch * batch_size : (batch + 1) * batch_size]


@lru_cache(maxsize=2)
def _shuffle(size: int, seed: int, epoch: int) -> list[int]:
    return permutation(size, seed, Stream.PROMPT_ORDER, epoch)


def redrawn_prompts(size: int, count: int, seed: int, step: int, turn: int) -> list[int]:
    """Draw replacements for tied groups, without disturbing the order of the data."""
    generator = np.random.default_rng([seed, Stream.REDRAWN_PROMPTS, step, turn])
    return generator.choice(size, count, replace=count > size).tolist()


def epoch_order(rollouts: int, group_size: int, seed: int, step: int, epoch: int) -> list[int]:
    """Shuffle the rollouts' indices, keeping a prompt's samples next to each other."""
    groups = [range(rollouts)[at : at + group_size] for at in range(0, rollouts, group_size)]
    shuffled = permutation(len(groups), seed, Stream.BATCH_ORDER, step, epoch)
    return [index for group in shuffled for index in groups[group]]
