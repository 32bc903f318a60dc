"""Metrics as rewards, and the scorer that sums all of a run's rewards by weight."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch

from onetrunk.core.coroutines import run_coroutine
from onetrunk.core.errors import UsageError
from onetrunk.core.ops.precision import Numerics, Precision
from onetrunk.core.types import Metrics, Rollouts, Row, Scores
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.data.config import TextFormat
from onetrunk.engine import ranks
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import ScorerFootprint
from onetrunk.model.footprint.base import ReaderFootprint
from onetrunk.scoring.metrics.catalogue import build_metric
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.encoders import EncoderMetric
from onetrunk.scoring.metrics.measurement import Measurement, Texts
from onetrunk.scoring.metrics.sources import read_source
from onetrunk.scoring.rewards.calls import Query, run_queries
from onetrunk.scoring.rewards.classifier import ClassifierReward
from onetrunk.scoring.rewards.config import (
    FunctionRewardConfig,
    JudgeRewardConfig,
    MetricRewardConfig,
    RewardConfig,
    UrlRewardConfig,
    entry_names,
)
from onetrunk.scoring.rewards.connection import start_in_background
from onetrunk.scoring.rewards.function import FunctionReward
from onetrunk.scoring.rewards.judge import Judge
from onetrunk.scoring.rewards.samples import (
    LARGEST_SCORE,
    Samples,
    require_numbers,
    require_references,
    require_sources,
)
from onetrunk.scoring.rewards.url import UrlReward

_ENVIRONMENT = "environment"  # the name of its own reward


class MetricReward:
    def __init__(
        self, key: str, config: MetricConfig, datasets: Sequence[Rows], device: torch.device
    ) -> None:
        """The first of `datasets` is the corpus, so held-out rows shape no reward in training."""
        self._key = key
        self._config = config
        self._device = device
        self._datasets = datasets
        for rows in datasets if config.needs_references else ():
            require_references(key, rows, config.column)
        for rows in datasets if config.source_column else ():
            require_sources(key, rows, config)
        self._metric = build_metric(key, config, device, corpus=self._read_corpus)

    def scorer_footprints(self, _precision: Precision) -> list[ScorerFootprint]:
        if not isinstance(self._metric, EncoderMetric):
            return []
        footprint = ReaderFootprint("", self._metric.hollow(), None, Numerics(self._device))
        return [ScorerFootprint(footprint, self._metric.context, self._device, can_move=False)]

    def load(self, budget: Budget, _precision: Precision, is_legacy: bool = False) -> None:
        if is_legacy:
            self._metric = build_metric(
                self._key, self._config, self._device, is_legacy, self._read_corpus
            )
        elif self._config.metric == "numeric_match":
            for rows in self._datasets:
                require_numbers(self._key, rows, self._config.column)
        if isinstance(self._metric, EncoderMetric) and ranks.world.is_first:
            self._metric.load(budget)

    def measure(self, samples: Samples) -> Measurement:
        config = self._config
        references = list(map(self._references, samples.rows if config.needs_references else ()))
        sources = [read_source(row, config) for row in samples.rows if config.source_column]
        counts = samples.sampled_tokens or map(len, samples.completion_ids)
        lengths = [count / samples.max_new_tokens for count in counts]
        return self._metric(Texts(samples.completions, references, lengths, sources))

    def _references(self, row: Row) -> list[str]:
        return [text for text in references_of(row, self._config.column) if text.strip()]

    def _read_corpus(self) -> Iterable[list[str]]:
        return map(self._references, self._datasets[0])

    def __call__(self, samples: Samples) -> list[float | None]:
        scores, sign = self.measure(samples).per_sample, -1 if self._config.lower_is_better else 1
        assert scores is not None
        return [None if score is None else sign * score for score in scores]


class Scorer:
    """Calls each reward of a run, checks its scores, and sums them by weight."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        datasets: Sequence[Rows],
        device: torch.device,
        form: TextFormat | None = None,
        *,
        has_environment: bool = False,
        earns: bool = False,
    ) -> None:
        """`form` is the run's text format, whose date and version classifiers follow.

        With `has_environment` the samples are episodes, and with `earns` they have `earned`.
        """
        if not (configs or has_environment):
            raise UsageError("rewards: without an environment, there has to be at least one.")
        self.has_environment = has_environment
        self._device = device
        self._configs = dict(zip(entry_names("rewards", configs), configs, strict=True))
        self._weights = {name: config.weight for name, config in self._configs.items()}
        self._rewards: dict[str, Callable[[Samples], Any]] = {}
        for index, (name, config) in enumerate(self._configs.items()):
            key = f"rewards.{index}"
            if earns and name == _ENVIRONMENT:
                raise UsageError(f"{key}: {name!r} is the environment's own. Set another name.")
            if isinstance(config, FunctionRewardConfig):
                self._rewards[name] = FunctionReward(key, config, datasets, has_environment)
            elif isinstance(config, MetricRewardConfig):
                self._rewards[name] = MetricReward(key, config, datasets, device)
            elif isinstance(config, UrlRewardConfig):
                self._rewards[name] = UrlReward(key, name, config)
            elif isinstance(config, JudgeRewardConfig):
                self._rewards[name] = Judge(key, name, config, datasets)
            else:
                self._rewards[name] = ClassifierReward(key, config, datasets, device, form)
        if earns:
            self._rewards[_ENVIRONMENT], self._weights[_ENVIRONMENT] = _read_earned, 1.0

    @property
    def scorer_models(self) -> list[ClassifierReward | MetricReward]:
        """The rewards that may hold a model. Each has to be loaded before it is called."""
        return [r for r in self._rewards.values() if isinstance(r, ClassifierReward | MetricReward)]

    @property
    def reads_environments(self) -> bool:
        return any(getattr(own, "reads_environments", False) for own in self._rewards.values())

    def require_room(self, new_tokens: int) -> None:
        """Refuse a limit on responses that lets them outgrow a reward model's context."""
        for reward in self._rewards.values():
            if isinstance(reward, ClassifierReward):
                reward.require_room(new_tokens)

    @property
    def names(self) -> list[str]:
        return list(self._rewards)

    @property
    def judges(self) -> dict[str, float]:
        """The weights of the rewards that can rate a reference.

        A metric would find it perfect, and it is no episode that an environment has seen.
        """
        configs = () if self.has_environment else self._configs.items()
        return {n: c.weight for n, c in configs if not isinstance(c, MetricRewardConfig)}

    def __call__(self, samples: Samples) -> Scores:
        return self.start(samples)()

    def start(self, samples: Samples) -> Callable[[], Scores]:
        """Score the samples, and return a function that waits for rewards that run elsewhere."""
        return self.start_beside(samples, [])[0]

    def start_beside(
        self, samples: Samples, others: Sequence[Query]
    ) -> tuple[Callable[[], Scores], list[Any]]:
        """Do what `start` does, and also answer other queries, concurrently if they are async.

        Only a model on the policy's devices is divided among the processes. The first asks every
        other reward, which thus sees the whole step, whatever the number of processes.
        """
        shown = samples.without_broken()
        here: dict[str, Query] = {}
        elsewhere: dict[str, Query] = {}
        with ExitStack() as on_failure:
            for name, reward in self._rewards.items():
                parse = partial(_parse_scores, f"The reward {name!r}", samples)
                if not shown.completions:
                    here[name] = Query(list, parse)
                elif getattr(reward, "runs_elsewhere", False):
                    future = _start_elsewhere(reward, shown)
                    on_failure.callback(future.cancel)
                    elsewhere[name] = Query(future.result, parse)
                else:
                    here[name] = Query(partial(reward, shown), parse)
            for name, query in here.items():
                if getattr(self._rewards[name], "is_divided", False):
                    here[name] = query._replace(ask=partial(as_plain, query.ask()))
            answers = run_queries([*here.values(), *others])
            cancel = on_failure.pop_all()

        def finish() -> Scores:
            found = dict(zip(here, answers, strict=False))
            with cancel:
                for name, query in elsewhere.items():
                    (found[name],) = run_queries([query])
            return self._sum(samples, found)

        return finish, answers[len(here) :]

    def _sum(self, samples: Samples, found: Mapping[str, np.ndarray]) -> Scores:
        count, width = len(samples.completions), max(map(len, samples.completion_ids))
        total, scored = np.zeros((count, width)), np.zeros(count, dtype=bool)
        is_intact, is_whole = np.isin(range(count), samples.intact), np.ones(count, dtype=bool)
        unparsed = {}
        for name, weight in self._weights.items():
            is_none = np.isnan(found[name][:, 0])
            total += weight * np.nan_to_num(found[name])
            if weight or not any(self._weights.values()):  # at weight 0, a reward is only logged
                scored |= ~is_none
            if isinstance(self._rewards[name], Judge):
                unparsed[name] = (is_none & is_intact).tolist()
                # The sum of the other rewards alone would count the judge's score as 0.
                is_whole &= ~is_none | (weight == 0)
        scored &= is_whole
        return Scores(
            torch.tensor(total * scored[:, None], dtype=torch.float32, device=self._device),
            {name: list_totals(found[name]) for name in self._weights},
            torch.tensor(scored, device=self._device),
            unparsed,
        )


