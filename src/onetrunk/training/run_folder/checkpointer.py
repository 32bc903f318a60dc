"""Writing a run's logs, checkpoints and models, and restoring the run from a checkpoint."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from onetrunk.config.runs import sections_of
from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.core.files import shorten
from onetrunk.core.types import Metrics
from onetrunk.engine import ranks
from onetrunk.engine.checkpoint import Checkpoint, State, atomic_write_together, write_checkpoint
from onetrunk.engine.memory.verdict import gib
from onetrunk.model.loading.manifest import find_damage, write_manifest
from onetrunk.monitoring.report.completions import SampleLog
from onetrunk.scoring.evaluation.decoding import decoding_of_run
from onetrunk.scoring.evaluation.result import Evaluation, Sample
from onetrunk.training.base import Training
from onetrunk.training.run_folder.card import write_card
from onetrunk.training.run_folder.experiment import Experiment
from onetrunk.training.run_folder.folder import RunFolder
from onetrunk.training.run_folder.replacing import settle_old_run

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 15 * 60


class Unlogged(TypedDict):
    """A finished step whose log lines wait for its evaluation."""

    metrics: Metrics
    samples: list[Sample]
    evaluates: bool


def model_record(training: Training) -> dict[str, Any]:
    return {
        "step": training.step,
        "steps": training.steps,
        "and_part_of_the_next": not training.is_between_steps,
    }


def save_elsewhere(training: Training, place: Path, has_checkpoints: bool) -> None:
    """Save the model and its card into a folder of the user's choice."""
    source, config = training.runner.source, training.config.resolved(training.device)

    def require_unneeded() -> None:
        is_base = not source.is_given and Path(source.base_files.name).resolve() == place.resolve()
        if is_base and (config.model.lora or has_checkpoints):
            raise UsageError(
                f"{place} holds the base model, which this run's "
                f"{'adapter needs' if config.model.lora else 'checkpoints need'}. Save elsewhere."
            )

    ranks.on_rank_zero(require_unneeded)
    training.save(place)
    ranks.on_rank_zero(partial(write_card, place, config, model_record(training), []))


