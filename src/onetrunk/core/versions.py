"""Installed libraries against the ranges that onetrunk declares, without importing any of them."""

import logging
import os
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from onetrunk.core.errors import UsageError

logger = logging.getLogger(__name__)

WAIVER = "ONETRUNK_ALLOW_UNSUPPORTED"
_PROJECT_FILE = Path(__file__).parents[3] / "pyproject.toml"


@dataclass(frozen=True)
class Library:
    name: str
    range: str  # such as ">=2.11,<3"
    installed: str | None

    @property
    def is_supported(self) -> bool:
        """Checks the range. A nightly or a vendor's build (2.11.0a0+nv26) counts as its release."""
        if self.installed is None:
            return False
        try:
            return Version(self.installed).base_version in SpecifierSet(self.range)
        except InvalidVersion:  # it cannot be judged
            return True

    def __str__(self) -> str:
        state = f"{self.installed} is installed" if self.installed else "it is not installed"
        return f"{self.name}{self.range}, but {state}"


@cache
def require_supported_versions() -> None:
    # Even a missing library may be waived: it may be importable without any record of its version.
    _require("onetrunk", libraries(), can_waive=True)


def require_extra(key: str, extra: str) -> None:
    """Refuses a missing or unsupported extra, in the name of the setting or command `key`."""
    needed = libraries(extra)
    _require(key, needed, can_waive=all(library.installed for library in needed))


def libraries(extra: str = "") -> list[Library]:
    """Lists the libraries of an extra, or those that every run needs."""
    found = []
    for requirement in map(Requirement, _read_requirements().get(extra, [])):
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
            name = requirement.name
            # Full MLflow pins its own mlflow-skinny, so it is the one to upgrade.
            if name == "mlflow-skinny" and installed_version("mlflow"):
                name = "mlflow"
            bounds = sorted(map(str, requirement.specifier), reverse=True)  # the lower first
            found.append(Library(name, ",".join(bounds), installed_version(name)))
    return found


def extras() -> list[str]:
    return sorted(set(_read_requirements()) - {"", "dev"})


def remedy(wrong: Iterable[Library]) -> str:
    return "pip install " + " ".join(f'"{library.name}{library.range}"' for library in wrong)


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _require(key: str, needed: list[Library], can_waive: bool) -> None:
    if not (wrong := [library for library in needed if not library.is_supported]):
        return
    message = f"{key} needs {'; and '.join(map(str, wrong))}. Run: {remedy(wrong)}"
    if not can_waive:
        raise UsageError(message)
    if os.environ.get(WAIVER) != "1":
        raise UsageError(f"{message}\nTo try it as it is, set {WAIVER}=1.")
    logger.warning(message)


@cache
def _read_requirements() -> dict[str, list[str]]:
    """Reads them by extra. A checkout comes first, since its metadata may be absent or stale."""
    with suppress(OSError, ValueError, KeyError):  # no checkout, or that of another project
        project = tomllib.loads(_PROJECT_FILE.read_text(encoding="utf-8"))["project"]
        if project["name"] == "onetrunk":
            return {"": project["dependencies"], **project["optional-dependencies"]}
    with suppress(metadata.PackageNotFoundError):
        own = metadata.metadata("onetrunk")
        lines = own.get_all("Requires-Dist", [])
        optional = [line for line in lines if "extra ==" in line]
        always = [line for line in lines if line not in optional]
        return {"": always, **dict.fromkeys(own.get_all("Provides-Extra", []), optional)}
    return {}
