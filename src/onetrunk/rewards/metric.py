"""A metric, applied to samples."""

from collections.abc import Sequence

import torch

from onetrunk import ranks
from onetrunk.metrics.catalogue import build_metric
from onetrunk.metrics.config import MetricConfig
from onetrunk.metrics.measurement import EncoderMetric, Measurement, Texts
from onetrunk.model.footprint import ReaderFootprint
from onetrunk.ops.precision import Numerics, Precision
from onetrunk.rewards.references import require_references
from onetrunk.rewards.samples import Samples
from onetrunk.rows.table import Rows, references_of
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.job import Rater


class MetricReward:
    def __init__(
        self, key: str, config: MetricConfig, datasets: Sequence[Rows], device: torch.device
    ) -> None:
        self._config = config
        self._device = device
        for rows in datasets if config.needs_references else ():
            require_references(key, rows, config.column)
        self._metric = build_metric(key, config, device)

    def raters(self, _precision: Precision) -> list[Rater]:
        if not isinstance(self._metric, EncoderMetric):
            return []
        footprint = ReaderFootprint("", self._metric.hollow(), None, Numerics(self._device))
        return [Rater(footprint, self._metric.context, self._device, can_move=False)]

    def load(self, _budget: Budget, _precision: Precision) -> None:
        if isinstance(self._metric, EncoderMetric) and ranks.world.is_first:
            self._metric.load()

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
