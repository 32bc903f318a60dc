"""Starting from what a run saved, and from other sources of weights."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftConfig
from torch.testing import assert_close

import plain
import tiny
from driving import network, perturb, rescored, step, weights
from onetrunk import UsageError

pytestmark = pytest.mark.rotated


@pytest.mark.parametrize("critic", ["shared", "separate"])
@pytest.mark.parametrize("way", tiny.WAYS)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_run_folder_gives_back_the_policy_and_the_critic(make_trainer, family, way, critic):
    first = make_trainer(family, way, method={"critic": critic}, run={"dir": "first"})
    perturb(first)
    first.save()
    second = make_trainer(family, way, method={"critic": critic}, model={"name": "first"})
    sequences = first.generate().sequences
    expected = rescored(first, sequences)
    assert expected.values.abs().max() > 0.01
    assert_close(rescored(second, sequences), expected)

    # The reference is now the trained model, adapter and all, and stays so.
    assert abs(step(second)["kl"]) < 1e-4
    assert_close(rescored(second, sequences, reference=True).logprobs, expected.logprobs)
    assert (rescored(second, sequences).logprobs - expected.logprobs).abs().max() > 1e-3


def test_an_adapter_is_merged_when_training_goes_on_without_lora(make_trainer):
    first = make_trainer(way="lora")
    perturb(first)
    second = make_trainer(model={"name": first.save("adapter")})
    rollouts = first.generate()
    merged = plain.logprobs(plain.load(second.save()), rollouts.sequences)
    assert_close(merged, rollouts.logprobs[rollouts.mask], atol=1e-4, rtol=0)


def test_an_adapter_of_another_rank_is_refused(make_trainer):
    folder = make_trainer(way="lora").save()
    with pytest.raises(UsageError, match=r"model\.lora\.rank: .* has 4, not 8"):
        make_trainer(model={"name": folder, "lora": {"rank": 8}})


def test_lora_targets_and_alpha_are_applied(make_trainer):
    lora = {"rank": 2, "alpha": 3, "targets": ["q_proj"]}
    trainer = make_trainer("llama", model={"lora": lora})
    scales = {n: m.scaling for n, m in trainer.model.named_modules() if hasattr(m, "lora_A")}
    assert [name.rpartition(".")[2] for name in scales] == ["q_proj"] * 3
    assert all(scale == {"default": 1.5} for scale in scales.values())


def test_a_critic_of_another_kind_is_not_loaded(make_trainer, caplog):
    first = make_trainer(method={"critic": "separate"})
    perturb(first)
    second = make_trainer(model={"name": first.save()})
    assert not network(second).value_head.linear.weight.any()
    assert "Starting a new one" in caplog.text


def test_saving_again_replaces_the_model(make_trainer):
    trainer = make_trainer(run={"dir": "run"})
    trainer.save()
    step(trainer)
    assert torch.equal(
        plain.load(trainer.save()).lm_head.weight, trainer.model.lm_head.weight.cpu()
    )
    names = {path.name for path in Path("run").iterdir()}
    assert names == {".lock", "run.json", "config.yaml", "data", "model"}


def test_training_leaves_the_source_folder_untouched(make_trainer, saved_model):
    file = Path(saved_model("gpt2"), "model.safetensors")
    before = file.read_bytes()
    step(make_trainer())
    assert file.read_bytes() == before


def test_random_init_needs_only_a_config_and_follows_the_seed(make_trainer, saved_model):
    shutil.copytree(saved_model("gpt2"), "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    model = {"name": "bare", "random_init": True, "load_kwargs": {"n_layer": 1}}
    first, same, other = (make_trainer(model=model, run={"seed": seed}) for seed in (1, 1, 2))
    assert len(first.model.transformer.h) == 1
    assert_close(weights(first), weights(same), atol=0, rtol=0)
    assert not torch.equal(first.model.lm_head.weight, other.model.lm_head.weight)
    with pytest.raises(UsageError, match=r"model\.name: cannot load .*bare"):
        make_trainer(model={"name": "bare"})


def test_load_kwargs_reach_the_loader(make_trainer):
    trainer = make_trainer(model={"load_kwargs": {"attn_implementation": "eager"}})
    assert trainer.model.config._attn_implementation == "eager"
    with pytest.raises(UsageError, match="no_such_option"):
        make_trainer(model={"load_kwargs": {"no_such_option": 1}})


def test_a_bf16_checkpoint_is_trained_in_fp32(make_trainer, saved_model):
    tiny.model("llama").bfloat16().save_pretrained("half")
    trainer = make_trainer(model={"name": "half", "tokenizer": saved_model("llama")})
    assert {p.dtype for p in network(trainer).parameters()} == {torch.float32}
    with pytest.raises(UsageError, match="tokenizer"):
        make_trainer(model={"name": "half"})


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_an_adapter_on_weights_that_are_stored_nowhere_is_saved_with_them(make_trainer, family):
    earlier = make_trainer(family)
    perturb(earlier)
    trainer = make_trainer(family, "lora", model={"name": earlier.model})
    perturb(trainer)
    rollouts, folder = trainer.generate(), trainer.save("out")
    base = PeftConfig.from_pretrained(folder).base_model_name_or_path
    loaded = plain.logprobs(plain.load(base, folder), rollouts.sequences)
    assert_close(loaded, rollouts.logprobs[rollouts.mask], atol=1e-4, rtol=0)
    moved = make_trainer(family, "lora", model={"name": folder.rename("moved")})
    assert_close(moved.generate().logprobs, rollouts.logprobs, atol=1e-4, rtol=0)


def test_an_adapter_on_a_named_model_is_saved_alone(make_trainer):
    assert not (make_trainer(way="lora").save() / "adapter_base").exists()


def test_a_model_with_loose_adapter_layers_is_refused(make_trainer):
    given = {"name": tiny.model("gpt2"), "tokenizer": tiny.tokenizer()}
    first = make_trainer(way="lora", model=given)
    with pytest.raises(UsageError, match="already holds adapter layers"):
        make_trainer(model={**given, "name": first.model.get_base_model()})
    assert step(make_trainer(way="lora", model={**given, "name": first.model}))["updates"] == 4


def test_saving_over_another_kind_of_model_leaves_none_of_its_weights(make_trainer):
    make_trainer(way="lora").save("out")
    Path("out/notes.txt").write_text("keep")
    trainer = make_trainer()
    perturb(trainer)
    reloaded = make_trainer(model={"name": trainer.save("out")})
    assert_close(reloaded.generate().logprobs, trainer.generate().logprobs)
    assert Path("out/notes.txt").exists()


def test_a_failed_save_leaves_the_earlier_one_whole(make_trainer, monkeypatch):
    trainer = make_trainer()
    before = {path: path.stat().st_mtime_ns for path in trainer.save("out").iterdir()}
    monkeypatch.setattr(trainer.tokenizer, "save_pretrained", lambda folder: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.save("out")
    assert {path: path.stat().st_mtime_ns for path in Path("out").iterdir()} == before


def test_inconsistent_decoding_defaults_do_not_stop_a_save(make_trainer):
    trainer = make_trainer()
    trainer.model.generation_config.temperature = 0.7  # without do_sample
    assert plain.load(trainer.save()).generation_config.temperature == 0.7


@pytest.mark.parametrize("load_kwargs", [{"n_positions": 200}, {"n_layer": "two"}, None])
def test_weights_that_cannot_be_loaded_are_a_usage_error(make_trainer, saved_model, load_kwargs):
    shutil.copytree(saved_model("gpt2"), "copy")
    if load_kwargs is None:
        Path("copy/model.safetensors").write_text("version of a Git LFS pointer")
    with pytest.raises(UsageError, match=r"model\.name: cannot load"):
        make_trainer(model={"name": "copy", "load_kwargs": load_kwargs or {}})
