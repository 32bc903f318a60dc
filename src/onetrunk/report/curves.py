"""metrics.jsonl as a curve for each figure, and a curve as few enough points to draw."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

HELD_OUT = "eval/"

_INITIAL = "eval/initial/"
_LINES_AT_ONCE = 2048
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

    def thinned(self) -> list[Point]:
        """Each point keeps its extremes, so that a spike of one step still shows."""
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


def read_curves(path: Path) -> dict[str, Curve]:
    """Figures from before training join their `eval/` curves, at step 0."""
    pieces: defaultdict[str, list[Curve]] = defaultdict(list)
    with suppress(FileNotFoundError), path.open("rb") as file:
        while lines := list(islice(file, _LINES_AT_ONCE)):
            for names, rows in _by_names(lines).items():
                columns = dict(zip(names, zip(*rows, strict=True), strict=True))
                steps = np.array(columns.pop("step"))
                for name, column in columns.items():
                    if (values := _numbers(column)) is None:
                        continue
                    if name.startswith(_INITIAL):
                        pieces[name.replace(_INITIAL, HELD_OUT, 1)].append(Curve(0 * steps, values))
                    else:
                        pieces[name].append(Curve(steps, values))
    return {name: _joined(own) for name, own in pieces.items()}


def _by_names(lines: Iterable[bytes]) -> dict[tuple[str, ...], list[Iterable[Any]]]:
    """Nearly all lines have the same names, and are then turned into columns together."""
    tables: defaultdict[tuple[str, ...], list[Iterable[Any]]] = defaultdict(list)
    for line in lines:
        try:
            record = from_json(line)  # several times as fast as `json`
        except ValueError:
            continue  # it is still being written
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            tables[tuple(record)].append(record.values())
    return tables


def _numbers(column: tuple[Any, ...]) -> np.ndarray | None:
    if not set(map(type, column)) <= {float, int, bool, type(None)}:
        return None
    values = np.array(column, dtype=float)
    return np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)


def _joined(pieces: list[Curve]) -> Curve:
    steps, values = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(steps, kind="stable")
    return Curve(steps[order], values[order])
