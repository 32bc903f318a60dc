"""The commands, in the order of a project."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack

from cyclopts import App, CycloptsError

from onetrunk.cli import (
    convert,
    evaluate,
    export,
    generate,
    plan,
    recipes,
    report,
    serve,
    sweep,
    train,
    trust,
)
from onetrunk.cli.arguments import AsJson, Switch, rewrite_config_flags
from onetrunk.core.errors import UsageError, refusing_early_success


def doctor(*, as_json: AsJson = False, quick: Switch = False, vllm: str | None = None) -> None:
    """Show versions and devices, and try whether each precision and engine works here.

    Parameters
    ----------
    as_json
        Print the findings as JSON.
    quick
        Leave the trial runs out.
    vllm
        The environment that has vLLM, as in `sampler.python`. By default, this one.
    """
    from onetrunk.cli.doctor import command

    if quick and vllm:
        raise UsageError("--vllm is for a trial run, which --quick leaves out.")
    if not command.doctor(as_json, quick, vllm):
        sys.exit(1)


app = App(name="onetrunk", help="RLHF for Hugging Face models.", result_action="return_none")
app.command(recipes.show_recipes, name="recipes")
app.command(convert.convert)
app.command(plan.plan)
app.command(train.train)
app.command(sweep.sweep)
app.command(report.report)
app.command(evaluate.evaluate, name="eval")
app.command(generate.generate)
app.command(export.export)
app.command(trust.trust)
app.command(serve.serve_reward)
app.command(doctor)


def parseable(arguments: Sequence[str]) -> list[str]:
    takes_changes = list(arguments[:1]) in (["plan"], ["sweep"], ["eval"], ["generate"], ["export"])
    return list(rewrite_config_flags(arguments) if takes_changes else arguments)


def run(arguments: Sequence[str]) -> None:
    try:
        with ExitStack() as stack:
            if list(arguments[:1]) in (["train"], ["plan"], ["sweep"], ["eval"], ["generate"]):
                from onetrunk.core.files import fixing_cache_folder
                from onetrunk.core.user_modules import claim_modules

                stack.enter_context(refusing_early_success())
                stack.enter_context(fixing_cache_folder())
                stack.enter_context(claim_modules().importable())
            app(parseable(arguments), exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise UsageError(str(error)) from None
