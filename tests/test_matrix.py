"""Every method, on both kinds of model, in two precisions and on every engine.

Each case trains, resumes exactly and exports. In fp32 it also equals the run of one process.
"""

import shutil
from itertools import product
from pathlib import Path

import pytest
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

import jobs
import plain
import tiny
from benchmarks.soak import differences
from onetrunk import cli
from onetrunk.config.schema import METHODS
from onetrunk.engine import ranks
from together import (
    ENGINES,
    assert_same_run,
    in_processes,
    job,
    on,
    saved_weights,
    train_each,
)

PLACES = ["one", *ENGINES]
KINDS, PRECISIONS, WAYS = ("gpt2", "t5"), ("fp32", "bf16"), list(tiny.WAYS)
_CHOICES = PLACES, list(METHODS), KINDS, PRECISIONS
WHOLE = [
    case
    for case in product(*_CHOICES)
    if case[1] != "trpo" or (case[0] in ("one", "ddp") and case[3] == "fp32")  # it refuses the rest
]
QUICK = [
    ("one", "sft", "gpt2", "fp32"),
    ("ddp", "reward", "gpt2", "fp32"),
    ("fsdp", "ppo", "gpt2", "fp32"),
    ("zero1", "nlpo", "t5", "fp32"),
    ("zero2", "ilql", "t5", "bf16"),
    ("zero3", "dpo", "gpt2", "bf16"),
]


def test_the_quick_cases_have_every_engine_kind_and_precision():
    places, _, *others = map(set, zip(*QUICK, strict=True))
    assert [places, *others] == list(map(set, (PLACES, KINDS, PRECISIONS)))


def config_of(case, saved_model):
    place, method, kind, precision = case
    way = WAYS[sum(options.index(own) for own, options in zip(case, _CHOICES, strict=True)) % 3]
    run = {"steps": 3, "save_every": 2, "eval_every": 3}
    config = job(method, saved_model(kind), way, model={"precision": precision}, run=run)
    config = jobs.changed(config, evaluation={"before_training": False})
    return config if place == "one" else on(place, config)


def train_and_resume(config):
    running = train_each({"whole": config})
    # What a kill in the third step would have left.
    unwritten = shutil.ignore_patterns("model", "best", "step-*3")
    ranks.on_rank_zero(lambda: shutil.copytree("whole/run", "resumed/run", ignore=unwritten))
    train_each({"resumed": config}, resume=True)
    return running["whole"]


def assert_exports(config, method):
    cli.main(["export", "whole/run", "out", "--checkpoint", "3"])
    saved = saved_weights("whole/run/model")
    # A reward model is centred anew, from scores that were batched otherwise.
    is_rounded = config["model"]["precision"] == "bf16"
    tolerance = (5e-2 if is_rounded else 1e-4) * (method == "reward")
    assert_close(saved_weights("out"), saved, atol=tolerance, rtol=0)
    if method == "reward":
        load = AutoModelForSequenceClassification.from_pretrained
        assert not any(load("out", output_loading_info=True)[1].values())
    else:
        is_adapter = "lora" in config["model"]
        folders = (config["model"]["name"], "out") if is_adapter else ("out",)
        row = tiny.ids_of("the cat"), tiny.ids_of("sat")
        logits = plain.forward(plain.load(*folders).float(), *row)[0]
        before = plain.forward(plain.load(config["model"]["name"]), *row)[0]
        assert logits.isfinite().all() and (logits - before).abs().max() > 1e-3


@pytest.fixture(scope="module")
def train_alone(tmp_path_factory):
    """Trains in one process and one piece. Engines whose cases are alike share that run."""
    folders = {}

    def train(config):
        config = config | {"memory": {}, "distributed": {}}
        if (key := repr(config)) not in folders:
            train_each({(folder := tmp_path_factory.mktemp("alone")): config})
            folders[key] = folder
        return folders[key]

    return train


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in QUICK else pytest.mark.full) for case in WHOLE],
    ids="-".join,
)
def test_each_method_trains_resumes_exactly_and_exports(saved_model, train_alone, case):
    place, method, _, precision = case
    config = config_of(case, saved_model)
    if place == "one":
        assert train_and_resume(config) == [("none", 1)]
    else:
        assert in_processes(2, train_and_resume, config) == [(place, 2)] * 2
    assert differences(Path("resumed/run"), Path("whole/run")) == []
    for line in jobs.lines("whole/run/metrics.jsonl"):
        assert line["grad_norm"] > 0 and not line["skipped_updates"]
        assert line.get("sampler_gap", 0) < (1e-4 if precision == "fp32" else 0.3)
    assert_exports(config, method)
    if precision == "fp32":
        assert_same_run("whole", train_alone(config))
