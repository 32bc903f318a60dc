"""The training loop."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onetrunk.config.load import ConfigLike
from onetrunk.config.runs import config_to_train
from onetrunk.config.schema import Config
from onetrunk.core.types import Metrics
from onetrunk.engine import ranks
from onetrunk.engine.memory.hardware import peak_bytes
from onetrunk.engine.ranks.join import launched_count
from onetrunk.engine.ranks.launch import launch
from onetrunk.monitoring.terminal import Display
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.training.base import Training
from onetrunk.training.events import Events
from onetrunk.training.run_folder.checkpointer import Checkpointer, Unlogged
from onetrunk.training.run_folder.signals import StopRequest
from onetrunk.training.setup import join_run, open_run


@dataclass(frozen=True)
class Run:
    dir: Path
    metrics: list[Metrics]  # the lines of metrics.jsonl


def train(config: ConfigLike, *, resume: bool = False, overwrite: bool = False) -> Run:
    """Trains as a Config, a dict, a YAML file or the name of a recipe says.

    `resume` goes on from the run folder's newest checkpoint, and `overwrite` replaces its run.
    With `distributed.processes` and no launcher, the training runs in new processes.
    """
    checked = config_to_train(config, in_place=resume or overwrite)
    distributed, work = checked.distributed, partial(_train, checked, resume, overwrite)
    if distributed.processes > 1 and launched_count() is None:
        return launch(distributed.processes, distributed.timeout, work)
    join_run(distributed)
    return work()


@ranks.supervised()
def _train(config: Config, resume: bool, overwrite: bool) -> Run:
    events = Events(config)
    checkpointer = open_run(config, resume, overwrite)
    training, folder, stop = checkpointer.training, checkpointer.folder, StopRequest()
    try:
        with stop.heard(), events.following(checkpointer):
            _run_or_save(checkpointer, stop, events)
        return Run(folder.path, ranks.on_rank_zero(folder.metrics.records))
    except BaseException:
        if training.step == 0 and not (resume or overwrite) and folder.is_claimed:
            folder.discard()
        raise
    finally:
        folder.release()


def _run_or_save(checkpointer: Checkpointer, stop: StopRequest, events: Events) -> None:
    training = checkpointer.training
    with Display(training.steps) as display:
        try:
            with stop.interrupting(training):
                before, after = _run(checkpointer, stop, display, events)
        except BaseException as error:
            if training.step > 0 and ranks.is_shared(error):
                checkpointer.save_what_it_can()
            raise
    checkpointer.finish()
    display.finished(before, after, checkpointer.folder.model)


def _run(
    checkpointer: Checkpointer, stop: StopRequest, display: Display, events: Events
) -> tuple[Evaluation | None, Evaluation | None]:
    """Returns the first evaluation and the last."""
    training, runner = checkpointer.training, checkpointer.training.runner
    weights = map(runner.engine.weight_store.held, runner.model.parameters())
    display.started(weights, runner.engine.running, runner.budget.forecast, runner.fast_paths)
    before = after = None
    if training.step > 0:
        display.resumed(training.step, checkpointer.folder.path)
    elif training.best is not None and training.config.evaluation.before_training:
        before = training.evaluate()
        training.best.figure(before)  # a wrong name should not wait for the end of training
        checkpointer.log_evaluation(before)
        events.evaluated(before)
    training.require_progress()
    while checkpointer.unlogged or (training.step < training.steps and not events.is_stopping):
        ranks.on_every_rank(stop.obey)
        checkpointer.unlogged = checkpointer.unlogged or _step(training, before)
        after = training.evaluate() if checkpointer.unlogged["evaluates"] else None
        line = checkpointer.complete_step(after)
        display.stepped(line)
        events.stepped(line, after)
        training.require_progress()
    return before, after


def _step(training: Training, before: Evaluation | None) -> Unlogged:
    training.clock.taken()  # the evaluation before training is no step's
    start = time.perf_counter()
    metrics, tokens, samples = training.advance()
    seconds = time.perf_counter() - start
    metrics |= {
        "seconds": seconds,
        **training.clock.taken(),
        "tokens_per_second": tokens / seconds,
        "peak_memory_bytes": max(ranks.all_gather_int(peak_bytes(training.device))),
        "planned_memory_bytes": training.runner.budget.forecast.peak_bytes,
    }
    step, steps = training.step, training.steps
    if before is not None and step == 1:
        metrics |= {name.replace("/", "/initial/", 1): v for name, v in before.metrics.items()}
    is_due = step == steps or step % (training.config.run.eval_every or steps) == 0
    return Unlogged(metrics=metrics, samples=samples, evaluates=is_due and bool(training.best))
