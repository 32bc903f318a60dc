"""Evaluations of several models on the same rows, with their uncertainty."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onetrunk.sampling.config import GenerationConfig
from onetrunk.scoring.evaluation.intervals import difference_interval, interval
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.metrics.measurement import Measurement

_TIE = 1e-5  # the same text can score this differently in another batch


def win_rate(scores: Any, rivals: Any) -> Measurement:
    """A tie counts a half."""
    ties = np.isclose(scores, rivals, rtol=_TIE, atol=_TIE)
    return Measurement.mean(np.where(ties, 0.5, np.greater(scores, rivals)).tolist())


@dataclass(frozen=True)
class Comparison:
    labels: list[str]
    evaluations: list[Evaluation]
    generation: GenerationConfig | None

    def report(self) -> dict[str, Any]:
        """What `onetrunk eval --json` prints."""
        first = self.evaluations[0]
        models = [
            {
                "model": label,
                "rows": evaluation.rows,
                "metrics": {name: _figure(m) for name, m in evaluation.measurements.items()},
                "against_first": {} if evaluation is first else _against(evaluation, first),
            }
            for label, evaluation in zip(self.labels, self.evaluations, strict=True)
        ]
        return {"generation": self.generation and self.generation.model_dump(), "models": models}

    def write_samples(self, path: Path) -> None:
        with path.open("w", encoding="utf-8") as file:
            for label, evaluation in zip(self.labels, self.evaluations, strict=True):
                for sample in evaluation.samples:
                    file.write(json.dumps({"model": label, **sample}, ensure_ascii=False) + "\n")


def _figure(measurement: Measurement) -> dict[str, Any]:
    return {"value": measurement.value, "interval": interval(measurement)}


def _against(evaluation: Evaluation, first: Evaluation) -> dict[str, Any]:
    own, theirs = evaluation.measurements, first.measurements
    figures = {
        name: {
            "value": own[name].value - theirs[name].value,
            "interval": difference_interval(own[name], theirs[name]),
        }
        for name in own
        if name in theirs and name != "win_rate"
    }
    if "reward" in own:
        figures["win_rate"] = _figure(
            win_rate(own["reward"].per_sample, theirs["reward"].per_sample)
        )
    return figures
