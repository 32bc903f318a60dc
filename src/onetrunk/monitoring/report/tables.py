"""The parts of the page that are figures and not curves."""

import json
import math
from pathlib import PurePath
from typing import Any, NamedTuple

from onetrunk.monitoring.report.charts import MEASURED, PHASE, PLANNED
from onetrunk.monitoring.report.reading import HELD_OUT, LoggedRun

_PHASES = ("sampling", "rewards", "reference", "update", "sync", "evaluation")
_HEADLINES = {
    "reward": "Reward",
    "teacher_kl": "KL to the teacher",
    "accuracy": "Accuracy",
    "kl": "KL",
    "response_tokens": "Length",
    "loss": "Loss",
}
_MOST_HEADLINES = 3
_ROUNDING = 1e-5  # a model's KL from itself comes out this far from 0


class Shift(NamedTuple):
    """A figure's first value, if it has more than one, and its last. Either may be NaN."""

    first: float | None
    last: float
    span: str


class Summary(NamedTuple):
    run: LoggedRun
    method: str
    model: str
    planned_steps: int | None
    headlines: dict[str, Shift]
    phases: dict[str, float]  # seconds over the whole run
    measured: float | None  # bytes
    planned: float | None

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


class Setting(NamedTuple):
    key: str
    values: list[str | None]  # for each run

    @property
    def differs(self) -> bool:
        return len(set(self.values)) > 1


def summary(run: LoggedRun) -> Summary:
    model, steps = run.settings.get("model.name"), run.settings.get("run.steps")
    if isinstance(model, str) and PurePath(model).is_absolute():
        model = "/".join(PurePath(model).parts[1:][-2:])
    return Summary(
        run,
        str(run.settings.get("method.name", "")),
        model if isinstance(model, str) else "",
        steps if isinstance(steps, int) and not run.settings.get("run.epochs") else None,
        _headlines(run),
        _phases(run),
        _highest(run, MEASURED),
        _highest(run, PLANNED),
    )


def evaluations(runs: list[LoggedRun]) -> dict[str, list[Shift | None]]:
    names = dict.fromkeys(name for run in runs for name in run.curves if name.startswith(HELD_OUT))
    return {name.removeprefix(HELD_OUT): [_shift(run, name) for run in runs] for name in names}


def settings(runs: list[LoggedRun]) -> list[Setting]:
    """List the settings that some run has set, by section, without `run.dir`."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "run.dir")
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    ordered = sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))
    found = (
        Setting(key, [_format_setting(run.settings.get(key)) for run in runs]) for key in ordered
    )
    return [setting for setting in found if any(value is not None for value in setting.values)]


def _format_setting(value: Any) -> str | None:
    if value is None or value == []:
        return None
    is_plain = isinstance(value, str) and value.isprintable() and value and value == value.strip()
    return value if is_plain else json.dumps(value, ensure_ascii=False, default=str)


def _shift(run: LoggedRun, name: str) -> Shift | None:
    if name not in run.curves:
        return None
    steps, values = run.curves[name]
    if len(steps) == 1:
        return Shift(None, float(values[0]), f"step {steps[0]:,}")
    first, last = float(values[0]), float(values[-1])
    if name.removeprefix(HELD_OUT) == "kl" and abs(first) < _ROUNDING:
        first = 0
    return Shift(first, last, f"step {steps[0]:,} to {steps[-1]:,}")


def _headlines(run: LoggedRun) -> dict[str, Shift]:
    """Choose a run's main figures, preferring held-out ones once there are two to compare."""
    found = {}
    for name, title in _HEADLINES.items():
        held_out, trained = _shift(run, HELD_OUT + name), _shift(run, name)
        if held_out and (held_out.first is not None or not trained):
            found[title] = held_out._replace(span=f"held out, {held_out.span}")
        elif trained:
            found[title] = trained._replace(span=f"training, {trained.span}")
    return dict(list(found.items())[:_MOST_HEADLINES])


def _phases(run: LoggedRun) -> dict[str, float]:
    totals = {
        name.removeprefix(PHASE): float(curve.finite.sum())
        for name, curve in run.curves.items()
        if name.startswith(PHASE)
    }
    phases = {name: totals[name] for name in (*_PHASES, *totals) if totals.get(name, 0) > 0}
    in_steps = float(run.curves["seconds"].finite.sum()) if "seconds" in run.curves else 0
    named = math.fsum(seconds for name, seconds in phases.items() if name != "evaluation")
    if in_steps > named:
        phases["other" if named else "steps"] = in_steps - named
    return phases


def _highest(run: LoggedRun, name: str) -> float | None:
    if name not in run.curves:
        return None
    values = run.curves[name].finite
    return (float(values.max()) or None) if len(values) else None
