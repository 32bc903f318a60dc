"""95% confidence intervals, by resampling rows."""

import numpy as np

from onetrunk.core.ops.randomness import Stream
from onetrunk.scoring.metrics.measurement import Measurement

Interval = tuple[float, float]

_RESAMPLES = 2000


def interval(measurement: Measurement) -> Interval | None:
    return _middle(_resampled(measurement))


def difference_interval(measurement: Measurement, baseline: Measurement) -> Interval | None:
    """Paired: both are resampled over the same rows, so what the rows have in common cancels."""
    values, others = _resampled(measurement), _resampled(baseline)
    if values is None or others is None:
        return None
    has_same_rows = measurement.rows == baseline.rows
    return _middle(values - others) if has_same_rows else None


def _resampled(measurement: Measurement) -> np.ndarray | None:
    statistics, combine = measurement.statistics, measurement.combine
    if statistics is None or combine is None or len(statistics) < 2:
        return None
    generator, rows = np.random.default_rng(Stream.BOOTSTRAP), len(statistics)
    draws = (generator.integers(rows, size=rows) for _ in range(_RESAMPLES))
    return np.array([combine(np.bincount(drawn, minlength=rows) @ statistics) for drawn in draws])


def _middle(values: np.ndarray | None) -> Interval | None:
    if values is None:
        return None
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
