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
# Full MLflow pins its own mlflow-skinny, so where it is installed it is the one to upgrade.
_SUPERSETS = {"mlflow-skinny": "mlflow"}


@dataclass(frozen=True)
class Library:
    name: str
    range: str  # such as ">=2.11,<3"
    installed: str | None

    @property
    def is_supported(self) -> bool:
        """A nightly or a vendor's build, such as 2.11.0a0+nv26, counts as its release."""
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
    """`key` is the setting or the command that needs the extra."""
    needed = libraries(extra)
    _require(key, needed, can_waive=all(library.installed for library in needed))


def libraries(extra: str = "") -> list[Library]:
    """Those of an extra, or those that every run needs."""
    return [_library(requirement) for requirement in _requirements().get(extra, [])]


def extras() -> list[str]:
    return sorted(set(_requirements()) - {"", "dev"})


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


def _library(requirement: Requirement) -> Library:
    name = requirement.name
    if name in _SUPERSETS and installed_version(_SUPERSETS[name]):
        name = _SUPERSETS[name]
    bounds = sorted(map(str, requirement.specifier), reverse=True)  # the lower first
    return Library(name, ",".join(bounds), installed_version(name))


@cache
def _requirements() -> dict[str, list[Requirement]]:
    """By extra. In a checkout, the metadata may be absent or older than the source."""
    declared = _in_checkout() or _in_metadata()
    return {
        extra: [
            requirement
            for requirement in map(Requirement, lines)
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra})
        ]
        for extra, lines in declared.items()
    }


def _in_checkout() -> dict[str, list[str]]:
    with suppress(OSError, ValueError, KeyError):  # none, or that of another project
        project = tomllib.loads(_PROJECT_FILE.read_text(encoding="utf-8"))["project"]
        if project["name"] == "onetrunk":
            return {"": project["dependencies"], **project["optional-dependencies"]}
    return {}


def _in_metadata() -> dict[str, list[str]]:
    with suppress(metadata.PackageNotFoundError):
        own = metadata.metadata("onetrunk")
        lines = own.get_all("Requires-Dist", [])
        optional = [line for line in lines if "extra ==" in line]
        always = [line for line in lines if line not in optional]
        return {"": always, **dict.fromkeys(own.get_all("Provides-Extra", []), optional)}
    return {}
