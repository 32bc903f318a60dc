"""Run onetrunk from this checkout, on the system's PyTorch and the wheels of `make offline-kit`."""

# This file starts on any Python from 3.8 with no library, to be able to say what is wrong.
from __future__ import annotations

import argparse
import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Container, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
KIT, MANIFEST = ROOT / "offline-kit", "kit.json"
_WAIVER = "ONETRUNK_ALLOW_UNSUPPORTED"
_COMMANDS = {"gpu-check": ["-m", "benchmarks.gpu"], "onetrunk": ["-m", "onetrunk"], "python": []}


class KitError(Exception):
    """The kit cannot be used on this machine."""


class _Unmet(NamedTuple):
    user: str
    library: str
    range: str
    installed: str | None

    def __str__(self) -> str:
        state = f"{self.installed} is installed" if self.installed else "it is not installed"
        return f"{self.user} needs {self.library}{self.range}, but {state}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="?", choices=_COMMANDS, default="gpu-check")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="those of the command")
    options = parser.parse_args(arguments)
    try:
        wheels = list_wheels(KIT)
        image = _index(metadata.distributions())
        sys.path.insert(0, str(wheels["packaging"]))  # the image may have none
        chosen = choose_wheels(read_project()["dependencies"], wheels, image)
        paths = [str(ROOT / "src"), str(install_wheels(chosen, wheels["pip"]))]
    except KitError as error:
        parser.exit(2, f"offline: {error}\n")
    if options.command == "gpu-check":  # only here, since a user may have a `tools` of their own
        paths.append(str(ROOT))
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, inherited] if inherited else paths)
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    # In place of this process, so that a scheduler's signals reach the run.
    os.execv(sys.executable, [sys.executable, *_COMMANDS[options.command], *options.arguments])


def read_project() -> dict[str, Any]:
    import tomllib

    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def list_wheels(kit: Path) -> dict[str, Path]:
    """List the kit's wheels by library, if they are all there and for this machine."""
    python, machine = ".".join(platform.python_version_tuple()[:2]), platform.machine()
    remedy = f"On a machine with a network, run: make offline-kit PYTHON_VERSION={python}"
    remedy += "" if machine == "x86_64" else f" ARGS=--machine={machine}"
    if sys.version_info < (3, 11):  # noqa: UP036
        raise KitError(f"onetrunk needs Python 3.11 or later, and {sys.executable} is {python}.")
    try:
        manifest = json.loads((kit / MANIFEST).read_text())
    except (OSError, ValueError):
        raise KitError(f"there is no kit in {kit}. {remedy}") from None
    made_for = f"Python {manifest['python']} on {manifest['platform']}"
    if made_for != (here := f"Python {python} on {sys.platform}-{machine}"):
        remedy = remedy if sys.platform == "linux" else "Kits are for Linux only."
        raise KitError(f"the kit is for {made_for}, but {sys.executable} is {here}. {remedy}")
    for name, size in manifest["wheels"].items():
        if not (kit / name).is_file() or (kit / name).stat().st_size != size:
            raise KitError(f"{kit / name} is missing or cut short. Copy the kit again.")
    return {_normalize(name.split("-")[0]): kit / name for name in manifest["wheels"]}


def choose_wheels(
    needs: list[str], wheels: dict[str, Path], image: dict[str, metadata.Distribution]
) -> list[Path]:
    """Choose only what the image lacks or has in a version that does not fit."""
    kit = _index(metadata.distributions(path=[str(wheel) for wheel in wheels.values()]))
    taken: dict[str, metadata.Distribution] = {}
    while True:
        unmet = list(_find_unmet(needs, image | taken, kit))
        # Where the kit's own version is too new for a library of the image, that one goes too.
        names = {each.user if each.library in taken else each.library for each in unmet}
        if not (names := names & (kit.keys() - taken.keys())):
            break
        # One at a time, since the library that is replaced takes its needs with it.
        name = next(n for each in unmet for n in (each.library, each.user) if n in names)
        taken[name] = kit[name]
    _report_unmet(unmet)
    return [wheels[name] for name in sorted(taken)]


