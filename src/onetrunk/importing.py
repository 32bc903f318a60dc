"""The user's own code, by `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from onetrunk.errors import UsageError, suggest

# By path and content, so that a config's rewards, callbacks and method share their file's state.
_files: dict[tuple[Path, bytes], ModuleType] = {}


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and all(value.rpartition(":"))


def imported(key: str, reference: str) -> Callable[..., Any]:
    """A function or a class."""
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
    """Around the loading of a run, so that the next one runs each file anew."""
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
        # For imports inside functions. At the end, it hides nothing.
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
