"""The vLLM sampler against a real vLLM, for `make test-vllm`. Each server starts slowly."""

import json
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import httpx2
import psutil
import pytest
import torch
from torch.testing import assert_close

import tiny
from onetrunk import Trainer
from onetrunk.cli.doctor.trials import try_vllm
from onetrunk.core.errors import TrainingError
from onetrunk.sampling.vllm.client import Client

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 512}
LONG = "a prompt that is longer than a block of the cache, " * 4


@pytest.fixture
def config(saved_model, request):
    return {
        "model": {"name": saved_model("llama", tie_word_embeddings=True, **SIZES)},
        "data": {"train": [LONG, "short"]},
        "method": {"name": "grpo", "rollouts": 16, "batch_size": 16},
        "generation": {"max_new_tokens": 12, "stop_ids": tiny.ids_of("xyz"), "stop": ["a"]},
        "sampler": {"engine": "vllm", "python": str(request.config.option.vllm)},
        "rewards": [{"metric": "length"}],
        "optimizer": {"lr": 3e-3},
    }


def assert_end(processes):
    deadline = time.monotonic() + 20
    while left := [p for p in processes if p.is_running() and p.status() != "zombie"]:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


def leave_out(monkeypatch, *routes):
    ask = Client.ask

    async def ask_some(client, route, body=None):
        return None if route in routes else await ask(client, route, body)

    monkeypatch.setattr(Client, "ask", ask_some)


@pytest.mark.parametrize("way", ["lora", "full"])
def test_the_server_follows_the_policy_and_stale_weights_are_caught(config, monkeypatch, way):
    config["model"] |= tiny.WAYS[way]
    if way == "lora":
        config["generation"] |= {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_new_tokens": 3}
    with closing(Trainer(config)) as trainer:
        server, last = trainer._training._server, None
        for _ in range(4):
            rollouts = trainer.generate()
            assert_close(rollouts.sampler_logprobs, rollouts.logprobs, atol=1e-3, rtol=0)
            assert server.probe.gap < 1e-3 and max(map(len, rollouts.sequences.prompts)) > 128
            if last is not None:  # the old weights no longer match
                now = trainer._training.runner.score(
                    last.sequences, trainer.config.generation.temperature
                )
                assert (now.logprobs - last.sampler_logprobs).abs().max() > 1e-2
            distinct = {tuple(ids) for ids in rollouts.completion_ids if len(ids) > 3}
            assert len(distinct) == sum(len(ids) > 3 for ids in rollouts.completion_ids) > 4
            gap = (rollouts.sampler_logprobs - rollouts.logprobs).abs().max()
            print(f"{way}: the rollouts differ by {gap:.1e}, the check by {server.probe.gap:.1e}")
            trainer.update(last := rollouts, torch.arange(16.0) % 3)

        assert httpx2.post(f"{server._client.url}/sleep", trust_env=False).status_code == 401
        processes = psutil.Process().children(recursive=True)
        if way == "lora":
            monkeypatch.setattr(server, "_send_weights", lambda: None)
        else:
            leave_out(monkeypatch, "/reset_prefix_cache")
        with pytest.raises(TrainingError, match="stale"):
            trainer.generate()
    assert_end(processes)


def test_a_killed_server_is_named_and_leaves_nothing(config):
    with closing(Trainer(config)) as trainer:
        trainer.update()
        processes = psutil.Process().children(recursive=True)
        trainer._training._server._process._server.kill()
        with pytest.raises(TrainingError, match=r"cannot be reached.*killed by SIGKILL"):
            trainer.generate()
    assert len(processes) > 2
    assert_end(processes)


def test_a_killed_trainer_leaves_nothing(config):
    config["sampler"] |= {"dir": ".", "staleness": 1}
    Path("job.yaml").write_text(json.dumps(config | {"run": {"dir": "run", "steps": 10**6}}))
    run = psutil.Popen(
        [sys.executable, "-m", "onetrunk", "train", "job.yaml"], stdout=subprocess.DEVNULL
    )
    while not Path("run/metrics.jsonl").exists():
        assert run.poll() is None
        time.sleep(0.1)
    processes = run.children(recursive=True)
    run.send_signal(signal.SIGKILL)
    run.wait()
    assert len(processes) > 2
    assert_end(processes)
    assert not list(Path().glob("onetrunk-vllm-*"))


def test_the_doctor_tries_it(config):
    finding = try_vllm(config["sampler"]["python"])
    assert finding.status == "ok", finding
