"""The vLLM sampler against a small local server. test_real_vllm.py has the real one."""

import json
import os
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close

import fake_vllm
import jobs
import onetrunk
import plain
import tiny
import together
from conftest import vowels
from driving import first_update, perturb
from onetrunk import Trainer, UsageError, cli
from onetrunk.core.errors import TrainingError
from onetrunk.sampling.vllm.process import ServerProcess

GROUPS = {"name": "grpo", "samples_per_prompt": 3, "batch_size": 6}
COMPLETIONS = "/v1/completions"


@pytest.fixture
def servers(monkeypatch):
    yield (started := fake_vllm.install(monkeypatch))
    for server in started:
        server.stop()


@pytest.fixture
def make_served(make_config, servers):
    def make(family="llama", way="full", sampler=(), **sections):
        sections = {"optimizer": {"lr": 1e-2}, "run": {"steps": 3, "dir": "run"}} | sections
        return make_config(family, way, sampler={"engine": "vllm", **dict(sampler)}, **sections)

    return make


@pytest.mark.parametrize(
    "family, way, sampler, route",
    [
        ("llama", "full", {}, "/reset_prefix_cache"),
        ("llama", "lora", {}, "/v1/load_lora_adapter"),
        pytest.param("gpt2", "lora", {}, "/reset_prefix_cache", marks=pytest.mark.full),
        pytest.param("llama", "lora", {"merge": True}, "/collective_rpc", marks=pytest.mark.full),
        pytest.param("gpt2", "top_layers", {}, "/collective_rpc", marks=pytest.mark.full),
    ],
)
def test_the_weights_follow_each_step(make_served, servers, family, way, sampler, route):
    generation = {"top_k": 9, "top_p": 0.9, "temperature": 0.8, "min_new_tokens": 2}
    lines = onetrunk.train(make_served(family, way, sampler, generation=generation)).metrics
    (server,) = servers
    assert all(line["sampler_gap"] < 1e-4 for line in lines) and server.has_ended
    assert [line["sampler_weight"] for line in lines] == pytest.approx([1] * 3, abs=1e-4)
    assert len(server.sent_to(route)) >= 2 and not server.folder.exists()
    seeds = [body["seed"] for body in server.sent_to(COMPLETIONS) if "stop" in body]
    assert len(set(seeds)) == len(seeds) == 18


@pytest.mark.parametrize(
    "way, lr, route, sign",
    [
        ("full", 1e-2, "/collective_rpc", "differ from the trainer's"),
        ("lora", 1e-2, "/v1/load_lora_adapter", "differ from the trainer's"),
        ("full", 5e-6, "/collective_rpc", "the same log-probs as before"),
    ],
)
def test_a_sync_that_does_nothing_is_caught(make_served, servers, way, lr, route, sign):
    with closing(Trainer(make_served(way=way, optimizer={"lr": lr}, method=GROUPS))) as trainer:
        trainer.update()
        servers[0].skipped.add(route)
        with pytest.raises(TrainingError, match=f"{sign}.*stale"):
            trainer.generate()


