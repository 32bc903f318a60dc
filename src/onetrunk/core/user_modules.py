"""Importing the user's files for one run, without a trace in the caller's modules or path."""

import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType

from onetrunk.core.errors import UsageError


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


def import_user_module(key: str, where: str) -> ModuleType:
    """Import a file or a module for the run that is working, or else for the next one."""
    modules = _active.get() or _unclaimed[0]
    with modules.importable():
        if where.endswith(".py"):
            return modules.import_file(key, Path(where))
        return modules.import_module(key, where)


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
