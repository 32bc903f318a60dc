"""The base class of every kind of training, and the clock that times its phases."""

import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import set_seed

from onetrunk.config.schema import Config
from onetrunk.core.errors import TrainingError
from onetrunk.core.ops.randomness import Stream, seeded_globals
from onetrunk.core.types import Metrics
from onetrunk.core.versions import require_extra
from onetrunk.data.columns.held_out import split_off, spread_over
from onetrunk.data.columns.reading import (
    HeldOutPurpose,
    Purpose,
    make_blank_rows,
    read_rows,
    read_splits,
)
from onetrunk.data.columns.table import Rows
from onetrunk.engine import ranks
from onetrunk.engine.checkpoint import State
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import Job
from onetrunk.engine.microbatches import ModelRunner
from onetrunk.engine.optimizer import lr_factor
from onetrunk.engine.teacher import Teacher
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.prepare import trains_all
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.loading.weights import Held, load_weights_into, unstored_weights
from onetrunk.model.patches.undo import Patches
from onetrunk.scoring.evaluation.config import BLANK_ROWS, EvaluationConfig
from onetrunk.scoring.evaluation.result import Best, Evaluation, Sample
from onetrunk.scoring.rewards.classifier import ClassifierReward
from onetrunk.scoring.rewards.function import showing_progress
from onetrunk.scoring.rewards.scorer import MetricReward
from onetrunk.training.text_format import inherit, settle_for_training

logger = logging.getLogger(__name__)

_LEAST_SHARE = 0.05


