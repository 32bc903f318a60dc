"""Signals, failing rewards, full disks, steps that are not finite, and folders that are in use."""

import math
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.testing import assert_close
from transformers import set_seed

import onetrunk
from benchmarks.soak import differences
from driving import network, step
from jobs import changed, checkpoints, in_folder, job, killed_after, lines, noisy_vowels, snapshot
from onetrunk import Trainer, TrainingError, UsageError, cli
from onetrunk.config.schema import METHODS
from onetrunk.engine.backends.base import Engine
from onetrunk.training.run_folder import signals

pytestmark = pytest.mark.rotated


def at_call(number, action, function=noisy_vowels):
    calls = count(1)

    def noisy_vowels(completions):
        scores = function(completions)
        if next(calls) == number:
            action()
        return scores

    return noisy_vowels


def assert_ends_as_if_unbroken(config):
    onetrunk.train(config, resume=True)
    whole = onetrunk.train(in_folder(config, "whole")).dir
    assert [name for name in differences(Path("run"), whole) if "checkpoints" not in name] == []


def fail():
    raise ZeroDivisionError("mine")


@pytest.mark.full
# The reward is called for: an evaluation, step 1, step 2, an evaluation, step 3, step 4, ...
@pytest.mark.parametrize("call, saved", [(3, 1), (4, 2), (6, 3), (10, 6)])
def test_a_reward_that_raises_leaves_its_traceback_and_a_checkpoint(saved_model, call, saved):
    config = job("ppo", saved_model("gpt2"))
    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        onetrunk.train(changed(config, rewards=[at_call(call, fail)]))
    assert caught.traceback[-1].name == "fail"
    assert checkpoints()[-1] == saved
    assert_ends_as_if_unbroken(config)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize(
    "number, raised", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_before_the_update_stops_at_once(saved_model, caplog, number, raised):
    config, handler = job("nlpo", saved_model("gpt2")), signal.getsignal(number)
    twice = at_call(6, lambda: [signal.raise_signal(number) for _ in range(2)])
    with pytest.raises(raised):
        onetrunk.train(changed(config, rewards=[twice]))
    assert checkpoints()[-1] == 3 and signal.getsignal(number) is handler
    assert "--resume goes on from step 3" in caplog.text
    assert_ends_as_if_unbroken(config)


@contextmanager
def after_update(number, action):
    original, calls = Engine.step, count(1)

    def stepping(engine, lr):
        norm = original(engine, lr)
        if next(calls) == number:
            action()
        return norm

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "step", stepping)
        yield


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("method, update", [("ppo", 14), ("sft", 4), ("reward", 4)])
def test_a_signal_in_an_update_lets_it_end(saved_model, method, update):
    config = job(method, saved_model("gpt2"))
    with (
        after_update(update, lambda: signal.raise_signal(signal.SIGTERM)),
        pytest.raises(SystemExit),
    ):
        onetrunk.train(config)
    assert checkpoints()[-1] == 4 and len(lines("run/metrics.jsonl")) == 3  # not yet evaluated
    assert_ends_as_if_unbroken(config)


def test_half_an_update_is_never_a_checkpoint(saved_model):
    config = job("ppo", saved_model("gpt2"))
    with after_update(14, fail), pytest.raises(ZeroDivisionError):
        onetrunk.train(config)
    assert checkpoints() == [2]
    assert_ends_as_if_unbroken(config)


