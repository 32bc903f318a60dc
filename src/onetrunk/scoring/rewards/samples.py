"""What a reward gets to read."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from onetrunk.core.types import Ids, Row

LARGEST_SCORE = float(np.finfo(np.float32).max)


class Samples(NamedTuple):
    rows: Sequence[Row]
    completions: list[str]
    completion_ids: list[Ids]
    max_new_tokens: int
    tokenizer: Any = None  # that of the ids


class Reward(Protocol):
    def __call__(self, samples: Samples) -> Any:
        """For each sample a number, or a number for each of its response tokens."""
