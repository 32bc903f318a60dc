"""Episodes against a plain computation on the joined sequence, and however the work is split."""

import json
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fake_vllm
import jobs
import onetrunk
import plain
import playing
import tiny
import together
from driving import count_tokens, first_update, network, perturb
from onetrunk import Trainer, cli

GRPO = {"name": "grpo", "samples_per_prompt": 3}


@pytest.fixture
def make_job(saved_model):
    def make(family="llama", method=(), **changes):
        config = playing.job(saved_model(family, chats=True), **dict(method))
        return config | {name: config.get(name, {}) | keys for name, keys in changes.items()}

    return make


def plain_gae(rewards, values, gamma, lam):
    advantages, running, following = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        running, following = reward + gamma * following - value + gamma * lam * running, value
        advantages.insert(0, running)
    return torch.tensor(advantages)


@pytest.mark.parametrize(
    "name, tokens",
    [
        ("ppo", 1000),
        ("grpo", 60),
        *(pytest.param(*p, marks=pytest.mark.full) for p in [("ppo", 60), ("grpo", 1000)]),
    ],
)
def test_three_turns_equal_the_plain_computation(make_job, monkeypatch, name, tokens):
    method = (
        GRPO if name == "grpo" else {"gamma": 0.9, "gae_lambda": 0.8, "whiten_advantages": False}
    )
    sections = {"memory": {"micro_batch_tokens": tokens}, "optimizer": {"max_grad_norm": 1e9}}
    trainer = Trainer(config := make_job(method=method | {"kl": {"coef": 0.1}}, **sections))
    perturb(trainer)
    model, reference = plain.load(trainer.save("now")), plain.load(config["model"]["name"])
    head = network(trainer).value_head
    rollouts, targets = trainer.generate(), []
    algorithm = trainer._training._algorithm
    monkeypatch.setattr(
        algorithm, "targets", lambda e, own=algorithm.targets: targets.append(own(e)) or targets[0]
    )

    rows = []
    for at, episode in enumerate(rollouts.episodes):
        prompt, ids = rollouts.sequences.prompts[at], rollouts.completion_ids[at]
        sampled = rollouts.mask[at, : len(ids)]
        ends = [
            slot for slot in range(len(ids)) if sampled[slot] and not sampled[slot + 1 :][:1].any()
        ]
        rewards, game = torch.zeros(len(ids)), playing.Echo()
        game.reset()
        rewards[ends] = torch.tensor([game.step(m["content"])[1] for m in episode.messages[::2]])
        logits, hidden = plain.forward(model, prompt, ids)
        own = plain.chosen(logits.log_softmax(-1), ids)[sampled]
        fixed = plain.chosen(plain.forward(reference, prompt, ids)[0].log_softmax(-1), ids)[sampled]
        values = None if head is None else head(hidden)[sampled]
        rows.append((own, fixed.detach(), values, rewards[sampled]))
        assert len(ends) == 3 and episode.ending == "terminated"
    own, fixed = (torch.cat([row[part] for row in rows]) for part in (0, 1))
    for found in (rollouts.logprobs, rollouts.sampler_logprobs):
        assert_close(found[rollouts.mask], own, atol=1e-4, rtol=0)

    if name == "ppo":
        values = torch.cat([row[2] for row in rows])
        assert_close(rollouts.values[rollouts.mask], values, atol=1e-4, rtol=0)
        shaped = (((r - 0.1 * (p - f)).tolist(), v.tolist()) for p, f, v, r in rows)
        advantages = torch.cat([plain_gae(*row, 0.9, 0.8) for row in shaped])
        loss = -advantages * own + 0.5 * (values - (advantages + values).detach()).square() / 2
    else:
        totals = torch.stack([row[3].sum() for row in rows]).view(2, 3)
        scaled = (totals - totals.mean(1, keepdim=True)) / (totals.std(1, keepdim=True) + 1e-4)
        advantages = scaled.flatten().repeat_interleave(rollouts.mask.sum(1))
        loss = -advantages * own + 0.1 * ((fixed - own).exp() - (fixed - own) - 1)
    names, weights = zip(*model.named_parameters(), strict=True)
    expected = torch.autograd.grad(loss.mean(), weights)
    metrics, found = first_update(trainer, rollouts)
    used = targets[0][0]["advantages"].expand_as(rollouts.mask)[rollouts.mask]
    assert_close(used, advantages, atol=1e-3, rtol=0)
    assert_close(
        tuple(found[f"policy.model.{name}"] for name in names), expected, atol=1e-4, rtol=1e-3
    )
    assert metrics["response_tokens"] == pytest.approx(len(own) / 6) and metrics["turns"] == 3


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize(
    "family, way, method",
    [
        ("gpt2", "top_layers", {"name": "nlpo", "mask": {"top_k": 9}}),
        ("gemma2", "lora", GRPO),
        ("qwen3_5_text", "full", {"name": "rloo", "samples_per_prompt": 2}),
        ("bloom", "full", {"name": "a2c"}),
        ("llama", "lora", {"name": "rft", "samples_per_prompt": 3}),
        ("llama", "full", {"name": "reinforce_pp"}),
        ("llama", "full", GRPO | {"resample_rounds": 1}),
    ],
)
def test_episodes_do_not_depend_on_the_room_in_the_cache(make_job, family, way, method):
    found = []
    for tokens in (80, 170, 1000):
        sections = {"memory": {"sampling_tokens": tokens}, "generation": {"min_new_tokens": 2}}
        trainer = Trainer(make_job(family, method, model=tiny.WAYS[way], **sections))
        perturb(trainer)
        found.append(rollouts := trainer.generate())
        assert_close(rollouts.sampler_logprobs, rollouts.logprobs, atol=2e-4, rtol=0)
        assert rollouts.completion_ids == found[0].completion_ids
    assert trainer.update(rollouts)["grad_norm"] > 0


