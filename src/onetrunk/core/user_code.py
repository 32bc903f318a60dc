"""Importing the user's functions and classes, and binding the `args` that a config gives them."""

import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import PlainValidator

from onetrunk.core.config_base import Section, read_variables
from onetrunk.core.errors import TrainingError, UsageError, suggest


class UserModules:
    """The user's files and the modules beside them, as one run has imported them.

    They are in `sys.modules`, and their folders in `sys.path`, only while that run works.
    """

    def __init__(self) -> None:
        # By path and content, so that a config's rewards, callbacks and method share a file.
        self._files: dict[tuple[Path, bytes], ModuleType] = {}
        self._folders: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}  # the caller's modules of the same names
        self._callers: set[str] = set()  # the names of its others
        self._lent: list[str] = []  # the entries that `sys.path` has gained

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Put the modules in place, and afterwards take them and any new ones away."""
        if _active.get() is self:
            yield
            return
        self._callers, token = set(sys.modules), _active.set(self)
        self._hide({name.partition(".")[0] for name in self._modules})
        sys.modules.update(self._modules)
        for folder in sorted(self._folders):
            self.add_folder(folder)
        try:
            yield
        finally:
            _active.reset(token)
            new = sys.modules.keys() - self._callers
            self._modules = _remove_packages({name for name in new if self._is_helper(name)})
            sys.modules.update(self._hidden)
            sys.path[:] = [entry for entry in sys.path if entry not in self._lent]
            self._hidden, self._lent = {}, []

    def add_folder(self, folder: str) -> None:
        """Let imports inside functions find a folder. At the end of the path, it hides nothing."""
        self._folders.add(folder)
        if folder not in sys.path:
            sys.path.append(folder)
            self._lent.append(folder)

    def add_folder_of(self, reference: str) -> None:
        """Add the folder of a `file.py:name` that was imported before, as by a reused `Config`."""
        if (file := reference.rpartition(":")[0]).endswith(".py"):
            self.add_folder(str(Path(file).absolute().parent))

    def import_file(self, key: str, path: Path) -> ModuleType:
        if not path.is_file():
            raise UsageError(f"{key}: there is no file {path}.")
        path = path.absolute()
        if (version := (path, path.read_bytes())) not in self._files:
            spec = importlib.util.spec_from_file_location(f"_onetrunk_file_{path.stem}", path)
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            self._hide({spec.name, *_find_namesakes(path.parent)})
            sys.modules[spec.name] = module
            with self._importing_from(str(path.parent)):
                spec.loader.exec_module(module)
            self._files[version] = module
        return self._files[version]

    def import_module(self, key: str, name: str) -> ModuleType:
        try:
            with self._importing_from(str(Path.cwd())):
                return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module is there, and its own traceback says what it lacks
            raise UsageError(f"{key}: there is no module {name!r}. A file ends in .py.") from error

    @contextmanager
    def _importing_from(self, folder: str) -> Iterator[None]:
        """Search a folder first, and take over whatever the user's code adds to the path."""
        before = list(sys.path)
        sys.path.insert(0, folder)
        importlib.invalidate_caches()  # a notebook may just have written the files
        try:
            yield
        finally:
            added = [str(entry) for entry in sys.path if entry not in before]
            sys.path[:] = before
            for entry in (folder, *added):
                self.add_folder(entry)

    def _hide(self, packages: set[str]) -> None:
        removed = _remove_packages(packages)
        self._hidden |= {name: removed[name] for name in removed.keys() & self._callers}
        self._callers -= removed.keys()

    def _is_helper(self, name: str) -> bool:
        if not (home := _find_home(name)) or home not in map(os.path.realpath, self._folders):
            return False
        parts = (part for known, part in list(sys.modules.items()) if known.split(".")[0] == name)
        loaders = (getattr(part, "__loader__", None) for part in parts)
        # Compiled code cannot be imported a second time.
        return not any(isinstance(each, ExtensionFileLoader) for each in loaders)


_active: ContextVar[UserModules | None] = ContextVar("user_modules", default=None)
_unclaimed = [UserModules()]  # what a `Config` imports before its run begins


def claim_modules() -> UserModules:
    """Return the modules for a run that begins now, which no later run gets."""
    if active := _active.get():  # the command line has claimed them for it
        return active
    _unclaimed.append(UserModules())
    return _unclaimed.pop(0)


def _find_home(name: str) -> str | None:
    """Find the folder in which a loaded top-level module lies, unless it is a library's."""
    if "." in name or name in ("__main__", "onetrunk") or name in sys.stdlib_module_names:
        return None
    members = getattr(sys.modules.get(name), "__dict__", {})
    place = next(iter(members.get("__path__") or ()), members.get("__file__"))
    if not place or any(part.endswith("-packages") for part in Path(place).parts):
        return None
    return os.path.realpath(Path(place).parent)


def _find_namesakes(folder: Path) -> list[str]:
    """Name the modules of a folder for which an import would return another folder's."""
    names = (found.name for found in pkgutil.iter_modules([str(folder)]))
    return [name for name in names if _find_home(name) not in (None, os.path.realpath(folder))]


def _remove_packages(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def refusing_early_success() -> Iterator[None]:
    """Turn a `sys.exit()` in the user's code into an error, since its status would be 0."""
    try:
        yield
    except SystemExit as stop:
        if stop.code is None or (isinstance(stop.code, int) and stop.code % 256 == 0):
            raise TrainingError(
                "A reward, callback or other code of yours called sys.exit() before the work was "
                "done. To end a run early, call run.stop() in a callback."
            ) from stop
        raise


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and all(value.rpartition(":"))


def import_object(key: str, reference: str) -> Callable[..., Any]:
    """Import the function or class that `file.py:name` or `package.module:name` refers to."""
    where, _, name = reference.rpartition(":")
    modules = _active.get() or _unclaimed[0]
    with modules.importable():
        if where.endswith(".py"):
            module = modules.import_file(key, Path(where))
        else:
            module = modules.import_module(key, where)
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
