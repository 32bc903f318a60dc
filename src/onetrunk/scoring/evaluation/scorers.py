"""The rewards and metrics that read a set of completions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Scores
from onetrunk.data.columns.table import Rows
from onetrunk.scoring.evaluation.config import MetricEntry, is_perplexity
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.measurement import Measurement
from onetrunk.scoring.rewards.calls import Query, run_queries
from onetrunk.scoring.rewards.classifier import ClassifierReward
from onetrunk.scoring.rewards.config import JudgeConfig, entry_names
from onetrunk.scoring.rewards.function import FunctionReward
from onetrunk.scoring.rewards.judge import Judge
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.scorer import (
    MetricReward,
    Scorer,
    as_plain,
    list_totals,
    per_token_scores,
)

LENGTHS = ("response_tokens", "truncated")

# Figures and columns of samples.jsonl that every evaluation may write.
_TAKEN = (
    *("reward", "loss", "kl", "entropy", "response_tokens", "truncated", "win_rate", "initial"),
    *("prompt", "completion", "finished", "step", "split", "unscored", "unparsed", "teacher_kl"),
)
_TAKEN_BY_EPISODES = ("turns", "tool_calls", "tool_errors", "ended", "ending", "transcript")


class EvalScorers:
    def __init__(
        self,
        metrics: Sequence[MetricEntry],
        scorer: Scorer | None,
        rows: Rows,
        device: torch.device,
        *,
        has_environment: bool = False,
    ) -> None:
        has_environment |= scorer is not None and scorer.has_environment
        self.scorer = scorer
        self.perplexities: list[str] = []  # measured by whoever has the model
        self._metrics: dict[str, MetricReward | FunctionReward | Judge] = {}
        names = entry_names("evaluation.metrics", metrics)
        taken = (*_TAKEN, *_TAKEN_BY_EPISODES * has_environment)
        for index, (name, entry) in enumerate(zip(names, metrics, strict=True)):
            key = f"evaluation.metrics.{index}"
            if name.partition("/")[0] in taken:
                raise UsageError(f"{key}: evaluation has its own {name!r}. Set another name.")
            if is_perplexity(entry):
                self.perplexities.append(name)
            elif isinstance(entry, MetricConfig):
                self._metrics[name] = MetricReward(key, entry, [rows], device)
            elif isinstance(entry, JudgeConfig):
                self._metrics[name] = Judge(key, name, entry, [rows])
            else:
                self._metrics[name] = FunctionReward(key, entry, [rows], has_environment)

    @property
    def scorer_models(self) -> list[ClassifierReward | MetricReward]:
        metrics = [metric for metric in self._metrics.values() if isinstance(metric, MetricReward)]
        return [*(self.scorer.scorer_models if self.scorer else ()), *metrics]

    @property
    def reads_environments(self) -> bool:
        every = (self.scorer, *self._metrics.values())
        return any(getattr(own, "reads_environments", False) for own in every)

    @property
    def reads_completions(self) -> bool:
        return self.scorer is not None or bool(self._metrics)

    @property
    def scores(self) -> list[str]:
        """The names of the rewards and metrics that read completions."""
        rewards = ["reward", *(f"reward/{n}" for n in self.scorer.names)] if self.scorer else []
        return [*rewards, *self._metrics]

    @property
    def figures(self) -> list[str]:
        """The names that an evaluation by these scorers has, the most telling first."""
        of_responses = LENGTHS if self.reads_completions else ()
        return [*self.scores, *self.perplexities, *of_responses]

    def measure(self, samples: Samples) -> dict[str, Measurement]:
        queries = [self._build_query(name, samples) for name in self._metrics]
        if self.scorer is None:
            found, parts = {}, run_queries(queries)
        else:
            finish, parts = self.scorer.start_beside(samples, queries)
            found = _measure_scores(finish())
        return found | {name: figure for part in parts for name, figure in part.items()}

    def _build_query(self, name: str, samples: Samples) -> Query:
        metric, shown = self._metrics[name], samples.without_broken()
        parse = partial(_parse_measurements, name, samples=samples)
        if not shown.completions:
            return Query(list, parse)
        if isinstance(metric, MetricReward):
            places, count = samples.intact, len(samples.completions)
            return Query(partial(metric.measure, shown), lambda m: {name: m.spread(places, count)})
        if isinstance(metric, Judge):
            return Query(
                partial(metric, shown),
                lambda scores: (
                    parse(scores) | {f"unparsed/{name}": Measurement(scores.count(None))}
                ),
            )
        return Query(partial(metric, shown), parse)


def _measure_scores(scores: Scores) -> dict[str, Measurement]:
    found = {"reward": Measurement.mean(scores.list_totals())}
    found |= {f"reward/{name}": Measurement.mean(own) for name, own in scores.by_name.items()}
    if not scores.scored.all():
        found["unscored"] = replace(Measurement.mean((~scores.scored).tolist()), per_sample=None)
    return found | {f"unparsed/{n}": Measurement(sum(own)) for n, own in scores.unparsed.items()}


def _parse_measurements(name: str, returned: Any, samples: Samples) -> dict[str, Measurement]:
    """Read a function's result: a number for each sample, one for all, or a dict of either."""
    if isinstance(returned, Mapping):
        parts = (
            _parse_measurements(f"{name}/{key}", part, samples) for key, part in returned.items()
        )
        return {key: found for part in parts for key, found in part.items()}
    figure = as_plain(returned)
    if isinstance(figure, int | float) and math.isfinite(figure):
        return {name: Measurement(float(figure))}
    try:
        return {name: Measurement.mean(list_totals(per_token_scores(figure, samples)))}
    except UsageError as error:
        raise UsageError(f"The metric {name!r} {error}") from None
