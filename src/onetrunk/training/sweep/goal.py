"""The figure by which trials are ranked, as a trial's log has it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from onetrunk.config.importers.trlx.sweep import TRAINING
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.training.run_folder.folder import RunFolder

Figures = dict[str, float | None]  # None for one that is not finite


class Goal(NamedTuple):
    metric: str
    is_highest: bool

    def find(self, figures: Figures) -> str | None:
        """Return the name that the metric has among a trial's figures."""
        if self.metric.startswith(TRAINING):
            return self.metric if self.metric in figures else None
        held_out = [name for name in figures if not name.startswith(TRAINING)]
        # As in `evaluation.best`, a function that returns a dict stands for its first entry.
        parts = (name for name in held_out if name.startswith(f"{self.metric}/"))
        return match_figure(self.metric, held_out) or next(parts, None)

    def score(self, figures: Figures) -> float | None:
        return figures.get(self.find(figures) or "")

    def gain(self, figures: Figures) -> float | None:
        """Return the score, with the sign that makes higher better."""
        score = self.score(figures)
        return score if score is None or self.is_highest else -score


def match_figure(metric: str, names: Collection[str]) -> str | None:
    """Find the figure of this name, or else the only one whose last part it is."""
    ending = [name for name in names if name.endswith(f"/{metric}")]
    return metric if metric in names else ending[0] if len(ending) == 1 else None


def read_figures(run: Path) -> Figures:
    """Read the figures of a run's last step, and those of its last evaluation."""
    lines = RunFolder(run).metrics.records() or [{}]  # a callback may stop it at the start
    held_out: dict[str, Any] = {}
    for line in lines:
        names = Evaluation.logged_in(line).measurements
        held_out = {name: line[f"eval/{name}"] for name in names} or held_out
    last = {TRAINING + name: v for name, v in lines[-1].items() if not name.startswith("eval/")}
    return {n: v for n, v in (held_out | last).items() if isinstance(v, int | float | None)}
