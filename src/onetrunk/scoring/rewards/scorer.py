"""Functions and metrics as rewards, and the scorer that sums all of a run's rewards by weight."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.ops.precision import Numerics, Precision
from onetrunk.core.types import Scores
from onetrunk.core.user_code import Call, keywords_of
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.data.config import TextFormat
from onetrunk.engine import ranks
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import ScorerFootprint
from onetrunk.model.footprint.base import ReaderFootprint
from onetrunk.scoring.metrics.catalogue import build_metric
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.measurement import EncoderMetric, Measurement, Texts
from onetrunk.scoring.rewards.classifier import ClassifierReward
from onetrunk.scoring.rewards.config import (
    FunctionRewardConfig,
    MetricRewardConfig,
    RewardConfig,
    UrlRewardConfig,
    entry_names,
)
from onetrunk.scoring.rewards.samples import (
    LARGEST_SCORE,
    Samples,
    require_numbers,
    require_references,
)
from onetrunk.scoring.rewards.url import UrlReward, start_in_background

_GIVEN = ("prompts", "completions", "completion_ids")

Result = TypeVar("Result")

# Raises if the run has been asked to stop.
obey_stop: ContextVar[Callable[[], None]] = ContextVar("obey_stop", default=lambda: None)


def call_interruptibly(work: Callable[[], Result]) -> Result:
    """Call a reward or a metric, which a signal may abandon at any point."""
    result = work()
    obey_stop.get()()  # if it caught the interruption, its scores are not to be trusted
    return result


class FunctionReward:
    """Calls a function by keyword, with those of the samples' fields that it accepts."""

    def __init__(self, key: str, call: Call, datasets: Iterable[Rows]) -> None:
        self._function = call.bound(key)
        named, self._accepts_all = keywords_of(self._function)
        self._accepted = set(named)
        self._fixed = set(getattr(self._function, "keywords", ())) & set(call.args)
        if clash := self._fixed.intersection(_GIVEN):
            raise UsageError(f"{key}.args.{min(clash)}: this argument comes from the samples.")
        key, function = f"{key}.function", getattr(self._function, "forward", self._function)
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise UsageError(f"{key}: a reward is called by keyword. Remove the '/' from it.")

        self._columns: set[str] = set()
        for rows in datasets:
            columns = rows.columns - {"prompt"}
            self._columns |= columns
            if clash := columns.intersection(_GIVEN):
                raise UsageError(f"{key}: the column {min(clash)!r} hides an argument. Rename it.")
            available = [*_GIVEN, *sorted(columns), "tokenizer"]
            for parameter in named.values():
                if parameter.default is parameter.empty and parameter.name not in available:
                    raise UsageError(
                        f"{key}: the function needs {parameter.name!r}, which the data does not "
                        f"have. {suggest(parameter.name, available)}"
                    )

    def __call__(self, samples: Samples) -> Any:
        rows = samples.rows
        columns = self._columns.union(*rows) - {"prompt"}
        arguments = {name: [row.get(name) for row in rows] for name in sorted(columns)}
        arguments["prompts"] = [row["prompt"] for row in rows]
        arguments["completions"] = [
            text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
            for row, text in zip(rows, samples.completions, strict=True)
        ]
        arguments["completion_ids"] = list(samples.completion_ids)
        # Copies, one for each sample, so that a function which edits them cannot change the run.
        copies = {
            name: [deepcopy(value) for value in values]
            for name, values in arguments.items()
            if self._accepts_all or name in self._accepted
        }
        if "tokenizer" in self._accepted:  # only by name: **columns holds nothing but lists
            copies.setdefault("tokenizer", samples.tokenizer)
        return self._function(**{name: copies[name] for name in copies if name not in self._fixed})


class MetricReward:
    def __init__(
        self, key: str, config: MetricConfig, datasets: Sequence[Rows], device: torch.device
    ) -> None:
        self._key = key
        self._config = config
        self._device = device
        self._datasets = datasets
        for rows in datasets if config.needs_references else ():
            require_references(key, rows, config.column)
        self._metric = build_metric(key, config, device)

    def scorer_footprints(self, _precision: Precision) -> list[ScorerFootprint]:
        if not isinstance(self._metric, EncoderMetric):
            return []
        footprint = ReaderFootprint("", self._metric.hollow(), None, Numerics(self._device))
        return [ScorerFootprint(footprint, self._metric.context, self._device, can_move=False)]

    def load(self, _budget: Budget, _precision: Precision, is_legacy: bool = False) -> None:
        if is_legacy:
            self._metric = build_metric(self._key, self._config, self._device, is_legacy)
        elif self._config.metric == "numeric_match":
            for rows in self._datasets:
                require_numbers(self._key, rows, self._config.column)
        if isinstance(self._metric, EncoderMetric) and ranks.world.is_first:
            self._metric.load()

    def measure(self, samples: Samples) -> Measurement:
        config = self._config
        references = [
            [text for text in references_of(row, config.column) if text.strip()]
            for row in (samples.rows if config.needs_references else ())
        ]
        lengths = [len(ids) / samples.max_new_tokens for ids in samples.completion_ids]
        return self._metric(Texts(samples.completions, references, lengths))

    def __call__(self, samples: Samples) -> list[float]:
        scores = self.measure(samples).per_sample
        assert scores is not None
        return [-score for score in scores] if self._config.lower_is_better else scores