def test_a_second_ctrl_c_does_not_wait_for_the_update(saved_model, monkeypatch):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", -1)
    twice = after_update(14, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with twice, pytest.raises(KeyboardInterrupt):
        onetrunk.train(job("ppo", saved_model("gpt2")))
    assert checkpoints() == [2]


def test_a_reward_can_end_its_worker_processes(saved_model):
    def time_out():
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        worker.start()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM

    assert (
        len(onetrunk.train(job("ppo", saved_model("gpt2"), rewards=[at_call(2, time_out)])).metrics)
        == 6
    )


def test_a_run_that_stopped_in_its_last_evaluation_finishes_once(saved_model):
    config = job("ppo", saved_model("gpt2"), run={"steps": 2})
    with pytest.raises(ZeroDivisionError):
        onetrunk.train(changed(config, rewards=[at_call(4, fail)]))
    onetrunk.train(config, resume=True)
    onetrunk.train(changed(config, rewards=[at_call(1, fail)]), resume=True)
    assert_ends_as_if_unbroken(changed(config, run={"steps": 2}))


def test_a_stage_that_starts_from_a_stopped_run_is_warned(saved_model, caplog):
    with pytest.raises(ZeroDivisionError):
        onetrunk.train(job("ppo", saved_model("gpt2"), rewards=[at_call(3, fail)]))
    Trainer(job("sft", "run", run={"dir": "next"}))
    assert "is from step 1 of 6" in caplog.text


def test_training_works_outside_the_main_thread(saved_model):
    with ThreadPoolExecutor() as pool:
        assert (
            len(pool.submit(onetrunk.train, job("sft", saved_model("gpt2"))).result().metrics) == 6
        )


@pytest.mark.full
@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.full)]
)
def test_the_command_holds_its_folder_and_exits_with_the_signal(saved_model, number):
    config = job("sft", saved_model("gpt2"), run={"steps": 10**6, "eval_every": None})
    Path("job.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "onetrunk", "train", "job.yaml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            while process.poll() is None and not Path("run/metrics.jsonl").exists():
                time.sleep(0.05)
            for flags in ({}, {"resume": True}, {"overwrite": True}):
                with pytest.raises(UsageError, match="another run is using run"):
                    onetrunk.train(config, **flags)
        finally:
            process.send_signal(number)
        errors = process.communicate()[1].decode()
    assert process.returncode == 128 + number and "Traceback" not in errors
    assert checkpoints() == [lines("run/metrics.jsonl")[-1]["step"]]


def test_a_run_is_replaced_only_on_request_and_after_the_checks(saved_model):
    config = job("sft", saved_model("gpt2"))
    onetrunk.train(config)
    Path("run/data/mine.txt").write_text("keep")
    files = snapshot("run")
    for other, flags, message in [
        (config, {}, "--resume.*--overwrite"),
        (config, {"resume": True, "overwrite": True}, "Choose one"),
        (changed(config, data={"train": "absent.csv"}), {"overwrite": True}, "absent.csv"),
        (changed(config, model={"name": "run"}), {"overwrite": True}, "which this run reads"),
    ]:
        with pytest.raises(UsageError, match=message):
            onetrunk.train(other, **flags)
        assert snapshot("run") == files
    onetrunk.train(changed(config, run={"steps": 1}), overwrite=True)
    assert checkpoints() == [1] and len(lines("run/metrics.jsonl")) == 1
    assert Path("run/data/mine.txt").exists()


def test_overwriting_spares_the_original_of_a_copy_and_what_the_run_reads(saved_model):
    config = job("sft", saved_model("gpt2"), run={"steps": 1})
    onetrunk.train(config)
    onetrunk.train(job("sft", "run", "lora", run={"dir": "adapter", "steps": 1}))
    shutil.copytree("run", "copy")
    files = snapshot("run")
    cli.main(["train", "copy", "--overwrite", "--run.steps", "2"])
    inputs = [{"data": {"train": name}} for name in ("run/samples.jsonl", "r*/metrics.jsonl")]
    for changes in ({"model": {"name": "adapter"}}, *inputs):
        with pytest.raises(UsageError, match="which this run reads"):
            onetrunk.train(changed(config, **changes), overwrite=True)
    assert snapshot("run") == files and checkpoints("copy") == [2]


@pytest.mark.parametrize("flag", ["resume", "overwrite"])
def test_no_flag_replaces_a_folder_that_is_not_a_run(saved_model, flag):
    Path("run/checkpoints").mkdir(parents=True)
    with pytest.raises(UsageError, match="holds checkpoints, and is not a run folder"):
        onetrunk.train(job("sft", saved_model("gpt2")), **{flag: True})
    assert [path.name for path in Path("run").iterdir()] == ["checkpoints"]


def test_a_refused_run_leaves_no_folder(saved_model):
    for folder in (None, "deep/run"):
        with pytest.raises(UsageError):
            onetrunk.train(job("sft", saved_model("gpt2"), data={"train": []}, run={"dir": folder}))
    assert list(Path().iterdir()) == []


@contextmanager
def files_up_to(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_full_disk_leaves_the_last_checkpoint_whole(saved_model):
    config = job("ppo", saved_model("gpt2"), run={"keep_checkpoints": 1, "save_every": 2})
    killed_after(2, config)
    kept = snapshot("run/checkpoints") | snapshot("run/best")
    message = "Cannot write run/checkpoints/step-000004"
    with files_up_to(100_000), pytest.raises(TrainingError, match=message):
        onetrunk.train(config, resume=True)
    assert snapshot("run/checkpoints") | snapshot("run/best") == kept
    assert_ends_as_if_unbroken(config)


def test_the_model_is_saved_when_only_the_last_checkpoint_does_not_fit(saved_model):
    config = job("sft", saved_model("gpt2"), data={"eval": None}, run={"eval_every": None})
    size = Path(saved_model("gpt2"), "model.safetensors").stat().st_size
    with files_up_to(size * 3 // 2), pytest.raises(TrainingError, match="step-000006"):
        onetrunk.train(config)
    assert Path("run/model/model.safetensors").stat().st_size == size


def test_a_disk_that_will_fill_is_pointed_out_first(saved_model, caplog, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result([1, 1] + [10**6] * 8))
    onetrunk.train(job("sft", saved_model("gpt2"), "lora"))
    assert "the disk has" not in caplog.text
    onetrunk.train(job("sft", saved_model("gpt2")), overwrite=True)
    assert "Lower run.keep_checkpoints" in caplog.text


@pytest.mark.rotated(at_most=4)
@pytest.mark.parametrize("method", METHODS)
def test_a_step_that_is_not_finite_changes_nothing(saved_model, caplog, method):
    trainer = Trainer(job(method, saved_model("gpt2"), run={"max_non_finite_steps": 2}))
    trainer.update()
    training = trainer._training
    last = [weight for weight in network(trainer).parameters() if weight.requires_grad][-1]

    def state():
        values, tensors = training.state()
        return values["method"], {k: v.clone() for p in tensors.values() for k, v in p.items()}

    for _ in range(2):  # a good step in between starts the count again
        before = state()
        with last.register_hook(lambda gradient: gradient * math.nan):
            assert trainer.update()["skipped_updates"] > 0
        assert state()[0] == before[0]
        assert_close(state()[1], before[1], atol=0, rtol=0)
        assert trainer.update()["skipped_updates"] == 0
    assert "whose gradient was not finite" in caplog.text
    with last.register_hook(lambda gradient: gradient * math.inf):
        trainer.update()
        with pytest.raises(TrainingError, match="not finite in 2 steps in a row, up to step 7"):
            trainer.update()


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("method", METHODS)
def test_a_run_that_blows_up_stops_and_keeps_its_earlier_checkpoints(saved_model, capsys, method):
    run = {"steps": 20, "save_every": 1, "keep_checkpoints": 1, "eval_every": 20}
    config = job(method, saved_model("gpt2"), optimizer={"lr": 1e30}, run=run)
    Path("job.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(SystemExit, match="1"):
        cli.main(["train", "job.yaml"])
    assert "not finite in 5 steps in a row" in capsys.readouterr().err
    assert checkpoints()[0] == 1 and lines("run/metrics.jsonl")[-1]["grad_norm"] is None
    kept = checkpoints()
    with pytest.raises(TrainingError):  # a job script that retries must not reach a good end
        onetrunk.train(config, resume=True)
    assert checkpoints() == kept


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_a_rewards_draws_follow_the_step_and_leave_the_users_own_alone(saved_model, draw):
    trainer = Trainer(job("ppo", saved_model("gpt2"), rewards=[lambda prompts: [draw()] * 4]))
    set_seed(7)
    expected = draw()
    set_seed(7)
    first = trainer.score(trainer.generate()).total[0].item()
    assert draw() == expected
    assert step(trainer)["reward"] == first != step(trainer)["reward"]


def warnings_of(config, caplog, steps=4):
    trainer = Trainer(config)
    caplog.clear()
    metrics = [step(trainer) for _ in range(steps)]
    return [record.message for record in caplog.records], metrics


def test_a_healthy_run_gets_no_warning(saved_model, caplog):
    config = job("ppo", saved_model("gpt2"), method={"kl": {}}, generation={"max_new_tokens": 30})
    assert warnings_of(changed(config, optimizer={"lr": 1e-4}), caplog)[0] == []


def test_constant_rewards_are_pointed_out_once(saved_model, caplog):
    config = job("ppo", saved_model("gpt2"), rewards=[lambda prompts: [0.1] * len(prompts)])
    said, metrics = warnings_of(config, caplog)
    assert sum("every rollout got the reward 0.1" in line for line in said) == 1
    assert metrics[0]["reward_std"] == 0


def test_the_spread_of_rewards_and_the_share_of_tied_groups(saved_model, caplog):
    changes = {"rewards": [lambda prompts: [1, 1, 0, 6]], "method": {"samples_per_prompt": 2}}
    (metrics,) = warnings_of(job("ppo", saved_model("gpt2"), **changes), caplog, 1)[1]
    assert (metrics["reward_std"], metrics["tied_groups"]) == (pytest.approx(5.5**0.5), 0.5)


@pytest.mark.full
@pytest.mark.parametrize("kl", [{"coef": 0}, {"coef": 1e-6}, {"coef": 0.001, "target": 0.1}])
def test_a_leap_of_kl_is_pointed_out_if_it_ends_far_above_its_target(saved_model, caplog, kl):
    config = job("ppo", saved_model("gpt2"), method={"kl": kl}, optimizer={"lr": 0.1})
    said, _ = warnings_of(config, caplog, 6)
    assert sum("Raise method.kl.coef" in line for line in said) == ("target" in kl)


@pytest.mark.parametrize("least, warnings", [(1, 1), (2, 0)])
def test_cut_off_responses_are_pointed_out_unless_asked_for(saved_model, caplog, least, warnings):
    generation = {"max_new_tokens": 2, "min_new_tokens": least, "stop_ids": []}
    said, _ = warnings_of(job("ppo", saved_model("gpt2"), generation=generation), caplog)
    assert sum("were cut off at 2 tokens" in line for line in said) == warnings
