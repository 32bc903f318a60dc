"""A run that is broken off and resumed is the run that was never broken off."""

import json
import multiprocessing
import os
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

import onetrunk
import tiny
from benchmarks.soak import differences, soak
from driving import budget, step, weights
from jobs import (
    EACH_METHOD,
    assert_resumes,
    changed,
    checkpoints,
    dying_in,
    in_folder,
    job,
    killed_after,
    lines,
    snapshot,
)
from onetrunk import Trainer, UsageError, cli
from onetrunk.training.run_folder import checkpointer

pytestmark = pytest.mark.rotated

_QUICK = {("gpt2", "full"), ("t5", "lora")}


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("method", EACH_METHOD)
@pytest.mark.parametrize(
    "family, way",
    [
        pytest.param(*case, marks=() if case in _QUICK else pytest.mark.full)
        for case in product(["gpt2", "t5"], tiny.WAYS)
    ],
)
def test_every_method_goes_on_exactly(saved_model, method, family, way):
    assert_resumes(job(method, saved_model(family), way))


@pytest.mark.full
@pytest.mark.parametrize(
    "changes",
    [
        {"method": {"critic": "separate"}, "model": {"top_layers": 2}},
        {"model": {"precision": "bf16"}},
        {"model": {"precision": "fp16", "lora": {"rank": 2}}},
        {"model": {"quantization": "nf4", "lora": {"rank": 2}}},
        {"model": {"random_init": True, "top_layers": 1}},
        {"memory": {"offload": ["optimizer", "mask_policy", "reference"]}},
        {"optimizer": {"name": "adamw_8bit"}},
    ],
    ids=str,
)
def test_every_option_goes_on_exactly(saved_model, changes):
    # Wide enough for 8-bit Adam, which keeps small weights' state in fp32.
    assert_resumes(job("nlpo", saved_model("llama", intermediate_size=256), **changes))


@pytest.mark.full
def test_a_critic_from_a_reward_model_goes_on_exactly(saved_model):
    judge = onetrunk.train(job("reward", saved_model("gpt2"), run={"dir": "judge", "steps": 1}))
    changes = {"method": {"critic_from": judge.dir}, "rewards": [{"model": judge.dir}]}
    assert_resumes(job("ppo", saved_model("gpt2"), "lora", **changes))


@pytest.mark.full
@pytest.mark.parametrize("method", EACH_METHOD)
def test_real_kills_in_other_processes_change_nothing(saved_model, method, monkeypatch):
    config = job(method, saved_model("gpt2"), run={"steps": 30, "save_every": 2, "eval_every": 7})
    Path("job.yaml").write_text(yaml.safe_dump(changed(config, data={"cache": False})))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("forkserver")  # so that torch is imported once
    context.set_forkserver_preload(
        ["onetrunk.training.loop", "transformers.models.gpt2.modeling_gpt2"]
    )
    assert soak(["job.yaml"], 3, 0, Path.cwd(), context).total() == 3
    assert differences(Path("whole"), Path("broken")) == []


