"""The README.md of a saved model."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

import onetrunk
import tiny
from jobs import changed, job
from onetrunk import Trainer, cli
from onetrunk.config.load import load_config
from onetrunk.training.run_folder.card import write_card

CHAT = [{"role": "user", "content": "why"}]


def trained(method, base, way="full", **changes):
    config = changed(job(method, base, way, **changes), run={"steps": 2, "eval_every": 1})
    return onetrunk.train(config)


def card(folder):
    return ModelCard.load(Path(folder, "README.md"))


def run_snippet(folder, monkeypatch):
    """Returns its variables."""
    (snippet,) = re.findall(r"```python\n(.*?)\n```", card(folder).text, re.DOTALL)
    with monkeypatch.context() as inside:
        inside.chdir(folder)
        exec(snippet, variables := {})
    return variables


@pytest.mark.parametrize(
    "family, way, model",
    [
        ("gpt2", "full", {}),
        ("gpt2", "lora", {}),
        ("gpt2", "lora", {"random_init": True}),
        ("t5", "top_layers", {}),
        ("t5", "lora", {}),
    ],
)
def test_the_snippet_loads_what_was_trained(saved_model, monkeypatch, capsys, family, way, model):
    data = {"template": "say {prompt}:\n{completion}"}
    # transformers' own cache has only as many layers as a T5's encoder.
    base = saved_model("t5", num_decoder_layers=2) if family == "t5" else saved_model(family)
    trainer = Trainer(job("sft", base, way, model=model, data=data))
    trainer.update()
    shutil.move(trainer.save(), "moved")
    capsys.readouterr()
    found = run_snippet("moved", monkeypatch)
    ids, output, tokenizer = found["ids"], found["output"], found["tokenizer"]
    assert ids[0].tolist() == trainer.tokenizer.encode("say Your prompt:\n")
    reply = output[0] if family == "t5" else output[0, ids.shape[1] :]
    assert capsys.readouterr().out == tokenizer.decode(reply, skip_special_tokens=True) + "\n"
    inputs = {"input_ids": ids, "labels": ids}
    wanted = trainer.model(**{k: v.to(trainer.device) for k, v in inputs.items()}).logits
    torch.testing.assert_close(found["model"](**inputs).logits, wanted.cpu())

    keys = card("moved").data
    assert keys.library_name == ("peft" if way == "lora" else "transformers")
    assert (keys.pipeline_tag, keys.base_model, keys.datasets) == ("text-generation", None, None)
    assert ("text2text-generation" in keys.tags) == (family == "t5")
    assert "More Information Needed" not in card("moved").text


def test_a_chat_model_is_shown_a_chat(saved_model, monkeypatch):
    rows = [{"messages": [*CHAT, {"role": "assistant", "content": "so"}]}] * 4
    run = trained("sft", saved_model("gpt2", chats=True), data={"train": rows, "eval": rows})
    found = run_snippet(run.dir / "model", monkeypatch)
    assert "<assistant>" in found["tokenizer"].decode(found["ids"][0])


@pytest.mark.parametrize("family, way, chats", [("gpt2", "lora", True), ("t5", "full", False)])
def test_a_reward_models_snippet_prints_the_score_that_onetrunk_gives(
    saved_model, monkeypatch, capsys, family, way, chats
):
    rows = [row | {"prompt": CHAT} for row in tiny.PAIRS] if chats else tiny.PAIRS
    base = saved_model(family, chats=chats)
    model = trained("reward", base, way, data={"train": rows, "eval": rows}).dir
    capsys.readouterr()
    run_snippet(model / "model", monkeypatch)
    printed = float(capsys.readouterr().out)
    prompt = [{"role": "user", "content": "Your prompt"}] if chats else "Your prompt"
    policy = Trainer(
        job("ppo", saved_model("gpt2"), rewards=[{"model": model}], run={"dir": "policy"})
    )
    rollouts = policy.generate([{"prompt": prompt}])
    rollouts.completions[:] = ["A reply"] * len(rollouts.completions)
    assert printed == pytest.approx(float(policy.score(rollouts).total[0]), abs=1e-5)
    keys = card(model / "model").data
    assert (keys.library_name, keys.pipeline_tag) == ("transformers", "text-classification")


def test_the_card_tells_of_its_own_step(saved_model, tmp_path):
    run = trained("ppo", saved_model("gpt2"))
    first, last = run.metrics
    text = card("run/model").text
    for part in (
        "trained by `ppo`",
        "after step 2 of 2",
        "| the function `noisy_vowels` | 1 |",
        f"| `reward` | {first['eval/initial/reward']:.4g} | {last['eval/reward']:.4g} |",
        f"| `entropy` | {last['entropy']:.4g} |",
        "| `optimizer.lr` | 0.003 |",
        "| `method.kl.target` | 0.05 |",
    ):
        assert part in text
    assert str(tmp_path.parent) not in text and str(Path(__file__).parent) not in text
    best = run.metrics[json.loads(Path("run/best/evaluation.json").read_text())["step"] - 1]
    assert f"after step {best['step']}. Of the steps evaluated" in card("run/best").text
    assert f"{best['eval/reward']:.4g} |" in card("run/best").text


@pytest.mark.parametrize("way", ["full", "lora"])
def test_a_trainer_writes_the_card_wherever_it_saves(saved_model, way):
    trainer = Trainer(changed(job("sft", saved_model("gpt2"), way), run={"steps": 2}))
    trainer.save("mine")
    trainer.update()
    assert "after step 1 of 2" in card(trainer.save("mine")).text
    assert card("mine").content == card(trainer.save()).content


@pytest.mark.parametrize("way", ["full", "lora"])
def test_a_trainer_leaves_the_users_own_readme(saved_model, way):
    Path("README.md").write_bytes(b"My own words, caf\xe9.")
    Trainer(job("sft", saved_model("gpt2"), way)).save(".")
    assert Path("README.md").read_bytes() == b"My own words, caf\xe9."


def written(saved_model, lines=(), **changes):
    shutil.copytree(saved_model("gpt2"), "out")
    write_card(Path("out"), load_config(job("ppo", "org/base", **changes)), {"step": 1}, lines)
    return card("out")


def test_each_source_of_a_list_is_named(saved_model):
    found = written(saved_model, data={"train": ["org/set", {"name": "org/other", "weight": 2}]})
    assert found.data.datasets == ["org/set", "org/other"]
    assert "on `org/set` and `org/other`." in found.text


def test_hub_ids_go_into_the_front_matter(saved_model):
    data = {"train": {"name": "org/set", "split": "train"}, "eval": "org/other"}
    assert written(saved_model, data=data).data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "base_model": "org/base",
        "datasets": ["org/set", "org/other"],
        "tags": ["onetrunk", "ppo"],
    }


def test_nothing_private_is_named(saved_model):
    rewards = [
        {"url": "http://private.invalid", "token_env": "ONETRUNK_PRIVATE"},
        {"model": "/private/judge/model", "weight": 0.5},
        {"function": "/private/own.py:score", "args": {"key": "private"}},
    ]
    found = written(
        saved_model,
        model={"name": "/private/base", "load_kwargs": {"token": "private"}},
        method={"critic": "separate", "critic_from": "/private/judge"},
        data={"train": "/private/rows.csv", "eval": ["private"]},
        rewards=rewards,
        run={"dir": "/private/run"},
    )
    assert "private" not in found.content.lower()
    assert (found.data.base_model, found.data.datasets) == (None, None)
    for part in ("model `base`", "data `rows.csv`", "a reward server", "`judge/model` | 0.5"):
        assert part in found.text


def test_odd_names_and_missing_figures_keep_the_tables_whole(saved_model):
    lines = [{"step": 1, "reward/a|b`\n<img>": None, "loss": 2.0}, {"step": 2, "loss": 3.0}]
    text = written(saved_model, lines).text
    assert "| `reward/a\\|b  <img>` | - |\n| `loss` | 2 |\n" in text


def test_an_export_has_the_card_of_what_it_holds(saved_model, monkeypatch):
    trained("ilql", saved_model("gpt2"), "lora", run={"save_every": 1})
    cli.main(["export", "run", "early", "--checkpoint", "1"])
    assert "after step 1 of 2" in card("early").text and "step 2" not in card("early").text
    assert card("early").data.library_name == "peft" and "Q heads" in card("early").text

    cli.main(["export", "run", "merged", "--merge"])
    assert "after step 2 of 2" in card("merged").text and "peft" not in card("merged").content
    assert type(run_snippet("merged", monkeypatch)["model"]).__name__ == "GPT2LMHeadModel"
    settings = [card(folder).text.partition("## Settings")[2] for folder in ("merged", "run/model")]
    assert settings[0] == settings[1]

    Path("run/model/README.md").write_text("My own words.")
    cli.main(["export", "run", "copied"])
    assert Path("copied/README.md").read_text() == "My own words."
