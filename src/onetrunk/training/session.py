"""All that goes on around the loop: the terminal, trackers, callbacks, the report and signals."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from onetrunk.config.runs import sections_of
from onetrunk.config.schema import Config
from onetrunk.core.types import Metrics
from onetrunk.engine import ranks
from onetrunk.engine.memory.hardware import peak_bytes
from onetrunk.monitoring.callbacks import Callback, Running
from onetrunk.monitoring.report.writing import write_report
from onetrunk.monitoring.terminal import SAMPLES_SHOWN, Display
from onetrunk.monitoring.trackers.group import Trackers, require_trackers
from onetrunk.scoring.evaluation.comparison import check_against_length
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.training.base import StepResult
from onetrunk.training.run_folder.checkpointer import Checkpointer, Unlogged
from onetrunk.training.run_folder.replacing import remove_run
from onetrunk.training.run_folder.signals import StopRequest
from onetrunk.training.setup import open_run, release_folder

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 60


@contextmanager
def open_session(config: Config, resume: bool, overwrite: bool) -> Iterator["Session"]:
    """Load the training into its run folder. However the block ends, save all that can be saved."""
    start = Path.cwd()  # building a callback may change it
    events, stop = Events(config), StopRequest()
    checkpointer = open_run(config, resume, overwrite, start)
    training, folder = checkpointer.training, checkpointer.folder
    try:
        with stop.listening(), events.following(checkpointer):
            with Display(training.steps) as display:
                session = Session(checkpointer, events, display, stop)
                with checkpointer.saving_on_failure(), stop.interrupting(training):
                    session.begin()
                    yield session
            checkpointer.finish()
            saved = folder.as_given(folder.model)
            display.finished(session.first_evaluation, session.last_evaluation, saved)
            if session.last_evaluation and (doubt := check_against_length(session.last_evaluation)):
                logger.warning(f"The reward model {doubt}")
    except BaseException:
        if training.step == 0 and not (resume or overwrite) and folder.is_claimed:
            remove_run(folder.path)  # so that the same command can run again
        raise
    finally:
        training.close()
        release_folder(folder)


class Session:
    """Logs, shows and saves each step of `train`."""

    def __init__(
        self, checkpointer: Checkpointer, events: "Events", display: Display, stop: StopRequest
    ) -> None:
        self.training, self.folder = checkpointer.training, checkpointer.folder
        self.first_evaluation: Evaluation | None = None
        self.last_evaluation: Evaluation | None = None
        self._checkpointer = checkpointer
        self._events = events
        self._display = display
        self._stop = stop
        self._started_at = 0.0

    def begin(self) -> None:
        """Evaluate before training, or complete the step in which a resumed run was stopped."""
        training, runner = self.training, self.training.runner
        weights = map(runner.engine.weight_store.held, runner.model.parameters())
        self._display.started(weights, runner.engine.running, runner.budget.forecast)
        if training.step > 0:
            self._display.resumed(training.step, self.folder.as_given(self.folder.path))
            read = partial(self._checkpointer.read_first_evaluation, SAMPLES_SHOWN)
            self.first_evaluation = ranks.on_rank_zero(read)
        elif training.best is not None and training.config.evaluation.before_training:
            self.first_evaluation = evaluation = training.evaluate()
            training.best.figure(evaluation)  # a wrong name should not wait for the end of training
            self._checkpointer.log_evaluation(evaluation)
            self._events.tell("on_evaluation", evaluation)
        if self.first_evaluation is not None:
            self._display.evaluated(0, self.first_evaluation)
        training.require_progress()
        if self._checkpointer.unlogged:
            ranks.on_every_rank(self._stop.obey)
            self.save(training.evaluate() if self.is_evaluation_due else None)

    def start_step(self) -> bool:
        """Return whether there is another step to take."""
        if self.training.step >= self.training.steps or self._events.is_stopping:
            return False
        ranks.on_every_rank(self._stop.obey)
        self.training.clock.take()  # the evaluation before training is no step's
        self._started_at = time.perf_counter()
        return True

    def record(self, result: StepResult) -> None:
        """Hand a step's figures to the checkpointer, so that they survive a stop in evaluation."""
        training, seconds = self.training, time.perf_counter() - self._started_at
        metrics = result.metrics | {
            "seconds": seconds,
            **training.clock.take(),
            "tokens_per_second": result.tokens / seconds,
            "peak_memory_bytes": max(ranks.all_gather_int(peak_bytes(training.device))),
            "planned_memory_bytes": training.runner.budget.forecast.peak_bytes,
        }
        step, steps = training.step, training.steps
        if self.first_evaluation is not None and step == 1:
            initial = self.first_evaluation.metrics.items()
            metrics |= {name.replace("/", "/initial/", 1): value for name, value in initial}
        is_due = step == steps or step % (training.config.run.eval_every or steps) == 0
        self._checkpointer.unlogged = Unlogged(
            metrics=metrics, samples=result.samples, evaluates=is_due and bool(training.best)
        )

    @property
    def is_evaluation_due(self) -> bool:
        return bool(self._checkpointer.unlogged and self._checkpointer.unlogged["evaluates"])

    def save(self, evaluation: Evaluation | None) -> None:
        """Log the recorded step, and write a checkpoint or the best model if one is due."""
        self.last_evaluation = evaluation
        line = self._checkpointer.complete_step(evaluation)
        self._display.stepped(line)
        self._events.log(line)
        if evaluation is not None:
            if self.training.step < self.training.steps:  # the last is in the closing table
                self._display.evaluated(self.training.step, evaluation)
            self._events.tell("on_evaluation", evaluation)
        self._events.tell("on_step", dict(line))
        self.training.require_progress()


