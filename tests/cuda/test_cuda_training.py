"""Every method, precision and way of training, on the device."""

from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import fake_cuda
import onetrunk
import tiny
from driving import first_gradient, network, step, weights
from jobs import assert_resumes, changed, job
from onetrunk.config.schema import METHODS

_WAYS = list(product(["bf16", "fp16"], tiny.WAYS))
_QUICK = {
    ("ppo", "bf16", "full"),
    ("dpo", "fp16", "lora"),
}


@pytest.mark.parametrize(
    "method, precision, way",
    [
        pytest.param(method, *way, marks=() if (method, *way) in _QUICK else pytest.mark.full)
        for turn, method in enumerate(METHODS)
        for way in _WAYS
        if way == _WAYS[turn % len(_WAYS)] or method == "ppo" or (method, *way) in _QUICK
    ],
)
def test_a_method_trains_resumes_and_saves(saved_model, warnings, method, precision, way):
    precision = "auto" if method == "trpo" else precision  # which is fp32
    config = job(method, saved_model("llama"), way, model={"precision": precision})
    run = assert_resumes(config | {"run": config["run"] | {"steps": 4}}, after=2)
    assert list(run.dir.glob("model/*.safetensors"))
    assert not [text for text in warnings() if "not exact" in text or "runs without" in text]


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {method for method, *_ in _QUICK}))
def test_the_other_methods_take_a_step(saved_model, method):
    config = job(method, saved_model("t5" if method in ("nlpo", "sft") else "gpt2"), "top_layers")
    run = onetrunk.train(config | {"run": {"steps": 1}, "data": {"train": config["data"]["train"]}})
    assert run.metrics[0]["grad_norm"] > 0


def test_the_default_is_bf16_on_the_gpu_with_replayed_graphs(make_trainer):
    trainer = make_trainer("llama")
    with fake_cuda.counting() as work:
        step(trainer)
    assert all(weight.is_cuda for weight in network(trainer).parameters())
    assert (
        network(trainer).reference.model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    )
    assert work.replays and all(trainer.fast_paths.values())
    assert not fake_cuda.operators.shapes_offered_to_cudnn
    assert torch.backends.cuda.cudnn_sdp_enabled()  # for the user's own code


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family, way", [("llama", "lora"), ("t5", "top_layers")])
def test_in_fp32_it_learns_what_a_cpu_does(make_trainer, monkeypatch, family, way):
    on_gpu = make_trainer(family, way, model={"precision": "fp32"})
    found = first_gradient(on_gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu = make_trainer(family, way)
    assert on_gpu.model.device.type == "cuda" and on_cpu.model.device.type == "cpu"
    assert_close(found, first_gradient(on_cpu), check_device=False)


@pytest.fixture
def lone_group():
    """There is no NCCL here, and one process has nothing to send."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "sections",
    [
        {"memory": {"offload": ["optimizer", "mask_policy", "reference"], "checkpointing": True}},
        pytest.param({"distributed": {"engine": "fsdp"}}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_offload_and_sharding_change_no_result(make_trainer, warnings, lone_group, sections):
    common = {"method": {"name": "nlpo"}, "model": {"precision": "fp32"}}
    plain, other = make_trainer("llama", **common), make_trainer("llama", **common, **sections)
    for _ in range(2):
        assert step(other)["grad_norm"] == pytest.approx(step(plain)["grad_norm"], rel=1e-3)
    assert not [text for text in warnings() if "runs without" in text]
    if "memory" in sections:
        assert network(other).reference.model.lm_head.weight.is_cpu
        assert_close(weights(other), weights(plain), check_device=False)


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("loss", ["kl", "sampled"])
@pytest.mark.parametrize("place", ["offloaded", "on the host", "sharded"])
def test_a_teacher_teaches_the_same_wherever_it_is(saved_model, lone_group, place, loss):
    config = job(
        "distill", saved_model("llama"), model={"precision": "fp32"}, method={"loss": loss}
    )
    changes = {
        "offloaded": {"memory": {"offload": ["rewards"]}},
        "on the host": {
            "method": {"teacher": {"model": config["method"]["teacher"], "device": "cpu"}}
        },
        "sharded": {"distributed": {"engine": "fsdp"}},
    }
    plain, other = map(onetrunk.Trainer, (config, changed(config, **changes[place])))
    for _ in range(2):
        assert step(other)["grad_norm"] == pytest.approx(step(plain)["grad_norm"], rel=1e-3)
    teacher = other._training._teacher
    assert all(weight.is_cuda for weight in teacher._head.parameters())
    assert next(teacher._model.built.network.parameters()).is_cpu == (place != "sharded")
