"""From a config to a metric that is ready to use. A run imports only the packages that it needs."""

from functools import partial

import torch

from onetrunk.core.versions import require_extra
from onetrunk.scoring.metrics import simple
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.math_match import MathMatch
from onetrunk.scoring.metrics.measurement import Metric
from onetrunk.scoring.metrics.words import measure_by_words, without_foreign_punctuation


def build_metric(
    key: str, config: MetricConfig, device: torch.device, is_legacy: bool = False
) -> Metric:
    """Build a metric, so that whatever it lacks is found before any training.

    For a run that `is_legacy`, it scores as in the first release.
    """
    metric = _build(key, config, device, is_legacy)
    splits_by_itself = config.metric in ("chrf", "bertscore", "math") or config.tokenize is not None
    return metric if splits_by_itself or is_legacy else partial(measure_by_words, metric)


def _build(key: str, config: MetricConfig, device: torch.device, is_legacy: bool) -> Metric:
    match config.metric:
        case "rouge1" | "rouge2" | "rougeL" | "rougeLsum":
            from onetrunk.scoring.metrics.overlap import Rouge

            return Rouge(key, config.metric, config.stem is not False, is_legacy)
        case "bleu":
            from onetrunk.scoring.metrics.translation import bleu

            return bleu(key, "13a" if config.tokenize is None else config.tokenize)
        case "chrf":
            from onetrunk.scoring.metrics.translation import chrf

            return chrf(config.word_order or 0)
        case "ter":
            from onetrunk.scoring.metrics.translation import ter

            return ter()
        case "meteor":
            from onetrunk.scoring.metrics.overlap import Meteor

            return Meteor(key)
        case "bertscore":
            require_extra(f"{key}: bertscore", "bertscore")
            from onetrunk.scoring.metrics.bertscore import BertScore

            return BertScore(key, config, device, is_legacy)
        case "exact_match":
            return partial(simple.exact_match, str if is_legacy else without_foreign_punctuation)
        case "numeric_match":
            return simple.numeric_match
        case "math":
            require_extra(f"{key}: math", "math")
            return MathMatch(key)
        case "length":
            return simple.length
        case "repetition":
            return partial(simple.repetition, config.n or 3)
        case "distinct1" | "distinct2" | "distinct3" | "distinct4":
            return partial(simple.distinct, int(config.metric[-1]))
    raise AssertionError(f"{config.metric} is not a measure of text")
