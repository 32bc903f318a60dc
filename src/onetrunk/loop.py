"""The training loop."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onetrunk import ranks
from onetrunk.config.reading import ConfigLike
from onetrunk.config.runs import config_to_train
from onetrunk.config.schema import Config
from onetrunk.display.progress import Display
from onetrunk.evaluation.result import Evaluation
from onetrunk.ranks.joining import launched_count
from onetrunk.ranks.launching import launch
from onetrunk.runs.keeper import Keeper, Unlogged
from onetrunk.runs.opening import join_run, open_run
from onetrunk.runs.signals import StopRequest
from onetrunk.runtime.hardware import peak_bytes
from onetrunk.training.base import Training
from onetrunk.types import Metrics
from onetrunk.watching import Watchers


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
    watchers = Watchers(config)
    keeper = open_run(config, resume, overwrite)
    training, folder, stop = keeper.training, keeper.folder, StopRequest()
    try:
        with stop.heard(), watchers.following(keeper):
            _run_or_save(keeper, stop, watchers)
        return Run(folder.path, ranks.by_first(folder.metrics.records))
    except BaseException:
        if training.step == 0 and not (resume or overwrite) and folder.is_claimed:
            folder.discard()
        raise
    finally:
        folder.release()


def _run_or_save(keeper: Keeper, stop: StopRequest, watchers: Watchers) -> None:
    training = keeper.training
    with Display(training.steps) as display:
        try:
            with stop.interrupting(training):
                before, after = _run(keeper, stop, display, watchers)
        except BaseException as error:
            if training.step > 0 and ranks.is_shared(error):
                keeper.save_what_it_can()
            raise
    keeper.finish()
    display.finished(before, after, keeper.folder.model)


def _run(
    keeper: Keeper, stop: StopRequest, display: Display, watchers: Watchers
) -> tuple[Evaluation | None, Evaluation | None]:
    """Returns the first evaluation and the last."""
    training, trainee = keeper.training, keeper.training.trainee
    weights = map(trainee.engine.residence.held, trainee.model.parameters())
    display.started(weights, trainee.engine.running, trainee.budget.forecast, trainee.fast_paths)
    before = after = None
    if training.step > 0:
        display.resumed(training.step, keeper.folder.path)
    elif training.best is not None and training.config.evaluation.before_training:
        before = training.evaluate()
        training.best.figure(before)  # a wrong name should not wait for the end of training
        keeper.log_evaluation(before)
        watchers.evaluated(before)
    training.require_progress()
    while keeper.unlogged or (training.step < training.steps and not watchers.is_stopping):
        ranks.each(stop.obey)
        keeper.unlogged = keeper.unlogged or _step(training, before)
        after = training.evaluate() if keeper.unlogged["evaluates"] else None
        line = keeper.complete_step(after)
        display.stepped(line)
        watchers.stepped(line, after)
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
        "peak_memory_bytes": max(ranks.gathered_numbers(peak_bytes(training.device))),
        "planned_memory_bytes": training.trainee.budget.forecast.peak_bytes,
    }
    step, steps = training.step, training.steps
    if before is not None and step == 1:
        metrics |= {name.replace("/", "/initial/", 1): v for name, v in before.metrics.items()}
    is_due = step == steps or step % (training.config.run.eval_every or steps) == 0
    return Unlogged(metrics=metrics, samples=samples, evaluates=is_due and bool(training.best))
