"""A metric, applied to samples."""

from collections.abc import Sequence

import torch

from onetrunk.core.ops.precision import Numerics, Precision
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.engine import ranks
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import ScorerFootprint
from onetrunk.model.footprint.base import ReaderFootprint
from onetrunk.scoring.metrics.catalogue import build_metric
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.measurement import EncoderMetric, Measurement, Texts
from onetrunk.scoring.rewards.references import require_references
from onetrunk.scoring.rewards.samples import Samples


class MetricReward:
    def __init__(
        self, key: str, config: MetricConfig, datasets: Sequence[Rows], device: torch.device
    ) -> None:
        self._config = config
        self._device = device
        for rows in datasets if config.needs_references else ():
            require_references(key, rows, config.column)
        self._metric = build_metric(key, config, device)

    def scorer_footprints(self, _precision: Precision) -> list[ScorerFootprint]:
        if not isinstance(self._metric, EncoderMetric):
            return []
        footprint = ReaderFootprint("", self._metric.hollow(), None, Numerics(self._device))
        return [ScorerFootprint(footprint, self._metric.context, self._device, can_move=False)]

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
