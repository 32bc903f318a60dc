"""All that follows a run as it goes: trackers, the report and the user's callbacks."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from onetrunk.config.runs import sections_of
from onetrunk.config.schema import Config
from onetrunk.core.types import Metrics
from onetrunk.engine import ranks
from onetrunk.monitoring.callbacks import Callback, Running
from onetrunk.monitoring.report.writing import write_report
from onetrunk.monitoring.trackers.group import Trackers, require_trackers
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.training.run_folder.checkpointer import Checkpointer

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 60


class Events:
    """Every process calls these, and the first does the work."""

    def __init__(self, config: Config) -> None:
        """Finds what is wrong with any of them, before a model loads."""
        self._callbacks: list[Callback] = []
        self._trackers: Trackers | None = None
        self._reported_at = time.monotonic()
        self._report_has_failed = False
        self.is_stopping = False
        ranks.on_rank_zero(partial(self._prepare, config))

    @contextmanager
    def following(self, checkpointer: Checkpointer) -> Iterator[None]:
        self._training = training = checkpointer.training
        model, tokenizer = training.runner.model, training.runner.tokenizer
        self._run = Running(
            checkpointer.folder.path,
            training.config,
            model,
            tokenizer,
            training.steps,
            training.step,
        )
        checkpointer.after_saving = partial(self._tell, "on_save")
        failed = True
        try:
            ranks.on_rank_zero(partial(self._start_trackers, checkpointer))
            self._tell("on_start")
            yield
            failed = False
        finally:  # the other processes may be gone
            if self._trackers is not None:
                self._trackers.close(failed)
            if ranks.world.is_first and training.step > 0:
                self._report()
        self._tell("on_end")

    def evaluated(self, evaluation: Evaluation) -> None:
        self._tell("on_evaluation", evaluation)

    def stepped(self, metrics: Metrics, evaluation: Evaluation | None) -> None:
        ranks.on_rank_zero(partial(self._record, metrics))
        if evaluation is not None:
            self.evaluated(evaluation)
        self._tell("on_step", dict(metrics))

    def _prepare(self, config: Config) -> None:
        require_trackers(config.trackers)
        self._callbacks = [c.build(f"callbacks.{at}") for at, c in enumerate(config.callbacks)]

    def _start_trackers(self, checkpointer: Checkpointer) -> None:
        if configs := self._training.config.trackers:
            folder = checkpointer.folder
            settings = sections_of(folder.path)
            self._trackers = Trackers(configs, folder.path, settings, folder.metrics.records())

    def _record(self, metrics: Metrics) -> None:
        if self._trackers is not None:
            self._trackers.log(metrics)
        if time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            self._report()

    def _report(self) -> None:
        try:
            write_report([self._run.dir])
        except Exception as error:  # no training should be lost to it
            if not self._report_has_failed:
                logger.warning(f"The report could not be written: {error}")
            self._report_has_failed = True
        self._reported_at = time.monotonic()

    def _tell(self, event: str, *arguments: Metrics | Evaluation | Path) -> None:
        def call() -> Any:
            self._run.step = self._training.step
            for callback in self._callbacks:
                getattr(callback, event)(self._run, *arguments)
            return self._run.is_stopping

        if self._training.config.callbacks:
            self.is_stopping = ranks.on_rank_zero(call)
