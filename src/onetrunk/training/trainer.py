"""A run in parts: generate, score, update, evaluate, save."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

from torch import Tensor

from onetrunk.config.load import ConfigLike
from onetrunk.config.runs import config_to_train
from onetrunk.config.schema import Config
from onetrunk.core.errors import UsageError
from onetrunk.core.files import fixing_cache_folder
from onetrunk.core.types import Metrics, Rollouts, Scores
from onetrunk.core.user_modules import claim_modules
from onetrunk.engine import ranks
from onetrunk.engine.ranks.collectives import require_same_call
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.rewards.scorer import read_own_scores
from onetrunk.training.guest import changes_kind, restoring_generators, with_stand_in
from onetrunk.training.online import OnlineTraining
from onetrunk.training.run_folder.checkpointer import Checkpointer, save_elsewhere
from onetrunk.training.run_folder.folder import latest_run, require_unused
from onetrunk.training.setup import (
    join_run,
    load_training,
    open_new_folder,
    open_run,
    release_folder,
)

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_trainers: "WeakSet[Trainer]" = WeakSet()


def close_trainers_in_folder(config: Config) -> None:
    """Close this process's trainers that hold the run folder, as when a cell is run again."""
    for trainer in list(_trainers):
        held = trainer._checkpointer and trainer._checkpointer.folder.path
        path = held and (config.run.dir or latest_run(config.method.label))
        if held and path and held.resolve() == path.resolve():
            trainer.close()


def _run_on_every_rank(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(method)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        trainer: Any = args[0]
        trainer._training.patches.redo()  # it may be used again after `close`
        with trainer._modules.importable(), ranks.supervised():
            require_same_call(method.__name__)
            return method(*args, **kwargs)

    return checked


class Trainer:
    """Everything that `onetrunk.train` does, for those who write their own loop.

    while trainer.step < trainer.steps:
        rollouts = trainer.generate()
        metrics = trainer.update(rollouts, trainer.score(rollouts))  # offline: trainer.update()
    trainer.save()

    Under a launcher, every process makes the same calls and gets the same results.
    """

    def __init__(
        self, config: ConfigLike, *, resume: bool = False, overwrite: bool = False
    ) -> None:
        self._modules = claim_modules()
        with self._modules.importable():
            self.config = config_to_train(config, in_place=resume or overwrite)
            self._modules.add_folder_of(self.config.method.name)
        if changes_kind(self.config):  # otherwise the caller's loop may use its model as it trains
            self.config = with_stand_in(self.config)
        self._checkpointer: Checkpointer | None = None  # until a new run first needs its folder
        for key in ("trackers", "callbacks"):
            if getattr(self.config, key):
                logger.warning(f"{key} has no effect in a Trainer, where your own loop logs.")
        join_run(self.config.distributed)
        with (
            self._modules.importable(),
            fixing_cache_folder(),
            restoring_generators(),
            ranks.supervised(),
        ):
            if resume or overwrite:
                close_trainers_in_folder(self.config)
                self._checkpointer = open_run(self.config, resume, overwrite)
                self._checkpointer.unlogged = None  # logging and evaluating are now the caller's
                self._training = self._checkpointer.training
            else:
                ranks.on_rank_zero(lambda: require_unused(self.config.run.dir))
                self._training, self._experiment = load_training(self.config)
        self.config = self._training.config  # with what a launcher's file has decided
        self.device = self._training.device
        self.rank, self.processes = ranks.world.rank, ranks.world.count
        _trainers.add(self)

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
        return self._training.runner.model

    @property
    def tokenizer(self) -> Any:
        return self._training.runner.tokenizer

    @property
    def fast_paths(self) -> dict[str, bool]:
        """Each fast path that applies to this model and way of training, and whether it is on."""
        return self._training.runner.fast_paths

    @_run_on_every_rank
    def generate(self, prompts: Iterable[Any] | None = None) -> Rollouts:
        """Sample the next step's rollouts, for its share of the data or for the given prompts."""
        return self._online.sample(prompts)

    @_run_on_every_rank
    def score(self, rollouts: Rollouts) -> Scores:
        return self._online.start_rewards(rollouts)()

    @_run_on_every_rank
    def update(
        self,
        rollouts: Rollouts | None = None,
        scores: Scores | Sequence[Any] | Tensor | None = None,
    ) -> Metrics:
        """Complete a step and return its metrics. Whatever is not given is made as in `train`.

        `scores` are those of `score`, or your own in any form that a reward function may return.
        """
        if rollouts is None and scores is not None:
            raise UsageError("update() needs the rollouts that these scores belong to.")
        training = self._training
        if rollouts is None:
            batch = training.sample()
            scored = training.score(batch)
        else:
            # The user's own scores could differ between processes.
            shared = ranks.on_rank_zero(partial(read_own_scores, scores, rollouts))
            batch, scored = rollouts, self._online.score(rollouts, shared)
        metrics = training.update(batch, scored).metrics
        self._training.require_progress()
        return metrics

    @_run_on_every_rank
    def evaluate(self) -> Evaluation:
        if self._training.best is None:
            raise UsageError(
                "There are no held-out rows to evaluate on. Name them in data.eval, or split a "
                "share off with data.held_out."
            )
        return self._training.evaluate()

    @_run_on_every_rank
    def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write the model, its tokenizer, critic and card; by default to the run's `model/`."""
        if folder is None:
            return self._open_folder().save_model()
        save_elsewhere(self._training, Path(folder), self._checkpointer is not None)
        return Path(folder)

    @_run_on_every_rank
    def checkpoint(self) -> Path:
        """Write all that `resume=True` needs to go on from this step, and return the folder."""
        if not self.config.run.keep_checkpoints or not (folder := self._open_folder().checkpoint()):
            raise UsageError("run.keep_checkpoints is 0, so this run has no checkpoints.")
        return folder

    def close(self) -> None:
        """Let another run use the run folder, and undo the changes to the model's modules."""
        self._training.close()
        if self._checkpointer is not None:
            release_folder(self._checkpointer.folder)

    def _open_folder(self) -> Checkpointer:
        self._checkpointer = self._checkpointer or open_new_folder(self._training, self._experiment)
        if not ranks.all_gather(self._checkpointer.folder.is_claimed)[0]:
            raise UsageError("This trainer is closed, and its run folder may be another's now.")
        return self._checkpointer

    @property
    def _online(self) -> OnlineTraining:
        if not isinstance(self._training, OnlineTraining):
            raise UsageError(
                f"{self.config.method.name} learns from its data and has no rollouts. "
                "Call update() with no arguments."
            )
        return self._training