def _read_earned(samples: Samples) -> Sequence[list[float] | None]:
    return samples.earned or [None] * len(samples.completions)


def _start_elsewhere(reward: Callable[[Samples], Any], samples: Samples) -> Future[Any]:
    if not ranks.world.is_first:
        return Future()  # nobody waits for it
    if isinstance(reward, Judge):
        return run_coroutine(reward(samples))
    return start_in_background(partial(reward, samples))


def summarise_scores(scores: Scores) -> Metrics:
    """Average the sum and each reward over the samples that they scored, and count the others."""
    figures: Metrics = {}
    if totals := scores.total[scores.scored].tolist():
        figures["reward"] = fmean(totals)
        figures["reward_std"] = pstdev(totals) if math.isfinite(sum(totals)) else math.nan
    for name, own in scores.by_name.items():
        if given := [score for score in own if score is not None]:
            figures[f"reward/{name}"] = fmean(given)
    if unscored := len(scores.scored) - len(totals):
        figures["unscored"] = unscored / len(scores.scored)
    return figures | {f"unparsed/{name}": sum(flags) for name, flags in scores.unparsed.items()}


def read_own_scores(given: Any, rollouts: Rollouts) -> Scores | None:
    """Make `Scores` of what a user's loop hands in. Per-token rows may be padded with zeros."""
    if given is None or isinstance(given, Scores):
        return given
    ids, rows = rollouts.completion_ids, as_plain(given)
    if isinstance(rows, list) and len(rows) == len(ids):
        width = max(map(len, ids))
        rows = [_unpad(row, len(own), width) for row, own in zip(rows, ids, strict=True)]
    samples = Samples(rollouts.rows, rollouts.completions, ids, 0)
    found = torch.from_numpy(_parse_scores("update(): your scoring", samples, rows)).float()
    found = found.to(rollouts.mask.device)
    found[[at for at, own in enumerate(rollouts.episodes or ()) if own.fault]] = torch.nan
    return Scores(found.nan_to_num(), {}, ~found[:, 0].isnan())


