"""Several real processes, on each engine, give the rollouts and the weights of one."""

import gc
import weakref
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest
import torch

import jobs
import tiny
from onetrunk import Trainer
from onetrunk.engine import ranks
from onetrunk.engine.backends.load import ShardLoader
from servers import save_judge
from together import (
    ENGINES,
    assert_as_alone,
    assert_same_run,
    in_processes,
    job,
    on,
    state_of,
    train_each,
)

METHODS = ("ppo", "nlpo", "sft", "reward")
WAYS = list(tiny.WAYS)
SHARDING = ("fsdp", "zero3")
# Each with the engine that it has outside the full tests.
OPTIONS = dict.fromkeys(("lean", "beams", "object", "groups", "wide"), "fsdp")
OPTIONS |= {"lean-t5": "zero2", "encoder": "zero1", "critic": "ddp", "dapo": "ddp"}


def in_full(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def rotate(engines, **quick):
    """Each case on each engine, all but the named one only in the full tests."""
    return [
        pytest.param(engine, case, marks=() if engine == quick[case] else pytest.mark.full)
        for engine, case in product(engines, quick)
    ]


def split(quick, among=ENGINES):
    """One engine for every run of the tests, and the others for the full one."""
    return [[quick], *in_full([engine for engine in among if engine != quick])]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("turn", in_full(0, 1, 2))
def test_two_processes_train_as_one(saved_model, engine, turn):
    """The three turns give each method and kind of model every way to train."""
    cases = enumerate(product(METHODS, ("gpt2", "t5")), turn + list(ENGINES).index(engine))
    configs = {
        f"{method}-{family}-{WAYS[at % 3]}": job(method, saved_model(family), WAYS[at % 3])
        for at, (method, family) in cases
    }
    assert_as_alone([engine], configs)


@pytest.mark.full
@pytest.mark.parametrize("engines", split("fsdp"), ids="-".join)
def test_three_processes_train_as_one(saved_model, engines):
    assert_as_alone(engines, {"nlpo": job("nlpo", saved_model("t5"), "top_layers")}, count=3)


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "case"),
    rotate(["ddp", "zero2", *SHARDING], stops="fsdp", idle="zero3", kl="ddp", overflow="zero2"),
)
def test_processes_that_see_different_things_stay_in_step(saved_model, engine, case):
    def ppo(**changes):
        config = job("ppo", saved_model("gpt2"), memory={"keep_gathered": False}, **changes)
        return config if engine in SHARDING else config | {"memory": {}}

    configs = {
        # One rollout for each process, and a quarter of the tokens end it.
        "stops": ppo(
            method={"rollouts": 2, "batch_size": 2},
            generation={"max_new_tokens": 8, "stop_ids": tiny.ids_of("rstuvwxyz.")},
            run={"steps": 6},
        ),
        "idle": ppo(method={"rollouts": 1, "batch_size": 1, "whiten_advantages": False}),
        "kl": ppo(method={"batch_size": 1, "update_kl_target": 0.002}),
        "overflow": ppo(
            method={"batch_size": 2, "whiten_advantages": False, "score_scaling": "none"},
            rewards=[lambda prompts: [1e30 if text == "a" else len(text) % 3 for text in prompts]],
        ),
    }
    assert_as_alone([engine], {case: configs[case]})
    lines = jobs.lines(f"one/{case}/run/metrics.jsonl")
    if case == "stops":
        lengths = [sorted(map(len, step)) for step in jobs.lines("one/stops/rollouts.jsonl")]
        assert any(step[0] == 1 and step[-1] > 3 for step in lengths if len(step) == 2)
    elif case == "kl":
        assert all(0 < line["updates"] < 11 for line in lines)
    elif case == "overflow":
        assert all(line["updates"] and line["skipped_updates"] for line in lines)


@pytest.mark.full
@pytest.mark.parametrize(("engine", "option"), rotate(ENGINES, **OPTIONS))
def test_every_option_works_on_the_engine(saved_model, engine, option):
    judge = {"model": str(Path(save_judge("judge")).absolute())}
    lean = {"checkpointing": True, "cache_frozen": False, "offload": ["optimizer", "rewards"]}
    if engine in SHARDING:
        lean |= {"keep_gathered": False, "offload": [*lean["offload"], "weights"]}
    else:
        lean["offload"] += ["reference", "mask_policy"]
    beams = {"generation": {"beams": 2, "temperature": 0}, "metrics": ["length"]}
    uneven_ends = [
        pair | {"chosen": pair["chosen"] + "</s>" * n} for n, pair in enumerate(tiny.PAIRS)
    ]
    configs = {
        "lean": job("nlpo", saved_model("llama"), "lora", memory=lean, rewards=[judge]),
        "lean-t5": job("nlpo", saved_model("t5"), memory=lean, rewards=[judge]),
        "dapo": job(
            "grpo",
            saved_model("llama"),
            method={"resample_rounds": 2},
            memory={"checkpointing": True, "share_prompts": True},
            rewards=[lambda completions: [float("e" in text) for text in completions]],
        ),
        "critic": job("ppo", saved_model("bart"), "lora", method={"critic": "separate"}),
        "beams": job("sft", saved_model("gemma2"), evaluation=beams, model={"random_init": True}),
        "object": job(
            "ppo", tiny.model("qwen2"), "top_layers", model={"tokenizer": tiny.tokenizer()}
        ),
        "groups": job("reward", saved_model("bart"), data={"train": uneven_ends, "cache": False}),
        "wide": job("sft", saved_model("gpt2", vocab_size=8192)),  # its head has its own kernel
        # Its two sides' states nearly cancel, and a faster head would magnify their rounding.
        "encoder": job("reward", saved_model("bert"), "lora", optimizer={"value_head_lr_scale": 2}),
    }
    assert configs.keys() == OPTIONS.keys()
    assert_as_alone([engine], {option: configs[option]})


