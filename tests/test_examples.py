"""The files in examples/, on a tiny model."""

import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

import chatting
import jobs
import learning
from onetrunk import cli

EXAMPLES = Path(__file__).parents[1] / "examples"


def main_of(script):
    return runpy.run_path(str(EXAMPLES / script))["main"]


def on_tiny(model, lr):
    return {
        "model": {"model_path": model, "num_layers_unfrozen": -1},
        "tokenizer.tokenizer_path": model,
        "optimizer.kwargs.lr": lr,
    }


def test_own_rewards_read_a_column_and_their_args(saved_model):
    job = str(EXAMPLES / "own_reward.yaml")
    cli.main(["train", job, "--model.name", saved_model("gpt2"), "--run.steps", "1"])
    for sample in jobs.lines(Path("runs/ppo-1/samples.jsonl")):
        assert sample["reward/NearLength"] == -abs(len(sample["completion"].split()) - 8) / 8
        total = sample["reward/on_topic"] + sample["reward/NearLength"] / 2
        assert sample["reward"] == pytest.approx(total)


def test_the_own_method_trains_from_its_config(saved_model):
    job = str(EXAMPLES / "own_method.yaml")
    cli.main(["train", job, "--model.name", saved_model("gpt2"), "--run.steps", "1"])
    (line,) = jobs.lines(Path("runs/rwr-1/metrics.jsonl"))
    assert 1 / 8 < line["top_share"] <= 1 and line["grad_norm"] > 0


@pytest.mark.full
def test_the_own_method_learns(make_trainer):
    task = learning.task(3e-3, name=f"{EXAMPLES}/own_method.py:RWRConfig")
    del task["method"]["kl"]
    assert learning.gap_closed(make_trainer(rewards=[learning.share_of_vowels], **task), 25) > 0.8


def test_the_own_loop_gives_every_prompt_a_turn_and_saves(saved_model, capsys):
    main_of("own_loop.py")(saved_model("gpt2"))
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert "the film was" in first and "we went to" in second
    assert Path("runs/grpo-1/model/adapter_model.safetensors").is_file()


def test_a_game_of_gem_is_played_with_its_suffixes(monkeypatch):
    def make(env_id):
        steps, info = [], {"suffix": "Next?"}

        def reset(seed):
            steps[:] = [("Right.", 1, True, False, info), ("Higher.", 0, False, False, info)]
            return env_id, info

        return SimpleNamespace(reset=reset, step=lambda _: steps.pop())

    monkeypatch.setitem(sys.modules, "gem", gem := ModuleType("gem"))
    gem.make = make
    flags = f"--model.name {chatting.save_model('chat')} --method.rollouts 8 --run.steps 1"
    cli.main(["train", str(EXAMPLES / "gem_game.yaml"), *flags.split(), "--evaluation.max_rows=1"])
    sample = jobs.lines(Path("runs/grpo-1/samples.jsonl"))[-1]
    assert sample["prompt"][-1]["content"] == "game:GuessTheNumber-v0-easy\nNext?"
    assert [turn["content"] for turn in sample["transcript"][1::2]] == ["Higher.\nNext?", "Right."]
    assert sample["reward"] == 1


@pytest.mark.full
def test_the_trlx_ppo_script_learns(saved_model):
    trainer = main_of("trlx_ppo.py")(
        on_tiny(saved_model("gpt2"), 3e-3) | {"scheduler.kwargs.eta_min": 3e-3}
    )
    first, *_, last = trainer.run.metrics
    assert first["eval/initial/reward"] < 0.25 and last["eval/reward"] > 0.8

    trainer.save_pretrained("kept")
    inputs = trainer.tokenizer(["so far"], return_tensors="pt")
    ids = trainer.generate(**inputs, do_sample=False)
    again = AutoModelForCausalLM.from_pretrained("kept").generate(**inputs, max_new_tokens=6)
    assert ids.tolist() == again.tolist()
    assert set(ids[0, -6:].tolist()) <= learning.VOWELS


def test_the_trlx_ilql_script_trains(saved_model):
    trainer = main_of("trlx_ilql.py")(on_tiny(saved_model("gpt2"), 3e-3) | {"train.total_steps": 2})
    assert {"q_loss", "eval/metrics/vowels"} <= trainer.run.metrics[-1].keys()


@pytest.mark.full
def test_the_trlx_ilql_script_learns(saved_model):
    trainer = main_of("trlx_ilql.py")(on_tiny(saved_model("gpt2"), 3e-3))
    first, *_, last = trainer.run.metrics
    assert first["eval/initial/metrics/vowels"] < 0.6  # of 2; the data has 0.38
    assert last["eval/metrics/vowels"] > 1.6