def _unpad(score: Any, length: int, width: int) -> Any:
    is_padded = isinstance(score, list) and len(score) == width and not any(score[length:])
    return score[:length] if is_padded else score


def _parse_scores(source: str, samples: Samples, returned: Any) -> np.ndarray:
    try:
        return per_token_scores(returned, samples)
    except UsageError as error:
        raise UsageError(f"{source} {error}") from None


def per_token_scores(returned: Any, samples: Samples) -> np.ndarray:
    """Check the scores of the intact samples, and lay them out with a row for every sample.

    A sample without a score gets a row of NaN.
    """
    lengths, intact = [len(ids) for ids in samples.completion_ids], samples.intact
    scores = as_plain(returned)
    if not isinstance(scores, list):
        raise UsageError(f"returned {returned!r:.60}. It should return a score for each sample.")
    if len(scores) != len(intact):
        raise UsageError(f"returned {len(scores)} scores for {len(intact)} samples.")
    per_token = np.full((len(lengths), max(lengths)), np.nan)
    for row, score in zip(intact, scores, strict=True):
        if score is None:
            continue
        length, sample = lengths[row], f"the completion {samples.completions[row]!r:.80}"
        if isinstance(score, list) and len(score) != length:
            raise UsageError(
                f"returned {len(score)} scores for the {length} tokens of {sample}. "
                "Return one number, or one for each id in completion_ids."
            )
        numbers = score if isinstance(score, list) else [score]
        for number in numbers:
            if not isinstance(number, int | float) or not abs(number) <= LARGEST_SCORE:
                found = "NaN" if number != number else f"{number!r:.60}"
                raise UsageError(
                    f"returned {found} for {sample}. Scores must be finite numbers, or None for "
                    "a whole sample that has none."
                )
        per_token[row] = 0
        per_token[row, length - len(numbers) : length] = numbers
    return per_token


def list_totals(per_token: np.ndarray) -> list[float | None]:
    return [None if math.isnan(total) else total for total in per_token.sum(-1).tolist()]


def as_plain(value: Any) -> Any:
    """Convert tensors, arrays and tuples, at any depth, to Python lists and numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, np.floating):  # Python has no long double, so `tolist` leaves those
        return float(value)
    return [as_plain(item) for item in value] if isinstance(value, list | tuple | range) else value
