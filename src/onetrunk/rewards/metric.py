"""A metric, applied to samples."""

from collections.abc import Sequence

import torch

from onetrunk.metrics.catalogue import build_metric
from onetrunk.metrics.config import MetricConfig
from onetrunk.metrics.measurement import Measurement, Texts
from onetrunk.rewards.references import require_references
from onetrunk.rewards.samples import Samples
from onetrunk.rows.table import Rows, references_of


class MetricReward:
    def __init__(
        self, key: str, config: MetricConfig, datasets: Sequence[Rows], device: torch.device
    ) -> None:
        self._config = config
        for rows in datasets if config.needs_references else ():
            require_references(key, rows, config.column)
        self._metric = build_metric(key, config, device)

    def measure(self, samples: Samples) -> Measurement:
        config = self._config
        references = [
            [text for text in references_of(row, config.column) if text.strip()]
            for row in (samples.rows if config.needs_references else ())
        ]
        lengths = [len(ids) / samples.max_new_tokens for ids in samples.completion_ids]
        return self._metric(Texts(samples.completions, references, lengths))

    def __call__(self, samples: Samples) -> list[float]:
        scores = self.measure(samples).per_sample
        assert scores is not None
        return [-score for score in scores] if self._config.lower_is_better else scores
