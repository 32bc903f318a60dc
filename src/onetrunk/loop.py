"""The training loop."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from onetrunk.config.reading import ConfigLike
from onetrunk.display import Display
from onetrunk.run_folder import RunFolder
from onetrunk.runtime.memory import peak_bytes
from onetrunk.summary import Evaluation, readable
from onetrunk.trainer import Trainer
from onetrunk.types import Metrics

logger = logging.getLogger(__name__)

_SAMPLES_A_STEP = 4


@dataclass(frozen=True)
class Run:
    dir: Path
    metrics: list[Metrics]  # the lines of metrics.jsonl


def train(config: ConfigLike) -> Run:
    """Trains as a Config, a dict, a YAML file or the name of a recipe says."""
    trainer = Trainer(config)
    folder = RunFolder.create(trainer.config)
    try:
        return _run(trainer, folder)
    except BaseException:
        if trainer.step == 0:
            folder.discard()
        else:
            # A reward that fails late, or Ctrl-C, must not cost the training.
            saved = trainer.save(folder.model)
            logger.warning(f"Stopped after step {trainer.step}. Saved the model to {saved}")
        raise


def _run(trainer: Trainer, folder: RunFolder) -> Run:
    run, history = trainer.config.run, []
    has_eval = trainer.config.data.eval is not None
    with Display(run.steps) as display:
        display.started(trainer.model, str(trainer.device), trainer.fast_paths)
        before = after = _evaluate(trainer, folder) if has_eval else None
        while trainer.step < run.steps:
            metrics = _step(trainer, folder)
            if before is not None and trainer.step == 1:
                metrics |= {k.replace("/", "/initial/", 1): v for k, v in before.metrics.items()}
            is_due = trainer.step == run.steps or trainer.step % (run.eval_every or run.steps) == 0
            if has_eval and is_due:
                after = _evaluate(trainer, folder)
                metrics |= after.metrics
            folder.log_metrics(metrics)
            display.stepped(metrics)
            history.append(metrics)
    display.finished(before, after, trainer.save(folder.model))
    return Run(folder.path, history)


def _step(trainer: Trainer, folder: RunFolder) -> Metrics:
    start = time.perf_counter()
    rollouts = trainer.generate()
    scores = trainer.score(rollouts)
    metrics = trainer.update(rollouts, scores)
    seconds = time.perf_counter() - start
    samples = readable(rollouts, scores)[:_SAMPLES_A_STEP]
    folder.log_samples({"step": trainer.step, "split": "train", **sample} for sample in samples)
    return metrics | {
        "seconds": seconds,
        "tokens_per_second": sum(map(len, rollouts.completion_ids)) / seconds,
        "peak_memory_bytes": peak_bytes(trainer.device),
    }


def _evaluate(trainer: Trainer, folder: RunFolder) -> Evaluation:
    evaluation = trainer.evaluate()
    folder.log_samples({"step": trainer.step, "split": "eval", **s} for s in evaluation.samples)
    return evaluation
