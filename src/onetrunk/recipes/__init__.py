"""Bundled configs. Each is a YAML file here that opens with a one-line comment."""

import json
import re
from pathlib import Path

from onetrunk.core.errors import UsageError, suggest

_FOLDER = Path(__file__).parent


def names() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("*.yaml"))


def path(name: str) -> Path:
    if name not in names():
        raise UsageError(f"There is no recipe {name!r}. {suggest(name, names())}")
    return _FOLDER / f"{name}.yaml"


def summary(name: str) -> str:
    return path(name).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def text(name: str) -> str:
    """Return the recipe with absolute paths to its data, so that a copy runs from any folder."""
    return re.sub(
        r"(?<=: )data/\S+",
        lambda file: json.dumps(str(_FOLDER / file[0]), ensure_ascii=False),
        path(name).read_text(encoding="utf-8"),
    )