def _count_whole_weights(config):
    """Counts the delivered weights, and those of them that outlive sharding, in each process."""
    delivered, deliver = {}, ShardLoader.deliver

    def noting(loader, weights):
        weights = list(weights)
        delivered.update({id(w): weakref.ref(w) for w in weights if w in loader._waiting})
        deliver(loader, weights)

    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as changes:
            changes.setattr(ShardLoader, "deliver", noting)
            with closing(Trainer(config)):
                alive = sum(weight() is not None for weight in delivered.values())
                return ranks.all_gather((len(delivered), alive))
    finally:
        gc.enable()


def test_sharding_frees_the_whole_weights_without_the_garbage_collector(saved_model):
    config = on("fsdp", job("ppo", saved_model("gpt2")))
    for delivered, alive in in_processes(2, _count_whole_weights, config):
        assert delivered and not alive


def _list_gathered_tables(config):
    """Tells, for each model that runs in a step, whose embeddings are whole at that moment."""
    with closing(Trainer(config)) as trainer:
        network, seen = trainer._training.runner.network, set()
        models = {name: getattr(network, name) for name in ("policy", "reference", "mask_policy")}
        tables = {name: own.model.get_input_embeddings() for name, own in models.items()}

        def note(runs):
            weights = {name: table.weight for name, table in tables.items()}
            whole = [
                name for name, w in weights.items() if w.numel() and not hasattr(w, "to_local")
            ]
            seen.add((runs if not torch.is_grad_enabled() else "update", *whole))

        for name, table in tables.items():
            table.register_forward_hook(lambda *_, name=name: note(name))
        trainer.update()
        return seen


@pytest.mark.parametrize("engine", ["fsdp", *in_full("zero3")])
def test_a_snapshots_embedding_is_gathered_only_while_it_is_read(saved_model, engine):
    config = on(engine, job("nlpo", saved_model("gpt2"), method={"rollouts": 2, "batch_size": 2}))
    seen = in_processes(2, _list_gathered_tables, config)
    assert {whole for whole in seen if whole[0] != "policy"} == {
        ("mask_policy", "policy", "mask_policy"),
        ("reference", "policy", "reference"),
        ("update", "policy"),
    }


@pytest.mark.full
@pytest.mark.parametrize("engines", split("zero3"), ids="-".join)
@pytest.mark.parametrize("precision", ["bf16", *in_full("fp16")])
def test_low_precision_keeps_what_trains_in_fp32_on_every_engine(saved_model, precision, engines):
    """Another split rounds otherwise, so the runs are only close, and sampling could part."""
    model, memory = {"precision": precision}, {"offload": ["optimizer"]}
    config = job("sft", saved_model("llama"), "top_layers", model=model)
    large = {"score_scaling": "none", "unfinished_penalty": 500}  # beyond the first loss scale
    online = job("nlpo", saved_model("gpt2"), "lora", model=model, method=large)
    many = {f"{e}/{n}": on(e, c) for e in ENGINES for n, c in (("sft", config), ("nlpo", online))}
    many["zero2/sft"]["memory"] = memory
    many["zero3/sft"]["memory"] = many["zero3/nlpo"]["memory"] = {
        "offload": ["optimizer", "weights"]
    }
    in_processes(2, train_each, {n: c for n, c in many.items() if n.split("/")[0] in engines})
    train_each({"one/sft": config})
    for engine in engines:
        assert_same_run(f"{engine}/sft", "one/sft", tolerance=2e-3)
        for line in jobs.lines(f"{engine}/nlpo/run/metrics.jsonl"):
            assert line["updates"] == 3 and line["sampler_gap"] < 0.2 and line["grad_norm"] > 0
        scale = state_of(f"{engine}/nlpo/run").values["engine"]["loss_scale"]
        assert scale["value"] < 2**14 if precision == "fp16" else scale is None


@pytest.mark.full
@pytest.mark.parametrize("engines", split("zero1"), ids="-".join)
def test_a_run_resumes_on_another_number_of_processes(saved_model, engines):
    run, constant = {"steps": 4, "eval_every": 2}, {"schedule": "constant"}
    whole = job("nlpo", saved_model("gpt2"), optimizer=constant, run=run)
    half = jobs.changed(whole, run={"steps": 2})
    train_each({"one": whole} | {f"to/{engine}": half for engine in engines})
    many = {f"to/{engine}": on(engine, whole) for engine in engines}
    many |= {f"from/{engine}": on(engine, half) for engine in engines}
    in_processes(2, lambda: train_each(many, resume=True))
    for engine in engines:
        files = {path.name for path in Path("from", engine).glob("run/checkpoints/*2/*tensors")}
        assert files == {
            f"{p}-0000{n}.safetensors" for p in ("weights", "optimizer") for n in (1, 2)
        }
    train_each({f"from/{engine}": whole for engine in engines}, resume=True)
    for folder in many:
        assert_same_run(folder, "one")


@pytest.mark.full
@pytest.mark.parametrize("engines", split("zero2", ["ddp", *SHARDING]), ids="-".join)
def test_an_engine_also_runs_a_single_process(saved_model, engines):
    config = job("ppo", saved_model("gpt2"))
    assert_as_alone(engines, {"ppo": config}, count=1)
