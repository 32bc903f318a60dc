"""What every kind of training has."""

import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import set_seed

from onetrunk.config.schema import Config
from onetrunk.data.stored_format import StoredFormat
from onetrunk.errors import require_package
from onetrunk.evaluation.best import Best
from onetrunk.evaluation.config import EvaluationConfig
from onetrunk.evaluation.held_out import spread_over
from onetrunk.evaluation.result import Evaluation, Sample
from onetrunk.model.config import ModelConfig
from onetrunk.model.source import ModelSource
from onetrunk.rewards.classifier import ClassifierReward
from onetrunk.rewards.metric import MetricReward
from onetrunk.rows.held_out import split_off
from onetrunk.rows.reading import Purpose, read_splits
from onetrunk.rows.table import Rows
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.job import Job
from onetrunk.runtime.schedule import lr_factor
from onetrunk.trainees.judge import Judge
from onetrunk.trainees.policy import Policy
from onetrunk.types import Metrics

logger = logging.getLogger(__name__)

_LEAST_SHARE = 0.05


class Step(NamedTuple):
    metrics: Metrics
    tokens: int  # those that were sampled, or else those that were read
    samples: list[Sample]


class Training(ABC):
    """A constructor checks and prepares all that needs no weights. Those come with `load`."""

    trainee: Policy | Judge
    steps: int
    best: Best | None = None  # there is one if there are held-out rows

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.step = 0  # updates that are done
        self._model_users: list[ClassifierReward | MetricReward] = []
        if config.optimizer.name == "adamw_8bit":
            require_package("optimizer.name: adamw_8bit", "bitsandbytes")

    def job(self, config: Config) -> Job:
        """For the planner. The config may train the model in another way than this training."""
        job, precision = self._job(config.model), config.model.precision
        given = config.model.name
        weights = () if isinstance(given, str) else given.parameters()
        return replace(
            job,
            raters=[r for user in self._model_users for r in user.raters(precision)],
            has_8bit_optimizer=config.optimizer.name == "adamw_8bit",
            loaded=sum(weight.nbytes for weight in weights if weight.device == self.device),
        )

    def load(self, budget: Budget) -> None:
        with budget.unsplittable("while loading"):
            for user in self._model_users:
                user.load(budget, self.config.model.precision)
            set_seed(self.config.run.seed)
            self._load(budget)

    @abstractmethod
    def _job(self, model: ModelConfig) -> Job: ...

    @abstractmethod
    def _load(self, budget: Budget) -> None: ...

    @abstractmethod
    def advance(self) -> Step: ...

    @abstractmethod
    def evaluate(self) -> Evaluation: ...

    def save(self, folder: Path) -> None:
        with self.trainee.budget.unsplittable("while saving"):
            self.trainee.save(folder)

    def _next_lr(self) -> float:
        optimizer = self.config.resolved_optimizer
        assert optimizer.lr is not None
        return optimizer.lr * lr_factor(optimizer, self.step + 1, self.steps)

    def _read(self, purpose: Purpose) -> tuple[Rows, Rows | None]:
        config = self.config
        train, held_out = read_splits(config.data, purpose)
        asking = [key for key in self._keys_for_evaluation() if config.is_set(key)]
        if held_out is None and asking and config.data.held_out == "auto":
            train, held_out = split_off(train, _LEAST_SHARE)  # however few the rows are
        if held_out is None and asking:
            logger.warning(f"With data.held_out 0, these have no effect: {', '.join(asking)}.")
        return train, held_out and spread_over(held_out, config.evaluation.max_rows)

    def _record_format(self, rows: Rows, source: ModelSource) -> None:
        form = StoredFormat.of_data(self.config.data, rows)
        form.warn_if_changed(source.tokenizer)
        form.hand_to(source.tokenizer)

    def _keys_for_evaluation(self) -> list[str]:
        return ["run.eval_every", *(f"evaluation.{key}" for key in EvaluationConfig.model_fields)]
