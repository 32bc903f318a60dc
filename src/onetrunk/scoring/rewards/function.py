"""A function of the user's as a reward or a metric, and the arguments that it can ask for."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import transformers

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.user_code import Call, keywords_of
from onetrunk.data.columns.table import Rows
from onetrunk.scoring.rewards.samples import Samples

_GIVEN = ("prompts", "completions", "completion_ids")

_progress: ContextVar[dict[str, Any]] = ContextVar("progress")


@contextmanager
def showing_progress(step: int, steps: int, epoch: float = 0.0) -> Iterator[None]:
    """Set the `trainer_state` that functions get during the block."""
    token = _progress.set({"global_step": step, "max_steps": steps, "epoch": epoch})
    try:
        yield
    finally:
        _progress.reset(token)


class FunctionReward:
    """Calls a function by keyword, with those of the samples' fields that it accepts."""

    def __init__(
        self, key: str, call: Call, datasets: Iterable[Rows], has_environment: bool = False
    ) -> None:
        given = [*_GIVEN, *["environments"] * has_environment]
        self._function = call.bound(key)
        named, self._accepts_all = keywords_of(self._function)
        self._accepted = set(named)
        self.reads_environments = has_environment and (self._accepts_all or "environments" in named)
        self._fixed = set(getattr(self._function, "keywords", ())) & set(call.args)
        if clash := self._fixed.intersection(given):
            raise UsageError(f"{key}.args.{min(clash)}: this argument comes from the samples.")
        key, function = f"{key}.function", getattr(self._function, "forward", self._function)
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise UsageError(f"{key}: a reward is called by keyword. Remove the '/' from it.")

        self._columns: set[str] = set()
        for rows in datasets:
            columns = rows.columns - {"prompt"}
            self._columns |= columns
            if clash := columns.intersection(given):
                raise UsageError(f"{key}: the column {min(clash)!r} hides an argument. Rename it.")
            available = [*given, *sorted(columns), "tokenizer", "trainer_state"]
            for name, parameter in named.items():
                if parameter.default is not parameter.empty or name in available:
                    continue
                if name == "environments":
                    raise UsageError(f"{key}: the function needs {name!r}, and this run has none.")
                raise UsageError(
                    f"{key}: the function needs {name!r}, which the data does not have. "
                    f"{suggest(name, available)}"
                )

    def __call__(self, samples: Samples) -> Any:
        rows = samples.rows
        columns = self._columns.union(*rows) - {"prompt"}
        arguments: dict[str, list[Any]] = {n: [row.get(n) for row in rows] for n in sorted(columns)}
        arguments["prompts"] = [row["prompt"] for row in rows]
        arguments["completions"] = samples.transcripts or [
            text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
            for row, text in zip(rows, samples.completions, strict=True)
        ]
        arguments["completion_ids"] = list(samples.completion_ids)
        # Copies, one for each sample, so that a function which edits them cannot change the run.
        copies: dict[str, Any] = {
            name: [deepcopy(value) for value in values]
            for name, values in arguments.items()
            if self._accepts_all or name in self._accepted
        }
        if self.reads_environments and (samples.environments or "environments" in self._accepted):
            copies["environments"] = list(samples.environments or [None] * len(rows))
        # These two only by name, since a function may take all of **columns for lists.
        if "tokenizer" in self._accepted:
            copies.setdefault("tokenizer", samples.tokenizer)
        if "trainer_state" in self._accepted:
            copies.setdefault("trainer_state", transformers.TrainerState(**_progress.get({})))
        return self._function(**{name: copies[name] for name in copies if name not in self._fixed})
