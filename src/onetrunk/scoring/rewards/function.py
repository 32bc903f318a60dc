"""A Python function as a reward."""

import inspect
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.types import Row
from onetrunk.core.user_code import Call, keywords_of
from onetrunk.data.columns.table import Rows
from onetrunk.scoring.rewards.samples import Samples

_GIVEN = ("prompts", "completions", "completion_ids")


class FunctionReward:
    """Calls a function by keyword, with those of the samples' fields that it accepts."""

    def __init__(self, key: str, call: Call, datasets: Iterable[Rows]) -> None:
        self._function = call.bound(key)
        named, self._accepts_all = keywords_of(self._function)
        self._accepted = set(named)
        self._fixed = set(getattr(self._function, "keywords", ())) & set(call.args)
        if clash := self._fixed.intersection(_GIVEN):
            raise UsageError(f"{key}.args.{min(clash)}: this argument comes from the samples.")
        key, function = f"{key}.function", getattr(self._function, "forward", self._function)
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise UsageError(f"{key}: a reward is called by keyword. Remove the '/' from it.")

        self._columns: set[str] = set()
        for rows in datasets:
            columns = rows.columns - {"prompt"}
            self._columns |= columns
            if clash := columns.intersection(_GIVEN):
                raise UsageError(f"{key}: the column {min(clash)!r} hides an argument. Rename it.")
            available = [*_GIVEN, *sorted(columns), "tokenizer"]
            for parameter in named.values():
                if parameter.default is parameter.empty and parameter.name not in available:
                    raise UsageError(
                        f"{key}: the function needs {parameter.name!r}, which the data does not "
                        f"have. {suggest(parameter.name, available)}"
                    )

    def __call__(self, samples: Samples) -> Any:
        rows = samples.rows
        arguments = {
            name: [row.get(name) for row in rows] for name in sorted(self._columns | _columns(rows))
        }
        arguments["prompts"] = [row["prompt"] for row in rows]
        arguments["completions"] = [
            text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
            for row, text in zip(rows, samples.completions, strict=True)
        ]
        arguments["completion_ids"] = list(samples.completion_ids)
        # Copies, one for each sample, so that a function which edits them cannot change the run.
        copies = {
            name: [deepcopy(value) for value in values]
            for name, values in arguments.items()
            if self._accepts_all or name in self._accepted
        }
        if "tokenizer" in self._accepted:  # only by name: **columns holds nothing but lists
            copies.setdefault("tokenizer", samples.tokenizer)
        return self._function(**{name: copies[name] for name in copies if name not in self._fixed})


def _columns(rows: Sequence[Row]) -> set[str]:
    return {name for row in rows for name in row} - {"prompt"}
