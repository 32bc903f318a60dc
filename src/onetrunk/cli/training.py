"""Commands that take or give a config."""

import json
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from onetrunk import recipes
from onetrunk.cli.arguments import AsJson, Changes, Switch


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


def plan(
    config: str,
    /,
    *,
    device: Literal["cpu", "cuda"] | None = None,
    processes: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    as_json: AsJson = False,
    changes: Changes = (),
) -> None:
    """Predict a job's memory and show its settings, without loading weights.

    Flags change keys as in `train`, such as `--memory.limit 80GiB`.

    Parameters
    ----------
    config
        A YAML file, or the name of a bundled recipe.
    device
        The kind of device to plan for, also one that this machine lacks.
    processes
        Plan for so many devices, in place of `distributed.processes`.
    as_json
        Print the plan as JSON.
    """
    from onetrunk.config.load import load_config

    checked = load_config(config, [f"--{change}" for change in changes])
    from onetrunk.monitoring.terminal import show_plan
    from onetrunk.training.setup import plan_training

    report = plan_training(checked, device, processes)
    if as_json:
        print(json.dumps(report.report(), indent=2))
    else:
        show_plan(report)


def show_recipes(name: str | None = None, /) -> None:
    """List the bundled recipes, or print one to start from.

    Parameters
    ----------
    name
        The recipe to print.
    """
    if name is not None:
        print(recipes.text(name), end="")
        return
    for known in recipes.names():
        print(f"{known:<14} {recipes.summary(known)}")


def convert(file: str, /) -> None:
    """Print an RL4LMs task file or a trlX config as an onetrunk config.

    Keys that are not carried over are listed on standard error, each with its reason.

    Parameters
    ----------
    file
        The YAML file to convert.
    """
    from onetrunk.config.importers.detect import convert_file

    print(convert_file(file), end="")