class Checkpointer:
    def __init__(
        self, training: Training, experiment: Experiment | None, folder: RunFolder
    ) -> None:
        """Only rank 0 has the `experiment`, reads the folder and logs."""
        self.training = training
        self.folder = folder
        self.unlogged: Unlogged | None = None
        self.after_saving: Callable[[Path], None] = lambda _: None
        self._experiment = experiment
        self._keep = training.config.run.keep_checkpoints
        self._saved_at = time.monotonic()
        self._first_step = training.step

    def restore(self, checkpoint: Checkpoint) -> None:
        """Put the training and the folder back to where they were at this checkpoint."""
        training, folder = self.training, self.folder
        training.restore(checkpoint.state)
        self._first_step = training.step
        self.unlogged = checkpoint.state.values["unlogged"]
        if self.unlogged:
            self._catch_up()
        ranks.on_rank_zero(self._rewind_folder)
        ranks.on_rank_zero(self._recall_steps)  # only this process warns
        if self._is_best and self._record_if_whole(folder.best).get("step") != training.step:
            self._save_best()  # it was killed between the checkpoint and this

    def read_first_evaluation(self, most_samples: int) -> Evaluation | None:
        """Read the figures and first samples from before training, if it was evaluated then."""
        lines = self._read_steps()
        first = Evaluation.logged_in(lines[0] if lines else {}, "eval/initial/")
        if not first.measurements:
            return None
        with suppress(FileNotFoundError), self.folder.samples.path.open("rb") as file:
            first = replace(first, samples=SampleLog(file).held_out(0, most_samples))
        return replace(first, decoding=decoding_of_run(sections_of(self.folder.path)))

    def log_evaluation(self, evaluation: Evaluation) -> None:
        ranks.on_rank_zero(partial(self._log_samples, "eval", evaluation.samples))

    def complete_step(self, evaluation: Evaluation | None) -> Metrics:
        """Log the pending step, save whatever is due, and return the step's metrics."""
        training, best, step = self.training, self.training.best, self.unlogged
        assert step is not None
        metrics = step["metrics"] | (evaluation.metrics if evaluation else {})
        metrics |= training.clock.take()
        ranks.on_rank_zero(partial(self._log_samples, "train", step["samples"]))
        if evaluation:
            self.log_evaluation(evaluation)
        ranks.on_rank_zero(partial(self.folder.metrics.append, [metrics]))
        if evaluation and best:
            best.consider(evaluation, training.step)
        self.unlogged = None
        if self._is_best or ranks.on_rank_zero(self._is_checkpoint_due):
            self.checkpoint()
        if self._is_best:
            self._save_best()
        return metrics

    def checkpoint(self) -> Path | None:
        if not self._keep:
            return None
        training, checkpoints = self.training, self.folder.checkpoints
        if not training.is_between_steps:
            raise TrainingError("An update was broken off, so no step has the present state.")
        folder = checkpoints.folder_of(training.step)
        if not ranks.on_rank_zero(checkpoints.shared.exists):
            with atomic_write_together(checkpoints.shared) as stage:
                training.save_shared(stage)
                ranks.on_rank_zero(partial(write_manifest, stage))
        if is_new := not ranks.on_rank_zero(folder.exists):
            for log in (self.folder.metrics, self.folder.samples):
                ranks.on_rank_zero(log.sync)  # no checkpoint may be ahead of the logs
            with training.runner.budget.unsplittable("while saving"):
                write_checkpoint(folder, self._collect_state())
            ranks.on_rank_zero(partial(settle_old_run, self.folder.path))
        # The weights may be why steps are not finite, and then only an older checkpoint helps.
        if not training.non_finite_steps:
            ranks.on_rank_zero(partial(checkpoints.prune, self._keep, self._best_step))
        self._saved_at = time.monotonic()
        if is_new:
            self.after_saving(folder)
        return self.folder.as_given(folder)

    def save_model(self) -> Path:
        return self.folder.as_given(self._save(self.folder.model, model_record(self.training)))

    def finish(self) -> None:
        """Write the last checkpoint and the model, the model even if the checkpoint fails."""
        try:
            self.checkpoint()
        except BaseException as error:
            if ranks.is_shared(error):
                self.save_model()
            raise
        has_trained, record = self.training.step != self._first_step, model_record(self.training)
        if has_trained or self._record_if_whole(self.folder.model) != record:
            self.save_model()

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.training.step > 0 and ranks.is_shared(error):
                self.save_what_it_can()
            raise

    def save_what_it_can(self) -> None:
        """Try to save a checkpoint and the model, after a failure or signal on every rank."""
        training, saved = self.training, []
        for save in [self.checkpoint] * training.is_between_steps + [self.save_model]:
            try:
                saved += [str(folder)] if (folder := save()) else []
            except Exception as error:  # it must not hide the first failure
                logger.warning(error)
                if not ranks.is_shared(error):
                    break
        lines = [f"Stopped after step {training.step}."]
        if saved:
            lines.append(f"Saved {' and '.join(saved)}.")
        if (steps := self.folder.checkpoints.steps()) and not training.is_stuck:
            lines.append(f"The same command with --resume goes on from step {steps[-1]}.")
        logger.warning(" ".join(lines))

    def warn_of_little_disk(self) -> None:
        training, run = self.training, self.training.config.run
        if not self._keep:
            return
        weights = training.unstored_weights().values()
        moments = 0.5 if training.config.optimizer.name == "adamw_8bit" else 2
        size = sum(weight.nbytes * (1 + moments * weight.requires_grad) for weight in weights)
        most = run.keep_checkpoints + (training.best is not None) + 1  # one is being written
        needed = size * max(most - len(self.folder.checkpoints.steps()), 1)
        if needed > (free := shutil.disk_usage(self.folder.path).free):
            logger.warning(
                f"Checkpoints of {gib(size)} each may need {gib(needed)}, and the disk has "
                f"{gib(free)} free. Lower run.keep_checkpoints, or choose another run.dir."
            )

    @property
    def _best_step(self) -> int | None:
        return None if self.training.best is None else self.training.best.step

    @property
    def _is_best(self) -> bool:
        return self._best_step == self.training.step

    def _record_if_whole(self, saved: Path) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            if (record := self.folder.record_of(saved)) and (damage := find_damage(saved)):
                logger.warning(f"{shorten(saved)} is damaged, and is written again: {damage}.")
                return {}
            return record

        return ranks.on_rank_zero(read)

    def _is_checkpoint_due(self) -> bool:
        training, every = self.training, self.training.config.run.save_every
        if every is None:
            return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES
        return training.step % every == 0

    def _collect_state(self) -> State:
        training = self.training
        values, tensors = training.state()
        plan: dict[str, Any] = {
            "device": training.device.type,
            "processes": ranks.world.count,
            "by_hand": training.config.memory.by_hand,
            "settings": asdict(training.runner.budget.plan),
        }
        run = {"steps": training.steps, "unlogged": self.unlogged, "plan": plan}
        experiment = self._experiment and self._experiment.record(self.folder.path)
        return State(values | run | {"experiment": experiment}, tensors)

    def _rewind_folder(self) -> None:
        step = self.training.step
        self.folder.checkpoints.set_aside_after(step)
        self.folder.checkpoints.set_aside_damaged_shared()
        for log in (self.folder.metrics, self.folder.samples):
            log.cut_after(step - (self.unlogged is not None))

    def _recall_steps(self) -> None:
        self.training.recall(self._read_steps())

    def _read_steps(self) -> list[Metrics]:
        """Read the figures of every step that is done, be it logged yet or not."""
        logged = [line for line in self.folder.metrics.records() if "tokens_per_second" in line]
        return [*logged, *([self.unlogged["metrics"]] if self.unlogged else [])]

    def _catch_up(self) -> None:
        """Drop the pending step if an earlier resume has already logged it."""
        step, best = self.training.step, self.training.best
        for line in ranks.on_rank_zero(self.folder.metrics.records):
            if line.get("step") == step:
                self.unlogged = None
                if best and (evaluation := Evaluation.logged_in(line)).measurements:
                    best.consider(evaluation, step)

    def _save_best(self) -> None:
        assert self.training.best is not None
        self._save(self.folder.best, self.training.best.record)

    def _save(self, place: Path, record: dict[str, Any]) -> Path:
        self.training.save(place)
        ranks.on_rank_zero(partial(self._write_card, place, record))
        ranks.on_rank_zero(partial(settle_old_run, self.folder.path))
        self.after_saving(place)
        return place

    def _write_card(self, place: Path, record: dict[str, Any]) -> None:
        config = self.training.config.resolved(self.training.device)
        write_card(place, config, record, self.folder.metrics.records())
        self.folder.mark(place, record)

    def _log_samples(self, split: str, samples: list[Sample]) -> None:
        self.folder.samples.append(
            {"step": self.training.step, "split": split, **s} for s in samples
        )