@pytest.mark.full
def test_a_kill_at_any_rename_is_survived(saved_model, monkeypatch):
    config = job(
        "sft", saved_model("gpt2"), run={"steps": 2, "eval_every": 1, "keep_checkpoints": 1}
    )
    config = changed(config, evaluation={"best": "loss", "best_is": "highest"})
    states, replace = [], os.replace

    def noting(source, target):
        """What is on the disk just now is what a kill would leave."""
        if Path("run").absolute() in Path(target).absolute().parents:
            states.append(shutil.copytree("run", f"killed-{len(states)}"))
        replace(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", noting)
        onetrunk.train(config)
    assert len(states) > 15
    for state in states:
        onetrunk.train(in_folder(config, state), resume=True)
        assert differences(Path(state), Path("run")) == [], state
        assert not [*Path(state).rglob(".unfinished*"), *Path(state).rglob(".saving")]


def test_a_torn_line_and_later_lines_are_written_again(saved_model):
    config = job("ppo", saved_model("gpt2"), run={"save_every": 3, "eval_every": 6})
    killed_after(5, config)
    for log in ("metrics", "samples"):
        with Path(f"run/{log}.jsonl").open("a") as file:
            file.write('{"step": 2, "rew')
    onetrunk.train(config, resume=True)
    assert differences(Path("run"), onetrunk.train(in_folder(config, "whole")).dir) == []


def test_without_a_checkpoint_it_starts_from_the_beginning(saved_model):
    config = job("ppo", saved_model("gpt2"), run={"eval_every": 6})
    killed_after(2, config, resume=True)
    assert checkpoints() == [] and len(lines("run/metrics.jsonl")) == 2
    onetrunk.train(config, resume=True)
    assert differences(Path("run"), onetrunk.train(in_folder(config, "whole")).dir) == []


def test_a_finished_run_is_left_as_it_is(saved_model):
    config = job("nlpo", saved_model("gpt2"))
    first, files = onetrunk.train(config), snapshot("run")
    assert onetrunk.train(config, resume=True) == first
    assert snapshot("run") == files


def test_a_model_without_checkpoints_is_not_replaced(saved_model):
    config = job("sft", saved_model("gpt2"), run={"keep_checkpoints": 0})
    onetrunk.train(config)
    assert not Path("run/checkpoints").exists()
    with pytest.raises(UsageError, match="has no checkpoint, and starting again would replace"):
        onetrunk.train(config, resume=True)


def test_the_last_few_and_the_best_are_kept(saved_model):
    run = {"steps": 9, "save_every": 1, "eval_every": 2, "keep_checkpoints": 3}
    onetrunk.train(job("sft", saved_model("gpt2"), run=run, evaluation={"best_is": "highest"}))
    assert checkpoints() == [2, 7, 8, 9]
    assert json.loads(Path("run/best/evaluation.json").read_text())["step"] == 2


def test_without_save_every_the_clock_decides(saved_model, monkeypatch):
    config = job("sft", saved_model("gpt2"), data={"eval": None}, run={"eval_every": None})
    onetrunk.train(config)
    monkeypatch.setattr(checkpointer, "_SECONDS_BETWEEN_SAVES", 0)
    onetrunk.train(in_folder(config, "slow"))
    assert (checkpoints(), checkpoints("slow")) == ([6], [5, 6])


def test_a_checkpoint_holds_only_what_cannot_be_loaded_again(saved_model):
    onetrunk.train(job("nlpo", saved_model("gpt2"), "lora"))
    folder = Path("run/checkpoints/step-000006")
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    for file in folder.glob("*.safetensors"):
        assert all("lora_" in name or "value_head" in name for name in load_file(file))
    assert not list(Path("run/checkpoints/shared").rglob("*.safetensors"))


@pytest.mark.full
def test_a_large_state_is_spread_over_files(saved_model, monkeypatch):
    monkeypatch.setattr("onetrunk.engine.checkpoint._FILE_BYTES", 50_000)
    assert_resumes(job("ppo", saved_model("gpt2")))
    assert len(list(Path("run/checkpoints/step-000006").glob("optimizer-*"))) > 3


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


_FILES = ["weights-00001.safetensors", "optimizer-00001.safetensors", "state.json", "manifest.json"]


@pytest.mark.parametrize("file", _FILES)
@pytest.mark.parametrize("damage", [_flip_a_bit, Path.unlink, lambda path: os.truncate(path, 40)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(saved_model, caplog, file, damage):
    config = job("sft", saved_model("gpt2"), run={"steps": 3, "save_every": 1, "eval_every": 3})
    onetrunk.train(config)
    shutil.copytree("run", "whole")
    damage(Path("run/checkpoints/step-000003", file))
    onetrunk.train(config, resume=True)
    assert "Passing over run/checkpoints/step-000003, which is damaged" in caplog.text
    shutil.rmtree("run/checkpoints/damaged-step-000003")
    assert differences(Path("run"), Path("whole")) == []


def test_with_every_checkpoint_damaged_or_too_new_nothing_is_touched(saved_model):
    config = job("sft", saved_model("gpt2"), run={"steps": 1})
    onetrunk.train(config)
    manifest = Path("run/checkpoints/step-000001/manifest.json")
    for text, message in [("", "Every checkpoint"), ('{"format_version": 2}', "format 2.*Upgrade")]:
        manifest.write_text(text)
        files = snapshot("run")
        with pytest.raises(UsageError, match=message):
            onetrunk.train(config, resume=True)
        assert snapshot("run") == files


def test_a_best_model_that_a_kill_cut_short_is_written(saved_model):
    config = job("sft", saved_model("gpt2"), evaluation={"best_is": "highest"})
    with dying_in(checkpointer.Checkpointer, "_save_best", lambda _: True):
        onetrunk.train(config)
    onetrunk.train(config, resume=True)
    assert differences(Path("run"), onetrunk.train(in_folder(config, "whole")).dir) == []


@pytest.mark.full
def test_more_steps_continue_a_constant_schedule_exactly(saved_model, caplog):
    config = job("ppo", saved_model("gpt2"), optimizer={"schedule": "constant"})
    onetrunk.train(changed(config, run={"steps": 4}))
    onetrunk.train(config, resume=True)
    assert "now has 6 steps, not 4. The learning rate is constant" in caplog.text
    onetrunk.train(changed(config, run={"dir": "whole", "save_every": 4}))
    assert differences(Path("run"), Path("whole")) == []
    with pytest.raises(UsageError, match="would end at step 5"):
        onetrunk.train(changed(config, run={"steps": 5}), resume=True)


def test_more_steps_stretch_a_schedule_and_say_so(saved_model, caplog):
    config = job("sft", saved_model("gpt2"), optimizer={"schedule": "linear", "lr": 0.008})
    killed_after(2, changed(config, run={"steps": 4}))
    run = onetrunk.train(changed(config, run={"steps": 8}), resume=True)
    assert "step 3 has a learning rate of 0.006 in place of 0.004" in caplog.text
    assert [line["lr"] for line in run.metrics[:4]] == pytest.approx([0.008, 0.006, 0.006, 0.005])


def test_the_plan_is_reused_while_it_fits(saved_model, caplog, monkeypatch):
    config = job("ppo", saved_model("gpt2"))
    trainer = Trainer(config)
    own = budget(trainer).plan
    budget(trainer).plan = smaller = type(own)(**vars(own) | {"micro_batch_tokens": 60})
    step(trainer)
    trainer.checkpoint()
    trainer.close()

    def resumed_plan(**memory):
        resumed = Trainer(changed(config, memory=memory), resume=True)
        resumed.close()
        return budget(resumed).plan

    assert resumed_plan(limit="20GiB") == smaller and "new way" not in caplog.text
    assert resumed_plan(head_tokens=9).head_tokens == 9 and "new way" in caplog.text
    fits = property(lambda forecast: forecast.plan != smaller)
    monkeypatch.setattr("onetrunk.engine.memory.planner.Forecast.fits", fits)
    assert resumed_plan() == own


def test_a_hand_written_loop_resumes(saved_model):
    config = job("nlpo", saved_model("gpt2"), "top_layers")
    first = Trainer(config, resume=True)
    for _ in range(3):
        step(first)
    assert first.checkpoint() == Path("run/checkpoints/step-000003")
    first.close()
    with pytest.raises(UsageError, match="closed"):
        first.save()
    second = Trainer(config, resume=True)
    assert second.step == 3
    assert [step(second), step(second)] == [step(first), step(first)]
    assert_close(weights(second), weights(first), atol=0, rtol=0)


def test_a_random_start_is_not_drawn_again(saved_model, monkeypatch):
    config = job("ppo", saved_model("gpt2"), "top_layers", model={"random_init": True})
    killed_after(2, config)
    onetrunk.train(in_folder(config, "whole"))
    monkeypatch.setattr("onetrunk.training.base.set_seed", lambda _: torch.manual_seed(99))
    onetrunk.train(config, resume=True)
    assert differences(Path("run"), Path("whole")) == []


def test_a_run_is_found_by_its_folder_its_config_or_its_number(saved_model, capsys):
    config = job("sft", saved_model("gpt2"), run={"dir": None, "steps": 1})
    Path("job.yaml").write_text(yaml.safe_dump(config))
    cli.main(["train", "job.yaml"])
    cli.main(["train", "job.yaml"])
    cli.main(["train", "job.yaml", "--resume", "--run.steps", "2"])
    assert "Resuming runs/sft-2 after step 1 of 2." in capsys.readouterr().out
    Path("runs/sft-1").rename("moved")
    cli.main(["train", "moved", "--run.steps", "3", "--resume"])
    cli.main(["train", "--resume", "moved/config.yaml", "--run.steps=4"])
    assert [len(lines(f"{run}/metrics.jsonl")) for run in ("runs/sft-2", "moved")] == [2, 4]
    assert not Path("runs/sft-1").exists()


def test_without_a_folder_the_latest_run_goes_on_and_none_is_wiped(saved_model):
    config = job("sft", saved_model("gpt2"), run={"dir": None, "eval_every": 6})
    killed_after(1, in_folder(config, "runs/sft-2"))
    files = snapshot("runs/sft-2")
    killed_after(3, changed(config, run={"save_every": 1}), resume=True)
    assert onetrunk.train(config, resume=True).dir == Path("runs/sft-3")
    assert snapshot("runs/sft-2") == files


def test_a_last_step_that_is_trained_again_is_saved_again(saved_model):
    def noisy_vowels(completions):
        return [len(text) for text in completions]

    config = job("ppo", saved_model("gpt2"), run={"steps": 2, "save_every": 1})
    first = snapshot(onetrunk.train(config).dir / "model")
    shutil.rmtree("run/checkpoints/step-000002")
    onetrunk.train(changed(config, rewards=[noisy_vowels]), resume=True)
    assert (
        Path("run/model/model.safetensors").read_bytes()
        != first[Path("run/model/model.safetensors")]
    )


def test_an_unreadable_checkpoint_or_a_later_folder_is_left_alone(saved_model, monkeypatch):
    def stale(_path):
        raise OSError(116, "Stale file handle")

    config = job("sft", saved_model("gpt2"), run={"steps": 2, "save_every": 1})
    onetrunk.train(config)
    monkeypatch.setattr("onetrunk.engine.checkpoint.checksum", stale)
    with pytest.raises(UsageError, match=r"Cannot read .*Stale file handle"):
        onetrunk.train(config, resume=True)
    Path("run/run.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="later version"):
        onetrunk.train(config, resume=True)
    assert checkpoints() == [1, 2]
