"""`onetrunk plan`."""

import json
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from onetrunk.cli.arguments import AsJson, Changes


def plan(
    config: str,
    /,
    *,
    device: Literal["cpu", "cuda"] | None = None,
    processes: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    as_json: AsJson = False,
    changes: Changes = (),
) -> None:
    """Predict a job's memory and show its settings and fast paths, without loading weights.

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
