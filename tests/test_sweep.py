"""`onetrunk sweep`. Trials run in this process, but for the tests of processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml
from filelock import FileLock

import warm_python
from benchmarks.soak import differences
from jobs import changed, dying_in, job, lines, snapshot
from onetrunk import TrainingError, UsageError, cli
from onetrunk.training.run_folder.checkpointer import Checkpointer
from onetrunk.training.sweep.process import run_in_process
from servers import wait_until

CODE = """
import os, pathlib, subprocess, time
import onetrunk

def shape(completions):
    return {"short": [-len(c) for c in completions], "long": [len(c) for c in completions]}

def lengths(completions):
    return [len(c) for c in completions]

class Mishaps(onetrunk.Callback):
    def on_step(self, run, metrics):
        if run.config.optimizer.lr == 0.5 and pathlib.Path("broken").exists():
            raise onetrunk.UsageError("this rate is broken")
        if run.step == 2 and pathlib.Path("hold").exists():
            left = subprocess.Popen(["sleep", "600"])
            pathlib.Path("held").write_text(f"{os.getpid()} {left.pid} ")
            while pathlib.Path("hold").exists():
                time.sleep(0.01)
"""


@pytest.fixture
def sweep(saved_model, monkeypatch):
    def run(space, *flags, method="sft", **changes):
        write_files(saved_model("gpt2"), space, method, **changes)
        cli.main(["sweep", "job.yaml", "space.yaml", *flags])

    monkeypatch.setattr("onetrunk.training.sweep.loop.run_in_process", lambda work, *_: work())
    return run


def write_files(model, space, method="sft", **changes):
    config = job(method, model, run={"steps": 2, "save_every": 1}, callbacks=["mine.py:Mishaps"])
    Path("mine.py").write_text(CODE)
    Path("job.yaml").write_text(yaml.safe_dump(changed(config, **changes)))
    Path("space.yaml").write_text(space)


def trials(folder="runs/sweep-1"):
    return json.loads(Path(folder, "sweep.json").read_text())["trials"]


def statuses(folder="runs/sweep-1"):
    return [trial["status"] for trial in trials(folder)]


def best(folder="runs/sweep-1"):
    return yaml.safe_load(Path(folder, "best.yaml").read_text())


def refusal(capsys, work, status=2):
    with pytest.raises(SystemExit, match=str(status)):
        work()
    return capsys.readouterr().err


def test_a_sweep_survives_a_failure_and_ends_with_a_config_that_repeats_the_best(sweep, capsys):
    space, folder = "parameters: {optimizer.lr: [1e-6, 0.5, 3e-3]}", Path("runs/sweep-1").absolute()
    token = "hf_" + "aB3" * 11
    Path("broken").touch()
    sweep(space, "--model.load_kwargs.token", token)

    assert statuses() == ["finished", "failed", "finished"]
    losses = [lines(folder / f"trial-00{n}/metrics.jsonl")[-1]["eval/loss"] for n in (1, 3)]
    assert losses[1] < losses[0]
    assert f"The best is trial-003, with loss {losses[1]:.4g}" in capsys.readouterr().out
    table = (folder / "report.html").read_text().partition('id="ranking"')[2].partition("<nav>")[0]
    parts = ("trial-003", "trial-001", "trial-002", "this rate is broken", "lr: 0.003")
    assert [table.index(part) for part in parts] == sorted(table.index(part) for part in parts)
    assert not any(token.encode() in content for content in snapshot(folder).values())
    Path("elsewhere").mkdir()
    with chdir("elsewhere"):
        cli.main(["train", str(folder / "best.yaml")])
    assert lines("elsewhere/runs/sft-1/metrics.jsonl")[-1]["eval/loss"] == losses[1]

    Path("broken").unlink()
    shutil.rmtree(folder / "trial-001")
    sweep(space, "--resume")
    assert statuses() == ["finished", "failed", "finished"]
    (folder / "best.yaml").write_text("my edit")
    sweep(f"best_is: highest\n{space}", "--retry-failed")
    assert statuses() == ["finished"] * 3 and best()["optimizer"]["lr"] == 0.5
    assert (folder / "kept-1/best.yaml").read_text() == "my edit"


def test_a_killed_sweep_goes_on_with_the_same_trials_and_from_a_checkpoint(sweep, capsys):
    def is_due(checkpointer, _evaluation):
        return (checkpointer.folder.path.name, checkpointer.training.step) == ("trial-002", 2)

    space = "{trials: 2, parameters: {optimizer.lr: {loguniform: [1e-4, 1e-2]}}}"
    sweep(space, "--dir", "whole")
    with dying_in(Checkpointer, "complete_step", is_due):
        sweep(space)
    assert statuses() == ["finished", "begun"] and best()
    first, step = snapshot("runs/sweep-1/trial-001"), lines("runs/sweep-1/trial-002/metrics.jsonl")

    for work, cause in [
        (partial(sweep, space, "--dir", "runs/sweep-1"), "already holds a sweep"),
        (partial(sweep, space.replace("1e-4", "1e-5"), "--resume"), "space.yaml: optimizer.lr"),
        (partial(sweep, space, "--resume", "--run.steps=3"), "run.steps: was 2, and is now 3"),
        (partial(sweep, space, "--resume", method="sft", run={"seed": 1}), "run.seed: was 0"),
    ]:
        assert cause in refusal(capsys, work)
    with FileLock("runs/sweep-1/.lock"):
        assert "Another sweep is using" in refusal(capsys, partial(sweep, space, "--resume"))
    sweep(space, "--resume")

    assert snapshot("runs/sweep-1/trial-001") == first
    assert lines("runs/sweep-1/trial-002/metrics.jsonl")[:1] == step  # with its own seconds
    assert differences(Path("runs/sweep-1/trial-002"), Path("whole/trial-002")) == []
    assert best() == best("whole")


def test_a_file_of_trlx_ranks_by_a_key_of_a_metric_function(sweep, capsys):
    def run(metric, *flags):
        tune = {"metric": metric, "mode": "max", "num_samples": 1}
        values = {"method.gen_kwargs.max_new_tokens": {"strategy": "grid", "values": [1, 6]}}
        evaluation = {"metrics": ["mine.py:shape"]}
        space = yaml.safe_dump({"tune_config": tune, **values})
        sweep(space, *flags, method="ppo", evaluation=evaluation, run={"steps": 1})

    assert "no trial has logged 'lnog'" in refusal(capsys, partial(run, "metrics/lnog"))
    assert statuses() == ["finished"]
    for metric, tokens in (("metrics/long", 6), ("metrics/short", 1), ("reward/mean", 6)):
        run(metric, "--resume")
        assert best()["generation"]["max_new_tokens"] == tokens
    run("losses/total_loss", "--resume")
    losses = [lines(f"runs/sweep-1/trial-00{n}/metrics.jsonl")[-1]["loss"] for n in (1, 2)]
    assert f"with train/loss {max(losses):.4g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ("metric: los", "", "evaluation gives no 'los'. Did you mean 'loss'?"),
        ("metric: train/kl", "", "say in best_is"),
        ("", "--data.eval null --data.held_out 0 --run.eval_every null", "no held-out rows"),
        ("", "--data.train absent.jsonl", "No such file"),
        ("", "--dir .", "is not a sweep"),
        ("", "--rewards.0 mine.py:lengths --rewards.0.args.password abc", "looks like a secret"),
    ],
)
def test_a_mistake_is_found_before_the_first_trial(sweep, capsys, settings, flags, cause):
    space = f"{settings}\nparameters: {{optimizer.lr: [1e-3]}}"
    assert cause in refusal(capsys, partial(sweep, space, *flags.split()))
    assert not Path("runs").exists()


def test_a_sweep_without_a_score_is_a_failure(sweep, capsys, warnings):
    space = "parameters: {method.kl.coef: [1], optimizer.lr: [0.5], evaluation.max_rows: [2]}"
    Path("broken").touch()
    assert "No trial has a score" in refusal(capsys, partial(sweep, space, method="dpo"), status=1)
    for key in ("method.kl.coef", "evaluation.max_rows"):
        assert any(f"{key} may change what loss measures" in line for line in warnings())
    assert "this rate is broken" in Path("runs/sweep-1/trial-001.log").read_text()


def test_the_run_of_a_stranger_needs_trust(sweep, capsys, monkeypatch):
    sweep("parameters: {optimizer.lr: [1e-3]}")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another-account").absolute()))
    again = partial(cli.main, ["sweep", "runs/sweep-1/trial-001", "space.yaml"])
    assert "onetrunk trust" in refusal(capsys, again)


def test_a_process_gives_its_result_or_the_cause_of_its_failure():
    with warm_python.as_executable(), Path("log").open("ab") as log:
        assert run_in_process(partial(eval, "print('said') or 7"), log) == 7
        for code, kind, cause in [
            ("import onetrunk; raise onetrunk.UsageError('wrong')", UsageError, "^wrong$"),
            ("1 / 0", TrainingError, "ZeroDivisionError"),
            ("import sys; sys.exit()", TrainingError, "ended with status 0"),
            ("import os; os.kill(os.getpid(), 9)", TrainingError, "killed by SIGKILL"),
        ]:
            with pytest.raises(kind, match=cause):
                run_in_process(partial(exec, code), log)
    assert Path("log").read_text().startswith("said\nTraceback")


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_leaves_no_process_and_goes_on(saved_model, sweep, number):
    space, length = "parameters: {optimizer.lr: [1e-3]}", {"run": {"steps": 40}}
    write_files(saved_model("gpt2"), space, **length)
    Path("hold").touch()
    command = [sys.executable, "-m", "onetrunk", "sweep", "job.yaml", "space.yaml"]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        try:
            wait_until(lambda: Path("held").exists() and Path("held").read_text())
            process.send_signal(number)
        finally:
            Path("hold").unlink()
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    wait_until(lambda: all(is_gone(int(pid)) for pid in Path("held").read_text().split()))
    assert statuses() == ["begun"]
    assert Path("runs/sweep-1/trial-001/model").exists() == (number == signal.SIGINT)
    before = lines("runs/sweep-1/trial-001/metrics.jsonl")[:2]
    sweep(space, "--resume", **length)
    after = lines("runs/sweep-1/trial-001/metrics.jsonl")
    assert (statuses(), after[:2], len(after)) == (["finished"], before, 40)
