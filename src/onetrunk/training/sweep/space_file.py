"""Reading a space from a file of onetrunk's, or from a sweep file of trlX's."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onetrunk.config.importers.conversion import Keys
from onetrunk.config.importers.trlx.sweep import complete_key, convert_metric, is_trlx_key
from onetrunk.config.save import LOGIN_OPTIONS
from onetrunk.config.yaml_loader import read_sections
from onetrunk.core.errors import UsageError, suggest
from onetrunk.monitoring.redact import hide_secrets
from onetrunk.training.sweep.space import Choice, Distribution, Normal, Search, Space, Uniform

_SETTINGS = ("parameters", "search", "trials", "seed", "metric", "best_is")
_SEARCHES: dict[str, Search] = {"grid": "grid", "random": "random", "optuna": "optuna"}
_DIRECTIONS = {"auto": None, "highest": True, "lowest": False}
_LISTS, _RANGES = ("choice", "grid"), ("uniform", "loguniform", "normal")

_TRLX_SEARCHES: dict[str, Search] = {
    "random": "random",
    "optuna": "optuna",
    "bayesopt": "optuna",
    "bohb": "optuna",
}
# What the numbers of each strategy mean. A logarithm's base changes no draw, and may be left out.
_TRLX_RANGES = {
    "uniform": ("uniform", "low, high"),
    "quniform": ("uniform", "low, high, step"),
    "loguniform": ("loguniform", "low, high, base"),
    "qloguniform": ("loguniform", "low, high, step, base"),
    "randn": ("normal", "mean, deviation"),
    "qrandn": ("normal", "mean, deviation, step"),
    "randint": ("uniform", "low, high"),
    "qrandint": ("uniform", "low, high, step"),
    "lograndint": ("loguniform", "low, high, base"),
    "qlograndint": ("loguniform", "low, high, step, base"),
}


def read_space(path: Path) -> Space:
    raw = read_sections(path, "`parameters`, with the keys to vary and their values")
    try:
        space = (_read_trlx if "tune_config" in raw else _read_own)(str(path), raw)
        _check(space)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return space


def _read_own(file: str, raw: dict[str, Any]) -> Space:
    keys = Keys(raw)
    for name in (name for name in raw if name not in _SETTINGS):
        hint = "Put it under `parameters`" if "." in str(name) else suggest(str(name), _SETTINGS)
        keys.refuse(name, f"unknown key. {hint}")
    keys.require("parameters")
    search = keys.choice("search", _SEARCHES, "random" if "trials" in keys else "grid")
    if search == "grid":
        for name in (name for name in ("trials", "seed") if name in keys):
            keys.refuse(name, "a grid tries every combination once. Set `search: random` to draw")
    else:
        keys.require("trials")
    listed = keys.section("parameters")
    return Space(
        file,
        {str(key): _read_distribution(key, listed.value(key), search) for key in listed},
        search,
        keys.count("trials", 1),
        keys.count("seed", 0, least=0),
        keys.text("metric", None),
        keys.choice("best_is", _DIRECTIONS, "auto"),
    )


def _read_distribution(key: str, entry: Any, search: Search) -> Distribution:
    if isinstance(entry, list):
        return _make_choice(key, entry, is_grid=search == "grid")
    names = [name for name in entry if name != "step"] if isinstance(entry, Mapping) else []
    if len(names) != 1 or names[0] not in (*_LISTS, *_RANGES):
        raise UsageError(
            f"{key}: should be a list of values, or one of {', '.join((*_RANGES, *_LISTS))}, as in "
            "`optimizer.lr: {loguniform: [1e-6, 1e-4]}`. Write the whole key with dots."
        )
    (kind,) = names
    if search == "grid" and kind != "grid":
        raise UsageError(f"{key}: {kind} is drawn from, so set `search: random` and `trials`.")
    if kind in _RANGES:
        return _make_range(key, kind, entry[kind], entry.get("step"))
    if "step" in entry:
        raise UsageError(f"{key}: a list of values has no step.")
    return _make_choice(key, entry[kind], is_grid=kind == "grid")


def _read_trlx(file: str, raw: dict[str, Any]) -> Space:
    keys = Keys(raw)
    tune = keys.section("tune_config")
    search = tune.choice("search_alg", _TRLX_SEARCHES, "random")
    if search == "optuna" and tune.peek("search_alg") != "optuna":
        tune.note("search_alg", f"{tune.peek('search_alg')} became Optuna's TPE sampler")
    if (scheduler := tune.text("scheduler", "fifo")) != "fifo":
        tune.note("scheduler", f"{scheduler} is left out, so every trial runs to its end")
    if tune.count("max_concurrent_trials", 1, least=0) != 1:
        tune.note("max_concurrent_trials", "trials run one at a time")
    if "time_budget_s" in tune:
        tune.refuse("time_budget_s", "a sweep ends after num_samples, so remove this limit")
    metric = tune.text("metric", None)
    is_highest = tune.choice("mode", {"max": True, "min": False}, "") if "mode" in tune else None
    draws = tune.count("num_samples", 1)
    parameters: dict[str, Distribution] = {}
    for name in (name for name in raw if name != "tune_config"):
        if (key := complete_key(str(name))) in parameters:
            keys.refuse(name, f"it stands for {key}, which the file has already")
        parameters[key] = _read_strategy(name, keys.section(name))
    return Space(
        file,
        parameters,
        search,
        draws,
        metric=metric and convert_metric(metric),
        is_highest=is_highest,
        trlx_keys=frozenset(filter(is_trlx_key, parameters)),
        notes=keys.conversion({}).notes,
    )


def _read_strategy(key: str, entry: Keys) -> Distribution:
    entry.require("strategy", "values")
    known = {name: name for name in (*_TRLX_RANGES, *_LISTS)} | {"grid_search": "grid"}
    strategy, values = entry.choice("strategy", known, ""), entry.value("values")
    if strategy in _LISTS:
        return _make_choice(key, values, is_grid=strategy == "grid")
    kind, meaning = _TRLX_RANGES[strategy]
    names = meaning.split(", ")
    counts = (len(names), len(names) - ("base" in names))
    if not _are_numbers(values) or len(values) not in counts:
        entry.refuse("values", f"{strategy} takes the numbers [{meaning}]")
    first, second = values[:2]
    step = values[2] if "step" in names else None
    if strategy.endswith("int") and step in (None, 1):  # as in Ray Tune, this end is left out
        second, step = second - 1, 1
    return _make_range(key, kind, [first, second], step)


def _make_choice(key: str, values: Any, is_grid: bool) -> Choice:
    if not isinstance(values, list) or not values:
        raise UsageError(f"{key}: should have a list with at least one value.")
    name = key.rpartition(".")[2]
    for value in values:
        if name in LOGIN_OPTIONS or hide_secrets({name: value}) != {name: value}:
            raise UsageError(f"{key}: this looks like a secret, and a sweep's values are stored.")
    try:
        json.dumps(values, allow_nan=False)
    except (TypeError, ValueError):
        raise UsageError(f"{key}: values are finite numbers, text, lists or sections.") from None
    return Choice(values, is_grid)


def _make_range(key: str, kind: str, numbers: Any, step: Any) -> Uniform | Normal:
    if not _are_numbers(numbers) or len(numbers) != 2:
        raise UsageError(f"{key}: {kind} takes two numbers without quotes, as in [1e-6, 1e-4].")
    if step is not None and not (_are_numbers([step]) and step > 0):
        raise UsageError(f"{key}: the step should be a number above 0, without quotes.")
    first, second = numbers
    if kind == "normal":
        if second <= 0:
            raise UsageError(f"{key}: the deviation, which follows the mean, should be above 0.")
        return Normal(first, second, step)
    if first > second:
        raise UsageError(f"{key}: the range is empty. Its lower end comes first.")
    if kind == "loguniform" and first <= 0:
        raise UsageError(f"{key}: a logarithmic range has to start above 0.")
    made = Uniform(first, second, step, is_log=kind == "loguniform")
    if step and not made.multiples:
        raise UsageError(f"{key}: the range has no multiple of the step, {step}.")
    return made


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(
        type(value) in (int, float) and math.isfinite(value) for value in values
    )


def _check(space: Space) -> None:
    if not space.parameters:
        raise UsageError("it has no key to vary.")
    if "run.dir" in space.parameters or "train.checkpoint_dir" in space.parameters:
        raise UsageError("each trial gets its own folder, inside the one that --dir names.")
    for key, grid in space.grids.items():
        if space.search == "optuna" and len(grid.values) > 1:
            raise UsageError(f"{key}: Optuna chooses every value, so make this grid a choice.")
