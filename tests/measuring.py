"""Metrics without a training run, and some texts to measure."""

import re
from types import SimpleNamespace

import pytest
import torch

from onetrunk.core.errors import UsageError
from onetrunk.scoring.metrics.catalogue import build_metric
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.encoders import EncoderMetric
from onetrunk.scoring.metrics.measurement import Texts

COMPLETIONS = [
    " The cats were sitting on the mat, purring.",
    "it rains",
    "police killed the gunman\nthe town is quiet again",
    "a b a b a b a b a b",
    "",
]
REFERENCES = [
    ["A cat sits on the mat.", "The cats were purring on a mat", "dogs bark"],
    ["it rains today"],
    ["the town is calm\nthe gunman was killed by police", "police kill a gunman"],
    ["b c"],
    ["nothing was said", "silence"],
]
ROWS = list(zip(COMPLETIONS, REFERENCES, strict=True))


def build(metric, corpus=REFERENCES, batch_tokens=64, **options):
    config = MetricConfig(metric=metric, **options)
    built = build_metric("rewards.0", config, torch.device("cpu"), corpus=lambda: corpus)
    if isinstance(built, EncoderMetric):
        plan = SimpleNamespace(micro_batch_tokens=batch_tokens)
        built.load(SimpleNamespace(plan=plan, attempt=lambda _, work: work()))
    return built


def texts_of(rows):
    completions, references = zip(*rows, strict=True)
    return Texts(completions, references, [len(text) / 100 for text in completions])


def measure(metric, rows=ROWS, **options):
    return build(metric, **options)(texts_of(rows))


def score(metric, completion, *references, **options):
    return measure(metric, [(completion, references)], **options).per_sample[0]


def refusal(message):
    return pytest.raises(UsageError, match=f"^{re.escape(message)}")
