"""Finding the checkpoint to resume from, and checking that the run still matches it."""

import logging
from typing import Any

from onetrunk.config.runs import saved_models, sections_of
from onetrunk.core.errors import UsageError
from onetrunk.core.files import CONFIG, shorten
from onetrunk.engine import ranks
from onetrunk.engine.checkpoint import Checkpoint
from onetrunk.engine.memory.job import Plan
from onetrunk.training.base import Training
from onetrunk.training.run_folder.experiment import Experiment, locate_code
from onetrunk.training.run_folder.folder import RunFolder

logger = logging.getLogger(__name__)


def find_checkpoint(folder: RunFolder) -> Checkpoint | None:
    checkpoint = folder.checkpoints.newest_whole()
    saved, name = saved_models(folder.path), shorten(folder.path)
    if checkpoint is None and saved:
        raise UsageError(
            f"{name} has no checkpoint, and starting again would replace its {saved[0]}/. "
            "Allow that with --overwrite, or train on from that model with --model.name."
        )
    if checkpoint is None and folder.metrics.records():
        logger.warning(f"{name} has no checkpoint yet, so its run starts from the beginning.")
    return checkpoint


def require_same_experiment(
    training: Training, experiment: Experiment, checkpoint: Checkpoint
) -> None:
    values = checkpoint.state.values
    record, run = values["experiment"], checkpoint.folder.parents[1]
    if "code" not in record and (run / CONFIG).exists():  # the first release has it only there
        record = record | {"code": locate_code(sections_of(run))}
    if differences := experiment.differences(record, run):
        listed = "".join(f"\n  {line}" for line in differences)
        raise UsageError(
            f"Cannot resume from {shorten(checkpoint.folder)}, since the experiment has changed:"
            f"{listed}\nUndo this, or start a new run in another --run.dir."
        )
    if training.steps < values["step"]:
        raise UsageError(
            f"run.steps: the run would end at step {training.steps}, and "
            f"{shorten(checkpoint.folder)} is already beyond that."
        )


def earlier_plan(training: Training, stored: dict[str, Any]) -> Plan | None:
    then = stored["device"], stored["by_hand"], stored.get("processes", 1)
    if then != (training.device.type, training.config.memory.by_hand, ranks.world.count):
        return None
    return Plan(**stored["settings"] | {"offload": tuple(stored["settings"]["offload"])})


def tell_of_new_length(training: Training, earlier: int) -> None:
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