def test_a_stop_string_ends_a_response_where_ours_would(make_served, servers):
    config = make_served(generation={"stop": ["e", "a"], "stop_ids": [], "max_new_tokens": 20})
    with closing(Trainer(config)) as trainer:
        expected = trainer.generate()
        assert expected.finished.any() and not set("".join(expected.completions)) & set("ea")

        def stop_early(choice):
            if len(choice["token_ids"]) == 16:  # the check of the weights
                return choice
            logprobs = {"token_logprobs": choice["logprobs"]["token_logprobs"][:3]}
            return {
                "token_ids": choice["token_ids"][:3],
                "logprobs": logprobs,
                "finish_reason": "stop",
            }

        servers[0].change = stop_early
        found = trainer.generate()
    assert max(map(len, found.completion_ids)) > 3
    stops = [tiny.EOS, *tiny.ids_of("ea"), *map(tiny.TOKENS.index, ["<user>", "<assistant>"])]
    for ids, finished in zip(found.completion_ids, found.finished, strict=True):
        has_stop = [token in stops for token in ids]
        assert has_stop == [False] * (len(ids) - 1) + [finished] and (finished or len(ids) == 20)
    assert_close(found.logprobs, found.sampler_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_the_correction_weighs_the_policys_term_alone(make_served, saved_model, name):
    method = GROUPS | {"name": name, "kl": {"coef": 0.5 * (name == "grpo")}}
    config = make_served(method=method, optimizer={"max_grad_norm": 1e9})
    with closing(Trainer(config)) as trainer:
        perturb(trainer)
        model, reference = plain.load(trainer.save("now")), plain.load(saved_model("llama"))
        rollouts = trainer.generate()
        ratios = torch.tensor([0.5, 1, 4] * 4)[: rollouts.mask.shape[1]]
        rollouts = replace(rollouts, sampler_logprobs=rollouts.logprobs - ratios.log())
        metrics, found = first_update(trainer, rollouts)

    rewards = torch.tensor(vowels(rollouts.completions)).view(2, 3)
    centred = rewards - rewards.mean(1, keepdim=True)
    advantages = (
        centred / (rewards.std(1, keepdim=True) + 1e-4) if name == "grpo" else centred * 1.5
    )
    loss, sequences = 0, rollouts.sequences
    for prompt, ids, advantage in zip(sequences.prompts, sequences.responses, advantages.flatten()):  # noqa: B905
        own, fixed = (
            plain.chosen(plain.forward(m, prompt, ids)[0].log_softmax(-1), ids)
            for m in (model, reference)
        )
        weights, gap = torch.tensor([0.5, 1, 2] * 4)[: len(ids)], fixed.detach() - own
        loss += (-weights * advantage * own + method["kl"]["coef"] * (gap.exp() - gap - 1)).sum()
    (loss / (rollouts.mask.sum() if name == "grpo" else 6)).backward()
    expected = {f"policy.model.{name}": p.grad for name, p in model.named_parameters()}
    assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert metrics["sampler_weight_max"] == pytest.approx(4)
    share = rollouts.mask[:, 2::3].sum() / rollouts.mask.sum()
    assert metrics["sampler_weight_truncated"] == pytest.approx(share.item())


def test_staleness_samples_the_next_step_during_the_rewards(make_served, servers):
    sampled = []

    def waiting(completions):
        """It goes on once the server has been asked for all of the next step."""
        wanted, deadline = 6 * min(len(sampled) + 2, 4), time.monotonic() + 20
        while time.monotonic() < deadline:
            if (count := sum("stop" in b for b in servers[0].sent_to(COMPLETIONS))) >= wanted:
                break
            time.sleep(0.01)
        sampled.append(count)
        return vowels(completions)

    run = {"steps": 4, "dir": "run", "save_every": 2}
    config = make_served(sampler={"staleness": 1}, rewards=[waiting], run=run)
    lines = onetrunk.train(config).metrics
    assert sampled == [12, 18, 24, 24]
    assert (
        lines[0]["sampler_gap"] < 1e-4 < min(line["sampler_weight_max"] - 1 for line in lines[1:])
    )
    config = jobs.changed(config, run={"steps": 6}, rewards=[{"function": waiting}])
    sampled[:], servers[0].calls = [0] * 9, servers[0].calls * 2
    lines = onetrunk.train(config, resume=True).metrics
    assert [line["sampler_gap"] < 1e-4 for line in lines[4:]] == [True, False]


def _break(choice):
    raise RuntimeError("EngineCore is dead")


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize(
    "harm, cause",
    [
        (lambda server: server.stop(), "cannot be reached"),
        (lambda server: server.is_up.clear(), "answered nothing for 2 s"),
        (lambda server: setattr(server, "change", _break), "status 500.*EngineCore is dead"),
        (lambda server: setattr(server, "change", lambda c: c | {"token_ids": None}), "its ids"),
        (lambda s: setattr(s, "change", lambda c: c | {"finish_reason": "abort"}), "a whole"),
        (lambda s: setattr(s, "change", lambda c: c | {"token_ids": [999] * 16}), "its ids"),
    ],
    ids=["dies", "hangs", "fails", "no ids", "aborts", "unknown ids"],
)
def test_a_faulty_server_saves_the_run(make_served, servers, harm, cause):
    def harming(completions):
        harm(servers[0])
        return vowels(completions)

    with pytest.raises(TrainingError, match=f"The vLLM server .*{cause}"):
        onetrunk.train(make_served(sampler={"timeout": 2}, rewards=[harming]))
    assert jobs.checkpoints("run") == [1] and servers[0].has_ended


@pytest.mark.parametrize(
    "family, sections, message",
    [
        ("t5", {}, "encoder-decoder"),
        ("gpt2", {"method": {"name": "nlpo"}}, "NLPO"),
        ("gpt2", {"generation": {"temperature": 0.001}}, "takes 0.01 to 2"),
        ("gpt2", {"sampler": {"engine": "local", "staleness": 1}}, "needs engine: vllm"),
        ("gpt2", {"sampler": {"url": "http://127.0.0.1", "python": "a"}}, "names one that runs"),
        ("gpt2", {"sampler": {"python": "./none"}}, "there is no interpreter"),
        ("gpt2", {"sampler": {"python": sys.prefix}}, "has no vLLM"),
    ],
)
def test_what_cannot_be_served_is_refused(make_config, monkeypatch, family, sections, message):
    monkeypatch.setattr("onetrunk.training.online.Policy", None)
    sections = sections | {"sampler": {"engine": "vllm", **sections.get("sampler", {})}}
    with pytest.raises(UsageError, match=message):
        Trainer(make_config(family, **sections))


def test_an_offline_method_takes_no_sampler(make_offline):
    with pytest.raises(UsageError, match="sampler: ilql does not take this key"):
        Trainer(make_offline("ilql", sampler={"engine": "vllm"}))


def test_eval_uses_a_running_server(saved_model, capsys):
    Path("rows.jsonl").write_text("".join(f"{json.dumps({'prompt': p})}\n" for p in tiny.PROMPTS))
    command = [
        "eval",
        saved_model("llama"),
        "--data",
        "rows.jsonl",
        "--generation.temperature",
        "0",
    ]
    command += ["--generation.max_new_tokens", "6"]
    cli.main([*command, "--samples", "local"])
    server = fake_vllm.FakeVllm(saved_model("llama", initializer_range=0.1))
    try:
        cli.main(
            [*command, "--samples", "served", "--sampler.engine=vllm", "--sampler.url", server.url]
        )
    finally:
        server.stop()
    assert jobs.lines("served") == jobs.lines("local") and len(server.sent_to(COMPLETIONS)) == 8


@pytest.mark.full
@pytest.mark.parametrize("engine, way", [("ddp", "lora"), ("fsdp", "full"), ("fsdp", "lora")])
def test_two_processes_train_as_one_does(saved_model, engine, way):
    server = fake_vllm.FakeVllm(saved_model("llama"))
    sections = {"sampler": {"engine": "vllm", "url": server.url, "staleness": 1}}
    config = together.job("grpo", saved_model("llama"), way) | sections
    try:
        together.assert_as_alone([engine], {"job": jobs.changed(config, generation={"top_k": 9})})
    finally:
        server.stop()


STUB = """
import os, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
print("(EngineCore) ValueError: no room for the cache", os.environ.get("RANK"), flush=True)
with open("pids.part", "w") as file:
    file.write(f"{os.getpid()} {child.pid}")
os.rename("pids.part", "../pids")
time.sleep(60)
"""


def start_stub():
    Path("stub/vllm/entrypoints/launchers/api_server").mkdir(parents=True)
    Path("stub/vllm/entrypoints/launchers/api_server/entry.py").write_text(STUB)
    process = ServerProcess(Path(sys.executable), [], {}, Path("stub").absolute())
    while not Path("pids").exists():
        threading.Event().wait(0.01)
    return process


def assert_gone():
    pids = map(int, Path("pids").read_text().split())
    deadline = time.monotonic() + 10
    for pid in pids:
        while psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie":
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_killed_server_is_explained_and_leaves_no_child(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    process = start_stub()
    os.kill(int(Path("pids").read_text().split()[0]), 9)
    told = process.describe_failure()
    assert "killed by SIGKILL" in told and "ValueError: no room for the cache None" in told
    process.stop()
    assert_gone()


def test_a_killed_run_leaves_no_server():
    if not (pid := os.fork()):
        start_stub()
        os.kill(os.getpid(), 9)
    os.waitpid(pid, 0)
    assert_gone()
