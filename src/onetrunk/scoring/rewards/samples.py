"""What a reward gets to read, and the check that rows have what it compares with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Episode, Ids, Messages, Row
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.sampling.episodes.runner import gather_instances
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.simple import last_number
from onetrunk.scoring.metrics.sources import read_source

LARGEST_SCORE = float(np.finfo(np.float32).max)


class Samples(NamedTuple):
    rows: Sequence[Row]
    completions: list[str]  # of an episode, its last reply
    completion_ids: list[Ids]
    max_new_tokens: int
    tokenizer: Any = None  # that of the ids
    transcripts: list[Messages] | None = None  # each episode's messages after the prompt
    environments: list[Any] | None = None
    earned: list[list[float] | None] | None = None  # the environment's reward for each token
    broken: list[bool] | None = None  # these are shown to no reward or metric
    sampled_tokens: list[int] | None = None  # where some of the ids were inserted

    def with_episodes(self, episodes: Sequence[Episode], loss_mask: Any) -> "Samples":
        """Add what episodes have beside their ids. All processes call this together."""
        instances = gather_instances(episodes)
        has_factory = any(instance is not None for instance in instances)
        return self._replace(
            transcripts=[episode.messages for episode in episodes],
            environments=instances if has_factory else None,
            earned=[episode.earned for episode in episodes],
            broken=[episode.fault is not None for episode in episodes],
            sampled_tokens=list(map(sum, loss_mask)),
        )

    @property
    def intact(self) -> list[int]:
        """The indices of the samples that are not broken."""
        return [at for at in range(len(self.completions)) if not (self.broken and self.broken[at])]

    def without_broken(self) -> "Samples":
        names = set(self._fields) - {"max_new_tokens", "tokenizer", "broken"}
        intact = self.intact
        kept: dict[str, Any] = {
            name: [values[at] for at in intact] for name in names if (values := getattr(self, name))
        }
        return self._replace(**kept, broken=None)


def require_references(key: str, rows: Rows, column: str | None = None) -> None:
    for index, row in enumerate(rows):
        try:
            if not any(text.strip() for text in references_of(row, column)):
                raise UsageError(
                    "it has no reference. Give it `references` or a `completion`, or name their "
                    "column in data.columns."
                )
        except UsageError as error:
            raise UsageError(f"{key} cannot use {rows.place(index)}: {error}") from error


def require_sources(key: str, rows: Rows, config: MetricConfig) -> None:
    for index, row in enumerate(rows):
        try:
            read_source(row, config)
        except UsageError as error:
            raise UsageError(f"{key} cannot use {rows.place(index)}: {error}") from error


def require_numbers(key: str, rows: Rows, column: str | None) -> None:
    for index, row in enumerate(rows):
        if all(last_number(text) is None for text in references_of(row, column)):
            raise UsageError(
                f"{key} cannot use {rows.place(index)}: its reference "
                f"{references_of(row, column)[0]!r:.60} has no number, so even a right answer "
                "would score 0. Leave such rows out, or use exact_match."
            )
