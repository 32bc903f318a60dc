"""Reading the settings and curves of a run folder, which a training may be writing meanwhile."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import yaml
from pydantic_core import from_json
from xxhash import xxh3_128

from onetrunk.core.errors import UsageError
from onetrunk.core.files import CONFIG, MARKER, METRICS_LOG, is_run
from onetrunk.monitoring.redact import flatten, without_secrets
from onetrunk.scoring.evaluation.decoding import decoding_of_run, explain_figures

HELD_OUT = "eval/"

_INITIAL = "eval/initial/"
_LINES_AT_ONCE = 512
_BYTES_AT_ONCE = 2**20
_MOST_POINTS = 200
_LARGEST = 1e300  # so that sums and differences stay finite


class Point(NamedTuple):
    """Some consecutive steps. Its figures are NaN if none of theirs was finite."""

    first: int
    last: int
    mean: float
    low: float
    high: float


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # NaN where the figure was not finite

    @property
    def finite(self) -> np.ndarray:
        return self.values[~np.isnan(self.values)]

    def thin(self) -> list[Point]:
        """Merge steps into few points, each with its extremes so that a spike still shows."""
        count = len(self.steps)
        starts = np.arange(0, count, math.ceil(count / _MOST_POINTS))
        with np.errstate(invalid="ignore"):
            sums = np.add.reduceat(np.nan_to_num(self.values), starts)
            means = sums / np.add.reduceat(~np.isnan(self.values), starts, dtype=float)
        columns = (
            self.steps[starts],
            self.steps[np.append(starts[1:], count) - 1],
            means,
            np.fmin.reduceat(self.values, starts),
            np.fmax.reduceat(self.values, starts),
        )
        return [Point(*row) for row in zip(*(c.tolist() for c in columns), strict=True)]


class CurveReader:
    """Reads metrics.jsonl as curves, parsing only what was added since the last report."""

    def __init__(self) -> None:
        self._known: tuple[int, bytes, dict[str, Curve]] = (0, b"", {})  # size, digest, curves

    def __call__(self, path: Path) -> dict[str, Curve]:
        with suppress(FileNotFoundError), path.open("rb") as file:
            return self._read(file)
        return {}

    def _read(self, file: BinaryIO) -> dict[str, Curve]:
        (size, digest, curves), hasher = self._known, xxh3_128()
        for start in range(0, size, _BYTES_AT_ONCE):
            hasher.update(file.read(min(_BYTES_AT_ONCE, size - start)))
        if hasher.digest() != digest:  # another run's log, or one that a resume cut short
            size, curves, hasher = file.seek(0), {}, xxh3_128()
        pieces = defaultdict(list, {name: [curve] for name, curve in curves.items()})
        whole = takewhile(lambda line: line.endswith(b"\n"), file)  # the last may be half written
        while lines := list(islice(whole, _LINES_AT_ONCE)):
            hasher.update(text := b"".join(lines))
            size += len(text)
            for name, piece in _parse_curves(lines):
                pieces[name].append(piece)
        curves = {name: _concat_curves(own) for name, own in pieces.items()}
        self._known = (size, hasher.digest(), curves)
        return curves


read_curves = CurveReader()


def _parse_curves(lines: list[bytes]) -> Iterator[tuple[str, Curve]]:
    """Parse lines into curves. Figures from before training join their `eval/` ones at step 0."""
    for names, rows in _group_by_names(lines).items():
        columns = dict(zip(names, zip(*rows, strict=True), strict=True))
        steps = np.array(columns.pop("step"))
        for name, column in columns.items():
            if (values := _numbers(column)) is None:
                continue
            if name.startswith(_INITIAL):
                yield name.replace(_INITIAL, HELD_OUT, 1), Curve(0 * steps, values)
            else:
                yield name, Curve(steps, values)


def _group_by_names(lines: Iterable[bytes]) -> dict[tuple[str, ...], list[Iterable[Any]]]:
    """Group the lines that have the same names, to turn them into columns together."""
    tables: defaultdict[tuple[str, ...], list[Iterable[Any]]] = defaultdict(list)
    for line in lines:
        try:
            record = from_json(line)  # several times as fast as `json`
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            tables[tuple(record)].append(record.values())
    return tables


def _numbers(column: tuple[Any, ...]) -> np.ndarray | None:
    if not set(map(type, column)) <= {float, int, bool, type(None)}:
        return None
    values = np.array(column, dtype=float)
    return np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)


def _concat_curves(pieces: list[Curve]) -> Curve:
    steps, values = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(steps, kind="stable")
    return Curve(steps[order], values[order])


@dataclass(frozen=True)
class LoggedRun:
    index: int  # which gives it its colour
    name: str
    folder: Path
    settings: dict[str, Any]  # by dotted key
    curves: dict[str, Curve]
    decoding: str | None  # of its evaluations, in words
    fast_paths: dict[str, bool]

    @property
    def explanation(self) -> str:
        """How its held-out figures came about."""
        names = [name.removeprefix(HELD_OUT) for name in self.curves if name.startswith(HELD_OUT)]
        return explain_figures(self.decoding, names) if names else ""

    @property
    def step(self) -> int:
        return max((int(curve.steps[-1]) for curve in self.curves.values()), default=0)

    @property
    def evaluated_steps(self) -> list[int]:
        held_out = (curve for name, curve in self.curves.items() if name.startswith(HELD_OUT))
        return sorted({step for curve in held_out for step in curve.steps.tolist()})


def run_folders(runs: Sequence[str | Path]) -> list[Path]:
    """Check the run folders, and list each once, however often and however it is named."""
    if not runs:
        raise UsageError("Name a run folder to report on, such as runs/ppo-1.")
    folders: dict[Path, Path] = {}
    for folder in map(Path, runs):
        _require_run(folder)
        folders.setdefault(folder.resolve(), folder)
    return list(folders.values())


def read_runs(folders: list[Path]) -> list[LoggedRun]:
    named = zip(_names(folders), folders, strict=True)
    return [_read_run(index, name, folder) for index, (name, folder) in enumerate(named)]


def _read_run(index: int, name: str, folder: Path) -> LoggedRun:
    sections, decoding, fast_paths = _read_sections(folder), None, {}
    with suppress(AttributeError, TypeError, ValueError):  # a file has been edited
        fast_paths = json.loads((folder / MARKER).read_bytes()).get("fast_paths", {})
        decoding = decoding_of_run(sections)
    settings, curves = dict(flatten(without_secrets(sections))), read_curves(folder / METRICS_LOG)
    return LoggedRun(index, name, folder, settings, curves, decoding, fast_paths)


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
    """Name each folder by the shortest end of its path that no other has."""
    paths = [Path(os.path.normpath(folder.absolute())).parts for folder in folders]
    names = []
    for own in paths:
        ends = (own[-count:] for count in range(1, len(own) + 1))
        unique = (end for end in ends if sum(path[-len(end) :] == end for path in paths) == 1)
        names.append(Path(*next(unique, own)).as_posix())
    return names


def _read_sections(folder: Path) -> dict[str, Any]:
    """Read config.yaml as written, since the schema needs torch and today's keys."""
    try:
        sections = yaml.safe_load((folder / CONFIG).read_bytes())
    except (FileNotFoundError, yaml.YAMLError):
        return {}
    return sections if isinstance(sections, dict) else {}
