"""metrics.jsonl as a curve for each figure, and a curve as few enough points to draw."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from pydantic_core import from_json
from xxhash import xxh3_128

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


class CurveReader:
    """A training reports again and again, so what the last log began with is not parsed anew."""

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
            for name, piece in _pieces(lines):
                pieces[name].append(piece)
        curves = {name: _joined(own) for name, own in pieces.items()}
        self._known = (size, hasher.digest(), curves)
        return curves


read_curves = CurveReader()


def _pieces(lines: list[bytes]) -> Iterator[tuple[str, Curve]]:
    """Figures from before training join their `eval/` curves, at step 0."""
    for names, rows in _by_names(lines).items():
        columns = dict(zip(names, zip(*rows, strict=True), strict=True))
        steps = np.array(columns.pop("step"))
        for name, column in columns.items():
            if (values := _numbers(column)) is None:
                continue
            if name.startswith(_INITIAL):
                yield name.replace(_INITIAL, HELD_OUT, 1), Curve(0 * steps, values)
            else:
                yield name, Curve(steps, values)


def _by_names(lines: Iterable[bytes]) -> dict[tuple[str, ...], list[Iterable[Any]]]:
    """Nearly all lines have the same names, and are then turned into columns together."""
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


def _joined(pieces: list[Curve]) -> Curve:
    steps, values = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(steps, kind="stable")
    return Curve(steps[order], values[order])