def test_a_turn_goes_on_from_its_cache(make_job, monkeypatch):
    trainer, read = Trainer(make_job(method={"rollouts": 1, "batch_size": 1})), Counter()
    count_tokens(trainer.model.model.layers[0].mlp, read, "tokens")
    monkeypatch.setattr("onetrunk.training.online.build_rollouts", lambda _, found, *__: found)
    found = trainer.generate()
    assert found.episodes[0].turns == 3
    assert read["tokens"] == len(found.episodes[0].prompt.ids) + len(found.responses[0]) - 1


def test_no_episode_waits_for_anothers_step(make_job):
    """The first to step waits until all the others have ended, and there is one slot for all."""
    ended, first = threading.Semaphore(0), threading.Lock()

    class Slow(playing.Echo):
        def step(self, text):
            if first.acquire(blocking=False):
                assert all(ended.acquire(timeout=20) for _ in range(5))
            if (result := super().step(text))[2]:
                ended.release()
            return result

    config = make_job(environment={"factory": Slow}, memory={"sampling_tokens": 80})
    assert {episode.ending for episode in Trainer(config).generate().episodes} == {"terminated"}


def test_a_group_shares_its_seed(make_job):
    def note(environments):
        seeds.extend(environment.seed for environment in environments)
        return [0] * 6

    seeds, trainer = [], Trainer(make_job(method=GRPO) | {"rewards": [note]})
    for _ in range(2):
        rollouts = trainer.generate()
        assert rollouts.sequences.prompts[:3] == rollouts.sequences.prompts[:1] * 3
        trainer.update(rollouts)
    assert seeds == [seed for seed in dict.fromkeys(seeds) for _ in range(3)]


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("method", [{}, GRPO], ids=["ppo", "grpo"])
def test_a_killed_run_resumes_bit_for_bit(make_job, method):
    config = make_job(method=method, run={"steps": 3, "save_every": 1})
    onetrunk.train(jobs.changed(config, run={"dir": "whole"}))
    jobs.killed_after(2, config)
    onetrunk.train(config, resume=True)
    found, expected = (together.state_of(run).tensors for run in ("run", "whole"))
    assert_close(dict(found["weights"]), dict(expected["weights"]), atol=0, rtol=0)
    assert jobs.lines("run/samples.jsonl") == jobs.lines("whole/samples.jsonl")


def turns_taken(environments):
    return [environment.turns + environment.seed % 3 for environment in environments]


@pytest.mark.full
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_two_processes_train_as_one_does(make_job, engine):
    optimizer = {"eps": 1e-3, "lr": 1e-2}
    configs = {
        name: make_job(method=method, optimizer=optimizer, generation={"top_k": 20})
        | {"rewards": [turns_taken]}
        for name, method in (("ppo", {}), ("grpo", GRPO))
    }
    together.assert_as_alone([engine], configs)


def test_vllm_plays_episodes(make_job, monkeypatch):
    fake_vllm.install(monkeypatch)
    config = make_job(method=GRPO, sampler={"engine": "vllm", "staleness": 1})
    first, last = onetrunk.train(config | {"rewards": [turns_taken]}).metrics
    assert first["sampler_gap"] < 1e-4 and first["turns"] == last["eval/turns"] == 3


def test_eval_and_generate_play_episodes(make_job, capsys, monkeypatch):
    lines = onetrunk.train(make_job(run={"steps": 1})).metrics
    sample = jobs.lines("run/samples.jsonl")[-1]
    assert sample["ending"] == "terminated" and len(sample["transcript"]) == 6
    assert sample["transcript"][1]["content"] in Path("run/report.html").read_text()
    capsys.readouterr()
    cli.main(["eval", "run", "--json"])
    figures = json.loads(capsys.readouterr().out)["models"][0]["metrics"]
    assert figures["reward"]["value"] == pytest.approx(lines[0]["eval/reward"])
    cli.main(["generate", "run"])
    assert capsys.readouterr().out.count("assistant:") == 3

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another account").absolute()))
    with pytest.raises(SystemExit):
        cli.main(["generate", "run"])
    assert "environment.factory" in capsys.readouterr().err
