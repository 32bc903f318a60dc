"""BLEURT: a regression model's rating of a completion beside its best reference."""

import torch

from onetrunk.core.errors import UsageError
from onetrunk.scoring.metrics.measurement import Measurement, Texts
from onetrunk.scoring.metrics.pairs import PairMetric


class Bleurt(PairMetric):
    title = "BLEURT"

    def __init__(self, key: str, name: str, device: torch.device) -> None:
        super().__init__(key, name, device)
        if (outputs := self._config.num_labels) != 1:
            raise UsageError(
                f"{key}.model: bleurt needs a regression model, which has one output, and "
                f"{name!r} has {outputs}."
            )

    def __call__(self, texts: Texts) -> Measurement:
        rows = [
            [(reference.strip(), completion.strip()) for reference in references]
            for completion, references in zip(texts.completions, texts.references, strict=True)
        ]
        ratings = self._read(pair for pairs in rows for pair in pairs)
        return Measurement.mean([max(ratings[pair][0] for pair in pairs) for pairs in rows])
