"""From a config to a metric that is ready to use. A run imports only the packages that it needs."""

from functools import partial

import torch

from onetrunk.core.versions import require_extra
from onetrunk.scoring.metrics import simple
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.math_match import MathMatch
from onetrunk.scoring.metrics.measurement import Corpus, Metric
from onetrunk.scoring.metrics.words import measure_by_words, without_foreign_punctuation

_SPLIT_BY_THEMSELVES = ("chrf", "cider", "parent", "bertscore", "bleurt", "summac", "math")


def build_metric(
    key: str,
    config: MetricConfig,
    device: torch.device,
    is_legacy: bool = False,
    corpus: Corpus = list,
) -> Metric:
    """Build a metric, so that whatever it lacks is found before any training.

    For a run that `is_legacy`, it scores as in the first release. CIDEr takes its document
    frequencies from `corpus`.
    """
    metric = _build(key, config, device, is_legacy, corpus)
    splits_by_itself = config.metric in _SPLIT_BY_THEMSELVES or config.tokenize is not None
    return metric if splits_by_itself or is_legacy else partial(measure_by_words, metric)


def _build(
    key: str, config: MetricConfig, device: torch.device, is_legacy: bool, corpus: Corpus
) -> Metric:
    match config.metric:
        case "rouge1" | "rouge2" | "rougeL" | "rougeLsum":
            from onetrunk.scoring.metrics.overlap import Rouge

            return Rouge(key, config.metric, config.stem is not False, is_legacy)
        case "bleu":
            from onetrunk.scoring.metrics.translation import bleu

            tokenize = "13a" if config.tokenize is None else config.tokenize
            return bleu(key, tokenize, bool(config.lowercase))
        case "chrf":
            from onetrunk.scoring.metrics.translation import chrf

            return chrf(config.word_order or 0)
        case "ter":
            from onetrunk.scoring.metrics.translation import ter

            return ter()
        case "meteor":
            from onetrunk.scoring.metrics.overlap import Meteor

            return Meteor(key)
        case "cider":
            from onetrunk.scoring.metrics.cider import Cider

            return Cider(key, corpus)
        case "parent":
            from onetrunk.scoring.metrics.parent import parent

            return parent
        case "bertscore":
            require_extra(f"{key}: bertscore", "bertscore")
            from onetrunk.scoring.metrics.bertscore import BertScore

            return BertScore(key, config, device, is_legacy)
        case "bleurt":
            from onetrunk.scoring.metrics.bleurt import Bleurt

            assert config.model is not None
            return Bleurt(key, config.model, device)
        case "summac":
            from onetrunk.scoring.metrics.summac import SummaC

            return SummaC(key, config, device)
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
