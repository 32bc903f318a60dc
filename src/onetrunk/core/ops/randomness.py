"""Stateless randomness: each draw is a function of the seed and of where it is used."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onetrunk.core.types import Logits

_BLOCK = 256
_UNIFORM_BITS = 23  # the most for which (k + 0.5) / 2**bits stays below 1 in fp32

# The constants of the SplitMix64 generator, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


class Stream(IntEnum):
    """The uses of a run's seed. Changing a value changes every run."""

    PROMPT_ORDER = 0
    ROLLOUTS = 1
    BATCH_ORDER = 2
    EVALUATION = 3
    CENTRING = 4
    BOOTSTRAP = 5
    USER_REWARDS = 6
    USER_METRICS = 7
    REDRAWN_PROMPTS = 8
    USER_ROWS = 9
    ENVIRONMENTS = 10
    PROBE = 11


def permutation(size: int, seed: int, stream: Stream, *where: int) -> list[int]:
    return np.random.default_rng([seed, stream, *where]).permutation(size).tolist()


def sequence_keys(count: int, seed: int, stream: Stream, *where: int) -> list[int]:
    """Derive a random key for each of a step's sequences. Key i does not depend on `count`."""
    words = np.random.SeedSequence([seed, stream, *where]).generate_state(count, np.uint64)
    return words.view(np.int64).tolist()


@contextmanager
def restoring_globals() -> Iterator[list[torch.Generator]]:
    """Put the generators of Python, NumPy and torch back afterwards. It yields torch's."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    generators = {each: each.get_state() for each in (torch.default_generator, *gpus)}
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield list(generators)
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in generators.items():
            generator.set_state(state)


@contextmanager
def seeded_globals(seed: int, stream: Stream, *where: int) -> Iterator[None]:
    """Seed Python, NumPy and torch for a user's function, and restore them afterwards."""
    (word,) = np.random.SeedSequence([seed, stream, *where]).generate_state(1).tolist()
    with restoring_globals() as generators:
        random.seed(word)
        np.random.seed(word)
        for generator in generators:
            generator.manual_seed(word)
        yield


def draw(
    probabilities: Logits, keys: Annotated[Tensor, "N"], position: Tensor | int
) -> Annotated[Tensor, "N"]:
    """Sample a token for each row, decided by the row's key and the position alone.

    Gumbel-max changes its answer under rounding noise only at a near-tie, where an inverse CDF
    would shift every boundary. Choosing a block of the vocabulary and then a token in it is just
    as exact, and needs a few hundred random numbers a row instead of one for each token.
    """
    rows, vocabulary = probabilities.shape
    blocks = F.pad(probabilities, (0, -vocabulary % _BLOCK)).view(rows, -1, _BLOCK)
    noise = _gumbel(keys, position, _BLOCK + blocks.shape[1])
    block = (blocks.sum(-1).log() + noise[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(rows, device=blocks.device), block]
    return block * _BLOCK + (inside.log() + noise[:, :_BLOCK]).argmax(-1)


def _gumbel(keys: Tensor, position: Tensor | int, count: int) -> Tensor:
    counters = torch.arange(1, count + 1, device=keys.device) * _INCREMENT
    bits = _mix(_mix(keys + position)[:, None] + counters)
    uniform = (_shift(bits, 64 - _UNIFORM_BITS).float() + 0.5) / 2**_UNIFORM_BITS
    return -(-uniform.log()).log()


def _mix(state: Tensor) -> Tensor:
    state = (state ^ _shift(state, 30)) * _MULTIPLIERS[0]
    state = (state ^ _shift(state, 27)) * _MULTIPLIERS[1]
    return state ^ _shift(state, 31)


def _shift(words: Tensor, by: int) -> Tensor:
    """Shift right logically, since torch's own shift is arithmetic."""
    return (words >> by) & (2 ** (64 - by) - 1)
