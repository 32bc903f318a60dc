"""The page's charts: which there are, and their curves as SVG paths.

A drawing is stretched to its box, so its labels are plain HTML.
"""

import math
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from onetrunk.monitoring.report.numbers import Axis, figure, linear_axis, log_axis, step_axis
from onetrunk.monitoring.report.reading import HELD_OUT, Curve, LoggedRun, Point

Kind = Literal["training", "held-out", "measured", "planned"]
Scale = Literal["linear", "from zero", "log if wide"]
Place = tuple[int, int]
Hint = tuple[int, int, str, str, str]  # a place, its steps, its value and a remark

_SIDE = 1000  # of the drawing's square
_MOST_DOTS = 40
_WIDE_RATIO = 500  # between the ends of a figure that is better seen on a log scale

MEASURED, PLANNED = "peak_memory_bytes", "planned_memory_bytes"
PHASE = "seconds/"
_ENDED = "ended/"

# A figure's section, title and unit, in the order of the page. Others go by their logged names.
_KNOWN = {
    "reward": ("reward", "Reward", "mean weighted score"),
    "kl": ("reward", "KL from the reference", "nats a sequence"),
    "teacher_kl": ("reward", "KL to the teacher", ""),
    "unscored": ("reward", "Without a score", ""),
    "entropy": ("responses", "Entropy", "nats a token"),
    "response_tokens": ("responses", "Length", "tokens a response"),
    "truncated": ("responses", "Cut off", "share of responses"),
    "turns": ("episodes", "Turns", "replies an episode"),
    "tool_calls": ("episodes", "Tool calls", "calls an episode"),
    "tool_errors": ("episodes", "Tool errors", "errors an episode"),
    "sampler_weight": ("sampler", "Importance weight", "mean"),
    "sampler_weight_max": ("sampler", "Largest importance weight", ""),
    "sampler_weight_truncated": ("sampler", "Truncated weights", "share"),
    "loss": ("losses", "Loss", ""),
    "policy_loss": ("losses", "Policy loss", ""),
    "value_loss": ("losses", "Value loss", ""),
    "accuracy": ("losses", "Accuracy", "share of pairs"),
    "margin": ("losses", "Margin", "chosen less rejected"),
    "seconds": ("cost", "Time a step", "seconds, without evaluation"),
    "tokens_per_second": ("cost", "Speed", "tokens a second"),
}
_MAY_EXPLODE = ("loss", "grad_norm", "perplexity", "sampler_weight_max")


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


def chart_by_step(name: str, title: str, note: str, series: list[Series], scale: Scale) -> Chart:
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


def chart_against(
    name: str, title: str, note: str, across: str, series: list[Series]
) -> Chart | None:
    """Chart one figure over another, with a point for the means of some steps."""
    paired = [(own, points) for own in series if (points := _pair_points(own))]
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


def _pair_points(series: Series) -> list[tuple[Point, Point]]:
    curve, across = series.curve, series.across
    assert across is not None
    steps, own, other = np.intersect1d(curve.steps, across.steps, return_indices=True)
    xs, ys = across.values[other], curve.values[own]
    if not (kept := ~np.isnan(xs + ys)).any():
        return []
    thinned = (Curve(steps[kept], values[kept]).thin() for values in (xs, ys))
    return list(zip(*thinned, strict=True))


def _trace(series: Series, x: Axis, y: Axis) -> Trace:
    points = series.curve.thin()
    has_dots = len(points) <= _MOST_DOTS and series.kind != "planned"
    line = band = dots = ""
    hints: list[Hint] = []
    for is_gap, group in groupby(points, lambda point: math.isnan(point.mean)):
        if is_gap:
            continue
        stretch = list(group)
        middles = [((point.first + point.last) / 2, point) for point in stretch]
        means = [_place(x, y, step, point.mean) for step, point in middles]
        line += _line(means)
        if has_dots or len(stretch) == 1:
            dots += _dots(means)
        if any(point.low < point.high for point in stretch):
            highs = [_place(x, y, step, point.high) for step, point in middles]
            lows = [_place(x, y, step, point.low) for step, point in reversed(middles)]
            band += _line(highs + lows) + "z"
        for place, point in zip(means, stretch, strict=True):
            spread = f"{figure(point.low)} to {figure(point.high)}" * (point.low < point.high)
            hints.append((*place, _steps(point), figure(point.mean), spread))
    return Trace(series.run, series.kind, line, band, dots, hints)


def _place(x: Axis, y: Axis, across: float, up: float) -> Place:
    return round(_SIDE * x.share(across)), round(_SIDE * (1 - y.share(up)))


def _line(places: list[Place]) -> str:
    return "M" + " ".join(f"{x},{y}" for x, y in places)


def _dots(places: list[Place]) -> str:
    """Draw lines of no length with round ends, which stay round when the chart is stretched."""
    return "".join(f"M{x},{y}h0" for x, y in places)


def _steps(point: Point) -> str:
    return f"{point.first:,}" + f"-{point.last:,}" * (point.first < point.last)


def _marks(axis: Axis) -> list[tuple[float, str]]:
    return [(round(100 * axis.share(value), 2), label) for value, label in axis.ticks.items()]


def charts_by_section(runs: list[LoggedRun]) -> dict[str, list[Chart]]:
    trained = {name for run in runs for name in run.curves}
    logged = dict.fromkeys(name.removeprefix(HELD_OUT) for run in runs for name in run.curves)
    sections: dict[str, list[Chart]] = {}
    for name in dict.fromkeys([*(name for name in _KNOWN if name in logged), *logged]):
        if name in trained and (name in (MEASURED, PLANNED) or name.startswith(PHASE)):
            continue
        section, title, note = _KNOWN.get(name) or _choose_section(name, name in trained)
        series = _series(runs, {"training": name, "held-out": HELD_OUT + name})
        scale: Scale = "log if wide" if name.endswith(_MAY_EXPLODE) else "linear"
        sections.setdefault(section, []).append(chart_by_step(name, title, note, series, scale))
    if trade := _reward_against_kl(runs):
        sections["reward"].insert(2, trade)
    if memory := _memory(runs):
        sections.setdefault("cost", []).append(memory)
    return sections


def _choose_section(name: str, is_from_training: bool) -> tuple[str, str, str]:
    if name.startswith("reward/"):
        return "reward", name, "unweighted"
    if name.startswith(_ENDED):
        return "episodes", f"Ended: {name.removeprefix(_ENDED)}", "share of episodes"
    if name.endswith("_loss"):
        return "losses", name, ""
    return "other" if is_from_training else "evaluation", name, ""


def _series(runs: list[LoggedRun], names: dict[Kind, str]) -> list[Series]:
    return [
        Series(run, kind, run.curves[name])
        for kind, name in names.items()
        for run in runs
        if name in run.curves
    ]


def _reward_against_kl(runs: list[LoggedRun]) -> Chart | None:
    series = [
        own._replace(across=kl)
        for own in _series(runs, {"training": "reward", "held-out": f"{HELD_OUT}reward"})
        if (kl := own.run.curves.get("kl" if own.kind == "training" else f"{HELD_OUT}kl"))
    ]
    return chart_against("reward against kl", "Reward against KL", "", "KL", series)


def _memory(runs: list[LoggedRun]) -> Chart | None:
    series = [
        own._replace(curve=Curve(own.curve.steps, own.curve.values / 2**30))
        for own in _series(runs, {"measured": MEASURED, "planned": PLANNED})
    ]
    return chart_by_step("memory", "Peak memory", "GiB", series, "from zero") if series else None
