"""The training loop."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from onetrunk.config.reading import ConfigLike, load_config
from onetrunk.display.progress import Display
from onetrunk.evaluation.result import Evaluation
from onetrunk.run_folder import RunFolder, require_unused
from onetrunk.runtime.hardware import peak_bytes
from onetrunk.training.base import Training
from onetrunk.training.start import start_training
from onetrunk.types import Metrics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    dir: Path
    metrics: list[Metrics]  # the lines of metrics.jsonl


def train(config: ConfigLike) -> Run:
    """Trains as a Config, a dict, a YAML file or the name of a recipe says."""
    config = load_config(config)
    require_unused(config.run.dir)
    training = start_training(config)
    folder = RunFolder.create(config)
    try:
        return _run(training, folder)
    except BaseException:
        if training.step == 0:
            folder.discard()
        else:
            # A reward that fails late, or Ctrl-C, must not cost the training.
            training.save(folder.model)
            logger.warning(f"Stopped after step {training.step}. Saved the model to {folder.model}")
        raise


def _run(training: Training, folder: RunFolder) -> Run:
    config, best, steps, history = training.config, training.best, training.steps, []
    before = after = None
    with Display(steps) as display:
        trainee = training.trainee
        display.started(trainee.model, trainee.budget.forecast, trainee.fast_paths)
        if best is not None and config.evaluation.before_training:
            before = _evaluate(training, folder)
            best.figure(before)  # a wrong name should not wait for the end of training
        while training.step < steps:
            metrics = _step(training, folder)
            if before is not None and training.step == 1:
                metrics |= {k.replace("/", "/initial/", 1): v for k, v in before.metrics.items()}
            is_due = training.step == steps or training.step % (config.run.eval_every or steps) == 0
            if best is not None and is_due:
                after = _evaluate(training, folder)
                metrics |= after.metrics
                if best.is_beaten_by(after):
                    training.save(folder.best)
                    folder.log_best({"step": training.step, "by": best.name, **after.metrics})
            folder.log_metrics(metrics)
            display.stepped(metrics)
            history.append(metrics)
    training.save(folder.model)
    display.finished(before, after, folder.model)
    return Run(folder.path, history)


def _step(training: Training, folder: RunFolder) -> Metrics:
    start = time.perf_counter()
    metrics, tokens, samples = training.advance()
    seconds = time.perf_counter() - start
    folder.log_samples({"step": training.step, "split": "train", **sample} for sample in samples)
    return metrics | {
        "seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "peak_memory_bytes": peak_bytes(training.device),
    }


def _evaluate(training: Training, folder: RunFolder) -> Evaluation:
    evaluation = training.evaluate()
    folder.log_samples({"step": training.step, "split": "eval", **s} for s in evaluation.samples)
    return evaluation
