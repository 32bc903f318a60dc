"""A run in parts: generate, score, update, evaluate, save."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from onetrunk.config.reading import ConfigLike, load_config
from onetrunk.errors import UsageError
from onetrunk.evaluation.result import Evaluation
from onetrunk.run_folder import RunFolder, require_unused
from onetrunk.training.online import OnlineTraining
from onetrunk.training.start import start_training
from onetrunk.types import Metrics, Rollouts, Scores


class Trainer:
    """Everything that `onetrunk.train` does, for those who write their own loop.

    while trainer.step < trainer.steps:
        rollouts = trainer.generate()
        metrics = trainer.update(rollouts, trainer.score(rollouts))  # offline: trainer.update()
    trainer.save()
    """

    def __init__(self, config: ConfigLike) -> None:
        self.config = load_config(config)
        require_unused(self.config.run.dir)
        self._training = start_training(self.config)
        self.device = self._training.device

    @property
    def step(self) -> int:
        """The number of steps that are done."""
        return self._training.step

    @property
    def steps(self) -> int:
        """The number of steps that the config asks for."""
        return self._training.steps

    @property
    def model(self) -> Any:
        """What is being trained, as a transformers or a peft model."""
        return self._training.trainee.model

    @property
    def tokenizer(self) -> Any:
        return self._training.trainee.tokenizer

    @property
    def fast_paths(self) -> dict[str, bool]:
        """Each fast path that applies to this model and way of training, and whether it is on."""
        return self._training.trainee.fast_paths

    def generate(self, prompts: Iterable[Any] | None = None) -> Rollouts:
        """Samples the next step's rollouts, for its share of the data or for the given prompts."""
        return self._online.generate(prompts)

    def score(self, rollouts: Rollouts) -> Scores:
        return self._online.score(rollouts)

    def update(self, rollouts: Rollouts | None = None, scores: Scores | None = None) -> Metrics:
        """Completes a step and returns its metrics. Whatever is not given is made as in `train`."""
        if rollouts is None and scores is not None:
            raise UsageError("update() needs the rollouts that these scores belong to.")
        if rollouts is None:
            return self._training.advance().metrics
        return self._online.update(rollouts, scores or self.score(rollouts))

    def evaluate(self) -> Evaluation:
        if self._training.best is None:
            raise UsageError(
                "There are no held-out rows to evaluate on. Name them in data.eval, or split a "
                "share off with data.held_out."
            )
        return self._training.evaluate()

    def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Writes the model, its tokenizer and the critic; by default to the run's `model/`."""
        target = self._folder.model if folder is None else Path(folder)
        self._training.save(target)
        return target

    @cached_property
    def _folder(self) -> RunFolder:
        return RunFolder.create(self.config)

    @property
    def _online(self) -> OnlineTraining:
        if not isinstance(self._training, OnlineTraining):
            raise UsageError(
                f"{self.config.method.name} learns from its data and has no rollouts. "
                "Call update() with no arguments."
            )
        return self._training
