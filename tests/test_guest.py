"""A run leaves its caller's generators, imports and model as they were."""

import os
import random
import sys
from copy import deepcopy
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import set_seed

import onetrunk
import tiny
from onetrunk import Trainer, UsageError
from together import in_processes

ONE_STEP = {"steps": 1}


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


@pytest.mark.parametrize("start", [onetrunk.train, Trainer])
def test_the_callers_draws_go_on(make_config, start):
    config = make_config(way="lora", run=ONE_STEP)
    set_seed(5)
    expected = draws()
    set_seed(5)
    start(config)
    assert draws() == expected


def write_reward(folder, value):
    Path(folder, "parts").mkdir(parents=True, exist_ok=True)
    Path(folder, "helper.py").write_text(f"VALUE = {value}")
    Path(folder, "parts/late.py").write_text(f"VALUE = {value}")
    Path(folder, "reward.py").write_text(
        "import sys\nsys.path.append('elsewhere')\nfrom helper import VALUE\n"
        "def early(prompts):\n    return [VALUE] * len(prompts)\n"
        "def late(prompts):\n    from parts import late\n    return [late.VALUE] * len(prompts)\n"
    )
    return [f"{folder}/reward.py:early", f"{folder}/reward.py:late"]


def test_each_run_has_its_own_helpers(make_config, monkeypatch):
    mine = ModuleType("helper")
    mine.__file__ = str(Path("helper.py").absolute())
    monkeypatch.setitem(sys.modules, "helper", mine)
    path = list(sys.path)
    trainers = {n: Trainer(make_config(rewards=write_reward(f"run{n}", n))) for n in (1, 2)}
    for value, trainer in [*trainers.items()] * 2:
        assert trainer.score(trainer.generate()).total.tolist() == [2 * value] * 6
    rewards = [*write_reward("run1", 10), "run2/reward.py:early"]
    assert onetrunk.train(make_config(rewards=rewards, run=ONE_STEP)).metrics[0]["reward"] == 22
    assert sys.path == path and sys.modules["helper"] is mine
    assert not {"parts", "parts.late", "_onetrunk_file_reward"} & sys.modules.keys()


def outline(model):
    modules = [(type(m), m.training, sorted(vars(m))) for m in model.modules()]
    weights = [(n, w.dtype, w.requires_grad, w.grad) for n, w in model.named_parameters()]
    return modules, weights, model.config.to_dict()


def given(model, **keys):
    return {"name": model, "tokenizer": tiny.tokenizer(), **keys}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_gains_its_training_and_nothing_else(make_offline, dtype):
    model = tiny.model("llama").to(dtype).train()
    before, weights = outline(model), deepcopy(model.state_dict())
    settings = given(model, top_layers=1, precision="bf16")
    run = onetrunk.train(make_offline("sft", model=settings, run=ONE_STEP))
    assert outline(model) == before
    saved, top = load_file(run.dir / "model/model.safetensors"), len(model.model.layers) - 1
    for name, weight in model.state_dict().items():
        is_trained = name.startswith((f"model.layers.{top}.", "model.norm"))
        assert torch.equal(weight, saved[name].to(dtype) if is_trained else weights[name])
        assert not (is_trained and "proj" in name and torch.equal(weight, weights[name]))


@pytest.mark.parametrize(
    ("method", "way", "is_adapted"),
    [("sft", "lora", False), ("reward", "full", False), ("sft", "full", True)],
)
def test_a_run_of_another_kind_of_model_can_be_repeated(make_offline, method, way, is_adapted):
    model, keys = tiny.model("llama"), {}
    if is_adapted:
        adapter = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model, keys = get_peft_model(model, adapter), {"lora": None}
    before, weights = outline(model), deepcopy(model.state_dict())
    config = make_offline(method, way=way, model=given(model, **keys), run=ONE_STEP)
    assert onetrunk.train(config).metrics[0]["loss"] == Trainer(config).update()["loss"]
    assert outline(model) == before
    assert_close(model.state_dict(), weights, atol=0, rtol=0)


def train_and_return(config):
    onetrunk.train(config)
    return config["model"]["name"].state_dict()


@pytest.mark.full
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_model_comes_back_whole_from_several_processes(make_offline, engine):
    sections = {"run": ONE_STEP | {"dir": "run"}, "distributed": {"engine": engine}}
    config = make_offline("sft", model=given(tiny.model("llama")), **sections)
    weights = in_processes(2, train_and_return, config)
    saved = load_file("run/model/model.safetensors")
    assert_close({name: weights[name] for name in saved}, saved, atol=0, rtol=0)


def test_a_new_trainer_takes_the_folder_from_an_earlier_one(make_offline):
    config = make_offline("sft", run={"dir": "run"})
    first = Trainer(config, resume=True)
    first.update()
    first.checkpoint()
    assert Trainer(config, resume=True).step == 1
    with pytest.raises(UsageError, match="is closed"):
        first.save()


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("deepspeed", marks=pytest.mark.full)])
def test_a_process_that_is_alone_ends_its_group(make_offline, engine):
    if engine == "deepspeed":
        pytest.importorskip(engine)
    config = make_offline("sft", run=ONE_STEP, distributed={"engine": engine})
    before = torch.distributed.is_initialized(), os.environ.get("LOCAL_RANK")
    first, second = (onetrunk.train(config).metrics[0]["loss"] for _ in range(2))
    assert first == second
    assert (torch.distributed.is_initialized(), os.environ.get("LOCAL_RANK")) == before
