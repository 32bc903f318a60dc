"""The rewards and metrics that read a set of completions."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.table import Rows
from onetrunk.engine import ranks
from onetrunk.scoring.evaluation.config import MetricEntry, is_perplexity
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.measurement import Measurement
from onetrunk.scoring.rewards.classifier import ClassifierReward
from onetrunk.scoring.rewards.config import entry_names
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.rewards.scorer import (
    FunctionReward,
    MetricReward,
    Scorer,
    as_plain,
    call_interruptibly,
    per_token_scores,
)

# Figures and columns of samples.jsonl that every evaluation may write.
_TAKEN = (
    *("reward", "loss", "kl", "entropy", "response_tokens", "truncated", "win_rate", "initial"),
    *("prompt", "completion", "finished", "step", "split"),
)


class EvalScorers:
    def __init__(
        self,
        metrics: Sequence[MetricEntry],
        scorer: Scorer | None,
        rows: Rows,
        device: torch.device,
    ) -> None:
        self.scorer = scorer
        self.perplexities: list[str] = []  # measured by whoever has the model
        self._metrics: dict[str, MetricReward | FunctionReward] = {}
        names = entry_names("evaluation.metrics", metrics)
        for index, (name, entry) in enumerate(zip(names, metrics, strict=True)):
            key = f"evaluation.metrics.{index}"
            if name.partition("/")[0] in _TAKEN:
                raise UsageError(f"{key}: evaluation has its own {name!r}. Set another name.")
            if is_perplexity(entry):
                self.perplexities.append(name)
            elif isinstance(entry, MetricConfig):
                self._metrics[name] = MetricReward(key, entry, [rows], device)
            else:
                self._metrics[name] = FunctionReward(key, entry, [rows])

    @property
    def scorer_models(self) -> list[ClassifierReward | MetricReward]:
        metrics = [metric for metric in self._metrics.values() if isinstance(metric, MetricReward)]
        return [*(self.scorer.scorer_models if self.scorer else ()), *metrics]

    @property
    def reads_completions(self) -> bool:
        return self.scorer is not None or bool(self._metrics)

    @property
    def figures(self) -> list[str]:
        """The names that an evaluation by these scorers has, the most telling first."""
        rewards = ["reward", *(f"reward/{n}" for n in self.scorer.names)] if self.scorer else []
        of_responses = ["response_tokens", "truncated"] if self.reads_completions else []
        return [*rewards, *self._metrics, *self.perplexities, *of_responses]

    def measure(self, samples: Samples) -> dict[str, Measurement]:
        found = {}
        if self.scorer is not None:
            scores = self.scorer(samples)
            found["reward"] = Measurement.mean(scores.total.tolist())
            found |= {f"reward/{n}": Measurement.mean(v) for n, v in scores.by_name.items()}
        measure = partial(self._measure_metrics, samples)
        return found | ranks.on_rank_zero(partial(call_interruptibly, measure))

    def _measure_metrics(self, samples: Samples) -> dict[str, Measurement]:
        found = {}
        for name, metric in self._metrics.items():
            if isinstance(metric, MetricReward):
                found[name] = metric.measure(samples)
            else:
                found |= _parse_measurements(name, metric(samples), samples)
        return found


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
        return {name: Measurement.mean(per_token_scores(figure, samples).sum(-1).tolist())}
    except UsageError as error:
        raise UsageError(f"The metric {name!r} {error}") from None
