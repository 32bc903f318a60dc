"""What a sweep does in other processes, so that it holds no data, model or GPU itself."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from onetrunk.config.importers.trlx.sweep import TRAINING
from onetrunk.config.load import load_config
from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.files import is_run
from onetrunk.engine.memory.hardware import default_device
from onetrunk.scoring.evaluation.result import Best, is_cost
from onetrunk.training import loop
from onetrunk.training.base import Training
from onetrunk.training.run_folder.experiment import Experiment
from onetrunk.training.run_folder.folder import RunFolder
from onetrunk.training.setup import build_training
from onetrunk.training.sweep.goal import Goal, match_figure
from onetrunk.training.text_format import carry_over

_GAINS = ("reward", "first_reward", "accuracy", "margin", "tokens_per_second")


class Inspection(NamedTuple):
    goal: Goal
    experiment: dict[str, Any]
    differences: list[str]  # from the experiment with which the sweep began


def inspect(
    sections: dict[str, Any],
    metric: str | None,
    is_highest: bool | None,
    earlier: dict[str, Any] | None,
) -> Inspection:
    """Check a trial's data and code, and settle the metric, without loading weights."""
    config = load_config(sections)
    config = carry_over(config, earlier["settings"]) if earlier else config
    training = build_training(config, default_device())
    try:
        goal = _settle_goal(training, metric, is_highest)
        experiment = Experiment(training.config.resolved(training.device), training.data)
        differences = experiment.differences(earlier) if earlier else []
        # A run may be made longer, but trials of two lengths cannot be compared.
        if earlier and earlier["steps"] != training.steps:
            differences.append(f"run.steps: was {earlier['steps']}, and is now {training.steps}")
        record = json.loads(json.dumps(experiment.record() | {"steps": training.steps}))
    finally:
        training.close()
    goal = goal if is_highest is None else goal._replace(is_highest=is_highest)
    return Inspection(goal, record, differences)


def _settle_goal(training: Training, metric: str | None, is_highest: bool | None) -> Goal:
    if metric and metric.startswith(TRAINING):
        name = metric.removeprefix(TRAINING)
        if is_highest is None and not (is_cost(name) or name.partition("/")[0] in _GAINS):
            raise UsageError(f"metric: say in best_is whether the highest {metric} is best.")
        return Goal(metric, is_highest=not is_cost(name))
    if (best := training.best) is None:
        raise UsageError(
            "Trials are ranked by a held-out figure, and this config has no held-out rows. Set "
            "data.eval or data.held_out."
        )
    name = (metric or best.name).removeprefix("eval/")
    name = match_figure(name, best.figures) or name
    if name == best.name:
        return Goal(name, best.is_highest)
    evaluation = training.config.evaluation
    try:
        changed = evaluation.model_copy(update={"best": name, "best_is": "auto"})
        return Goal(name, Best(changed, best.figures).is_highest)
    except UsageError:
        if "/" not in name and any(hasattr(entry, "function") for entry in evaluation.metrics):
            return Goal(name, is_highest=True)  # it may be a key of a dict that one returns
        raise UsageError(
            f"metric: evaluation gives no {name!r}. {suggest(name, best.figures)} A figure of your "
            "own needs an entry in evaluation.metrics."
        ) from None


def train(sections: dict[str, Any], folder: Path) -> None:
    """Train a trial, from its newest checkpoint if it has one."""
    starts_again = is_run(folder) and not RunFolder(folder).checkpoints.steps()
    config = load_config(sections, [f"--run.dir={folder}"])
    loop.train(config, resume=not starts_again, overwrite=starts_again)
