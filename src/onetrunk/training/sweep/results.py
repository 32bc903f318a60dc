"""What a sweep leaves to read: the best config, and a report that ranks the trials."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from onetrunk.config.save import LOGIN_OPTIONS, QuotingDumper
from onetrunk.core.files import (
    REPORT,
    checksum,
    checksum_of_text,
    is_run,
    set_aside,
    write_text,
)
from onetrunk.monitoring.redact import without_secrets
from onetrunk.monitoring.report.ranking import Place, Ranking
from onetrunk.monitoring.report.writing import write_report
from onetrunk.training.sweep.folder import Record, Trial
from onetrunk.training.sweep.goal import Goal
from onetrunk.training.sweep.space import format_value

BEST = "best.yaml"

_MOST_DRAWN = 8  # runs whose curves can be told apart


def rank(trials: list[Trial], goal: Goal) -> list[Trial]:
    """List the trials that have a score, the best first. In a tie, the earlier is."""
    gains = {t.name: gain for t in trials if (gain := goal.gain(t.figures)) is not None}
    return sorted((t for t in trials if t.name in gains), key=lambda t: -gains[t.name])


def explain_no_score(trial: Trial, goal: Goal) -> str:
    if trial.status == "finished":
        return f"it ended without a finite {goal.metric}"
    return f"failed: {trial.error}" if trial.status == "failed" else "not finished"


def write_results(folder: Path, record: Record, goal: Goal, best: dict[str, Any]) -> None:
    """Write both files, given the sections of the best trial."""
    best = deepcopy(best)
    for name in LOGIN_OPTIONS:  # sweep folders get shared
        best["model"].get("load_kwargs", {}).pop(name, None)
    _write_best(folder, record, _dump(best))
    ranked = rank(record.trials, goal)
    places = [
        Place(
            trial.name,
            list(map(format_value, trial.values.values())),
            goal.score(trial.figures),
            explain_no_score(trial, goal),
        )
        for trial in (*ranked, *(trial for trial in record.trials if trial not in ranked))
    ]
    name, keys, shown = folder.resolve().name, [*ranked[0].values], _dump(without_secrets(best))
    if runs := [folder / trial.name for trial in ranked if is_run(folder / trial.name)]:
        ranking = Ranking(name, goal.metric, goal.is_highest, keys, places, shown)
        write_report(runs[:_MOST_DRAWN], folder / REPORT, ranking)


def _write_best(folder: Path, record: Record, text: str) -> None:
    path, written = folder / BEST, checksum_of_text(text)
    if path.exists() and written == record.best_checksum:
        return
    if path.exists() and checksum(path) not in (record.best_checksum, written):
        set_aside(folder, [BEST])  # the user has edited it
    write_text(path, text)
    record.best_checksum = written
    record.write(folder)


def _dump(sections: dict[str, Any]) -> str:
    return yaml.dump(sections, Dumper=QuotingDumper, sort_keys=False, allow_unicode=True)
