"""`onetrunk sweep`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from onetrunk.cli.arguments import Changes, Switch


def sweep(
    config: str,
    space: Path,
    /,
    *,
    folder: Annotated[Path | None, Parameter(name="--dir")] = None,
    resume: Switch = False,
    retry_failed: Switch = False,
    changes: Changes = (),
) -> None:
    """Train a config under many settings, and report which did best.

    Flags change keys in every trial as in `train`, such as `--run.steps 50`.

    Parameters
    ----------
    config
        A YAML file (also one of RL4LMs or trlX), the name of a bundled recipe, or a run folder.
    space
        A YAML file with the keys to vary, or a sweep file of trlX's.
    folder
        The sweep's folder. By default a new `runs/sweep-N`, or with `--resume` the latest.
    resume
        Go on with the sweep in that folder, or start it if there is none.
    retry_failed
        Resume, and also run the trials that failed again.
    """
    from onetrunk.training.sweep.loop import run_sweep

    run_sweep(config, space, changes, folder, resume or retry_failed, retry_failed)
