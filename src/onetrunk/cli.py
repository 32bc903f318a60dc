"""The command line. Nothing heavy is imported until a command runs."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

from onetrunk import recipes
from onetrunk.errors import UsageError

app = App(name="onetrunk", help="RLHF for Hugging Face models.", result_action="return_none")


@app.command
def train(config: str, /, *overrides: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> None:
    """Train a model.

    Parameters
    ----------
    config
        A YAML file, or the name of a bundled recipe.
    overrides
        Keys to change, such as `--optimizer.lr 3e-5 --run.dir runs/mine`.
    """
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from onetrunk.config.reading import load_config

    checked = load_config(config, overrides)  # before the slower import below
    from onetrunk import loop

    loop.train(checked)


@app.command(name="recipes")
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
        print(f"{known:<12} {recipes.summary(known)}")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except (UsageError, CycloptsError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
