"""Curves as SVG paths. The drawing is stretched to its box, and its labels are plain HTML."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from onetrunk.monitoring.report.curves import Curve, Point
from onetrunk.monitoring.report.numbers import Axis, figure, linear_axis, log_axis, step_axis
from onetrunk.monitoring.report.reading import LoggedRun

Kind = Literal["training", "held-out", "measured", "planned"]
Scale = Literal["linear", "from zero", "log if wide"]
Place = tuple[int, int]
Hint = tuple[int, int, str, str, str]  # a place, its steps, its value and a remark

_SIDE = 1000  # of the drawing's square
_MOST_DOTS = 40
_WIDE_RATIO = 500  # between the ends of a figure that is better seen on a log scale


class Series(NamedTuple):
    run: LoggedRun
    kind: Kind
    curve: Curve
    across: Curve | None = None  # at the same steps; by default, the steps themselves


class Trace(NamedTuple):
    run: LoggedRun
    kind: Kind
    line: str
    band: str
    dots: str
    hints: list[Hint]


class Chart(NamedTuple):
    name: str
    title: str
    notes: list[str]
    across: str  # the name of the horizontal axis
    x_ticks: list[tuple[float, str]]  # in percent
    y_ticks: list[tuple[float, str]]
    traces: list[Trace]


def by_step(name: str, title: str, note: str, series: list[Series], scale: Scale) -> Chart:
    notes = [note]
    if broken := sum(int(np.isnan(own.curve.values).sum()) for own in series):
        notes.append(f"{broken:,} not finite")
    values = np.concatenate([own.curve.finite for own in series])
    if not len(values):
        return Chart(name, title, notes, "step", [], [], [])
    low, high = float(values.min()), float(values.max())
    is_log = scale == "log if wide" and low > 0 and high / _WIDE_RATIO > low
    low = min(low, 0) if scale == "from zero" else low
    x = step_axis(max(own.run.step for own in series))
    y = log_axis(low, high) if is_log else linear_axis(low, high)
    traces = [_trace(own, x, y) for own in series]
    return Chart(name, title, notes + ["log scale"] * is_log, "step", _marks(x), _marks(y), traces)


def against(name: str, title: str, note: str, across: str, series: list[Series]) -> Chart | None:
    """One figure over another, with a point for the means of some steps."""
    paired = [(own, points) for own in series if (points := _paired(own))]
    if not paired:
        return None
    xs, ys = ([pair[side].mean for _, points in paired for pair in points] for side in (0, 1))
    x, y = linear_axis(min(xs), max(xs)), linear_axis(min(ys), max(ys))
    traces = []
    for own, points in paired:
        hints = [
            (*_place(x, y, a.mean, b.mean), _steps(b), figure(b.mean), f"{across} {figure(a.mean)}")
            for a, b in points
        ]
        places = [hint[:2] for hint in hints]
        traces.append(Trace(own.run, own.kind, _line(places), "", _dots(places), hints))
    return Chart(name, title, [note], across, _marks(x), _marks(y), traces)


def _paired(series: Series) -> list[tuple[Point, Point]]:
    curve, across = series.curve, series.across
    assert across is not None
    steps, own, other = np.intersect1d(curve.steps, across.steps, return_indices=True)
    xs, ys = across.values[other], curve.values[own]
    if not (kept := ~np.isnan(xs + ys)).any():
        return []
    thinned = (Curve(steps[kept], values[kept]).thinned() for values in (xs, ys))
    return list(zip(*thinned, strict=True))


def _trace(series: Series, x: Axis, y: Axis) -> Trace:
    def places(points: list[Point], value: Callable[[Point], float]) -> list[Place]:
        return [_place(x, y, (point.first + point.last) / 2, value(point)) for point in points]

    points = series.curve.thinned()
    has_dots = len(points) <= _MOST_DOTS and series.kind != "planned"
    line = band = dots = ""
    hints: list[Hint] = []
    for is_gap, group in groupby(points, lambda point: math.isnan(point.mean)):
        if is_gap:
            continue
        stretch = list(group)
        means = places(stretch, lambda point: point.mean)
        line += _line(means)
        if has_dots or len(stretch) == 1:
            dots += _dots(means)
        if any(point.low < point.high for point in stretch):
            lows = places(stretch[::-1], lambda point: point.low)
            band += _line(places(stretch, lambda point: point.high) + lows) + "z"
        for place, point in zip(means, stretch, strict=True):
            spread = f"{figure(point.low)} to {figure(point.high)}" * (point.low < point.high)
            hints.append((*place, _steps(point), figure(point.mean), spread))
    return Trace(series.run, series.kind, line, band, dots, hints)


def _place(x: Axis, y: Axis, across: float, up: float) -> Place:
    return round(_SIDE * x.share(across)), round(_SIDE * (1 - y.share(up)))


def _line(places: list[Place]) -> str:
    return "M" + " ".join(f"{x},{y}" for x, y in places)


def _dots(places: list[Place]) -> str:
    """Lines of no length with round ends, which stay round when the drawing is stretched."""
    return "".join(f"M{x},{y}h0" for x, y in places)


def _steps(point: Point) -> str:
    return f"{point.first:,}" + f"-{point.last:,}" * (point.first < point.last)


def _marks(axis: Axis) -> list[tuple[float, str]]:
    return [(round(100 * axis.share(value), 2), label) for value, label in axis.ticks.items()]
