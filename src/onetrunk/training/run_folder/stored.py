"""Which of a run's weights `--checkpoint` means."""

import logging
from pathlib import Path

from onetrunk.config.runs import saved_models
from onetrunk.core.errors import UsageError, suggest
from onetrunk.engine.checkpoint import Checkpoint
from onetrunk.training.run_folder.folder import RunFolder

logger = logging.getLogger(__name__)


def stored_weights(run: Path, choice: str | None) -> Path | Checkpoint:
    """By default `model/`, or the newest checkpoint of a run that has not written one."""
    folder = RunFolder(run)
    saved, steps = saved_models(run), folder.checkpoints.steps()
    if choice is None and "model" in saved:
        if steps and steps[-1] > (step := folder.record_of(folder.model).get("step", steps[-1])):
            logger.warning(
                f"{folder.model} is from step {step}, and the run has since reached {steps[-1]}. "
                "For that, pass --checkpoint last."
            )
        return folder.model
    if choice is not None and choice in saved:
        return run / choice
    if choice in (None, "last") and (newest := folder.checkpoints.newest_whole()):
        return newest
    number = Path(choice or "").name.removeprefix("step-")
    if number.isdecimal() and int(number) in steps:
        return folder.checkpoints.at(int(number))
    if not saved and not steps:
        raise UsageError(f"{run} has saved neither a model nor a checkpoint yet.")
    known = [*saved, *map(str, steps), *["last"] * bool(steps)]
    raise UsageError(f"--checkpoint: {run} has no {choice!r}. {suggest(str(choice), known)}")
