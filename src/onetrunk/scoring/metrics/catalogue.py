"""From a config to a metric that is ready to use. A run imports only the packages that it needs."""

from functools import partial

import torch

from onetrunk.core.versions import require_extra
from onetrunk.scoring.metrics import answers, surface
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.measurement import Metric


def build_metric(key: str, config: MetricConfig, device: torch.device) -> Metric:
    """Whatever a metric lacks is found here, before any training."""
    match config.metric:
        case "rouge1" | "rouge2" | "rougeL" | "rougeLsum":
            from onetrunk.scoring.metrics.rouge import Rouge

            return Rouge(key, config.metric, stem=config.stem is not False)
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
            from onetrunk.scoring.metrics.meteor import Meteor

            return Meteor(key)
        case "bertscore":
            require_extra(f"{key}: bertscore", "bertscore")
            from onetrunk.scoring.metrics.bertscore import BertScore

            return BertScore(key, config, device)
        case "exact_match":
            return answers.exact_match
        case "numeric_match":
            return answers.NumericMatch(key)
        case "length":
            return surface.length
        case "repetition":
            return partial(surface.repetition, config.n or 3)
        case "distinct1" | "distinct2" | "distinct3" | "distinct4":
            return partial(surface.distinct, int(config.metric[-1]))
    raise AssertionError(f"{config.metric} is not a measure of text")
