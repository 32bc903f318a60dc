"""Rows and encoders without a training run."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

import tiny
from onetrunk.data.columns.reading import read_rows
from onetrunk.data.config import DataConfig
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.scoring.rewards.scorer import Scorer


def rows_of(items, purpose="prompts"):
    return read_rows("data.train", items, DataConfig(train=[]), purpose)


def loaded_scorer(configs, items, batch_tokens):
    plan = SimpleNamespace(micro_batch_tokens=batch_tokens, offload=(), is_sharded=False)
    scorer = Scorer(configs, [rows_of(items)], torch.device("cpu"))
    budget = SimpleNamespace(plan=plan, attempt=lambda _, work: work(), unsplittable=nullcontext)
    for user in scorer.scorer_models:
        user.load(budget, "fp32")
    return scorer


def source_of(tokenizer, model):
    return GeneratorSource(ModelConfig(name=model, tokenizer=tokenizer))


def written(ids):
    return "".join(tiny.TOKENS[token] for token in ids)


def chat(*texts, first=0):
    roles = ["user", "assistant"]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts, first)]
