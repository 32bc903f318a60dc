"""Importing the user's functions and classes, and binding the `args` that a config gives them."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import PlainValidator

from onetrunk.core.config_base import Section, read_variables
from onetrunk.core.errors import UsageError, suggest

# By path and content, so that a config's rewards, callbacks and method share their file's state.
_files: dict[tuple[Path, bytes], ModuleType] = {}


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and all(value.rpartition(":"))


def import_object(key: str, reference: str) -> Callable[..., Any]:
    """Import the function or class that `file.py:name` or `package.module:name` refers to."""
    where, _, name = reference.rpartition(":")
    module = _import_file(key, Path(where)) if where.endswith(".py") else _import_module(key, where)
    found = getattr(module, name, None)
    if not callable(found):
        names = [known for known, value in vars(module).items() if callable(value)]
        raise UsageError(
            f"{key}: {where} has no function or class {name!r}. {suggest(name, names)}"
        )
    return found


@contextmanager
def forgetting_files() -> Iterator[None]:
    """Forget the imported files on exit, so that the next run executes each anew."""
    try:
        yield
    finally:
        _files.clear()


def _import_file(key: str, path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{key}: there is no file {path}.")
    path = path.absolute()
    if (version := (path, path.read_bytes())) not in _files:
        _files[version] = _run_file(path)
    return _files[version]


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_onetrunk_file_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with _prepend_to_path(path.parent):
        spec.loader.exec_module(module)
    return module


def _import_module(key: str, name: str) -> ModuleType:
    try:
        with _prepend_to_path(Path.cwd()):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and its own traceback says what it lacks
        raise UsageError(f"{key}: there is no module {name!r}. A file ends in .py.") from error


@contextmanager
def _prepend_to_path(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        # For imports inside functions. At the end, it hides nothing.
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _validate_function(value: Any) -> str | Callable[..., Any]:
    if callable(value) or is_reference(value):
        return value
    raise ValueError("should be written as file.py:function or package.module:function")


def function_entry(entry: Any) -> Any:
    """Expand a bare function to a section that has nothing else."""
    is_function = callable(entry) or (isinstance(entry, str) and ":" in entry)
    return {"function": entry} if is_function else entry


class Call(Section):
    function: Annotated[str | Callable[..., Any], PlainValidator(_validate_function)]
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