def _find_unmet(
    needs: list[str], libraries: dict[str, metadata.Distribution], followed: Container[str]
) -> Iterator[_Unmet]:
    """Walk down from onetrunk. What torch and its like need is the image's affair."""
    from packaging.requirements import Requirement

    queue, seen = [("onetrunk", needs)], set()
    for user, lines in queue:
        for need in map(Requirement, lines):
            if need.marker and not need.marker.evaluate({"extra": ""}):
                continue
            library = libraries.get(name := _normalize(need.name))
            if library is None or not _is_met(need, library.version):
                bounds = ",".join(sorted(map(str, need.specifier), reverse=True))
                yield _Unmet(user, name, bounds, library and library.version)
            elif name in followed and name not in seen:
                seen.add(name)
                queue.append((name, library.requires or []))


def _is_met(need: Requirement, version: str) -> bool:
    """A nightly or a vendor's build, such as 2.11.0a0+nv26, counts as its release."""
    from packaging.version import InvalidVersion, Version

    try:
        return version in need.specifier or Version(version).base_version in need.specifier
    except InvalidVersion:  # it cannot be judged
        return True


def _report_unmet(unmet: list[_Unmet]) -> None:
    """Refuse an image that lacks what onetrunk needs, and warn of what only a library needs."""
    own = [each for each in unmet if each.user == "onetrunk"]
    if own and os.environ.get(_WAIVER) != "1":
        raise KitError(
            f"{'; and '.join(map(str, own))}.\n"
            f"torch and numpy have to come with {sys.executable}. For pyarrow and pandas, make "
            "the kit with ARGS=--with-tables. For any other, make it again from this checkout.\n"
            f"To try it as it is, set {_WAIVER}=1."
        )
    for each in unmet:
        if each not in own:  # onetrunk warns of those itself
            print(f"offline: warning: {each}.", file=sys.stderr)


def _index(found: Iterable[metadata.Distribution]) -> dict[str, metadata.Distribution]:
    """By name. Of two, the first is the one that Python imports."""
    return {_normalize(each.metadata.get("Name", "")): each for each in reversed(list(found))}


def _normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def install_wheels(wheels: list[Path], pip: Path) -> Path:
    """Install them into a folder of onetrunk's cache, unless that has been done, and return it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onetrunk")
    cache = Path(os.environ.get("ONETRUNK_CACHE") or default).expanduser().absolute()
    digest = hashlib.sha256(" ".join(wheel.name for wheel in wheels).encode()).hexdigest()
    if os.path.isdir(site := cache / "kits" / digest[:12]):  # noqa: PTH112 (Path's may raise)
        return site
    names = ", ".join(" ".join(wheel.name.split("-")[:2]) for wheel in wheels)
    print(f"offline: installing {names or 'nothing'} into {site}", file=sys.stderr)
    try:
        site.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=site.parent) as scratch:
            (staged := Path(scratch, "site")).mkdir()
            if wheels:
                _run_pip(pip, wheels, staged)
            staged.rename(site)  # whole or not at all
    except OSError as error:
        if not os.access(site, os.F_OK):  # otherwise another task of the same job was first
            remedy = "Set ONETRUNK_CACHE to a folder that you can write to."
            raise KitError(f"the kit cannot be installed: {error}. {remedy}") from None
    return site


def _run_pip(pip: Path, wheels: list[Path], target: Path) -> None:
    """Install with the kit's own pip, and without the image's settings, which may pin versions."""
    command = [sys.executable, pip / "pip", "--isolated", "--disable-pip-version-check", "install"]
    command += ["--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    command += ["--root-user-action=ignore", "--target", target, *wheels]
    if subprocess.run(command, env={**os.environ, "PIP_CONFIG_FILE": os.devnull}).returncode:
        libc = " ".join(platform.libc_ver()).strip() or "no glibc"
        raise KitError(f"pip failed, as it says above. The kit needs glibc 2.28; this has {libc}.")


if __name__ == "__main__":
    main()
