"""Several rewards, checked and summed by weight."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
import torch

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Scores
from onetrunk.data.columns.table import Rows
from onetrunk.engine import ranks
from onetrunk.scoring.rewards.classifier import ClassifierReward
from onetrunk.scoring.rewards.config import (
    FunctionRewardConfig,
    MetricRewardConfig,
    RewardConfig,
    UrlRewardConfig,
    entry_names,
)
from onetrunk.scoring.rewards.function import FunctionReward
from onetrunk.scoring.rewards.metric import MetricReward
from onetrunk.scoring.rewards.samples import LARGEST_SCORE, Reward, Samples
from onetrunk.scoring.rewards.url import UrlReward


class Scorer:
    def __init__(
        self,
        configs: Sequence[RewardConfig],
        datasets: Sequence[Rows],
        device: torch.device,
    ) -> None:
        self._device = device
        self._configs = dict(zip(entry_names("rewards", configs), configs, strict=True))
        self._rewards: dict[str, Reward] = {}
        for index, (name, config) in enumerate(self._configs.items()):
            key = f"rewards.{index}"
            if isinstance(config, FunctionRewardConfig):
                self._rewards[name] = FunctionReward(key, config, datasets)
            elif isinstance(config, MetricRewardConfig):
                self._rewards[name] = MetricReward(key, config, datasets, device)
            elif isinstance(config, UrlRewardConfig):
                self._rewards[name] = UrlReward(key, name, config)
            else:
                self._rewards[name] = ClassifierReward(key, config, datasets, device)

    @property
    def scorer_models(self) -> list[ClassifierReward | MetricReward]:
        """Each has to be loaded before it is called."""
        return [r for r in self._rewards.values() if isinstance(r, ClassifierReward | MetricReward)]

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
        """Rewards on other devices and machines go on in the background until the result is called.

        Only a model on the policy's devices is divided among the processes. The first asks every
        other reward, which thus sees the whole step, whatever the number of processes.
        """
        elsewhere = {
            name: _in_background(partial(reward, samples)) if ranks.world.is_first else list
            for name, reward in self._rewards.items()
            if getattr(reward, "runs_elsewhere", False)
        }
        found = {}
        for name, reward in self._rewards.items():
            if name not in elsewhere:
                ask: Callable[[], Any] = partial(reward, samples)
                if getattr(reward, "is_divided", False):
                    ask = ask().tolist
                found[name] = ranks.on_rank_zero(partial(_checked, name, ask, samples))

        def finish() -> Scores:
            for name, wait in elsewhere.items():
                found[name] = ranks.on_rank_zero(partial(_checked, name, wait, samples))
            total = sum(config.weight * found[name] for name, config in self._configs.items())
            by_name = {name: found[name].sum(-1).tolist() for name in self._configs}
            return Scores(torch.tensor(total, dtype=torch.float32, device=self._device), by_name)

        return finish


def _checked(name: str, ask: Callable[[], Any], samples: Samples) -> np.ndarray:
    returned = ask()
    try:
        return per_token_scores(returned, samples)
    except UsageError as error:
        raise UsageError(f"The reward {name!r} {error}") from None


def _in_background(work: Callable[[], Any]) -> Callable[[], Any]:
    """An executor's thread would keep the process alive while a server does not answer."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result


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
    """Tensors, arrays and tuples of any dtype, at any depth, as Python lists and numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, np.floating):  # Python has no long double, so `tolist` leaves those
        return float(value)
    return [as_plain(item) for item in value] if isinstance(value, list | tuple | range) else value
