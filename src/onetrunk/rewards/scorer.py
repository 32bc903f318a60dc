"""Several rewards, checked and summed by weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onetrunk.errors import UsageError
from onetrunk.rewards.classifier import ClassifierReward
from onetrunk.rewards.config import FunctionRewardConfig, RewardConfig
from onetrunk.rewards.function import FunctionReward
from onetrunk.rewards.samples import Reward, Samples
from onetrunk.types import Row, Scores

_LARGEST = float(np.finfo(np.float32).max)


class Scorer:
    def __init__(
        self,
        configs: Sequence[RewardConfig],
        datasets: Sequence[Sequence[Row]],
        device: torch.device,
        batch_tokens: int,
    ) -> None:
        self._device = device
        self._rewards: dict[str, tuple[Reward, float]] = {}
        for index, (name, config) in enumerate(zip(_names(configs), configs, strict=True)):
            reward: Reward
            if isinstance(config, FunctionRewardConfig):
                reward = FunctionReward(f"rewards.{index}.function", config.function, datasets)
            else:
                reward = ClassifierReward(f"rewards.{index}", config, device, batch_tokens)
            self._rewards[name] = reward, config.weight

    def __call__(self, samples: Samples) -> Scores:
        lengths = [len(ids) for ids in samples.completion_ids]
        total = np.zeros((len(lengths), max(lengths)))
        by_name = {}
        for name, (reward, weight) in self._rewards.items():
            returned = reward(samples)
            try:
                per_token = _per_token(returned, samples)
            except UsageError as error:
                raise UsageError(f"The reward {name!r} {error}") from None
            total += weight * per_token
            by_name[name] = per_token.sum(-1).tolist()
        return Scores(torch.tensor(total, dtype=torch.float32, device=self._device), by_name)


def _names(configs: Sequence[RewardConfig]) -> list[str]:
    given = [config.name for config in configs if config.name]
    if repeated := [name for name in given if given.count(name) > 1]:
        raise UsageError(f"rewards: two entries have the name {repeated[0]!r}. Rename one.")
    names: list[str] = []
    for config in configs:
        name, copy = config.name or config.default_name, 1
        while not config.name and name in given + names:
            copy += 1
            name = f"{config.default_name}_{copy}"
        names.append(name)
    return names


def _per_token(returned: Any, samples: Samples) -> np.ndarray:
    lengths = [len(ids) for ids in samples.completion_ids]
    scores = _plain(returned)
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
            if not isinstance(number, int | float) or not abs(number) <= _LARGEST:
                found = "NaN" if number != number else f"{number!r:.60}"
                raise UsageError(f"returned {found} for {sample}. Scores must be finite numbers.")
        per_token[row, length - len(numbers) : length] = numbers
    return per_token


def _plain(value: Any) -> Any:
    """Tensors, arrays and tuples of any dtype, at any depth, as Python lists and numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple | range) else value
