"""From a config to a training in its folder: a new one, or one that goes on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onetrunk.config.schema import Config
from onetrunk.errors import UsageError
from onetrunk.runs.experiment import Experiment
from onetrunk.runs.folder import RunFolder, latest_run, require_unused
from onetrunk.runs.inputs import require_inputs_elsewhere, warn_of_unfinished_inputs
from onetrunk.runs.keeper import Keeper
from onetrunk.runs.resuming import (
    earlier_plan,
    plan_of,
    require_same_experiment,
    tell_of_new_length,
    to_resume,
)
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.checkpoint import Checkpoint
from onetrunk.runtime.hardware import default_device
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
        checkpoint = to_resume(folder) if resume else None
        if overwrite:
            require_inputs_elsewhere(config, folder)
        training, experiment = loaded(config, checkpoint)
        return _kept(training, experiment, folder, checkpoint)


def loaded(
    config: Config, checkpoint: Checkpoint | None = None
) -> tuple[Training, Experiment | None]:
    training = prepared(config, default_device())
    warn_of_unfinished_inputs(config)
    earlier = earlier_plan(training, checkpoint.state.values["plan"]) if checkpoint else None
    forecast = fitted(training, earlier=earlier).required()  # before any weights are downloaded
    experiment = None
    if config.run.keep_checkpoints or checkpoint:
        experiment = Experiment(config.resolved(training.device), training.data)
    if experiment and checkpoint:
        require_same_experiment(training, experiment, checkpoint)
    if checkpoint and forecast.plan != plan_of(checkpoint.state.values["plan"]):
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
        tell_of_new_length(training, checkpoint.state.values["steps"])
    folder.describe(training.config.resolved(training.device))
    keeper.warn_of_little_disk()
    return keeper
