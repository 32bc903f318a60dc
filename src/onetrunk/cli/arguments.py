"""Arguments that several commands take."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

from cyclopts import Parameter

from onetrunk.core.errors import UsageError

AsJson = Annotated[bool, Parameter(name="--json", negative="")]
Changes = Annotated[tuple[str, ...], Parameter(name="--set", show=False)]
Switch = Annotated[bool, Parameter(negative="")]


def rewrite_config_flags(arguments: Sequence[str]) -> Iterator[str]:
    """Turn `--a.b X` into `--set=a.b=X`, lest `--data.template` be parsed as a part of `--data`."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            yield from (argument, *remaining)
        elif not re.match(
            r"--(\w+\.|(rewards|generation|model|trackers|callbacks)(=|$))", argument
        ):
            yield argument
        elif "=" in argument:
            yield f"--set={argument[2:]}"
        elif (value := next(remaining, None)) is not None:
            yield f"--set={argument[2:]}={value}"
        else:
            raise UsageError(f"{argument} needs a value.")
