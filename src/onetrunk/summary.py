"""Rollouts as numbers to plot and as samples to read."""

from collections import defaultdict
from typing import Any, NamedTuple, Self

from onetrunk.methods.base import Experience
from onetrunk.ops.estimates import masked
from onetrunk.types import Metrics, Rollouts, Scores

Sample = dict[str, Any]


class Evaluation(NamedTuple):
    metrics: Metrics
    samples: list[Sample]


class Summary:
    """Means over any number of batches, in which each sequence counts once."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._count = 0

    def add(self, experience: Experience) -> Self:
        rollouts, scores = experience.rollouts, experience.scores
        self._count += len(rollouts.rows)
        sums = {
            "reward": scores.total.sum(),
            **{f"reward/{name}": sum(totals) for name, totals in scores.by_name.items()},
            "kl": experience.kl * len(rollouts.rows),
            "entropy": masked(rollouts.entropy, rollouts.mask).sum(),
            "response_tokens": rollouts.mask.sum(),
            "truncated": (~rollouts.finished).sum(),
        }
        for name, value in sums.items():
            self._sums[name] += float(value)
        return self

    def metrics(self) -> Metrics:
        means = {name: total / self._count for name, total in self._sums.items()}
        return means | {"entropy": self._sums["entropy"] / self._sums["response_tokens"]}


def readable(rollouts: Rollouts, scores: Scores) -> list[Sample]:
    totals, finished = scores.total.tolist(), rollouts.finished.tolist()
    return [
        {
            "prompt": row["prompt"],
            "completion": rollouts.completions[at],
            "finished": finished[at],
            "reward": totals[at],
            **{f"reward/{name}": values[at] for name, values in scores.by_name.items()},
        }
        for at, row in enumerate(rollouts.rows)
    ]
