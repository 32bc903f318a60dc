"""A Python function as a reward."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

from onetrunk.errors import UsageError, suggest
from onetrunk.rewards.samples import Samples
from onetrunk.rows.table import Rows
from onetrunk.types import Row

_GIVEN = ("prompts", "completions", "completion_ids")


class FunctionReward:
    """Calls a function by keyword, with those of the samples' fields that it accepts."""

    def __init__(
        self, key: str, function: str | Callable[..., Any], datasets: Iterable[Rows]
    ) -> None:
        self._function = import_function(key, function) if isinstance(function, str) else function
        signature = inspect.signature(getattr(self._function, "forward", self._function))
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._accepted = {parameter.name for parameter in named}
        self._accepts_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise UsageError(f"{key}: a reward is called by keyword. Remove the '/' from it.")

        self._columns: set[str] = set()
        for rows in datasets:
            columns = rows.columns - {"prompt"}
            self._columns |= columns
            if clash := columns.intersection(_GIVEN):
                raise UsageError(f"{key}: the column {min(clash)!r} hides an argument. Rename it.")
            available = [*_GIVEN, *sorted(columns)]
            for parameter in named:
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
        return self._function(
            **{
                name: [deepcopy(value) for value in values]
                for name, values in arguments.items()
                if self._accepts_all or name in self._accepted
            }
        )


def _columns(rows: Sequence[Row]) -> set[str]:
    return {name for row in rows for name in row} - {"prompt"}


def import_function(key: str, reference: str) -> Callable[..., Any]:
    """The function named by `file.py:function` or `package.module:function`."""
    where, _, name = reference.rpartition(":")
    module = _import_file(key, Path(where)) if where.endswith(".py") else _import_module(key, where)
    function = getattr(module, name, None)
    if not callable(function):
        found = [known for known, value in vars(module).items() if inspect.isfunction(value)]
        raise UsageError(f"{key}: {where} has no function {name!r}. {suggest(name, found)}")
    return function


def _import_file(key: str, path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{key}: there is no file {path}.")
    spec = importlib.util.spec_from_file_location(f"_onetrunk_reward_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _importing_from(path.parent):
        spec.loader.exec_module(module)
    return module


def _import_module(key: str, name: str) -> ModuleType:
    try:
        with _importing_from(Path.cwd()):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and its own traceback says what it lacks
        raise UsageError(f"{key}: there is no module {name!r}. A file ends in .py.") from error


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
