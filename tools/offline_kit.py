"""Download the wheels that onetrunk needs on a PyTorch image that has no network."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from zipfile import ZipFile

from tools.offline import KIT, MANIFEST, ROOT, read_project

# Triton and CUDA's libraries come only by way of torch, so they stay out with it.
_IMAGES_OWN, _TABLES = ("torch", "numpy"), ("pyarrow", "pandas")
_SOURCE_ONLY = ("rouge-score",)  # pure Python, so a wheel that is built here runs anywhere
_MOST_MIB = 55
_GLIBC_MINORS = range(28, 16, -1)  # torch's own wheels need glibc 2.28


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.offline_kit", description=__doc__)
    parser.add_argument("python", help="the image's version of Python, as 3.12")
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64")
    parser.add_argument(
        "--with-tables", action="store_true", help="add pyarrow and pandas, which are large"
    )
    options = parser.parse_args(arguments)
    if not (version := re.fullmatch(r"(3\.(\d+))(\.\d+)?", options.python)):
        parser.error(f"{options.python!r} is not a version of Python, as 3.12 is")
    if int(version[2]) < 11:
        parser.error(f"onetrunk needs Python 3.11 or later, so there is no kit for {version[1]}")
    if sys.version_info < (3, 11):  # noqa: UP036
        parser.error(f"{sys.executable} is older than 3.11. Name another: make PYTHON=python3.11")
    left_out = _IMAGES_OWN if options.with_tables else _IMAGES_OWN + _TABLES
    with tempfile.TemporaryDirectory() as scratch:
        try:
            wheels = download_wheels(version[1], options.machine, left_out, Path(scratch))
        except subprocess.CalledProcessError:
            sys.exit("offline-kit: pip failed, as it says above. An earlier kit is left as it was.")
        replace_kit(KIT, wheels, {"python": version[1], "platform": f"linux-{options.machine}"})
    size = sum(file.stat().st_size for file in KIT.iterdir()) / 2**20
    print(f"offline-kit: {len(wheels)} wheels, {size:.1f} MiB, in {KIT}")
    if size >= _MOST_MIB and not options.with_tables:
        print(f"offline-kit: warning: it is meant to stay under {_MOST_MIB} MiB.", file=sys.stderr)


def download_wheels(
    python: str, machine: str, left_out: Iterable[str], scratch: Path
) -> list[Path]:
    """Fetch onetrunk's dependencies at their tested versions, except for those left out."""
    tested, made, fetched = ROOT / "requirements.txt", scratch / "made", scratch / "fetched"
    pins = dict(re.findall(r"^([\w.-]+)==([^\s;]+)", tested.read_text(encoding="utf-8"), re.M))
    made.mkdir()
    stand_ins = [write_stand_in(name, pins[name], made).name for name in left_out]
    _run_pip("wheel", "--no-deps", "--constraint", tested, "--wheel-dir", made, *_SOURCE_ONLY)
    platforms = [*(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS), "manylinux2014"]
    _run_pip(
        *("download", "--constraint", tested, "--dest", fetched, "--only-binary=:all:"),
        *("--python-version", python, "--implementation", "cp"),
        *(f"--platform={name}_{machine}" for name in platforms),
        *(*made.iterdir(), *read_project()["dependencies"]),
        "pip",  # an image made by uv has none
    )
    return [wheel for wheel in sorted(fetched.iterdir()) if wheel.name not in stand_ins]


def write_stand_in(name: str, version: str, folder: Path) -> Path:
    """Write an empty wheel, so that pip fetches neither the real one nor what that needs."""
    file, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with ZipFile(file, "w") as wheel:
        fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(f"{info}/METADATA", fields)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file


def replace_kit(kit: Path, wheels: list[Path], target: dict[str, str]) -> None:
    """Put these wheels in place of the old. The manifest comes last, and marks the kit as whole."""
    kit.mkdir(exist_ok=True)
    for old in [kit / MANIFEST, *kit.glob("*.whl")]:
        old.unlink(missing_ok=True)
    for wheel in wheels:
        shutil.copy(wheel, kit)
    sizes = {wheel.name: wheel.stat().st_size for wheel in wheels}
    (kit / MANIFEST).write_text(json.dumps({**target, "wheels": sizes}, indent=1))


def _run_pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


if __name__ == "__main__":
    main()
