"""Episodes under CUDA graphs, and a vLLM server that shares the GPU."""

import pytest
from torch.testing import assert_close

import fake_cuda
import fake_vllm
import jobs
import playing
from driving import budget
from onetrunk import Trainer, UsageError


@pytest.mark.parametrize("family", ["gpt2", pytest.param("gemma2", marks=pytest.mark.full)])
def test_turns_replay_one_graph_and_equal_those_without(saved_model, monkeypatch, family):
    monkeypatch.setattr("onetrunk.model.kv_cache.decoding._STAGE_COLUMNS", 32)
    config = playing.job(saved_model(family, chats=True))
    config = jobs.changed(config, model={"precision": "fp32"}, memory={"sampling_tokens": 250})
    with fake_cuda.counting() as work:
        found = Trainer(config).generate()
    expected = Trainer(config | {"speed": {"cuda_graphs": False}}).generate()
    assert work.replays and found.completion_ids == expected.completion_ids
    assert_close(found.sampler_logprobs, found.logprobs, atol=2e-4, rtol=0)


def test_a_server_on_the_same_gpu_is_planned_for_and_sleeps(make_config, monkeypatch):
    servers = fake_vllm.install(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")

    def asleep(completions):
        assert servers[0].is_asleep
        return list(map(len, completions))

    config = make_config("llama", "lora", [asleep], sampler={"engine": "vllm"})
    trainer = Trainer(config)
    for _ in range(2):
        assert trainer.update()["sampler_weight"] == pytest.approx(1, abs=0.05)
    trainer.close()
    peaks, (server,) = budget(trainer).forecast.peaks, servers
    assert budget(trainer).forecast.phases["sampling"].device > peaks.server_bytes > 3 * 2**30
    assert {"--enable-sleep-mode", "--dtype=bfloat16"} < set(server.flags)
    assert server.variables == {"CUDA_VISIBLE_DEVICES": "5"}
    with pytest.raises(UsageError, match="GPUs of its own"):
        Trainer(jobs.changed(config, sampler={"staleness": 1}))


@pytest.mark.parametrize("name", ["a2c", pytest.param("rloo", marks=pytest.mark.full)])
def test_in_16_bits_our_own_sampler_is_corrected_too(make_trainer, name):
    metrics = make_trainer("llama", method={"name": name, "samples_per_prompt": 3}).update()
    assert 1 <= metrics["sampler_weight_max"] < 1.5 and metrics["grad_norm"] > 0
