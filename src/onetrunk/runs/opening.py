"""From a config to a training in its folder: a new one, or one that goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onetrunk import hub
from onetrunk.config.runs import is_run, saved_models
from onetrunk.config.schema import Config
from onetrunk.errors import UsageError
from onetrunk.model.identity import ModelFiles
from onetrunk.rows.config import SetConfig
from onetrunk.runs.experiment import Experiment
from onetrunk.runs.folder import RunFolder, latest_run, require_unused
from onetrunk.runs.keeper import Keeper
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.checkpoint import Checkpoint
from onetrunk.runtime.hardware import default_device
from onetrunk.runtime.job import Plan
from onetrunk.training.base import Training
from onetrunk.training.fitting import fitted
from onetrunk.training.start import prepared

logger = logging.getLogger(__name__)


def open_run(config: Config, resume: bool = False, overwrite: bool = False) -> Keeper:
    """The folder's content changes only once the training is checked and loaded."""
    if resume and overwrite:
        raise UsageError("--resume continues a run and --overwrite replaces it. Choose one.")
    if overwrite and config.run.dir is None:
        raise UsageError("--overwrite needs the folder to replace. Name it with --run.dir.")
    path = config.run.dir or (latest_run(config.method.name) if resume else None)
    with _claimed(path, config, is_new=not (resume or overwrite)) as folder:
        checkpoint = _to_resume(folder) if resume else None
        if overwrite:
            _require_inputs_elsewhere(config, folder)
        training, experiment = loaded(config, checkpoint)
        return _kept(training, experiment, folder, checkpoint)


def loaded(
    config: Config, checkpoint: Checkpoint | None = None
) -> tuple[Training, Experiment | None]:
    training = prepared(config, default_device())
    _warn_of_unfinished_inputs(config)
    earlier = _earlier_plan(training, checkpoint.state.values["plan"]) if checkpoint else None
    forecast = fitted(training, earlier=earlier).required()  # before any weights are downloaded
    experiment = None
    if config.run.keep_checkpoints or checkpoint:
        experiment = Experiment(config.resolved(training.device), training.data)
    if experiment and checkpoint:
        _require_same_experiment(training, experiment, checkpoint)
    if checkpoint and forecast.plan != _plan_of(checkpoint.state.values["plan"]):
        logger.warning("The work is split in a new way, which changes results only by rounding.")
    training.load(Budget(forecast))
    return training, experiment if config.run.keep_checkpoints else None


def in_new_folder(training: Training, experiment: Experiment | None) -> Keeper:
    with _claimed(training.config.run.dir, training.config, is_new=True) as folder:
        return _kept(training, experiment, folder, None)


@contextmanager
def _claimed(path: Path | None, config: Config, is_new: bool) -> Iterator[RunFolder]:
    folder = RunFolder.claimed(path, config.method.name)
    try:
        if is_new:
            require_unused(folder.path)
        yield folder
    except BaseException:
        folder.release()
        raise


def _kept(
    training: Training,
    experiment: Experiment | None,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
) -> Keeper:
    keeper = Keeper(training, experiment, folder)
    if checkpoint is None:
        folder.clear()
    else:
        keeper.restore(checkpoint)
        _tell_of_new_length(training, checkpoint.state.values["steps"])
    folder.describe(training.config.resolved(training.device))
    keeper.warn_of_little_disk()
    return keeper


def _to_resume(folder: RunFolder) -> Checkpoint | None:
    checkpoint = folder.checkpoints.newest_whole()
    saved = saved_models(folder.path)
    if checkpoint is None and saved:
        raise UsageError(
            f"{folder.path} has no checkpoint, and starting again would replace its {saved[0]}/. "
            "Allow that with --overwrite, or train on from that model with --model.name."
        )
    if checkpoint is None and folder.metrics.records():
        logger.warning(
            f"{folder.path} has no checkpoint yet, so its run starts from the beginning."
        )
    return checkpoint


def _require_same_experiment(
    training: Training, experiment: Experiment, checkpoint: Checkpoint
) -> None:
    values = checkpoint.state.values
    if differences := experiment.differences(values["experiment"]):
        listed = "".join(f"\n  {line}" for line in differences)
        raise UsageError(
            f"Cannot resume from {checkpoint.folder}, since the experiment has changed:{listed}\n"
            "Undo this, or start a new run in another --run.dir."
        )
    if training.steps < values["step"]:
        raise UsageError(
            f"run.steps: the run would end at step {training.steps}, and {checkpoint.folder} is "
            "already beyond that."
        )


def _earlier_plan(training: Training, stored: dict[str, Any]) -> Plan | None:
    asked = training.device.type, training.config.memory.by_hand
    return _plan_of(stored) if asked == (stored["device"], stored["by_hand"]) else None


def _plan_of(stored: dict[str, Any]) -> Plan:
    return Plan(**stored["settings"] | {"offload": tuple(stored["settings"]["offload"])})


def _tell_of_new_length(training: Training, earlier: int) -> None:
    if training.steps == earlier:
        return
    schedule = training.config.resolved_optimizer.schedule
    effect = "The learning rate is constant, so this changes nothing else."
    if schedule != "constant":
        now, before = training.next_lr(), training.next_lr(earlier)
        effect = (
            f"The {schedule} schedule now spans them all, so step {training.step + 1} has a "
            f"learning rate of {now:.3g} in place of {before:.3g}."
        )
    logger.warning(f"The run now has {training.steps} steps, not {earlier}. {effect}")


def _require_inputs_elsewhere(config: Config, folder: RunFolder) -> None:
    for key, place in _places_read(config):
        if folder.would_clear(Path(place)):
            raise UsageError(
                f"{key}: --overwrite would delete {place}, which this run reads. Choose another "
                "--run.dir."
            )


def _places_read(config: Config) -> Iterator[tuple[str, str]]:
    for key, source in (("data.train", config.data.train), ("data.eval", config.data.eval)):
        if isinstance(source, str | SetConfig):
            yield key, source if isinstance(source, str) else source.name
    for key, name in config.models().items():
        if isinstance(name, str) and Path(name).is_dir():
            with hub.loading(key, hub.model_folder(name)):
                base = (files := ModelFiles(name)).base()
            yield from ((key, each.name) for each in (files, base) if each)


def _warn_of_unfinished_inputs(config: Config) -> None:
    for key, name in config.models().items():
        saved = Path(hub.model_folder(name)) if isinstance(name, str) else None
        if saved and saved.name == "model" and is_run(saved.parent):
            record = RunFolder(saved.parent).record_of(saved)
            if record.get("step", 0) < record.get("steps", 0):
                logger.warning(
                    f"{key}: {saved} is from step {record['step']} of {record['steps']}. If that "
                    "run goes on, its model changes, and this one can no longer be resumed."
                )
