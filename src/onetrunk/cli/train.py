"""`onetrunk train`."""

from typing import Annotated

from cyclopts import Parameter

from onetrunk.cli.arguments import Switch


def train(
    config: str,
    /,
    *overrides: Annotated[str, Parameter(allow_leading_hyphen=True)],
    resume: Switch = False,
    overwrite: Switch = False,
) -> None:
    """Train a model.

    Parameters
    ----------
    config
        A YAML file (also one of RL4LMs or trlX), the name of a bundled recipe, or a run folder.
    overrides
        Keys to change, such as `--optimizer.lr 3e-5 --run.dir runs/mine`.
    resume
        Go on from the run folder's newest checkpoint, or start if it has none.
    overwrite
        Replace the run that `run.dir` holds.
    """
    from onetrunk.config.runs import config_to_train

    # Checked before the slower import below.
    checked = config_to_train(config, overrides, in_place=resume or overwrite)
    from onetrunk.training import loop

    loop.train(checked, resume=resume, overwrite=overwrite)
