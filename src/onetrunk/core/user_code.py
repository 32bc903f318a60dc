"""Naming the user's functions and classes, and binding the `args` that a config gives them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import PlainValidator

from onetrunk.core.config_base import Section, read_variables
from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.user_modules import import_user_module


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and all(value.rpartition(":"))


def import_object(key: str, reference: str) -> Callable[..., Any]:
    """Import the function or class that `file.py:name` or `package.module:name` refers to."""
    where, _, name = reference.rpartition(":")
    module = import_user_module(key, where)
    found = getattr(module, name, None)
    if not callable(found):
        names = [known for known, value in vars(module).items() if callable(value)]
        raise UsageError(
            f"{key}: {where} has no function or class {name!r}. {suggest(name, names)}"
        )
    return found


def _validate_function(value: Any) -> str | Callable[..., Any]:
    if callable(value) or is_reference(value):
        return value
    raise ValueError("should be written as file.py:function or package.module:function")


Code = Annotated[str | Callable[..., Any], PlainValidator(_validate_function)]


def name_code(code: Code) -> str:
    if isinstance(code, str):
        return code.rpartition(":")[2]
    function = getattr(code, "func", code)  # looks through a partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def function_entry(entry: Any) -> Any:
    """Expand a bare function to a section that has nothing else."""
    is_function = callable(entry) or (isinstance(entry, str) and ":" in entry)
    return {"function": entry} if is_function else entry


class Call(Section):
    function: Code
    """`file.py:name` or `package.module:name`. In Python, also the callable itself."""
    args: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """Keywords for each call. A class is instead built once with them, and then called."""

    @property
    def default_name(self) -> str:
        return name_code(self.function)

    def bound(self, key: str) -> Callable[..., Any]:
        """Return the callable. A class is built with `args`, and a function gets them each time."""
        function = self.function
        if isinstance(function, str):
            function = import_object(f"{key}.function", function)
        if inspect.isclass(function):
            if not callable(made := instantiate(key, function, self.args)):
                raise UsageError(f"{key}.function: the class {function.__name__} has no __call__.")
            return made
        if not self.args:
            return function
        function = getattr(function, "forward", function)
        _require_accepted(key, function, self.args)
        return partial(function, **read_variables(f"{key}.args", self.args))


def instantiate(key: str, kind: Callable[..., Any], args: Mapping[str, Any]) -> Any:
    _require_accepted(key, kind, args)
    try:
        inspect.signature(kind).bind(**args)
    except TypeError as error:
        raise UsageError(f"{key}.args: {kind.__name__} is {error}.") from None
    return kind(**read_variables(f"{key}.args", args))


def keywords_of(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the parameters that can be given by name, and whether there is a `**kwargs`."""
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
