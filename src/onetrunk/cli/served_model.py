"""A classifier reward, planned and loaded on its own."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from onetrunk.config.load import load_sections
from onetrunk.core.config_base import Section
from onetrunk.core.errors import UsageError
from onetrunk.core.types import Extent
from onetrunk.engine.config import MemoryConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.hardware import default_device, device_named, hardware_for, is_present
from onetrunk.engine.memory.job import Job, Texts
from onetrunk.engine.memory.planner import Planner
from onetrunk.engine.memory.verdict import PlanReport
from onetrunk.scoring.rewards.classifier import ClassifierReward
from onetrunk.scoring.rewards.config import ClassifierRewardConfig
from onetrunk.scoring.rewards.samples import Samples
from onetrunk.scoring.server.batching import MOST_SAMPLES, Sample

# Texts are not known in advance, and a whole context may be far more than any will fill.
_PLANNED_TOKENS = 2048
_FLAGS = {
    "MODEL: ": "",
    "MODEL.model": "MODEL",
    "--model.load_kwargs.trust_remote_code true": "--trust-remote-code",
    "memory.limit": "--memory-limit",
    "memory.micro_batch_tokens": "--batch-tokens",
    "Remove the key": "Remove the flag",
}


class _Settings(Section):
    rewards: list[ClassifierRewardConfig]
    memory: MemoryConfig


class ServedModel:
    def __init__(self, reward: Mapping[str, Any], memory: Mapping[str, Any]) -> None:
        with _keys_as_flags():
            settings = load_sections(_Settings, {"rewards": [reward], "memory": memory}, ())
            self._reward = _load_classifier(settings.rewards[0], settings.memory)
        self.columns = self._reward.columns
        self.optional_columns = self._reward.optional_columns

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        rows, completions = [s.row for s in samples], [s.completion for s in samples]
        with _keys_as_flags():
            return self._reward(Samples(rows, completions, [], 0)).tolist()  # it reads only text


def _load_classifier(config: ClassifierRewardConfig, memory: MemoryConfig) -> ClassifierReward:
    device = device_named(config.device, default_device())
    if not is_present(device):
        raise UsageError(f"--device: this machine has no {device}.")
    reward = ClassifierReward("MODEL", config, [], device)
    (scorer,) = reward.scorer_footprints("auto")
    tokens = min(scorer.context, _PLANNED_TOKENS)
    job = Job(scorer.footprint, held_out_texts=Texts(MOST_SAMPLES, Extent(tokens, 0, tokens, 1)))
    budget = Budget(
        PlanReport(Planner(job, memory, hardware_for(memory, device)).best()).required()
    )
    with budget.unsplittable("while loading"):
        reward.load(budget, "auto")
    return reward


@contextmanager
def _keys_as_flags() -> Iterator[None]:
    """Reword errors, which name the keys of a config, to name this command's flags."""
    try:
        yield
    except UsageError as error:
        message = str(error)
        for key, flag in _FLAGS.items():
            message = message.replace(key, flag)
        message = re.sub(r"^(MODEL|rewards\.0)\.(?=\w+:)", "--", message, flags=re.MULTILINE)
        raise UsageError(message) from error.__cause__