class Scorer:
    """Calls each reward of a run, checks its scores, and sums them by weight."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        datasets: Sequence[Rows],
        device: torch.device,
        form: TextFormat | None = None,
    ) -> None:
        """`form` is the run's text format, whose date and version classifiers follow."""
        self._device = device
        self._configs = dict(zip(entry_names("rewards", configs), configs, strict=True))
        self._rewards: dict[str, Callable[[Samples], Any]] = {}
        for index, (name, config) in enumerate(self._configs.items()):
            key = f"rewards.{index}"
            if isinstance(config, FunctionRewardConfig):
                self._rewards[name] = FunctionReward(key, config, datasets)
            elif isinstance(config, MetricRewardConfig):
                self._rewards[name] = MetricReward(key, config, datasets, device)
            elif isinstance(config, UrlRewardConfig):
                self._rewards[name] = UrlReward(key, name, config)
            else:
                self._rewards[name] = ClassifierReward(key, config, datasets, device, form)

    @property
    def scorer_models(self) -> list[ClassifierReward | MetricReward]:
        """The rewards that may hold a model. Each has to be loaded before it is called."""
        return [r for r in self._rewards.values() if isinstance(r, ClassifierReward | MetricReward)]

    def require_room(self, new_tokens: int) -> None:
        """Refuse a limit on responses that lets them outgrow a reward model's context."""
        for reward in self._rewards.values():
            if isinstance(reward, ClassifierReward):
                reward.require_room(new_tokens)

    @property
    def names(self) -> list[str]:
        return list(self._configs)

    @property
    def judges(self) -> dict[str, float]:
        """The weights of the rewards that can rate a reference: a metric finds it perfect."""
        configs = self._configs.items()
        return {n: c.weight for n, c in configs if not isinstance(c, MetricRewardConfig)}

    def __call__(self, samples: Samples) -> Scores:
        return self.start(samples)()

    def start(self, samples: Samples) -> Callable[[], Scores]:
        """Score the samples, and return a function that waits for rewards that run elsewhere.

        Only a model on the policy's devices is divided among the processes. The first asks every
        other reward, which thus sees the whole step, whatever the number of processes.
        """
        elsewhere: dict[str, Callable[[], Any]] = {
            name: start_in_background(partial(reward, samples)) if ranks.world.is_first else list
            for name, reward in self._rewards.items()
            if getattr(reward, "runs_elsewhere", False)
        }
        found = {}
        for name, reward in self._rewards.items():
            if name not in elsewhere:
                ask: Callable[[], Any] = partial(reward, samples)
                if getattr(reward, "is_divided", False):
                    ask = ask().tolist
                found[name] = ranks.on_rank_zero(partial(_collect_scores, name, ask, samples))
        return partial(self._finish, samples, found, elsewhere)

    def _finish(
        self, samples: Samples, found: dict[str, np.ndarray], pending: dict[str, Callable[[], Any]]
    ) -> Scores:
        for name, wait in pending.items():
            found[name] = ranks.on_rank_zero(partial(_collect_scores, name, wait, samples))
        total = sum(config.weight * found[name] for name, config in self._configs.items())
        by_name = {name: found[name].sum(-1).tolist() for name in self._configs}
        return Scores(torch.tensor(total, dtype=torch.float32, device=self._device), by_name)


def _collect_scores(name: str, ask: Callable[[], Any], samples: Samples) -> np.ndarray:
    returned = call_interruptibly(ask)
    try:
        return per_token_scores(returned, samples)
    except UsageError as error:
        raise UsageError(f"The reward {name!r} {error}") from None


def per_token_scores(returned: Any, samples: Samples) -> np.ndarray:
    lengths = [len(ids) for ids in samples.completion_ids]
    scores = as_plain(returned)
    if not isinstance(scores, list):
        raise UsageError(f"returned {returned!r:.60}. It should return a score for each sample.")
    if len(scores) != len(lengths):
        raise UsageError(f"returned {len(scores)} scores for {len(lengths)} samples.")
    per_token = np.zeros((len(lengths), max(lengths)))
    for row, (score, length) in enumerate(zip(scores, lengths, strict=True)):
        sample = f"the completion {samples.completions[row]!r:.80}"
        if isinstance(score, list) and len(score) != length:
            raise UsageError(
                f"returned {len(score)} scores for the {length} tokens of {sample}. "
                "Return one number, or one for each id in completion_ids."
            )
        numbers = score if isinstance(score, list) else [score]
        for number in numbers:
            if not isinstance(number, int | float) or not abs(number) <= LARGEST_SCORE:
                found = "NaN" if number != number else f"{number!r:.60}"
                raise UsageError(f"returned {found} for {sample}. Scores must be finite numbers.")
        per_token[row, length - len(numbers) : length] = numbers
    return per_token


def as_plain(value: Any) -> Any:
    """Convert tensors, arrays and tuples, at any depth, to Python lists and numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, np.floating):  # Python has no long double, so `tolist` leaves those
        return float(value)
    return [as_plain(item) for item in value] if isinstance(value, list | tuple | range) else value
