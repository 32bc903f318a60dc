"""`onetrunk export`, and checkpoints as models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoTokenizer

import onetrunk
import tiny
from jobs import changed, in_folder, job, killed_after, snapshot
from onetrunk import Trainer, cli
from onetrunk.config.schema import METHODS

IDS = torch.tensor([[tiny.BOS, *tiny.ids_of("the cat"), tiny.EOS]])


def run(*arguments):
    cli.main(list(map(str, arguments)))


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    return capsys.readouterr().err


def tensors(folder):
    files = Path(folder).rglob("*.safetensors")
    return {str(file.relative_to(folder)): load_file(file) for file in files}


def assert_exports_as_if_it_had_ended_there(make):
    def config(**changes):
        return changed(make(), optimizer={"schedule": "constant"}, run=changes)

    onetrunk.train(config(save_every=3, keep_checkpoints=9))
    ended = onetrunk.train(config(steps=3, dir="ended")).dir / "model"
    shutil.rmtree("run/data")
    run("export", "run", "out", "--checkpoint", 3)
    assert_close(tensors("out"), tensors(ended), atol=0, rtol=0)
    assert {p.name for p in Path("out").iterdir()} == {p.name for p in ended.iterdir()} - {
        "step.json"
    }
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in ("out", ended))
    assert ours.init_kwargs["onetrunk_text_format"] == theirs.init_kwargs["onetrunk_text_format"]
    assert (ours("a b"), ours.chat_template) == (theirs("a b"), theirs.chat_template)


IN_CI = {"ppo": "lora", "nlpo": "top_layers", "reward": "lora", "ilql": "top_layers"}


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize(
    "method, family, way",
    [
        pytest.param(
            method, family, way, marks=() if IN_CI.get(method) == way else pytest.mark.full
        )
        for method in METHODS
        for family, way in [("gpt2", "lora"), ("t5", "top_layers"), ("t5", "full")]
    ],
)
def test_a_checkpoint_exports_as_the_model_of_its_step(saved_model, method, family, way):
    assert_exports_as_if_it_had_ended_there(lambda: job(method, saved_model(family), way))


@pytest.mark.full
@pytest.mark.parametrize(
    "method, changes",
    [
        ("ppo", {"method": {"critic": "separate"}}),
        ("sft", {"model": {"precision": "bf16", "top_layers": 1}}),
        pytest.param("sft", {"model": {"quantization": "nf4", "lora": {}}}, marks=pytest.mark.full),
        ("reward", {"model": {"quantization": "nf4", "lora": {}}}),
        pytest.param("ppo", {"model": {"random_init": True, "lora": {}}}, marks=pytest.mark.full),
        ("reward", {"model": {"random_init": True, "top_layers": 1}}),
    ],
    ids=str,
)
def test_so_it_does_under_each_option(saved_model, method, changes):
    assert_exports_as_if_it_had_ended_there(lambda: job(method, saved_model("llama"), **changes))


@pytest.mark.full
@pytest.mark.parametrize(
    "method, way",
    [
        ("ppo", "top_layers"),
        ("reward", "lora"),
        pytest.param("ppo", "lora", marks=pytest.mark.full),
        pytest.param("reward", "top_layers", marks=pytest.mark.full),
    ],
)
def test_so_it_does_for_a_model_that_was_an_object(method, way):
    def make():
        return changed(job(method, tiny.model("gpt2"), way), model={"tokenizer": tiny.tokenizer()})

    assert_exports_as_if_it_had_ended_there(make)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize(
    "family, choice",
    [
        ("gpt2", "model"),
        ("t5", "last"),
        pytest.param("gpt2", "last", marks=pytest.mark.full),
        pytest.param("t5", "model", marks=pytest.mark.full),
    ],
)
def test_a_merged_adapter_needs_no_peft(saved_model, family, choice):
    onetrunk.train(job("ppo", saved_model(family), "lora"))
    run("export", "run", "out", "--merge", "--checkpoint", choice)
    kind = tiny.auto_class(AutoConfig.from_pretrained("out"))
    merged, report = kind.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and not Path("out/adapter_config.json").exists()
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if family == "t5" else {})
    base = kind.from_pretrained(saved_model(family))
    untrained = base(**inputs).logits
    expected = PeftModel.from_pretrained(base, "run/model")(**inputs).logits
    assert_close(merged(**inputs).logits, expected, atol=1e-4, rtol=0)
    assert (expected - untrained).abs().max() > 0.01
    assert_close(tensors("out/critic"), tensors("run/model/critic"))


@pytest.mark.parametrize("source", ["run", "run/best", "run/checkpoints/step-000006"])
def test_an_export_outlives_its_run(saved_model, source):
    onetrunk.train(job("sft", saved_model("gpt2"), "lora", model={"random_init": True}))
    expected = AutoPeftModelForCausalLM.from_pretrained("run/model")(IDS).logits
    Path("out").mkdir()
    run("export", source, "out")
    shutil.rmtree("run")
    assert_close(AutoPeftModelForCausalLM.from_pretrained("out")(IDS).logits, expected)


def test_a_moved_base_can_be_named_and_another_is_refused(saved_model, capsys):
    shutil.copytree(saved_model("gpt2"), "base")
    killed_after(2, job("sft", "base", "lora"))
    Path("base").rename("moved")
    assert "no such folder" in refusal(capsys, "export", "run", "out")
    other = saved_model("gpt2", n_positions=64)
    assert "base has changed" in refusal(capsys, "export", "run", "out", "--model.name", other)
    assert not Path("out").exists()
    run("export", "run", "out", "--model.name", "moved")
    assert AutoPeftModelForCausalLM.from_pretrained("out")(IDS).logits.isfinite().all()


def test_mistakes_are_named_and_nothing_is_overwritten(saved_model, capsys):
    onetrunk.train(job("sft", saved_model("gpt2")))
    files = snapshot("run")
    for arguments, message in [
        (["run", "run/best"], "exists"),
        (["run", "run/model/copy"], "is inside"),
        ([saved_model("gpt2"), "out"], "is not a run folder"),
        (["run", "out", "--checkpoint", "5"], "Choose from: model, best, 4, 6, last"),
        (["run/best", "out", "--checkpoint", "6"], "is a part of one"),
        (["run", "out", "--model.name", "run"], "is a model already"),
        (["run", "out", "--optimizer.lr", "1"], "not a setting"),
    ]:
        assert message in refusal(capsys, "export", *arguments)
    assert snapshot("run") == files and not Path("out").exists()


def test_any_checkpoint_is_evaluated_in_one_call(saved_model, capsys):
    metrics = onetrunk.train(job("sft", saved_model("gpt2"))).metrics
    capsys.readouterr()
    flags = ["--data", "run/data/eval.jsonl", "--metrics", "perplexity", "--json"]
    run("eval", "run", "--checkpoint", 4, *flags)
    (model,) = json.loads(capsys.readouterr().out)["models"]
    assert model["metrics"]["loss"]["value"] == pytest.approx(metrics[3]["eval/loss"], rel=1e-5)


def test_a_run_without_a_model_or_with_an_old_one_gives_its_newest_weights(saved_model, capsys):
    config = job("sft", saved_model("gpt2"))
    killed_after(2, config)
    run("generate", "run", "a")
    with pytest.raises(onetrunk.UsageError, match="has not saved its model"):
        Trainer(in_folder(changed(config, model={"name": "run"}), "next"))
    onetrunk.train(changed(config, run={"steps": 3}), resume=True)
    killed_after(4, config, resume=True)
    run("export", "run", "out")
    run("export", "run", "newest", "--checkpoint", 4)
    assert_close(tensors("out"), tensors("newest"), atol=0, rtol=0)
    with pytest.raises(
        onetrunk.UsageError, match="has reached step 4, but its model is from step 3"
    ):
        Trainer(in_folder(changed(config, model={"name": "run"}), "next"))


def test_an_adapter_is_refused_on_a_base_that_has_trained_on(saved_model, capsys):
    first = job("sft", saved_model("gpt2"), run={"dir": "first", "steps": 2})
    onetrunk.train(first)
    onetrunk.train(job("sft", "first", "lora"))
    onetrunk.train(changed(first, run={"steps": 3}), resume=True)
    for command in (["export", "run", "out", "--merge"], ["generate", "run", "a"]):
        assert "was trained on other weights" in refusal(capsys, *command)
    Path("run/model/adapter_base.json").unlink()
    run("export", "run", "out", "--merge")


def test_a_model_that_a_kill_left_half_written_does_not_count(saved_model):
    killed_after(2, job("sft", saved_model("gpt2")))
    Path("run/model/.saving").mkdir(parents=True)
    Path("run/model/model.safetensors").write_text("half")
    run("export", "run", "out")
    assert_close(tensors("out"), tensors("run/best"))
