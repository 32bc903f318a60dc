"""What an evaluation returns, and which evaluation is the best so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.types import Metrics, Sequences
from onetrunk.scoring.evaluation.config import EvaluationConfig
from onetrunk.scoring.evaluation.decoding import explain_figures
from onetrunk.scoring.metrics.measurement import Measurement
from onetrunk.scoring.rewards.config import FunctionConfig, entry_names

Sample = dict[str, Any]

_LOWER_IS_BETTER = (
    *("loss", "q_loss", "value_loss", "cql_loss", "policy_loss", "kl_loss"),
    *("truncated", "teacher_kl"),
)


def is_cost(figure: str) -> bool:
    """Tell whether lower is better for one of onetrunk's own figures."""
    return figure in _LOWER_IS_BETTER


@dataclass(frozen=True)
class Evaluation:
    measurements: dict[str, Measurement]
    samples: list[Sample]
    rows: int
    decoding: str | None = None  # in words. None: nothing was generated.
    responses: Sequences | None = field(default=None, repr=False)  # the samples, as tokens

    @classmethod
    def logged_in(cls, line: Mapping[str, Any], prefix: str = "eval/") -> Self:
        """Rebuild an evaluation's figures from a line of metrics.jsonl."""
        figures = {
            name.removeprefix(prefix): Measurement(math.nan if value is None else value)
            for name, value in line.items()
            if name.startswith(prefix) and not name.startswith(f"{prefix}initial/")
        }
        return cls(figures, [], 0)

    def with_figures(self, more: Mapping[str, Measurement]) -> Self:
        return replace(self, measurements={**self.measurements, **more})

    @property
    def samples_per_row(self) -> int:
        return len(self.samples) // self.rows

    @property
    def explanation(self) -> str:
        return explain_figures(self.decoding, self.measurements)

    @property
    def metrics(self) -> Metrics:
        return {f"eval/{n}": m.value for n, m in self.measurements.items() if not m.is_empty}


class Best:
    def __init__(self, config: EvaluationConfig, figures: list[str]) -> None:
        """Choose the figure to track among the method's `figures`, by default the first."""
        names = entry_names("evaluation.metrics", config.metrics)
        metrics = dict(zip(names, config.metrics, strict=True))
        self.name = (config.best or figures[0]).removeprefix("eval/")
        entry = metrics.get(self.name.partition("/")[0])
        is_scored = "reward" in figures or bool(metrics)
        passes = [f"pass@{k}" for k in config.pass_ks if is_scored]
        # The names of their parts are known only once there is an evaluation.
        has_parts = isinstance(entry, FunctionConfig) or self.name.partition("/")[0] in passes
        if self.name not in figures and not has_parts:
            raise _unknown(self.name, [*figures, *passes])
        is_lower = is_cost(self.name) or getattr(entry, "lower_is_better", False)
        self._sign = {"highest": 1, "lowest": -1, "auto": -1 if is_lower else 1}[config.best_is]
        self._takes_first_part = config.best is None or self.name in passes
        self.figures, self.is_highest = figures, self._sign > 0
        self.value: float | None = None
        self.step: int | None = None
        self._metrics: Metrics = {}

    @property
    def record(self) -> dict[str, Any]:
        return {"step": self.step, "by": self.name, **self._metrics}

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "by": self.name, "value": self.value, "metrics": self._metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.value, self._metrics = state["step"], state["value"], state["metrics"]
        if self._takes_first_part and state["by"].startswith(f"{self.name}/"):
            self.name = state["by"]

    def figure(self, evaluation: Evaluation) -> float:
        found = evaluation.measurements
        parts = [name for name in found if name.startswith(f"{self.name}/")]
        if self.name not in found and self._takes_first_part and parts:  # such as of a dict
            self.name = parts[0]
        if self.name not in found:
            if not evaluation.rows:  # it is from the log, which leaves out what scored no row
                return math.nan
            raise _unknown(self.name, list(found))
        return found[self.name].value

    def consider(self, evaluation: Evaluation, step: int) -> None:
        value = self.figure(evaluation)
        is_better = self.value is None or self._sign * value > self._sign * self.value
        if is_better and math.isfinite(value):
            self.step, self.value, self._metrics = step, value, evaluation.metrics


def _unknown(name: str, known: list[str]) -> UsageError:
    return UsageError(f"evaluation.best: evaluation gives no {name!r}. {suggest(name, known)}")
