"""Every method, on both kinds of model, in two precisions and on every engine.

Each case trains, resumes exactly and exports. In fp32 it also equals the run of one process.
"""

import shutil
from itertools import combinations, product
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
WHOLE = list(product(*_CHOICES))
PAIRWISE = [
    (place, method, KINDS[(p + m) % 2], PRECISIONS[(p + m) // 2 % 2])
    for (p, place), (m, method) in product(enumerate(PLACES), enumerate(METHODS))
]


def test_the_subset_has_every_pair_of_choices():
    for columns in combinations(range(4), 2):
        ours, every = ({tuple(c[at] for at in columns) for c in cs} for cs in (PAIRWISE, WHOLE))
        assert ours == every


def config_of(case, saved_model):
    place, method, kind, precision = case
    way = WAYS[sum(options.index(own) for own, options in zip(case, _CHOICES, strict=True)) % 3]
    run = {"steps": 3, "save_every": 2, "eval_every": 3}
    config = job(method, saved_model(kind), way, model={"precision": precision}, run=run)
    config = jobs.changed(config, evaluation={"before_training": False})
    return config if place == "one" else on(place, config)


def train_and_resume(configs):
    running = train_each({f"whole/{name}": config for name, config in configs.items()})
    ranks.on_rank_zero(lambda: [broken_off(name) for name in configs])
    train_each({f"resumed/{name}": config for name, config in configs.items()}, resume=True)
    return running


def broken_off(name):
    """What a kill in the third step would have left."""
    unwritten = shutil.ignore_patterns("model", "best", "step-*3")
    shutil.copytree(f"whole/{name}/run", f"resumed/{name}/run", ignore=unwritten)


def assert_exports(name, config, method):
    cli.main(["export", f"whole/{name}/run", f"out/{name}", "--checkpoint", "3"])
    saved = saved_weights(f"whole/{name}/run/model")
    # A reward model is centred anew, from scores that were batched otherwise.
    is_rounded = config["model"]["precision"] == "bf16"
    tolerance = (5e-2 if is_rounded else 1e-4) * (method == "reward")
    assert_close(saved_weights(f"out/{name}"), saved, atol=tolerance, rtol=0)
    if method == "reward":
        load = AutoModelForSequenceClassification.from_pretrained
        assert not any(load(f"out/{name}", output_loading_info=True)[1].values())
    else:
        is_adapter = "lora" in config["model"]
        folders = (config["model"]["name"], f"out/{name}") if is_adapter else (f"out/{name}",)
        row = tiny.ids_of("the cat"), tiny.ids_of("sat")
        logits = plain.forward(plain.load(*folders).float(), *row)[0]
        before = plain.forward(plain.load(config["model"]["name"]), *row)[0]
        assert logits.isfinite().all() and (logits - before).abs().max() > 1e-3


@pytest.mark.parametrize(
    "cases",
    [pytest.param([c for c in PAIRWISE if c[0] == place], id=place) for place in PLACES]
    + [
        pytest.param(
            [c for c in WHOLE if (c[0], c[2]) == (place, kind) and c not in PAIRWISE],
            id=f"{place}-{kind}-the-rest",
            marks=pytest.mark.full,
        )
        for place, kind in product(PLACES, KINDS)
    ],
)
def test_each_method_trains_resumes_exactly_and_exports(saved_model, cases):
    configs = {"-".join(case): config_of(case, saved_model) for case in cases}
    place = cases[0][0]
    running = (
        train_and_resume(configs) if place == "one" else in_processes(2, train_and_resume, configs)
    )

    for (name, config), (_, method, _, precision) in zip(configs.items(), cases, strict=True):
        assert running[f"whole/{name}"] == ([("none", 1)] if place == "one" else [(place, 2)] * 2)
        assert differences(Path("resumed", name, "run"), Path("whole", name, "run")) == [], name
        for line in jobs.lines(f"whole/{name}/run/metrics.jsonl"):
            assert line["grad_norm"] > 0 and not line["skipped_updates"], name
            assert line.get("sampler_gap", 0) < (1e-4 if precision == "fp32" else 0.3), name
        assert_exports(name, config, method)
        if precision == "fp32":
            train_each({f"alone/{name}": config | {"memory": {}, "distributed": {}}})
            assert_same_run(f"whole/{name}", f"alone/{name}")