class Events:
    """Notifies trackers, callbacks and the report. All ranks call it; rank 0 does the work."""

    def __init__(self, config: Config) -> None:
        """Check the trackers and build the callbacks, before a model loads."""
        self._callbacks: list[Callback] = []
        self._trackers: Trackers | None = None
        self._reported_at = time.monotonic()
        self._report_has_failed = False
        self.is_stopping = False
        ranks.on_rank_zero(partial(self._prepare, config))

    @contextmanager
    def following(self, checkpointer: Checkpointer) -> Iterator[None]:
        self._training = training = checkpointer.training
        path, runner = checkpointer.folder.path, training.runner
        self._run = Running(
            path, training.config, runner.model, runner.tokenizer, training.steps, training.step
        )
        self._note_fast_paths = lambda: checkpointer.folder.record_fast_paths(runner.fast_paths)
        checkpointer.after_saving = partial(self.tell, "on_save")
        failed = True
        try:
            ranks.on_rank_zero(self._note_fast_paths)
            ranks.on_rank_zero(partial(self._start_trackers, checkpointer))
            self.tell("on_start")
            yield
            failed = False
        finally:  # the other processes may be gone
            if self._trackers is not None:
                self._trackers.close(failed)
            if ranks.world.is_first and training.step > 0:
                self._report()
        self.tell("on_end")

    def log(self, metrics: Metrics) -> None:
        ranks.on_rank_zero(partial(self._log, metrics))

    def tell(self, event: str, *arguments: Metrics | Evaluation | Path) -> None:
        """Call this method of every callback."""

        def call() -> bool:
            self._run.step = self._training.step
            for callback in self._callbacks:
                getattr(callback, event)(self._run, *arguments)
            return self._run.is_stopping

        if self._training.config.callbacks:
            self.is_stopping = ranks.on_rank_zero(call)

    def _prepare(self, config: Config) -> None:
        require_trackers(config.trackers)
        self._callbacks = [c.build(f"callbacks.{at}") for at, c in enumerate(config.callbacks)]

    def _start_trackers(self, checkpointer: Checkpointer) -> None:
        if configs := self._training.config.trackers:
            folder = checkpointer.folder
            settings = sections_of(folder.path)
            self._trackers = Trackers(configs, folder.path, settings, folder.metrics.records())

    def _log(self, metrics: Metrics) -> None:
        if self._trackers is not None:
            self._trackers.log(metrics)
        if time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            self._report()

    def _report(self) -> None:
        try:
            self._note_fast_paths()  # one may have been switched off since
            write_report([self._run.dir])
        except Exception as error:  # no training should be lost to it
            if not self._report_has_failed:
                logger.warning(f"The report could not be written: {error}")
            self._report_has_failed = True
        self._reported_at = time.monotonic()
