"""What a report needs of each run folder, which a training may be writing at that moment."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from onetrunk.core.errors import UsageError
from onetrunk.core.files import CONFIG, MARKER, METRICS_LOG, is_run
from onetrunk.monitoring.redact import without_secrets
from onetrunk.monitoring.report.curves import HELD_OUT, Curve, read_curves


@dataclass(frozen=True)
class LoggedRun:
    index: int  # which gives it its colour
    name: str
    folder: Path
    settings: dict[str, Any]  # by dotted key
    curves: dict[str, Curve]

    @property
    def step(self) -> int:
        return max((int(curve.steps[-1]) for curve in self.curves.values()), default=0)

    @property
    def evaluated_steps(self) -> list[int]:
        held_out = (curve for name, curve in self.curves.items() if name.startswith(HELD_OUT))
        return sorted({step for curve in held_out for step in curve.steps.tolist()})


def run_folders(runs: Sequence[str | Path]) -> list[Path]:
    """Each once, however often and however it is named."""
    if not runs:
        raise UsageError("Name a run folder to report on, such as runs/ppo-1.")
    folders: dict[Path, Path] = {}
    for folder in map(Path, runs):
        _require_run(folder)
        folders.setdefault(folder.resolve(), folder)
    return list(folders.values())


def read_runs(folders: list[Path]) -> list[LoggedRun]:
    return [
        LoggedRun(index, name, folder, _settings(folder), read_curves(folder / METRICS_LOG))
        for index, (name, folder) in enumerate(zip(_names(folders), folders, strict=True))
    ]


def _require_run(folder: Path) -> None:
    try:
        if is_run(folder):
            return
    except PermissionError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except OSError:
        pass
    inside = sorted(folder.glob(f"*/{MARKER}"))
    example = inside[0].parent if inside else "runs/ppo-1"
    example = folder.parent if (folder.parent / MARKER).is_file() else example
    raise UsageError(
        f"{folder} is not a run folder. Name one that training wrote, such as {example}."
    )


def _names(folders: list[Path]) -> list[str]:
    """The shortest end of each path that no other has."""
    paths = [Path(os.path.normpath(folder.absolute())).parts for folder in folders]

    def name(own: tuple[str, ...]) -> str:
        ends = (own[-count:] for count in range(1, len(own) + 1))
        unique = (end for end in ends if sum(path[-len(end) :] == end for path in paths) == 1)
        return Path(*next(unique, own)).as_posix()

    return [name(path) for path in paths]


def _settings(folder: Path) -> dict[str, Any]:
    """As written, and not through the schema, which needs torch and today's keys."""
    try:
        sections = yaml.safe_load((folder / CONFIG).read_bytes())
    except (FileNotFoundError, yaml.YAMLError):
        return {}
    return dict(_flattened(without_secrets(sections), ())) if isinstance(sections, dict) else {}


def _flattened(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, (*path, str(key)))
    else:
        yield ".".join(path), value
