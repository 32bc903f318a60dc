"""The training loop."""

import time
from dataclasses import dataclass
from pathlib import Path

from onetrunk.config.reading import ConfigLike
from onetrunk.config.runs import config_to_train
from onetrunk.display.progress import Display
from onetrunk.evaluation.result import Evaluation
from onetrunk.runs.keeper import Keeper, Unlogged
from onetrunk.runs.opening import open_run
from onetrunk.runs.signals import StopRequest
from onetrunk.runtime.hardware import peak_bytes
from onetrunk.training.base import Training
from onetrunk.types import Metrics


@dataclass(frozen=True)
class Run:
    dir: Path
    metrics: list[Metrics]  # the lines of metrics.jsonl


def train(config: ConfigLike, *, resume: bool = False, overwrite: bool = False) -> Run:
    """Trains as a Config, a dict, a YAML file or the name of a recipe says.

    `resume` goes on from the run folder's newest checkpoint, and `overwrite` replaces its run.
    """
    keeper = open_run(config_to_train(config, in_place=resume or overwrite), resume, overwrite)
    training, folder, stop = keeper.training, keeper.folder, StopRequest()
    try:
        with stop.heard():
            _run_or_save(keeper, stop)
        return Run(folder.path, folder.metrics.records())
    finally:
        if training.step == 0 and not (resume or overwrite):
            folder.discard()
        folder.release()


def _run_or_save(keeper: Keeper, stop: StopRequest) -> None:
    training = keeper.training
    with Display(training.steps) as display:
        try:
            with stop.interrupting(training):
                before, after = _run(keeper, stop, display)
        except BaseException:
            if training.step > 0:
                keeper.save_what_it_can()
            raise
    keeper.finish()
    display.finished(before, after, keeper.folder.model)


def _run(
    keeper: Keeper, stop: StopRequest, display: Display
) -> tuple[Evaluation | None, Evaluation | None]:
    """Returns the first evaluation and the last."""
    training, trainee = keeper.training, keeper.training.trainee
    display.started(trainee.model, trainee.budget.forecast, trainee.fast_paths)
    before = after = None
    if training.step > 0:
        display.resumed(training.step, keeper.folder.path)
    elif training.best is not None and training.config.evaluation.before_training:
        before = training.evaluate()
        training.best.figure(before)  # a wrong name should not wait for the end of training
        keeper.log_evaluation(before)
    training.require_progress()
    while keeper.unlogged or training.step < training.steps:
        stop.obey()
        keeper.unlogged = keeper.unlogged or _step(training, before)
        after = training.evaluate() if keeper.unlogged["evaluates"] else None
        display.stepped(keeper.complete_step(after))
        training.require_progress()
    return before, after


def _step(training: Training, before: Evaluation | None) -> Unlogged:
    start = time.perf_counter()
    metrics, tokens, samples = training.advance()
    seconds = time.perf_counter() - start
    metrics |= {
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "peak_memory_bytes": peak_bytes(training.device),
    }
    step, steps = training.step, training.steps
    if before is not None and step == 1:
        metrics |= {name.replace("/", "/initial/", 1): v for name, v in before.metrics.items()}
    is_due = step == steps or step % (training.config.run.eval_every or steps) == 0
    return Unlogged(metrics=metrics, samples=samples, evaluates=is_due and bool(training.best))