class Clock:
    """Times the phases of a step. Each reads its results on the host, so no sync is needed."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the block's time to a phase, less the time of any phase inside it."""
        start, counted = time.perf_counter(), sum(self._seconds.values())
        yield
        inner = sum(self._seconds.values()) - counted
        self._seconds[phase] += time.perf_counter() - start - inner

    def take(self) -> Metrics:
        """Return the seconds of each phase since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"seconds/{phase}": value for phase, value in seconds.items()}


class StepResult(NamedTuple):
    metrics: Metrics
    tokens: int  # those that were sampled, or else those that were read
    samples: list[Sample]


class Training(ABC):
    """A training run. The constructor does all that needs no weights, and `load` the rest."""

    runner: ModelRunner
    steps: int
    best: Best | None = None  # there is one if there are held-out rows

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.start_dir = Path.cwd()  # before any of the user's functions can change it
        self.clock = Clock()
        self.step = 0  # updates that are done
        self.is_between_steps = True  # otherwise no checkpoint could continue it exactly
        self.non_finite_steps = 0  # in a row
        self.data: dict[str, Rows] = {}  # by key
        self.patches = Patches()
        self._optimizer_config = config.resolved_optimizer
        self._budget: Budget | None = None
        self._scorer_models: list[ClassifierReward | MetricReward | Teacher] = []
        for key, reason in config.idle_keys.items():
            logger.warning(f"{key} has no effect: {reason}.")
        if config.optimizer.name == "adamw_8bit":
            require_extra("optimizer.name: adamw_8bit", "bitsandbytes")

    def job(self, config: Config) -> Job:
        """Describe the work to the memory planner, under this config or an alternative one."""
        job, precision = self._job(config.model), config.model.precision
        given = config.model.name
        # The caller keeps the original of a weight that changes its precision.
        dtype = config.model.numerics(self.device).for_loading(trains_all(config.model)).dtype
        held = () if isinstance(given, str) else given.parameters()
        weights = [w for w in held if w.dtype == dtype or type(w) is not torch.nn.Parameter]
        return replace(
            job,
            scorer_footprints=[
                r for user in self._scorer_models for r in user.scorer_footprints(precision)
            ],
            speed=config.speed,
            server=config.sampler.find_devices(self.device),
            has_8bit_optimizer=config.optimizer.name == "adamw_8bit",
            loaded=sum(weight.nbytes for weight in weights if weight.device == self.device),
        )

    def load(self, budget: Budget) -> None:
        self._budget = budget
        try:
            with budget.unsplittable("while loading"), self.patches.recording():
                for scorer in self._scorer_models:
                    scorer.load(budget, self.config.model.precision, self.config.model.is_legacy)
                set_seed(self.config.run.seed)
                self._load(budget)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Undo what the run has changed in its models and in the process."""
        self.patches.undo()
        if self._budget is not None:
            self._budget.release()

    @abstractmethod
    def _job(self, model: ModelConfig) -> Job: ...

    @abstractmethod
    def _load(self, budget: Budget) -> None: ...

    @abstractmethod
    def sample(self) -> Any:
        """Return the next step's batch: rollouts, or examples from the data."""

    @abstractmethod
    def score(self, batch: Any) -> Any:
        """Compute, without gradients, what the update needs to know of the batch."""

    @abstractmethod
    def update(self, batch: Any, scored: Any) -> StepResult:
        """Change the weights, which completes the step."""

    @abstractmethod
    def _evaluate(self) -> Evaluation: ...

    def evaluate(self) -> Evaluation:
        seeded = seeded_globals(self.config.run.seed, Stream.USER_METRICS, self.step)
        with self.clock.timing("evaluation"), seeded, self._showing_progress():
            return self._evaluate()

    @property
    @abstractmethod
    def epoch(self) -> float:
        """The passes over the data that the finished steps have made."""

    def _showing_progress(self) -> AbstractContextManager[None]:
        return showing_progress(self.step, self.steps, self.epoch)

    @property
    def is_stuck(self) -> bool:
        return self.non_finite_steps >= self.config.run.max_non_finite_steps

    def require_progress(self) -> None:
        if self.is_stuck:
            ranks.on_rank_zero(self._give_up)

    def _give_up(self) -> None:
        raise TrainingError(
            f"The gradient was not finite in {self.non_finite_steps} steps in a row, up to "
            f"step {self.step}. Start a new run with a lower optimizer.lr, smaller rewards "
            "or another precision; `onetrunk export --checkpoint STEP` gives an earlier model "
            "to start from. If a few rows are the cause, resume with a higher "
            "run.max_non_finite_steps."
        )

    def state(self) -> State:
        """Return what a checkpoint stores. Schedule, data order and draws follow from the step."""
        engine = self.runner.engine.state_dict()
        tensors = {"weights": self.unstored_weights(), "optimizer": engine.pop("optimizer")}
        values = {
            "step": self.step,
            "non_finite_steps": self.non_finite_steps,
            "engine": engine,
            "method": self._method_state(),
            "model": self.runner.source.record(),
            "best": self.best and self.best.state_dict(),
        }
        return State(values, tensors)

    def restore(self, state: State) -> None:
        values, tensors = state
        with self.runner.budget.unsplittable("while loading the checkpoint"):
            load_weights_into(self.unstored_weights(), tensors["weights"])
            optimizer = tensors.get("optimizer", {})  # there is none before the first update
            self.runner.engine.load_state_dict(values["engine"] | {"optimizer": optimizer})
        self._load_method_state(values["method"])
        if self.best is not None:
            self.best.load_state_dict(values["best"])
        self.step, self.non_finite_steps = values["step"], values["non_finite_steps"]

    def save(self, folder: Path) -> None:
        with self.runner.budget.unsplittable("while saving"):
            self.runner.save(folder)

    def save_shared(self, folder: Path) -> None:
        """Save what exporting any checkpoint needs beside its weights."""
        ranks.on_rank_zero(lambda: self.runner.tokenizer.save_pretrained(folder))
        if not isinstance(self.config.model.name, str):
            with self.runner.budget.unsplittable("while saving"):
                self.runner.save(folder / "model", is_skeleton=True)

    def next_lr(self, steps: int | None = None) -> float:
        optimizer = self._optimizer_config
        assert optimizer.lr is not None
        return optimizer.lr * lr_factor(optimizer, self.step + 1, steps or self.steps)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Mark an update as under way. After a failure in it, no checkpoint can be written."""
        self.is_between_steps = False
        yield
        self.is_between_steps = True

    def _count_step(self, updates: float, skipped: float) -> None:
        self.step += 1
        # A step that had nothing to learn from says nothing of the weights.
        self.non_finite_steps = 0 if updates else self.non_finite_steps + bool(skipped)
        if skipped:
            logger.warning(
                f"Step {self.step}: skipped {skipped} of {updates + skipped} updates, whose "
                "gradient was not finite."
            )

    def recall(self, lines: Sequence[Metrics]) -> None:  # noqa: B027 (most have no use for them)
        """Take note of the steps that were logged before a resume."""

    def unstored_weights(self) -> Mapping[str, Held]:
        return unstored_weights(self.runner.engine.weight_store.weights(), self.config.model)

    def _method_state(self) -> dict[str, Any]:
        return {}

    def _load_method_state(self, state: Mapping[str, Any]) -> None:
        assert not state

    def _read_data(
        self, source: ModelSource, purpose: Purpose, held_out_purpose: HeldOutPurpose = None
    ) -> tuple[Rows, Rows | None]:
        """Read the rows, and settle the text format in `config.data`."""
        config = self.config
        if config.data.train is None:
            train, held_out = self._make_blank_rows()
        else:
            train, held_out = read_splits(inherit(config.data, source), purpose, held_out_purpose)
        asking = [key for key in self._evaluation_keys() if config.is_set(key)]
        if held_out is None and asking and config.data.held_out == "auto":
            train, held_out = split_off(train, _LEAST_SHARE)  # however few the rows are
        if held_out is None and asking:
            logger.warning(f"With data.held_out 0, these have no effect: {', '.join(asking)}.")
        self.data = {"data.train": train} | ({"data.eval": held_out} if held_out else {})
        data = settle_for_training(config.data, source, train, held_out)
        self.config = config.model_copy(update={"data": data})
        return train, held_out and spread_over(held_out, config.evaluation.max_rows)

    def _make_blank_rows(self) -> tuple[Rows, Rows | None]:
        data, count = self.config.data, self.config.evaluation.max_rows or BLANK_ROWS
        train = make_blank_rows("data.train", 1, data)
        if data.eval is not None:
            return train, read_rows("data.eval", data.eval, data, "episodes", held_out=True)
        return train, make_blank_rows("data.eval", count, data) if data.held_out else None

    def _evaluation_keys(self) -> list[str]:
        return ["run.eval_every", *(f"evaluation.{key}" for key in EvaluationConfig.model_fields)]
