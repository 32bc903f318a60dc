"""A function of the user's in the config, with the keywords that the config fixes."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import PlainValidator

from onetrunk.errors import UsageError, suggest
from onetrunk.importing import imported, is_reference
from onetrunk.section import Section


def _function(value: Any) -> str | Callable[..., Any]:
    if callable(value) or is_reference(value):
        return value
    raise ValueError("should be written as file.py:function or package.module:function")


def function_entry(entry: Any) -> Any:
    """A function on its own stands for a section that has nothing else."""
    is_function = callable(entry) or (isinstance(entry, str) and ":" in entry)
    return {"function": entry} if is_function else entry


class Call(Section):
    function: Annotated[str | Callable[..., Any], PlainValidator(_function)]
    """`file.py:name` or `package.module:name`. In Python, also the callable itself."""
    args: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """Keywords for each call. A class is instead built once with them, and then called."""

    @property
    def default_name(self) -> str:
        if isinstance(self.function, str):
            return self.function.rpartition(":")[2]
        function = getattr(self.function, "func", self.function)  # looks through a partial
        return getattr(function, "__name__", type(function).__name__).strip("<>")

    def bound(self, key: str) -> Callable[..., Any]:
        """A class is built with `args`, and a function gets them in each call."""
        function = self.function
        if isinstance(function, str):
            function = imported(f"{key}.function", function)
        if inspect.isclass(function):
            if not callable(made := built(key, function, self.args)):
                raise UsageError(f"{key}.function: the class {function.__name__} has no __call__.")
            return made
        if not self.args:
            return function
        function = getattr(function, "forward", function)
        _require_accepted(key, function, self.args)
        return partial(function, **self.args)


def built(key: str, kind: Callable[..., Any], args: Mapping[str, Any]) -> Any:
    _require_accepted(key, kind, args)
    try:
        inspect.signature(kind).bind(**args)
    except TypeError as error:
        raise UsageError(f"{key}.args: {kind.__name__} is {error}.") from None
    return kind(**args)


def keywords_of(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that can be given by name, and whether any other name is taken too."""
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _require_accepted(key: str, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in () if takes_any else args:
        if name not in parameters:
            hint = suggest(name, parameters) if parameters else "It takes none."
            raise UsageError(f"{key}.args.{name}: there is no such argument. {hint}")
